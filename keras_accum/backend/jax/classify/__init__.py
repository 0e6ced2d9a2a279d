"""Finds a cut for each op. The rules prove which cuts are right, and a guess picks among them."""

from keras_accum.backend.jax.classify import (  # noqa: F401
    axes,
    indexing,
    kernels,
    numbering,
    segments,
)
