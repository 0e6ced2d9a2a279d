"""Reads users' data as a model's `fit` would, also for the tools that run outside it."""

import contextlib
import itertools
import types
from collections.abc import Iterable, Iterator

import keras
import numpy as np

from keras_accum._support import batches, keras_internals
from keras_accum._support.aliases import Data
from keras_accum.backend import backend
from keras_accum.layers import model_state
from keras_accum.training import methods


def copying(data: Data) -> Data:
    """Makes a generator give copies, since it may refill an array while Keras still holds that."""

    def copy(leaf: Data) -> Data:
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

    if not isinstance(data, types.GeneratorType):
        return data
    return (keras.tree.map_structure(copy, item) for item in data)


def first_batches(model: keras.Model, given: tuple[Data, Data, Data], most: int = 1) -> list[Data]:
    """Returns arrays as one batch, or up to `most` batches of a data set or a list.

    `given` are inputs, targets and weights.
    """
    x, y, sample_weight = given
    taken = _ready_made(x, y, most)
    if taken is None:
        taken = [keras.utils.pack_x_y_sample_weight(*map(_arrays, given))]
    elif y is not None or sample_weight is not None:
        raise ValueError("Ready-made batches hold their own targets and weights. Pass `x` alone.")
    convert = backend.as_tensors
    result = [convert(batches.preprocess(model, convert(batch))) for batch in taken]
    if not result or not all(map(_has_rows, result)):
        raise ValueError(
            "The data has no rows. Pass one batch of arrays, or a data set of batches."
        )
    return result


def _ready_made(x: Data, y: Data, most: int) -> Iterable[Data] | None:
    """Returns the first batches if `x` consists of batches, and None if it is the inputs of one."""
    if isinstance(x, keras.utils.PyDataset):
        return itertools.islice(map(x.__getitem__, range(x.num_batches or most)), most)
    # These attributes are those of a `tf.data.Dataset` and of PyTorch's `DataLoader`.
    if isinstance(x, Iterator) or hasattr(x, "element_spec") or hasattr(x, "batch_sampler"):
        return itertools.islice(x, most)
    is_list = isinstance(x, list) and y is None and all(isinstance(item, tuple) for item in x)
    return x if is_list else None


def _has_rows(batch: Data) -> bool:
    return any(len(getattr(leaf, "shape", ())) for leaf in keras.tree.flatten(batch))


def _arrays(value: Data) -> Data:
    """Converts lists of scalars, pandas's tables and floats as `fit` does."""
    if isinstance(value, list) and value and np.isscalar(value[0]):
        value = np.array(value)

    def one(leaf: Data) -> Data:
        leaf = leaf.to_numpy() if hasattr(leaf, "to_numpy") else leaf
        is_float = isinstance(leaf, np.ndarray) and leaf.dtype == "float64"
        return leaf.astype(keras.config.floatx()) if is_float else leaf

    return keras.tree.map_structure(one, value)


def build(model: keras.Model, data: Data) -> None:
    """Builds what is unbuilt as `fit` would. On TensorFlow a step of the user's own does that."""
    with backend.scope(model), model_state.frozen(model_state.all_variables(model)):
        if "state" in backend.step_arguments:
            keras_internals.build_for(model, data, with_optimizer=True)
        elif not methods.has_own_step(model):
            with contextlib.suppress(Exception):  # The step's own trace will say what is wrong.
                keras_internals.build_for(model, data)
