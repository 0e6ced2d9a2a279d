"""Snapshots of variables that may have a copy on each replica."""

from collections.abc import Hashable

import numpy as np
import tensorflow as tf

from keras_accum._support.aliases import Variable
from keras_accum.backend.tensorflow.runtime import distribute, keras_on_tf
from keras_accum.layers import snapshot

# Some copies of a variable, and the value that they all had.
_Saved = list[tuple[list[tf.Variable], tf.Tensor]]


class Snapshot(snapshot.Snapshot):
    """A snapshot of every replica's copy. It must be taken and restored across replicas."""

    @staticmethod
    def key(variable: Variable) -> Hashable:
        return id(keras_on_tf.first_copy(variable).handle)

    def _save(self, variable: Variable) -> _Saved:
        copies, saved = distribute.all_copies(keras_on_tf.tf_variable(variable)), []
        # Mirrored copies are equal, so one value serves all.
        is_mirrored = len(copies) > 1 and distribute.sharing(copies[0]) == "mirrored"
        for group in [copies] if is_mirrored else ([copy] for copy in copies):
            with tf.device(group[0].device):
                value = group[0].read_value()
            with tf.device(distribute.host_of(group[0].device)):
                saved.append((group, tf.identity(value)))
        return saved

    def _as_array(self, key: Hashable) -> np.ndarray:
        return self._saved[key][0][1].numpy()

    def _put_back(self, variable: Variable, saved: _Saved) -> None:
        for copies, value in saved:
            for copy in copies:
                with tf.device(copy.device):
                    tf.raw_ops.AssignVariableOp(resource=copy.handle, value=value)
