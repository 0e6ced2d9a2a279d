"""Decides what a held window's batches are together, or refuses them with the reason."""

from collections.abc import Sequence

import keras
import numpy as np

from keras_accum._support import batches, keras_internals
from keras_accum._support.aliases import Data, Step
from keras_accum.backend import backend
from keras_accum.backend.protocol import Sketch
from keras_accum.plan import outline
from keras_accum.plan.errors import Refused
from keras_accum.plan.report import Place
from keras_accum.statistics import norm_layers
from keras_accum.training import methods
from keras_accum.training.phase import Phase
from keras_accum.training.row_wise import RowWise

STREAM_INSTEAD = "pass `hold_batches=False`, which averages the batches' own gradients"


class Stacking:
    """Says whether the model must run on each batch of a window, so that only its outputs stack.

    That is so if each batch is a whole of its own, such as a graph or a bag, or if their lengths
    differ and the backend's plans need one length.
    """

    def __init__(self, phase: Phase, step: Step) -> None:
        self._model, self._settings, self._phase = phase.model, phase.settings, phase.name
        self._step, self._is_own = step, methods.has_own_step(phase.model, phase.name)
        self._forward_pass = RowWise(phase.model, phase.settings, phase.name, with_loss=False)
        # The verdicts so far, by the tensors that have as many rows as each tensor has.
        self._are_wholes: dict[tuple[int, ...], bool] = {}

    def is_by_batch(self, pieces: Sequence[Data]) -> bool:
        _check_alike(pieces)
        if len(pieces) == 1:
            return False
        if self._are_wholes_of_their_own(max(pieces, key=batches.most_rows)):
            return True
        _check_shared(pieces)
        if backend.plans_any_lengths or not batches.differ_in_length(pieces):
            return False
        if reason := self.why_not_apart(pieces):
            pooling = ', pass `batch_norm="pooled"`' if self._normalises(pieces[0]) else ""
            raise Refused(
                f"The batches of this window differ in length, so they cannot be stacked, and the "
                f"model cannot run on each by itself, because {reason}. Pad all batches to one "
                f"length{pooling}, or {STREAM_INSTEAD}."
            )
        return True

    def why_not_apart(self, pieces: Sequence[Data]) -> str | None:
        """Returns None if it is proved that the model may run on each piece by itself."""
        if self._is_own:
            return f"the model has its own `{self._phase}_step`"
        return next(filter(None, map(self._forward_pass.why_not, pieces)), None)

    @property
    def has_met_wholes(self) -> bool:
        return any(self._are_wholes.values())

    def _are_wholes_of_their_own(self, piece: Data) -> bool:
        counts = batches.row_counts(piece)
        key = tuple(-1 if count == 1 else counts.index(count) for count in counts)
        if key not in self._are_wholes:
            is_whole = self._settings.hold_batches is not True or not self._is_own
            is_whole = is_whole and self._is_whole_of_its_own(piece)
            if is_whole:
                self._check_runs_by_batch(piece)
            self._are_wholes[key] = is_whole
        return self._are_wholes[key]

    def _is_whole_of_its_own(self, piece: Data) -> bool:
        """Compares the traces for the piece alone and for two of it, stacked."""
        counts = batches.row_counts(piece)
        targets = batches.row_counts(keras.utils.unpack_x_y_sample_weight(piece)[1])
        has_plain_rows = len(set(counts)) == 1 and counts[0] > 1 and not _is_square(piece)
        if self._is_own and 1 in targets and max(counts) > 1:
            return True
        if not has_plain_rows and self._loses_rows(piece, targets):
            return True
        return self._picks_rows(piece, has_plain_rows)

    def _loses_rows(self, piece: Data, targets: Sequence[int]) -> bool:
        """Whether the model fails on stacked batches, or does not give each target its output."""
        alone = backend.sketch(self._model, self._forward, piece)
        if not isinstance(alone, Sketch):
            return False
        stacked = backend.sketch(self._model, self._forward, piece, copies=2)
        if not isinstance(stacked, Sketch):
            return not self._is_own
        pairs = zip(*(batches.row_counts(each.results) for each in (alone, stacked)), strict=False)
        return any(one in targets and two == one for one, two in pairs)

    def _picks_rows(self, piece: Data, has_plain_rows: bool) -> bool:
        """Whether an input's own values pick entries along an axis that grows with the batch."""

        def picked(copies: int) -> list[int | None]:
            step = self._step if self._is_own else self._forward
            sketch = backend.sketch(self._model, step, piece, copies)
            return outline.picked_lengths(sketch.outline()) if isinstance(sketch, Sketch) else []

        alone = picked(1)
        # Where all tensors have the same rows, a length that the data decides counts classes.
        if None in alone and not has_plain_rows:
            return True
        return bool(alone) and picked(2) not in (alone, [])

    def _forward(self, data: Data) -> Data:
        x = keras.utils.unpack_x_y_sample_weight(data)[0]
        return keras_internals.call_model(self._model, x, self._phase == "train")

    def _normalises(self, piece: Data) -> list[str]:
        """Returns the layers that would normalise by the whole batch."""
        names: list[str] = []
        layers = [layer for layer in norm_layers.batch_norms(self._model) if layer.trainable]
        if layers and not self._settings.pools:
            with norm_layers.watching(layers, lambda layer, *_: names.append(layer.name)):
                backend.sketch(self._model, self._forward, piece)
        return names

    def _check_runs_by_batch(self, piece: Data) -> None:
        whole = (
            "Each batch is a whole of its own, such as a graph or a bag, so they cannot be stacked"
        )
        if self._is_own:
            raise Refused(
                f"{whole}, and your own `{self._phase}_step` cannot take them apart. Leave the "
                f"step to Keras, or {STREAM_INSTEAD}. If stacking is right, pass "
                "`hold_batches=True`."
            )
        if names := self._normalises(piece):
            raise Refused(
                f"{whole}, and the layer '{names[0]}' cannot normalise by all of them. Pass "
                '`batch_norm="pooled"`, which normalises each by itself, or freeze the layer.'
            )
        is_apart = self._phase == "train" and methods.needs_occurrences(self._model, self._settings)
        if is_apart and backend.has_sparse_gradient(self._model, self._forward, piece):
            raise Refused(
                f"{whole}, and an embedding's gradient cannot reach the optimizer as one slice "
                'for each id. Pass `embedding_gradient="summed"`, which adds those up first.'
            )


