"""The two channels. A result that will differ from the large batch's is a warning.

All else goes to the logger, so that it cannot stop a program that turns warnings into errors.
"""

import contextlib
import logging
import re
import warnings
from collections.abc import Hashable, Iterator, Sequence

import keras

logger = logging.getLogger("keras_accum")
OUR_BUG = (
    "This is a bug in keras_accum, and not in your code. Please report it with this traceback, "
    "your versions of Keras and TensorFlow, and the code of the step."
)


class OurBug(RuntimeError):
    """Planning has failed through no fault of the user's."""


@contextlib.contextmanager
def blaming_us(*expected: type[Exception]) -> Iterator[None]:
    """Within it, any error but the `expected` ones is a bug in planning."""
    try:
        yield
    except Exception as error:
        if isinstance(error, (OurBug, MemoryError, *expected)):
            raise
        raise OurBug(
            f"The step could not be planned, so nothing was trained ({type(error).__name__}: "
            f"{error}). {OUR_BUG} Until it is mended, `accumulation_steps` may serve in place of "
            "`micro_batch_size`."
        ) from error


class Messages:
    """Says each thing once. `key` tells things apart whose wording may change."""

    def __init__(self) -> None:
        self.said: dict[Hashable, str] = {}
        self.warned: list[str] = []
        self.is_silent = False

    def _is_new(self, key: Hashable, text: str) -> bool:
        is_new = key not in self.said
        self.said[key] = text
        return is_new

    def warn(self, text: str) -> None:
        if self._is_new(text, text):
            self.warned.append(text)
            if not self.is_silent:
                warnings.warn(text, stacklevel=2)

    def notice(self, text: str, key: Hashable = None) -> None:
        if self._is_new(key or text, text) and not self.is_silent:
            logger.warning("keras_accum: %s", text)


def names(layers: Sequence[keras.Layer | str]) -> str:
    shown = ", ".join(f"'{getattr(layer, 'name', layer)}'" for layer in layers[:3])
    return shown if len(layers) <= 3 else f"{shown} and {len(layers) - 3} more"


def pooled(layers: Sequence[keras.Layer | str], can_split: bool = True) -> str:
    fix = (
        'Compile with `micro_batch_size` and `batch_norm="exact"`, or freeze'
        if can_split
        else "Freeze"
    )
    return (
        f"BatchNormalization in training mode ({names(layers)}) normalises each micro-batch by its "
        f"own moments, so gradients differ from the large batch's. {fix} the layers."
    )


def without_split(text: str) -> str:
    """The text without its advice of `micro_batch_size`, for a model that would be refused."""
    sentences = re.split(r"(?<=\.) (?=[A-Z])", text)
    kept = (re.sub(r", or compile with `micro_batch_size`.*", ".", own) for own in sentences)
    return " ".join(own for own in kept if "micro_batch_size" not in own)
