"""GPU kernels of the gate. A block keeps its tokens on chip and sweeps over a head's neurons.

M is the tokens of all rows, a multiple of BLOCK. Weights are [H, N, D], and nothing here scales
for dropout.

The product with the decoder needs 128 KiB of shared memory for the tokens, beside the weights. So
only Hopper's kernels include it. Other cards write the gated neurons for cuBLAS, and those with
memory to spare keep them for the backward pass.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ultrajax_kernels import dropout, instructions
from ultrajax_kernels.dragon import gpu_pipeline as pipeline
from ultrajax_kernels.dragon import gpu_streams, tiles
from ultrajax_kernels.dragon.drive import TRACE
from ultrajax_kernels.dragon.fused import GateOperands, GateOptions
from ultrajax_kernels.dragon.gpu_pipeline import BLOCK, ROWS, TILE, Sweep, span
from ultrajax_kernels.dragon.gpu_streams import WORKERS, Ring, Stream, Wanted
from ultrajax_kernels.instructions import Accumulator, Ref

_LEAST_ACTIVITY = 2.0**-60  # something to divide by, where a neuron is silent


def forward(options: GateOptions, operands: GateOperands) -> list[jax.Array]:
    """float32[M, D], and then the gated neurons if they are kept."""
    (tokens, width), (heads, neurons, _) = operands.u.shape, operands.encoder.shape
    sweep, decodes = Sweep.of(operands.encoder, tokens), instructions.is_hopper()

    def body(refs: GateOperands, out: Ref, ring: Ring, *scratch: Ref) -> None:
        head, part, block = sweep.place()
        weights = _weights(refs, sweep, ring)

        def work(worker: jax.Array) -> None:
            rows = span(block * WORKERS + worker, ROWS)
            u, read = (
                pipeline.held(x.at[rows], worker, *([scratch[i], scratch[2]] if decodes else []))
                for i, x in enumerate((refs.u, _read_of(refs, head)))
            )
            drop = _dropout(options, refs, sweep, rows)

            def gated(step: jax.Array) -> jax.Array:
                @pipeline.with_accumulators(TILE, TILE)
                def y(*drives: Accumulator) -> jax.Array:
                    _start(drives, (u(), read()), weights, step)
                    r, g = _factors(options, drives, weights, step, jnp.float32)
                    return (r * drop(g, step)).astype(jnp.bfloat16)

                return y

            def decode_all(total: Accumulator) -> None:
                @pl.loop(0, sweep.steps)
                def _tile(step: jax.Array) -> None:
                    weights.multiply(total, gated(step), step, 2, transposed=False)
                    total.read()  # waits for the product
                    weights.multiplied(step, 2)

                out[head, part, rows] = total.read()

            def write(step: jax.Array) -> None:
                place = out.at[head, rows, span(sweep.tile(step), TILE)]
                pipeline.write(gated(step), scratch[0].at[worker], step, place)

            if decodes:
                instructions.accumulate(decode_all, (ROWS, width))
            else:
                pl.loop(0, sweep.steps)(write)

        pipeline.run([weights], work, staggered=False)

    if decodes:
        out_type = jax.ShapeDtypeStruct((heads, sweep.parts, tokens, width), jnp.float32)
        buffers = [gpu_streams.shared(WORKERS, ROWS, width)] * 2
        own = [*buffers, plgpu.Barrier(num_barriers=WORKERS)]
    else:
        out_type = jax.ShapeDtypeStruct((heads, tokens, neurons), operands.u.dtype)
        own = [pipeline.staging()]
    scratch = gpu_streams.scratch(sweep.ring(4, width, per_step=2 + decodes), *own)
    out = sweep.launch(body, "dragon_gate", out_type=out_type, scratch_types=scratch)(operands)
    if decodes:
        return [out.sum(axis=(0, 1))]
    total = jnp.matmul(out, operands.decoder, preferred_element_type=jnp.float32).sum(axis=0)
    return [total, out] if pipeline.is_large_mma_card() else [total]


def backward(
    options: GateOptions, operands: GateOperands, d_out: jax.Array, y: jax.Array | None = None
) -> list[jax.Array]:
    """The gradients of u, of each head's read, of the three weights, and of u's drive.

    Their products need more accumulators than a block has, so they are left to cuBLAS.
    """
    if y is None:
        d_drive, d_gate, y = _neuron_gradients(options, operands, d_out)
    else:
        d_drive, d_gate = _from_gated(options, operands, d_out, y)
    return [
        (d_drive @ operands.encoder).sum(axis=0),
        d_gate @ operands.encoder_v,
        over_tokens(d_drive, operands.u),
        over_tokens(d_gate, operands.read),
        over_tokens(y, d_out),
        d_drive,
    ]


def over_tokens(neurons: jax.Array, rows: jax.Array) -> jax.Array:
    """A weight's gradient: neurons[H, M, N], rows[H or 1, M, D] or [M, D] -> float32[H, N, D]."""
    # Without the heads on both sides, XLA would transpose the neurons.
    rows = jnp.broadcast_to(rows, (*neurons.shape[:2], rows.shape[-1]))
    return jnp.einsum("hmn,hmd->hnd", neurons, rows, preferred_element_type=jnp.float32)


