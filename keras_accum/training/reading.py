"""Takes batches from Keras's iterator, and reads the next window's while the last one runs."""

import collections
from collections.abc import Iterator

import keras

from keras_accum._support.aliases import Data
from keras_accum.backend import backend
from keras_accum.training.holding import HostBatch


class Backlog:
    """What has been taken from one iterator, and not yet used."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._items: collections.deque[Data | HostBatch | Exception] = collections.deque()

    def next(self, iterator: Iterator[Data]) -> Data | HostBatch:
        """Returns the next batch, or raises what reading it has raised."""
        if not self._items:
            self._items.extend(backend.next_batches(self._model, iterator))
        if isinstance(item := self._items.popleft(), Exception):
            raise item
        return item

    def read_ahead(self, iterator: Iterator[Data], count: int) -> None:
        """Reads into host memory until so many batches wait."""
        try:
            while len(self._items) < count:
                for data in backend.next_batches(self._model, iterator):
                    self._items.append(HostBatch(backend.to_host(self._model, data)))
        except Exception as error:  # The batches before it still have their turn.
            self._items.append(error)

    def __bool__(self) -> bool:
        return bool(self._items)
