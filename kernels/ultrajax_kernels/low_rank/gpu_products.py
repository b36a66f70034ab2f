"""A wide array's products with narrow ones, along its tokens and its columns, in one pass.

A block takes a strip of columns and every so many rows, and leaves partial sums for XLA to add.

Shapes: N tokens, F the wide array's columns, R the rank.
"""

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ultrajax_kernels import backends, instructions, mosaic
from ultrajax_kernels.low_rank.call import Products
from ultrajax_kernels.padding import pad

ROWS = 64  # tokens in one step
PIECE = 128  # columns in one copy
MOST_RANK = 32  # beyond it, the partial sums cost as much as a second pass
RESIDENT = 2  # blocks on a multiprocessor; one alone falls behind when the clock is throttled


def unsupported(call: Products) -> str | None:
    if len(call.x) % ROWS or call.x.shape[1] % PIECE or call.dy.shape[1] % PIECE:
        return f"it needs tokens in multiples of {ROWS}, and widths in multiples of {PIECE}"
    return f"it needs a rank of at most {MOST_RANK}" if len(call.b) > MOST_RANK else None


def narrow_products(
    wide: jax.Array, left: jax.Array, right: jax.Array | None = None
) -> list[jax.Array]:
    """wide[N, F].T @ left[R, N].T in float32, and with right[R, F] also right @ wide.T."""
    rank = len(left)
    narrow = jax.tree.map(lambda one: pad(one, 0, 16), (left, right))
    by_column, *by_row = _partial_sums(wide, *narrow)
    results = [by_column.sum(0)[:, :rank]]
    for parts in by_row:
        # XLA adds single terms in the kernel that transposes them, but would reduce in its own.
        total = functools.reduce(operator.add, (part.astype(jnp.float32) for part in parts))
        results.append(total.astype(wide.dtype).T[:rank])
    return results


def _pieces(columns: int) -> int:
    """Of a strip. A wider one leaves fewer partial sums for each row, and more for each column."""
    most = 4 if columns >= 4096 else 2
    return math.gcd(columns // PIECE, most)


def _partial_sums(wide: jax.Array, left: jax.Array, right: jax.Array | None) -> Any:
    """float32[spans, F, R], and with `right` also [strips, N, R]."""
    (tokens, columns), rank = wide.shape, len(left)
    pieces = 1 if right is None else _pieces(columns)
    # If each piece always had the same slot, the compiler would hold all addresses, and spill.
    slots = 4 if pieces == 1 else 3
    left_slots = -(-slots // pieces) + 1
    strips, all_steps = columns // (PIECE * pieces), tokens // ROWS
    spans = min(max(RESIDENT * backends.current_card().multiprocessors // strips, 1), all_steps)

    def body(
        *refs: Any, wides: Any, lefts: Any, wide_full: Any, left_full: Any, **of_right: Any
    ) -> None:
        wide, left, right, by_column, *by_row = refs
        span, strip = map(lax.axis_index, ("span", "strip"))
        steps = lax.div(all_steps - span + spans - 1, spans)

        def rows(step: Any) -> Any:
            """From the end, which the kernel before this one may have left in the L2 cache."""
            return pl.ds((all_steps - 1 - span - step * spans) * ROWS, ROWS)

        def own(piece: int) -> Any:
            return pl.ds((strip * pieces + piece) * PIECE, PIECE)

        def fetch(step: Any, piece: int) -> None:
            step, piece = step + piece // pieces, piece % pieces

            @pl.when(step < steps)
            def _() -> None:
                slot = lax.rem(step * pieces + piece, slots)
                window = wide.at[rows(step), own(piece)]
                instructions.copy_in(window, wides.at[slot], wide_full.at[slot])
                if piece == 0:
                    slot = lax.rem(step, left_slots)
                    instructions.copy_in(left.at[:, rows(step)], lefts.at[slot], left_full.at[slot])

        def multiply(step: jax.Array, sums: Any, *row_sum: Any) -> list[jax.Array]:
            left_slot = lax.rem(step, left_slots)
            plgpu.barrier_wait(left_full.at[left_slot])
            for piece in range(pieces):
                slot = lax.rem(step * pieces + piece, slots)
                plgpu.barrier_wait(wide_full.at[slot])
                for total in row_sum:
                    total.add(wides.at[slot], of_right["rights"].at[piece].transpose((1, 0)))
                for half in range(2):
                    pair = wides.at[slot, :, pl.ds(half * 64, 64)], lefts.at[left_slot]
                    sums[2 * piece + half].add(*(one.transpose((1, 0)) for one in pair))
                instructions.wait_for_products()
                fetch(step, piece + slots)  # a copy first waits for every warp
            return [total.read() for total in row_sum]

        def sweep(*sums: Any) -> list[jax.Array]:
            @pl.loop(0, steps)
            def _(step: jax.Array) -> None:
                shapes = [(ROWS, rank)] * len(by_row)
                totals = instructions.accumulate(functools.partial(multiply, step, sums), *shapes)
                for out, total in zip(by_row, totals, strict=True):
                    mosaic.store(out.at[strip, rows(step)], total)

            return [one.read() for one in sums]

        for piece in range(slots):
            fetch(0, piece)
        if of_right:
            rights, ready = of_right["rights"], of_right["ready"]
            for piece in range(pieces):
                instructions.copy_in(right.at[:, own(piece)], rights.at[piece], ready)
            plgpu.barrier_wait(ready)
        totals = instructions.accumulate(sweep, *[(64, rank)] * (2 * pieces))
        for index, total in enumerate(totals):
            mosaic.store(by_column.at[span, pl.ds(strip * pieces * PIECE + index * 64, 64)], total)

    def memory(*shape: int) -> Any:
        return plgpu.SMEM(shape, wide.dtype, transforms=mosaic.swizzled())

    out_type = [jax.ShapeDtypeStruct((spans, columns, rank), jnp.float32)]
    scratch = {
        "wides": memory(slots, ROWS, PIECE),
        "lefts": memory(left_slots, rank, ROWS),
        "wide_full": plgpu.Barrier(num_barriers=slots),
        "left_full": plgpu.Barrier(num_barriers=left_slots),
    }
    if right is not None:
        out_type.append(jax.ShapeDtypeStruct((strips, tokens, rank), wide.dtype))
        scratch |= {
            "rights": memory(pieces, rank, PIECE),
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
