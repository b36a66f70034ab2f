"""Declaring a parameter: its shape, logical axes, role and initialiser, in one place.

Constructors allocate nothing. They leave a description where each array will go.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from ultrajax.models.initializers import Initializer
from ultrajax_kernels.dropout import fold

Params = dict[str, jax.Array]
Group = Literal[
    "embedding",
    "output_head",
    "normalization",
    "attention",
    "mamba",
    "shared_lowrank_encoder",
    "shared_lowrank_decoder",
    "residual_modules",
    "other_backbone",
]
ModuleT = TypeVar("ModuleT", bound=nnx.Module)

VOCABULARY_TILE = 128


@dataclasses.dataclass(frozen=True)
class Weight:
    """One float32 parameter."""

    shape: tuple[int, ...]
    axes: tuple[str | None, ...]
    init: Initializer
    group: Group
    decays: bool
    layers: tuple[int, ...] = ()  # the model's layers that its leading axis runs over, if any
    trained: bool = True  # otherwise the optimiser leaves it alone, and a training method sets it
    muon: bool = True  # false for a matrix that is no hidden projection: a convolution, a router
    exact: bool = False  # gathered in float32, whatever the precision, for a model that rounds it

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The vocabulary is padded with zeros to whole tiles, for speed and for even shards."""
        return tuple(
            size + -size % VOCABULARY_TILE if axis == "vocab" else size
            for size, axis in zip(self.shape, self.axes, strict=True)
        )

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def pad(self, values: jax.Array) -> jax.Array:
        """`shape` -> `stored_shape`."""
        sizes = zip(self.shape, self.stored_shape, strict=True)
        return jnp.pad(values, [(0, stored - size) for size, stored in sizes])


def weight(
    shape: tuple[int, ...],
    axes: tuple[str | None, ...],
    init: Initializer,
    group: Group,
    *,
    decays: bool,
    trained: bool = True,
    muon: bool = True,
    exact: bool = False,
) -> nnx.Param:
    keys = {"trained": trained, "muon": muon, "exact": exact}
    return nnx.Param(Weight(shape, axes, init, group, decays, (), **keys))


def stacked(layer: ModuleT, indices: Sequence[int]) -> ModuleT:
    """An independent copy for each of these layers, along a leading `layer` axis."""
    count = len(indices)

    def stack(one: Weight) -> Weight:
        def init(key: jax.Array, _: tuple[int, ...]) -> jax.Array:
            return jax.vmap(lambda key: one.init(key, one.shape))(fold(key, jnp.arange(count)))

        shape, axes = (count, *one.shape), ("layer", *one.axes)
        return dataclasses.replace(one, shape=shape, axes=axes, init=init, layers=tuple(indices))

    return jax.tree.map(stack, layer)
