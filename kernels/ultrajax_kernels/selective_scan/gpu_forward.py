"""The selective scan's forward kernel for GPUs."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ultrajax_kernels.fast_math import silu
from ultrajax_kernels.selective_scan.call import Call
from ultrajax_kernels.selective_scan.gpu_tile import LANES, WARPS, Refs, Tile, barrier


def forward(
    call: Call, first: jax.Array, tile: Tile, *, save: bool
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """Returns y, the last state and, with `save`, the state before each chunk.

    States are float32[B, S, I] here, and the saved ones [B, chunks * S, I].
    """
    rows, length, channels, _ = call.sizes

    def selective_scan_forward(
        streams: Refs, constant_refs: Refs, first: Any, out: Refs, *scratch: Any
    ) -> None:
        staged, partial_readouts = scratch
        row = jax.lax.axis_index("row")
        constants = tile.load_constants(constant_refs)

        def chunk(index: Any, inputs: Refs, h: jax.Array) -> jax.Array:
            if save:
                tile.own_state(out["saved"].at[row, index])[...] = h
            tile.stage(staged, inputs, constants)
            barrier()

            def scan_group(group: Any, h: jax.Array) -> jax.Array:
                tokens = [group * tile.group + k for k in range(tile.group)]
                readouts = []
                for t in tokens:
                    h, _ = advance(tile, h, constants["rate"], staged, inputs, t)
                    readouts.append((h * tile.by_entry(inputs["read"].at[t])).sum(1))
                # Stores come last, since the compiler moves no load above one.
                for k, readout in enumerate(readouts):
                    partial_readouts[group, :, k] = readout
                return h

            h = jax.lax.fori_loop(0, tile.groups, scan_group, h)
            barrier()
            y_ref = tile.own_channels(out["y"].at[row, pl.ds(index * tile.chunk, tile.chunk)])
            for group in range(tile.groups):
                x = tile.load_slabs(inputs, group)
                y = tile.sum_over_warps(partial_readouts.at[group])
                if "skip" in constants:
                    y += constants["skip"] * x["v"]
                if "gate" in x:
                    y *= silu(x["gate"])
                y_ref[tile.tokens(group)] = y.astype(y_ref.dtype)
            barrier()
            return h

        h = tile.over_chunks(chunk, streams, tile.load_state(tile.own_state(first.at[row])))
        tile.own_state(out["last"].at[row])[...] = h

    out_type = {
        "y": jax.ShapeDtypeStruct(call.v.shape, call.v.dtype),
        "last": tile.state_type(call, rows),
    }
    if save:
        out_type["saved"] = tile.state_type(call, rows, length // tile.chunk)
    scratch = [
        tile.staging("size", "written"),
        plgpu.SMEM((tile.groups, WARPS, tile.group, LANES, tile.width), jnp.float32),
    ]
    kernel = tile.kernel(selective_scan_forward, call, out_type=out_type, scratch_types=scratch)
    out = kernel(tile.streams(call), tile.constants(call), tile.split(first))
    saved = out["saved"].reshape(rows, -1, channels) if save else None
    return out["y"], tile.join(out["last"]), saved


def advance(
    tile: Tile, h: jax.Array, rate: jax.Array, staged: Refs, inputs: Refs, token: Any
) -> tuple[jax.Array, jax.Array]:
    """The state after a token of the chunk, and the decay that led to it."""
    decay = tile.decay(tile.by_channel(staged["size"].at[token]), rate, inputs, token)
    written = tile.by_channel(staged["written"].at[token])
    return decay * h + written * tile.by_entry(inputs["write"].at[token]), decay
