"""The devices that `keras.distribution` has set, and how a batch gets onto them."""

from typing import Any

import jax
import keras
import numpy as np

from keras_accum._support.aliases import Data


def mesh() -> Any:
    distribution = keras.distribution.distribution()
    return distribution and distribution.device_mesh.backend_mesh


def batch_axis() -> str | None:
    """Returns the name of the mesh's axis along which the devices share a batch's rows."""
    distribution = keras.distribution.distribution()
    name = distribution and distribution.batch_dim_name
    return name if name and name in mesh().shape else None


def replicas() -> int:
    return mesh().shape[batch_axis()] if batch_axis() else 1


def memory_limit() -> int | None:
    """Returns the bytes that one device can hold, if it says so. A CPU does not."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


def to_host(data: Data) -> Data:
    """Returns a copy of this process's rows in host memory."""

    def copy(leaf: Any) -> np.ndarray:
        if getattr(leaf, "is_fully_addressable", True):
            return np.array(leaf.todense() if hasattr(leaf, "todense") else leaf)
        shards = {shard.index[0].start or 0: shard.data for shard in leaf.addressable_shards}
        return np.concatenate([shards[start] for start in sorted(shards)])

    return jax.tree.map(copy, data, is_leaf=lambda leaf: hasattr(leaf, "shape"))


def sharding_of(shape: tuple[int, ...]) -> Any:
    """Returns how the devices share an input. They all get one whose rows do not divide."""
    if not mesh():
        return None
    is_shared = shape and shape[0] * jax.process_count() % replicas() == 0
    return jax.NamedSharding(mesh(), jax.P(batch_axis()) if is_shared else jax.P())


def to_devices(data: Data) -> Data:
    """Undoes `to_host`."""
    if not mesh():
        return jax.device_put(data)
    return jax.tree.map(
        lambda leaf: jax.make_array_from_process_local_data(sharding_of(leaf.shape), leaf), data
    )
