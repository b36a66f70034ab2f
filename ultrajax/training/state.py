"""Everything on the device that one step hands to the next, and its names in a checkpoint."""

import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ultrajax.models.context import Carry
from ultrajax.models.rounding import stochastic_round
from ultrajax.models.weights import Params
from ultrajax.optim.optimizer import Moments
from ultrajax.parallel.sharding import Partitioner
from ultrajax_kernels import dropout


class LossScale(NamedTuple):
    """Keeps float16 gradients in range: halved on overflow, doubled after a calm stretch."""

    value: jax.Array
    calm_steps: jax.Array

    @classmethod
    def initial(cls) -> "LossScale":
        return cls(jnp.float32(2**15), jnp.int32(0))

    def adjusted(self, finite: jax.Array, growth_interval: int = 2000) -> "LossScale":
        calm_steps = jnp.where(finite, self.calm_steps + 1, 0)
        grows = calm_steps >= growth_interval
        value = self.value * jnp.where(finite, jnp.where(grows, 2.0, 1.0), 0.5)
        return LossScale(jnp.clip(value, 1, 2**24), jnp.where(grows, 0, calm_steps))


class TrainState(NamedTuple):
    step: jax.Array  # int32: steps taken, skipped ones included
    seed: jax.Array  # uint32[2]; an array, so that another seed needs no new compilation
    params: Params
    optimizer: Moments
    loss_scale: LossScale
    skipped_steps: jax.Array
    skipped_in_a_row: jax.Array
    carry: Carry | None  # of every row, if state persists across steps
    methods: dict[str, Any]  # each training method's own state, by its name


def state_shardings(shapes: TrainState, partitioner: Partitioner, offload: bool) -> TrainState:
    """An array that is filed under a weight's name, and has its shape, is cut as that weight is."""
    weights = partitioner.blueprint.weights

    def sharding(path: jax.tree_util.KeyPath, leaf: Any) -> jax.NamedSharding:
        for name in (getattr(key, "key", None) for key in path):
            if name in weights and leaf.shape == weights[name].stored_shape:
                cut = partitioner.sharding(partitioner.specs[name])
                on_host = offload and path[0].name == "optimizer"
                return cut.with_memory_kind("pinned_host") if on_host else cut
        return partitioner.sharding(jax.P())

    shardings = jax.tree.map_with_path(sharding, shapes)
    if shapes.carry is None:
        return shardings
    return shardings._replace(
        carry=jax.tree.map(partitioner.sharding, partitioner.carry_specs(shapes.carry))
    )


def rounded_like(updated: TrainState, state: TrainState) -> TrainState:
    """Back to bfloat16 where `state` has it. Each array and step draws its own rounding."""
    seed, before = dropout.fold(state.seed[0], state.seed[1], state.step), to_arrays(state)

    def rounded(name: str, array: jax.Array) -> jax.Array:
        if before[name].dtype != jnp.bfloat16 or array.dtype == jnp.bfloat16:
            return array
        return stochastic_round(array, dropout.fold(seed, zlib.crc32(name.encode())))

    return from_arrays({k: rounded(k, v) for k, v in to_arrays(updated).items()}, updated)


def to_arrays(state: TrainState) -> dict[str, Any]:
    """Names such as `params/embedding` and `optimizer/adam/mu/embedding`."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for path, leaf in jax.tree.leaves_with_path(state)
    }


def from_arrays(arrays: Mapping[str, jax.Array], like: TrainState) -> TrainState:
    return jax.tree.unflatten(jax.tree.structure(like), [arrays[name] for name in to_arrays(like)])
