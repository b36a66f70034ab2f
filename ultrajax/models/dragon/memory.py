"""What a Dragon block reads from the earlier tokens: linear attention, or a Mamba mixer.

Shapes: B rows, T tokens, D model width, H heads, N neurons per head.
"""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ultrajax.config.dragon import DragonConfig
from ultrajax.config.mamba_mixer import LINEAR_ATTENTION
from ultrajax.models.context import Context, Mode
from ultrajax.models.from_config import mamba_spec
from ultrajax.models.linear import NeuronProducts
from ultrajax.models.mamba.build import build_mamba
from ultrajax.models.split_rows import decayed_state, is_split
from ultrajax.models.weights import redeclared
from ultrajax_kernels.dragon.memory import read_keys
from ultrajax_kernels.dragon.neurons import position_code
from ultrajax_kernels.phases import turn_fractions

_POSITION_BASE = 65536.0


class Memory(nnx.Module):
    @abc.abstractmethod
    def __call__(
        self, u: jax.Array, products: NeuronProducts, state: Any, ctx: Context
    ) -> tuple[jax.Array, Any]:
        """u[B, T, D] -> the reads, [B, H or 1, T, D], and the new state."""

    @abc.abstractmethod
    def from_activity(
        self, u: jax.Array, r: jax.Array, state: Any, ctx: Context
    ) -> tuple[jax.Array, Any]:
        """The same, for a caller that has the neurons' activity r[B, H, T, N] at hand."""

    @abc.abstractmethod
    def init_state(self, rows: int, neurons: int) -> Any: ...

    @abc.abstractmethod
    def state_axes(self) -> Any: ...

    @abc.abstractmethod
    def flops_per_token(self, block_size: int, neurons: int) -> float: ...


class LinearAttention(Memory):
    """The state is float32[B, H, N, D]; under `pope`, [B, H, 2, N, D] for cosines and sines."""

    def __init__(self, config: DragonConfig, threshold: float) -> None:
        self.config = config
        self.threshold = threshold
        self.code = config.rotary_embedding

    def __call__(
        self, u: jax.Array, products: NeuronProducts, state: jax.Array | None, ctx: Context
    ) -> tuple[jax.Array, jax.Array | None]:
        if _is_decoding_step(ctx, state):
            return self.from_activity(u, products.activity(u, self.threshold), state, ctx)
        read = functools.partial(
            products.read,
            u,
            code=self.code,
            positions=ctx.positions,
            fractions=self.fractions(products.neurons, ctx.mode),
            threshold=self.threshold,
            backend=self.config.backend("dragon"),
        )
        return self._read(read, products.heads, products.neurons, state, ctx)

    def from_activity(
        self, u: jax.Array, r: jax.Array, state: jax.Array | None, ctx: Context
    ) -> tuple[jax.Array, jax.Array | None]:
        keys = position_code(r, self.code, ctx.positions, self.fractions(r.shape[3], ctx.mode))
        read = _one_token if _is_decoding_step(ctx, state) else read_keys
        return self._read(functools.partial(read, keys, u), r.shape[1], r.shape[3], state, ctx)

    def _read(
        self,
        read: Callable[..., Any],
        heads: int,
        neurons: int,
        state: jax.Array | None,
        ctx: Context,
    ) -> tuple[jax.Array, jax.Array | None]:
        rows, length = ctx.tokens.shape
        log_decay, width = self.log_decay(heads, ctx.mode), self.config.n_embd
        chunk_size = length if self.config.dense_scores else self.config.block_size
        read = functools.partial(
            read, log_decay=log_decay, starts=ctx.starts, chunk_size=chunk_size
        )
        before = None if state is None else state.reshape(rows, heads, -1, width)
        if is_split(ctx.mode):
            keys = neurons * (2 if self.code == "pope" else 1)
            _, own = read(state=jnp.zeros((rows, heads, keys, width), jnp.float32))
            decay = jnp.ones(1) if log_decay is None else jnp.exp(length * log_decay)
            before = decayed_state(own, decay[None, :, None, None], ctx)
        reads, after = read(state=before)
        state = None if state is None else after.reshape(state.shape)
        return ctx.mode.sum_over("neurons", reads), state

    def fractions(self, neurons: int, mode: Mode) -> jax.Array | None:
        """The frequencies of this device's neurons: one per pair under `rope`."""
        if self.code == "alibi":
            return None
        stride, total = 2 if self.code == "rope" else 1, self.config.neurons_per_head
        table = turn_fractions(_POSITION_BASE ** -(np.arange(0, total, stride) / total))
        count = neurons // stride
        return jax.lax.dynamic_slice_in_dim(table, mode.first_index("neurons", count), count)

    def log_decay(self, heads: int, mode: Mode) -> jax.Array | None:
        """ALiBi's slopes as log decays, for this device's heads."""
        if self.code != "alibi":
            return None
        total = self.config.n_head
        slopes = self.config.alibi_slopes or [2 ** (-8 * (h + 1) / total) for h in range(total)]
        table = -np.array(slopes, np.float32)
        return jax.lax.dynamic_slice_in_dim(table, mode.first_index("neuron_heads", heads), heads)

    def init_state(self, rows: int, neurons: int) -> jax.Array:
        config = self.config
        parts = (2,) if self.code == "pope" else ()
        shape = (rows, config.n_head, *parts, neurons, config.n_embd)
        return jnp.zeros(shape, jnp.float32)

    def state_axes(self) -> tuple[str | None, ...]:
        parts = (None,) if self.code == "pope" else ()
        return "rows", "neuron_heads", *parts, "neurons", None

    def flops_per_token(self, block_size: int, neurons: int) -> float:
        """The cheaper of the quadratic and the recurrent form, whichever form runs."""
        config = self.config
        keys = config.n_head * neurons * (2 if self.code == "pope" else 1)
        return min(block_size * (keys + config.n_head * config.n_embd), 4 * keys * config.n_embd)


