"""The arguments of one attention call, and the masks that they define for every back end."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ultrajax_kernels import dropout
from ultrajax_kernels.shapes import require_shape

_DISTANCE_BITS = 22  # of a dropout element; the other 10 hold the head


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Call:
    """See `attention`. Arguments that only a window or dropout reads are None without it."""

    q: jax.Array
    k: jax.Array
    v: jax.Array
    scale: float = dataclasses.field(metadata={"static": True})
    q_segments: jax.Array | None = None
    k_segments: jax.Array | None = None
    q_positions: jax.Array | None = None
    k_positions: jax.Array | None = None
    key_bias: jax.Array | None = None
    dropout_seeds: jax.Array | None = None
    first_head: ArrayLike | None = 0
    window: int | None = dataclasses.field(default=None, metadata={"static": True})
    dropout_rate: float = dataclasses.field(default=0.0, metadata={"static": True})
    deterministic: bool = dataclasses.field(default=False, metadata={"static": True})

    @classmethod
    def of(
        cls, q: jax.Array, k: jax.Array, v: jax.Array, scale: float | None = None, **options: Any
    ) -> "Call":
        """Checked, and without the arguments that nothing reads, which so rule out no back end."""
        call = cls(q, k, v, q.shape[-1] ** -0.5 if scale is None else float(scale), **options)
        if call.window is None:
            call = dataclasses.replace(call, q_positions=None, k_positions=None)
        if not call.dropout_rate:
            call = dataclasses.replace(call, dropout_seeds=None, first_head=None)
        call.check()
        return call

    def check(self) -> None:
        """Raises ValueError unless the arguments fit one another."""
        q, k, v = self.q, self.k, self.v
        shapes = f"q is {q.shape}, k {k.shape} and v {v.shape}"
        if q.ndim != 4 or k.ndim != 4 or k.shape != v.shape or q.shape[::3] != k.shape[::3]:
            raise ValueError(f"attention takes q[B, Tq, H, h] and k, v[B, Tk, G, h], but {shapes}")
        if q.shape[1] > k.shape[1] or q.shape[2] % k.shape[2]:
            raise ValueError(f"attention needs Tq <= Tk and H a multiple of G, but {shapes}")
        if not q.dtype == k.dtype == v.dtype:
            raise ValueError(f"q, k and v differ in dtype: {q.dtype}, {k.dtype} and {v.dtype}")
        for name in ("segments", "positions"):
            if (getattr(self, f"q_{name}") is None) != (getattr(self, f"k_{name}") is None):
                raise ValueError(f"q_{name} and k_{name} must be given together")
        for names, shape in ((PER_QUERY, q.shape[:2]), (PER_KEY, k.shape[:2])):
            for name in names:
                require_shape(name, getattr(self, name), shape)
        if self.window is not None and self.window < 1:
            raise ValueError(f"window must be at least 1, not {self.window}")
        if self.dropout_rate and self.dropout_seeds is None:
            raise ValueError("a dropout_rate above 0 needs dropout_seeds")

    def distances(self) -> jax.Array:
        """int32[Tq, Tk]: how many places each key lies before each query."""
        queries, keys = self.q.shape[1], self.k.shape[1]
        return jnp.arange(keys - queries, keys)[:, None] - jnp.arange(keys)

    def visible(self, distances: jax.Array) -> jax.Array:
        """bool[B or 1, Tq, Tk]: the keys that each query sees."""
        mask = distances[None] >= 0
        if self.q_segments is not None and self.k_segments is not None:
            mask &= self.q_segments[:, :, None] == self.k_segments[:, None]
        if self.window is None:
            return mask
        if self.q_positions is not None and self.k_positions is not None:
            distances = self.q_positions[:, :, None] - self.k_positions[:, None]
        return mask & (distances < self.window)

    def kept(self, distances: jax.Array) -> jax.Array:
        """bool[B, H, Tq, Tk]: the probabilities that survive dropout."""
        assert self.dropout_seeds is not None and self.first_head is not None
        heads = jnp.arange(self.q.shape[2])[:, None, None] + self.first_head
        elements = dropout_elements(heads, distances)
        return dropout.keep(self.dropout_seeds[:, None, :, None], elements, self.dropout_rate)


PER_QUERY = ("q_segments", "q_positions", "dropout_seeds")
PER_KEY = ("k_segments", "k_positions", "key_bias")


def dropout_elements(heads: jax.Array, distances: jax.Array) -> jax.Array:
    """The element index of a probability, which does not depend on how long the key cache is."""
    return (heads << _DISTANCE_BITS) + distances
