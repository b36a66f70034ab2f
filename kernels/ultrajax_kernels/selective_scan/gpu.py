"""The selective scan on Hopper GPUs: pads the call, picks its tiles, and joins the kernels."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from ultrajax_kernels import mosaic
from ultrajax_kernels.selective_scan.call import Call
from ultrajax_kernels.selective_scan.gpu_backward import backward
from ultrajax_kernels.selective_scan.gpu_forward import forward
from ultrajax_kernels.selective_scan.gpu_segments import PIECES, entering
from ultrajax_kernels.selective_scan.gpu_tile import Tile
from ultrajax_kernels.selective_scan.segments import reshape_rows

# The forward and the backward tile by state size, tuned on an H100. A pair shares its chunk.
TILES = {
    16: (Tile(16, chunk=16, group=16, width=2), Tile(16, chunk=16, group=8, width=2)),
    32: (Tile(32, chunk=16, group=8, width=2), Tile(32, chunk=16, group=4, width=2)),
    64: (Tile(64, chunk=16, group=4, width=1), Tile(64, chunk=16, group=4, width=1)),
}
FULL_GPU = mosaic.MULTIPROCESSORS * 2048  # state elements in flight that keep an H100 busy
SHORTEST_SEGMENT = 128
MOST_SEGMENTS = 16
FLOATS = (jnp.bfloat16, jnp.float16, jnp.float32)


@dataclasses.dataclass(frozen=True)
class Plan:
    forward: Tile
    backward: Tile
    segments: int  # per row

    def pad(self, call: Call) -> Call:
        channels = max(self.forward.channels, self.backward.channels)
        pieces = self.segments * PIECES if self.segments > 1 else 1
        return call.padded(pieces * self.forward.chunk, channels, self.forward.entries)


def plan_for(call: Call) -> Plan:
    rows, length, channels, entries = call.sizes
    entries = min(size for size in TILES if size >= entries)
    wanted = FULL_GPU // (rows * channels * entries)
    return Plan(*TILES[entries], max(1, min(wanted, length // SHORTEST_SEGMENT, MOST_SEGMENTS)))


def unsupported(call: Call) -> str | None:
    if reason := mosaic.unsupported():
        return reason
    if call.sizes[3] > max(TILES):
        return f"the state size must be at most {max(TILES)}, not {call.sizes[3]}"
    for array in (call.v, call.step, call.gate):
        if array is not None and array.dtype not in FLOATS:
            return f"it needs bfloat16, float16 or float32, not {array.dtype}"
    plan = plan_for(call)
    rows, length, channels, entries = jax.eval_shape(plan.pad, call).sizes
    if rows * channels * max(length, length // plan.forward.chunk * entries) >= 2**31:
        return "v and the saved states must each have fewer than 2^31 elements"
    return None


def selective_scan(call: Call, plan: Plan | None = None) -> tuple[jax.Array, jax.Array]:
    _, length, channels, entries = call.sizes
    plan = plan or plan_for(call)
    padded = plan.pad(call)
    y, last = _scan(plan, dataclasses.replace(padded, state=None), padded.first_state().mT)
    return y[:, :length, :channels], last.mT[:, :channels, :entries]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _scan(plan: Plan, call: Call, first: jax.Array) -> tuple[jax.Array, jax.Array]:
    return _forward(plan, call, first, save=False)[0]


@functools.partial(jax.jit, static_argnames=("plan", "save"))  # layers share one trace
def _forward(
    plan: Plan, call: Call, first: jax.Array, save: bool = True
) -> tuple[tuple[jax.Array, jax.Array], jax.Array | None]:
    segments = reshape_rows(call, len(first) * plan.segments)
    firsts = entering(segments, first, plan.forward)
    y, lasts, saved = forward(segments, firsts, plan.forward, save=save)
    return (y.reshape(call.v.shape), lasts[plan.segments - 1 :: plan.segments]), saved


def _forward_and_keep(
    plan: Plan, call: Call, first: jax.Array
) -> tuple[tuple[jax.Array, jax.Array], tuple[Call, jax.Array]]:
    outputs, saved = _forward(plan, call, first)
    return outputs, (call, saved)


@functools.partial(jax.jit, static_argnames="plan")
def _backward(
    plan: Plan, kept: tuple[Call, jax.Array], cotangents: tuple[jax.Array, jax.Array]
) -> tuple[Call, jax.Array]:
    (call, saved), (dy, d_last) = kept, cotangents
    segments = reshape_rows(call, len(dy) * plan.segments)
    dy = dy.reshape(segments.v.shape)
    d_lasts = entering(segments, d_last, plan.forward, dy)
    gradients, d_firsts = backward(segments, saved, dy, d_lasts, plan.backward)
    return call.cotangent(reshape_rows(gradients, len(d_last))), d_firsts[:: plan.segments]


_scan.defvjp(_forward_and_keep, _backward)
