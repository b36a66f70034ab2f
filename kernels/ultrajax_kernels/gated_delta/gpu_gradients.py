"""The GPU kernel for the gradients of queries, keys and gates, given what both sweeps left.

A block takes one chunk of one head, WIDTH of its values at a time. Queries and keys both read the
state and the earlier tokens, so one warpgroup does for the queries and the outputs' gradient what
the other does for the keys and that of v. The second then adds what keys owe to their writing.

As in `ssd.gpu_gradients`, the gradient of a log decay is a running sum of the readers' shares less
the writers', where a share is x · dx.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ultrajax_kernels import instructions, mosaic
from ultrajax_kernels.gated_delta import gpu_chunks as chunks
from ultrajax_kernels.gated_delta.gpu_chunks import SCALARS, Arrays, Refs
from ultrajax_kernels.instructions import Accumulator, Ref
from ultrajax_kernels.ssd import gpu_tiles as tiles
from ultrajax_kernels.ssd.gpu_tiles import CHUNK, WIDTH, transposed
from ultrajax_kernels.ssd.operands import BLOCK

SIDES = QUERIES, KEYS = range(2)  # the warpgroups

# Finishes a piece of work before the next begins, or registers would run out.
_finished = lax.optimization_barrier


def gradients(inputs: Arrays, scale: float, normalize: bool) -> Arrays:
    """Takes q, k, scalars, written, states, d_states, d_out and d_v. Returns:

    q, k [B, T, J, K]: their gradients through each head.
    shares [2, B, chunks, J, CHUNK]: two terms of the gradient of the running sums of log decays.
    tails, likewise: terms whose sum is the gradient of the log decay of the chunk's last state.
    beta [B, chunks, J, CHUNK]: its gradient, times its square.
    """
    grid, size = inputs["scalars"].shape[:3], inputs["k"].shape[3]
    parts = inputs["d_v"].shape[3] // WIDTH
    vectors = jax.ShapeDtypeStruct((*inputs["d_v"].shape[:3], size), jnp.bfloat16)
    outputs = {
        "q": vectors,
        "k": vectors,
        "beta": jax.ShapeDtypeStruct((*grid, CHUNK), jnp.float32),
    }
    for name in ("shares", "tails"):
        outputs[name] = jax.ShapeDtypeStruct((len(SIDES), *grid, CHUNK), jnp.float32)

    def buffers(stages: int) -> tiles.Scratch:
        columns = {"d_out": WIDTH, "d_v": WIDTH, "written": CHUNK, "states": size, "d_states": size}
        fetched = {name: tiles.matrices(stages, 64, n) for name, n in columns.items()}
        smem = {name: tiles.matrices(CHUNK, size) for name in "qk"}
        smem["scalars"] = plgpu.SMEM((SCALARS, CHUNK), jnp.float32)
        smem["chunk_ready"] = plgpu.Barrier(num_arrivals=3)
        smem["part_ready"] = plgpu.Barrier(num_arrivals=len(fetched), num_barriers=parts)
        smem["part_free"] = plgpu.Barrier(num_barriers=parts)
        smem["pairs_ready"] = plgpu.Barrier(num_arrivals=len(SIDES))
        return [smem, fetched]

    def kernel(inputs: Refs, outputs: Refs, smem: Refs, fetched: Refs) -> None:
        for side in SIDES:
            work = functools.partial(_side, side, inputs, outputs, smem, fetched, scale, normalize)
            pl.when(lax.axis_index("side") == side)(work)

    return mosaic.kernel(
        kernel,
        out_type=[outputs],
        scratch_types=tiles.most_stages(buffers, parts),
        grid=grid,
        grid_names=("row", "chunk", "head"),
        num_threads=len(SIDES),
        thread_name="side",
        compiler_params=tiles.COMPILER_PARAMS,
        kernel_name="gated_delta_gradients",
    )(inputs)[0]


def _side(
    side: int, inputs: Refs, outputs: Refs, smem: Refs, fetched: Refs, scale: float, normalize: bool
) -> None:
    place = row, chunk, head = tuple(map(lax.axis_index, ("row", "chunk", "head")))
    name, scalars, size = "qk"[side], smem["scalars"], smem["k"].shape[1]
    pairs, from_state, tails, *to_state = _sums_over_values(side, inputs, smem, fetched)

    def by_token(values: jax.Array, columns: int = size) -> jax.Array:
        return tiles.spread(values, 0, columns)

    def scalar(index: int) -> jax.Array:
        return tiles.vector(scalars.at[index], 0)

    def share(gradient: jax.Array) -> jax.Array:
        return _finished((tiles.load(smem[name]) * gradient).sum(1))

    # The first stage is free, and takes the gradients of q · k and k · k, and the results.
    d_pairs = [fetched[buffer].at[0] for buffer in ("d_out", "d_v")]
    result = fetched[("states", "d_states")[side]].at[0]
    plgpu.barrier_wait(smem["chunk_ready"])
    if side == QUERIES:
        own_scale, read = scalar(chunks.QUERY_SCALE), scalar(chunks.QUERY_READ)
        tails *= tiles.chunk_decay(scalars)
    else:
        own_scale, read = -scalar(chunks.KEY_SCALE), -scalar(chunks.KEY_READ)
        d_beta = _finished(tiles.diagonal(pairs) / -own_scale)
    pairs *= chunks.decays(scalars) * by_token(own_scale, CHUNK)
    pairs = _finished(chunks.lower(pairs, diagonal=side == QUERIES)).astype(jnp.bfloat16)
    instructions.commit()
    d_pairs[side][...] = pairs
    instructions.commit()
    plgpu.barrier_arrive(smem["pairs_ready"])

    gradient = instructions.product(d_pairs[side], smem["k"], from_state * by_token(read))
    shares = total_share = share(gradient)
    plgpu.barrier_wait(smem["pairs_ready"])
    if side == KEYS:
        lasting = to_state[0] * by_token(scalar(chunks.LASTING))
        tails = share(lasting)
        to_later = ((transposed(d_pairs[i]), smem["qk"[i]]) for i in SIDES)
        (gradient,) = tiles.products([gradient + lasting, *to_later])
        total_share = share(gradient)
        shares -= total_share - shares  # the reader's, less the writer's
    if normalize:  # a vector's length changes nothing
        inverse_length = own_scale / scale if side == QUERIES else own_scale
        along = total_share * inverse_length * inverse_length
        gradient -= tiles.load(smem[name]) * by_token(along)
    result[...] = gradient.astype(jnp.bfloat16)
    instructions.commit()
    instructions.copy_out(result, outputs[name].at[row, pl.ds(chunk * CHUNK, CHUNK), head])
    outputs["shares"][side, *place] = shares
    outputs["tails"][side, *place] = tails
    if side == KEYS:
        outputs["beta"][place] = d_beta
    instructions.wait_for_copies_out(0, read_only=True)


def _sums_over_values(side: int, inputs: Refs, smem: Refs, fetched: Refs) -> list[jax.Array]:
    """Fetches the chunk, and returns what is summed over the values' columns.

    With d the gradient of the outputs for queries, and of v for keys: d @ written.T; d @ state.T;
    for queries, terms of state · d_state; and for keys, as a fourth, written @ d_state.T.
    """
    row, chunk, head = map(lax.axis_index, ("row", "chunk", "head"))
    tokens, size = pl.ds(chunk * CHUNK, CHUNK), smem["k"].shape[1]
    parts, stages = inputs["d_v"].shape[3] // WIDTH, fetched["d_v"].shape[0]

    def fetch(part: int) -> None:
        for name, buffer in fetched.items():
            along = tokens if name in ("d_out", "d_v") else chunk
            source = inputs[name].at[row, along, head, pl.ds(part * WIDTH, WIDTH)]
            instructions.copy_in(source, buffer.at[part % stages], smem["part_ready"].at[part])

    def add_parts(pairs: Accumulator, from_state: Accumulator, *to_state: Accumulator) -> list:
        tails = plgpu.layout_cast(jnp.zeros(WIDTH, jnp.float32), instructions.TILE.reduce(1))
        for part in range(parts):
            x = {name: buffer.at[part % stages] for name, buffer in fetched.items()}
            plgpu.barrier_wait(smem["part_ready"].at[part])
            d = x[("d_out", "d_v")[side]]
            pairs.add(d, x["written"])
            from_state.add(d, x["states"])
            if side == KEYS:
                to_state[0].add(transposed(x["written"]), x["d_states"])
            else:
                tails += chunks.row_products(_blocks(x["states"]), _blocks(x["d_states"]))
            if part + stages < parts:
                instructions.wait_for_products()
                instructions.commit()
                if side == KEYS:
                    plgpu.barrier_arrive(smem["part_free"].at[part])
                else:
                    plgpu.barrier_wait(smem["part_free"].at[part])
                    fetch(part + stages)
        return [pairs.read(), from_state.read(), tails, *(total.read() for total in to_state)]

    if side == QUERIES:
        for part in range(stages):
            fetch(part)
        group = lax.div(head, inputs["d_v"].shape[2] // inputs["k"].shape[2])
        for name in ("q", "k", "scalars"):
            place = (row, chunk, head) if name == "scalars" else (row, tokens, group)
            instructions.copy_in(inputs[name].at[place], smem[name], smem["chunk_ready"])
    return instructions.accumulate(add_parts, (CHUNK, CHUNK), *[(CHUNK, size)] * (1 + side))


def _blocks(matrix: Ref) -> list[Ref]:
    return [tiles.block(matrix, i) for i in range(matrix.shape[1] // BLOCK)]
