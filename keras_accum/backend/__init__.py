"""The only way from the rest of the package to a framework. It loads Keras's own, and no other.

A backend gives the names that `tensorflow/interface.py` lists. It builds on the layers beneath it,
and extends their classes `Accumulator` and `Step`.
"""
# ruff: noqa: F403

from typing import TYPE_CHECKING

import keras

if TYPE_CHECKING or keras.backend.backend() == "tensorflow":
    from keras_accum.backend.tensorflow.interface import *
else:
    from keras_accum.backend.defaults import *

    if keras.backend.backend() == "jax":
        from keras_accum.backend.jax.interface import *
    elif keras.backend.backend() == "torch":
        from keras_accum.backend.torch.interface import *