def two_readings(rows: int, place: Place | str) -> Refused:
    return Refused(
        f"The step holds the {rows} rows of one batch as a constant, at {place}. That may mean "
        "each batch or the whole window. Take the rows from the batch with "
        "`keras.ops.shape(x)[0]`, write the window's rows in their place, or choose: "
        "`hold_batches=False` runs the step on each batch, and `hold_batches=True` on the window "
        "with the number as it stands."
    )


def _is_square(piece: Data) -> bool:
    """Whether a tensor's second axis may count rows too, as that of an adjacency matrix does."""
    return any(len(t.shape) == 2 and t.shape[0] == t.shape[1] for t in batches.tensors_in(piece))


def _check_alike(pieces: Sequence[Data]) -> None:
    def kind(leaf: Data) -> Data:
        return (type(leaf), leaf.dtype, len(leaf.shape)) if hasattr(leaf, "shape") else leaf

    first, *others = (keras.tree.flatten_with_path(piece) for piece in pieces)
    expected = [(path, kind(leaf)) for path, leaf in first]
    if any([(path, kind(leaf)) for path, leaf in other] != expected for other in others):
        raise Refused(
            "The batches of this window differ in their structure, their types or their ranks, so "
            f"they make no large batch. Give all of them the same inputs, or {STREAM_INSTEAD}."
        )


def _check_shared(pieces: Sequence[Data]) -> None:
    columns = zip(*map(batches.tensors_in, pieces), strict=True)
    for column, is_shared in zip(columns, batches.shared_inputs(pieces), strict=True):
        arrays = list(map(keras.ops.convert_to_numpy, column)) if is_shared else []
        if not all(np.array_equal(arrays[0], other) for other in arrays):
            raise Refused(
                "An input that is a scalar or has a single row differs between the batches of this "
                "window, while other inputs have more rows. Give all inputs one entry for each "
                f"row, or {STREAM_INSTEAD}."
            )
