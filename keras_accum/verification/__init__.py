"""`verify`: trial runs of one batch, and the report on them."""
