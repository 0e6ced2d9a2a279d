"""The devices that `keras.distribution` has set, and how a batch gets onto them."""

from collections.abc import Collection, Mapping

import jax
import keras
import numpy as np

from keras_accum._support import memory
from keras_accum._support.aliases import Data, Run


def mesh() -> jax.sharding.Mesh:
    distribution = keras.distribution.distribution()
    return distribution and distribution.device_mesh.backend_mesh


def mesh_shape() -> Mapping[str, int]:
    return mesh().shape if mesh() else {}


def batch_axis() -> str | None:
    """Returns the name of the mesh's axis along which the devices share a batch's rows."""
    distribution = keras.distribution.distribution()
    name = distribution and distribution.batch_dim_name
    return name if name in mesh_shape() else None


def replicas() -> int:
    return mesh().shape[batch_axis()] if batch_axis() else 1


def on_each(function: Run, axes: Collection[str], in_specs: Data, out_specs: Data) -> Run:
    """Returns a function that runs this one on each device along these axes of the mesh."""

    def run(*args: Data) -> Data:
        # An empty array that enters `shard_map` crashes jaxlib 0.11, so those are made within.
        leaves, structure = jax.tree.flatten(args)
        empty = {i: leaf for i, leaf in enumerate(leaves) if not np.size(leaf)}

        def within(*given: Data) -> Data:
            arrays = list(structure.flatten_up_to(given))
            for i, leaf in empty.items():
                arrays[i] = jax.numpy.zeros(leaf.shape, leaf.dtype)
            return function(*structure.unflatten(arrays))

        is_nested = bool(jax.sharding.get_abstract_mesh().manual_axes)
        return jax.shard_map(
            within,
            mesh=None if is_nested else mesh(),
            in_specs=tuple(in_specs),
            out_specs=out_specs,
            axis_names=set(axes),
            check_vma=False,
        )(*structure.unflatten([None if i in empty else leaf for i, leaf in enumerate(leaves)]))

    return run


def free_memory() -> int | None:
    """Returns the bytes that one device has left, if it says so. CPUs share what the host has."""
    device = jax.local_devices()[0]
    if "bytes_limit" in (statistics := device.memory_stats() or {}):
        return statistics["bytes_limit"] - statistics.get("bytes_in_use", 0)
    sharing = len(mesh().local_devices) if mesh() else 1
    return memory.free_on_host() // sharing if device.platform == "cpu" else None


def has_own_memory() -> bool:
    """Whether moving a tensor to the host makes room on the device."""
    return jax.default_backend() in ("gpu", "tpu")


def to_host(data: Data) -> Data:
    """Returns a copy of this process's rows in host memory."""

    def copy(leaf: Data) -> np.ndarray:
        if getattr(leaf, "is_fully_addressable", True):
            return np.array(leaf.todense() if hasattr(leaf, "todense") else leaf)
        shards = {shard.index[0].start or 0: shard.data for shard in leaf.addressable_shards}
        return np.concatenate([shards[start] for start in sorted(shards)])

    return jax.tree.map(copy, data, is_leaf=lambda leaf: hasattr(leaf, "shape"))


def sharding_of(shape: tuple[int, ...]) -> jax.NamedSharding:
    """Returns how the devices share an input. They all get one whose rows do not divide."""
    if not mesh():
        return None
    is_shared = shape and shape[0] * jax.process_count() % replicas() == 0
    return jax.NamedSharding(mesh(), jax.P(batch_axis()) if is_shared else jax.P())


def as_array(leaf: Data) -> jax.Array:
    """Converts an array as `fit` does. Under `explicit_x64`, JAX keeps 64 bits only on request."""
    keeps_bits = jax.config.jax_explicit_x64_dtypes.name == "ALLOW"
    return jax.numpy.asarray(leaf, getattr(leaf, "dtype", None) if keeps_bits else None)


def to_devices(data: Data) -> Data:
    """Undoes `to_host`."""

    def spread(leaf: np.ndarray) -> jax.Array:
        array = as_array(leaf) if leaf.itemsize >= 8 else leaf
        return jax.make_array_from_process_local_data(sharding_of(leaf.shape), array)

    return jax.tree.map(spread if mesh() else as_array, data)
