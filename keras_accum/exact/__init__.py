"""`batch_norm="exact"`: every micro-batch is normalised by the whole batch's moments."""
