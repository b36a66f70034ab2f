"""FSDP: each device holds one shard of a weight, and all-gathers it just before its use."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from ultrajax.models.rounding import widened

Tree = TypeVar("Tree")


def _send(part: jax.Array, axis: int, mesh_axes: tuple[str, ...], dtype: jnp.dtype) -> jax.Array:
    return jax.lax.all_gather(part.astype(dtype), mesh_axes, axis=axis, tiled=True)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Shard:
    """A pytree in a weight's place, so that slicing and scanning act on the shard."""

    part: jax.Array
    axis: int = dataclasses.field(metadata={"static": True})  # counted from the end
    size: int = dataclasses.field(metadata={"static": True})  # of that axis, without padding
    mesh_axes: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    dtype: jnp.dtype = dataclasses.field(metadata={"static": True})
    send: Callable[..., jax.Array] = dataclasses.field(default=_send, metadata={"static": True})

    def whole(self) -> jax.Array:
        axis = self.axis % self.part.ndim
        padded = _gather(self.send, widened(self.part), axis, self.mesh_axes, self.dtype)
        return jax.lax.slice_in_dim(padded, 0, self.size, axis=axis)


def has_shards(tree: Any) -> bool:
    return any(map(_is_shard, jax.tree.leaves(tree, is_leaf=_is_shard)))


def gathered(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: x.whole() if _is_shard(x) else x, tree, is_leaf=_is_shard)


def _is_shard(node: Any) -> bool:
    return isinstance(node, Shard)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 2, 3, 4))
def _gather(
    send: Callable[..., jax.Array],
    part: jax.Array,
    axis: int,
    mesh_axes: tuple[str, ...],
    dtype: jnp.dtype,
) -> jax.Array:
    """The weights travel in few bits, but the replicas' gradients are summed in float32."""
    return send(part, axis, mesh_axes, dtype)


def _scatter(
    send: Any, axis: int, mesh_axes: tuple[str, ...], dtype: jnp.dtype, _: None, gradient: jax.Array
) -> tuple[jax.Array]:
    wide = gradient.astype(jnp.float32)
    return (jax.lax.psum_scatter(wide, mesh_axes, scatter_dimension=axis, tiled=True),)


_gather.defvjp(lambda *args: (_gather(*args), None), _scatter)
