"""The norms on GPUs, in one pass over memory each way where XLA takes two or three.

A warp holds a row of the input in its registers. A narrow token is one row, so that no sum leaves
the warp. A wide one is four, one for each warp of the block.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.tree_util import Partial

from ultrajax_kernels import backends, cards, mosaic
from ultrajax_kernels.rms_norm.call import KERNEL_PREFIX, Call

WARPS, LANES = 4, 32
WIDEST_ROW = 2048  # beyond this the backward pass is far out of registers
WIDEST_FOR_ONE_WARP = 2047
MOST_STEPS = 16  # of a block, each of WARPS rows

Arrays = dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class _Rows:
    """How the blocks share the input, seen as [count, width]."""

    count: int
    width: int
    per_token: int  # 1 or WARPS

    @classmethod
    def of(cls, x: jax.Array) -> "_Rows":
        tokens, width = x.shape
        wide = width > WIDEST_FOR_ONE_WARP and width % (2 * WARPS * LANES) == 0
        per_token = WARPS if wide else 1
        return cls(tokens * per_token, width // per_token, per_token)

    @property
    def steps(self) -> int:
        """Of each block but the last; fewer if that would leave multiprocessors idle."""
        spread = self.count // (WARPS * 2 * backends.current_card().multiprocessors)
        return max(1, min(MOST_STEPS, spread))

    @property
    def blocks(self) -> int:
        return -(-self.count // (WARPS * self.steps))

    @property
    def layout(self) -> Any:
        vector = math.gcd(self.width // LANES, 4)  # a thread may store 16 bytes at once
        tiling = plgpu.Tiling(((WARPS, LANES * vector), (vector,)))
        return plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)

    def load(self, ref: Any) -> jax.Array:
        """[WARPS, width] in float32."""
        return plgpu.load(ref, layout=self.layout, optimized=False).astype(jnp.float32)

    def total(self, values: jax.Array) -> jax.Array:
        """The sum over each token: [WARPS], or a scalar."""
        return values.sum(1) if self.per_token == 1 else values.sum(1).sum(0)

    def spread(self, totals: jax.Array) -> jax.Array:
        tile = lax.broadcast_in_dim(totals, (WARPS, self.width), (0,) * totals.ndim)
        return plgpu.layout_cast(tile, self.layout)

    def mean(self, values: jax.Array) -> jax.Array:
        return self.total(values) * (1 / (self.width * self.per_token))

    def normalized(self, values: jax.Array, call: Call) -> tuple[jax.Array, jax.Array]:
        """The values before the gain, and the factor that scaled them."""
        if call.center:
            values -= self.spread(self.mean(values))
        scale = self.spread(lax.rsqrt(self.mean(values * values) + call.eps))
        return values * scale, scale

    def fold(self, step: Callable[[Any, Any], Any], carry: Any) -> Any:
        """`step(rows, carry)` over this block's rows."""
        first, steps = lax.axis_index("block") * self.steps, self.count // WARPS
        count = lax.min(self.steps, steps - first) if steps % self.steps else self.steps
        return lax.fori_loop(
            0, count, lambda i, c: step(pl.ds((first + i) * WARPS, WARPS), c), carry
        )

    def launch(
        self, body: Callable[..., None], name: str, like: Any, call: Call, *more: Any
    ) -> Any:
        """Runs `body(weights, x, *more, *outputs)`, where each weight is [WARPS, width]."""
        weights = {
            name: jnp.broadcast_to(weight.reshape(-1, self.width), (WARPS, self.width))
            for name, weight in _weights(call).items()
        }
        return mosaic.kernel(
            body,
            out_type=like,
            grid=(self.blocks,),
            grid_names=("block",),
            kernel_name=KERNEL_PREFIX + name,
            # No memory is both read and written, and a sum across warps has its own barriers.
            compiler_params=plgpu.CompilerParams(
                unsafe_no_auto_barriers=True, lowering_semantics=plgpu.LoweringSemantics.Lane
            ),
        )(weights, *(x.reshape(self.count, self.width) for x in (call.x, *more)))


