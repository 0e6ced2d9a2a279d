"""The runs behind `verify` and `recalibrate_statistics`."""
