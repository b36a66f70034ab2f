"""GPU kernels from the gradients of the scores and keys to those of u and the encoder.

Shapes and the order of the neurons are as in `gpu_keys`.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ultrajax_kernels import instructions
from ultrajax_kernels.dragon import gpu_pipeline as pipeline
from ultrajax_kernels.dragon import gpu_streams, tiles
from ultrajax_kernels.dragon.fused import KeyOperands, KeyOptions, ReadGradients
from ultrajax_kernels.dragon.gpu_gate import over_tokens
from ultrajax_kernels.dragon.gpu_keys import Angles
from ultrajax_kernels.dragon.gpu_pipeline import BLOCK, ROWS, TILE, Sweep, span, transposed
from ultrajax_kernels.dragon.gpu_streams import WORKERS, Wanted
from ultrajax_kernels.instructions import Accumulator, Ref

_MOST_HELD_SCORES = 512  # per token; they take half of a worker's registers


def backward(
    options: KeyOptions, operands: KeyOperands, given: ReadGradients
) -> tuple[jax.Array, jax.Array]:
    """The float32 gradients of u and the encoder."""
    u = operands.u
    scores_alone = given.d_keys is None and options.chunk == u.shape[1] <= _MOST_HELD_SCORES
    if scores_alone and given.d_drive is not None and options.code != "pope":
        d_scores, keys = given.d_scores[:, :, 0], given.keys[:, :, 0]
        d_drive, terms = _from_scores(options, operands, d_scores, keys, given.d_drive), []
    else:
        d_shared = [] if given.d_drive is None else [given.d_drive]
        d_drive, *terms = _from_keys(options, operands, given.of_keys(), *d_shared)
    (d_u,) = terms or [jnp.matmul(d_drive, operands.encoder, preferred_element_type=jnp.float32)]
    return d_u.reshape(-1, *u.shape).sum(axis=0), over_tokens(d_drive, u.reshape(-1, u.shape[2]))


def _from_scores(
    options: KeyOptions,
    operands: KeyOperands,
    d_scores: jax.Array,
    keys: jax.Array,
    d_shared: jax.Array,
) -> jax.Array:
    """The drive's gradient for rows of one chunk. That of the keys never leaves the registers.

    `d_scores` is [B, H, T, T] and `keys` [B, H, T, N]. `d_shared`, the gate's part of the result,
    is [H, B * T, N].
    """
    batch, tokens, _ = operands.u.shape
    sweep = Sweep.of(operands.encoder, batch * tokens, alike=tokens)
    # A load takes up to 256 keys, and off Hopper a step has two loads at most.
    pieces = tokens // math.gcd(tokens, 256) if instructions.is_hopper() else pl.cdiv(tokens, 256)
    piece = tokens // pieces

    def body(refs: KeyOperands, d_scores: Ref, keys: Ref, d_shared: Ref, *rest: Ref) -> None:
        out, key_ring, shared_ring, angle_rings, staging = rest
        head, _, block = sweep.place()
        row, block_of_row = pipeline.row_and_block(block, tokens)

        def source(i: int) -> Callable[[jax.Array], Ref]:
            return lambda step: keys.at[row, head, span(i, piece), span(sweep.tile(step), TILE)]

        sources = [*map(source, range(pieces))]
        key_tiles = pipeline.stream(key_ring, sweep.steps, sources, sweep.cluster)
        shared_tiles = sweep.neurons(shared_ring, d_shared.at[head, span(block, BLOCK)])
        angles = Angles.of(angle_rings, refs, sweep)

        def work(worker: jax.Array) -> None:
            rows, flat_rows = (span(i * WORKERS + worker, ROWS) for i in (block_of_row, block))
            held = [  # a token is both a query and a key
                pipeline.in_registers(d_scores.at[row, head, rows, span(i, piece)])
                + pipeline.transposed_in_registers(d_scores.at[row, head, span(i, piece), rows])
                for i in range(pieces)
            ]
            take_angles = angles.taker(refs, row, rows)

            @pl.loop(0, sweep.steps)
            def _tile(step: jax.Array) -> None:
                @pipeline.with_accumulators(TILE)
                def d_keys(total: Accumulator) -> jax.Array:
                    for i, scores in enumerate(held):
                        key_tiles.multiply(total, scores, step, i, transposed=False)
                    return total.read()

                for i in range(pieces):
                    key_tiles.multiplied(step, i)
                own = tiles.turn_back(options.code, take_angles(step), d_keys).astype(out.dtype)
                further = shared_tiles.take(step)[span(worker, ROWS)]
                fired = pipeline.nonzero(jnp.maximum(further, -further))  # see `Drive`
                place = out.at[head, flat_rows, span(sweep.tile(step), TILE)]
                pipeline.write(further + own * fired, staging.at[worker], step, place)
                angles.free(step)
                shared_tiles.free(step)

        pipeline.run([key_tiles, *angles.streams, shared_tiles], work)

    scratch = gpu_streams.scratch(
        Wanted(5, sweep.steps * pieces, (piece, TILE), sweep.cluster),
        Wanted(2, sweep.steps, (BLOCK, TILE)),
        Angles.scratch(options.code, sweep),
        pipeline.staging(),
    )
    out_type = jax.ShapeDtypeStruct(d_shared.shape, d_shared.dtype)
    kernel = sweep.launch(body, "dragon_scores_backward", out_type=out_type, scratch_types=scratch)
    return kernel(operands, d_scores, keys, d_shared)


def _from_keys(
    options: KeyOptions, operands: KeyOperands, d_keys: jax.Array, *d_shared: jax.Array
) -> list[jax.Array]:
    """The drive's gradient, for which the drive is recomputed, and on Hopper the terms of u's.

    `d_shared`, if there is one, is the gate's part of the former, [H, B * T, N].
    """
    batch, tokens, width = operands.u.shape
    heads, neurons, _ = operands.encoder.shape
    sweep = Sweep.of(operands.encoder, batch * tokens)
    key_tile = tiles.keys_per_tile(options.code, TILE)
    sums_d_u = instructions.is_hopper()  # other cards lack the shared memory to hold u

    def body(refs: KeyOperands, sources: list[Ref], outs: list[Ref], *scratch: Ref) -> None:
        encoder_ring, gradient_rings, angle_rings, staging, *holding = scratch
        head, part, block = sweep.place()
        row, block_of_row = pipeline.row_and_block(block, tokens)
        blocks = [sources[0].at[row, head, span(block_of_row, BLOCK)]]
        blocks += [x.at[head, span(block, BLOCK)] for x in sources[1:]]
        gradients = list(map(sweep.neurons, gradient_rings, blocks))
        encoder = sweep.weights(encoder_ring, refs.encoder)
        angles = Angles.of(angle_rings, refs, sweep)

        def work(worker: jax.Array) -> None:
            rows, flat_rows = (span(i * WORKERS + worker, ROWS) for i in (block_of_row, block))
            u = pipeline.held(refs.u.at[row, rows], worker, *holding)
            take_angles = angles.taker(refs, row, rows)

            @pipeline.with_accumulators(*[width] * sums_d_u)
            def _sweep(*d_u: Accumulator) -> None:
                @pl.loop(0, sweep.steps)
                def _tile(step: jax.Array) -> None:
                    weights = encoder.take(step)

                    @pipeline.with_accumulators(TILE)
                    def d_drive(drive: Accumulator) -> jax.Array:
                        drive.add(u(), transposed(weights))
                        if not sums_d_u:
                            encoder.free(step)
                        turns = take_angles(step)
                        d_k, *further = (x.take(step)[span(worker, ROWS)] for x in gradients)
                        instructions.commit()
                        for stream in (*gradients, *angles.streams):
                            stream.free(step)
                        r = tiles.fire(drive.read(), options.threshold)
                        own = tiles.encode_backward(options.code, r, turns, d_k.astype(r.dtype))
                        return sum(further, own.astype(jnp.bfloat16))

                    for total in d_u:
                        total.add(d_drive, weights)
                    place = outs[0].at[head, flat_rows, span(sweep.tile(step), TILE)]
                    pipeline.write(d_drive, staging.at[worker], step, place)
                    for total in d_u:
                        total.read()  # waits for the product
                        encoder.free(step)

                for total in d_u:
                    outs[1][head, part, flat_rows] = total.read()

        pipeline.run([*angles.streams, *gradients, encoder], work, lead=-1)

    outs = [jax.ShapeDtypeStruct((heads, batch * tokens, neurons), d_keys.dtype)]
    holding = []
    if sums_d_u:
        outs.append(jax.ShapeDtypeStruct((heads, sweep.parts, batch * tokens, width), jnp.float32))
        holding = [gpu_streams.shared(WORKERS, ROWS, width), plgpu.Barrier(num_barriers=WORKERS)]
    columns = [key_tile] + [TILE] * len(d_shared)
    scratch = gpu_streams.scratch(
        sweep.ring(2, width),
        [Wanted(4 * TILE // sum(columns), sweep.steps, (BLOCK, count)) for count in columns],
        Angles.scratch(options.code, sweep),
        pipeline.staging(buffers=1),
        *holding,
    )
    kernel = sweep.launch(body, "dragon_keys_backward", out_type=[outs], scratch_types=scratch)
    return kernel(operands, [d_keys, *d_shared])[0]
