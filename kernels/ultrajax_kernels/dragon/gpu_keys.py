"""The GPU kernel of the read's keys.

T is a multiple of BLOCK, the encoder is [H, N, D], and neurons and keys are in tile order.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from ultrajax_kernels import instructions, phases
from ultrajax_kernels.dragon import gpu_pipeline as pipeline
from ultrajax_kernels.dragon import gpu_streams, tiles
from ultrajax_kernels.dragon.fused import KeyOperands, KeyOptions
from ultrajax_kernels.dragon.gpu_pipeline import BLOCK, ROWS, TILE, Sweep, span
from ultrajax_kernels.dragon.gpu_streams import WORKERS, Ring, Stream, Wanted
from ultrajax_kernels.instructions import Accumulator, Ref


class Angles(NamedTuple):
    """Streams each tile's frequencies: a worker's own loads would queue behind its stores."""

    streams: list[Stream]  # one, or none under "alibi"

    @staticmethod
    def scratch(code: str, sweep: Sweep) -> list[Wanted]:
        count = tiles.angles_per_tile(code, TILE)
        return [] if code == "alibi" else [Wanted(8, sweep.steps, (count,))]

    @classmethod
    def of(cls, rings: list[Ring], refs: KeyOperands, sweep: Sweep) -> "Angles":
        def source(step: jax.Array) -> Ref:
            return refs.fractions.at[span(sweep.tile(step), rings[0].tiles.shape[1])]

        return cls([pipeline.stream(ring, sweep.steps, [source]) for ring in rings])

    def taker(
        self, refs: KeyOperands, row: jax.Array, rows: pl.Slice
    ) -> Callable[[jax.Array], jax.Array | None]:
        """Returns the function that takes a step's angles for these tokens."""
        if not self.streams:
            return lambda _: None
        (stream,) = self.streams
        positions = pipeline.per_row(refs.positions.at[row, rows], stream.ring.tiles.shape[1])
        return lambda step: phases.angles(
            positions, pipeline.per_column(stream.take(step), len(positions))
        )

    def free(self, step: jax.Array) -> None:
        for stream in self.streams:
            stream.free(step)


def keys(options: KeyOptions, operands: KeyOperands) -> jax.Array:
    """[B, H, T, K]."""
    batch, tokens, width = operands.u.shape
    heads, neurons, _ = operands.encoder.shape
    # On Hopper, the product of one tile runs while the one before it is encoded.
    together = 2 if instructions.is_hopper() else 1
    # With twice the rows, two products share each fragment of the encoder that a warp reads.
    is_tall = pipeline.is_large_mma_card() and tokens % (2 * BLOCK) == 0 and options.code != "pope"
    height = 2 * ROWS if is_tall else ROWS
    sweep = Sweep.of(operands.encoder, batch * tokens, together, rows=height)
    key_tile = tiles.keys_per_tile(options.code, TILE)

    def body(refs: KeyOperands, out: Ref, ring: Ring, rings: list[Ring], staging: Ref) -> None:
        encoder, angles = sweep.weights(ring, refs.encoder), Angles.of(rings, refs, sweep)
        head, _, block = sweep.place()
        row, block = pipeline.row_and_block(block, tokens, WORKERS * height)

        def work(worker: jax.Array) -> None:
            rows = span(block * WORKERS + worker, height)
            u = pipeline.in_registers(refs.u.at[row, rows])
            take_angles = angles.taker(refs, row, rows)

            @pl.loop(0, sweep.steps, step=together)
            def _tiles(first: jax.Array) -> None:
                @pipeline.with_accumulators(*[TILE] * together, rows=height)
                def _encode(*drives: Accumulator) -> None:
                    steps = [first + i for i in range(together)]
                    for step, drive in zip(steps, drives, strict=True):
                        encoder.multiply(drive, u, step, 0, transposed=True)
                    turns = [take_angles(step) for step in steps]
                    for i, step in enumerate(steps):
                        x = drives[i].read(pending=together - 1 - i)
                        encoder.multiplied(step)
                        k = tiles.encode(options.code, tiles.fire(x, options.threshold), turns[i])
                        place = out.at[row, head, rows, span(sweep.tile(step), key_tile)]
                        pipeline.write(k.astype(jnp.bfloat16), staging.at[worker], step, place)
                    for step in steps:
                        angles.free(step)

        pipeline.run([*angles.streams, encoder], work, lead=-1)

    shape = (batch, heads, tokens, neurons // TILE * key_tile)
    out_type = jax.ShapeDtypeStruct(shape, operands.u.dtype)
    scratch = gpu_streams.scratch(
        sweep.ring(4, width),
        Angles.scratch(options.code, sweep),
        pipeline.staging(key_tile, rows=height),
    )
    return sweep.launch(body, "dragon_keys", out_type=out_type, scratch_types=scratch)(operands)
