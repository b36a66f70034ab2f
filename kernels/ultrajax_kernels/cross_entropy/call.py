"""The arguments of one cross-entropy call, and what a split vocabulary means for them.

A back end returns this device's share of the loss: that of the tokens whose target is among its
rows of the head. The op sums the shares.
"""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp

from ultrajax_kernels.padding import pad
from ultrajax_kernels.varying import vary_like


def soft_cap(products: jax.Array, cap: float | None) -> jax.Array:
    return products if cap is None else cap * jnp.tanh(products / cap)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Call:
    """See `cross_entropy`. The tokens lie along one axis."""

    x: jax.Array  # [N, D]
    head: jax.Array  # [V, D], this device's rows
    targets: jax.Array  # int32[N]
    weights: jax.Array  # float32[N]
    rows: int = dataclasses.field(metadata={"static": True})  # of `head`, before `padded`
    vocab_size: int = dataclasses.field(metadata={"static": True})
    vocab_axis: str | None = dataclasses.field(metadata={"static": True})
    cap: float | None = dataclasses.field(metadata={"static": True})

    @classmethod
    def flatten(
        cls,
        x: jax.Array,
        head: jax.Array,
        targets: jax.Array,
        weights: jax.Array,
        vocab_size: int,
        vocab_axis: str | None,
        cap: float | None = None,
    ) -> Self:
        """Checks the op's arguments and merges their leading axes."""
        if head.shape[1:] != x.shape[-1:] or not x.shape[:-1] == targets.shape == weights.shape:
            raise ValueError(
                "cross_entropy takes x[..., D], head[V, D], targets[...] and weights[...], not "
                f"{x.shape}, {head.shape}, {targets.shape} and {weights.shape}"
            )
        rows = head.shape[0] * (1 if vocab_axis is None else jax.lax.axis_size(vocab_axis))
        if not 0 < vocab_size <= rows:
            raise ValueError(f"vocab_size must be from 1 to head's {rows} rows, not {vocab_size}")
        targets, weights = targets.ravel().astype(jnp.int32), weights.ravel().astype(jnp.float32)
        x = x.reshape(-1, x.shape[-1])
        return vary_like(cls(x, head, targets, weights, len(head), vocab_size, vocab_axis, cap))

    def padded(self, tokens: int, rows: int, width: int) -> Self:
        """The same loss, with zeros that make the sizes multiples of these."""
        return dataclasses.replace(
            self,
            x=pad(pad(self.x, 0, tokens), 1, width),
            head=pad(pad(self.head, 0, rows), 1, width),
            targets=pad(self.targets, 0, tokens),
            weights=pad(self.weights, 0, tokens),
        )

    def first_id(self) -> jax.Array | int:
        """The token id of this device's first row of the head."""
        if self.vocab_axis is None:
            return 0
        return jax.lax.axis_index(self.vocab_axis) * self.rows

    def capped(self, products: jax.Array) -> jax.Array:
        """The logits, in float32."""
        return soft_cap(products.astype(jnp.float32), self.cap)

    def through_cap(self, errors: jax.Array, logits: jax.Array) -> jax.Array:
        """A gradient of the logits, made one of the products."""
        if self.cap is None:
            return errors
        return errors * jnp.maximum(1 - logits * logits * self.cap**-2, 0)  # 0 for the padding

    def mask_padding(self, logits: jax.Array) -> jax.Array:
        """Logits [N, V] in float32, with minus infinity for the padding."""
        real = jnp.arange(len(self.head)) < jnp.minimum(
            self.rows, self.vocab_size - self.first_id()
        )
        return jnp.where(real, logits.astype(jnp.float32), -jnp.inf)

    def local_targets(self) -> tuple[jax.Array, jax.Array]:
        """Each target's row of this device's head (0 if it has none), and whether it has one."""
        rows = self.targets - self.first_id()
        here = (rows >= 0) & (rows < self.rows) & (self.targets < self.vocab_size)
        return jnp.where(here, rows, 0), here

    def sum_over_vocab(self, value: jax.Array) -> jax.Array:
        return value if self.vocab_axis is None else jax.lax.psum(value, self.vocab_axis)

    def largest(self, logits: jax.Array) -> jax.Array:
        """Each token's largest logit on any device, [N], as a constant."""
        top = jax.lax.stop_gradient(logits).max(-1)
        return top if self.vocab_axis is None else jax.lax.pmax(top, self.vocab_axis)
