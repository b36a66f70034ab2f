"""Attention over a joint projection on a GPU, which is never split into q, k and v, nor joined.

One pass over memory norms and rotates q and k. Without a norm it works in place, and the backward
kernels rotate the gradients back as they finish.
"""

import dataclasses
import functools
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name

from ultrajax_kernels.attention import gpu, gpu_encoding
from ultrajax_kernels.attention.call import Call
from ultrajax_kernels.attention.encoding import ROTATED, Encoding
from ultrajax_kernels.attention.gpu import Extras
from ultrajax_kernels.attention.gpu_jobs import Heads
from ultrajax_kernels.attention.gpu_kernels import Settings


def fits(qkv: jax.Array, encoding: Encoding) -> bool:
    """For a call that the plain kernels take."""
    rotated = 0 if encoding.cos_sin is None else encoding.cos_sin.shape[-1]
    # A tile is cut into whole pieces of 8 columns, here at both halves of the rotation.
    return qkv.shape[3] % gpu.WIDTH_MULTIPLE == rotated % 16 == 0 and gpu.padded_size(qkv) < 2**31


def attention(call: Call, qkv: jax.Array, encoding: Encoding) -> jax.Array:
    """Only the shapes of the call's q, k and v are read."""
    settings, extras = gpu.prepare(call)
    if encoding.cos_sin is not None:
        encoding = dataclasses.replace(encoding, cos_sin=gpu.padded(encoding.cos_sin))
    return _attend(settings, gpu.padded(qkv), encoding, extras)[:, : qkv.shape[1]]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(settings: Settings, qkv: jax.Array, encoding: Encoding, extras: Extras) -> jax.Array:
    return _forward(settings, qkv, encoding, extras)[0]


def _forward(
    settings: Settings, qkv: jax.Array, encoding: Encoding, extras: Extras
) -> tuple[jax.Array, Any]:
    heads, groups, qk = encoding.heads, encoding.kv_heads, qkv
    if encoding.scales is not None:
        qk = gpu_encoding.norm_and_rotate(qkv, encoding)
    elif encoding.cos_sin is not None:
        qk = qkv = checkpoint_name(gpu_encoding.rotate_in_place(qkv, encoding), ROTATED)
    q, k, v = Heads(qk, 0, heads), Heads(qk, heads, groups), Heads(qkv, heads + groups, groups)
    saved = gpu.forward(settings, q, k, v, extras)
    return saved.out, (saved, encoding)


def _backward(settings: Settings, kept: Any, dout: jax.Array) -> tuple[Any, ...]:
    saved, encoding = kept
    if encoding.scales is None:
        return gpu.joint_backward(settings, saved, dout, encoding.cos_sin), None, None
    encoded = gpu.joint_backward(settings, saved, dout, None)
    dqkv, dscales = gpu_encoding.gradients(saved.v.array, encoding, encoded)
    return dqkv, dataclasses.replace(encoding, cos_sin=None, scales=dscales), None


_attend.defvjp(_forward, _backward)
