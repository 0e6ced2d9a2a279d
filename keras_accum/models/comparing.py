"""What it takes to compare a step on a whole batch with the same step on its parts."""

import contextlib
import inspect
from collections.abc import Iterator

import keras

from keras_accum._support import keras_internals
from keras_accum.models import model_state
from keras_accum.statistics.norm_layers import batch_norms

# By the coarsest type that the model computes in.
_TOLERANCES = {"bfloat16": 4e-2, "float16": 5e-3, "float32": 1e-4}


def tolerance(model: keras.Model) -> float:
    """Returns the relative error that rounding can explain in this model."""
    dtypes = {layer.compute_dtype for layer in keras_internals.all_layers(model)}
    dtypes.add(keras.config.floatx())  # The losses' type.
    return next((allowed for dtype, allowed in _TOLERANCES.items() if dtype in dtypes), 1e-8)


@contextlib.contextmanager
def noise_off(model: keras.Model) -> Iterator[None]:
    """Within the block, Keras's own noise layers, such as dropout, run as they do in inference."""
    with contextlib.ExitStack() as stack:
        for layer in keras_internals.all_layers(model):
            is_stock = type(layer).call.__module__.startswith(("keras.", "keras_hub."))
            mixes_rows = isinstance(layer, keras.layers.MixUp | keras.layers.CutMix)
            # A fused kernel takes its cell's masks, and never calls the cell.
            source = (
                layer.cell if isinstance(layer, keras.layers.GRU | keras.layers.LSTM) else layer
            )
            is_noise = (
                is_stock and keras_internals.seed_generators(source) and not batch_norms(layer)
            )
            if (
                is_noise
                and not mixes_rows
                and "training" in inspect.signature(layer.call).parameters
            ):
                stack.enter_context(model_state.in_mode(layer, training=False))
        yield
