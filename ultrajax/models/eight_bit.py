"""`training.precision = "float8"`: which matrices take eight bits, and in which format.

That follows from a matrix's whole shape and the device, never from the batch or the mesh.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from ultrajax.errors import InputError
from ultrajax.models.shards import Shard
from ultrajax.models.weights import Projection, Weight
from ultrajax_kernels import cards, float8, int8
from ultrajax_kernels.backends import current_target
from ultrajax_kernels.float8 import formats

# Of the model. A product's saving grows with it, while the casts around it cost the same.
LEAST_WIDTH = 1024
LEAST_WIDTH_IN_XLA = 2048  # where the casts are passes of their own
LEAST_SIDE = 512  # a matrix's other one
LEAST_EXPERT_SIDE = 2048  # each expert's cast is shared by fewer tokens
_ADA = (8, 9)


class EightBit(Projection):
    """Holds a projection that is multiplied in eight bits, and the `backend` to do it."""


def is_in_use(width: int) -> bool:
    """For a model of this width. Refuses a device that lacks the formats; a CPU emulates them."""
    target = current_target()
    is_old_card = target.platform == "gpu" and (target.compute_capability or (0, 0)) < _ADA
    if is_old_card or target.is_tpu_before_v5:
        raise InputError(
            f'training.precision = "float8" needs an NVIDIA GPU of compute capability 8.9 or more '
            f"(L4, RTX 4090, H100), or a TPU from v5e on, not {target.device_kind}. "
            'Use "auto"; a run may change its precision on resume.'
        )
    return width >= least_width()


def takes_float8() -> bool:
    """Otherwise the format is int8, which serves dense projections only."""
    return not current_target().device_kind.startswith(("TPU v5", "TPU v6"))


def least_width() -> int:
    return LEAST_WIDTH if _has_kernels() else LEAST_WIDTH_IN_XLA


def _has_kernels() -> bool:
    return current_target().compute_capability == cards.HOPPER


def pays(weight: Weight) -> bool:
    """For a layer's projection."""
    if weight.role != "projection" or not weight.layers or "embed" not in weight.axes:
        return False
    if weight.shape[weight.axes.index("embed")] < least_width():
        return False
    if len(weight.shape) == 3:
        return min(weight.shape[1:]) >= LEAST_SIDE
    # Only Hopper has the experts' kernels. A CPU emulates them.
    has_them = _has_kernels() or current_target().platform == "cpu"
    return has_them and min(weight.shape[-2:]) >= LEAST_EXPERT_SIDE


def marked(value: Any, backend: str) -> EightBit:
    """A bound projection's stored value, to be multiplied in eight bits."""
    if isinstance(value, Shard):
        value = dataclasses.replace(value, send=_gathered)
    return EightBit(value, backend=backend)


def is_among(*matrices: nnx.Param | None) -> bool:
    """One such matrix brings those that are multiplied with it into eight bits."""
    return any(isinstance(matrix, EightBit) for matrix in matrices)


def linear(x: jax.Array, matrices: Sequence[nnx.Param], values: Sequence[jax.Array]) -> jax.Array:
    """x times the `values` of matrices that stand side by side."""
    if not takes_float8():
        return int8.linear(x, values)
    backend = next(one.get_metadata("backend") for one in matrices if isinstance(one, EightBit))
    return float8.linear(x, values, backend=backend)


def _gathered(part: jax.Array, axis: int, mesh_axes: tuple[str, ...], dtype: Any) -> jax.Array:
    """FSDP's gather, at a byte for each value. Rounding the result again changes nothing."""
    gather: Callable[..., jax.Array] = functools.partial(
        jax.lax.all_gather, axis_name=mesh_axes, axis=axis, tiled=True
    )
    over_shards = functools.partial(jax.lax.pmax, axis_name=mesh_axes)
    if takes_float8():
        values, scale = formats.rounded_matrix(part, over_shards)
        scale = scale[..., None, None]
    elif axis == 0:
        values, scale = int8.rounded_matrix(part, over_shards)
    else:
        values, scale = int8.rounded_matrix(part)
        scale = gather(scale)
    whole = gather(values.view(jnp.uint8)).view(values.dtype)  # XLA would widen float8 to send it
    return (whole.astype(jnp.float32) * scale).astype(dtype)
