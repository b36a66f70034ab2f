"""`clocked_slow_memory`: a layer that runs once per chunk, on the chunk's mean.

Shapes: B rows, T steps, Z slots for chunks, D model width.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ultrajax.config.dragon import DragonConfig
from ultrajax.models.context import Aux, Context, add_aux
from ultrajax.models.dragon.branch import AuxiliaryMemory, Branch, Nested, where_rows
from ultrajax.models.dragon.chunks import Chunks
from ultrajax.models.dragon.steps import rearranged, step_numbers
from ultrajax.models.split_rows import on_whole_rows


class Clock(NamedTuple):
    unfinished: jax.Array  # float32[B, D]: the sum of the inputs of the unfinished chunk
    newest: jax.Array  # float32[B, D]: the result for the last finished one


class SlowMemory(AuxiliaryMemory):
    def __init__(self, inner: Branch, config: DragonConfig) -> None:
        super().__init__(inner)
        self.config = config
        self.size = config.clocked_slow_memory.chunk_tokens * config.fast_steps

    @on_whole_rows
    def increment(self, u: jax.Array, state: Any, ctx: Context) -> tuple[jax.Array, Any, Aux]:
        memory, clock = state or (None, self.own_state(len(u)))
        chunks = Chunks(step_numbers(ctx, self.config.fast_steps), self.size)
        sums, unfinished = chunks.sums(u, clock.unfinished)
        slow = dataclasses.replace(
            rearranged(ctx, chunks.at_ends),
            positions=chunks.index,
            starts=None if ctx.starts is None else chunks.index == 0,
            real=chunks.at_ends(ctx.is_real()) & chunks.finished,
        )
        results, memory, aux = self._run((sums / self.size).astype(u.dtype), memory, slow, chunks)
        newest = chunks.newest(results, clock.newest)
        increment = (self.config.clocked_slow_memory.residual_scale * newest).astype(u.dtype)
        return increment, state and Nested(memory, Clock(unfinished, newest[:, -1])), aux

    def _run(
        self, means: jax.Array, memory: Any, ctx: Context, chunks: Chunks
    ) -> tuple[jax.Array, Any, Aux]:
        """The plain layer on means[B, Z, D]. Empty slots must not change the memory.

        Those between documents do write to it, but the next document's first chunk clears it.
        """

        def run(slots: slice, memory: Any) -> tuple[jax.Array, Any, Aux]:
            x = means[:, slots]
            x, memory, aux = self.inner(x, memory, rearranged(ctx, lambda a: a[:, slots]))
            share = x.shape[1] / chunks.steps.shape[1]  # auxiliary outputs are per-step means
            return x, memory, {name: share * value for name, value in aux.items()}

        whole, rest = divmod(chunks.steps.shape[1], self.size)
        if memory is None or not rest:
            results, memory, aux = run(slice(None), memory)
        else:
            results, memory, aux = (
                run(slice(whole), memory) if whole else (means[:, :0], memory, {})
            )
            last, after, more = run(slice(whole, None), memory)
            results, aux = jnp.concatenate([results, last], axis=1), add_aux(aux, more)
            memory = where_rows(chunks.finished[:, -1], after, memory)
        if ctx.starts is not None:
            is_new = chunks.steps[:, -1] + 1 < self.size
            memory = where_rows(is_new, jax.tree.map(jnp.zeros_like, memory), memory)
        return results, memory, aux

    def own_state(self, rows: int) -> Clock:
        return Clock(*(jnp.zeros((rows, self.config.n_embd), jnp.float32) for _ in Clock._fields))

    def flops_per_token(self, block_size: int) -> float:
        return self.inner.flops_per_token(math.ceil(block_size / self.size)) / self.size
