"""Lets a step that reads and assigns variables run on JAX too, so that one model serves both."""

import functools

import keras
from reference import BACKEND, tf


def stateful(step):
    """On JAX the step then also takes the model's state, and returns the new one."""

    @functools.wraps(step)
    def stateless(model, *args):
        if len(args) == 1:  # By way of `super()`.
            return step(model, *args)
        state, data = args
        groups = [model.trainable_variables, model.non_trainable_variables]
        groups += [model.optimizer.variables] * (len(state) == 4) + [model.metrics_variables]
        given = zip(keras.tree.flatten(groups), keras.tree.flatten(state), strict=True)
        with keras.StatelessScope(list(given)) as scope:
            logs = step(model, data)
        return logs, tuple([*map(scope.get_current_value, group)] for group in groups)

    return stateless if BACKEND == "jax" else step


def differentiate(model, objective, jit=False):
    """Returns the loss, and the gradients of the scaled loss for the model's weights."""
    if BACKEND != "jax":
        with tf.GradientTape() as tape:
            loss = objective()
            scaled = model.optimizer.scale_loss(loss)
        return loss, tape.gradient(scaled, model.trainable_weights)
    import jax

    weights = model.trainable_weights
    others = [*model.non_trainable_variables, *model.metrics_variables, *model.optimizer.variables]
    before = [variable.value for variable in others]

    def scaled(values):
        given = zip([*weights, *others], [*values, *before], strict=True)
        with keras.StatelessScope(list(given), collect_losses=True) as scope:
            loss = objective()
            return model.optimizer.scale_loss(loss), (loss, [*map(scope.get_current_value, others)])

    run = jax.jit(jax.grad(scaled, has_aux=True)) if jit else jax.grad(scaled, has_aux=True)
    gradients, (loss, after) = run([own.value for own in weights])
    for variable, value in zip(others, after, strict=True):
        variable.assign(value)
    return loss, gradients
