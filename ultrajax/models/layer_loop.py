"""A scan over layers whose backward pass costs no copies.

`lax.scan` copies each residual into a stack that it has first filled with zeros. On a GPU it is
worse: XLA lets a kernel write straight into that stack, and then runs the kernel a second time for
the layer's own use of the result. Here the layer reads each residual back from its stack, so the
kernel runs once and nothing is copied.

Under FSDP a layer would also wait for its own gathers, since XLA overlaps nothing across the turns
of a loop. Here each turn can gather the next layer's weights, and scatter the last one's gradients.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.extend import core

from ultrajax.models.jaxprs import Call, evaluated, inlined, read, with_calls
from ultrajax.models.rounding import RunningSum, stochastic_add
from ultrajax.models.shards import Shard
from ultrajax_kernels.summable import SUMMABLE

Body = Callable[[Any, Any, Any], tuple[Any, Any]]
"""(x, one layer's inputs, what all layers share) -> (x, that layer's outputs)."""
_Gathers = tuple[Any, ...]  # for each of a layer's inputs: None, or shard -> whole weight

# Their results are derived again in the backward pass, so that no array is stored in two shapes.
_VIEWS = (jax.lax.reshape_p, jax.lax.squeeze_p, jax.lax.broadcast_in_dim_p)


def layer_loop(
    body: Body, x: Any, layers: Any, shared: Any, prefetches: bool = False
) -> tuple[Any, Any]:
    """As `lax.scan` over `layers`, which may hold `RunningSum`s. `body` closes over no tracer.

    If it `prefetches`, `body` gets each `Shard` whole, in the backward pass too.
    """

    def is_fetched(node: Any) -> bool:
        return prefetches and isinstance(node, Shard)

    structure: Any
    nodes, structure = jax.tree.flatten(layers, lambda n: is_fetched(n) or _is_running_sum(n))
    gathers = tuple(_gather_like(node) if is_fetched(node) else None for node in nodes)
    nodes = [node.part if is_fetched(node) else node for node in nodes]
    values = [node.value if _is_running_sum(node) else node for node in nodes]
    sums = [(node.total, node.keys) if _is_running_sum(node) else None for node in nodes]

    def of_values(x: Any, values: list[jax.Array], shared: Any) -> tuple[Any, Any]:
        return body(x, structure.unflatten(values), shared)

    return _loop(of_values, gathers, x, values, shared, sums)


def _gather_like(shard: Any) -> Callable[[jax.Array], jax.Array]:
    shard = dataclasses.replace(shard, part=None)  # so that no tracer is held
    return lambda part: dataclasses.replace(shard, part=part).whole()


def _parts(gathers: _Gathers, layers: list[jax.Array], index: Any) -> list[Any]:
    """The shards of layer `index`, or of the nearest; None for its other inputs."""
    index = jnp.clip(index, 0, len(layers[0]) - 1)
    return [gather and _at(a, index) for gather, a in zip(gathers, layers, strict=True)]


def _gathered(gathers: _Gathers, parts: list[Any]) -> list[Any]:
    return [gather and gather(part) for gather, part in zip(gathers, parts, strict=True)]


def has_running_sums(tree: Any) -> bool:
    return any(map(_is_running_sum, jax.tree.leaves(tree, _is_running_sum)))


def _is_running_sum(node: Any) -> bool:
    return isinstance(node, RunningSum)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _loop(
    body: Body, gathers: _Gathers, x: Any, layers: list[jax.Array], shared: Any, sums: Any
) -> tuple[Any, Any]:
    def step(x: Any, own: list[jax.Array]) -> tuple[Any, Any]:
        return body(x, _filled(_gathered(gathers, own), own), shared)

    return jax.lax.scan(step, x, layers)


class _Layer:
    """A layer's forward pass as one flat jaxpr, and its backward pass."""

    def __init__(self, body: Body, inputs: tuple[Any, Any, Any], perturbed: Any) -> None:
        """`inputs` are examples for `body`, of which the `perturbed` get a gradient."""

        def linearize(*inputs: Any) -> tuple[Any, Any]:
            def of_perturbed(chosen: Any) -> tuple[Any, Any]:
                results = body(*_filled(chosen, inputs))
                return _floats(results), results

            chosen = jax.tree.map(lambda a, wanted: a if wanted else None, inputs, perturbed)
            _, pull_back, results = jax.vjp(of_perturbed, chosen, has_aux=True)
            return results, pull_back

        nested, shapes = jax.make_jaxpr(linearize, return_shape=True)(*inputs)
        flat = jax.make_jaxpr(functools.partial(inlined, nested))(*jax.tree.leaves(inputs))
        self._jaxpr = jaxpr = flat.jaxpr
        self._constants = dict(zip(jaxpr.constvars, flat.consts, strict=True))
        self._results: Any
        self._pull_back: Any
        self._results, self._pull_back = map(jax.tree.structure, shapes)
        self._residuals = jaxpr.outvars[self._results.num_leaves :]
        self._x = jaxpr.invars[: len(jax.tree.leaves(inputs[0]))]

        needed = set(_variables(self._residuals))
        self._views: list[core.JaxprEqn] = []
        self.stored: list[Any] = []
        for equation in reversed(jaxpr.eqns):
            used = [variable for variable in equation.outvars if variable in needed]
            if used and equation.primitive in _VIEWS:
                self._views.insert(0, equation)
                needed.update(_variables(equation.invars))
            else:
                self.stored += used
        self.stored += [variable for variable in self._x if variable in needed]

    def forward(self, inputs: Any, store: Callable[[int, jax.Array], jax.Array]) -> Any:
        """`store` gets each of `stored` by its place there, and returns what stands for it."""
        places = {variable: place for place, variable in enumerate(self.stored)}
        given = dict(zip(self._jaxpr.invars, jax.tree.leaves(inputs), strict=True))
        for variable in self._x:
            if variable in places:
                store(places[variable], given[variable])
        values = self._constants | given
        for equation in self._jaxpr.eqns:
            for variable, value in evaluated(equation, values).items():
                values[variable] = store(places[variable], value) if variable in places else value
        results = self._jaxpr.outvars[: self._results.num_leaves]
        return self._results.unflatten(read(results, values))

    def backward(self, rest: Any, stored: Sequence[jax.Array], cotangents: Any) -> Any:
        """The gradients of the inputs. `rest` are those that follow x."""
        given = zip(self._jaxpr.invars[len(self._x) :], jax.tree.leaves(rest), strict=True)
        values = self._constants | dict(given) | dict(zip(self.stored, stored, strict=True))
        for equation in self._views:
            values |= evaluated(equation, values)
        return self._pull_back.unflatten(read(self._residuals, values))(cotangents)[0]


