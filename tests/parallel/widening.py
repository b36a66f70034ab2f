"""Runs a traced float32 program in float64, so that rounding cannot hide or mimic a fault."""

import functools

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.extend import core


def in_float64(function, *arguments):
    """`function(*arguments)` as whole NumPy arrays, with every float32 in its trace widened."""
    program, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    with jax.enable_x64():
        wide = jax.jit(core.jaxpr_as_fun(_widened(program)))
        results = process_allgather(wide(*map(_array, jax.tree.leaves(arguments))), tiled=True)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _array(array):
    return array.astype(np.float64) if array.dtype == np.float32 else array


def _widened(program):
    @functools.cache
    def variable(old):
        return type(old)(widen(old.aval))

    def widen(x):
        match x:
            case core.Jaxpr():
                parts = "constvars", "invars", "outvars", "eqns", "consts"
                return x.replace(**{p: widen(getattr(x, p)) for p in parts if hasattr(x, p)})
            case core.ClosedJaxpr():  # where older releases of JAX keep the constants
                return core.ClosedJaxpr(widen(x.jaxpr), widen(x.consts))
            case core.JaxprEqn():
                params = {name: widen(value) for name, value in x.params.items()}
                if params.get("mantissa_bits") == 23:  # `jax.checkpoint` rounds what it keeps
                    params |= {"exponent_bits": 11, "mantissa_bits": 52}
                return x.replace(invars=widen(x.invars), outvars=widen(x.outvars), params=params)
            case core.Var():
                return variable(x)
            case core.Literal():
                return core.Literal(np.asarray(x.val, widen(x.aval.dtype)), widen(x.aval))
            case jax.core.ShapedArray():
                return x.update(dtype=widen(x.dtype))
            case np.dtype() if x == np.float32:
                return np.dtype("float64")
            case np.ndarray() | jax.Array():
                return _array(x)
        return type(x)(map(widen, x)) if type(x) in (list, tuple) else x

    return widen(program)
