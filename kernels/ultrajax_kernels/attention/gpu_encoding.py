"""The norm and rotation of q and k on any GPU, in one pass over memory each way.

A thread block takes a few tokens through all of their heads, so it reads their angles once.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ultrajax_kernels import mosaic
from ultrajax_kernels.attention.encoding import Encoding
from ultrajax_kernels.attention.rotary import rotate

TOKENS = 32  # of a thread block: eight for each warp, and four threads for each token


@jax.jit
def rotate_in_place(qkv: jax.Array, encoding: Encoding) -> jax.Array:
    def body(tokens: _Tokens, qkv: Any) -> None:
        def head(index: jax.Array, tiles: Sequence[jax.Array], _: None) -> None:
            tokens.store(qkv, index, tokens.rotate(tiles[0]))

        tokens.over_heads(head, [qkv], 0, encoding.heads + encoding.kv_heads, None)

    ref = mosaic.in_place(qkv)
    _launch(body, "rotary", encoding, [ref], [])
    return mosaic.frozen(ref)


@jax.jit
def norm_and_rotate(qkv: jax.Array, encoding: Encoding) -> jax.Array:
    """Returns q and k, as [B, T, H + G, h]."""

    def body(tokens: _Tokens, qkv: Any, qk: Any) -> None:
        def side(scale: jax.Array, first: int, stop: int) -> None:
            def head(index: jax.Array, tiles: Sequence[jax.Array], _: None) -> None:
                normed = tiles[0] * tokens.inverse_rms(tiles[0])
                tokens.store(qk, index, tokens.rotate(normed * scale))

            tokens.over_heads(head, [qkv], first, stop, None)

        tokens.over_sides(side)

    shape = *qkv.shape[:2], encoding.heads + encoding.kv_heads, qkv.shape[3]
    return _launch(body, "qk_norm", encoding, [qkv], [jax.ShapeDtypeStruct(shape, qkv.dtype)])[0]


@jax.jit
def gradients(qkv: jax.Array, encoding: Encoding, encoded: jax.Array) -> tuple[jax.Array, ...]:
    """Those of qkv and of the scales. `encoded` holds those of the encoded q and k, and of v."""

    def body(tokens: _Tokens, qkv: Any, joint: Any, dscales: Any) -> None:
        def side(scale: jax.Array, first: int, stop: int) -> None:
            def head(index: jax.Array, tiles: Sequence[jax.Array], dscale: jax.Array) -> jax.Array:
                x, dy = tiles[0], tokens.rotate(tiles[1], back=True)
                inverse_rms = tokens.inverse_rms(x)
                normed, dnormed = x * inverse_rms, dy * scale
                dx = (dnormed - normed * tokens.mean(dnormed * normed)) * inverse_rms
                tokens.store(joint, index, dx)
                return dscale + dy * normed

            zeros = plgpu.layout_cast(jnp.zeros_like(scale), tokens.layout)
            dscale = tokens.over_heads(head, [qkv, joint], first, stop, zeros)
            part = dscales.at[tokens.batch, lax.axis_index("tokens"), int(first > 0)]
            mosaic.store(part, dscale.sum(axis=0))

        tokens.over_sides(side)

    batch, length, _, width = qkv.shape
    joint = mosaic.in_place(encoded)
    parts = jax.ShapeDtypeStruct((batch, length // TOKENS, 2, width), jnp.float32)
    (dscales,) = _launch(body, "qk_norm_backward", encoding, [qkv, joint], [parts])
    return mosaic.frozen(joint), dscales.sum(axis=(0, 1))


@dataclasses.dataclass(frozen=True)
class _Tokens:
    """A thread block's tokens. A tile is one head of them: float32[TOKENS, h]."""

    encoding: Encoding  # with its `cos_sin` in registers, and its `scales` in device memory
    width: int
    layout: Any
    batch: jax.Array
    rows: Any

    def store(self, ref: Any, head: jax.Array, tile: jax.Array) -> None:
        mosaic.store(ref.at[self.batch, self.rows, head], tile)

    def rotate(self, tile: jax.Array, back: bool = False) -> jax.Array:
        cos_sin = self.encoding.cos_sin
        return tile if cos_sin is None else rotate(tile, cos_sin, back=back)

    def mean(self, tile: jax.Array) -> jax.Array:
        return self._spread(tile.sum(axis=1) * (1 / self.width), 0)

    def inverse_rms(self, tile: jax.Array) -> jax.Array:
        mean_square = (tile * tile).sum(axis=1) * (1 / self.width)
        return self._spread(lax.rsqrt(mean_square + self.encoding.eps), 0)

    def over_sides(self, side: Callable[[jax.Array, int, int], None]) -> None:
        """Calls `side(scale, first head, stop)` for q and for k."""
        scales: Any = self.encoding.scales
        edges = 0, self.encoding.heads, self.encoding.heads + self.encoding.kv_heads
        for index in range(2):
            scale = plgpu.load(scales.at[index], layout=self.layout.reduce(0), optimized=False)
            side(self._spread(scale, 1), *edges[index : index + 2])

    def over_heads(self, head: Any, refs: Sequence[Any], first: int, stop: int, carry: Any) -> Any:
        """Folds `head(index, tiles, carry)` over the heads, each loaded while the last is done."""

        def load(index: Any) -> list[jax.Array]:
            places = (ref.at[self.batch, self.rows, index] for ref in refs)
            return [plgpu.load(place, layout=self.layout, optimized=False) for place in places]

        def widened(tiles: Sequence[jax.Array]) -> list[jax.Array]:
            return [tile.astype(jnp.float32) for tile in tiles]

        def step(index: jax.Array, state: Any) -> Any:
            return load(index + 1), head(index, widened(state[0]), state[1])

        tiles, carry = lax.fori_loop(first, stop - 1, step, (load(first), carry))
        return head(stop - 1, widened(tiles), carry)

    def _spread(self, values: jax.Array, axis: int) -> jax.Array:
        tile = lax.broadcast_in_dim(values, (TOKENS, self.width), [axis])
        return plgpu.layout_cast(tile, self.layout)


def _launch(body: Any, name: str, encoding: Encoding, arrays: Sequence[Any], outputs: Any) -> Any:
    batch, length, _, width = arrays[0].shape
    half = width if encoding.cos_sin is None else encoding.cos_sin.shape[-1] // 2
    # What a token's four threads load at once. Mosaic cannot sum over tokens with more than 16.
    columns = math.gcd(32 if encoding.scales is None else 16, width, half)
    tiling = plgpu.Tiling(((TOKENS, columns), (8, columns), (columns // 4,)))
    layout = plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)

    def kernel(encoding: Any, *refs: Any) -> None:
        row, rows = lax.axis_index("batch"), pl.ds(lax.axis_index("tokens") * TOKENS, TOKENS)
        if (table := encoding.cos_sin) is not None:
            own = table.at[row if table.shape[0] > 1 else 0, rows]
            cos_sin = plgpu.load(own, layout=layout, optimized=False)
            encoding = dataclasses.replace(encoding, cos_sin=cos_sin)
        body(_Tokens(encoding, width, layout, row, rows), *refs)

    return mosaic.kernel(
        kernel,
        out_type=outputs,
        grid=(batch, length // TOKENS),
        grid_names=("batch", "tokens"),
        kernel_name=f"attention_{name}",
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            unsafe_no_auto_barriers=True,  # a thread writes only what it has read itself
            reduction_scratch_bytes=4 * 4 * width * 8,
            lowering_semantics=plgpu.LoweringSemantics.Lane,
        ),
    )(encoding, *arrays)
