"""The selective scan in plain JAX. The backward pass recomputes the states within each chunk."""

import dataclasses

import jax
import jax.numpy as jnp

from ultrajax_kernels import backends
from ultrajax_kernels.selective_scan.call import AXES, Call
from ultrajax_kernels.selective_scan.segments import chained, reshape_rows

CHUNK = 64
GPU_UNROLL = 8  # a GPU launches kernels for every turn of a loop
GPU_STATE = 2**20  # elements that make those kernels outlast their launches
FEWEST_SEGMENTS, MOST_SEGMENTS = 16, 32  # they take two passes, so a few would gain nothing


def unsupported(call: Call) -> str | None:
    return None


def selective_scan(call: Call) -> tuple[jax.Array, jax.Array]:
    rows, length, channels, entries = call.sizes
    count = min(GPU_STATE // (rows * channels * entries), length // CHUNK, MOST_SEGMENTS)
    if count < FEWEST_SEGMENTS or backends.current_target().platform != "gpu":
        return _in_chunks(call)
    segments = reshape_rows(dataclasses.replace(call, state=None).padded(count), rows * count)
    states = chained(segments, call.first_state().mT, _in_chunks(segments)[1].mT, slice(None)).mT
    y, _ = _in_chunks(dataclasses.replace(segments, state=jax.lax.collapse(states[:, :-1], 0, 2)))
    return y.reshape(rows, -1, channels)[:, :length], states[:, -1]


def _in_chunks(call: Call) -> tuple[jax.Array, jax.Array]:
    rows, length, channels, _ = call.sizes
    count = -(-length // CHUNK)
    size = -(-length // count)
    padded = call.padded(tokens=size)
    chunks = {
        name: array.reshape(rows, count, size, *array.shape[2:]).swapaxes(0, 1)
        for name, axes in AXES.items()
        if "T" in axes and (array := getattr(padded, name)) is not None
    }

    @jax.checkpoint
    def chunk(h: jax.Array, arrays: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
        return _chunk(dataclasses.replace(call, **arrays), h)

    state, y = jax.lax.scan(chunk, call.first_state().mT, chunks)
    return y.swapaxes(0, 1).reshape(rows, -1, channels)[:, :length], state.mT


def _chunk(call: Call, h: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The state is [B, S, I] here, so that the long axis is the one in vector lanes."""
    rate = call.decay_rate.T

    @jax.checkpoint
    def token(h: jax.Array, inputs: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        size, written, write, read, start = inputs
        if start is not None:
            h = jnp.where(start[:, None, None], 0, h)
        h = jnp.exp(size[:, None] * rate) * h + write[..., None] * written[:, None]
        return h, (h * read[..., None]).sum(1)

    sizes = call.step_sizes()
    write, read = call.write.astype(jnp.float32), call.read.astype(jnp.float32)
    inputs = (sizes, sizes * call.v, write, read, call.starts)
    by_token = jax.tree.map(lambda x: x.swapaxes(0, 1), inputs)
    unroll = GPU_UNROLL if backends.current_target().platform == "gpu" else 1
    h, readout = jax.lax.scan(token, h, by_token, unroll=unroll)
    return h, call.output(readout.swapaxes(0, 1))
