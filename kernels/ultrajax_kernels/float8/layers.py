"""A projection and a SwiGLU layer whose three products each take float8, from a back end's steps.

No token's output depends on another token, however a batch is split. So an activation has a scale
for each token, and a weight one of its own. A gradient has one scale for all tokens, which E5M2's
range makes harmless. So have the transposed copies, which feed only a weight's gradient.

Shapes: N tokens, D model width, F hidden units; all are multiples of 128.
"""

import functools
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from ultrajax_kernels.float8.formats import E4M3, E5M2, SCALE, Scaled, scale_for

# Of |silu'| <= 1.1, and for what rounding may add to the incoming gradient.
_SLOPE_BOUND = 1.25


class Weight(NamedTuple):
    exact: list[jax.Array]  # one matrix, or two to interleave; never read, but takes the gradient
    rounded: Scaled  # [inputs, outputs]
    transposed: Scaled


class _Copies(NamedTuple):
    straight: Scaled  # [N, K]
    transposed: Scaled  # [K, N]


def _copies(make: Any, scale: jax.Array, tokens: int) -> _Copies:
    """From `make(factors, transposed_factors)`, under a scale for each token or one for all."""
    common = scale.max()
    straight, transposed = make(*(jnp.broadcast_to(1 / one, tokens) for one in (scale, common)))
    return _Copies(Scaled(straight, scale), Scaled(transposed, common))


def _activation(form: ModuleType, x: jax.Array, largest: jax.Array | None = None) -> _Copies:
    largest = jnp.abs(x).max(1) if largest is None else largest
    scale = checkpoint_name(scale_for(largest, E4M3), SCALE)
    return _copies(functools.partial(form.cast, x, E4M3), scale, len(x))


def _gradient(form: ModuleType, dy: jax.Array, largest: jax.Array | None = None) -> _Copies:
    scale = scale_for((jnp.abs(dy) if largest is None else largest).max(), E5M2)
    return _copies(functools.partial(form.cast, dy, E5M2), scale, len(dy))


def _weight_gradient(
    form: ModuleType, x: Scaled, dy: _Copies, dtype: Any, count: int = 1
) -> Weight:
    gradients = form.weight_gradients(x, dy.transposed, dtype, count)
    return Weight(gradients, None, None)  # type: ignore[arg-type]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def linear(form: ModuleType, x: jax.Array, weight: Weight) -> jax.Array:
    return _linear_forward(form, x, weight)[0]


def _linear_forward(form: ModuleType, x: jax.Array, weight: Weight) -> tuple[jax.Array, Any]:
    inputs = _activation(form, x)
    y = form.product(inputs.straight, weight.transposed, x.dtype)
    return y, (inputs.transposed, weight.rounded)


def _linear_backward(form: ModuleType, saved: Any, dy: jax.Array) -> tuple[jax.Array, Weight]:
    x, weight = saved
    incoming = _gradient(form, dy)
    dx = form.product(incoming.straight, weight, dy.dtype, long_sum=True)
    return dx, _weight_gradient(form, x, incoming, dy.dtype)


linear.defvjp(_linear_forward, _linear_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def swiglu(form: ModuleType, x: jax.Array, both: Weight, down: Weight) -> jax.Array:
    """`both` holds the gate and the up projection, interleaved."""
    return _swiglu_forward(form, x, both, down)[0]


def _swiglu_forward(form: ModuleType, x: jax.Array, both: Weight, down: Weight) -> Any:
    inputs = _activation(form, x)
    kept, units, largest, peak = form.activate(inputs.straight, both.transposed, x.dtype)
    hidden, peak = _activation(form, units, largest), checkpoint_name(peak, SCALE)
    y = form.product(hidden.straight, down.transposed, x.dtype)
    return y, (inputs.transposed, hidden.transposed, both.rounded, down.rounded, kept, peak)


def _swiglu_backward(form: ModuleType, saved: Any, dy: jax.Array) -> tuple[Any, ...]:
    x, hidden, both, down, kept, peak = saved
    sizes = jnp.abs(dy).astype(jnp.float32)
    largest, total = jax.lax.optimization_barrier((sizes.max(1), sizes.sum(1)))  # in one pass
    incoming = _gradient(form, dy, largest)
    # The projections' gradient is cast as it is made, so its scales come from a bound. That is far
    # too high, but leaves each token most of E5M2's range.
    largest_weight = down.scale * float(jnp.finfo(E4M3).max)
    bound = total * peak * (largest_weight * _SLOPE_BOUND)
    differentiate = functools.partial(form.differentiate, incoming.straight, down, kept)
    dprojected = _copies(differentiate, scale_for(bound, E5M2), len(dy))
    return (
        form.product(dprojected.straight, both, dy.dtype, long_sum=True),
        _weight_gradient(form, x, dprojected, dy.dtype, 2),
        _weight_gradient(form, hidden, incoming, dy.dtype),
    )


swiglu.defvjp(_swiglu_forward, _swiglu_backward)
