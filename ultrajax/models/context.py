"""What a layer is given besides its activations, and what a model carries between calls.

Shapes: B rows, T tokens in this call.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax.core import FrozenDict

from ultrajax_kernels import dropout

Aux = dict[str, jax.Array]
"""A layer's side results, each a sum over rows. Layers add up; "loss" joins the objective.

Devices that share a row each give the whole row's value, but count only their own tokens.
Outside training, a float32[layers, B, T] marks tokens whose mean loss validation is to report.
"""

ACTIVATION_SQUARES = "activation_squares"
"""The key in `Aux` of float32[layers]: the mean square of each layer's output."""


@dataclasses.dataclass(frozen=True)
class Mode:
    """The choices that are fixed when a program is compiled."""

    dtype: jnp.dtype
    training: bool = False
    scan_layers: bool = False
    recompute: str = "none"  # or "selective" or "full"
    deterministic: bool = False
    eight_bits: bool = False
    """Weight products take eight bits where that pays; see `models/eight_bit.py`."""
    split_axes: Mapping[str, str] = FrozenDict()
    """Logical axis -> mesh axis, for those of which this device holds one shard."""
    rederive_weights: bool = False
    """What a layer makes of its weights (gathers, casts) is made again in the backward pass."""
    prefetches: bool = False
    """Under FSDP, scanned layers gather their weights one layer ahead, in both passes."""
    first_layer: int = 0
    """The layer at which this device's stacked weights begin, in a pipeline."""
    fades_skipped: bool = False
    """A routed block still runs on every token, as in its warm-up."""
    keeps_state_form: bool = False
    """A state comes back in the form that `init_carry` gives it, also outside training."""
    decoding_backend: str | None = None
    """If set, unrolled layers multiply by `decode_linear`: no copy of a weight, and no gradient."""
    probe: "Callable[[jax.Array, Context], Aux] | None" = None
    """Turns a layer's hidden units into auxiliary outputs, in layers that offer theirs."""
    measured_layers: int = 0
    """The model's number of layers, if they are to report `ACTIVATION_SQUARES`."""

    def sum_over(self, axis: str | None, x: jax.Array) -> jax.Array:
        """Completes a sum along a logical axis, of which `x` covers this device's shard."""
        return self.reduce_over([axis], jax.lax.psum, x)

    def reduce_over(
        self, axes: Sequence[str | None], collective: Callable[..., jax.Array], x: jax.Array
    ) -> jax.Array:
        """The same along several axes, for `jax.lax.psum`, `pmean` or `pmax`."""
        mesh_axes = {mesh_axis for axis, mesh_axis in self.split_axes.items() if axis in axes}
        return collective(x, tuple(sorted(mesh_axes))) if mesh_axes else x

    def shards(self, axis: str) -> int:
        """How many devices share a logical axis."""
        return jax.lax.axis_size(self.split_axes[axis]) if axis in self.split_axes else 1

    def first_index(self, axis: str, local_size: int) -> jax.Array | int:
        """Where this device's shard of a logical axis begins."""
        if axis not in self.split_axes:
            return 0
        return jax.lax.axis_index(self.split_axes[axis]) * local_size


class Carry(NamedTuple):
    """A model's memory of each row. Every leaf leads with B, and all zeros is the empty memory."""

    position: jax.Array  # int32[B]: of the next token, within its document
    documents: jax.Array  # int32[B]: document starts seen so far
    layers: tuple[Any, ...]  # one pytree per layer

    def cleared(self, rows: jax.Array) -> "Carry":
        """Empties the rows where `rows` (bool[B]) is set."""
        return jax.tree.map(
            lambda leaf: jnp.where(rows.reshape(-1, *[1] * (leaf.ndim - 1)), 0, leaf).astype(
                leaf.dtype
            ),
            self,
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Context:
    tokens: jax.Array  # int32[B, T]
    positions: jax.Array  # int32[B or 1, T]
    starts: jax.Array | None  # bool[B, T]: nothing earlier may reach this token or later ones
    segments: jax.Array | None  # int32[B, T], from 1; None if a row is one fresh document
    seeds: jax.Array | None  # uint32[B, T]; None turns dropout off
    step: jax.Array | int
    layer: jax.Array | int
    mode: Mode = dataclasses.field(metadata={"static": True})
    real: jax.Array | None = None  # bool[B, T]: not the padding that ends a row; None if all are
    key_positions: jax.Array | None = None  # int32[B, keys], where a router has left gaps
    cache_indices: jax.Array | None = None  # int32[B, T]: with gaps, the tokens cached before each
    key_bias: jax.Array | None = None  # float32[B, T], for the attention of later tokens

    @classmethod
    def of(
        cls,
        tokens: jax.Array,
        mode: Mode,
        *,
        carry: Carry | None = None,
        starts: jax.Array | None = None,
        seeds: jax.Array | None = None,
        step: jax.Array | int = 0,
    ) -> "Context":
        """The context of `tokens` when they follow `carry`."""
        columns = jnp.arange(tokens.shape[1], dtype=jnp.int32)[None]
        origin = jnp.zeros((1, 1), jnp.int32) if carry is None else -carry.position[:, None]
        segments = None
        if carry is not None or starts is not None:
            earlier = 0 if carry is None else carry.documents[:, None]
            segments = jnp.ones(tokens.shape, jnp.int32) + earlier
            if starts is not None:
                segments += jnp.cumsum(starts, axis=1, dtype=jnp.int32)
                origin = jax.lax.cummax(jnp.where(starts, columns, origin), axis=1)
        return cls(tokens, columns - origin, starts, segments, seeds, step, -1, mode)

    def carry_after(self, layers: tuple[Any, ...]) -> Carry:
        assert self.segments is not None
        return Carry(self.positions[:, -1] + 1, self.segments[:, -1] - 1, layers)

    def at_layer(self, layer: jax.Array | int) -> "Context":
        return dataclasses.replace(self, layer=layer)

    def is_real(self) -> jax.Array:
        return jnp.ones(self.tokens.shape, bool) if self.real is None else self.real

    def row_means(self, values: jax.Array) -> jax.Array:
        """[B, T, ...] -> float32[B, ...], over the real tokens; 0 for a row that has none."""
        real = jnp.expand_dims(self.is_real(), range(2, values.ndim))
        total = self.mode.sum_over("length", jnp.where(real, values, 0).sum(1, jnp.float32))
        return total / jnp.maximum(self.mode.sum_over("length", real.sum(1)), 1)

    def dropout_seeds(self, site: int) -> jax.Array | None:
        """uint32[B, T] for one of this layer's dropout sites."""
        return None if self.seeds is None else dropout.fold(self.seeds, self.layer + 1, site)

    def dropout(self, x: jax.Array, rate: float, site: int) -> jax.Array:
        """x: [B, T, ...]."""
        seeds = self.dropout_seeds(site) if rate else None
        return x if seeds is None else dropout.dropout(x, seeds, rate)


def add_aux(first: Aux, second: Aux) -> Aux:
    return first | {name: first.get(name, 0) + value for name, value in second.items()}
