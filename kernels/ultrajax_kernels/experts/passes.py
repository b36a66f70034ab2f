"""Any number of visits through buffers of a fixed size.

Under expert parallelism a device expects its even share of the visits, but may get them all.
Buffers for that case would undo the split. So it takes a share at a time, as often as it must.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ultrajax_kernels.experts.call import Call

Backend = Callable[[Call], jax.Array]


def in_passes(run: Backend, call: Call) -> jax.Array:
    """`run(call)`, in passes of at most `call.most_visits` visits."""
    if call.most_visits >= call.choices.size:
        return run(call)
    visits = (call.choices < len(call.up)).ravel().cumsum(dtype=jnp.int32)
    passes = (visits.reshape(call.choices.shape) - 1) // call.most_visits
    return _sum_of_passes(run, dataclasses.replace(call, choices=None), call.choices, passes)  # type: ignore[arg-type]


def _one_pass(run: Backend, choices: jax.Array, is_due: jax.Array, call: Call) -> jax.Array:
    return run(dataclasses.replace(call, choices=jnp.where(is_due, choices, len(call.up))))


def _plus_later_passes(first: Any, term: Callable[[jax.Array], Any], passes: jax.Array) -> Any:
    def add(index: jax.Array, total: Any) -> Any:
        return jax.tree.map(jnp.add, total, term(passes == index))

    return jax.lax.fori_loop(1, passes.max() + 1, add, first)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sum_of_passes(run: Backend, call: Call, choices: jax.Array, passes: jax.Array) -> jax.Array:
    one = functools.partial(_one_pass, run, choices, call=call)
    return _plus_later_passes(one(passes == 0), one, passes)


def _forward(run: Backend, call: Call, choices: jax.Array, passes: jax.Array) -> Any:
    """Only the first pass keeps its activations, since the number of the others is not fixed."""
    one = functools.partial(_one_pass, run, choices)
    y, pull_back = jax.vjp(functools.partial(one, passes == 0), call)
    y = _plus_later_passes(y, lambda is_due: one(is_due, call), passes)
    return y, (pull_back, call, choices, passes)


def _backward(run: Backend, saved: Any, dy: jax.Array) -> tuple[Call, None, None]:
    pull_back, call, choices, passes = saved

    def again(is_due: jax.Array) -> Any:
        return jax.vjp(functools.partial(_one_pass, run, choices, is_due), call)[1](dy)

    return _plus_later_passes(pull_back(dy), again, passes)[0], None, None


_sum_of_passes.defvjp(_forward, _backward)
