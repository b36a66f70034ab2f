"""The part of a layer that passes information between tokens.

Shapes: B rows, T tokens, D model width.
"""

import abc
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from ultrajax.models.context import Context
from ultrajax.models.linear import Linear
from ultrajax.models.split_rows import on_whole_rows


class Mixer(nnx.Module):
    """A subclass's constructor takes the width D, and then its options by keyword."""

    stored_names = "norm", "mixer"
    """Of the norm before it, and of itself, in the names of a layer's weights."""
    splits_length = False
    """Whether it can work on a device's span of a row (see `split_rows`). It is not inherited."""
    merges_products = True
    """Whether XLA may make one product of those that share an input, and split its result."""

    @abc.abstractmethod
    def __call__(self, x: jax.Array, state: Any, ctx: Context) -> tuple[jax.Array, Any]:
        """[B, T, D] and the state before it -> [B, T, D] in the type of x, and the state after it.

        A token sees itself and earlier ones, back to the last that `ctx.starts` marks. A state of
        None stands for an empty one, and None is then returned.
        """

    def mixed(self, x: jax.Array, state: Any, ctx: Context) -> tuple[jax.Array, Any]:
        """Calls it, on whole rows unless its class has set `splits_length`."""
        run = self if vars(type(self)).get("splits_length") else on_whole_rows(self)
        return run(x, state, ctx)

    @abc.abstractmethod
    def init_state(self, rows: int, capacity: int, dtype: jnp.dtype) -> Any:
        """A pytree of zeros, [rows, ...]. One that grows makes room for `capacity` tokens."""

    def state_axes(self) -> Any:
        """The state, with each leaf's logical axes in its place. By default only rows have one."""
        shapes = jax.eval_shape(lambda: self.init_state(1, 1, jnp.dtype("float32")))
        return jax.tree.map(lambda leaf: ("rows", *[None] * (leaf.ndim - 1)), shapes)

    def flops_per_token(self, block_size: int) -> float:
        """Of the forward pass; by default those of its `Linear` layers."""
        parts = jax.tree.leaves(self, is_leaf=lambda node: isinstance(node, Linear))
        return sum(part.flops_per_token for part in parts if isinstance(part, Linear))

    def scan_flops_per_token(self) -> dict[str, float]:
        """Those of them that a recurrence does, by the name of its op."""
        return {}