def _forward(body: Body, gathers: _Gathers, *primals: Any) -> tuple[tuple[Any, Any], Any]:
    x, layers, shared, sums = custom_vjp_primal_tree_values(primals)
    perturbed = jax.tree.map(_is_float, x), *jax.tree.map(lambda p: p.perturbed, primals[1:3])
    whole = _gathered(gathers, _parts(gathers, layers, 0))
    layer = _Layer(body, (x, _filled(whole, [values[0] for values in layers]), shared), perturbed)

    def step(before: Any, own: list[jax.Array]) -> tuple[Any, Any]:
        index, x, whole, stacks = before
        stacks = list(stacks)

        def store(place: int, value: jax.Array) -> jax.Array:
            stacks[place] = _put(stacks[place], index, value)
            # Without the barrier, XLA would see through the round trip.
            return _at(jax.lax.optimization_barrier(stacks[place]), index)

        following = _gathered(gathers, _parts(gathers, layers, index + 1))
        x, outputs = layer.forward((x, _filled(whole, own), shared), store)
        return (index + 1, x, following, stacks), outputs

    count = len(layers[0])
    empty = [jax.lax.empty((count, *v.aval.shape), v.aval.dtype) for v in layer.stored]
    (_, x, whole, stacks), outputs = jax.lax.scan(step, (0, x, whole, empty), layers)
    backward = functools.partial(_backward, layer, gathers, perturbed)
    return (x, outputs), jax.tree_util.Partial(backward, layers, shared, sums, stacks, whole)


