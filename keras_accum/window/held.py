"""What the window knows of batches that wait for it to be full."""

from collections.abc import Sequence

from keras_accum._support.aliases import Data
from keras_accum._support.messages import logger


class Held:
    """The batches that a window holds in place of their gradients. This class holds none.

    A model with the mixin gives the window a subclass, which knows how to run them.

    Attributes:
        is_fit_starting: Whether a `fit` has begun and has not yet read a batch.
    """

    is_fit_starting = False

    @property
    def batches(self) -> Sequence[Data]:
        return ()

    def flush(self) -> bool:
        """Runs the batches as a window. Returns whether there were any."""
        return False

    def drop(self) -> None:
        """Forgets the batches."""

    def on_load(self, count: int) -> None:
        """Is told that state has been loaded, which was saved while so many batches waited.

        Those are the user's data, so no file has them.
        """
        self.drop()
        if count and not self.is_fit_starting:
            batches = f"{count} batches" if count > 1 else "batch"
            logger.warning(
                "keras_accum: This was saved before its window was full, and has the model as of "
                "the last update. To resume exactly, feed the last %s again.",
                batches,
            )
