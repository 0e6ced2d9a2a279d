"""The optimizer's state in `.keras` and `.weights.h5` files.

The inner optimizer's variables lie where Keras puts a plain optimizer's, so files move between
plain models and ours. Everything else lies in a group of its own, by name.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import keras
import numpy as np

from keras_accum._support import checks, keras_internals
from keras_accum._support.aliases import Store, Variable
from keras_accum.window.accumulator import Accumulator, accumulator_of
from keras_accum.window.variables import as_int

Arrays = Sequence[np.ndarray]

# Every optimizer has at most these before it is built: `iterations` and the learning rate.
_UNBUILT = 2
# A `LossScaleOptimizer` saves those two, its counter and its scale, then its inner optimizer's.
_LOSS_SCALE_PREFIX = 4
_ADVICE = (
    "To resume, use the same optimizer and the same trainable layers. To take the model's weights "
    "alone, call `load_weights` before `compile`, or `load_model(compile=False)`."
)


class Position(NamedTuple):
    """Where in a `fit` a window is open. `steps` is the epoch's length, or -1 if unknown."""

    epoch: int
    steps: int
    # Whether that `fit` was this process's own, and not a file's.
    is_live: bool = False


class SavedState(keras_internals.Saveable):
    """Writes and reads an accumulator. What is read before the build waits for it.

    Attributes:
        variables: Gives the variables to build for, if a model has handed that down.
        position: Set for as long as an epoch lasts, and by a file that was written then.
    """

    def __init__(self, accumulator: Accumulator) -> None:
        self.accumulator = accumulator
        self.variables: Callable[[], Sequence[Variable]] | None = None
        self.position: Position | None = None
        self.waiting_inner: Arrays = []
        self.waiting_sums: Arrays = []
        self._read_inner: Arrays = []
        self._loaded_at_once = 0
        self._is_other_kind = False

    def save_inner(self, store: Store) -> None:
        arrays = [variable.numpy() for variable in self.accumulator.inner.variables]
        for i, array in enumerate([*arrays, *self.waiting_inner[len(arrays) :]]):
            store[str(i)] = array

    def load_inner(self, store: Store) -> None:
        """Only reads the arrays. `load_own_variables` follows, and decides whether they fit."""
        self._read_inner = [np.array(store[str(i)]) for i in range(len(store.keys()))]

    def save_own_variables(self, store: Store) -> None:
        accumulator, window = self.accumulator, self.accumulator.window
        store["format_version"] = np.array(checks.FORMAT_VERSION)
        store["held_batches"] = np.array(len(window.held.batches))
        store["is_weighed_by_samples"] = np.array(window.is_weighed_by_samples)
        store["kind"] = self._kind()
        for variable in self._named():
            store[variable.name] = variable.numpy()
        if as_int(window.pending):
            sums = [v.numpy() for v in self._sums()] if accumulator.built else self.waiting_sums
            for i, array in enumerate(sums):
                store[f"sum_{i}"] = array
            store["moments"] = window.moments.to_array()
            if self.position:
                store["position"] = np.array(self.position[:2])

    def load_own_variables(self, store: Store) -> None:
        """Parses the file, checks that it fits, and only then assigns."""
        accumulator, saved = self.accumulator, _Saved.parse(store, self._read_inner)
        self._read_inner = []
        self._is_other_kind = not np.array_equal(
            saved.named.get("kind", self._kind()), self._kind()
        )
        if self.variables and (saved.sums or len(saved.inner) > _UNBUILT):
            accumulator.build(self.variables())
        if not saved.has_updated:  # So there are no slots to restore.
            if len(saved.inner) == len(accumulator.inner.variables):
                _assign(accumulator.inner.variables, saved.inner, "the inner optimizer")
            saved = saved._replace(inner=[])
        if accumulator.built and not self._fits(saved.inner, saved.sums):
            return
        with accumulator.runtime.scope():
            self._assign_window(saved)
            variables = [] if accumulator.inner.built else accumulator.inner.variables
            first = self._loaded_at_once = min(len(variables), len(saved.inner))
            _assign(variables[:first], saved.inner[:first], "the inner optimizer")
            self.waiting_inner, self.waiting_sums = saved.inner, saved.sums
            if accumulator.built:
                self.deliver()

    def _assign_window(self, saved: "_Saved") -> None:
        window, scale, named = self.accumulator.window, self.accumulator.loss_scale, saved.named
        self.accumulator.reset()
        if named:
            _assign(self._named(), [named[v.name] for v in self._named()], "the window")
        if saved.loss_scale:
            _assign([scale.finite_streak, scale.scale], saved.loss_scale, "the loss scale")
        if saved.sums:
            window.moments.from_array(named["moments"])
            # Only JAX has counters of 32 bits.
            was_on_jax = named[window.pending.name].dtype == "int32"
            window.is_weighed_by_samples = bool(named.get("is_weighed_by_samples", was_on_jax))
        window.held.on_load(int(named.get("held_batches", 0)))
        self.position = Position(*named["position"].tolist()) if "position" in named else None

    def set_weights(self, arrays: Arrays) -> None:
        accumulator, window = self.accumulator, self.accumulator.window
        variables = accumulator.inner.variables
        if len(arrays) == len(variables):
            _assign(variables, arrays, "the optimizer")
            return
        variables = accumulator.variables()
        has_moments = len(arrays) == len(variables) + 1 and np.ndim(arrays[-1]) == 3
        _assign(variables, arrays[:-1] if has_moments else arrays, "the optimizer")
        window.moments.from_array(arrays[-1] if has_moments else None)
        window.held.drop()

    def is_waiting(self) -> bool:
        return bool(self.waiting_inner or self.waiting_sums)

    def deliver(self) -> None:
        """Assigns what waited for the build."""

        def assign() -> None:
            accumulator, first = self.accumulator, self._loaded_at_once
            if not self._fits(self.waiting_inner, self.waiting_sums):
                accumulator.inner.iterations.assign(0)
                return
            # The first ones were loaded at once, and a callback may have set the rate since.
            if self.waiting_inner:
                variables = accumulator.inner.variables
                _assign(variables[first:], self.waiting_inner[first:], "the inner optimizer")
            if self.waiting_sums:
                _assign(self._sums(), self.waiting_sums, "the unfinished window")
            if as_int(accumulator.window.pending) and not accumulator.window.seen.numpy().any():
                self._leave_behind("The window's counters were restored, but not its gradients.")

        self.accumulator.runtime.create(assign)
        self.waiting_inner, self.waiting_sums = [], []

    def _fits(self, arrays: Arrays, sums: Arrays) -> bool:
        """Whether the saved state fits. If it does not, this raises or leaves the state behind.

        Another kind of optimizer is a mistake, but a model that has changed must still open.
        """
        problem = None
        if arrays:
            problem = _misfit(self.accumulator.inner.variables, arrays, "the inner optimizer")
        if sums and not problem:
            problem = _misfit(self._sums(), sums, "the unfinished window")
        if problem and self._is_other_kind:
            raise ValueError(f"{problem} {_ADVICE}")
        if problem:
            self._leave_behind(f"{problem} Perhaps layers were frozen or added after training.")
        return not problem

    def _leave_behind(self, problem: str) -> None:
        with self.accumulator.runtime.scope():
            self.accumulator.reset()
        self.waiting_inner, self.waiting_sums = [], []
        warnings.warn(
            f"{problem} The model's weights were loaded, and the optimizer's state was left "
            "behind. To resume exactly, build the optimizer for the same variables first.",
            stacklevel=2,
        )

    def _kind(self) -> np.ndarray:
        return np.frombuffer(type(self.accumulator.inner).__name__.encode(), "uint8")

    def _named(self) -> list[keras.Variable]:
        window = self.accumulator.window
        scalars = [window.pending, window.length, window.rows, window.weight]
        return [*scalars, *self.accumulator.counters()]

    def _sums(self) -> list[keras.Variable]:
        return [self.accumulator.window.seen, *self.accumulator.window.sums]


