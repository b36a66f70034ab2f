"""A SwiGLU feed-forward layer as one op."""

import jax

from ultrajax_kernels import backends, fusing
from ultrajax_kernels.low_rank import LayerFactors
from ultrajax_kernels.swiglu.call import Call
from ultrajax_kernels.varying import vary_like


def swiglu(
    x: jax.Array,
    gate: jax.Array,
    up: jax.Array,
    down: jax.Array,
    *,
    factors: LayerFactors = (None, None),
    backend: str = "auto",
) -> jax.Array:
    """`(silu(x @ gate) * (x @ up)) @ down`, in x's dtype.

    Args:
        x: [..., D].
        gate, up: [D, F].
        down: [F, E].
        factors: of adapters in `gate` and `up` side by side, and in `down`; see `low_rank`.
        backend: one of `backends.NAMES`.
    """
    were_cast = gate.dtype != x.dtype
    gate, up, down = (weight.astype(x.dtype) for weight in (gate, up, down))
    call = vary_like(Call(x.reshape(-1, x.shape[-1]), gate, up, down, factors, were_cast))
    y = backends.choose("swiglu", backend, fusing.layer_order(len(call.x)), call).swiglu(call)
    return y.reshape(*x.shape[:-1], -1)
