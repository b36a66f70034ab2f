"""The gated delta rule: the recurrence of Gated DeltaNet (arXiv:2412.06464)."""

import jax
import jax.numpy as jnp

from ultrajax_kernels import backends
from ultrajax_kernels.gated_delta.call import Call
from ultrajax_kernels.varying import vary_like


def gated_delta(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    log_decay: jax.Array,
    beta: jax.Array,
    *,
    scale: float | None = None,
    normalize: bool = False,
    state: jax.Array | None = None,
    starts: jax.Array | None = None,
    backend: str = "auto",
) -> tuple[jax.Array, jax.Array | None]:
    """Returns the outputs [B, T, J, V], and the last state if one was given.

    For each head and token:

        h = exp(log_decay) * h
        h = h + beta * outer(k, v - k @ h)
        o = scale * q @ h

    The state stays bounded while beta * |k|² is from 0 to 2.

    Args:
        q, k: [B, T, G, K]. Head j uses the queries and keys of group j // (J / G).
        v: [B, T, J, V], of their dtype.
        log_decay, beta: float32[B, T, J]; log_decay is at most 0.
        scale: by default 1 / sqrt(K).
        normalize: first divides each query and key by sqrt(its sum of squares + 1e-6).
        state: float32[B, J, K, V], the h before the first token; by default, zeros.
        starts: bool[B, T]; the state is emptied before these tokens.
        backend: one of `backends.NAMES`.
    """
    log_decay, beta, state = jax.tree.map(
        lambda x: jnp.asarray(x, jnp.float32), (log_decay, beta, state)
    )
    call = Call(q, k, v, log_decay, beta, state, starts, scale, normalize)
    call.check()
    module = backends.choose("gated_delta", backend, _order(call), call)
    out, last = module.gated_delta(vary_like(call))
    return out, None if state is None else last


def _order(call: Call) -> tuple[str, ...]:
    # The GPU's kernels would pad a decoding step to a chunk. The TPU's are not known to be faster.
    use_kernel = backends.current_target().platform == "gpu" and call.v.shape[1] >= 64
    return ("pallas", "xla") if use_kernel else ("xla",)
