"""The experts' grouped products in float8, on Hopper.

Each slot has a scale of its own, for gradients too, so E4M3's range serves both. The matrices'
gradients stay in 16 bits: their sums are too long for the few digits of a float8 accumulator.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ultrajax_kernels import mosaic
from ultrajax_kernels.experts.gpu_rows import load_row, store_row
from ultrajax_kernels.float8.formats import E4M3, Scaled, scale_for
from ultrajax_kernels.product import GROUP_ROWS, Groups, Tile, tiled_product

Matrices = jax.Array | Scaled


def grouped_product(
    left: jax.Array,
    right: Matrices,
    *operands: Any,
    transposed: bool,
    finish: Callable[..., None],
    prepare: Callable[..., None] | None = None,
    groups: Groups,
    **options: Any,
) -> Any:
    """`tiled_product`. If the matrices come in float8, it rounds `left` to match."""
    product: Callable[..., Any] = functools.partial(tiled_product, groups=groups, **options)
    if not isinstance(right, Scaled):
        return product(
            left, right, *operands, transposed=transposed, finish=finish, prepare=prepare
        )
    values, scales = _rounded_rows(left, groups.used)
    return product(
        values,
        right.values if transposed else right.values.mT,
        scales * jnp.repeat(right.scale[groups.matrices], GROUP_ROWS),
        *operands,
        transposed=True,
        finish=functools.partial(_finish_scaled, finish),
        prepare=prepare and (lambda tile, _, *refs: prepare(tile, *refs)),
    )


def _finish_scaled(finish: Any, sums: jax.Array, tile: Tile, scales: Any, *refs: Any) -> None:
    finish(sums * tile.per_row(scales), tile, *refs)


@jax.jit
def _rounded_rows(x: jax.Array, used: jax.Array) -> Any:
    """x[S, K] in E4M3 and its scales, [S], for the groups in use. A block holds one row."""

    def body(x: Any, used: Any, out: Any, scales: Any) -> None:
        row = lax.axis_index("slot")

        @pl.when(row < used[0] * GROUP_ROWS)
        def _round() -> None:
            pieces = load_row(x, row)
            sizes: dict[int, jax.Array] = {}  # by length, since each `max` waits for all warps
            for piece in pieces:
                size = jnp.abs(piece.astype(jnp.float32))
                sizes[len(size)] = jnp.maximum(size, sizes.get(len(size), size))
            largest = functools.reduce(jnp.maximum, (size.max() for size in sizes.values()))
            scales[row] = scale = scale_for(largest, E4M3)
            store_row(out, row, [piece.astype(jnp.float32) * (1 / scale) for piece in pieces])

    return mosaic.kernel(
        body,
        out_type=[jax.ShapeDtypeStruct(x.shape, E4M3), jax.ShapeDtypeStruct(x.shape[:1], "f")],
        grid=(len(x),),
        grid_names=("slot",),
        kernel_name="pallas_experts_cast",
        # No memory is both read and written, and a maximum across warps has its own barriers.
        compiler_params=plgpu.CompilerParams(
            unsafe_no_auto_barriers=True, lowering_semantics=plgpu.LoweringSemantics.Lane
        ),
    )(x, used)