class _Saved(NamedTuple):
    """What a file has of an optimizer, which may be ours, a plain one or a `LossScaleOptimizer`.

    Attributes:
        inner: The values of the optimizer that updates.
        loss_scale: A `LossScaleOptimizer`'s count of finite steps, and its scale.
        named: Our own group. Any other optimizer's file has none.
        sums: Those of an open window.
    """

    inner: Arrays
    loss_scale: Arrays
    named: Mapping[str, np.ndarray]
    sums: Arrays

    @classmethod
    def parse(cls, store: Store, arrays: Arrays) -> "_Saved":
        named = {name: np.array(store[name]) for name in store.keys()}  # noqa: SIM118
        if named:
            checks.readable_format(int(named["format_version"]))
        sums = [named[f"sum_{i}"] for i in range(sum(name.startswith("sum_") for name in named))]
        if _is_loss_scale_state(arrays):
            return cls(
                arrays[_LOSS_SCALE_PREFIX:], arrays[_UNBUILT:_LOSS_SCALE_PREFIX], named, sums
            )
        return cls(arrays, [], named, sums)

    @property
    def has_updated(self) -> bool:
        return len(self.inner) > _UNBUILT or bool(self.inner and self.inner[0])


def _is_loss_scale_state(arrays: Arrays) -> bool:
    """Whether a `LossScaleOptimizer` saved these: only it starts so, with a learning rate of 0."""
    head = arrays[: _LOSS_SCALE_PREFIX + 1]
    if len(head) <= _LOSS_SCALE_PREFIX or any(array.shape for array in head):
        return False
    iterations, rate, streak, scale, inner_iterations = head
    are_counters = all(array.dtype.kind == "i" for array in (iterations, streak, inner_iterations))
    return are_counters and rate.dtype.kind == scale.dtype.kind == "f" and not rate


