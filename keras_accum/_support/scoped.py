"""Values that hold in one thread for the length of a `with` block.

They serve where a value cannot be passed as an argument, because Keras's code or the user's lies
in between. Each replica has a thread of its own, and so has its own values.
"""

import contextlib
import threading
from collections.abc import Hashable, Iterator
from typing import Any

_thread = threading.local()


@contextlib.contextmanager
def setting(key: Hashable, value: object) -> Iterator[None]:
    """Within the block, `current(key)` gives this value in place of any outer one."""
    values, outer = vars(_thread).setdefault("values", {}), current(key)
    values[key] = value
    try:
        yield
    finally:
        if outer is None:
            del values[key]
        else:
            values[key] = outer


def current(key: Hashable) -> Any:
    """Returns the innermost value that this thread holds for the key, or None."""
    return vars(_thread).get("values", {}).get(key)
