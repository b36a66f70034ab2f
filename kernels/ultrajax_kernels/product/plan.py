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


class Groups(NamedTuple):
    """Each GROUP_ROWS rows have a matrix of their own."""

    matrices: Any  # int32[M / GROUP_ROWS]
    used: Any  # int32[1]: the groups after these are skipped, and their results undefined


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
    piece: int  # terms of the sum that fill a swizzle
    left_transposed: bool
    right_transposed: bool
    cluster: int  # blocks on neighbouring rows that share one load of the right operand
    resident: int  # blocks that the card holds at once
    buffers: tuple[jax.ShapeDtypeStruct, ...] = ()  # an epilogue's own; see `tiled_product`
    paired: bool = False  # two matrices each give half of the columns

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

        pieces = per_tile(spans[:, 1])
        return jnp.stack([pieces.cumsum(0) - pieces, per_tile(spans[:, 0]), pieces], -1).ravel()

    def stages(self, count: int, depth: int, *dtypes: Any) -> dict[str, Any]:
        """The scratch types of `count` tiles of each operand, `depth` deep."""
        left, right = (depth, TILE), (depth, self.columns)
        left = left if self.left_transposed else left[::-1]
        right = right[::-1] if self.right_transposed else right
        return {
            "lefts": matrices((count, *left), dtypes[0]),
            "rights": matrices((count, *((2, depth, TILE) if self.paired else right)), dtypes[1]),
        }


@dataclasses.dataclass(frozen=True)
class Block:
    """One block's view of a product, inside the kernel. It takes one tile in each turn."""

    plan: Plan
    left: Ref
    right: Ref
    enabled: Ref | None
    groups: Groups | None
    schedule: Ref | None

    def turns(self) -> jax.Array:
        tiles: int | jax.Array = self.plan.tiles
        workers = self.plan.workers
        if self.groups is not None:
            tiles = self._used_rows() * self.plan.column_tiles
        turns = lax.div(tiles - lax.axis_index("worker") + workers - 1, workers)
        return turns if self.enabled is None else turns * self.enabled[0]

    def locate(self, turn: Any) -> tuple[jax.Array, jax.Array]:
        """The turn's row and column, counted in tiles."""
        plan, index = self.plan, self._index(turn)
        row_groups = plan.row_tiles // plan.cluster
        bands = range(1, BAND // plan.cluster + 1)
        band = max(n for n in bands if self.groups is not None or row_groups % n == 0)
        first_row = lax.div(index, band * plan.column_tiles) * band
        height: Any = band
        if self.groups is not None:  # the last band may be lower
            index -= first_row * plan.column_tiles
            height = jnp.minimum(band, self._used_rows() - first_row)
        row = (first_row + lax.rem(index, height)) * plan.cluster
        row += lax.axis_index("cluster") if plan.cluster > 1 else 0
        return row, lax.rem(lax.div(index, height), plan.column_tiles)

    def span(self, turn: Any) -> tuple[Any, ...]:
        """In pieces of the sum: how many the block took before, the turn's first, and how many."""
        if self.schedule is None:
            pieces = self.left.shape[1] // self.plan.piece
            return turn * pieces, 0, pieces
        return tuple(self.schedule[3 * self._index(turn) + i] for i in range(3))

    def windows(self, turn: Any) -> Any:
        """Returns the function from a slice of the sum to the turn's parts of both operands."""
        plan, (row, column) = self.plan, self.locate(turn)
        own_row = row if plan.products == 1 else lax.rem(row, plan.row_tiles)
        rows, columns = pl.ds(own_row * TILE, TILE), pl.ds(column * plan.columns, plan.columns)
        if plan.paired:
            columns = pl.ds(column * TILE, TILE)
            return lambda depth: (
                self.left.at[rows, depth],
                [one.at[depth, columns] for one in self.right],
            )
        groups = self.groups
        matrix = () if groups is None else (groups.matrices[lax.div(row, GROUP_ROWS // TILE)],)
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

    def _used_rows(self) -> jax.Array:
        """In tiles, of which a cluster's count as one."""
        assert self.groups is not None
        return self.groups.used[0] * (GROUP_ROWS // TILE // self.plan.cluster)

    def _index(self, turn: Any) -> jax.Array:
        return lax.axis_index("worker") + turn * self.plan.workers


def matrices(shape: tuple[int, ...], dtype: Any) -> Any:
    size = jnp.dtype(dtype).itemsize
    columns = min(shape[-1], 2 * PIECE // size)
    return plgpu.SMEM(shape, dtype, transforms=mosaic.swizzled(columns, size * columns))


def _spread(vector: Ref, axis: int, rows: int) -> jax.Array:
    values = plgpu.load(vector, layout=instructions.TILE.reduce(1 - axis), optimized=False)
    return plgpu.layout_cast(lax.broadcast_in_dim(values, (rows, TILE), (axis,)), instructions.TILE)
