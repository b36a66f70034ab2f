"""Gathers each pipeline stage's layers from the stacked weights, whose layout is fixed."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ultrajax.models.weights import Params
from ultrajax.parallel.mesh import STAGE_AXIS
from ultrajax.parallel.sharding import Partitioner


class StageWeights(NamedTuple):
    shared: Params  # weights outside the stacks: embeddings, the head, Dragon's block
    chunks: list[Params]  # for each of the stage's groups, its layers and perhaps some padding

    def of_chunk(self, chunk: int) -> Params:
        return self.shared | self.chunks[chunk]

    def plus(self, chunk: int, grads: Params) -> "StageWeights":
        """Adds gradients of any of the weights that `of_chunk` gives."""

        def add(sums: Params) -> Params:
            return sums | {name: sums[name] + grads[name] for name in sums if name in grads}

        chunks = [add(sums) if index == chunk else sums for index, sums in enumerate(self.chunks)]
        return StageWeights(add(self.shared), chunks)


def stage_weights(partitioner: Partitioner, params: Params) -> StageWeights:
    """Runs on each device, once in a step. Its transpose sends the gradients back."""
    stages = partitioner.stages
    held = StageWeights({}, [{} for _ in partitioner.groups[::stages]])
    for name in filter(params.__contains__, partitioner.blueprint.weights):
        part, weight = params[name], partitioner.blueprint.weights[name]
        axis = (
            weight.axes.index("embed") if STAGE_AXIS in partitioner.embed_mesh_axes(name) else None
        )
        if not weight.layers:
            if axis is not None:
                part = jax.lax.all_gather(part, STAGE_AXIS, axis=axis, tiled=True)
            held.shared[name] = part
        elif partitioner.is_sharded_by_layer(weight):
            held.chunks[0][name] = part
        else:
            for chunk, own in enumerate(held.chunks):
                groups = partitioner.groups[chunk * stages : (chunk + 1) * stages]
                own[name] = _layers_of_stage(part, _slots(weight.layers, groups), axis)
    return held


def _slots(layers: tuple[int, ...], groups: tuple[range, ...]) -> np.ndarray:
    """int[stages, most layers]: where in a stack each stage's layers are, padded with the next."""
    first, last = np.searchsorted(layers, [(group.start, group.stop) for group in groups]).T
    return np.minimum(first[:, None] + np.arange((last - first).max()), len(layers) - 1)


def _layers_of_stage(part: jax.Array, slots: np.ndarray, sharded_axis: int | None) -> jax.Array:
    if len(slots) == 1 or not slots.size:
        return part[slots[0]]
    if sharded_axis is None:
        return part[jnp.asarray(slots)[jax.lax.axis_index(STAGE_AXIS)]]
    return jax.lax.all_to_all(part[slots.ravel()], STAGE_AXIS, 0, sharded_axis, tiled=True)
