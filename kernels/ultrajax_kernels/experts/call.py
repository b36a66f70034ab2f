"""The arguments of one `experts` call, and the sorting of its tokens by expert."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from ultrajax_kernels import routes
from ultrajax_kernels.float8.emulation import emulated_product


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Call:
    """See `experts`. The tokens lie along one axis, and the matrices have x's dtype."""

    x: jax.Array  # [N, D]
    choices: jax.Array  # int32[N, k]
    weights: jax.Array  # float32[N, k]
    gate: jax.Array | None  # [E, D, F]
    up: jax.Array  # [E, D, F]
    down: jax.Array  # [E, F, D]
    activation: Callable[[jax.Array], jax.Array] = dataclasses.field(metadata={"static": True})
    most_visits: int = dataclasses.field(metadata={"static": True})  # choices below E, in a pass
    float8: bool = dataclasses.field(metadata={"static": True})

    def feed_forward(
        self, x: jax.Array, product: Callable[[jax.Array, jax.Array], jax.Array]
    ) -> jax.Array:
        """`product(rows, matrices)` multiplies each row by the matrix of its expert."""
        if self.float8:
            product = functools.partial(emulated_product, product)
        if self.gate is None:
            return product(self.activation(product(x, self.up)), self.down)
        hidden = self.activation(product(x, self.gate)) * product(x, self.up)
        return product(hidden, self.down)

    def sorted_by_expert(
        self, tile: int, least_tiles: int = 0
    ) -> tuple[routes.Route, jax.Array, jax.Array]:
        """A slot for each visit; int32[E + 1] bounds; and each expert's visits, int32[E].

        Expert e owns the tiles of slots from bounds[e] up to bounds[e + 1], and fills them in the
        order of the tokens.
        """
        count, choices = len(self.up), self.choices
        tiles = self.most_visits // tile + count
        if not least_tiles:
            tiles = min(tiles, self.most_visits)
        own = (choices[..., None] == jnp.arange(count)).sum(1, jnp.int32)  # [N, E]
        so_far = jnp.cumsum(own, axis=0)
        owned = jnp.maximum((so_far[-1] + tile - 1) // tile, least_tiles)
        bounds = jnp.cumulative_sum(owned, include_initial=True)
        firsts = jnp.take_along_axis(bounds[:-1] * tile + so_far - own, choices, 1, mode="clip")
        repeats = jnp.tril(choices[..., None] == choices[:, None], -1).sum(-1, jnp.int32)
        slots = jnp.where(choices < count, firsts + repeats, tiles * tile)
        return routes.Route.to(slots, tiles * tile), bounds, so_far[-1]


def owners(bounds: jax.Array, tiles: int) -> jax.Array:
    """int32[tiles]: the expert of each tile. The last one takes those that nobody uses."""
    return (jnp.arange(tiles)[:, None] >= bounds[1:-1]).sum(1, dtype=jnp.int32)
