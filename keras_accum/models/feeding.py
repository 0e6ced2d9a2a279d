"""Reads users' data as a model's `fit` would, also for the tools that run outside it."""

import itertools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np

from keras_accum._support import keras_internals
from keras_accum._support.aliases import Data

NO_ROWS = "`data` has no rows, so there are no statistics to take. Nothing changed."
ENDLESS = "`data` never ends. Pass `steps`, the number of batches to read."
NO_STATISTICS = (
    "The model has no statistics to recalibrate: it calls no unfrozen BatchNormalization, and no "
    "Normalization without a fixed mean. Unfreeze the layers that you mean."
)


def preprocess(model: keras.Model, data: Data) -> Data:
    """Runs the preprocessing that a keras-hub task does in `fit`, and not in its call."""
    if not hasattr(model, "preprocess_samples"):
        return data
    # A list is one input here, such as a batch of strings.
    return model.preprocess_samples(*data if isinstance(data, tuple) else (data,))


def copying(data: Any) -> Any:
    """Makes a generator give copies, since it may refill an array while Keras still holds that."""

    def copy(leaf: Any) -> Any:
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

    if not isinstance(data, types.GeneratorType):
        return data
    return (keras.tree.map_structure(copy, item) for item in data)


def batches(
    model: keras.Model, given: tuple[Any, Any, Any], most: int, convert: Callable[[Data], Data]
) -> list[Data]:
    """Returns arrays as one batch, or up to `most` batches of a data set or a list.

    `given` are inputs, targets and weights, and `convert` makes the backend's tensors of a batch.
    """
    x, y, sample_weight = given
    # These attributes are those of a `tf.data.Dataset` and of PyTorch's `DataLoader`.
    is_stream = hasattr(x, "element_spec") or hasattr(x, "batch_sampler")
    is_stream = is_stream or isinstance(x, keras.utils.PyDataset | Iterator)
    is_list = isinstance(x, list) and y is None and bool(x) and all(isinstance(b, tuple) for b in x)
    if (is_stream and y is not None) or (sample_weight is not None and (is_stream or is_list)):
        raise ValueError("Ready-made batches hold their own targets and weights. Pass `x` alone.")
    if isinstance(x, keras.utils.PyDataset):
        x = map(x.__getitem__, range(x.num_batches or most))
    found = itertools.islice(x, most) if is_stream else x if is_list else None
    if found is None:
        found = [keras.utils.pack_x_y_sample_weight(*map(_arrays, given))]
    result = [convert(preprocess(model, convert(batch))) for batch in found]
    if not result or not all(map(_has_rows, result)):
        raise ValueError(
            "The data has no rows. Pass one batch of arrays, or a data set of batches."
        )
    return result


def _has_rows(batch: Data) -> bool:
    return any(len(getattr(leaf, "shape", ())) for leaf in keras.tree.flatten(batch))


def _arrays(value: Any) -> Any:
    """Converts lists of scalars, pandas's tables and floats as `fit` does."""
    if isinstance(value, list) and value and np.isscalar(value[0]):
        value = np.array(value)

    def one(leaf: Any) -> Any:
        leaf = leaf.to_numpy() if hasattr(leaf, "to_numpy") else leaf
        is_float = isinstance(leaf, np.ndarray) and leaf.dtype == "float64"
        return leaf.astype(keras.config.floatx()) if is_float else leaf

    return keras.tree.map_structure(one, value)


def with_progress(data: Iterable[Data], length: int | None, verbose: int) -> Iterator[Data]:
    """Yields the batches, and shows in a bar how many are done. `length` may be unknown."""
    bar, seen = keras.utils.Progbar(length, verbose=verbose), 0
    for seen, batch in enumerate(data, 1):
        yield batch
        bar.update(seen, finalize=False)
    bar.target = max(seen, 1)
    bar.update(seen, finalize=True)


def adapter(model: keras.Model, data: Any, batch_size: int | None) -> Any:
    """Returns Keras's own reader of the data's batches, which keeps their order."""
    if isinstance(data, tuple):
        # `(x, y)`, unless the model takes just that many inputs.
        inputs = len(getattr(model, "inputs", None) or ())
        data = data if 1 < len(data) == len(keras.tree.flatten(data)) == inputs else data[0]
    try:
        if isinstance(data, types.GeneratorType):  # Keras wants tuples from it.
            items = itertools.chain([next(data)], data)
            data = (item if isinstance(item, tuple) else (item,) for item in items)
        return keras_internals.data_adapter(data, batch_size)
    except (IndexError, StopIteration) as error:  # Keras looks at the first batches.
        raise ValueError(NO_ROWS) from error