def _neuron_gradients(
    options: GateOptions, operands: GateOperands, d_out: jax.Array
) -> list[jax.Array]:
    """The gradients of the two drives, and the gated neurons, each [H, M, N]."""
    heads, neurons, width = operands.encoder.shape
    sweep, decodes = Sweep.of(operands.encoder, len(d_out)), instructions.is_hopper()

    def body(refs: GateOperands, given: Ref, *rest: Ref) -> None:
        d_drives, d_gates, ys, ring, staging, *own = rest
        head, _, block = sweep.place()
        weights = _weights(refs, sweep, ring)
        d_ys = [] if decodes else [sweep.neurons(own[0], given.at[head, span(block, BLOCK)])]

        def work(worker: jax.Array) -> None:
            rows = span(block * WORKERS + worker, ROWS)
            u = pipeline.in_registers(refs.u.at[rows])
            read = pipeline.in_registers(_read_of(refs, head).at[rows])
            if decodes:
                buffers, arrived, turns = own
                d_rows = pipeline.held(given.at[rows], worker, buffers, arrived)
                # The workers start their products in turn, or else both would write at once.
                pl.when(worker == 1)(lambda: plgpu.barrier_arrive(turns.at[0]))
            drop = _dropout(options, refs, sweep, rows)

            @pl.loop(0, sweep.steps)
            def _tile(step: jax.Array) -> None:
                def write(value: jax.Array, index: int, out: Ref) -> None:
                    destination = out.at[head, rows, span(sweep.tile(step), TILE)]
                    pipeline.write(value, staging.at[worker], 3 * step + index, destination)

                @pipeline.with_accumulators(TILE, TILE)
                def factors(*drives: Accumulator) -> tuple[jax.Array, jax.Array]:
                    if decodes:
                        plgpu.barrier_wait(turns.at[worker])
                    _start(drives, (u, read), weights, step)
                    if decodes:
                        plgpu.barrier_arrive(turns.at[1 - worker])
                    mask = jnp.asarray(drop(1.0, step), jnp.bfloat16)
                    if mask.ndim and decodes:  # have it drawn while the products run
                        mask = jax.lax.optimization_barrier(mask)
                    r, g = _factors(options, drives, weights, step, jnp.bfloat16)
                    return r, g * mask

                r, g = factors

                def through_decoder(product: Accumulator) -> jax.Array:
                    weights.multiply(product, d_rows(), step, 2, transposed=True)
                    write(r * g, 0, ys)
                    return product.read().astype(jnp.bfloat16)

                if decodes:
                    d_y = instructions.accumulate(through_decoder, (ROWS, TILE))
                    weights.multiplied(step, 2)
                else:
                    d_y = d_ys[0].take(step)[span(worker, ROWS)]
                    write(r * g, 0, ys)
                    d_ys[0].free(step)
                write(jnp.where(r > 0, d_y * g + TRACE, 0), 1, d_drives)
                write(jnp.where(g > 0, d_y * r, 0), 2, d_gates)

            if decodes:
                pl.when(worker == 0)(lambda: plgpu.barrier_wait(turns.at[0]))

        pipeline.run([weights, *d_ys], work, staggered=False)

    outs = [jax.ShapeDtypeStruct((heads, len(d_out), neurons), d_out.dtype)] * 3
    if decodes:
        barriers = [plgpu.Barrier(num_barriers=WORKERS)] * 2
        given, own = d_out, [gpu_streams.shared(WORKERS, ROWS, width), *barriers]
    else:
        given = jnp.broadcast_to(d_out, (heads, *d_out.shape)) @ operands.decoder.mT
        own = [Wanted(3, sweep.steps, (BLOCK, TILE))]
    ring = sweep.ring(4, width, per_step=2 + decodes)
    scratch = gpu_streams.scratch(ring, pipeline.staging(), *own)
    kernel = sweep.launch(body, "dragon_gate_backward", out_type=outs, scratch_types=scratch)
    return kernel(operands, given)


