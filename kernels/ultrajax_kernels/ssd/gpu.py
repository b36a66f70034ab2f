"""The recurrence on a GPU's matrix units: one kernel forward, and two backward."""

import math

import jax
import jax.numpy as jnp

from ultrajax_kernels import cards, mosaic
from ultrajax_kernels.padding import pad, round_up
from ultrajax_kernels.ssd import gpu_gradients, gpu_sweep, gpu_tiles, operands, trapezoid
from ultrajax_kernels.ssd.call import Call, State
from ultrajax_kernels.ssd.gpu_gradients import gradients
from ultrajax_kernels.ssd.gpu_sweep import sweep
from ultrajax_kernels.ssd.gpu_tiles import CHUNK, WIDTH
from ultrajax_kernels.ssd.operands import BLOCK, PAIRS, Operands, Turn

LARGEST_STATE = 128  # S; a warpgroup's registers hold no more
# A weight's gradient is a key's share divided by that weight, so smaller ones are raised to this.
_LEAST_WEIGHT = 2.0**-50

Arrays = dict[str, jax.Array]
Result = tuple[jax.Array, jax.Array | None]


def unsupported(call: Call) -> str | None:
    rows, tokens, heads, width = call.v.shape
    size = min(call.write.shape[3], LARGEST_STATE)
    if reason := mosaic.unsupported(oldest=cards.AMPERE):
        return reason
    if call.v.dtype != jnp.bfloat16:
        return f"it takes bfloat16, not {call.v.dtype}"
    chunks = -(-tokens // CHUNK)
    if rows * chunks * heads * round_up(width, WIDTH) * round_up(size, BLOCK) >= 2**31:
        return "the states of its chunks would have 2^31 elements or more"
    return None


def ssd(call: Call) -> tuple[jax.Array, State | None]:
    return operands.run(_any_size, call, CHUNK)


def _any_size(x: Operands) -> Result:
    """The columns of a state do not interact, so one that is too large is taken in parts."""
    size, pairs = x.write.shape[3], x.turn.rate.shape[2] if x.turn else 0
    largest = min(size, LARGEST_STATE), min(pairs, LARGEST_STATE // 2)
    fits = gpu_sweep.scratch(*largest) and gpu_gradients.scratch(*largest)
    columns = LARGEST_STATE if fits else BLOCK
    if size <= columns:
        return _any_width(x)
    parts = (_columns(x, start, start + columns) for start in range(0, size, columns))
    outs, lasts = zip(*map(_any_width, parts), strict=True)
    out = sum((out.astype(jnp.float32) for out in outs[1:]), outs[0]).astype(x.v.dtype)
    return out, None if x.state is None else jnp.concatenate(lasts, 3)


def _columns(x: Operands, start: int, stop: int) -> Operands:
    """The outputs of all parts sum to that of x."""
    turn = x.turn
    if turn:
        rate = turn.rate[..., start // 2 : stop // 2]
        rate = rate if rate.size else jnp.zeros_like(turn.rate[..., :PAIRS])
        turn = Turn(turn.step, rate, turn.bias[..., start:stop])
    return x._replace(
        write=x.write[..., start:stop],
        read=x.read[..., start:stop],
        skip=jnp.zeros_like(x.skip) if start else x.skip,
        state=None if x.state is None else x.state[..., start:stop],
        turn=turn,
    )


def _any_width(x: Operands) -> Result:
    """Splits each head into heads of WIDTH."""
    rows, tokens, heads, width = x.v.shape
    parts = -(-width // WIDTH)

    def repeat(array: jax.Array, axis: int = 2) -> jax.Array:
        return jnp.repeat(array, parts, axis)

    size = x.write.shape[3]
    out, last = _recurrence(
        x._replace(
            v=pad(x.v, 3, WIDTH).reshape(rows, tokens, -1, WIDTH),
            log_decay=repeat(x.log_decay),
            weight=repeat(x.weight),
            own=repeat(x.own),
            skip=repeat(x.skip, 0),
            state=None
            if x.state is None
            else pad(x.state, 2, WIDTH).reshape(rows, -1, WIDTH, size),
            turn=x.turn and Turn(repeat(x.turn.step), x.turn.rate, repeat(x.turn.bias, 0)),
        )
    )
    if last is not None:
        last = last.reshape(rows, heads, -1, size)[:, :, :width]
    return out.reshape(rows, tokens, heads, -1)[..., :width], last


@jax.custom_vjp
@jax.jit  # layers share one trace, here and below
def _recurrence(x: Operands) -> Result:
    result = sweep(with_state(_inputs(x), x.state), reverse=False, keep_states=False)
    return result["out"], result.get("state")


@jax.jit
def _forward(x: Operands) -> tuple[Result, tuple[Arrays, jax.Array, jax.Array]]:
    inputs = _inputs(x)
    result = sweep(with_state(inputs, x.state), reverse=False, keep_states=True)
    return (result["out"], result.get("state")), (inputs, result["states"], result["own"])


@jax.jit
def _backward(saved: tuple[Arrays, jax.Array, jax.Array], cotangents: Result) -> tuple[Operands]:
    (inputs, states, own_scores), (d_out, d_last) = saved, cotangents
    mirrored = inputs | {"v": d_out, "k": inputs["q"], "q": inputs["k"]}
    swept = sweep(with_state(mirrored, d_last), reverse=True, keep_states=True)
    d = gradients(inputs | {"d_out": d_out, "states": states, "d_states": swept["states"]})

    weight, own = (inputs["scalars"][..., row, :] for row in (gpu_tiles.WEIGHT, gpu_tiles.OWN))
    key_share = d["k_share"].sum(0)
    d_log_decay = running_sum(d["q_share"].sum(0) - key_share, reverse=True)
    d_log_decay += d["tails"].sum((0, -1))[..., None]
    d_weight = (key_share - _rounded(own * d["direct"]) * own_scores) / weight
    d_scalars = map(by_token, (d_log_decay, d_weight, d["direct"] * own_scores))
    d_skip, d_turn = d["direct"].sum((0, 1, 3)), None
    if "rate" in d:
        d_bias = jnp.stack([d[name].sum((1, 2)) for name in ("k_bias", "q_bias")])
        d_bias = d_bias.transpose(2, 0, 1, 3).reshape(inputs["bias"].shape)
        d_turn = Turn(by_token(d["step"].sum(0)), d["rate"].sum(1), d_bias)
    d_sequences = swept["out"], d["k"], d["q"], *d_scalars
    return (Operands._make((*d_sequences, d_skip, swept.get("state"), d_turn)),)


_recurrence.defvjp(_forward, _backward)


def _inputs(x: Operands) -> Arrays:
    """What every kernel reads."""
    inputs = {"v": x.v, "k": x.write, "q": x.read, "skip": x.skip}
    sums = running_sum(by_chunk(x.log_decay * math.log2(math.e)))
    weight = jnp.where(abs(x.weight) < _LEAST_WEIGHT, _LEAST_WEIGHT, x.weight)
    scalars = [sums, by_chunk(weight), by_chunk(x.own)]
    if x.turn:
        scalars.append(by_chunk(x.turn.step))
        inputs["total"] = trapezoid.chunk_angles(x.turn.step, x.turn.rate, CHUNK)
        inputs |= {"rate": _two_parts(x.turn.rate), "bias": x.turn.bias}
    return inputs | {"scalars": jnp.stack(scalars, axis=3)}


def _two_parts(rate: jax.Array) -> jax.Array:
    """float32[B, T, M] -> bfloat16[B, T, 2 M]: PAIRS rates, what their rounding lost, and so on."""
    blocks = rate.reshape(*rate.shape[:2], -1, PAIRS)
    high = _rounded(blocks)
    parts = jnp.concatenate([high, blocks - high], axis=-1)
    return parts.astype(jnp.bfloat16).reshape(*rate.shape[:2], -1)


def _rounded(x: jax.Array) -> jax.Array:
    """To bfloat16's precision. XLA would drop a cast there and back."""
    return jax.lax.reduce_precision(x, 8, 7)


def with_state(inputs: Arrays, state: jax.Array | None) -> Arrays:
    return inputs if state is None else inputs | {"state": state}


def running_sum(x: jax.Array, reverse: bool = False) -> jax.Array:
    return jax.lax.cumsum(x, x.ndim - 1, reverse)


def by_chunk(x: jax.Array) -> jax.Array:
    """[B, T, J] -> [B, chunks, J, CHUNK]."""
    return trapezoid.in_chunks(x, CHUNK).swapaxes(2, 3)


def by_token(x: jax.Array) -> jax.Array:
    return x.swapaxes(2, 3).reshape(len(x), -1, x.shape[2])
