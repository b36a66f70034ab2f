"""The Dynamic Reasoning Engine: a block that runs only on the tokens that its router admits.

Shapes: B rows, T tokens, K slots for admitted tokens, C cached tokens, D model width, L layers.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ultrajax.models.base import Layer
from ultrajax.models.context import Aux, Context
from ultrajax.models.initializers import INIT_STD, constant, truncated_normal
from ultrajax.models.spec import SkipSpec
from ultrajax.models.split_rows import on_whole_rows
from ultrajax.models.transformer import admission
from ultrajax.models.transformer.attention import Cache
from ultrajax.models.transformer.kv_cache import KVCache
from ultrajax.models.weights import weight
from ultrajax_kernels import routes


class RoutedCache(NamedTuple):
    """Holds admitted tokens alone."""

    attention: Cache | KVCache
    positions: jax.Array  # int32[B, C]
    admitted: jax.Array  # int32[B]: since the text began


class RoutedBlock(Layer):
    def __init__(self, width: int, spec: SkipSpec, eps: float, block: Layer) -> None:
        self.width, self.spec, self.eps = width, spec, eps
        self.block = block
        init = truncated_normal(INIT_STD)
        self.router = weight((width,), (None,), init, "coefficient", fan_in=width)
        self.threshold = weight((), (), constant(0), "threshold", trained=False)

    @on_whole_rows
    def __call__(
        self, x: jax.Array, state: RoutedCache | None, ctx: Context
    ) -> tuple[jax.Array, RoutedCache | None, Aux]:
        dre = self.spec.routing
        scores = jax.lax.stop_gradient(self._scores(x))
        wanted = scores > self.threshold[...]
        if dre.force:
            wanted = jnp.full_like(wanted, dre.force == "all")
        wanted &= ctx.is_real()
        before = jnp.zeros((len(x), 1), jnp.int32) if state is None else state.admitted[:, None]
        counts = admission.running_counts(wanted, admission.budgets(dre, ctx.positions), before)
        admitted = jnp.diff(counts, axis=1, prepend=before) > 0
        report = self._report(scores, wanted, admitted, ctx)

        if dre.force == "none":
            return x, state, report
        if state is not None:
            run = functools.partial(self._cached, admitted, counts - before, ctx)
            # Devices that share the experts swap tokens, so all of them run the block or none.
            is_needed = ctx.mode.sum_over("experts", admitted.sum()) > 0
            x, state = jax.lax.cond(is_needed, run, lambda *same: same, x, state)
            return x, state, report
        if ctx.mode.fades_skipped:
            x, aux = self._fading(x, admitted, ctx)
            return x, None, aux | report
        slots = admission.slot_count(dre, x.shape[1])
        route, inner = _gathered(admitted, counts, slots, ctx)
        x, _, aux = self._sparse(x, None, route, inner)
        return x, None, aux | report

    def _scores(self, x: jax.Array) -> jax.Array:
        x = x.astype(jnp.float32)
        scale = jax.lax.rsqrt(jnp.square(x).mean(-1) + self.eps)
        return (x * self.router[...]).sum(-1) * scale

    def _sparse(
        self, x: jax.Array, cache: Any, route: routes.Route, inner: Context
    ) -> tuple[jax.Array, Any, Aux]:
        width = x.shape[-1]
        taken = routes.spread(x.reshape(-1, width), route)
        result, cache, aux = self.block(taken.reshape(len(x), -1, width), cache, inner)
        # Scored again, so that the router's backward pass reads only the admitted tokens.
        gates = _gates(self._scores(taken))[:, None]
        changes = routes.collect(result.reshape(-1, width) - taken, gates, route)
        return x + changes.reshape(x.shape), cache, aux

    def _fading(self, x: jax.Array, admitted: jax.Array, ctx: Context) -> tuple[jax.Array, Aux]:
        """The warm-up: every token runs, but a skipped one counts less, also as a key."""
        presence = jnp.where(admitted, 1, 1 - ctx.step / self.spec.routing.warmup_steps)
        result, _, aux = self.block(x, None, dataclasses.replace(ctx, key_bias=jnp.log(presence)))
        gates = presence * _gates(self._scores(x))
        return x + (gates[..., None] * (result - x)).astype(x.dtype), aux

    def _cached(
        self, admitted: jax.Array, counts: jax.Array, ctx: Context, x: jax.Array, state: RoutedCache
    ) -> tuple[jax.Array, RoutedCache]:
        length, room, added = x.shape[1], state.positions.shape[1], counts[:, -1]
        route, inner = _gathered(admitted, counts, length, ctx)

        def lengthened(cached: jax.Array) -> jax.Array:
            return jnp.pad(cached, [(0, 0), (length, 0)] + [(0, 0)] * (cached.ndim - 2))

        def newest(joined: jax.Array) -> jax.Array:
            """[B, C + T, ...] -> the C entries that end with a row's last admitted token."""
            take = functools.partial(jax.lax.dynamic_slice_in_dim, slice_size=room)
            return jax.vmap(take)(joined, added)

        positions = jnp.concatenate([state.positions, inner.positions], axis=1)
        if isinstance(state.attention, KVCache):
            indices = state.admitted[:, None] + jnp.arange(length)
            inner = dataclasses.replace(inner, key_positions=positions, cache_indices=indices)
            x, cache, _ = self._sparse(x, state.attention, route, inner)
        else:
            # This one forgets an entry for each slot, filled or not, so it is given blanks.
            inner = dataclasses.replace(inner, key_positions=lengthened(positions))
            x, cache, _ = self._sparse(x, jax.tree.map(lengthened, state.attention), route, inner)
            cache = jax.tree.map(newest, cache)
        return x, RoutedCache(cache, newest(positions), state.admitted + added)

    def _report(
        self, scores: jax.Array, wanted: jax.Array, admitted: jax.Array, ctx: Context
    ) -> Aux:
        """Every entry leads with L, and is zero but for this layer."""
        dre, real = self.spec.routing, ctx.is_real()
        here = jax.nn.one_hot(ctx.layer, self.spec.n_layer)
        if not ctx.mode.training:
            subsets = {"dre/loss_admitted": admitted, "dre/loss_skipped": ~admitted}
            return {name: here[:, None, None] * tokens for name, tokens in subsets.items()}
        real_scores = jnp.where(real, scores, jnp.nan)
        quantiles = jnp.nanquantile(real_scores, 1 - dre.fill * dre.capacity, axis=1)
        per_row = {
            "rows": real.any(1),
            "quantile": jnp.where(real.any(1), quantiles, 0),
            "admitted": ctx.row_means(admitted),
            "overflow": ctx.row_means(wanted & ~admitted),
            "gate_mean": ctx.row_means(_gates(scores)),
        }
        return {f"dre/{name}": here * values.sum() for name, values in per_row.items()}

    def init_state(self, rows: int, capacity: int, dtype: jnp.dtype) -> RoutedCache:
        cache = self.block.init_state(
            rows, admission.slot_count(self.spec.routing, capacity), dtype
        )
        return RoutedCache(cache, jnp.zeros_like(cache.segments), jnp.zeros(rows, jnp.int32))

    def state_axes(self) -> Any:
        axes: Any = self.block.state_axes(), ("rows", None), ("rows",)
        return RoutedCache(*axes)

    def flops_per_token(self, block_size: int) -> float:
        """Empty slots count too."""
        dre = self.spec.routing
        slots = admission.slot_count(dre, block_size)
        share = 0 if dre.force == "none" else slots / block_size
        return 2 * self.width + share * self.block.flops_per_token(slots)


def _gates(scores: jax.Array) -> jax.Array:
    return 2 * jax.nn.sigmoid(scores)


def _gathered(
    admitted: jax.Array, counts: jax.Array, slots: int, ctx: Context
) -> tuple[routes.Route, Context]:
    """Each row's admitted tokens in order, then its empty slots, which no real token can see."""
    rows, length = admitted.shape
    row = jnp.arange(rows)[:, None]
    places = jnp.where(admitted, row * slots + counts - 1, rows * slots)
    route = routes.Route.to(places.reshape(-1, 1), rows * slots)
    columns = jnp.minimum(route.tokens.reshape(rows, slots) - row * length, length - 1)

    def take(values: jax.Array) -> jax.Array:
        return jnp.take_along_axis(values, columns, axis=1, mode="clip")

    names = ("tokens", "positions", "starts", "segments", "seeds")
    taken = jax.tree.map(take, {name: getattr(ctx, name) for name in names})
    real = jnp.arange(slots) < counts[:, -1:]
    return route, dataclasses.replace(ctx, **taken, real=real, key_positions=taken["positions"])
