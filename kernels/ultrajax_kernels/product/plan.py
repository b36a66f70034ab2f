"""Which tiles of a product each block takes. Blocks stay on their multiprocessors, and loop."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ultrajax_kernels import instructions, mosaic
from ultrajax_kernels.instructions import Ref

TILE = 128  # rows and columns of a tile
PIECE = 64  # columns of a 128-byte swizzle
GROUP_ROWS = 2 * TILE  # a cluster's
BAND = 16  # row tiles that go through all columns together, and so stay in the L2 cache


class Tile(NamedTuple):
    """Where a tile lies, and the warpgroup's own shared memory."""

    rows: Any  # a slice of TILE rows, or of half as many
    column: jax.Array  # counted in tiles
    buffers: Ref  # [2, rows, PIECE]
    loaded: Ref  # a barrier with one arrival for each buffer

    def piece(self, ref: Ref, index: int, pieces_per_tile: int) -> Ref:
        """This tile's part of an array that has `pieces_per_tile` pieces for each column tile."""
        return ref.at[self.rows, pl.ds((self.column * pieces_per_tile + index) * PIECE, PIECE)]

    def load(self, pieces: Sequence[Ref]) -> None:
        """Starts filling both buffers, once their last contents have left."""
        self.wait_until_free()
        for index, piece in enumerate(pieces):
            instructions.copy_in(piece, self.buffers.at[index], self.loaded)

    def wait_until_free(self) -> None:
        instructions.wait_for_copies_out(read_only=True)

    def store(self, pieces: Sequence[Ref]) -> None:
        """Starts copying each buffer to its piece of device memory."""
        instructions.commit()
        for index, piece in enumerate(pieces):
            instructions.copy_out(self.buffers.at[index], piece)

    def write(self, values: jax.Array, out: Ref) -> None:
        """Stores values[rows, TILE] in `out`'s type, through the buffers, which must be free."""
        for index in range(2):
            self.buffers[index] = values[:, index * PIECE : (index + 1) * PIECE].astype(out.dtype)
        self.store([self.piece(out, index, 2) for index in range(2)])

    def per_row(self, vector: Ref) -> jax.Array:
        """The tile's rows of vector[M], as [rows, TILE]."""
        return _spread(vector.at[self.rows], 0, self.rows.size)

    def per_column(self, vector: Ref) -> jax.Array:
        """The tile's columns of vector[N], as [rows, TILE]."""
        return _spread(vector.at[pl.ds(self.column * TILE, TILE)], 1, self.rows.size)


@dataclasses.dataclass(frozen=True)
class Plan:
    row_tiles: int
    column_tiles: int
    columns: int  # of a turn's tile: TILE, or twice that
    products: int  # one below another; see `spans`
    left_transposed: bool
    right_transposed: bool
    cluster: int  # blocks on neighbouring rows that share one load of the right operand
    resident: int  # blocks that the card holds at once

    @property
    def tiles(self) -> int:
        """A cluster's count as one."""
        return self.row_tiles // self.cluster * self.column_tiles * self.products

    @property
    def workers(self) -> int:
        return min(self.resident // self.cluster, self.tiles)

    def schedule(self, spans: jax.Array) -> jax.Array:
        """Three numbers for each turn of each block, and for one beyond its last: `Block.span`."""
        turns = self.tiles // self.workers + 2

        def per_tile(values: jax.Array) -> jax.Array:
            repeated = jnp.repeat(values, self.tiles // self.products)
            return jnp.pad(repeated, (0, turns * self.workers - self.tiles)).reshape(turns, -1)

        pieces = per_tile(jnp.diff(spans))
        return jnp.stack([pieces.cumsum(0) - pieces, per_tile(spans[:-1]), pieces], -1).ravel()

    def stages(self, count: int, depth: int, dtype: Any) -> dict[str, Any]:
        """The scratch types of `count` tiles of each operand, `depth` deep."""
        left, right = (depth, TILE), (depth, self.columns)
        return {
            "lefts": matrices((count, *(left if self.left_transposed else left[::-1])), dtype),
            "rights": matrices((count, *(right[::-1] if self.right_transposed else right)), dtype),
        }


@dataclasses.dataclass(frozen=True)
class Block:
    """One block's view of a product, inside the kernel. It takes one tile in each turn."""

    plan: Plan
    left: Ref
    right: Ref
    enabled: Ref | None
    groups: Ref | None
    schedule: Ref | None

    def turns(self) -> jax.Array:
        tiles, workers = self.plan.tiles, self.plan.workers
        turns = lax.div(tiles - lax.axis_index("worker") + workers - 1, workers)
        return turns if self.enabled is None else turns * self.enabled[0]

    def locate(self, turn: Any) -> tuple[jax.Array, jax.Array]:
        """The turn's row and column, counted in tiles."""
        plan, index = self.plan, self._index(turn)
        row_groups = plan.row_tiles // plan.cluster
        band = max(n for n in range(1, BAND // plan.cluster + 1) if row_groups % n == 0)
        first_row = lax.div(index, band * plan.column_tiles) * band
        row = (first_row + lax.rem(index, band)) * plan.cluster
        row += lax.axis_index("cluster") if plan.cluster > 1 else 0
        return row, lax.rem(lax.div(index, band), plan.column_tiles)

    def span(self, turn: Any) -> tuple[Any, ...]:
        """In pieces of the sum: how many the block took before, the turn's first, and how many."""
        if self.schedule is None:
            return turn * (self.left.shape[1] // PIECE), 0, self.left.shape[1] // PIECE
        return tuple(self.schedule[3 * self._index(turn) + i] for i in range(3))

    def windows(self, turn: Any) -> Any:
        """Returns the function from a slice of the sum to the turn's parts of both operands."""
        plan, (row, column) = self.plan, self.locate(turn)
        own_row = row if plan.products == 1 else lax.rem(row, plan.row_tiles)
        rows, columns = pl.ds(own_row * TILE, TILE), pl.ds(column * plan.columns, plan.columns)
        matrix = () if self.groups is None else (self.groups[lax.div(row, GROUP_ROWS // TILE)],)
        return lambda depth: (
            self.left.at[(depth, rows) if plan.left_transposed else (rows, depth)],
            self.right.at[
                *matrix, *((columns, depth) if plan.right_transposed else (depth, columns))
            ],
        )

    def factors(self, left: Ref, right: Ref) -> tuple[Ref, Ref]:
        """A stage's tiles, as `Accumulator.add` takes them."""
        return (
            left.transpose((1, 0)) if self.plan.left_transposed else left,
            right.transpose((1, 0)) if self.plan.right_transposed else right,
        )

    def _index(self, turn: Any) -> jax.Array:
        return lax.axis_index("worker") + turn * self.plan.workers


def matrices(shape: tuple[int, ...], dtype: Any) -> Any:
    columns = min(shape[-1], PIECE)
    return plgpu.SMEM(shape, dtype, transforms=mosaic.swizzled(columns, 2 * columns))


def _spread(vector: Ref, axis: int, rows: int) -> jax.Array:
    values = plgpu.load(vector, layout=instructions.TILE.reduce(1 - axis), optimized=False)
    return plgpu.layout_cast(lax.broadcast_in_dim(values, (rows, TILE), (axis,)), instructions.TILE)
