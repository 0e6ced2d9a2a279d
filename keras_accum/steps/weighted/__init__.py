"""Keras's own step on one micro-batch, weighed by what its losses were averaged over."""
