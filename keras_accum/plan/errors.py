"""The ways in which planning can stop. The user sees `Refused`, and the others are handled."""

from keras_accum.plan.report import Place


class Refused(ValueError):
    """The large batch's result cannot be had. The message says why, and names the ways out."""

    # Or AutoGraph, in a user's `tf.function`, would raise an error of its own in its place.
    __init__ = Exception.__init__


class ConstantRows(ValueError):
    """The step holds its number of rows as a constant, so no plan serves any number of them."""

    def __init__(self, place: Place) -> None:
        super().__init__(f"The step holds its number of rows as a constant, at {place}.")
        self.place = place


class Unproven(Exception):
    """A rule cannot show that its op keeps rows apart, so the op runs whole."""
