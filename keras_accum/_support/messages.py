"""The two channels. A result that will differ from the large batch's is a warning.

All else goes to the logger, so that it cannot stop a program that turns warnings into errors.
"""

import contextlib
import logging
import warnings
from collections.abc import Hashable, Iterator

from keras_accum._support.causes import Cause

logger = logging.getLogger("keras_accum")
OUR_BUG = (
    "This is a bug in keras_accum, and not in your code. Please report it with this traceback, "
    "your versions of Keras and its backend, and the code of the step."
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
    """Tells the user of one compiled model each thing once.

    Attributes:
        warned: The causes that the user has been warned of, in order.
        is_silent: Whether to record them without telling anyone, as `verify` needs.
    """

    def __init__(self) -> None:
        self.warned: list[Cause] = []
        self.is_silent = False
        self._noticed: set[Hashable] = set()

    def warn(self, cause: Cause) -> None:
        if cause not in self.warned:
            self.warned.append(cause)
            if not self.is_silent:
                warnings.warn(cause.text(), stacklevel=2)

    def has_noticed(self, key: Hashable) -> bool:
        return key in self._noticed

    def notice(self, text: str, key: Hashable = None) -> None:
        """Notices with the same `key` count as one, even if their wording differs."""
        if (key or text) not in self._noticed and not self.is_silent:
            logger.warning("keras_accum: %s", text)
        self._noticed.add(key or text)
