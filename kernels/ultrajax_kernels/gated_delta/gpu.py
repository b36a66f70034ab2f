"""The recurrence on a GPU's matrix units: two kernels forward, and two backward."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ultrajax_kernels import cards, mosaic
from ultrajax_kernels.gated_delta.call import Call
from ultrajax_kernels.gated_delta.gpu_chunks import Arrays, prepare
from ultrajax_kernels.gated_delta.gpu_gradients import gradients
from ultrajax_kernels.gated_delta.gpu_sweep import sweep
from ultrajax_kernels.padding import pad, round_up
from ultrajax_kernels.ssd.gpu import by_chunk, by_token, running_sum, with_state
from ultrajax_kernels.ssd.gpu_tiles import CHUNK, WIDTH
from ultrajax_kernels.ssd.operands import BLOCK, forgetting

WIDEST_KEY = 128  # a warpgroup's registers hold no more
# The gradient of beta is found by dividing by its square, so smaller ones are raised to this.
_LEAST_BETA = 2.0**-30

Result = tuple[jax.Array, jax.Array | None]


class Operands(NamedTuple):
    """T is a whole number of chunks, K of blocks, and V a multiple of WIDTH."""

    q: jax.Array
    k: jax.Array
    v: jax.Array
    log_decay: jax.Array
    beta: jax.Array
    state: jax.Array | None  # transposed: [B, J, V, K]


def unsupported(call: Call) -> str | None:
    (rows, tokens, heads, width), size = call.v.shape, call.k.shape[3]
    if reason := mosaic.unsupported(oldest=cards.AMPERE):
        return reason
    if call.v.dtype != jnp.bfloat16:
        return f"it takes bfloat16, not {call.v.dtype}"
    if size > WIDEST_KEY:
        return f"it takes keys of up to {WIDEST_KEY}, not {size}"
    if rows * -(-tokens // CHUNK) * heads * round_up(width, WIDTH) * round_up(size, BLOCK) >= 2**31:
        return "the states of its chunks would have 2^31 elements or more"
    return None


def gated_delta(call: Call) -> Result:
    (_, tokens, _, width), size = call.v.shape, call.k.shape[3]
    vectors = pad(call.q, 3, BLOCK), pad(call.k, 3, BLOCK), pad(call.v, 3, WIDTH)
    sequences = *vectors, forgetting(call.log_decay, call.starts), call.beta
    first = None if call.state is None else pad(pad(call.state.mT, 2, WIDTH), 3, BLOCK)
    operands = Operands._make((*(pad(x, 1, CHUNK) for x in sequences), first))
    out, last = _recurrence(operands, call.scale, call.normalize)
    return out[:, :tokens, :, :width], None if last is None else last.mT[:, :, :size, :width]


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _recurrence(x: Operands, scale: float, normalize: bool) -> Result:
    return _forward(x, scale, normalize, keep_states=False)[0]


@jax.jit(static_argnums=(1, 2), static_argnames="keep_states")  # layers share one trace
def _forward(
    x: Operands, scale: float, normalize: bool, keep_states: bool = True
) -> tuple[Result, Arrays]:
    beta = by_chunk(jnp.where(abs(x.beta) < _LEAST_BETA, _LEAST_BETA, x.beta))
    gates = jnp.stack([running_sum(by_chunk(x.log_decay * math.log2(math.e))), beta], axis=3)
    shared = {"q": x.q, "k": x.k} | prepare(x.q, x.k, gates, scale, normalize)
    swept = sweep(with_state(shared | {"v": x.v}, x.state), reverse=False, keep_states=keep_states)
    return (swept.pop("out"), swept.pop("state", None)), shared | swept | {"beta": beta}


@jax.jit(static_argnums=(0, 1))
def _backward(scale: float, normalize: bool, saved: Arrays, cotangents: Result) -> tuple[Operands]:
    d_out, d_last = cotangents
    shared = {name: saved[name] for name in ("q", "k", "scalars")}
    inputs = shared | {"v": d_out, "solver": saved["solver"], "scores": saved["scores"]}
    swept = sweep(with_state(inputs, d_last), reverse=True, keep_states=True)
    inputs = shared | {"written": saved["written"], "states": saved["states"], "d_out": d_out}
    d = gradients(inputs | {"d_v": swept["out"], "d_states": swept["states"]}, scale, normalize)

    rows, tokens, groups, size = saved["k"].shape
    d_q, d_k = (d[name].reshape(rows, tokens, groups, -1, size).sum(3) for name in "qk")
    d_log_decay = running_sum(d["shares"].sum(0), reverse=True) + d["tails"].sum((0, -1))[..., None]
    d_gates = map(by_token, (d_log_decay, d["beta"] / saved["beta"] / saved["beta"]))
    return (Operands._make((d_q, d_k, swept["out"], *d_gates, swept.get("state"))),)


_recurrence.defvjp(_forward, _backward)
