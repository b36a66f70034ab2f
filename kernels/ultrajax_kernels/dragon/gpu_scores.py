"""The Hopper kernel of the lower triangle of a chunk's scores.

The chunk is cut into squares. One block takes a square on the diagonal, whose queries are its keys
and so are loaded once. A square below the diagonal takes one block for each BLOCK queries.
Other cards leave the whole square to cuBLAS.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from ultrajax_kernels import instructions
from ultrajax_kernels.dragon import gpu_pipeline as pipeline
from ultrajax_kernels.dragon import gpu_streams
from ultrajax_kernels.dragon.gpu_pipeline import BLOCK, ROWS, TILE, span, transposed
from ultrajax_kernels.dragon.gpu_streams import WORKERS, Ring, Stream, Wanted
from ultrajax_kernels.instructions import Accumulator, Ref


def lower_scores(keys: jax.Array) -> jax.Array:
    """keys[..., C, K] -> [..., C, C], whose tiles above the diagonal are not written."""
    if not instructions.is_hopper():
        return jnp.einsum("...ik,...jk->...ij", keys, keys)  # XLA would write out `keys.mT`
    *leading, size, key_width = keys.shape
    side, steps = math.gcd(size, 2 * BLOCK), key_width // TILE
    grid = {"chunk": math.prod(leading), "queries": size // BLOCK, "keys": size // side}

    def body(source: Ref, out: Ref, lefts: Ring, rights: Ring, staging: Ref) -> None:
        chunk, block, square = map(jax.lax.axis_index, grid)
        left = pipeline.stream(
            lefts, steps, [lambda i: source.at[chunk, span(block, BLOCK), span(i, TILE)]]
        )
        right = pipeline.stream(
            rights, steps, [lambda i: source.at[chunk, span(square, side), span(i, TILE)]]
        )

        def multiply(worker: Any, queries: Stream, strips: Sequence[tuple[Any, int]]) -> None:
            """Each strip is (which ROWS of the queries, how many of the square's keys)."""

            @pipeline.with_accumulators(*(count for _, count in strips))
            def _sweep(*totals: Accumulator) -> None:
                rings = [right] if queries is right else [right, left]

                @pl.loop(0, steps)
                def _tile(step: jax.Array) -> None:
                    taken = [ring.take(step) for ring in rings]
                    for total, (strip, count) in zip(totals, strips, strict=True):
                        others = transposed(taken[0].at[:count])
                        total.add(taken[-1].at[span(strip, ROWS)], others)
                    totals[-1].read()  # waits for the products
                    for ring in rings:
                        ring.free(step)

                writes = itertools.count()
                for total, (strip, count) in zip(totals, strips, strict=True):
                    scores, rows = (
                        total.read().astype(out.dtype),
                        span(block * WORKERS + strip, ROWS),
                    )
                    for first in range(0, count, TILE):
                        place = out.at[chunk, rows, pl.ds(square * side + first, TILE)]
                        tile = scores[:, first : first + TILE]
                        pipeline.write(tile, staging.at[worker], next(writes), place)

        @pl.when(block * BLOCK == square * side)
        def _diagonal() -> None:
            def work(worker: jax.Array) -> None:
                for index in range(WORKERS):  # a short strip and a long one each
                    own = sorted({index, side // ROWS - 1 - index}) if side > BLOCK else [index]
                    strips = [(strip, (strip + 1) * ROWS) for strip in own]
                    pl.when(worker == index)(functools.partial(multiply, index, right, strips))

            pipeline.run([right], work)

        def below() -> None:
            pipeline.run([right, left], lambda i: multiply(i, left, [(i, side)]))

        if size > side:
            pl.when(block * BLOCK >= (square + 1) * side)(below)

    out_type = jax.ShapeDtypeStruct((grid["chunk"], size, size), keys.dtype)
    rings = (Wanted(4, steps, (count, TILE)) for count in (BLOCK, side))
    scratch = gpu_streams.scratch(*rings, pipeline.staging())
    kernel = pipeline.launch(body, "dragon_scores", grid, out_type=out_type, scratch_types=scratch)
    return kernel(keys.reshape(-1, size, key_width)).reshape(*leading, size, size)
