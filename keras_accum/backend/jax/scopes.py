"""Keras's variables within a part of a trace, whose assignments must not leak out of it."""

from collections.abc import Iterable

import jax
import keras

from keras_accum.backend.jax import internals


class InnerScope(keras.StatelessScope):
    """Reads what the scope around it has, and keeps assignments and losses to itself."""

    def __init__(self, given: Iterable[tuple[keras.Variable, jax.Array]] = ()) -> None:
        self._outer = internals.stateless_scope()
        super().__init__(list(given), collect_losses=True, initialize_variables=False)
        self._written: dict[int, keras.Variable] = {}

    @property
    def written(self) -> list[keras.Variable]:
        return list(self._written.values())

    def has_effects_beside(self, seeds: Iterable[keras.Variable]) -> bool:
        """Whether a loss was added within it, or any other variable than these was assigned."""
        return bool(self.losses or self._written.keys() - set(map(id, seeds)))

    def add_update(self, update: tuple[keras.Variable, jax.Array]) -> None:
        super().add_update(update)
        self._written[id(update[0])] = update[0]

    def get_current_value(self, variable: keras.Variable) -> jax.Array:
        assigned = super().get_current_value(variable)
        return (
            self._outer.get_current_value(variable)
            if assigned is None and self._outer
            else assigned
        )


def is_stateless() -> bool:
    return internals.stateless_scope() is not None
