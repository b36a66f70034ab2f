"""What a layer keeps for its backward pass, as policies for `jax.checkpoint`."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

from ultrajax.models.linear import ALL_REDUCED
from ultrajax.models.norm import RESIDUAL_STREAM
from ultrajax_kernels.attention.encoding import ROTATED
from ultrajax_kernels.float8.call import CAST_KERNEL
from ultrajax_kernels.float8.formats import SCALE
from ultrajax_kernels.low_rank.call import MERGE_KERNEL
from ultrajax_kernels.rms_norm.call import KERNEL_PREFIX

_STANDARD_OPS = frozenset(
    op
    for module in (jax.lax, core.primitives)
    for op in vars(module).values()
    if isinstance(op, core.Primitive)
)
_saves_products = jax.checkpoint_policies.save_from_both_policies(
    jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    jax.checkpoint_policies.save_only_these_names(ALL_REDUCED, SCALE),
)
# Each takes the place of the product before it, so that what follows that runs only once.
_saves_named = jax.checkpoint_policies.save_only_these_names(RESIDUAL_STREAM, ROTATED)


def _is_named(params: dict[str, Any], *prefixes: str) -> bool:
    """Whether an equation with these parameters calls a kernel whose name begins so."""
    inner = (equation for jaxpr in core.jaxprs_in_params(params) for equation in jaxpr.eqns)
    names = (str(one.get("name")) for one in (params, *(equation.params for equation in inner)))
    return any(name.startswith(prefixes) for name in names)


def _products_and_kernels(primitive: Any, *args: Any, **params: Any) -> bool:
    """The rest is cheap to redo, and includes every copy of a weight."""
    if _is_named(params, MERGE_KERNEL):
        return False
    # A call to Pallas or cuDNN is none of JAX's standard ops, and returns a list.
    is_kernel = primitive.multiple_results and primitive not in _STANDARD_OPS
    is_exchange = primitive is jax.lax.all_to_all_p  # between the devices that share a row
    return is_kernel or is_exchange or _saves_products(primitive, *args, **params)


def _selective(primitive: Any, *args: Any, **params: Any) -> bool:
    if _is_named(params, KERNEL_PREFIX, CAST_KERNEL):  # a norm or a cast
        return False
    return any(saves(primitive, *args, **params) for saves in (_saves_named, _products_and_kernels))


POLICIES: dict[str, Callable[..., bool] | None] = {
    "none": _products_and_kernels,  # where the weights must be derived again all the same
    "selective": _selective,
    "full": None,
}
"""By `Mode.recompute`."""
