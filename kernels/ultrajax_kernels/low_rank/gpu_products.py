"""A wide array's products with narrow ones, along its tokens and its columns, in one pass.

A block takes a strip of columns and every so many rows, and leaves partial sums for XLA to add.

Shapes: N tokens, F the wide array's columns, R the rank.
"""

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ultrajax_kernels import backends, instructions, mosaic
from ultrajax_kernels.low_rank.call import Products
from ultrajax_kernels.padding import pad

ROWS = 64  # tokens in one step
MOST_RANK = 64  # beyond it, the partial sums cost more than a second pass


class Tiling(NamedTuple):
    piece: int  # columns in one copy
    pieces: int  # of a strip
    # Were these to divide `pieces`, the compiler would hold each one's addresses, and spill.
    slots: int
    resident: int  # blocks on a multiprocessor


def unsupported(call: Products) -> str | None:
    if len(call.x) % ROWS or call.x.shape[1] % 128 or call.dy.shape[1] % 128:
        return f"it needs tokens in multiples of {ROWS}, and widths in multiples of 128"
    return f"it needs a rank of at most {MOST_RANK}" if len(call.b) > MOST_RANK else None


def _tiling(columns: int, rank: int, both: bool) -> Tiling:
    if both and rank <= 32 and columns >= 4096 and columns % 512 == 0:
        return Tiling(128, 4, 3, 2)
    return Tiling(128, 2, 3, 2) if both and columns % 256 == 0 else Tiling(128, 1, 4, 2)


def narrow_products(
    wide: jax.Array, left: jax.Array, right: jax.Array | None = None, tiling: Any = None
) -> list[jax.Array]:
    """wide[N, F].T @ left[R, N].T in float32, and with right[R, F] also right @ wide.T."""
    rank = len(left)
    left, right = jax.tree.map(lambda narrow: pad(narrow, 0, 16), (left, right))
    tiling = tiling or _tiling(wide.shape[1], len(left), right is not None)
    by_column, *by_row = _partial_sums(wide, left, right, tiling)
    results = [by_column.sum(0)[:, :rank]]
    for parts in by_row:
        # XLA adds single terms in the kernel that transposes them, but would reduce in its own.
        total = functools.reduce(operator.add, (part.astype(jnp.float32) for part in parts))
        results.append(total.astype(wide.dtype).T[:rank])
    return results


def _partial_sums(wide: jax.Array, left: jax.Array, right: jax.Array | None, tiling: Tiling) -> Any:
    """float32[spans, F, R], and with `right` also [strips, N, R]."""
    (tokens, columns), rank = wide.shape, len(left)
    piece, pieces, slots, resident = tiling
    strips, all_steps = columns // (piece * pieces), tokens // ROWS
    blocks = resident * backends.current_card().multiprocessors
    spans = min(max(blocks // strips, 1), all_steps)
    left_slots, parts = -(-slots // pieces) + 1, piece // 64

    def body(wide: Any, left: Any, right: Any, by_column: Any, *by_row: Any, **held: Any) -> None:
        span, strip = map(lax.axis_index, ("span", "strip"))
        steps = lax.div(all_steps - span + spans - 1, spans)

        def rows(step: Any) -> Any:
            """From the end, which the kernel before this one left in the L2 cache."""
            return pl.ds((all_steps - 1 - span - step * spans) * ROWS, ROWS)

        def own(index: int) -> Any:
            return pl.ds((strip * pieces + index) * piece, piece)

        def fetch(step: Any, index: int) -> None:
            step, index = step + index // pieces, index % pieces

            @pl.when(step < steps)
            def _() -> None:
                slot = lax.rem(step * pieces + index, slots)
                window = wide.at[rows(step), own(index)]
                instructions.copy_in(window, held["wides"].at[slot], held["wide_full"].at[slot])
                if index == 0:
                    slot, window = lax.rem(step, left_slots), left.at[:, rows(step)]
                    instructions.copy_in(window, held["lefts"].at[slot], held["left_full"].at[slot])

        def multiply(step: jax.Array, sums: Any, *row_sum: Any) -> list[jax.Array]:
            left_slot = lax.rem(step, left_slots)
            plgpu.barrier_wait(held["left_full"].at[left_slot])
            for index in range(pieces):
                slot = lax.rem(step * pieces + index, slots)
                plgpu.barrier_wait(held["wide_full"].at[slot])
                for total in row_sum:
                    total.add(held["wides"].at[slot], held["rights"].at[index].transpose((1, 0)))
                for part in range(parts):
                    pair = (
                        held["wides"].at[slot, :, pl.ds(part * 64, 64)],
                        held["lefts"].at[left_slot],
                    )
                    sums[index * parts + part].add(*(one.transpose((1, 0)) for one in pair))
                instructions.wait_for_products()
                fetch(step, index + slots)
            return [total.read() for total in row_sum]

        def sweep(*sums: Any) -> list[jax.Array]:
            @pl.loop(0, steps)
            def _(step: jax.Array) -> None:
                shapes = [(ROWS, rank)] * len(by_row)
                totals = instructions.accumulate(functools.partial(multiply, step, sums), *shapes)
                for out, total in zip(by_row, totals, strict=True):
                    mosaic.store(out.at[strip, rows(step)], total)

            return [one.read() for one in sums]

        for index in range(slots):
            fetch(0, index)
        if by_row:
            for index in range(pieces):
                instructions.copy_in(
                    right.at[:, own(index)], held["rights"].at[index], held["ready"]
                )
            plgpu.barrier_wait(held["ready"])
        totals = instructions.accumulate(sweep, *[(64, rank)] * (pieces * parts))
        for index, total in enumerate(totals):
            mosaic.store(by_column.at[span, pl.ds(strip * pieces * piece + index * 64, 64)], total)

    def memory(*shape: int) -> Any:
        return plgpu.SMEM(shape, wide.dtype, transforms=mosaic.swizzled())

    out_type = [jax.ShapeDtypeStruct((spans, columns, rank), jnp.float32)]
    scratch = {
        "wides": memory(slots, ROWS, piece),
        "lefts": memory(left_slots, rank, ROWS),
        "wide_full": plgpu.Barrier(num_barriers=slots),
        "left_full": plgpu.Barrier(num_barriers=left_slots),
    }
    if right is not None:
        out_type.append(jax.ShapeDtypeStruct((strips, tokens, rank), wide.dtype))
        scratch |= {
            "rights": memory(pieces, rank, piece),
            "ready": plgpu.Barrier(num_arrivals=pieces),
        }
    return mosaic.kernel(
        body,
        out_type=out_type,
        scratch_types=scratch,
        grid=(spans, strips),
        grid_names=("span", "strip"),
        kernel_name="pallas_low_rank_gradients",
        compiler_params=plgpu.CompilerParams(
            reduction_scratch_bytes=0, lowering_semantics=plgpu.LoweringSemantics.Lane
        ),
    )(wide, left, right)
