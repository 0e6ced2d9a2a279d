"""The one way to put variables back as they were."""

import contextlib
from collections.abc import Iterable, Iterator

import keras
import tensorflow as tf

from keras_accum._support import keras_internals
from keras_accum._support.aliases import Variable
from keras_accum.backend.tensorflow.runtime import distribute, keras_on_tf
from keras_accum.models import model_state


class Snapshot:
    """The values that some variables have now, kept in host memory.

    It covers every replica's copy of them, so take it and restore it across replicas.

    Args:
        variables: Keras's or TensorFlow's.
        model: If it is given, the snapshot also covers its metrics and random generators. Those
            that it makes later are then restored to their first values.
    """

    def __init__(self, variables: Iterable[Variable], model: keras.Model | None = None) -> None:
        of_model = [] if model is None else [*model.metrics_variables, *model_state.seeds(model)]
        known = {id(variable): variable for variable in [*variables, *of_model]}
        self._model, self._known = model, known.keys()
        self._saved = []
        for variable in map(keras_on_tf.tf_variable, known.values()):
            copies = distribute.all_copies(variable)
            # Mirrored copies are equal, so one value serves all.
            is_mirrored = len(copies) > 1 and distribute.sharing(copies[0]) == "mirrored"
            for group in [copies] if is_mirrored else ([copy] for copy in copies):
                with tf.device(group[0].device):
                    value = group[0].read_value()
                with tf.device(distribute.host_of(group[0].device)):
                    self._saved.append((group, tf.identity(value)))

    def restore(self) -> None:
        for copies, value in self._saved:
            for copy in copies:
                with tf.device(copy.device):
                    tf.raw_ops.AssignVariableOp(resource=copy.handle, value=value)
        if self._model is None:
            return
        for metric in self._model.metrics:
            if not any(id(variable) in self._known for variable in metric.variables):
                metric.reset_state()
        for seed in keras_internals.seed_states(self._model):
            if id(seed) not in self._known:
                seed.assign(seed.numpy() * [1, 0])  # A new generator has made no draws.

    @contextlib.contextmanager
    def restored_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.restore()
            raise
