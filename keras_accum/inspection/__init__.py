"""`explain` and `verify`, which tell users what accumulation does to their model."""