def _backward(
    layer: _Layer,
    gathers: _Gathers,
    perturbed: Any,
    layers: Any,
    shared: Any,
    sums: Any,
    stacks: Any,
    whole: Any,
    cotangents: Any,
) -> tuple[Any, ...]:
    """`whole` are the last layer's gathered weights."""

    def dense(a: Any) -> jax.Array:
        return jnp.zeros(a.shape, a.dtype) if isinstance(a, SymbolicZero) else a

    def written(dlayers: list[Any], index: Any, gradients: list[Any]) -> list[Any]:
        """With those of layer `index`'s gradients that are not None."""
        dlayers = list(dlayers)
        for place, gradient in enumerate(gradients):
            if gradient is None:
                continue
            if sums[place]:
                key = _at(sums[place][1], index)
                gradient = stochastic_add(_at(dlayers[place], index), gradient, key)
            dlayers[place] = _put(dlayers[place], index, gradient)
        return dlayers

    def added_in_place(
        dlayers: list[Any], index: Any, gradients: list[Any], product: Call
    ) -> tuple[list[Any], list[Any]]:
        """If its results are gradients to sum, a kernel adds them, and they become None."""
        from ultrajax_kernels import running_sum  # needs Pallas, as did the op that made the call

        summed = {id(one): at for at, one in enumerate(gradients) if sums[at] and not gathers[at]}
        places = [summed[id(result)] for result in product.results if id(result) in summed]
        totals = [dlayers[place] for place in places]
        if len(places) < len(product.results) or not running_sum.fits(totals, product.operands):
            return dlayers, gradients
        keys = [_at(sums[place][1], index) for place in places]
        dlayers, gradients = list(dlayers), list(gradients)
        added = running_sum.add(totals, index, keys, product.operands)
        for place, total in zip(places, added, strict=True):
            dlayers[place], gradients[place] = total, None
        return dlayers, gradients

    def scattered(index: Any, gradients: list[Any]) -> list[Any]:
        parts = _parts(gathers, layers, index)
        return [
            None if gradient is None else jax.vjp(gather, part)[1](gradient)[0]
            for gather, part, gradient in zip(gathers, parts, gradients, strict=True)
        ]

    def step(after: Any, own: Any) -> tuple[Any, None]:
        (index, dx, dlayers, dshared, whole, unsent), (values, stored, doutputs) = after, own
        # The gathers overwrite the weights in use, and so come late. The scatters must go first.
        sent, parts = jax.lax.optimization_barrier(
            (scattered(*unsent), _parts(gathers, layers, index - 1))
        )
        dlayers, preceding = written(dlayers, unsent[0], sent), _gathered(gathers, parts)
        rest = _filled(whole, values), shared
        backward = functools.partial(layer.backward, rest, stored, (dx, doutputs))
        results, products = with_calls(SUMMABLE, backward) if any(sums) else (backward(), [])
        dx, dvalues, down_shared = results
        for product in products:
            dlayers, dvalues = added_in_place(dlayers, index, dvalues, product)
        pairs = list(zip(gathers, dvalues, strict=True))
        dlayers = written(dlayers, index, [None if gather else d for gather, d in pairs])
        unsent = index, [d if gather else None for gather, d in pairs]
        dshared = jax.tree.map(jnp.add, dshared, down_shared)
        return (index - 1, dx, dlayers, dshared, preceding, unsent), None

    dx, doutputs = jax.tree.map(dense, _floats(cotangents))
    dshared = jax.tree.map(lambda a, p: jnp.zeros_like(a) if p else None, shared, perturbed[2])
    dlayers = [
        None if not wanted else running[0] if running else jax.lax.empty(a.shape, a.dtype)
        for a, wanted, running in zip(layers, perturbed[1], sums, strict=True)
    ]
    # The first turn has only zeros to scatter, in the place that the second then writes.
    zeros = [
        jnp.zeros_like(a) if wanted and a is not None else None
        for a, wanted in zip(whole, perturbed[1], strict=True)
    ]
    # XLA updates a slice in place only if its index comes straight from the carry.
    last = len(layers[0]) - 1
    first = last, dx, dlayers, dshared, whole, (last, zeros)
    final, _ = jax.lax.scan(step, first, (layers, stacks, doutputs), reverse=True)
    _, dx, dlayers, dshared, _, unsent = final
    return dx, written(dlayers, unsent[0], scattered(*unsent)), dshared, None


_loop.defvjp(
    _forward, lambda _, __, pull_back, cotangents: pull_back(cotangents), symbolic_zeros=True
)


def _variables(atoms: Iterable[Any]) -> list[core.Var]:
    return [atom for atom in atoms if isinstance(atom, core.Var)]


def _at(stack: jax.Array, index: jax.Array) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(stack, index, keepdims=False, allow_negative_indices=False)


def _put(stack: jax.Array, index: jax.Array, value: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(stack, value, index, 0, allow_negative_indices=False)


def _is_float(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def _floats(tree: Any) -> Any:
    return jax.tree.map(lambda array: array if _is_float(array) else None, tree)


def _is_none(node: Any) -> bool:
    return node is None


def _filled(some: Any, whole: Any) -> Any:
    """`some`, with the leaves of `whole` where it has None."""
    return jax.tree.map(lambda a, b: b if a is None else a, some, whole, is_leaf=_is_none)
