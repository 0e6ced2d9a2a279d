"""Keras's update formulas as single kernels, which pass over a variable once and need no XLA."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_accum._support.aliases import Function, Variable
from keras_accum.backend.tensorflow.runtime import keras_on_tf
from keras_accum.backend.tensorflow.runtime.batching import Gradient

# A kernel takes `1 - decay` in the variable's type, where Keras takes it in Python's.
_MOST_ROUNDING = 2e-5


def update(
    optimizer: keras.Optimizer,
    step: Function,
    gradient: Gradient,
    variable: Variable,
    rate: tf.Tensor,
) -> bool:
    """Does what the optimizer's `step` would do, if a kernel does the same. Returns whether."""
    if step not in _KERNELS or variable.dtype not in ("float32", "float64"):
        return False
    kernel, decays = _KERNELS[step]
    if isinstance(gradient, tf.IndexedSlices) and kernel is not _adam:
        return False
    if not all(_survives(getattr(optimizer, name), variable.dtype) for name in decays):
        return False

    def number(value: float | tf.Tensor) -> tf.Tensor:
        tensor = tf.convert_to_tensor(value, dtype_hint=variable.dtype)
        tensor = tf.cast(tensor, variable.dtype)
        return tf.reshape(tensor, ()) if tensor.shape.rank else tensor

    def slot(name: str) -> tf.Tensor:
        return keras_on_tf.slot(optimizer, name, variable).handle

    handle, gradient = keras_on_tf.tf_variable(variable).handle, tf.cast(gradient, variable.dtype)
    if isinstance(gradient, tf.IndexedSlices):
        gradient = tf.IndexedSlices(gradient.values, gradient.indices, tuple(variable.shape))
    return kernel(optimizer, number, slot, var=handle, grad=gradient, lr=number(rate))


def _survives(decay: float | keras.Variable, dtype: str) -> bool:
    if not isinstance(decay, int | float):
        return True  # A variable, which has that type already.
    rounded = float(np.array(decay, tf.as_dtype(dtype).as_numpy_dtype))
    return abs(rounded - decay) <= _MOST_ROUNDING * (1 - decay)


def _adam(adam: keras.Optimizer, number: Function, slot: Function, **given: tf.Tensor) -> bool:
    """Runs Adam's kernel. It serves AdamW too, whose decay Keras applies before the step."""
    if adam.amsgrad:
        return False
    step, beta_1, beta_2 = map(number, (adam.iterations + 1, adam.beta_1, adam.beta_2))
    slots = {"m": slot("momentums"), "v": slot("velocities")}
    powers = {"beta1_power": beta_1**step, "beta2_power": beta_2**step}
    given |= {**slots, **powers, "beta1": beta_1, "beta2": beta_2, "epsilon": number(adam.epsilon)}
    if isinstance(slices := given["grad"], tf.IndexedSlices):
        # Keras squares each occurrence of an id by itself. So one pass moves only the momentum, by
        # the slices' sum, and a second one does the rest, by the root of the sum of their squares.
        total, squares = (
            tf.math.unsorted_segment_sum(values, slices.indices, slices.dense_shape[0])
            for values in (slices.values, tf.square(slices.values))
        )
        # TensorFlow copies a table that is gathered from for each update, even by nothing.
        first = {"var": slots["v"], "lr": number(0), "beta2": number(1), "epsilon": number(1)}
        tf.raw_ops.ResourceApplyAdam(**given | first | {"grad": total})
        given |= {"beta1": number(1), "grad": tf.sqrt(squares)}
    tf.raw_ops.ResourceApplyAdam(**given)
    return True


def _sgd(sgd: keras.Optimizer, number: Function, slot: Function, **given: tf.Tensor) -> bool:
    if sgd.momentum:
        tf.raw_ops.ResourceApplyKerasMomentum(
            accum=slot("momentums"),
            momentum=number(sgd.momentum),
            use_nesterov=sgd.nesterov,
            **given,
        )
    else:
        tf.raw_ops.ResourceApplyGradientDescent(
            var=given["var"], alpha=given["lr"], delta=given["grad"]
        )
    return True


def _rmsprop(rms: keras.Optimizer, number: Function, slot: Function, **given: tf.Tensor) -> bool:
    """Runs RMSprop's kernel. That needs a slot for momentum, which Keras has only if it is used."""
    if not rms.momentum > 0:
        return False
    given |= {name: number(getattr(rms, name)) for name in ("rho", "momentum", "epsilon")}
    given |= {"ms": slot("velocities"), "mom": slot("momentums")}
    if rms.centered:
        tf.raw_ops.ResourceApplyCenteredRMSProp(mg=slot("average_gradients"), **given)
    else:
        tf.raw_ops.ResourceApplyRMSProp(**given)
    return True


_KERNELS: dict[Function, tuple[Any, tuple[str, ...]]] = {
    keras.optimizers.Adam.update_step: (_adam, ("beta_1", "beta_2")),
    keras.optimizers.SGD.update_step: (_sgd, ()),
    keras.optimizers.RMSprop.update_step: (_rmsprop, ("rho",)),
}
