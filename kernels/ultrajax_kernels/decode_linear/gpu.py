"""The products on Ampere and later, at the speed at which memory delivers the weights.

The product is taken transposed, so that the weights' columns fill the 64 rows of a matrix
instruction and x needs only 8. Narrow weights have too few columns to keep memory busy, so blocks
also share out the sum, and XLA adds their parts inside whatever reads the result.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ultrajax_kernels import backends, cards, instructions, mosaic
from ultrajax_kernels.decode_linear.call import Call

COLUMNS = 64  # of a block
DEPTH = 128  # inputs in one step
MOST_ROWS = 128
BUFFER_BYTES = 100 * 1024  # of a block, so that two fit a multiprocessor
FILL = 0.7  # of the multiprocessors with a block, which is enough to keep memory busy


def unsupported(call: Call) -> str | None:
    return unsupported_stacks(call.x, call.stacks)


def unsupported_stacks(x: jax.Array, stacks: Sequence[jax.Array]) -> str | None:
    if x.dtype not in (jnp.bfloat16, jnp.float16) or any(s.dtype != x.dtype for s in stacks):
        return "it needs x and the weights all in bfloat16, or all in float16"
    if len(x) > MOST_ROWS or any(size % COLUMNS for s in stacks for size in s.shape[1:]):
        return (
            f"it needs at most {MOST_ROWS} rows and weights of multiples of {COLUMNS}, not "
            f"{len(x)} and {[stack.shape[1:] for stack in stacks]}"
        )
    # Hopper's copies find a layer by its index, and the others' by its offset.
    sizes = (stack.size // (len(stack) if instructions.is_hopper() else 1) for stack in stacks)
    return mosaic.unsupported(*sizes, oldest=cards.AMPERE)


def product(call: Call) -> jax.Array:
    return products(call.x[None], call.stacks, np.array([call.layer], np.int32), call.gated)[0]


def products(x: jax.Array, stacks: Sequence[jax.Array], indices: Any, gated: bool) -> jax.Array:
    """x[G or 1, N, D] times the matrices at each of indices[G] -> [G, N, F]."""
    rows = x.shape[1]
    # Hopper's copies pad and clip a single tile themselves, which spares XLA a kernel for each.
    if not (rows < 8 and instructions.is_hopper() and not backends.current_target().interpret):
        x = jnp.pad(x, ((0, 0), (0, _whole_tiles(rows) - rows), (0, 0)))
    parts = _parts(x, stacks, indices, gated)
    # Added term by term: a reduction would get a kernel of its own.
    return functools.reduce(jnp.add, list(parts[:, :, :rows])).astype(x.dtype)


@functools.partial(jax.jit, static_argnums=3)
def _parts(x: jax.Array, stacks: Sequence[jax.Array], indices: Any, gated: bool) -> jax.Array:
    """[splits, G, N, F]. The indices are an array, so that all layers share one compiled kernel."""
    rows, width = _whole_tiles(x.shape[1]), x.shape[2]
    room = min(BUFFER_BYTES, backends.current_card().shared_memory - 1024 - 2 * rows * COLUMNS)
    fits = 4 * DEPTH * ((1 + gated) * COLUMNS + rows) <= room
    depth = DEPTH if fits and width % DEPTH == 0 else 64
    # A gated block reads a tile of both weights; any other reads the one that holds its columns.
    lanes = [[0], [1]] if gated else [range(len(stacks))]
    edges = [0, *itertools.accumulate(stacks[i].shape[2] // COLUMNS for i in lanes[0])]
    splits = 1 if gated else _splits(len(indices) * edges[-1], width // depth)
    steps = width // depth // splits
    stage_bytes = 2 * depth * (len(lanes) * COLUMNS + rows)
    stages = min(steps, room // stage_bytes)
    out_rows, out_dtype = (x.shape[1], x.dtype) if splits == 1 else (rows, jnp.dtype("float32"))

    def body(*refs: Any, xs: Any, ws: Any, staged: Any, full: Any) -> None:
        x_ref, weights, index_ref, out = refs
        group, split, tile = map(lax.axis_index, ("group", "split", "tile"))
        index = index_ref[group]
        all_rows = pl.ds(0 * group, rows)  # Pallas checks the bounds of a constant slice

        def fetch(step: jax.Array) -> None:
            stage, inputs = lax.rem(step, stages), pl.ds((split * steps + step) * depth, depth)
            copy = functools.partial(instructions.copy_in, barrier=full.at[stage])
            for lane, choices in enumerate(lanes):
                for choice, (first, stop) in zip(choices, itertools.pairwise(edges), strict=True):
                    source = weights[choice].at[
                        index, inputs, pl.ds((tile - first) * COLUMNS, COLUMNS)
                    ]
                    is_mine = (first <= tile) & (tile < stop)
                    pl.when(is_mine)(functools.partial(copy, source, ws.at[stage, lane]))
            copy(x_ref.at[group if len(x) > 1 else 0, all_rows, inputs], xs.at[stage])

        def multiply(*sums: Any) -> list[jax.Array]:
            @pl.loop(0, steps)
            def _(step: jax.Array) -> None:
                stage = lax.rem(step, stages)
                plgpu.barrier_wait(full.at[stage])
                for lane, total in enumerate(sums):
                    operands = ws.at[stage, lane], xs.at[stage]
                    total.add(*(operand.transpose((1, 0)) for operand in operands))
                instructions.wait_for_products()
                instructions.commit()  # every warp is done with the stage
                pl.when(step + stages < steps)(lambda: fetch(step + stages))

            return [total.read() for total in sums]

        pl.loop(0, stages)(fetch)
        y, *up = instructions.accumulate(multiply, *[(COLUMNS, rows)] * len(lanes))
        if gated:
            y = y / (1 + jnp.exp(-y)) * up[0]
        target = out.at[split, group, all_rows, pl.ds(tile * COLUMNS, COLUMNS)]
        y = plgpu.layout_cast(y.astype(out_dtype), plgpu.Layout.WGMMA_TRANSPOSED)
        if splits > 1:
            target.transpose((1, 0))[...] = y
        else:  # in 16 bits, a warp would store halves of memory's sectors
            staged.transpose((1, 0))[...] = y
            instructions.commit()
            instructions.copy_out(staged, target)
            instructions.wait_for_copies_out()

    def memory(*shape: int) -> Any:
        return plgpu.SMEM(shape, x.dtype, transforms=mosaic.swizzled())

    return mosaic.kernel(
        body,
        out_type=jax.ShapeDtypeStruct(
            (splits, len(indices), out_rows, edges[-1] * COLUMNS), out_dtype
        ),
        scratch_types={
            "xs": memory(stages, rows, depth),
            "ws": memory(stages, len(lanes), depth, COLUMNS),
            "staged": memory(rows, COLUMNS),
            "full": plgpu.Barrier(num_arrivals=len(lanes) + 1, num_barriers=stages),
        },
        grid=(len(indices), splits, edges[-1]),
        grid_names=("group", "split", "tile"),
        kernel_name=f"pallas_decode_linear_{width}_by_{edges[-1] * COLUMNS}_columns",
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            reduction_scratch_bytes=0,
            lowering_semantics=plgpu.LoweringSemantics.Lane,
        ),
    )(x, list(stacks), indices)


def _whole_tiles(rows: int) -> int:
    return rows + -rows % (8 if instructions.is_hopper() else 16)


def _splits(tiles: int, steps: int) -> int:
    """The fewest equal parts of the sum that give most multiprocessors a block."""
    options = [parts for parts in range(1, 9) if steps % parts == 0]
    enough = FILL * backends.current_card().multiprocessors
    return next((parts for parts in options if tiles * parts >= enough), options[-1])
