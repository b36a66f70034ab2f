"""Marks a product that gives a weight's gradient, so that a caller can find it in a jaxpr.

One that holds a sum over micro-batches may give its operands to `running_sum` instead.
"""

from collections.abc import Callable
from typing import Any

import jax

SUMMABLE = "summable_gradient"  # the name of the call


def summable(function: Callable[..., Any]) -> Callable[..., Any]:
    """Marks (left, right, *static arguments) -> the gradient of one matrix, or those of two.

    The operands are bfloat16, [N, D] and [N, F], or float8 and `Scaled`, with the tokens last.
    For two matrices `right` has 2F columns, interleaved.
    """

    def call(left: Any, right: Any, static: tuple[Any, ...]) -> Any:
        return function(left, right, *static)

    call.__name__ = SUMMABLE
    jitted = jax.jit(call, static_argnums=2)
    return lambda left, right, *static: jitted(left, right, static)
