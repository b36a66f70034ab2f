"""A feed-forward layer without a gate, as one op."""

import jax

from ultrajax_kernels import backends, fusing
from ultrajax_kernels.low_rank import LayerFactors
from ultrajax_kernels.mlp.call import ACTIVATIONS, Call
from ultrajax_kernels.varying import vary_like

__all__ = ["ACTIVATIONS", "mlp"]


def mlp(
    x: jax.Array,
    up: jax.Array,
    down: jax.Array,
    bias: jax.Array | None = None,
    *,
    activation: str,
    factors: LayerFactors = (None, None),
    backend: str = "auto",
) -> jax.Array:
    """`activation(x @ up + bias) @ down`, in x's dtype.

    Args:
        x: [..., D].
        up: [D, F].
        down: [F, E].
        bias: [F].
        activation: "gelu", "gelu_tanh", "relu" or "relu2", its square.
        factors: of adapters in `up` and in `down`; see `low_rank`.
        backend: one of `backends.NAMES`.
    """
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {activation!r}")
    up, down = up.astype(x.dtype), down.astype(x.dtype)
    call = vary_like(Call(x.reshape(-1, x.shape[-1]), up, down, bias, activation, factors))
    y = backends.choose("mlp", backend, fusing.layer_order(len(call.x)), call).mlp(call)
    return y.reshape(*x.shape[:-1], -1)
