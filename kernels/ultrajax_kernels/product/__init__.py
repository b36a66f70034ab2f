"""A matrix product that hands each tile to an epilogue while it is still in registers."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from ultrajax_kernels import cards, instructions, mosaic
from ultrajax_kernels.product import hopper, mma
from ultrajax_kernels.product.plan import GROUP_ROWS, PIECE, TILE, Block, Groups, Plan, Tile

__all__ = [
    "GROUP_ROWS",
    "PIECE",
    "TILE",
    "Groups",
    "Tile",
    "best_columns",
    "tiled_product",
    "unsupported",
]


def unsupported(rows: int, columns: int, depth: int, *sizes: int) -> str | None:
    """`sizes` are those of the kernel's other arrays."""
    if rows % TILE or columns % TILE or depth % PIECE:
        return (
            f"it needs a product of multiples of {TILE} x {PIECE} x {TILE}, "
            f"not {rows} x {depth} x {columns}"
        )
    return mosaic.unsupported(rows * depth, columns * depth, *sizes, oldest=cards.AMPERE)


def best_columns(depth: int) -> int:
    """The multiple to pad the columns to, where there are many."""
    return TILE << (instructions.is_hopper() and hopper.is_wide(depth, epilogue_loads=False))


def tiled_product(
    left: jax.Array,
    right: jax.Array | tuple[jax.Array, jax.Array],
    *operands: Any,
    transposed: bool,
    finish: Callable[..., None],
    prepare: Callable[..., None] | None = None,
    out_type: Sequence[jax.ShapeDtypeStruct],
    name: str,
    enabled: jax.Array | None = None,
    groups: Groups | None = None,
    spans: jax.Array | None = None,
    buffers: Sequence[jax.ShapeDtypeStruct] = (),
    overlaps: bool = False,
) -> Any:
    """Runs `finish(product, tile, *operands, *outputs)` on each float32 tile of `left @ right`.

    A tile has TILE columns, and TILE rows or half as many.

    Args:
        left: [M, K], in 16 bits. Hopper also takes float8, if `transposed` and without `spans`.
        right: [K, N], or [N, K] if `transposed`. Hopper also takes a pair of [K, N / 2], in
            multiples of TILE. A tile is then a pair too, with the same PIECE columns of each.
        operands: arrays or references for the epilogue, which gets them in device memory.
        prepare: `(tile, *operands, *outputs)`, run ahead of the tile's product to start loads.
        enabled: int32[1]. At 0 the kernel does nothing, with no need for the host to know.
        groups: `right` then leads with an axis of matrices, from which these choose.
        spans: int32[E, 2]. `left` is then [K, M], and the result is E products one below another.
            The e-th sums over spans[e, 1] pieces of K, at least one, from piece spans[e, 0].
        buffers: on Hopper, matrices that take the place of a tile's usual two, in as many bytes.
            The tile then has TILE rows.
        overlaps: on Hopper, an epilogue runs beside another tile's product, however long the sum.
    """
    form = hopper if instructions.is_hopper() else mma
    first, *second = jax.tree.leaves(right)
    columns, depth = first.shape[-2:] if transposed else first.shape[:-3:-1]
    columns <<= len(second)
    if spans is not None:
        depth //= len(spans)
    piece = 2 * PIECE // left.dtype.itemsize
    long_epilogue = prepare is not None or piece > PIECE  # float8's loads its scales
    wide = not (buffers or overlaps) and columns % (2 * TILE) == 0
    wide = bool(second) or (wide and form.is_wide(depth * PIECE // piece, long_epilogue))
    row_tiles = left.shape[0 if spans is None else 1] // TILE
    plan = Plan(
        row_tiles=row_tiles,
        column_tiles=columns // (TILE << wide),
        columns=TILE << wide,
        products=1 if spans is None else len(spans),
        piece=piece,
        left_transposed=spans is not None,
        right_transposed=transposed,
        cluster=1 if row_tiles % form.CLUSTER else form.CLUSTER,
        resident=form.resident_blocks(),
        buffers=tuple(buffers),
        paired=bool(second),
    )
    schedule = None if spans is None else plan.schedule(spans)
    tables = {"enabled": enabled, "groups": groups, "schedule": schedule}

    def body(left: Any, right: Any, tables: dict[str, Any], *refs: Any, **scratch: Any) -> None:
        form.run(
            Block(plan, left, right, **tables),
            lambda tile: prepare(tile, *refs) if prepare else None,
            lambda product, tile: finish(product, tile, *refs),
            **scratch,
        )

    return mosaic.kernel(
        body,
        out_type=out_type,
        grid=(plan.workers,),
        grid_names=("worker",),
        kernel_name=f"pallas_{name}",
        compiler_params=plgpu.CompilerParams(
            approx_math=True, reduction_scratch_bytes=0, lowering_semantics=form.SEMANTICS
        ),
        **form.options(plan, left.dtype, first.dtype),
    )(left, right, tables, *operands)
