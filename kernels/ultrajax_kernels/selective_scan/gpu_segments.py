"""The cheap kernel that finds the states between the segments of a row; see `segments`."""

from typing import Any

import jax

from ultrajax_kernels.selective_scan.call import Call
from ultrajax_kernels.selective_scan.gpu_forward import advance
from ultrajax_kernels.selective_scan.gpu_tile import Refs, Tile, barrier
from ultrajax_kernels.selective_scan.segments import chained, reshape_rows

PIECES = 2  # of a segment in the cheap kernel, which skips each row's last segment


def entering(
    segments: Call, outer: jax.Array, tile: Tile, dy: jax.Array | None = None
) -> jax.Array:
    """The first state of each segment, [B * segments, S, I], from that of each row, [B, S, I].

    Given dy, it maps the gradient of each row's last state to that of each segment's.
    """
    rows, count = len(outer), len(segments.v) // len(outer)
    if count == 1:
        return outer
    pieces, per_row = reshape_rows(segments, rows * count * PIECES), count * PIECES
    needed = range(per_row - PIECES) if dy is None else range(PIECES, per_row)
    own = _own(pieces, tile, dy, per_row, needed)
    states = chained(pieces, outer, own, slice(needed.start, needed.stop), reverse=dy is not None)
    return states[:, ::PIECES].reshape(-1, *outer.shape[1:])


def _own(call: Call, tile: Tile, dy: jax.Array | None, per_row: int, needed: range) -> jax.Array:
    """Each needed piece's last state if its first is zero; given dy, the converse for gradients."""
    count = len(call.v) // per_row * len(needed)
    reverse = dy is not None
    streams = tile.streams(call) | ({} if dy is None else {"dy": dy.reshape(call.v.shape)})
    for unused in ("v", "write") if reverse else ("read", "gate"):
        streams.pop(unused, None)

    def selective_scan_segments(streams: Refs, constant_refs: Refs, out: Any, staged: Refs) -> None:
        constants = tile.load_constants(constant_refs)

        def chunk(_: Any, inputs: Refs, h: jax.Array) -> jax.Array:
            def scan_group(group: Any, h: jax.Array) -> jax.Array:
                for k in range(tile.group):
                    t = group * tile.group + k
                    if reverse:
                        h = _retreat(tile, h, constants["rate"], staged, inputs, tile.chunk - 1 - t)
                    else:
                        h, _ = advance(tile, h, constants["rate"], staged, inputs, t)
                return h

            tile.stage(staged, inputs, constants)
            barrier()
            h = jax.lax.fori_loop(0, tile.groups, scan_group, h)
            barrier()
            return h

        index = jax.lax.axis_index("row")
        piece = index + jax.lax.div(index, len(needed)) * PIECES + needed.start
        h = tile.over_chunks(chunk, streams, tile.zeros(), reverse=reverse, row=piece)
        tile.own_state(out.at[index])[...] = h

    kernel = tile.kernel(
        selective_scan_segments,
        call,
        count,
        out_type=tile.state_type(call, count),
        scratch_types=[tile.staging("size", "d_readout" if reverse else "written")],
    )
    return tile.join(kernel(streams, tile.constants(call)))


def _retreat(
    tile: Tile, dh: jax.Array, rate: jax.Array, staged: Refs, inputs: Refs, token: Any
) -> jax.Array:
    """The gradient of the state before a token of the chunk."""
    dh += tile.by_channel(staged["d_readout"].at[token]) * tile.by_entry(inputs["read"].at[token])
    return dh * tile.decay(tile.by_channel(staged["size"].at[token]), rate, inputs, token)
