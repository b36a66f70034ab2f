"""The convolution on GPUs, in one pass over memory each way.

A thread walks along a few channels with the last tokens in its registers, so threads never talk.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ultrajax_kernels import cards, mosaic
from ultrajax_kernels.causal_conv.call import Call
from ultrajax_kernels.fast_math import sigmoid
from ultrajax_kernels.padding import pad, round_up

THREADS = 128
WIDEST_BLOCK = 512  # channels
BLOCK_TOKENS = 64
GROUP = 8  # tokens whose loads are in flight together
MOST_TAPS = 8


class Token(NamedTuple):
    """What a window over the row holds of one token."""

    value: jax.Array  # float32[the block's channels]
    document: jax.Array | None


def unsupported(call: Call) -> str | None:
    (rows, tokens, channels), taps = call.x.shape, len(call.kernel)
    if call.x.dtype not in (jnp.bfloat16, jnp.float16, jnp.float32):
        return f"it needs bfloat16, float16 or float32, not {call.x.dtype}"
    if taps > MOST_TAPS:
        return f"it takes up to {MOST_TAPS} taps, not {taps}"
    if rows * round_up(tokens + taps, BLOCK_TOKENS) * round_up(channels, THREADS) >= 2**31:
        return "x must have fewer than 2^31 elements"
    return mosaic.unsupported(oldest=cards.oldest_with(call.x.dtype))


def causal_conv(call: Call) -> jax.Array:
    x = call.x if call.history is None else call.inputs()
    (_, tokens, channels), first = x.shape, x.shape[1] - call.x.shape[1]
    if (documents := call.documents()) is not None:
        documents = pad(documents[:, -tokens:], 1, BLOCK_TOKENS)
    weights = pad(jnp.concatenate([call.kernel, call.bias[None]]), 1, THREADS)
    y = _convolve(pad(pad(x, 1, BLOCK_TOKENS), 2, THREADS), weights, documents)
    return y[:, first:tokens, :channels]


@jax.custom_vjp
def _convolve(x: jax.Array, weights: jax.Array, documents: jax.Array | None) -> jax.Array:
    """`weights` [K + 1, C] holds the taps, then the bias."""
    return _forward(x, weights, documents)


@jax.jit  # layers share one trace
def _forward(x: jax.Array, weights: jax.Array, documents: jax.Array | None) -> jax.Array:
    def body(block: _Block, x_ref: Any, y_ref: Any) -> None:
        taps = len(block.kernel)

        def group(start: jax.Array, earlier: list[Token]) -> list[Token]:
            window = earlier + block.tokens(x_ref, start, GROUP)
            for i in range(GROUP):
                total = block.total(window[i : i + taps])
                block.store(y_ref, start + i, total * sigmoid(total))
            return window[GROUP:]

        block.over_groups(group, block.tokens(x_ref, block.first - taps + 1, taps - 1))

    return _launch(body, "forward", [x], weights, documents, x)[0]


@jax.jit
def _backward(
    saved: tuple[jax.Array, jax.Array, jax.Array | None], dy: jax.Array
) -> tuple[jax.Array, jax.Array, None]:
    x, weights, documents = saved
    taps = len(weights) - 1

    def body(block: _Block, x_ref: Any, dy_ref: Any, dx_ref: Any, sums_ref: Any) -> None:
        def d_totals(window: list[Token], start: jax.Array) -> list[Token]:
            """The gradients of the totals from token `start` on, which is the window's K-th."""
            gradients = []
            for i, d in enumerate(block.tokens(dy_ref, start, len(window) - taps + 1)):
                total = block.total(window[i : i + taps])
                gate = sigmoid(total)
                gradients.append(d._replace(value=d.value * gate * (1 + total * (1 - gate))))
            return gradients

        # A token's gradient needs those of the K - 1 totals after it, so the loads run ahead.
        def group(start: jax.Array, carry: Any) -> Any:
            window, later, sums = map(list, carry)
            window += block.tokens(x_ref, start + taps - 1, GROUP)
            later += d_totals(window, start + taps - 1)
            for i, token in enumerate(window[:GROUP]):
                reached = [_shared(d, token) for d in later[i : i + taps]][::-1]
                terms = [d * tap for d, tap in zip(reached, block.kernel, strict=True)]
                block.store(dx_ref, start + i, sum(terms[1:], terms[0]))
                shares = [d * token.value for d in reached] + [later[i].value]
                sums = [total + share for total, share in zip(sums, shares, strict=True)]
            return window[GROUP:], later[GROUP:], sums

        around = block.tokens(x_ref, block.first - taps + 1, 2 * (taps - 1))
        zeros = plgpu.layout_cast(jnp.zeros_like(block.bias), block.layout)
        first = around[taps - 1 :], d_totals(around, block.first), [zeros] * (taps + 1)
        for i, total in enumerate(block.over_groups(group, first)[2]):
            block.store(sums_ref, lax.axis_index("tokens") * (taps + 1) + i, total)

    rows, tokens, channels = x.shape
    sums = jax.ShapeDtypeStruct((rows, tokens // BLOCK_TOKENS * (taps + 1), channels), jnp.float32)
    dx, d_weights = _launch(body, "backward", [x, sums], weights, documents, x, dy)
    return dx, d_weights.reshape(-1, *weights.shape).sum(0), None


_convolve.defvjp(lambda *saved: (_forward(*saved), saved), _backward)


class _Block:
    """A thread block's tokens and channels of one row, and its weights."""

    def __init__(self, weights: Any, documents: Any) -> None:
        width = math.gcd(weights.shape[1], WIDEST_BLOCK)
        self.documents = documents
        self.row, self.first = lax.axis_index("row"), lax.axis_index("tokens") * BLOCK_TOKENS
        self.channels = pl.ds(lax.axis_index("channels") * width, width)
        self.layout = plgpu.Layout.WG_STRIDED((width,), vec_size=width // THREADS)
        *self.kernel, self.bias = (self._load(weights, i) for i in range(weights.shape[0]))

    def _load(self, ref: Any, *place: Any) -> jax.Array:
        part = ref.at[*place, self.channels]
        return plgpu.load(part, layout=self.layout, optimized=False).astype(jnp.float32)

    def tokens(self, ref: Any, start: jax.Array, count: int) -> list[Token]:
        """Those outside the row are zeros."""
        tokens = []
        for i in range(count):
            t = lax.min(lax.max(start + i, 0), ref.shape[1] - 1)
            value = self._load(ref, self.row, t) * (t == start + i).astype(jnp.float32)
            document = None if self.documents is None else self.documents[self.row, t] + 0
            tokens.append(Token(value, document))
        return tokens

    def store(self, ref: Any, index: jax.Array, value: jax.Array) -> None:
        ref[self.row, index, self.channels] = value.astype(ref.dtype)

    def total(self, window: list[Token]) -> jax.Array:
        """What the SiLU takes at the last of K tokens."""
        pairs = zip(window, self.kernel, strict=True)
        return sum((_shared(token, window[-1]) * tap for token, tap in pairs), self.bias)

    def over_groups(self, group: Callable[[jax.Array, Any], Any], carry: Any) -> Any:
        groups = BLOCK_TOKENS // GROUP
        return lax.fori_loop(0, groups, lambda i, c: group(self.first + i * GROUP, c), carry)


def _shared(token: Token, other: Token) -> jax.Array:
    """The token's value, or zeros if the other belongs to another document."""
    if token.document is None:
        return token.value
    return token.value * jnp.asarray(token.document == other.document).astype(jnp.float32)


def _launch(body: Callable[..., None], name: str, like: list[Any], *operands: Any) -> Any:
    """The operands are the weights, the documents, and what `body` takes after its block."""
    rows, tokens, channels = like[0].shape
    return mosaic.kernel(
        lambda shared, *refs: body(_Block(*shared), *refs),
        out_type=[jax.ShapeDtypeStruct(output.shape, output.dtype) for output in like],
        grid=(rows, tokens // BLOCK_TOKENS, channels // math.gcd(channels, WIDEST_BLOCK)),
        grid_names=("row", "tokens", "channels"),
        kernel_name=f"pallas_causal_conv_{name}",
        # No memory is both read and written, so the warps need not wait for one another.
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            unsafe_no_auto_barriers=True,
            lowering_semantics=plgpu.LoweringSemantics.Lane,
        ),
    )(operands[:2], *operands[2:])
