"""The one way to put variables back as they were."""

import contextlib
from collections.abc import Hashable, Iterable, Iterator

import keras
import numpy as np

from keras_accum._support import keras_internals
from keras_accum._support.aliases import Data, Variable
from keras_accum.layers import model_state


class Snapshot:
    """The values that some variables have now, kept in host memory.

    Args:
        variables: Keras's or the backend's own.
        model: If it is given, the snapshot also covers its metrics and random generators. Those
            that it makes later are then restored to their first values.
    """

    def __init__(self, variables: Iterable[Variable], model: keras.Model | None = None) -> None:
        of_model = [] if model is None else [*model.metrics_variables, *model_state.seeds(model)]
        self._model = model
        self._variables = {self.key(variable): variable for variable in [*variables, *of_model]}
        self._saved = {key: self._save(variable) for key, variable in self._variables.items()}

    @staticmethod
    def key(variable: Variable) -> Hashable:
        """Returns what is the same for all objects that stand for one variable."""
        return id(variable)

    def changes(self) -> dict[Hashable, tuple[np.ndarray, np.ndarray]]:
        """Returns the old and the new value of each variable that has changed, by its key."""
        pairs = ((key, self._as_array(key), v.numpy()) for key, v in self._variables.items())
        return {
            key: (np.asarray(old), np.array(new))
            for key, old, new in pairs
            if not np.array_equal(old, new)
        }

    def restore(self) -> None:
        for key, variable in self._variables.items():
            self._put_back(variable, self._saved[key])
        if self._model is None:
            return
        for metric in self._model.metrics:
            if not any(self.key(variable) in self._saved for variable in metric.variables):
                metric.reset_state()
        for seed in keras_internals.seed_states(self._model):
            if self.key(seed) not in self._saved:
                seed.assign(seed.numpy() * [1, 0])  # A new generator has made no draws.

    @contextlib.contextmanager
    def restored_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.restore()
            raise

    def _save(self, variable: Variable) -> Data:
        return np.array(variable.numpy())

    def _as_array(self, key: Hashable) -> np.ndarray:
        return self._saved[key]

    def _put_back(self, variable: Variable, saved: Data) -> None:
        variable.assign(saved)