class MixerMemory(Memory):
    """One read for all heads. Every device holds the whole mixer."""

    def __init__(self, config: DragonConfig) -> None:
        mixer = build_mamba(config.n_embd, mamba_spec(config, axis=None))
        # Here its output is a read, which the block's own matrices gate and decode.
        self.mixer = redeclared(mixer, writes_residual=False, muon=False)

    def __call__(
        self, u: jax.Array, products: NeuronProducts, state: Any, ctx: Context
    ) -> tuple[jax.Array, Any]:
        return self._read(u, state, ctx)

    def from_activity(
        self, u: jax.Array, r: jax.Array, state: Any, ctx: Context
    ) -> tuple[jax.Array, Any]:
        return self._read(u, state, ctx)

    def _read(self, u: jax.Array, state: Any, ctx: Context) -> tuple[jax.Array, Any]:
        read, state = self.mixer(u, state, ctx)
        return read[:, None], state

    def init_state(self, rows: int, neurons: int) -> Any:
        return self.mixer.init_state(rows, 0, jnp.dtype("float32"))

    def state_axes(self) -> Any:
        return self.mixer.state_axes()

    def flops_per_token(self, block_size: int, neurons: int) -> float:
        return self.mixer.flops_per_token(block_size)


def _is_decoding_step(ctx: Context, state: jax.Array | None) -> bool:
    is_single = ctx.tokens.shape[1] == 1 and ctx.starts is None
    return is_single and state is not None and ctx.mode.decoding_backend is not None


def _one_token(
    keys: jax.Array, values: jax.Array, *, log_decay: Any, state: Any, **_: Any
) -> tuple[jax.Array, jax.Array]:
    """`read_keys` without its products, for which XLA would transpose the whole state."""
    rows, heads, count, width = state.shape
    # With rows and heads as one axis, the state keeps its layout, and is updated in place.
    keys, before = keys.reshape(-1, count, 1).astype(jnp.float32), state.reshape(-1, count, width)
    after = before + keys * values.astype(jnp.float32).repeat(heads, 0)
    if log_decay is not None:
        after *= jnp.tile(jnp.exp(log_decay), rows)[:, None, None]
    return (keys * before).sum(1).reshape(rows, heads, 1, width), after.reshape(state.shape)


def is_linear_memory(axes: Sequence[str | None]) -> bool:
    """Whether a leaf of a state, given by its logical axes, is that of `LinearAttention`."""
    return tuple(axes[-2:]) == ("neurons", None)


def build_memory(config: DragonConfig, threshold: float) -> Memory:
    if config.memory_system == LINEAR_ATTENTION:
        return LinearAttention(config, threshold)
    return MixerMemory(config)
