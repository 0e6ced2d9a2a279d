"""Across steps: `fit` feeds micro-batches, and each adds its gradient to the window."""
