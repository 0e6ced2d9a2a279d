"""The window on JAX, where a compiled step takes the variables' values and returns new ones."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import keras
from jax import lax
from jax.extend.core import jaxpr_as_fun

from keras_accum._support.aliases import Data, Variable
from keras_accum.backend.jax import internals
from keras_accum.backend.jax.scopes import InnerScope, is_stateless
from keras_accum.window import accumulator, loss_scale, runtime, sums

T = TypeVar("T")


class Runtime(runtime.Runtime):
    """The window's `Runtime` on JAX, which shows all devices as one and so has no replicas."""

    def is_tracing(self) -> bool:
        return is_stateless()

    def create(self, make: Callable[[], T]) -> T:
        if not is_stateless():
            return make()
        with internals.without_stateless_scope(), jax.core.eval_context():
            return make()

    def has_values(self, variables: Sequence[Variable]) -> bool:
        return not any(map(internals.is_emptied, variables))

    def read(self, variable: Variable) -> jax.Array:
        # The next step may reuse the variable's own buffer.
        return variable.value if is_stateless() else jnp.array(variable.value)

    def when(
        self,
        condition: jax.Array,
        action: Callable[[], None],
        otherwise: Callable[[], None] = lambda: None,
    ) -> None:
        if not isinstance(condition, jax.core.Tracer):
            super().when(condition, action, otherwise)
            return
        branches = [_traced(action), _traced(otherwise)]
        variables = {id(variable): variable for _, written in branches for variable in written}
        before = {key: variable.value for key, variable in variables.items()}

        def branch(run: Callable[[], Data], written: Sequence[Variable]) -> Callable[[], Data]:
            return lambda: before | dict(zip(map(id, written), run(), strict=True))

        for key, value in lax.cond(condition, *(branch(*traced) for traced in branches)).items():
            variables[key].assign(value)


def _traced(action: Callable[[], None]) -> tuple[Callable[[], Data], list[Variable]]:
    """Returns a function that gives what the action assigns, and the variables that this is for."""
    scope = InnerScope()

    def run() -> list[jax.Array]:
        with scope:
            action()
        return list(map(scope.get_current_value, scope.written))

    return jaxpr_as_fun(jax.make_jaxpr(run)()), scope.written


class LossScale(loss_scale.LossScale):
    """The loss scale on JAX. In a stateless step, Keras drops the count of `scale_loss`'s calls.

    So there all gradients count as scaled, once it has been called.
    """

    _is_used = False

    def scale_loss(self, loss: jax.Array) -> jax.Array:
        if not is_stateless() and not isinstance(loss, jax.core.Tracer):
            return super().scale_loss(loss)
        self.follow_global_policy()
        self._is_used = self.enabled
        return loss * self.value() if self.enabled else loss

    def _shows_scaling(self, gradients: Sequence[jax.Array]) -> bool:
        return self._is_used


class Window(sums.Window):
    def open_moments(self) -> list[keras.Variable]:
        """Returns none, since the number of `optimizer.variables` must not change in `fit`."""
        return []


class Accumulator(accumulator.Accumulator):
    window_type, loss_scale_type = Window, LossScale

    def variables(self) -> list[keras.Variable]:
        # `fit` asks for these as each epoch begins, and runs no other code of the wrapper's.
        if self.guarded() and not (is_stateless() or self.has_lost_state()):
            self.warn_if_stuck()
        # A step can change only what is among its state.
        return [*super().variables(), self.updated, *([] if self.norm is None else [self.norm])]

    def has_lost_state(self) -> bool:
        return internals.is_emptied(self.window.pending)

    def empty_for_plan(self) -> None:
        """Within the user's own trace a plan leaves the buffers alone, so they may hold sums."""
        if not is_stateless():
            super().empty_for_plan()

    def stateless(
        self, apply: Callable[[], None], state: Sequence[jax.Array], weights: Sequence[jax.Array]
    ) -> tuple[list[jax.Array], ...]:
        if not self.built:
            raise ValueError(
                "`stateless_apply` needs an optimizer that is built. Call "
                "`optimizer.build(model.trainable_variables)` first."
            )
        variables = self.variables()
        if (len(state), len(weights)) != (len(variables), len(self.targets)):
            raise ValueError(
                f"`stateless_apply` takes the values of all {len(variables)} "
                f"`optimizer.variables`, and of the {len(self.targets)} variables that it was "
                f"built for. Received {len(state)} and {len(weights)} values."
            )
        given = zip([*variables, *self.targets], [*state, *weights], strict=True)
        with keras.StatelessScope(list(given)) as scope:
            apply()
        return tuple([*map(scope.get_current_value, group)] for group in (self.targets, variables))

    def _watch_streak(self, streak: jax.Array) -> None:
        """Warns only outside a trace, since a callback would keep the step out of JAX's cache."""
        if not isinstance(streak, jax.core.Tracer):
            self.warn_if_stuck(streak)
