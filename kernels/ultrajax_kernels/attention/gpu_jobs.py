"""What the attention kernels divide their work into.

In a job, a warpgroup owns some rows of one head (queries, or keys) and sweeps over the blocks of
the other side that its spans reach. Arrays are either `Heads` or vectors [B, heads or 1, T].
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ultrajax_kernels import backends, mosaic
from ultrajax_kernels.attention.gpu_spans import Spans, masker
from ultrajax_kernels.attention.gpu_tiles import Tiles
from ultrajax_kernels.attention.rotary import rotate
from ultrajax_kernels.instructions import TILE
from ultrajax_kernels.padding import round_up

_ALIGNMENT = 1024  # of a buffer in shared memory; all the barriers together take less


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Heads:
    """Consecutive heads of an array [B, T, all heads, h], which kernels use where they lie."""

    array: Any
    first: int = dataclasses.field(metadata={"static": True})
    count: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, array: Any) -> "Heads":
        return cls(array, 0, array.shape[2])


class Ring(Protocol):
    """Blocks of some arrays, on their way through shared memory."""

    def wait(self, step: jax.Array) -> list[Any]: ...

    def at(self, step: jax.Array) -> list[Any]:
        """The blocks of a step that has been waited for."""

    def free(self, step: jax.Array, predicate: jax.Array | None = None) -> None: ...


@dataclasses.dataclass(frozen=True)
class Job:
    """What one warpgroup sees of its sweep, which takes the steps from `start` up to `stop`."""

    own: Sequence[Any]  # its rows of the owned arrays, in registers or in shared memory
    once: Sequence[jax.Array]  # its rows of the arrays that no product reads, in registers
    rings: Sequence[Ring]
    scalars: Any
    head: jax.Array
    first_row: jax.Array
    start: jax.Array
    stop: jax.Array  # above start
    place: Callable[[jax.Array], tuple[jax.Array, jax.Array]]  # step -> first column, its head
    mask: Callable[[jax.Array, jax.Array, float], jax.Array]  # (step, tile, fill outside the spans)
    own_at: Callable[[jax.Array], Sequence[Any]]  # step -> `own`, for that step's products


class Inputs(NamedTuple):
    """Arrays outside a kernel, and references inside."""

    spans: Spans
    own: Sequence[Any]
    streams: Sequence[Sequence[Any]]  # each gets a ring, whose every step is waited for and freed
    once: Sequence[Heads] = ()
    scalars: Any = None
    cos_sin: Any = None  # the first result is rotated back by it


@dataclasses.dataclass(frozen=True)
class Plan:
    """The sizes of a sweep, and what its jobs read and write."""

    tiles: Tiles
    batch: int
    rows: int
    heads: int  # of the jobs and of their results
    columns: int
    column_heads: int
    width: int
    rows_are_keys: bool

    @property
    def repeats(self) -> int:
        """How many heads of the other side a job meets."""
        return max(1, self.column_heads // self.heads)

    @property
    def cluster(self) -> int:
        """Thread blocks on neighbouring heads, which share each copy of the other side."""
        size, ratio = self.tiles.cluster, self.heads / self.column_heads
        return size if ratio % size == 0 and backends.current_card().multiprocessors >= size else 1

    @property
    def swizzle(self) -> int:
        """The columns of a tile in shared memory. Both sums of a step go in whole tiles."""
        return math.gcd(64, self.width, self.tiles.block)

    def reach(self, spans: Spans, batch: jax.Array, first_row: jax.Array) -> tuple[Any, Any]:
        """The range of a job's visits, each to one block of one head. It is never empty."""
        size, last_row = self.tiles.block, first_row + self.tiles.rows - 1
        low, high = spans.of_row(batch, first_row)[0], spans.of_row(batch, last_row)[1]
        start = 0 if low is None else divide(jnp.clip(low, 0, self.columns - 1), size)[0]
        last = self.columns - 1 if high is None else jnp.clip(high - 1, 0, self.columns - 1)
        stop = jnp.maximum(divide(last, size)[0], start) + 1
        return start * self.repeats, stop * self.repeats

    def place(self, head: jax.Array, visit: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The first column of a visit, and its head."""
        block, repeat = divide(visit, self.repeats)
        first_head = divide(head * self.repeats, max(1, self.heads // self.column_heads))[0]
        return block * self.tiles.block, first_head + repeat

    def rows_of(self, array: Any, batch: Any, head: Any, first_row: Any) -> Any:
        """A job's part of an array. Several jobs share a head of keys that has many queries."""
        if isinstance(array, Heads):
            head = divide(head, self.heads // array.count)[0]
        return window(array, batch, head, first_row, self.tiles.rows)

    def job(
        self, inputs: Inputs, batch: Any, head: Any, first_row: Any, shift: Any = 0
    ) -> Callable[..., Job]:
        """Completed by `own`, `once`, `rings` and perhaps `own_at`. A step is a visit + `shift`."""
        start, stop = (visit + shift for visit in self.reach(inputs.spans, batch, first_row))
        hide = masker(inputs.spans, batch, first_row, self.tiles.rows)

        def place(step: jax.Array) -> tuple[jax.Array, jax.Array]:
            return self.place(head, step - shift)

        def mask(step: jax.Array, scores: jax.Array, fill: float) -> jax.Array:
            return hide(place(step)[0], scores, fill)

        rest = inputs.scalars, head, first_row, start, stop, place, mask
        return lambda own, once, rings, at=None: Job(own, once, rings, *rest, at or (lambda _: own))

    def angles_of(self, cos_sin: Any, batch: Any, first_row: Any) -> Any:
        return cos_sin.at[batch if cos_sin.shape[0] > 1 else 0, pl.ds(first_row, self.tiles.rows)]

    def buffer(self, like: Any, count: int, size: int) -> Any:
        """Shared memory for `count` windows of `size` rows."""
        if not isinstance(like, Heads):
            return plgpu.SMEM((count, size), like.dtype)
        transforms = mosaic.swizzled(self.swizzle, 2 * self.swizzle)
        return plgpu.SMEM((count, size, self.width), like.array.dtype, transforms=transforms)

    def stages(self, fixed: Any, slots: Callable[[int], Any]) -> int:
        """As many as the tiles ask for and the card has room for, beside the `fixed` buffers."""

        def size(buffers: Any) -> int:
            sizes = (math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(buffers))
            return sum(round_up(size, _ALIGNMENT) for size in sizes)

        room = backends.current_card().shared_memory - _ALIGNMENT - size(fixed)
        return max(n for n in range(1, self.tiles.stages + 1) if size(slots(n)) <= room)


def window(array: Any, batch: Any, head: Any, first: Any, size: int) -> Any:
    if isinstance(array, Heads):
        return array.array.at[batch, pl.ds(first, size), array.first + head]
    return array.at[batch, head if array.shape[1] > 1 else 0, pl.ds(first, size)]


def load(ref: Any) -> jax.Array:
    """Rows of a matrix or of a vector, from either memory into registers."""
    return plgpu.load(ref, layout=TILE if len(ref.shape) == 2 else TILE.reduce(1), optimized=False)


def rotated_back(results: Sequence[jax.Array], cos_sin: jax.Array) -> list[jax.Array]:
    return [rotate(results[0], cos_sin, back=True), *results[1:]]


def divide(value: Any, divisor: int) -> tuple[Any, Any]:
    """`divmod` for values that are never negative, which spares the sign's instructions."""
    if isinstance(value, int) or divisor == 1:
        return (value, 0) if divisor == 1 else divmod(value, divisor)
    value, by = value.astype(jnp.uint32), jnp.uint32(divisor)
    return lax.div(value, by).astype(jnp.int32), lax.rem(value, by).astype(jnp.int32)
