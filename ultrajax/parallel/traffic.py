"""The bytes that a device sends in one run of a traced program, if collectives use a ring."""

import collections
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr


def _primitive(collective: Callable[[jax.Array, str], jax.Array]) -> core.Primitive:
    traced = jax.make_jaxpr(lambda x: collective(x, "i"), axis_env=[("i", 2)])
    return traced(np.zeros(2, np.float32)).eqns[-1].primitive


class Route(NamedTuple):
    kind: Literal["sum", "gather", "exchange"]  # the last from each device straight to another
    axes: tuple[str, ...]  # of the mesh

    @property
    def is_ring(self) -> bool:
        return self.kind != "exchange"


COLLECTIVES: dict[core.Primitive, tuple[Any, Callable[[int], float]]] = {
    jax.lax.psum_p: ("sum", lambda n: 2 * (n - 1) / n),
    jax.lax.pmax_p: ("sum", lambda n: 2 * (n - 1) / n),
    jax.lax.all_gather_p: ("gather", lambda n: n - 1),
    # The transpose of a gather, whose primitive JAX does not export.
    _primitive(jax.lax.psum_scatter): ("gather", lambda n: (n - 1) / n),
    jax.lax.all_to_all_p: ("exchange", lambda n: (n - 1) / n),
    jax.lax.ppermute_p: ("exchange", lambda n: 1),
}
"""The kind of each, and what each of n devices sends as a multiple of its operands' size."""


def aval_bytes(aval: Any) -> int:
    return aval.size * aval.dtype.itemsize


def sent_bytes(program: core.ClosedJaxpr, mesh: jax.sharding.Mesh) -> dict[str, int]:
    """By mesh axes, such as `data+context`."""
    total: collections.Counter[str] = collections.Counter()
    for route, size in sent_by_route(program, mesh).items():
        total["+".join(route.axes)] += size
    return dict(total)


def sent_by_route(program: core.ClosedJaxpr, mesh: jax.sharding.Mesh) -> dict[Route, int]:
    """Of a pipeline's tasks, the one that sends most counts for every tick."""
    live, _ = dce_jaxpr(program.jaxpr, [True] * len(program.jaxpr.outvars))
    return dict(_sent(live, mesh))


def _sent(jaxpr: core.Jaxpr, mesh: jax.sharding.Mesh) -> collections.Counter[Route]:
    total: collections.Counter[Route] = collections.Counter()
    for equation in jaxpr.eqns:
        params = equation.params
        if equation.primitive in COLLECTIVES:
            kind, share = COLLECTIVES[equation.primitive]
            axes = tuple(jax.tree.leaves(params.get("axis_name", params.get("axes"))))
            size = sum(aval_bytes(operand.aval) for operand in equation.invars)
            devices = math.prod(mesh.shape[axis] for axis in axes)
            total[Route(kind, axes)] += round(size * share(devices))
        most: collections.Counter[Route] = collections.Counter()
        for inner in core.jaxprs_in_params(params):
            most |= _sent(inner, mesh)
        repeats = params["length"] if equation.primitive is jax.lax.scan_p else 1
        total.update({route: count * repeats for route, count in most.items()})
    return total
