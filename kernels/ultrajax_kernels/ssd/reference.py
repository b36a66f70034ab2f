"""The definitions: one token at a time, in float32."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

from ultrajax_kernels.ssd.call import Call, State, TrapezoidalState, trapezoidal_state
from ultrajax_kernels.varying import vary_like

Token = dict[str, jax.Array]
Carry = TypeVar("Carry")
# Long rows of a round length are recomputed in segments: a state for each token would fit no GPU.
_SEGMENT = 128


def unsupported(call: Call) -> str | None:
    return None


def ssd(call: Call) -> tuple[jax.Array, State]:
    rows, _, heads, width = call.v.shape
    size = call.write.shape[3]
    tokens = {
        "v": call.v.astype(jnp.float32),
        "step": call.step,
        "decay": jnp.exp(call.log_decay),
        "k": per_head(call.write, heads),
        "q": per_head(call.read, heads),
    }
    if call.starts is not None:
        tokens["start"] = call.starts
    empty: State = jnp.zeros((rows, heads, width, size), jnp.float32)
    if extra := call.trapezoid:
        tokens["k"] += extra.write_bias
        tokens["q"] += extra.read_bias
        tokens |= {"mix": extra.mix, "rate": extra.rate}
        empty = trapezoidal_state(rows, heads, width, size, extra.rate.shape[2])

    def advance(state: State, token: Token) -> tuple[State, jax.Array]:
        if "start" in token:
            state = jax.tree.map(lambda x: jnp.where(token["start"], 0, x.T).T, state)
        if isinstance(state, TrapezoidalState):
            return _mamba3(state, token)
        return _mamba2(state, token)

    first = vary_like(empty if call.state is None else call.state, call)
    state, out = over_tokens(advance, first, tokens)
    if call.skip is not None:
        out += call.skip[:, None] * call.v
    return out.astype(call.v.dtype), state


def over_tokens(
    advance: Callable[[Carry, Token], tuple[Carry, jax.Array]], first: Carry, tokens: Token
) -> tuple[Carry, jax.Array]:
    """`jax.lax.scan` along the second axis of arrays [B, T, ...], and of the outputs."""
    length = tokens["v"].shape[1]
    tokens = jax.tree.map(lambda x: x.swapaxes(0, 1), tokens)
    if length <= _SEGMENT or length % _SEGMENT:
        state, out = jax.lax.scan(advance, first, tokens)
        return state, out.swapaxes(0, 1)
    segments = jax.tree.map(lambda x: x.reshape(-1, _SEGMENT, *x.shape[1:]), tokens)
    segment = jax.checkpoint(lambda state, x: jax.lax.scan(advance, state, x))
    state, out = jax.lax.scan(segment, first, segments)
    return state, out.reshape(length, *out.shape[2:]).swapaxes(0, 1)


def _mamba2(h: jax.Array, token: Token) -> tuple[jax.Array, jax.Array]:
    h = token["decay"][..., None, None] * h + outer(token["step"], token["v"], token["k"])
    return h, (h * token["q"][:, :, None]).sum(-1)


def _mamba3(state: TrapezoidalState, token: Token) -> tuple[TrapezoidalState, jax.Array]:
    step, mix, v = token["step"], token["mix"], token["v"]
    angles = wrap(state.angles + step[..., None] * token["rate"][:, None])
    k, q = turn(token["k"], angles), turn(token["q"], angles)
    h = state.h + outer((1 - mix) * step, state.value, state.key)
    h = token["decay"][..., None, None] * h + outer(mix * step, v, k)
    return TrapezoidalState(h, angles, k, v), (h * q[:, :, None]).sum(-1)


def outer(weight: jax.Array, v: jax.Array, k: jax.Array) -> jax.Array:
    """[...], [..., P] and [..., S] -> [..., P, S]."""
    return (weight[..., None] * v)[..., None] * k[..., None, :]


def per_head(x: jax.Array, heads: int) -> jax.Array:
    """[..., G, S] -> float32[..., J, S]."""
    return jnp.repeat(x.astype(jnp.float32), heads // x.shape[-2], axis=-2)


def wrap(angles: jax.Array) -> jax.Array:
    """The same angles in [-π, π]."""
    return angles - 2 * jnp.pi * jnp.round(angles / (2 * jnp.pi))


def turn(x: jax.Array, angles: jax.Array) -> jax.Array:
    """Rotates the first M adjacent pairs of x[..., S] by angles[..., M]."""
    turned = 2 * angles.shape[-1]
    pairs = x[..., :turned].reshape(*x.shape[:-1], -1, 2)
    even, odd, cos, sin = pairs[..., 0], pairs[..., 1], jnp.cos(angles), jnp.sin(angles)
    pairs = jnp.stack([even * cos - odd * sin, even * sin + odd * cos], axis=-1)
    return jnp.concatenate([pairs.reshape(*x.shape[:-1], turned), x[..., turned:]], axis=-1)