def _from_gated(
    options: GateOptions, operands: GateOperands, d_out: jax.Array, y: jax.Array
) -> list[jax.Array]:
    """The gradients of the two drives, from the gated neurons y. All three are [H, M, N].

    The gate, with its mask, is y over the activity. So the decoder takes the second encoder's
    place on chip, and the gradient of y never passes through memory.
    """
    sweep = Sweep.of(operands.encoder, len(d_out))

    def body(refs: GateOperands, d_out: Ref, ys: Ref, *rest: Ref) -> None:
        d_drives, d_gates, weight_ring, y_ring, staging = rest
        head, _, block = sweep.place()
        weights = sweep.weights(weight_ring, refs.encoder, refs.decoder)
        y_tiles = sweep.neurons(y_ring, ys.at[head, span(block, BLOCK)])

        def work(worker: jax.Array) -> None:
            rows = span(block * WORKERS + worker, ROWS)
            inputs = [pipeline.in_registers(x.at[rows]) for x in (refs.u, d_out)]

            @pl.loop(0, sweep.steps)
            def _tile(step: jax.Array) -> None:
                @pipeline.with_accumulators(TILE, TILE)
                def products(*totals: Accumulator) -> list[jax.Array]:
                    _start(totals, inputs, weights, step)
                    return [total.read() for total in totals]

                r, d_y = tiles.fire(products[0], options.thresholds[0]), products[1]
                y = plgpu.layout_cast(y_tiles.take(step)[span(worker, ROWS)], pipeline.LAYOUT)
                ratio = (d_y * instructions.reciprocal(r + _LEAST_ACTIVITY)).astype(y.dtype)
                d_drive = ratio * y + jnp.minimum(r.astype(y.dtype), TRACE)
                d_gate = (d_y * r).astype(y.dtype) * pipeline.nonzero(y)
                place = head, rows, span(sweep.tile(step), TILE)
                pipeline.write(d_drive, staging.at[worker], 0, d_drives.at[place])
                y_tiles.free(step)
                pipeline.write(d_gate, staging.at[worker], 1, d_gates.at[place])

        pipeline.run([weights, y_tiles], work)

    ring = sweep.ring(4, d_out.shape[1], per_step=2)
    scratch = gpu_streams.scratch(ring, Wanted(1, sweep.steps, (BLOCK, TILE)), pipeline.staging())
    outs = [jax.ShapeDtypeStruct(y.shape, y.dtype)] * 2
    kernel = sweep.launch(body, "dragon_gate_backward", out_type=outs, scratch_types=scratch)
    return kernel(operands, d_out, y)


def _weights(refs: GateOperands, sweep: Sweep, ring: Ring) -> Stream:
    decoder = [refs.decoder] if instructions.is_hopper() else []
    return sweep.weights(ring, refs.encoder, refs.encoder_v, *decoder)


def _read_of(refs: GateOperands, head: jax.Array) -> Ref:
    return refs.read.at[head if refs.read.shape[0] > 1 else 0]


def _start(
    drives: Sequence[Accumulator], inputs: Sequence[Ref], weights: Stream, step: jax.Array
) -> None:
    """Starts the product of each input with its tile of the weights."""
    for index, (drive, x) in enumerate(zip(drives, inputs, strict=True)):
        weights.multiply(drive, x, step, index, transposed=True)


def _factors(
    options: GateOptions,
    drives: Sequence[Accumulator],
    weights: Stream,
    step: jax.Array,
    dtype: Any,
) -> list[jax.Array]:
    """The activity and its gate, as the products of `_start` end."""
    factors = []
    for index, threshold in enumerate(options.thresholds):
        x = drives[index].read(pending=1 - index)
        weights.multiplied(step, index)
        factors.append(tiles.fire(x, threshold, dtype))
    return factors


def _dropout(
    options: GateOptions, refs: GateOperands, sweep: Sweep, rows: pl.Slice
) -> Callable[[Any, jax.Array], Any]:
    """Returns the function that zeroes the dropped neurons of (a tile, its step)."""
    if not options.dropout_rate:
        return lambda tile, _: tile
    seeds = pipeline.per_row(refs.seeds.at[rows], TILE)
    first = refs.first_elements[jax.lax.axis_index("head")]

    def drop(tile: Any, step: jax.Array) -> jax.Array:
        columns = plgpu.broadcasted_iota(jnp.int32, (ROWS, TILE), 1, layout=pipeline.LAYOUT)
        if options.order == "rope":
            columns = tiles.paired_neurons(columns, TILE)
        elements = columns + (first + sweep.tile(step) * TILE)
        return jnp.where(dropout.keep(seeds, elements, options.dropout_rate), tile, 0.0)

    return drop
