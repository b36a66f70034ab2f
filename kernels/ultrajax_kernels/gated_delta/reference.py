"""The definition: one token at a time, in float32."""

import jax
import jax.numpy as jnp

from ultrajax_kernels.gated_delta.call import Call
from ultrajax_kernels.ssd.reference import over_tokens, per_head
from ultrajax_kernels.varying import vary_like


def unsupported(call: Call) -> str | None:
    return None


def gated_delta(call: Call) -> tuple[jax.Array, jax.Array]:
    q, k = (per_head(x, call.v.shape[2]) for x in call.queries_and_keys())
    tokens = {"q": q, "k": k, "v": call.v, "decay": jnp.exp(call.log_decay), "beta": call.beta}
    if call.starts is not None:
        tokens["start"] = call.starts
    state, out = over_tokens(_advance, vary_like(call.first_state(), call), tokens)
    return out.astype(call.v.dtype), state


def _advance(h: jax.Array, token: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
    q, k = token["q"][..., None], token["k"][..., None]
    if "start" in token:
        h = jnp.where(token["start"][:, None, None, None], 0, h)
    h = token["decay"][..., None, None] * h
    error = token["v"] - (k * h).sum(-2)
    h = h + k * (token["beta"][..., None] * error)[..., None, :]
    return h, (q * h).sum(-2)
