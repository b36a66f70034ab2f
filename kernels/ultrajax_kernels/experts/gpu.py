"""Experts on a GPU: a feed-forward layer's six products, with a matrix for each group of rows.

There are slots for the most that the experts' padding can come to. No kernel reads or writes
those that stay unused, so the time follows the visits.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ultrajax_kernels import instructions, product, routes
from ultrajax_kernels.experts import gpu_rows
from ultrajax_kernels.experts.call import Call, owners
from ultrajax_kernels.experts.gpu_float8 import Matrices, grouped_product
from ultrajax_kernels.experts.gpu_units import Form, activate, differentiate
from ultrajax_kernels.float8.formats import Scaled, joined_matrices, rounded_matrix
from ultrajax_kernels.mlp.call import ACTIVATIONS
from ultrajax_kernels.padding import pad, round_up
from ultrajax_kernels.product import GROUP_ROWS, PIECE, TILE, Groups, Tile, tiled_product
from ultrajax_kernels.swiglu.gpu import divisor, interleaved

_NAMES = {function: name for name, function in (ACTIVATIONS | {"silu": jax.nn.silu}).items()}


class _Sorted(NamedTuple):
    """Where the visits lie, among S slots. S stands for nowhere."""

    route: routes.Route
    blanks: jax.Array  # int32[E * GROUP_ROWS]: the slots that pad each expert's last group
    groups: Groups
    spans: jax.Array  # int32[E, 2]: each expert's first piece of slots, and how many it fills

    @classmethod
    def of(cls, call: Call) -> "_Sorted":
        # With a piece for each expert, no sum in the gradient of its matrices is empty.
        route, bounds, visits = call.sorted_by_expert(GROUP_ROWS, least_tiles=1)
        count, firsts = len(route.copies), bounds[:-1] * GROUP_ROWS
        blanks = (firsts + visits)[:, None] + jnp.arange(GROUP_ROWS)
        return cls(
            route,
            jnp.where(blanks < bounds[1:, None] * GROUP_ROWS, blanks, count).ravel(),
            Groups(owners(bounds, count // GROUP_ROWS), bounds[-1:]),
            jnp.stack([firsts // PIECE, jnp.maximum(-(-visits // PIECE), 1)], axis=1),
        )

    def spread(self, x: jax.Array) -> jax.Array:
        return gpu_rows.spread(x, self.route.slots, self.blanks, len(self.route.copies))

    def collect(self, rows: jax.Array) -> jax.Array:
        return gpu_rows.collect(rows, self.route.slots)


def unsupported(call: Call) -> str | None:
    count, width, hidden = len(call.up), *(round_up(size, TILE) for size in call.up.shape[1:])
    if call.x.dtype not in (jnp.bfloat16, jnp.float16):
        return f"it needs bfloat16 or float16, not {call.x.dtype}"
    if call.float8 and not (instructions.is_hopper() and call.x.dtype == jnp.bfloat16):
        return "in float8 it needs bfloat16 and an NVIDIA Hopper GPU (compute capability 9.0)"
    if call.activation not in _NAMES:
        return "it needs SiLU, or one of `mlp.ACTIVATIONS`"
    if len(call.x) < TILE:
        return f"it needs at least {TILE} tokens, not {len(call.x)}"
    rows = (call.most_visits // GROUP_ROWS + count) * GROUP_ROWS  # once they are sorted
    sizes = rows * 2 * hidden, 2 * count * width * hidden, len(call.x) * width
    return product.unsupported(rows, hidden, width, *sizes)


def experts(call: Call) -> jax.Array:
    matrices = call.gate, call.up, call.down
    gate, up, down = jax.tree.map(lambda w: pad(pad(w, 1, TILE), 2, TILE), matrices)
    inward = up if gate is None else interleaved(gate, up)
    form, order = Form(_NAMES[call.activation], gate is not None, call.x.dtype), _Sorted.of(call)
    weights = routes.spread(call.weights.reshape(-1, 1), order.route.of_copies())[:, 0]
    rounded = None
    if call.float8:
        gate, up, wide = jax.tree.map(lambda w: w.astype(jnp.float32), (gate, up, down))
        joined = rounded_matrix(up) if gate is None else joined_matrices([gate, up], interleaved)
        rounded = joined, rounded_matrix(wide)
    y = _experts(form, pad(call.x, 1, TILE), weights, inward, down, rounded, order)
    return y[:, : call.x.shape[1]]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _experts(form: Form, *arguments: Any) -> jax.Array:
    return _forward(form, *arguments)[0]


def _forward(
    form: Form,
    x: jax.Array,
    weights: jax.Array,
    inward: Matrices,
    down: Matrices,
    rounded: tuple[Scaled, Scaled] | None,
    order: _Sorted,
) -> Any:
    inward, down = rounded or (inward, down)  # which still take the gradients
    rows, weights = order.spread(x), divisor(weights) if form.is_lean else weights
    projected, hidden = activate(form, rows, inward, weights, order.groups)
    y = order.collect(_product(hidden, down, order.groups, transposed=False))
    return y, (rows, weights, inward, down, order, projected, hidden)


def _backward(form: Form, saved: Any, dy: jax.Array) -> tuple[jax.Array | None, ...]:
    rows, weights, inward, down, order, projected, hidden = saved
    dy = order.spread(dy)
    dprojected, dweights = differentiate(form, dy, down, weights, projected, hidden, order.groups)
    ddown = _per_expert(hidden, dy, order.spans)
    dx = order.collect(_product(dprojected, inward, order.groups, transposed=True))
    return dx, dweights, _per_expert(rows, dprojected, order.spans), ddown, None, None


_experts.defvjp(_forward, _backward)


def _store(values: jax.Array, tile: Tile, out: Any) -> None:
    tile.write(values, out)


@functools.partial(jax.jit, static_argnames="transposed")
def _product(x: jax.Array, matrices: Matrices, groups: Groups, transposed: bool) -> jax.Array:
    out = jax.ShapeDtypeStruct((len(x), matrices.shape[1 if transposed else 2]), x.dtype)
    return grouped_product(
        x,
        matrices,
        transposed=transposed,
        finish=_store,
        out_type=[out],
        name="experts_product",
        groups=groups,
    )[0]


@jax.jit
def _per_expert(x: jax.Array, dy: jax.Array, spans: jax.Array) -> jax.Array:
    """x.T @ dy over the rows of each expert: [E, x's width, dy's width]."""
    count, columns = len(spans), dy.shape[1]
    (stacked,) = tiled_product(
        x,
        dy,
        transposed=False,
        finish=_store,
        out_type=[jax.ShapeDtypeStruct((count * x.shape[1], columns), x.dtype)],
        name="experts_gradient",
        spans=spans,
    )
    return stacked.reshape(count, -1, columns)
