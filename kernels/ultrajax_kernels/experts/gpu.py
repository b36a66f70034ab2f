"""SwiGLU experts on a GPU: the dense layer's six products, with a matrix per group of rows."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from ultrajax_kernels import product
from ultrajax_kernels.experts.call import Call, owners
from ultrajax_kernels.experts.xla import in_order
from ultrajax_kernels.padding import pad, round_up
from ultrajax_kernels.product import GROUP_ROWS, PIECE, TILE, Tile, tiled_product
from ultrajax_kernels.swiglu.gpu import activate, differentiate, interleaved


def unsupported(call: Call) -> str | None:
    count, width, hidden = len(call.up), *(round_up(size, TILE) for size in call.up.shape[1:])
    if call.x.dtype not in (jnp.bfloat16, jnp.float16):
        return f"it needs bfloat16 or float16, not {call.x.dtype}"
    if call.gate is None or call.activation is not jax.nn.silu:
        return "it needs a gate and the SiLU activation"
    if len(call.x) < TILE:
        return f"it needs at least {TILE} tokens, not {len(call.x)}"
    rows = (call.most_visits // GROUP_ROWS + count) * GROUP_ROWS  # once they are sorted
    return product.unsupported(rows, hidden, width, rows * 2 * hidden, 2 * count * width * hidden)


def experts(call: Call) -> jax.Array:
    assert call.gate is not None
    gate, up, down = (pad(pad(w, 1, TILE), 2, TILE) for w in (call.gate, call.up, call.down))
    function = functools.partial(_swiglu, interleaved(gate, up), down)
    widened = dataclasses.replace(call, x=pad(call.x, 1, TILE))
    # With a tile for each expert, no sum in the gradient of its matrices is empty.
    return in_order(widened, function, GROUP_ROWS, least=1)[:, : call.x.shape[1]]


@jax.custom_vjp
def _swiglu(both: jax.Array, down: jax.Array, x: jax.Array, bounds: jax.Array) -> jax.Array:
    return _forward(both, down, x, bounds)[0]


def _forward(both: jax.Array, down: jax.Array, x: jax.Array, bounds: jax.Array) -> Any:
    groups = owners(bounds, len(x) // GROUP_ROWS)
    projected, hidden = activate(x, both, groups)
    y = _product(hidden, down, groups, transposed=False)
    return y, (both, down, x, bounds, groups, projected, hidden)


def _backward(saved: Any, dy: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array, None]:
    both, down, x, bounds, groups, projected, hidden = saved
    dprojected = differentiate(dy, down, projected, hidden, groups)
    dx = _product(dprojected, both, groups, transposed=True)
    return _per_expert(x, dprojected, bounds), _per_expert(hidden, dy, bounds), dx, None


_swiglu.defvjp(_forward, _backward)


def _store(values: jax.Array, tile: Tile, out: Any) -> None:
    tile.write(values, out)


@functools.partial(jax.jit, static_argnames="transposed")
def _product(x: jax.Array, matrices: jax.Array, groups: jax.Array, transposed: bool) -> jax.Array:
    out = jax.ShapeDtypeStruct((len(x), matrices.shape[1 if transposed else 2]), x.dtype)
    return tiled_product(
        x,
        matrices,
        transposed=transposed,
        finish=_store,
        out_type=[out],
        name="experts_product",
        groups=groups,
    )[0]


@jax.jit
def _per_expert(x: jax.Array, dy: jax.Array, bounds: jax.Array) -> jax.Array:
    """x.T @ dy over the rows of each expert: [E, x's width, dy's width]."""
    count, columns = len(bounds) - 1, dy.shape[1]
    (stacked,) = tiled_product(
        x,
        dy,
        transposed=False,
        finish=_store,
        out_type=[jax.ShapeDtypeStruct((count * x.shape[1], columns), x.dtype)],
        name="experts_gradient",
        spans=bounds * (GROUP_ROWS // PIECE),
    )
    return stacked.reshape(count, -1, columns)
