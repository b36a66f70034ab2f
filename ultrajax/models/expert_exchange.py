"""Expert parallelism: the devices of a group each hold some of the experts, and swap tokens.

Each gathers the group's tokens, runs its own experts on those that chose them, and the sums are
scattered back. So shapes and traffic are fixed, and no token is dropped however uneven the loads.
Among P devices a token travels P - 1 times, where an all-to-all would send about one copy for each
of its k experts.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from ultrajax.models.context import Mode

ROOM = 1.5  # even shares of the visits that a device takes in one pass


def across_devices(
    experts: Callable[[jax.Array, jax.Array, jax.Array, int | None], jax.Array],
    x: jax.Array,
    choices: jax.Array,
    weights: jax.Array,
    own: int,
    mode: Mode,
) -> jax.Array:
    """`experts(x, choices, weights, visits_per_pass)` is the op on this device's `own` experts.

    x: [B, T, D]; choices, weights: [B, T, k].
    """
    mesh_axis = mode.split_axes.get("experts")
    if mesh_axis is None:
        return experts(x, choices, weights, None)
    visits_per_pass = math.ceil(ROOM * choices.size)
    x, choices, weights = jax.lax.all_gather((x, choices, weights), mesh_axis, tiled=True)
    choices -= mode.first_index("experts", own)
    choices = jnp.where((choices >= 0) & (choices < own), choices, own)
    y = experts(x, choices, weights, visits_per_pass)
    return jax.lax.psum_scatter(y, mesh_axis, tiled=True)
