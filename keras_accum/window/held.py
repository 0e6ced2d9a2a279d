"""What the window knows of batches that wait for it to be full."""

import warnings
from collections.abc import Sequence
from typing import Any


class Held:
    """The batches that a window holds in place of their gradients. This class holds none.

    A model with the mixin gives the window a subclass, which knows how to run them.
    """

    @property
    def batches(self) -> Sequence[Any]:
        return ()

    def flush(self) -> bool:
        """Runs the batches as a window. Returns whether there were any that it could run so."""
        return False

    def release(self) -> None:
        """Streams the batches, so that the window has their gradients and holds nothing."""

    def drop(self) -> None:
        """Forgets the batches."""

    def warn_of_saving(self) -> None:
        if self.batches:
            warnings.warn(
                f"The window holds {len(self.batches)} batches that have not been trained on yet. "
                "They are your data, so they are not saved, and the file will open with an empty "
                "window. Save after an update, or call `optimizer.flush()` first.",
                stacklevel=2,
            )
