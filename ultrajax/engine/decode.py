"""The one sampler: prefill, then a loop on the devices that draws a token for every row at a time.

A row's last token is always unread: prefill reads all of a prompt but that, and each step reads
it and draws the next. Prompts are padded on the left and begin as a new document, which empties
every kind of state, so rows of unequal length need nothing more from a model.

Shapes: B rows, R prompts, T tokens in a chunk of prefill, N steps, W window, V vocabulary.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ultrajax.engine.forward import Forward
from ultrajax.engine.sampling import Sampling, sample
from ultrajax.models.base import LanguageModel
from ultrajax.models.context import Carry
from ultrajax.models.transformer.attention import Cache
from ultrajax.models.transformer.kv_cache import KVCache
from ultrajax.models.weights import Params
from ultrajax_kernels.backends import current_target
from ultrajax_kernels.dropout import fold

_SLOT_TILE = 64  # decoding attention reads whole tiles of the cache


class State(NamedTuple):
    """What stays on the devices between calls. Every leaf leads with B."""

    cache: Any
    seen: jax.Array | None = None  # bool[B, V]: the ids in each text, for a repetition penalty


class Drawn(NamedTuple):
    tokens: jax.Array  # int32[B, N]
    counts: jax.Array  # int32[B]: how many of them each row drew, a stop id included
    log_probs: jax.Array  # float32[B, N]


class Decoder:
    """Its methods can be traced; `compiled` has them jitted. B is a multiple of `row_multiple`."""

    def __init__(self, forward: Forward) -> None:
        self.forward = forward
        partitioner = forward.partitioner
        self.blueprint = blueprint = partitioner.blueprint
        # A scan copies every layer's cache. But only a loop keeps XLA from gathering many layers'
        # weights ahead, and prefill can afford the copy where it saves much compile time.
        stacked = (name for name, weight in blueprint.weights.items() if weight.layers)
        gathers = forward.mode.scan_layers and any(map(partitioner.embed_mesh_axes, stacked))
        scans = gathers or blueprint.scans_layers(current_target().platform)
        forward = forward.in_mode(
            decoding_backend="auto" if blueprint.config.fused_kernels else "xla"
        )
        self._prefilling = forward.in_mode(scan_layers=scans)
        self._stepping = forward.in_mode(scan_layers=gathers)
        self.row_bytes = functools.cache(self._row_bytes)
        """The size of one row's cache, by its capacity."""

    @functools.cached_property
    def compiled(self) -> "Programs":
        return Programs(self)

    @functools.cached_property
    def cache_specs(self) -> Any:
        shapes = jax.eval_shape(lambda: self.blueprint.init_carry(1, 1, self.forward.mode.dtype))
        specs = self.forward.partitioner.carry_specs(shapes)
        return _in_place(specs, lambda spec: jax.P(spec[0], spec[2], spec[1], spec[3]))

    def cast(self, params: Params) -> Params:
        """In the type and the shards in which steps read them, so that none has to convert them."""
        partitioner, dtype = self.forward.partitioner, self.forward.mode.dtype
        weights = self.blueprint.weights
        params = {k: v.astype(dtype) if weights[k].is_castable else v for k, v in params.items()}
        params = self.blueprint.folded(partitioner.trimmed(params))
        if partitioner.mesh.size == 1:
            return params
        # A pipeline holds its weights by layer.
        shardings = jax.tree.map(partitioner.sharding, partitioner.specs)
        return jax.lax.with_sharding_constraint(partitioner.padded(params), shardings)

    def empty(self, rows: int, capacity: int) -> Any:
        """A cache in which each row can read `capacity` tokens."""
        carry = self.blueprint.init_carry(rows, capacity, self.forward.mode.dtype)
        return _in_place(carry, lambda array: array.swapaxes(1, 2))

    def _row_bytes(self, capacity: int) -> int:
        return tree_bytes(jax.eval_shape(lambda: self.empty(1, capacity)))

    def prefill(self, params: Params, cache: Any, tokens: jax.Array, first: jax.Array) -> Any:
        """Reads tokens[B, T]. Each row's text begins at column first[B], which may lie outside."""

        def read(model: LanguageModel, carry: Carry, tokens: jax.Array, first: jax.Array) -> Carry:
            places = jnp.arange(tokens.shape[1]) - first[:, None]
            after = self._prefilling(model, tokens, carry, starts=places == 0, real=places >= 0)
            assert after.carry is not None
            return after.carry.cleared(first >= tokens.shape[1])

        rows, specs = self.forward.partitioner.rows, self.cache_specs
        return self.forward.sharded(read, (specs, rows, rows), specs)(params, cache, tokens, first)

    def step(
        self, params: Params, cache: Any, tokens: jax.Array, active: jax.Array
    ) -> tuple[jax.Array, Any]:
        """Reads tokens[B]; returns float32[B, V] and the cache. Only `active` rows stay valid."""
        rows, specs = self.forward.partitioner.rows, self.cache_specs
        run = self.forward.sharded(self._step, (specs, rows, rows), (rows, specs))
        return run(params, cache, tokens, active)

    def _step(
        self, model: LanguageModel, cache: Any, tokens: jax.Array, active: jax.Array
    ) -> tuple[jax.Array, Any]:
        cache = cache._replace(position=jnp.where(active, cache.position, 0))  # reads no keys
        features, cache, _ = self._stepping(model, tokens[:, None], cache)
        return model.logits(features[:, 0], self._stepping.mode), cache

    def decode(
        self,
        params: Params,
        state: State,
        tokens: jax.Array,
        limits: jax.Array,
        seeds: jax.Array,
        rules: Sampling,
    ) -> tuple[State, Drawn]:
        """Continues each row from its unread token, until a stop id or its limit of draws.

        tokens, limits: int32[B], the limits at most N; seeds: uint32[B, N], one for each draw.
        """

        def draw(loop: tuple[Any, ...]) -> tuple[Any, ...]:
            index, (cache, seen), tokens, drawn = loop
            active = index < drawn.counts
            logits, cache = self.step(params, cache, tokens, active)
            if seen is not None:
                seen = seen.at[jnp.arange(len(seen)), tokens].set(True)
            tokens, log_probs = sample(logits, seeds[:, index], rules, seen)
            counts = drawn.counts
            if rules.stop_ids is not None:
                stops = active & (tokens[:, None] == rules.stop_ids).any(1)
                counts = jnp.where(stops, index + 1, counts)
            log_probs = drawn.log_probs.at[:, index].set(log_probs)
            drawn = Drawn(drawn.tokens.at[:, index].set(tokens), counts, log_probs)
            return index + 1, State(cache, seen), tokens, drawn

        nothing = Drawn(jnp.zeros(seeds.shape, jnp.int32), limits, jnp.zeros(seeds.shape))
        start = jnp.int32(0), state, tokens, nothing
        _, state, _, drawn = jax.lax.while_loop(lambda s: s[0] < s[3].counts.max(), draw, start)
        return state, drawn

    def rollouts(
        self,
        params: Params,
        prompts: jax.Array,
        first: jax.Array,
        seeds: jax.Array,
        rules: Sampling = Sampling(),  # noqa: B008
        parts: int = 1,
    ) -> Drawn:
        """G samples of each prompt, as [R, G, ...], from inside a compiled training step.

        prompts: int32[R, T], which begin at the columns first[R]; seeds: uint32[R, G, N].
        The prompts are taken in `parts`, one after another, so that the cache is smaller.
        """
        extra = -len(prompts) % (self.forward.row_multiple * parts)

        def split(rows: jax.Array) -> jax.Array:
            rows = jnp.pad(rows, [(0, extra)] + [(0, 0)] * (rows.ndim - 1))
            return rows.reshape(parts, -1, *rows.shape[1:])

        run = functools.partial(self._rollouts, self.cast(params), rules)
        drawn = jax.lax.map(run, jax.tree.map(split, (prompts, first, seeds)))
        group = seeds.shape[1]
        return jax.tree.map(lambda a: a.reshape(-1, group, *a.shape[2:])[: len(prompts)], drawn)

    def _rollouts(self, params: Params, rules: Sampling, part: tuple[jax.Array, ...]) -> Drawn:
        prompts, first, seeds = part
        (rows, length), (_, group, steps) = prompts.shape, seeds.shape
        cache = self.empty(rows, length + steps + -(length + steps) % _SLOT_TILE)
        # Shifted, not shortened, so that the length stays one that the kernels take.
        cache = self.prefill(params, cache, jnp.roll(prompts, 1, axis=1), first + 1)
        seen = None
        if rules.repetition_penalty is not None:
            places = jnp.arange(rows)[:, None], prompts
            seen = jnp.zeros((rows, self.blueprint.vocab_size), bool)
            seen = seen.at[places].max(jnp.arange(length) >= first[:, None])
        state = jax.tree.map(lambda leaf: leaf.repeat(group, 0), State(cache, seen))
        tokens, limits = prompts[:, -1].repeat(group), jnp.full(rows * group, steps)
        return self.decode(params, state, tokens, limits, seeds.reshape(-1, steps), rules)[1]


