"""Evaluates a jaxpr an equation at a time, so that `layer_loop` can get at its inner values."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

Values = dict[core.Var, Any]


class Call(NamedTuple):
    """Of a jitted function."""

    operands: list[Any]
    results: list[Any]


def with_calls(name: str, function: Callable[[], Any]) -> tuple[Any, list[Call]]:
    """`function()`, and its calls to jitted functions of this name, except those in loops."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)()
    calls: list[Call] = []
    results = inlined(closed, noted={name: calls})
    return jax.tree.unflatten(jax.tree.structure(shapes), results), calls


def inlined(
    closed: core.ClosedJaxpr, *args: Any, noted: dict[str, list[Call]] | None = None
) -> list[Any]:
    """Evaluates a jaxpr without the inner calls and markers that would hide a kernel's result.

    A call whose name is in `noted` is added to that list.
    """
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *args], strict=True))
    for equation in jaxpr.eqns:
        operands = read(equation.invars, values)
        if (inner := _callee(equation)) is not None:
            results = inlined(inner, *operands, noted=noted)
            values.update(zip(equation.outvars, results, strict=True))
            if noted and (name := equation.params.get("name")) in noted:
                noted[name].append(Call(operands, results))
        elif _is_marker(equation):
            values[equation.outvars[0]] = operands[0]
        else:
            values |= evaluated(equation, values)
    return read(jaxpr.outvars, values)


def _callee(equation: core.JaxprEqn) -> core.ClosedJaxpr | None:
    """Of a call that does no more than evaluate it."""
    params = equation.params
    if equation.primitive is core.primitives.remat_p and not params["prevent_cse"]:
        return core.ClosedJaxpr(params["jaxpr"], ())
    return params["jaxpr"] if equation.primitive is core.primitives.jit_p else None


def _is_marker(equation: core.JaxprEqn) -> bool:
    """`jax.checkpoint` names what it keeps, and rounds it to the type that it already has."""
    if equation.primitive is jax.lax.reduce_precision_p:
        own = jnp.finfo(equation.outvars[0].aval.dtype)  # type: ignore[attr-defined]
        bits = equation.params["exponent_bits"], equation.params["mantissa_bits"]
        return bits == (own.nexp, own.nmant)
    return equation.primitive is core.primitives.name_p


def evaluated(equation: core.JaxprEqn, values: Values) -> Values:
    primitive = equation.primitive
    with equation.ctx.manager:
        params = primitive.get_bind_params(equation.params)
        results = primitive.bind(*read(equation.invars, values), **params)
    results = results if primitive.multiple_results else [results]
    return dict(zip(equation.outvars, results, strict=True))


def read(atoms: Iterable[Any], values: Values) -> list[Any]:
    return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms]
