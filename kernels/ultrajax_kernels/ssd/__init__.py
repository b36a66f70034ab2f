"""The recurrences of Mamba-2 (state space duality) and Mamba-3."""

from typing import Any

import jax
import jax.numpy as jnp

from ultrajax_kernels import backends
from ultrajax_kernels.ssd.call import Call, Trapezoid, TrapezoidalState, trapezoidal_state
from ultrajax_kernels.varying import vary_like

__all__ = ["TrapezoidalState", "ssd", "ssd_trapezoidal", "trapezoidal_state"]


def ssd(
    v: jax.Array,
    step: jax.Array,
    log_decay: jax.Array,
    write: jax.Array,
    read: jax.Array,
    *,
    skip: jax.Array | None = None,
    state: jax.Array | None = None,
    starts: jax.Array | None = None,
    chunk_size: int = 64,
    backend: str = "auto",
) -> tuple[jax.Array, jax.Array | None]:
    """Mamba-2. Returns the outputs [B, T, J, P], and the last state if one was given.

    For each head and token:

        h = exp(log_decay) * h + step * outer(v, write)
        o = h @ read + skip * v

    Args:
        v: [B, T, J, P].
        step, log_decay: float32[B, T, J]; log_decay is at most 0.
        write, read: [B, T, G, S], of v's dtype. Head j uses group j // (J / G).
        skip: float32[J].
        state: float32[B, J, P, S], the h before the first token; by default, zeros.
        starts: bool[B, T]; the state is emptied before these tokens.
        chunk_size: the tokens that the `xla` back end takes at a time; it changes only speed.
        backend: one of `backends.NAMES`.
    """
    step, log_decay, skip, state = _float32((step, log_decay, skip, state))
    call = Call(v, step, log_decay, write, read, skip, state, starts, None, chunk_size)
    return _run(call, backend)


def ssd_trapezoidal(
    v: jax.Array,
    step: jax.Array,
    log_decay: jax.Array,
    write: jax.Array,
    read: jax.Array,
    *,
    mix: jax.Array,
    rate: jax.Array,
    write_bias: jax.Array,
    read_bias: jax.Array,
    skip: jax.Array | None = None,
    state: TrapezoidalState | None = None,
    starts: jax.Array | None = None,
    chunk_size: int = 64,
    backend: str = "auto",
) -> tuple[jax.Array, TrapezoidalState | None]:
    """Mamba-3, single input and output. What is not described here is as in `ssd`.

    For each head and token, where `turn` rotates the first M adjacent pairs:

        angles = angles + step * rate
        k, q = turn(write + write_bias, angles), turn(read + read_bias, angles)
        h = h + (1 - mix) * step * outer(previous v, previous k)
        h = exp(log_decay) * h + mix * step * outer(v, k)
        o = h @ q + skip * v

    Args:
        mix: float32[B, T, J], from 0 to 1.
        rate: float32[B, T, M], in radians per unit of step (Mamba-3's is π tanh ω); M <= S / 2.
        write_bias, read_bias: float32[J, S].
        state: from an earlier call, or from `trapezoidal_state`. A start empties all of it.
    """
    step, log_decay, skip, state = _float32((step, log_decay, skip, state))
    trapezoid = _float32(Trapezoid(mix, rate, write_bias, read_bias))
    call = Call(v, step, log_decay, write, read, skip, state, starts, trapezoid, chunk_size)
    return _run(call, backend)


def _float32(tree: Any) -> Any:
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), tree)


def _run(call: Call, backend: str) -> tuple[jax.Array, Any]:
    call.check()
    out, state = backends.choose("ssd", backend, _order(call), call).ssd(vary_like(call))
    return out, None if call.state is None else state


def _order(call: Call) -> tuple[str, ...]:
    (_, tokens, heads, width), (groups, size) = call.v.shape, call.write.shape[2:]
    target = backends.current_target()
    if target.platform == "tpu":
        # Other shapes are padded, and the copies cost more memory than the kernel saves.
        use_kernel = tokens % 128 == 0 and size % 128 == 0
        if target.is_tpu_before_v5:  # larger states may overflow its VMEM
            use_kernel &= max(width, size) <= 128 and heads // groups * width * size <= 2**19
    else:
        use_kernel = tokens >= 64  # the GPU kernel pads shorter calls, such as decoding steps
    return ("pallas", "xla") if use_kernel else ("xla",)
