"""The selective scan's backward kernel for GPUs.

It takes the chunks last to first. From a chunk's saved state it recomputes the state before each
group of tokens. Then it recomputes each group's states in registers, and walks back through them.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ultrajax_kernels.fast_math import LOG2_E, sigmoid, softplus
from ultrajax_kernels.selective_scan.call import Call
from ultrajax_kernels.selective_scan.gpu_forward import advance
from ultrajax_kernels.selective_scan.gpu_tile import (
    CUT_WIDTH,
    LANES,
    WARPS,
    Refs,
    Tile,
    barrier,
    stages,
)

Arrays = dict[str, jax.Array]
_BY_TOKEN, _BY_ENTRY = ("v", "step", "gate"), ("write", "read")
_PADDED_LANES = LANES + 8  # puts neighbouring rows in different banks of shared memory
_ALIGNMENT = 2048  # bytes that Mosaic may leave between buffers


def backward(
    call: Call, saved: jax.Array, dy: jax.Array, d_last: jax.Array, tile: Tile
) -> tuple[Call, jax.Array]:
    """Returns the gradients of the call's arrays, and that of the first state, [B, S, I]."""
    rows, length, channels, _ = call.sizes
    streams, constants = tile.streams(call) | {"dy": dy, "saved": saved}, tile.constants(call)

    def floats(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    # Each block writes its own part of a sum over rows or channels, so no order of arrival matters.
    out_type = {
        **{n: jax.ShapeDtypeStruct(dy.shape, streams[n].dtype) for n in _BY_TOKEN if n in streams},
        **{n: floats(rows, tile.group, channels) for n in constants if n != "rate"},
        **{n: floats(rows, channels // tile.channels, length, *tile.shape[:2]) for n in _BY_ENTRY},
        **{n: tile.state_type(call, rows) for n in ("rate", "first")},
    }
    scratch = _scratch(tile, gated="gate" in streams)

    def selective_scan_backward(*refs: Any) -> None:
        _kernel(tile, *refs)

    kernel = tile.kernel(selective_scan_backward, call, out_type=out_type, scratch_types=scratch)
    out = kernel(streams, constants, tile.split(d_last))
    gradients = dataclasses.replace(
        call,
        v=out["v"],
        step=out["step"],
        gate=out.get("gate"),
        decay_rate=tile.join(out["rate"]).sum(0).T,
        write=out["write"].sum(1).reshape(call.write.shape),
        read=out["read"].sum(1).reshape(call.read.shape),
        step_bias=out["bias"].sum((0, 1)) if "bias" in out else None,
        skip=out["skip"].sum((0, 1)) if "skip" in out else None,
    )
    return gradients, tile.join(out["first"])


def shared_memory(call: Call, tile: Tile) -> int:
    """The bytes that a block takes, at most. The other kernels take fewer."""
    scratch = jax.tree.leaves(_scratch(tile, gated=call.gate is not None))
    by_token = [x.dtype.itemsize for x in (call.v, call.v, call.step, call.gate) if x is not None]
    floats = tile.entries * (tile.channels + 2 * tile.chunk) + tile.chunk * CUT_WIDTH
    fetched = tile.chunk * tile.channels * sum(by_token) + 4 * floats
    return sum(4 * math.prod(x.shape) for x in scratch) + stages() * fetched + _ALIGNMENT


def _scratch(tile: Tile, gated: bool) -> list[Any]:
    over_entries = ["written", "size", *(["readout"] if gated else [])]
    partials = {
        **dict.fromkeys(over_entries, (WARPS, tile.group, LANES, tile.width)),
        **dict.fromkeys(_BY_ENTRY, (tile.group, *tile.shape[:2], _PADDED_LANES)),
    }
    return [
        tile.staging("size", "written", "d_readout"),
        {name: plgpu.SMEM(shape, jnp.float32) for name, shape in partials.items()},
        # The last group's stays in registers, which lets two gated blocks share a multiprocessor.
        plgpu.SMEM((max(tile.groups - 1, 1), *tile.shape), jnp.float32),
    ]


def _kernel(
    tile: Tile,
    streams: Refs,
    constant_refs: Refs,
    d_last: Any,
    out: Refs,
    staged: Refs,
    partials: Refs,
    group_states: Any,
) -> None:
    row, block = jax.lax.axis_index("row"), jax.lax.axis_index("block")
    constants = tile.load_constants(constant_refs)
    rate = constants["rate"]

    def chunk(index: Any, inputs: Refs, carry: Any) -> Any:
        layout = plgpu.Layout.WG_STRIDED(inputs["saved"].shape, vec_size=4)
        group_states[0] = plgpu.load(inputs["saved"], layout=layout).reshape(tile.shape)
        tile.stage(staged, inputs, constants)
        barrier()

        def recompute(group: Any, h: jax.Array) -> jax.Array:
            group_states[group] = h  # read again only by the thread that wrote it
            for k in range(tile.group):
                h, _ = advance(tile, h, rate, staged, inputs, group * tile.group + k)
            return h

        h = jax.lax.fori_loop(0, tile.groups - 1, recompute, tile.load_state(group_states.at[0]))

        def walk_back(done: Any, carry: Any) -> Any:
            h, dh, d_rate, sums = carry
            group = tile.groups - 1 - done
            dh, d_rate = _through_states(tile, h, dh, d_rate, rate, staged, inputs, partials, group)
            barrier()
            gradients = _through_slabs(tile, tile.load_slabs(inputs, group), constants, partials)
            by_entry = {name: _sum_over_lanes(partials[name]) for name in _BY_ENTRY}
            h = tile.load_state(group_states.at[jnp.maximum(group - 1, 0)])
            barrier()
            tokens = pl.ds(index * tile.chunk + group * tile.group, tile.group)
            for name in _BY_TOKEN:
                if name in out:
                    ref = tile.own_channels(out[name].at[row, tokens])
                    ref[...] = gradients[name].astype(ref.dtype)
            for name in _BY_ENTRY:
                out[name][row, block, tokens] = by_entry[name]
            return h, dh, d_rate, {name: total + gradients[name] for name, total in sums.items()}

        return jax.lax.fori_loop(0, tile.groups, walk_back, (h, *carry))[1:]

    sums = {name: tile.zero_slab() for name in constants if name != "rate"}
    carry = (tile.load_state(tile.own_state(d_last.at[row])), tile.zeros(), sums)
    dh, d_rate, sums = tile.over_chunks(chunk, streams, carry, reverse=True)
    tile.own_state(out["first"].at[row])[...] = dh
    tile.own_state(out["rate"].at[row])[...] = d_rate
    for name, total in sums.items():
        tile.own_channels(out[name].at[row])[...] = total


def _through_states(
    tile: Tile,
    h: jax.Array,
    dh: jax.Array,
    d_rate: jax.Array,
    rate: jax.Array,
    staged: Refs,
    inputs: Refs,
    partials: Refs,
    group: Any,
) -> tuple[jax.Array, jax.Array]:
    """Carries dh back through a group, and leaves each thread's share of the sums in `partials`."""
    states, decays = [h], []
    for k in range(tile.group):
        h, decay = advance(tile, h, rate, staged, inputs, group * tile.group + k)
        states.append(h)
        decays.append(decay)
    for k in reversed(range(tile.group)):
        t = group * tile.group + k
        size, written, d_readout = (
            tile.by_channel(staged[name].at[t]) for name in ("size", "written", "d_readout")
        )
        write, read = (tile.by_entry(inputs[name].at[t]) for name in _BY_ENTRY)
        dh += d_readout * read
        partials["read"][k, ..., :LANES] = (states[k + 1] * d_readout).sum(3)
        partials["write"][k, ..., :LANES] = (dh * written).sum(3)
        partials["written"][:, k] = (dh * write).sum(1)
        if "readout" in partials:
            partials["readout"][:, k] = (states[k + 1] * read).sum(1)
        dh *= decays[k]
        d_exponent = dh * states[k]
        partials["size"][:, k] = (d_exponent * rate).sum(1)
        d_rate += d_exponent * size
    return dh, d_rate


def _through_slabs(tile: Tile, x: Arrays, constants: Arrays, partials: Refs) -> Arrays:
    """The gradients of a group's v, step and gate, and its terms of those of the bias and skip."""
    d_written = tile.sum_over_warps(partials["written"])
    d_size = tile.sum_over_warps(partials["size"]) * (1 / LOG2_E) + d_written * x["v"]
    if "bias" in constants:
        step = x["step"] + constants["bias"]
        d_step = d_size * sigmoid(step)
        gradients = {"v": d_written * softplus(step), "step": d_step, "bias": d_step}
    else:
        gradients = {"v": d_written * x["step"], "step": d_size}
    d_readout = x["dy"]
    if "gate" in x:
        readout, opening = tile.sum_over_warps(partials["readout"]), sigmoid(x["gate"])
        if "skip" in constants:
            readout += constants["skip"] * x["v"]
        gradients["gate"] = x["dy"] * readout * opening * (1 + x["gate"] * (1 - opening))
        d_readout *= x["gate"] * opening
    if "skip" in constants:
        gradients["v"] += d_readout * constants["skip"]
        gradients["skip"] = d_readout * x["v"]
    return gradients


def _sum_over_lanes(ref: Any) -> jax.Array:
    """Sums [group, WARPS, entries / WARPS, padded LANES] over its last axis.

    A warp takes 16 rows of one token at a time, and two of its lanes share a row.
    """
    quarters = 16 // ref.shape[2]
    tiling = plgpu.Tiling(((WARPS, quarters, ref.shape[2], 8), (4,)))
    lanes = (-4, -3, -2) if quarters > 1 else (-3, -2)
    layout = plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=lanes, vector_dim=-1)
    return plgpu.load(ref.at[..., :LANES], layout=layout, optimized=False).sum(3)
