"""FSDP on devices that do not divide a model's width.

JAX passes only evenly sharded arrays between programs, so there such an axis ends in zeros. Within
a program XLA pads an uneven shard in the same way, so neither conversion sends anything.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def padded_shape(shape: tuple[int, ...], sharding: Any) -> tuple[int, ...]:
    """The least that `sharding` divides evenly."""
    if not isinstance(sharding, jax.NamedSharding):
        return shape
    sizes = list(shape)
    for axis, mesh_axes in enumerate(tuple(sharding.spec)[: len(shape)]):
        parts = math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(mesh_axes))
        sizes[axis] += -sizes[axis] % parts
    return tuple(sizes)


def placed_like(like: jax.ShapeDtypeStruct, sharding: jax.NamedSharding) -> jax.ShapeDtypeStruct:
    return like.update(shape=padded_shape(like.shape, sharding), sharding=sharding)


def padded(array: Any, sharding: Any) -> Any:
    """An array of NumPy's stays on the host."""
    sizes = zip(array.shape, padded_shape(array.shape, sharding), strict=True)
    widths = [(0, even - size) for size, even in sizes]
    pad = np.pad if isinstance(array, np.ndarray) else jnp.pad
    return pad(array, widths) if any(extra for _, extra in widths) else array


def trimmed(array: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
    """Undoes `padded`, for an array of NumPy's too."""
    return array if array.shape == like.shape else array[tuple(map(slice, like.shape))]
