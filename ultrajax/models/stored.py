"""The forms in which a weight matrix is stored, and how `linear` reads them."""

import abc
import dataclasses
from collections.abc import Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from ultrajax.models import eight_bit
from ultrajax.models.weights import Projection, Weight
from ultrajax_kernels.low_rank import Factors, side_by_side

Tree = TypeVar("Tree")


class EncodedMatrix(abc.ABC):
    """A pytree that stands in a matrix's place, for one that is not stored as a plain array."""

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @abc.abstractmethod
    def decoded(self) -> jax.Array: ...

    def factors(self) -> Factors | None:
        """Those of its adapter, if it has one and is otherwise frozen."""
        return None

    def without_adapter(self) -> jax.Array:
        return self.decoded()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class InStack(EncodedMatrix):
    """One layer's matrix, left among those of the other layers."""

    stack: jax.Array  # [layers, ..., inputs, outputs]
    layer: int = dataclasses.field(metadata={"static": True})
    backend: str = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stack.shape[1:]

    def decoded(self) -> jax.Array:
        return self.stack[self.layer]


def layer_in_stack(stacked: Tree, layer: int, backend: str) -> Tree:
    """One layer of a stacked module, for decoding. Its projections are not copied."""

    def select(node: Any) -> Any:
        if isinstance(node, Projection) and isinstance(stack := node.get_value(), jax.Array):
            return Projection(InStack(stack, layer, backend))
        return jax.tree.map(lambda leaf: leaf[layer], node)

    return jax.tree.map(select, stacked, is_leaf=lambda node: isinstance(node, Projection))


def with_projections_in(dtype: jnp.dtype, modules: Any) -> Any:
    """Casts those that are plain float32 arrays to the type in which they will be multiplied."""

    def cast(node: Any) -> Any:
        value = node.get_value() if isinstance(node, Projection) else None
        is_plain = isinstance(value, jax.Array) and value.dtype == jnp.float32
        return jax.tree.map(lambda matrix: matrix.astype(dtype), node) if is_plain else node

    return jax.tree.map(cast, modules, is_leaf=lambda node: isinstance(node, Projection))


def with_eight_bits(model: Tree, declared: Iterable[Weight], backend: str) -> Tree:
    """The bound model, in which each projection that `eight_bit.pays` for is an `EightBit`."""
    structure: Any
    params, structure = jax.tree.flatten(model, lambda node: isinstance(node, nnx.Param))
    marked: Tree = structure.unflatten(
        eight_bit.marked(param.get_value(), backend) if eight_bit.pays(one) else param
        for param, one in zip(params, declared, strict=True)
    )
    return marked


def in_stacks(*matrices: nnx.Param) -> list[InStack]:
    """Their values if all come from `layer_in_stack`, and otherwise none."""
    stored = [matrix.get_value() for matrix in matrices]
    return stored if all(isinstance(matrix, InStack) for matrix in stored) else []


def read(matrix: nnx.Param) -> jax.Array:
    stored = matrix.get_value()
    return stored.decoded() if isinstance(stored, EncodedMatrix) else stored


def operand(matrix: nnx.Param) -> jax.Array:
    """For an op that is also given the `factors`, and adds their product itself."""
    stored = matrix.get_value()
    return stored.without_adapter() if isinstance(stored, EncodedMatrix) else stored


def summed(matrix: nnx.Param) -> jax.Array:
    """`read`, for a product whose `factors` get their gradients by `with_gradients`."""
    return jax.lax.stop_gradient(read(matrix)) if factors(matrix) else read(matrix)


def factors(*matrices: nnx.Param) -> Factors | None:
    """Of the adapters of matrices that are multiplied side by side."""
    stored = [matrix.get_value() for matrix in matrices]
    parts = [one.factors() if isinstance(one, EncodedMatrix) else None for one in stored]
    return side_by_side(parts, [one.shape[-1] for one in stored])


def local_shape(matrix: nnx.Param) -> tuple[int, ...]:
    """Of this device's shard."""
    return matrix.get_value().shape
