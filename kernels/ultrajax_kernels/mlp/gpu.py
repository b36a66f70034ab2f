"""The layer on a GPU: the bias and the activation are the epilogue of the first product.

That epilogue also stores the activation's slope, by which the backward product's multiplies. The
other four products are cuBLAS's.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from ultrajax_kernels import low_rank
from ultrajax_kernels.linear import weight_gradient
from ultrajax_kernels.mlp.call import Call
from ultrajax_kernels.product import PIECE, Tile, layers, tiled_product


def unsupported(call: Call) -> str | None:
    return layers.unsupported(call.x, call.up, call.down)


def mlp(call: Call) -> jax.Array:
    x, (up,), down = layers.padded(call.x, [call.up], call.down)
    bias = call.bias
    if bias is not None:
        bias = jnp.pad(bias.astype(jnp.float32), (0, len(down) - len(bias)))
    factors = layers.padded_factors(call.factors)
    up, down = low_rank.merged([up], factors[0]), low_rank.merged([down], factors[1])
    y = _mlp(call.activation, x, up, down, bias, factors)
    return y[: len(call.x), : call.down.shape[1]]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _mlp(activation: str, *operands: Any) -> jax.Array:
    return _forward(activation, *operands)[0]


def _forward(
    activation: str,
    x: jax.Array,
    up: jax.Array,
    down: jax.Array,
    bias: jax.Array | None,
    factors: low_rank.LayerFactors,
) -> tuple[jax.Array, Any]:
    hidden, slopes = _activate(activation, x, up, bias)
    return hidden @ down, (x, up, down, bias, factors, hidden, slopes)


def _backward(activation: str, saved: Any, dy: jax.Array) -> tuple[Any, ...]:
    x, up, down, bias, (first, second), hidden, slopes = saved
    dprojected = _differentiate(dy, down, slopes)
    dbias = None if bias is None else dprojected.sum(0, dtype=jnp.float32)
    dfactors = low_rank.gradients(first, x, dprojected), low_rank.gradients(second, hidden, dy)
    dup, ddown = weight_gradient(x, dprojected), weight_gradient(hidden, dy)
    return dprojected @ up.T, dup, ddown, dbias, dfactors


_mlp.defvjp(_forward, _backward)


@functools.partial(jax.jit, static_argnums=0)
def _activate(activation: str, x: jax.Array, up: jax.Array, bias: jax.Array | None) -> Any:
    """The hidden units and the activation's slopes, each [N, F]."""

    def finish(projected: jax.Array, tile: Tile, bias: Any, *outputs: Any) -> None:
        if bias is not None:
            projected += tile.per_column(bias)
        for index in range(2):
            results = WITH_SLOPE[activation](projected[:, index * PIECE : (index + 1) * PIECE])
            hidden, slopes = (result.astype(x.dtype) for result in results)
            if index:
                tile.wait_until_free()
            tile.buffers[0], tile.buffers[1] = hidden, slopes
            tile.store([tile.piece(output, index, 2) for output in outputs])

    out_type = [jax.ShapeDtypeStruct((len(x), up.shape[1]), x.dtype)] * 2
    return tiled_product(
        x, up, bias, transposed=False, finish=finish, out_type=out_type, name="mlp_forward"
    )


@jax.jit
def _differentiate(dy: jax.Array, down: jax.Array, slopes: jax.Array) -> jax.Array:
    """The gradient of x @ up, [N, F]. That of the hidden units never leaves the chip."""

    def prepare(tile: Tile, slopes: Any, _: Any) -> None:
        tile.load([tile.piece(slopes, index, 2) for index in range(2)])

    def finish(dhidden: jax.Array, tile: Tile, _: Any, dprojected: Any) -> None:
        plgpu.barrier_wait(tile.loaded)
        for index in range(2):
            piece = dhidden[:, index * PIECE : (index + 1) * PIECE]
            tile.buffers[index] = (piece * tile.buffers[index].astype(jnp.float32)).astype(dy.dtype)
        tile.store([tile.piece(dprojected, index, 2) for index in range(2)])

    return tiled_product(
        dy,
        down,
        slopes,
        transposed=True,
        prepare=prepare,
        finish=finish,
        out_type=[jax.ShapeDtypeStruct(slopes.shape, slopes.dtype)],
        name="mlp_backward",
    )[0]


def _relu(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jnp.maximum(x, 0), jnp.where(x > 0, 1.0, 0.0)


def _relu2(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    positive = jnp.maximum(x, 0)
    return positive * positive, 2 * positive


def _gelu_tanh(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    scale, square = math.sqrt(2 / math.pi), x * x
    share = 0.5 * jnp.tanh(x * (scale + 0.044715 * scale * square)) + 0.5
    hidden = x * share
    return hidden, share + hidden * (1 - share) * (2 * scale + 6 * 0.044715 * scale * square)


def _gelu(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The normal distribution's tail is Abramowitz and Stegun's 26.2.16, good to 1e-5."""
    density = jnp.exp2(x * x * (-0.5 * math.log2(math.e)) - 0.5 * math.log2(2 * math.pi))
    t = 1 / (1 + 0.33267 * jnp.abs(x))
    tail = density * t * (0.4361836 + t * (-0.1201676 + t * 0.9372980))
    share = jnp.where(x > 0, 1 - tail, tail)
    return x * share, share + x * density


WITH_SLOPE = {"relu": _relu, "relu2": _relu2, "gelu": _gelu, "gelu_tanh": _gelu_tanh}
