"""The recurrence on a TPU."""

import jax
import jax.numpy as jnp

from ultrajax_kernels import tpu_scan
from ultrajax_kernels.ssd import operands, trapezoid
from ultrajax_kernels.ssd.call import Call, State
from ultrajax_kernels.ssd.operands import Operands
from ultrajax_kernels.ssd.tpu_chunk import advance
from ultrajax_kernels.tpu_scan import CHUNK, scan_chunks, tile


def unsupported(call: Call) -> str | None:
    return tpu_scan.unsupported(call.v, call.write)


def ssd(call: Call) -> tuple[jax.Array, State | None]:
    return operands.run(_recurrence, call, CHUNK)


def _recurrence(x: Operands) -> tuple[jax.Array, jax.Array | None]:
    rows, tokens, heads, width = x.v.shape
    groups, size = x.write.shape[2:]

    own = {"v": tile(x.v), "weight": tile(x.weight), "own": tile(x.own)}
    own["skip"] = tile(jnp.broadcast_to(x.skip, x.own.shape))
    own["sums"] = jnp.cumsum(tile(x.log_decay), axis=-1)
    shared = {"k": tile(x.write), "q": tile(x.read)}
    if x.turn:
        own["step"] = tile(x.turn.step)
        own["total"] = trapezoid.chunk_angles(x.turn.step, x.turn.rate, CHUNK)[:, :, :, None]
        for name, bias in zip(("k_bias", "q_bias"), jnp.split(x.turn.bias, 2, 1), strict=True):
            own[name] = jnp.broadcast_to(bias, (rows, tokens // CHUNK, *bias.shape))
        shared["rate"] = jnp.repeat(tile(x.turn.rate[:, :, None]), groups, axis=2)
    first = jnp.zeros((rows, heads, width, size), jnp.float32) if x.state is None else x.state
    last, out = scan_chunks("ssd", advance, first, own, shared)
    return jnp.moveaxis(out, -1, 2).reshape(x.v.shape), None if x.state is None else last
