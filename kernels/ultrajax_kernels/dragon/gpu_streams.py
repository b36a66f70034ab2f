"""Rings of tiles in shared memory, through which a block's two workers read their operands.

How they are filled depends on the card: see `gpu_streams_hopper` and `gpu_streams_mma`.
"""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from ultrajax_kernels import backends, instructions, mosaic
from ultrajax_kernels.instructions import Ref

WORKERS = 2
_RESERVED = 2048  # bytes of shared memory, for barriers and alignment


class Ring(NamedTuple):
    """Scratch types, or inside a kernel their references."""

    tiles: Ref
    filled: Ref  # on Hopper a barrier for each tile, and elsewhere None
    freed: Ref  # on Hopper the same, and elsewhere one barrier


class Wanted(NamedTuple):
    """A ring for `fills` matrices or int32 vectors, as deep as shared memory allows."""

    depth: int  # at most
    fills: int
    shape: tuple[int, ...]
    cluster: str | None = None


def scratch(*types: Any) -> Any:
    """A tree of scratch types, with a Ring for each Wanted. The largest give way until all fit."""
    leaves, tree = jax.tree.flatten(list(types), is_leaf=lambda node: isinstance(node, Wanted))
    depths = {i: min(x.depth, x.fills) for i, x in enumerate(leaves) if isinstance(x, Wanted)}

    def made(index: int) -> Any:
        return _ring(leaves[index], depths[index]) if index in depths else leaves[index]

    def size(index: int) -> int:
        parts = (x for x in jax.tree.leaves(made(index)) if hasattr(x, "transforms"))
        return sum(math.prod(x.shape) * jnp.dtype(x.dtype).itemsize for x in parts)

    while sum(map(size, range(len(leaves)))) > backends.current_card().shared_memory - _RESERVED:
        depths[max(depths, key=lambda i: size(i) // depths[i] * (depths[i] - 1))] -= 1
    return jax.tree.unflatten(tree, map(made, range(len(leaves))))


def shared(*shape: int) -> Any:
    """The scratch type of bfloat16 matrices that the matrix units can read."""
    return plgpu.SMEM(shape, jnp.bfloat16, transforms=mosaic.swizzled())


def select(matrices: Ref, index: jax.Array | int) -> Ref:
    """matrices[index], worked out where it is used.

    A product reads a matrix through one 64-bit descriptor per 16 columns. Hoisted out of the
    loop, these would spill.
    """
    return matrices.at[jax.lax.optimization_barrier(jnp.int32(index))]


@dataclasses.dataclass
class Stream(abc.ABC):
    """In each step, one tile from each source. Both workers take and free every tile, in order.

    A worker that has loaded from a tile must `commit`, as `write` does, before it frees it.
    """

    ring: Ring
    steps: int
    sources: list[Callable[[Any], Ref]]  # step -> the tile in device memory
    cluster: str | None = None

    @abc.abstractmethod
    def take(self, step: jax.Array, index: int = 0) -> Ref: ...

    @abc.abstractmethod
    def free(self, step: jax.Array, index: int = 0) -> None: ...

    def multiply(
        self, total: instructions.Accumulator, x: Any, step: jax.Array, index: int, transposed: bool
    ) -> None:
        """Starts adding x @ tile. Call `multiplied` once that product has ended."""
        tile = self.take(step, index)
        total.add(x, tile.transpose((1, 0)) if transposed else tile)
        if not instructions.is_hopper():  # it has ended already
            self.free(step, index)

    def multiplied(self, step: jax.Array, index: int = 0) -> None:
        if instructions.is_hopper():
            self.free(step, index)

    @property
    def depth(self) -> int:
        return self.ring.tiles.shape[0]

    def count(self, step: Any, index: int) -> Any:
        return step * len(self.sources) + index

    def slot(self, step: Any, index: int) -> Any:
        count = self.count(step, index)
        return count % self.depth if isinstance(count, int) else jax.lax.rem(count, self.depth)


def _ring(wanted: Wanted, depth: int) -> Ring:
    shape, cluster = (depth, *wanted.shape), wanted.cluster
    tiles = shared(*shape) if len(shape) == 3 else plgpu.SMEM(shape, jnp.int32)
    if not instructions.is_hopper():
        return Ring(tiles, None, plgpu.Barrier(num_arrivals=WORKERS))
    freed: Any = plgpu.Barrier(num_arrivals=WORKERS, num_barriers=depth)
    if cluster:
        freed = plgpu.ClusterBarrier(
            collective_axes=(cluster,), num_arrivals=WORKERS, num_barriers=depth
        )
    return Ring(tiles, plgpu.Barrier(num_barriers=depth), freed)