def _misfit(variables: Sequence[keras.Variable], arrays: Arrays, owner: str) -> str | None:
    ours, theirs = ([tuple(v.shape) for v in values] for values in (variables, arrays))
    if ours == theirs:
        return None
    difference = "other shapes" if len(ours) == len(theirs) else len(ours)
    return (
        f"The saved state of {owner} does not fit: the file has {len(theirs)} variables and "
        f"this optimizer has {difference}."
    )


def _assign(variables: Sequence[keras.Variable], arrays: Arrays, owner: str) -> None:
    if problem := _misfit(variables, arrays, owner):
        raise ValueError(f"{problem} {_ADVICE}")
    for variable, array in zip(variables, arrays, strict=True):
        variable.assign(array)


def saved_state_of(optimizer: keras.Optimizer) -> SavedState:
    return optimizer._accumulation


def ensure_built(optimizer: keras.Optimizer, variables: Sequence[Variable]) -> None:
    """Builds the optimizer if need be. Each replica calls it.

    Loaded state that did not fit raises again here, and so is never skipped silently.
    """
    if not optimizer.built or optimizer._accumulation.is_waiting():
        accumulator_of(optimizer).runtime.once(lambda: optimizer.build(variables))


@contextlib.contextmanager
def standing_in(optimizer: keras.Optimizer, accumulator: Accumulator) -> Iterator[None]:
    """Within the block, the wrapper has another accumulator, and its own is left alone."""
    before = {name: vars(optimizer)[name] for name in ("_accumulator", "_accumulation")}
    optimizer.__dict__.update(_accumulator=accumulator, _accumulation=SavedState(accumulator))
    try:
        yield
    finally:
        optimizer.__dict__.update(before)
