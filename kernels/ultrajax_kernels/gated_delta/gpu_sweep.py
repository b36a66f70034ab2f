"""The GPU kernel that walks along a row with the state in registers, or back with its gradient.

A state's columns do not interact, so a block takes WIDTH of them. It holds them transposed, as
h[WIDTH, K], and tokens lie along the columns of every tile. Then each product's result is the next
one's left factor, and never passes through shared memory.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ultrajax_kernels import backends, instructions, mosaic
from ultrajax_kernels.gated_delta.gpu_chunks import (
    KEY_READ,
    LASTING,
    QUERY_READ,
    SCALARS,
    Arrays,
    Refs,
)
from ultrajax_kernels.instructions import Ref
from ultrajax_kernels.ssd import gpu_tiles as tiles
from ultrajax_kernels.ssd.gpu_tiles import CHUNK, WIDTH, transposed

MOST_STAGES = 3  # chunks in flight


def sweep(inputs: Arrays, *, reverse: bool, keep_states: bool) -> Arrays:
    """Takes q, k, v, the results of `gpu_chunks.prepare`, and perhaps a state [B, J, V, K].

    Returns `out`, and the last `state` if it got one. With `keep_states`, it also returns each
    chunk's first state, `states` [B, chunks, J, V, K], and `written` [B, chunks, J, V, CHUNK].

    With `reverse`, v and the state stand for the gradients of the outputs and of the last state.
    It returns those of v, of the first state, and of each chunk's last state.
    """
    (rows, tokens, heads, width), size = inputs["v"].shape, inputs["k"].shape[3]
    outputs = {"out": jax.ShapeDtypeStruct(inputs["v"].shape, jnp.bfloat16)}
    kept = {"states": size} | ({} if reverse else {"written": CHUNK}) if keep_states else {}
    for name, columns in kept.items():
        shape = rows, tokens // CHUNK, heads, width, columns
        outputs[name] = jax.ShapeDtypeStruct(shape, jnp.bfloat16)
    if "state" in inputs:
        outputs["state"] = jax.ShapeDtypeStruct(inputs["state"].shape, jnp.float32)

    def buffers(stages: int) -> tiles.Scratch:
        columns = {"q": size, "k": size, "v": WIDTH, "solver": CHUNK, "scores": CHUNK}
        fetched = {name: tiles.matrices(stages, CHUNK, n) for name, n in columns.items()}
        fetched["scalars"] = plgpu.SMEM((stages, SCALARS, CHUNK), jnp.float32)
        leaving = {name: tiles.matrices(1, WIDTH, n) for name, n in (kept | {"out": WIDTH}).items()}
        ready: Any = plgpu.Barrier(num_arrivals=len(fetched), num_barriers=stages)
        return [fetched, leaving, ready]

    # With one stage two blocks fit on a multiprocessor, and each works while the other waits.
    is_crowded = rows * heads * width // WIDTH > backends.current_card().multiprocessors
    return mosaic.kernel(
        functools.partial(_kernel, reverse=reverse),
        out_type=[outputs],
        scratch_types=tiles.most_stages(buffers, 1 if is_crowded else MOST_STAGES),
        grid=(rows, heads, width // WIDTH),
        grid_names=("row", "head", "part"),
        compiler_params=tiles.COMPILER_PARAMS,
        kernel_name="gated_delta_sweep_back" if reverse else "gated_delta_sweep",
    )(inputs)[0]


def _kernel(
    inputs: Refs, outputs: Refs, fetched: Refs, leaving: Refs, ready: Ref, *, reverse: bool
) -> None:
    row, head = lax.axis_index("row"), lax.axis_index("head")
    part = pl.ds(lax.axis_index("part") * WIDTH, WIDTH)
    (_, chunks, heads, *_), (_, _, groups, size) = inputs["scalars"].shape, inputs["k"].shape
    group, stages = lax.div(head, heads // groups), fetched["v"].shape[0]

    def locate(index: jax.Array | int) -> tuple[jax.Array | int, pl.Slice]:
        chunk = chunks - 1 - index if reverse else index
        return chunk, pl.ds(chunk * CHUNK, CHUNK)

    def fetch(index: jax.Array | int) -> None:
        (chunk, tokens), slot = locate(index), lax.rem(index, stages)
        places = {"q": (tokens, group), "k": (tokens, group), "v": (tokens, head, part)}
        for name, buffer in fetched.items():
            source = inputs[name].at[row, *places.get(name, (chunk, head))]
            instructions.copy_in(source, buffer.at[slot], ready.at[slot])

    def advance(index: jax.Array, h: jax.Array) -> jax.Array:
        (chunk, tokens), slot = locate(index), lax.rem(index, stages)
        smem = tiles.afresh(leaving | (fetched if stages == 1 else {}), index)
        smem = {name: buffer.at[slot] for name, buffer in fetched.items()} | smem
        rounded = h.astype(jnp.bfloat16)
        instructions.wait_for_copies_out(0, read_only=True)
        if "states" in smem:
            smem["states"][...] = rounded
        plgpu.barrier_wait(ready.at[slot])
        out, h = (_back if reverse else _forth)(h, rounded, smem)
        _store_transposed(smem["out"], out.astype(jnp.bfloat16))
        instructions.commit()
        pl.when(index + stages < chunks)(lambda: fetch(index + stages))
        for name in leaving:
            place = row, tokens if name == "out" else chunk, head, part
            instructions.copy_out(smem[name], outputs[name].at[place])
        return h

    for index in range(min(stages, chunks)):
        fetch(index)
    h = tiles.zeros(size)
    if "state" in inputs:
        first = inputs["state"].at[row, head, part]
        h = plgpu.load(first, layout=instructions.TILE, optimized=False)
    h = lax.fori_loop(0, chunks, advance, h)
    if "state" in outputs:
        outputs["state"][row, head, part] = h
    instructions.wait_for_copies_out(0)


def _forth(h: jax.Array, rounded: jax.Array, x: Refs) -> list[jax.Array]:
    """The outputs and the next state, by the formulas of `gpu_chunks`."""
    known, from_state = tiles.products(*([(rounded, transposed(x[name]))] for name in "kq"))
    error = tiles.load(transposed(x["v"])) - known * _by_token(x, KEY_READ)
    written = instructions.product(error.astype(jnp.bfloat16), transposed(x["solver"]))
    lasting = (written * _by_token(x, LASTING)).astype(jnp.bfloat16)
    # When keys are alike, the writes nearly cancel in the outputs, so these take them in two parts.
    high = written.astype(jnp.bfloat16)
    low = (written - high.astype(jnp.float32)).astype(jnp.bfloat16)
    if "written" in x:
        x["written"][...] = high
    scores = transposed(x["scores"])
    return tiles.products(
        [from_state * _by_token(x, QUERY_READ), (high, scores), (low, scores)],
        [h * tiles.chunk_decay(x["scalars"]), (lasting, x["k"])],
    )


def _back(d_h: jax.Array, rounded: jax.Array, x: Refs) -> list[jax.Array]:
    """The gradients of v and of the chunk's first state."""
    d_out = transposed(x["v"])
    d_lasting, d_written = tiles.products([(rounded, transposed(x["k"]))], [(d_out, x["scores"])])
    d_written += d_lasting * _by_token(x, LASTING)
    d_v = instructions.product(d_written.astype(jnp.bfloat16), x["solver"])
    d_from_state = (tiles.load(d_out) * _by_token(x, QUERY_READ)).astype(jnp.bfloat16)
    d_known = (d_v * -_by_token(x, KEY_READ)).astype(jnp.bfloat16)
    decayed = d_h * tiles.chunk_decay(x["scalars"])
    return [d_v, *tiles.products([decayed, (d_from_state, x["q"]), (d_known, x["k"])])]


def _store_transposed(square: Ref, tile: jax.Array) -> None:
    if instructions.is_hopper():
        transposed(square)[...] = tile
        return
    square[...] = tile  # older cards can transpose only as they load
    instructions.commit()
    tile = tiles.load(transposed(square), tile.dtype)
    instructions.commit()
    square[...] = tile


def _by_token(x: Refs, scalar: int) -> jax.Array:
    return tiles.spread(tiles.vector(x["scalars"].at[scalar], 1), 1)