class SlidingDecoder(Decoder):
    """For texts longer than a window, which is read afresh for each token.

    Every cached state would have seen a token that is now too old, so its cache is the window's
    tokens, int32[B, W].
    """

    @functools.cached_property
    def cache_specs(self) -> Any:
        return self.forward.partitioner.rows

    def empty(self, rows: int, capacity: int) -> Any:
        return jnp.zeros((rows, capacity), jnp.int32)

    def prefill(self, params: Params, cache: Any, tokens: jax.Array, first: jax.Array) -> Any:
        return jnp.concatenate([cache, tokens], axis=1)[:, tokens.shape[1] :]

    def _step(
        self, model: LanguageModel, cache: Any, tokens: jax.Array, active: jax.Array
    ) -> tuple[jax.Array, Any]:
        window = jnp.concatenate([cache[:, 1:], tokens[:, None]], axis=1)
        features = self.forward(model, window).features
        return model.logits(features[:, -1], self._stepping.mode), window


class Programs:
    """A decoder's methods, jitted. Each uses up the cache or state that it is given."""

    STEPS = 64  # at most, in one call of `decode`

    def __init__(self, decoder: Decoder) -> None:
        forward, whole = decoder.forward, decoder.forward.replicated
        cache: Any = None
        state = None
        if whole is not None:
            cache = jax.tree.map(forward.partitioner.sharding, decoder.cache_specs)
            rows: Any = forward.partitioner.sharding(forward.partitioner.rows)
            state = State(cache, rows)

        def decode(params: Params, state: State, table: jax.Array, rules: Sampling) -> Any:
            """table: uint32[4, B]. It and the result are one array each, so one transfer each."""
            tokens, limits, done = table[:3].astype(jnp.int32)
            seeds = fold(table[3, :, None], done[:, None] + jnp.arange(self.STEPS))
            state, drawn = decoder.decode(params, state, tokens, limits, seeds, rules)
            return state, jnp.concatenate([drawn.counts[:, None], drawn.tokens], axis=1)

        def insert(batch: State, new: State, sources: jax.Array) -> State:
            def merged(old: jax.Array, rows: jax.Array) -> jax.Array:
                is_new = jnp.expand_dims(sources >= 0, range(1, old.ndim))
                return jnp.where(is_new, rows[jnp.maximum(sources, 0)], old)

            return jax.tree.map(merged, batch, new)

        self.empty = forward.jit(decoder.empty, static_argnums=(0, 1), out_shardings=cache)
        self.prefill = forward.jit(decoder.prefill, donate_argnums=1, out_shardings=cache)
        self.step = forward.jit(decoder.step, donate_argnums=1, out_shardings=(whole, cache))
        self.decode = forward.jit(decode, donate_argnums=1, out_shardings=(state, whole))
        """(params, state, [token, limit, draws so far, seed], rules) -> state, [count, *tokens]."""
        self.insert = forward.jit(insert, donate_argnums=0, out_shardings=state)
        """(batch, new, int32[B]): a row of the batch becomes that row of `new`, or stays (-1)."""


def tree_bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _in_place(carry: Carry, transposed: Any) -> Carry:
    """With a `KVCache` in the place of each of training's `Cache`s."""

    def converted(node: Any) -> Any:
        is_cache = isinstance(node, Cache)
        return KVCache(transposed(node.keys), transposed(node.values)) if is_cache else node

    return jax.tree.map(converted, carry, is_leaf=lambda node: isinstance(node, Cache))
