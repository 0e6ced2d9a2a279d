"""Finds a cut for each op. The rules prove which cuts are right, and a guess picks among them."""

from keras_accum.backend.jax.classify import axes, indexing, numbering, segments  # noqa: F401
