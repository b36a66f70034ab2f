"""The RMS norm on Hopper, in one pass over memory each way where XLA takes two or three.

A warp holds a whole token in its registers, so no sum leaves the warp.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ultrajax_kernels import mosaic
from ultrajax_kernels.rms_norm.call import Call

WARPS, LANES = 4, 32
WIDEST = 2048  # beyond this the backward pass is far out of registers
BLOCK_TOKENS = 64


def unsupported(call: Call) -> str | None:
    tokens, width = call.x.shape
    if call.x.dtype not in (jnp.bfloat16, jnp.float16):
        return f"it needs bfloat16 or float16, not {call.x.dtype}"
    if tokens % BLOCK_TOKENS or width % 128 or width > WIDEST:
        return (
            f"it needs a multiple of {BLOCK_TOKENS} tokens, and a width that is a multiple of 128 "
            f"up to {WIDEST}, not {tokens} x {width}"
        )
    return mosaic.unsupported(call.x.size)


def rms_norm(call: Call) -> tuple[jax.Array, jax.Array]:
    return _rms_norm(call.eps, call.x, call.gain)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _rms_norm(eps: float, x: jax.Array, gain: jax.Array) -> tuple[jax.Array, jax.Array]:
    return _forward(eps, x, gain)


@functools.partial(jax.jit, static_argnums=0)
def _forward(eps: float, x: jax.Array, gain: jax.Array) -> tuple[jax.Array, jax.Array]:
    def body(x_ref: Any, gain_ref: Any, normed: Any) -> None:
        gains = _load(gain_ref)

        def normalize(rows: Any, _: None) -> None:
            values = _load(x_ref.at[rows])
            normed[rows] = (values * _inverse_rms(values, eps) * gains).astype(x.dtype)

        _over_tokens(normalize, None)

    return _launch(body, "forward", [x], x, _per_warp(gain))[0], x


@functools.partial(jax.jit, static_argnums=0)
def _backward(
    eps: float, saved: tuple[jax.Array, jax.Array], cotangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    x, gain = saved

    def body(x_ref: Any, gain_ref: Any, dnormed: Any, dstream: Any, dx: Any, dgains: Any) -> None:
        def differentiate(rows: Any, dgain: jax.Array) -> jax.Array:
            values, incoming = _load(x_ref.at[rows]), _load(dnormed.at[rows])
            passing = _load(dstream.at[rows])
            scale = _inverse_rms(values, eps)
            unit, dunit = values * scale, incoming * _load(gain_ref)
            dx[rows] = (passing + scale * (dunit - unit * _mean(dunit * unit))).astype(x.dtype)
            return dgain + incoming * unit

        zeros = plgpu.layout_cast(jnp.zeros(gain_ref.shape, jnp.float32), _layout())
        dgains[lax.axis_index("block")] = _over_tokens(differentiate, zeros)

    partial_sums = jax.ShapeDtypeStruct((len(x) // BLOCK_TOKENS, WARPS, len(gain)), jnp.float32)
    dx, dgains = _launch(body, "backward", [x, partial_sums], x, _per_warp(gain), *cotangents)
    return dx, dgains.sum((0, 1))


_rms_norm.defvjp(lambda eps, x, gain: (_forward(eps, x, gain), (x, gain)), _backward)


def _launch(body: Callable[..., None], name: str, like: list[Any], *operands: jax.Array) -> Any:
    return mosaic.kernel(
        body,
        out_type=[jax.ShapeDtypeStruct(output.shape, output.dtype) for output in like],
        grid=(len(operands[0]) // BLOCK_TOKENS,),
        grid_names=("block",),
        kernel_name=f"pallas_rms_norm_{name}",
        # No memory is both read and written, so the warps need not wait for one another.
        compiler_params=plgpu.CompilerParams(unsafe_no_auto_barriers=True),
    )(*operands)


def _over_tokens(step: Callable[[Any, Any], Any], carry: Any) -> Any:
    first = lax.axis_index("block") * BLOCK_TOKENS
    return lax.fori_loop(
        0, BLOCK_TOKENS // WARPS, lambda i, c: step(pl.ds(first + i * WARPS, WARPS), c), carry
    )


def _per_warp(gain: jax.Array) -> jax.Array:
    return jnp.broadcast_to(gain, (WARPS, len(gain)))


def _layout() -> Any:
    vector = 4  # of float32, the 16 bytes that a thread may store at once
    tiling = plgpu.Tiling(((WARPS, LANES * vector), (vector,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)


def _load(ref: Any) -> jax.Array:
    """[WARPS, D] in float32."""
    return plgpu.load(ref, layout=_layout(), optimized=False).astype(jnp.float32)


def _mean(values: jax.Array) -> jax.Array:
    return lax.broadcast_in_dim(values.sum(1) * (1 / values.shape[1]), values.shape, (0,))


def _inverse_rms(values: jax.Array, eps: float) -> jax.Array:
    scale = lax.rsqrt((values * values).sum(1) * (1 / values.shape[1]) + eps)
    return lax.broadcast_in_dim(scale, values.shape, (0,))
