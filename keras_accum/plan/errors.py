"""The ways in which planning can stop. The user sees `Refused`, and the others are handled."""


class Refused(ValueError):
    """The step cannot be split at all."""

    # Or AutoGraph, in a user's `tf.function`, would raise an error of its own in its place.
    __init__ = Exception.__init__


class ConstantRows(ValueError):
    """The step holds its number of rows as a constant."""


class MaybeConstantRows(ConstantRows):
    """The step reshapes its rows by a number that may stand for those of a micro-batch."""


class NoPlan(Exception):
    """The step takes the plain loop. Its argument says why."""


class TwoReadings(NoPlan):
    """The step may be written for micro-batches, though it is valid on the whole batch too."""


class PlainAtTheseRows(NoPlan):
    """The step needs its number of rows, and for this one the plain loop serves it better."""


class Unproven(Exception):
    """A rule cannot show that its op keeps rows apart, so the op runs whole."""


class ViewsFirst(Exception):
    """Its argument has the inputs whose rows lie on their second axis. Planning starts anew."""
