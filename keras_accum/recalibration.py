"""`recalibrate_statistics`, which takes a model's statistics from a whole data set."""

import contextlib
import functools
import itertools
import pickle
import tempfile
import types
from collections.abc import Callable, Iterable, Iterator, Sequence

import keras
import numpy as np
from keras import ops

from keras_accum._support import checks, keras_internals
from keras_accum._support.aliases import Data
from keras_accum.backend import backend
from keras_accum.inspection import measuring
from keras_accum.statistics import norm_layers

_NO_ROWS = "`data` has no rows, so there are no statistics to take. Nothing changed."


def recalibrate_statistics(
    model: keras.Model,
    data: Data,
    *,
    batch_size: int | None = None,
    steps: int | None = None,
    verbose: str | int = "auto",
) -> None:
    """Sets a model's normalisation statistics to those of `data`, under its current weights.

    First each `Normalization` layer without a fixed mean is fitted to the inputs that it gets.
    Then each unfrozen `BatchNormalization` gets the pooled moments for moving statistics. All
    other layers run as in `predict`. If anything goes wrong, nothing changes.

    Args:
        model: Any Keras model. It needs no mixin and no `compile`.
        data: Arrays, a `tf.data.Dataset`, a `PyDataset` or a generator, with or without labels.
        batch_size: For arrays. The default is 32.
        steps: How many batches to read. Data that never ends needs it.
        verbose: 0 hides the progress bar.
    """
    checks.require_supported_backend()
    checks.keras_3(type(model))
    checks.one_of("verbose", verbose, "auto", 0, 1, 2, False, True)
    batch_size = None if batch_size is None else checks.positive_int("batch_size", batch_size)
    steps = None if steps is None else checks.positive_int("steps", steps)
    backend.check_model(model)
    norm_layers.check_poolable(norm_layers.batch_norms(model))
    level = 1 if verbose == "auto" else int(verbose)

    with backend.scope(model), contextlib.ExitStack() as files, contextlib.ExitStack() as undo:
        read = _reader(model, data, batch_size, steps, files)
        batches, length = read()
        if (first := next(batches, None)) is None:
            raise ValueError(_NO_ROWS)
        for number, layers in enumerate(measuring.rounds(model, backend.pieces(model, first)[0])):
            batches = read()[0] if number else itertools.chain([first], batches)
            measured = measuring.moments_over(model, layers, _with_progress(batches, length, level))
            if not all(counts.any() for counts, _, _ in measured):
                raise ValueError(_NO_ROWS)
            variables = [variable for layer in layers for variable in norm_layers.statistics(layer)]
            undo.callback(_refresh, model, layers)
            undo.callback(backend.snapshot(variables).restore)
            for layer, pooled in zip(layers, measured, strict=True):
                _assign(layer, pooled)
            _refresh(model, layers)
        undo.pop_all()


def _reader(
    model: keras.Model,
    data: Data,
    batch_size: int | None,
    steps: int | None,
    files: contextlib.ExitStack,
) -> Callable[[], tuple[Iterator[Data], int | None]]:
    """Returns a function that gives the batches anew, and their number if that is known."""
    if isinstance(data, tuple):
        # `(x, y)`, unless the model takes just that many inputs.
        inputs = len(getattr(model, "inputs", None) or ())
        data = data if 1 < len(data) == len(keras.tree.flatten(data)) == inputs else data[0]
    source: Callable[[], Data] = functools.partial(lambda given: given, data)
    if isinstance(data, types.GeneratorType):
        # Keras wants tuples from it.
        items = (x if isinstance(x, tuple) else (x,) for x in itertools.islice(data, steps))
        is_read_again = measuring.may_need_several_rounds(model)
        source = _spooled(items, files) if is_read_again else functools.partial(iter, items)

    def read() -> tuple[Iterator[Data], int | None]:
        try:
            adapter = keras_internals.data_adapter(source(), batch_size)
        except (IndexError, StopIteration) as error:  # Keras looks at the first batches.
            raise ValueError(_NO_ROWS) from error
        length = min((n for n in (steps, adapter.num_batches) if n is not None), default=None)
        is_endless = hasattr(data, "cardinality") and data.cardinality() == -1
        if length is None and (is_endless or isinstance(data, keras.utils.PyDataset)):
            raise ValueError("`data` never ends. Pass `steps`, the number of batches to read.")
        return iter(backend.data_set(model, adapter, steps)), length

    return read


def _spooled(items: Iterable[Data], files: contextlib.ExitStack) -> Callable[[], Iterator[Data]]:
    """Writes a generator's items to disk, and returns a function that reads them again."""
    file = files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    count = len([file.write(pickle.dumps(item)) for item in items])

    def replay() -> Iterator[Data]:
        file.seek(0)
        return (pickle.load(file) for _ in range(count))

    return replay


def _with_progress(data: Iterable[Data], length: int | None, verbose: int) -> Iterator[Data]:
    """Yields the batches, and shows in a bar how many are done. `length` may be unknown."""
    bar, seen = keras.utils.Progbar(length, verbose=verbose), 0
    for seen, batch in enumerate(data, 1):
        yield batch
        bar.update(seen, finalize=False)
    bar.target = max(seen, 1)
    bar.update(seen, finalize=True)


def _assign(layer: keras.Layer, pooled: np.ndarray) -> None:
    for variable, values in zip(norm_layers.statistics(layer), pooled[1:], strict=True):
        values = ops.cast(values.reshape(variable.shape), variable.dtype)
        if not ops.all(ops.isfinite(values)):
            raise ValueError(
                f"The inputs of layer '{layer.name}' are not all finite, or their variance "
                f"overflows {variable.dtype}. Remove NaN and infinity from the data. "
                "Nothing changed."
            )
        variable.assign(values)


def _refresh(model: keras.Model, layers: Sequence[keras.Layer]) -> None:
    """Makes each `Normalization` use its new statistics, which traces hold as constants."""
    fitted = [layer for layer in layers if isinstance(layer, keras.layers.Normalization)]
    for layer in fitted:
        layer.finalize_state()
    for owner in keras_internals.all_layers(model) if fitted else ():
        if isinstance(owner, keras.Model):
            keras_internals.forget_traces(owner)