def unsupported(call: Call) -> str | None:
    if call.x.dtype not in (jnp.bfloat16, jnp.float16):
        return f"it needs bfloat16 or float16, not {call.x.dtype}"
    rows = _Rows.of(call.x)
    if rows.count % WARPS or rows.width % (2 * LANES) or rows.width > WIDEST_ROW:
        return (
            f"it needs a multiple of {WARPS} tokens, and a width that is a multiple of 64 up to "
            f"{WIDEST_ROW} or of 256 up to {WARPS * WIDEST_ROW}, not {call.x.shape}"
        )
    return mosaic.unsupported(call.x.size, oldest=cards.oldest_with(call.x.dtype))


@jax.custom_vjp
def rms_norm(call: Call) -> tuple[jax.Array, jax.Array]:
    return _forward(call), call.x


@jax.jit  # layers share one trace
def _forward(call: Call) -> jax.Array:
    rows, dtype = _Rows.of(call.x), call.x.dtype

    def body(weight_refs: dict[str, Any], x: Any, normed: Any) -> None:
        weights = {name: rows.load(ref) for name, ref in weight_refs.items()}

        def normalize(at: Any, _: None) -> None:
            y = rows.normalized(rows.load(x.at[at]), call)[0] * weights["gain"]
            normed[at] = (y + weights["bias"] if "bias" in weights else y).astype(dtype)

        rows.fold(normalize, None)

    like = jax.ShapeDtypeStruct((rows.count, rows.width), dtype)
    return rows.launch(body, "forward", like, call).reshape(call.x.shape)


@functools.partial(jax.jit, static_argnums=0)
def _backward(trained: tuple[str, ...], call: Call, cotangents: list[jax.Array]) -> tuple[Call]:
    """Only the `trained` weights get a gradient, whose sums take a seventh of the time."""
    rows, dtype = _Rows.of(call.x), call.x.dtype

    def body(weights: Any, x: Any, dnormed: Any, dstream: Any, dx: Any, dweights: Any) -> None:
        def differentiate(at: Any, sums: Arrays) -> Arrays:
            values, incoming, passing = (rows.load(ref.at[at]) for ref in (x, dnormed, dstream))
            unit, scale = rows.normalized(values, call)
            dunit = incoming * rows.load(weights["gain"])
            dscaled = dunit - unit * rows.spread(rows.mean(dunit * unit))
            if call.center:
                dscaled -= rows.spread(rows.mean(dunit))
            dx[at] = (passing + scale * dscaled).astype(dtype)
            terms = {"gain": incoming * unit, "bias": incoming}
            return {name: total + terms[name] for name, total in sums.items()}

        zeros = plgpu.layout_cast(jnp.zeros((WARPS, rows.width), jnp.float32), rows.layout)
        for name, total in rows.fold(differentiate, dict.fromkeys(trained, zeros)).items():
            dweights[name][lax.axis_index("block")] = total

    partial_sums = jax.ShapeDtypeStruct((rows.blocks, WARPS, rows.width), jnp.float32)
    like = jax.ShapeDtypeStruct((rows.count, rows.width), dtype)
    outputs = [like, dict.fromkeys(trained, partial_sums)]
    dx, sums = rows.launch(body, "backward", outputs, call, *cotangents)
    dweights = jax.tree.map(jnp.zeros_like, _weights(call))
    dweights |= {name: x.reshape(-1, len(call.gain)).sum(0) for name, x in sums.items()}
    return (dataclasses.replace(call, x=dx.reshape(call.x.shape), **dweights),)


def _saving(primals: Any) -> tuple[tuple[jax.Array, jax.Array], Any]:
    call, weights = custom_vjp_primal_tree_values(primals), _weights(primals)
    trained = tuple(name for name, weight in weights.items() if weight.perturbed)
    return (_forward(call), call.x), (Partial(functools.partial(_backward, trained)), call)


def _pull_back(saved: Any, cotangents: Any) -> Any:
    backward, call = saved
    zeros = jnp.zeros_like(call.x)
    return backward(call, [zeros if isinstance(one, SymbolicZero) else one for one in cotangents])


rms_norm.defvjp(_saving, _pull_back, symbolic_zeros=True)


def _weights(call: Call) -> dict[str, Any]:
    return {"gain": call.gain} | ({} if call.bias is None else {"bias": call.bias})
