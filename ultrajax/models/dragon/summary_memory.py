"""`summary_memory`: a running summary of the earlier chunks, added to a layer's input.

Shapes: B rows, T steps, Z slots for chunks, D model width, K tokens in the trigger.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ultrajax.config.dragon import DragonConfig
from ultrajax.models.context import Aux, Context
from ultrajax.models.dragon.branch import AuxiliaryMemory, Branch, Nested
from ultrajax.models.dragon.chunks import Chunks
from ultrajax.models.dragon.steps import step_numbers
from ultrajax.models.split_rows import on_whole_rows


class Trigger(NamedTuple):
    tokens: jax.Array  # int32[B, K]: the last ones seen
    matches: jax.Array  # float32[B, 1]: within the unfinished chunk


class Summary(NamedTuple):
    value: jax.Array  # float32[B, D]
    unfinished: jax.Array  # float32[B, D]: the sum of the inputs of the unfinished chunk
    trigger: Trigger | None


class SummaryMemory(AuxiliaryMemory):
    def __init__(self, inner: Branch, config: DragonConfig) -> None:
        super().__init__(inner)
        self.config = config
        self.table = config.summary_memory
        self.trigger = self.table.write_trigger_token_ids or ()
        if self.table.write_trigger_text is not None and not self.trigger:
            raise ValueError("write_trigger_text must be encoded first: see with_encoded_trigger")

    @on_whole_rows
    def increment(self, u: jax.Array, state: Any, ctx: Context) -> tuple[jax.Array, Any, Aux]:
        memory, (before, unfinished, trigger) = state or (None, self.own_state(len(u)))
        fast_steps = self.config.fast_steps
        chunks = Chunks(step_numbers(ctx, fast_steps), self.table.chunk_tokens * fast_steps)
        sums, unfinished = chunks.sums(u, unfinished)
        writes = chunks.finished
        if trigger is not None:
            matched, trigger = self._matched(chunks, trigger, ctx)
            writes &= matched

        slots = (sums / chunks.size, writes[..., None], (chunks.index == 0)[..., None])
        by_slot = jax.tree.map(lambda array: array.swapaxes(0, 1), slots)
        summaries = jax.lax.scan(self._after_chunk, before, by_slot)[1].swapaxes(0, 1)
        added = self.table.residual_scale * chunks.newest(summaries, before, delay=1)
        increment, memory, aux = self.inner.increment((u + added).astype(u.dtype), memory, ctx)
        after = Summary(chunks.newest(summaries, before)[:, -1], unfinished, trigger)
        return (added + increment).astype(u.dtype), state and Nested(memory, after), aux

    def _after_chunk(
        self, summary: jax.Array, chunk: tuple[jax.Array, ...]
    ) -> tuple[jax.Array, jax.Array]:
        table = self.table
        mean, writes, is_first = chunk
        summary = jnp.where(is_first, 0, summary)
        share = writes.astype(jnp.float32)
        if table.surprise_gate_threshold:
            beyond = jnp.abs(mean - summary).mean(-1, keepdims=True) - table.surprise_gate_threshold
            surprise = jax.nn.relu(table.surprise_gate_sharpness * beyond)
            share *= surprise / (1 + surprise)
        written = table.state_decay * summary + table.state_update_scale * mean
        summary = (1 - share) * summary + share * written
        return summary, summary

    def _matched(self, chunks: Chunks, before: Trigger, ctx: Context) -> tuple[jax.Array, Trigger]:
        """bool[B, Z]: whether the trigger ends within each chunk."""
        fast_steps, size = self.config.fast_steps, len(self.trigger)
        tokens = jnp.concatenate([before.tokens, ctx.tokens[:, ::fast_steps]], axis=1)
        length = tokens.shape[1] - size
        ends = ctx.positions[:, ::fast_steps] >= size - 1  # so that no match spans documents
        for offset, token in enumerate(self.trigger, start=1):
            ends &= tokens[:, offset : offset + length] == min(token, 2**31 - 1)
        counts, unfinished = chunks.sums(jnp.repeat(ends, fast_steps, 1)[..., None], before.matches)
        return counts[..., 0] > 0, Trigger(tokens[:, -size:], unfinished)

    def own_state(self, rows: int) -> Summary:
        def zeros(size: int, dtype: Any = jnp.float32) -> jax.Array:
            return jnp.zeros((rows, size), dtype)

        trigger = Trigger(zeros(len(self.trigger), jnp.int32), zeros(1)) if self.trigger else None
        return Summary(zeros(self.config.n_embd), zeros(self.config.n_embd), trigger)
