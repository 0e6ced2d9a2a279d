"""`explain`, `verify`, and the measuring behind `recalibrate_statistics`."""
