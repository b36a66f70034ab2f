"""Declaring a parameter: all that optimisers, sharding and exports need to know of it.

Constructors allocate nothing. They leave a `Weight` where each array will go.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from ultrajax.config.methods import RateTarget
from ultrajax.models.initializers import Initializer
from ultrajax_kernels.dropout import fold

Params = dict[str, jax.Array]
Role = Literal[
    "embedding",  # a table of rows to look up, [ids, D]
    "head",  # [V, D]
    "projection",  # a hidden matrix, [..., inputs, outputs]
    "router",  # a narrow matrix whose outputs choose or weigh, [inputs, outputs]
    "convolution",  # [taps, channels]
    "gain",
    "bias",
    "coefficient",  # anything else that acts element by element, such as a decay rate
    "threshold",  # of a router, moved by a training method
    "choice_bias",  # of a router's experts, likewise
]
MupKind = Literal[
    "input",  # its fan-in does not grow with the model's width
    "hidden",  # its fan-in and its outputs both do
    "readout",  # only its fan-in does
]
ModuleT = TypeVar("ModuleT", bound=nnx.Module)

VOCABULARY_TILE = 128


@dataclasses.dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...]
    axes: tuple[str | None, ...]
    """Logical names, which `parallel/sharding.py` maps to the mesh."""
    init: Initializer
    role: Role
    fan_in: int
    """How many inputs are summed into each output."""
    group: RateTarget = "other_backbone"
    """Its target in `training.module_lr_scales`."""
    dtype: jnp.dtype = jnp.dtype("float32")  # noqa: RUF009
    trained: bool = True
    """If false, the optimiser keeps no state for it and leaves it alone."""
    frozen: bool = False
    """Not trained, and moved by no training method either: a run stores it once."""
    writes_residual: bool = False
    """It belongs to a branch's last projection, whose output joins the residual stream."""
    muon: bool = True
    """If false, Muon leaves this projection to AdamW unless the config names it."""
    heads: int = 1
    """Above 1, its first axis runs over the heads of one projection."""
    exact: bool = False
    """Never cast on its way to the model, which rounds it in its own manner."""
    layers: tuple[int, ...] = ()
    """The model's layers that its leading axis runs over, if it is stacked."""
    mup: MupKind | None = None
    """Set where the role would give the wrong `mup_kind`."""
    init_follows_fan_in: bool = False
    """Its initial values already give outputs of one size at any fan-in."""

    @property
    def mup_kind(self) -> MupKind:
        by_role: MupKind = "hidden" if self.role == "projection" else "readout"
        sums_width = self.fan_in > 1 and self.role != "convolution"
        return self.mup or (by_role if sums_width else "input")

    @property
    def is_matrix(self) -> bool:
        """Only `models/linear.py` reads these."""
        return self.is_table or self.role in ("projection", "router")

    @property
    def is_table(self) -> bool:
        return self.role in ("embedding", "head")

    @property
    def is_castable(self) -> bool:
        """Whether inference may hold it in the activations' type."""
        return self.is_matrix and self.role != "router" and not self.exact

    @property
    def decays(self) -> bool:
        return self.is_matrix or self.role == "convolution"

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The vocabulary is padded with zeros to whole tiles, for speed and for even shards."""
        return tuple(
            size + -size % VOCABULARY_TILE if axis == "vocab" else size
            for size, axis in zip(self.shape, self.axes, strict=True)
        )

    @property
    def stored_like(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.stored_shape, self.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def pad(self, values: jax.Array) -> jax.Array:
        """`shape` -> `stored_shape`."""
        sizes = zip(self.shape, self.stored_shape, strict=True)
        return jnp.pad(values, [(0, stored - size) for size, stored in sizes])


class Projection(nnx.Param):
    """Holds a weight of that role, which can then be told from others once it is an array."""


def weight(
    shape: tuple[int, ...],
    axes: tuple[str | None, ...],
    init: Initializer,
    role: Role,
    **fields: Any,
) -> nnx.Param:
    """`fields` are the others of `Weight`. By default `fan_in` follows from the role's layout."""
    inputs = {"projection": -2, "router": -2, "convolution": -2, "head": -1}
    fields.setdefault("fan_in", shape[inputs[role]] if role in inputs else 1)
    holder = Projection if role == "projection" else nnx.Param
    return holder(Weight(shape, axes, init, role, **fields))


def redeclared(module: ModuleT, **fields: Any) -> ModuleT:
    """A copy in which every weight has these fields."""
    return jax.tree.map(lambda one: dataclasses.replace(one, **fields), module)


def stacked(layer: ModuleT, indices: Sequence[int]) -> ModuleT:
    """An independent copy for each of these layers, along a leading `layer` axis."""
    count = len(indices)

    def stack(one: Weight) -> Weight:
        def init(key: jax.Array, _: tuple[int, ...]) -> jax.Array:
            return jax.vmap(lambda key: one.init(key, one.shape))(fold(key, jnp.arange(count)))

        shape, axes = (count, *one.shape), ("layer", *one.axes)
        return dataclasses.replace(one, shape=shape, axes=axes, init=init, layers=tuple(indices))

    return jax.tree.map(stack, layer)
