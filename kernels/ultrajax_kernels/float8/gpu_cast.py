"""Writes tiles in float8, straight and transposed, on Hopper."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ultrajax_kernels import instructions, mosaic
from ultrajax_kernels.float8.call import CAST_KERNEL
from ultrajax_kernels.float8.formats import E4M3, Scaled
from ultrajax_kernels.instructions import Ref
from ultrajax_kernels.product.plan import PIECE, TILE, matrices

SLAB = 64  # rows that a warpgroup holds at a time
COLUMNS = 128


def row_factors(vector: Ref, first: Any, columns: int) -> jax.Array:
    """A slab's part of vector[N], as [SLAB, columns]."""
    at = vector.at[pl.ds(first, SLAB)]
    values = plgpu.load(at, layout=instructions.TILE.reduce(1), optimized=False)
    return plgpu.layout_cast(lax.broadcast_in_dim(values, (SLAB, columns), (0,)), instructions.TILE)


def store_transposed(buffer: Ref, values: jax.Array) -> None:
    """Float32 values[SLAB, C] into buffer[C, SLAB]."""
    exchanged = plgpu.layout_cast(values, plgpu.Layout.WGMMA_TRANSPOSED)
    buffer.transpose((1, 0))[...] = exchanged.astype(buffer.dtype)


@functools.partial(jax.jit, static_argnums=1)
def cast(x: jax.Array, dtype: Any, factors: jax.Array, transposed_factors: jax.Array) -> Any:
    """See the reference. A block takes one tile, and several share a multiprocessor."""
    tokens, width = x.shape
    across = width // COLUMNS

    def body(
        x: Ref,
        factors: tuple[Ref, Ref],
        out: Ref,
        transposed_out: Ref,
        *,
        tile: Ref,
        straight: Ref,
        transposed: Ref,
        loaded: Ref,
    ) -> None:
        index = lax.axis_index("block")
        first, left = lax.div(index, across) * TILE, lax.rem(index, across) * COLUMNS
        rows, columns = pl.ds(first, TILE), pl.ds(left, COLUMNS)
        instructions.copy_in(x.at[rows, columns], tile, loaded)
        tops = range(0, TILE, SLAB)
        vectors = [one.at[lax.div(left, TILE)] if one.ndim > 1 else one for one in factors]
        spread = [[row_factors(one, first + top, COLUMNS) for one in vectors] for top in tops]
        plgpu.barrier_wait(loaded)
        for top, (factor, transposed_factor) in zip(tops, spread, strict=True):
            slab = pl.ds(top, SLAB)
            values = tile[slab].astype(jnp.float32)
            straight[slab] = (values * factor).astype(dtype)
            store_transposed(transposed.at[top // SLAB], values * transposed_factor)
        instructions.commit()
        instructions.copy_out(straight, out.at[rows, columns])
        for top in tops:
            at = transposed_out.at[columns, pl.ds(first + top, SLAB)]
            instructions.copy_out(transposed.at[top // SLAB], at)
        instructions.wait_for_copies_out(read_only=True)

    return mosaic.kernel(
        body,
        out_type=[jax.ShapeDtypeStruct(shape, dtype) for shape in (x.shape, x.shape[::-1])],
        grid=(tokens // TILE * across,),
        grid_names=("block",),
        scratch_types={
            "tile": matrices((TILE, COLUMNS), x.dtype),
            "straight": matrices((TILE, COLUMNS), dtype),
            "transposed": matrices((TILE // SLAB, COLUMNS, SLAB), dtype),
            "loaded": plgpu.Barrier(),
        },
        **_options(CAST_KERNEL),
    )(x, (factors, transposed_factors))


def transposed(weights: list[jax.Array], rounded: Scaled) -> Scaled:
    """Cast straight from the weights, so that the forward pass has no use for `rounded`."""
    return Scaled(_cast_transposed(weights, 1 / rounded.scale[None]), rounded.scale)


@jax.jit
def _cast_transposed(weights: list[jax.Array], factor: jax.Array) -> jax.Array:
    (inputs, outputs), count = weights[0].shape, len(weights)
    down = inputs // TILE

    def body(
        weights: list[Ref], factor: Ref, out: Ref, *, tile: Ref, turned: Ref, loaded: Ref
    ) -> None:
        column, row = lax.div(lax.axis_index("block"), down), lax.rem(lax.axis_index("block"), down)
        for index in range(2):
            columns = pl.ds(lax.div(2 * column + index, count) * PIECE, PIECE)
            source = weights[index % count].at[pl.ds(row * TILE, TILE), columns]
            instructions.copy_in(source, tile.at[index], loaded)
        gain = factor[0]
        plgpu.barrier_wait(loaded)
        quarters = [(index, slab) for index in range(2) for slab in range(TILE // SLAB)]
        for index, slab in quarters:
            values = tile[index, pl.ds(slab * SLAB, SLAB)].astype(jnp.float32)
            values = plgpu.layout_cast(values * gain, instructions.TILE)
            store_transposed(turned.at[index, slab], values)
        instructions.commit()
        for index, slab in quarters:
            at = pl.ds((2 * column + index) * PIECE, PIECE), pl.ds(row * TILE + slab * SLAB, SLAB)
            instructions.copy_out(turned.at[index, slab], out.at[at])
        instructions.wait_for_copies_out(read_only=True)

    return mosaic.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((count * outputs, inputs), E4M3),
        grid=(count * outputs // TILE * down,),
        grid_names=("block",),
        scratch_types={
            "tile": matrices((2, TILE, PIECE), weights[0].dtype),
            "turned": matrices((2, TILE // SLAB, PIECE, SLAB), E4M3),
            "loaded": plgpu.Barrier(num_arrivals=2),
        },
        **_options(f"{CAST_KERNEL}_weight"),
    )(weights, factor)


def _options(name: str) -> dict[str, Any]:
    semantics = plgpu.LoweringSemantics.Warpgroup
    params = plgpu.CompilerParams(reduction_scratch_bytes=0, lowering_semantics=semantics)
    return {"kernel_name": name, "compiler_params": params}
