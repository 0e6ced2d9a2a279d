"""What the library says while it trains, all of it through the `keras_accum` logger."""

import contextlib
import logging
from collections.abc import Hashable, Iterator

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
            f"{error}). {OUR_BUG}"
        ) from error


class Messages:
    """Tells the user of one compiled model each thing once, and prints at most one line.

    Messages with the same `key` count as one, even if their wording differs.
    """

    def __init__(self, is_silent: bool = False) -> None:
        self._is_silent, self._has_printed = is_silent, False
        self._told: set[Hashable] = set()

    def notice(self, text: str, key: Hashable = None) -> None:
        """Tells of memory or time that the user could save. Only the first is a warning."""
        if self._tell(logging.INFO if self._has_printed else logging.WARNING, text, key):
            self._has_printed = True

    def info(self, text: str, key: Hashable = None) -> None:
        """Tells of something that the user need not act on."""
        self._tell(logging.INFO, text, key)

    def announce(self, text: str | None) -> None:
        """Prints a choice that was made for the user, such as the size of micro-batch."""
        if text and not self._is_silent:
            print(f"keras_accum: {text}", flush=True)
            self._has_printed = True

    def has_told(self, key: Hashable) -> bool:
        return key in self._told

    def _tell(self, level: int, text: str, key: Hashable) -> bool:
        is_new = (key or text) not in self._told and not self._is_silent
        self._told.add(key or text)
        if is_new:
            logger.log(level, "keras_accum: %s", text)
        return is_new
