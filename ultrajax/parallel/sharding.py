"""Where each array lives on the mesh, and the one place that calls `shard_map`.

The whole model runs inside one `shard_map`, so layers and kernels see plain local arrays.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax.core import FrozenDict
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from ultrajax.config.parallel_sizes import tensor_splits
from ultrajax.errors import InputError
from ultrajax.models.base import LanguageModel
from ultrajax.models.blueprint import Blueprint
from ultrajax.models.context import Carry
from ultrajax.models.shards import Shard
from ultrajax.models.weights import Params, Weight
from ultrajax.parallel import padding
from ultrajax.parallel.mesh import (
    AXES,
    CONTEXT_AXIS,
    COPY_AXIS,
    DATA_AXIS,
    EXPERT_AXIS,
    STAGE_AXIS,
    TENSOR_AXIS,
)
from ultrajax_kernels.padding import pad

ROW_AXES = (COPY_AXIS, DATA_AXIS, EXPERT_AXIS)
"""The mesh axes that shard `rows`."""
FSDP_AXES = (DATA_AXIS, EXPERT_AXIS, CONTEXT_AXIS)
"""Those that shard `embed` under FSDP, unless they shard another axis of that weight."""
MESH_AXES = {
    "length": CONTEXT_AXIS,
    "experts": EXPERT_AXIS,
    "layer": STAGE_AXIS,  # if every stage runs as many layers of the stack
    "vocab": TENSOR_AXIS,
    "heads": TENSOR_AXIS,
    "kv_heads": TENSOR_AXIS,
    "mlp": TENSOR_AXIS,
    "inner": TENSOR_AXIS,
    "neurons": TENSOR_AXIS,
    "neuron_heads": TENSOR_AXIS,
}
"""The mesh axis that may shard each other logical axis. The rest are replicated.

Stages that have no layers of their own to tell them apart shard `rows` and `embed` further.
"""


class Partitioner:
    """`groups` are the layers of a pipeline. Without them, stages act as further replicas."""

    def __init__(
        self,
        blueprint: Blueprint,
        mesh: Mesh,
        *,
        fsdp: bool = False,
        partition: str = "contiguous",
        groups: Sequence[range] = (),
    ) -> None:
        self.blueprint = blueprint
        self.mesh = mesh
        self.groups = tuple(groups)
        self.stages, self.tensor = mesh.shape[STAGE_AXIS], mesh.shape[TENSOR_AXIS]
        self.context, self.experts = mesh.shape[CONTEXT_AXIS], mesh.shape[EXPERT_AXIS]
        self.replicas = self._devices(ROW_AXES)
        self._fsdp, self._partition = fsdp, partition
        self.split_axes = self._split_axes()
        self.row_axes = (self._in_use(ROW_AXES) or (DATA_AXIS,)) + (STAGE_AXIS,) * (not groups)
        self.row_shards = self._devices(self.row_axes)
        self.rows = P(self.row_axes)
        self.tokens = P(self.row_axes, *self._in_use([CONTEXT_AXIS]))
        """Of [rows, length] arrays, under `Forward.splitting_rows`."""
        length = {"length": CONTEXT_AXIS} if self.context > 1 else {}
        self.length_split: FrozenDict[str, str] = FrozenDict(length)
        self.specs = {name: self._spec(name, weight) for name, weight in blueprint.weights.items()}

    def without_pipeline(self, blueprint: Blueprint | None = None) -> "Partitioner":
        """For forward passes alone: the stages share the rows, and gather a layer at a time."""
        blueprint = blueprint or self.blueprint
        return Partitioner(blueprint, self.mesh, fsdp=self._fsdp, partition=self._partition)

    def sharding(self, spec: P) -> NamedSharding:
        return NamedSharding(self.mesh, spec)

    def padded(self, params: Params) -> Params:
        """In the shapes that `specs` shard evenly. They may have those already."""
        return {k: padding.padded(v, self.sharding(self.specs[k])) for k, v in params.items()}

    def trimmed(self, params: Params) -> Params:
        """Undoes `padded`."""
        weights = self.blueprint.weights
        return {k: padding.trimmed(v, weights[k].stored_like) for k, v in params.items()}

    def put_rows(self, tree: Any, rows: int, first: int = 0) -> Any:
        """Arrays of `rows` rows, from host arrays that begin at row `first` and cover our part."""

        def put(local: Any) -> jax.Array:
            def part(index: Any) -> Any:
                start, stop, _ = index[0].indices(rows)
                return local[start - first : stop - first]

            shape = (rows, *local.shape[1:])
            return jax.make_array_from_callback(shape, self.sharding(self.rows), part)

        return jax.tree.map(put, tree)

    def in_even_spans(self, tree: Any) -> Any:
        """Ends arrays of [rows, length, ...] with zeros, until `tokens` can shard them."""
        return jax.tree.map(lambda array: pad(array, 1, self.context), tree)

    def local_rows(self, rows: int) -> slice:
        """The shortest range that holds all the rows of this process's devices."""
        indices = self.sharding(self.rows).addressable_devices_indices_map((rows,))
        ranges = [index[0].indices(rows) for index in indices.values() if index]
        return slice(min(start for start, *_ in ranges), max(stop for _, stop, _ in ranges))

    def carry_specs(self, carry: Carry) -> Carry:
        def spec(_: Any, axes: Sequence[str | None]) -> P:
            rest = map(self._mesh_axis, axes[1:])
            return P(self.row_axes, *rest)

        model = self.blueprint.bind(self.blueprint.weights)  # type: ignore[arg-type]
        layers = tuple(
            jax.tree.map(spec, state, model.layer(index).state_axes())
            for index, state in enumerate(carry.layers)
        )
        rows: Any = self.rows
        return Carry(rows, rows, layers)

    def shard_map(
        self, function: Callable[..., Any], in_specs: Any, out_specs: Any
    ) -> Callable[..., Any]:
        if self.mesh.size == 1:
            return function
        # Without `check_vma`, the derivative of `psum` is `psum`. So each device gets a share of
        # the gradient of a replicated value, and `sum_gradients` adds the shares up.
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )

    # The methods below are for use inside `shard_map`.

    def bind(self, params: Params, dtype: jnp.dtype) -> LanguageModel:
        """A layer gathers its own weights when it runs. The others are gathered here."""
        leaves: dict[str, Any] = dict(params)
        for name, weight in self.blueprint.weights.items():
            # A pipeline's stages have exchanged their shards already.
            gathers = FSDP_AXES + self.row_axes
            mesh_axes = tuple(axis for axis in self.embed_mesh_axes(name) if axis in gathers)
            if mesh_axes:
                axis = weight.axes.index("embed") - len(weight.axes)
                sent = params[name].dtype if weight.exact else dtype
                shard = Shard(params[name], axis, weight.stored_shape[axis], mesh_axes, sent)
                # In float32, so that the gradients of a weight's several uses add up in it.
                wide = sent if weight.frozen else jnp.float32
                leaves[name] = shard if weight.layers else shard.whole().astype(wide)
        return self.blueprint.bind(leaves)

    def empty_carry(self, rows: int, capacity: int, dtype: jnp.dtype) -> Carry:
        """This device's part of the state of its own `rows` rows."""
        make = functools.partial(self.blueprint.init_carry, rows, capacity, dtype)
        if not self.split_axes:
            return make()

        def zeros(whole: Any, spec: P) -> jax.Array:
            parts = (1, *(self._devices(axes) for axes in tuple(spec)[1:]))
            shape = [size // count for size, count in zip(whole.shape, parts, strict=True)]
            return jnp.zeros(shape, whole.dtype)

        shapes = jax.eval_shape(make)
        return jax.tree.map(zeros, shapes, self.carry_specs(shapes))

    def sum_gradients(self, grads: Params) -> Params:
        """Over the devices that hold the same part of a weight."""
        summed = {}
        for name in filter(grads.__contains__, self.specs):
            sharded = jax.tree.leaves(tuple(self.specs[name]))
            summed[name] = self._sum(grads[name], [axis for axis in AXES if axis not in sharded])
        return summed

    def sum_over_rows_and_stages(self, tree: Any) -> Any:
        return self._sum(tree, [STAGE_AXIS, *ROW_AXES, CONTEXT_AXIS])

    def _sum(self, tree: Any, axes: Sequence[str]) -> Any:
        axes = self._in_use(axes)
        return jax.lax.psum(tree, axes) if axes else tree

    def _in_use(self, axes: Sequence[str]) -> tuple[str, ...]:
        return tuple(axis for axis in axes if self.mesh.shape[axis] > 1)

    def embed_mesh_axes(self, name: str) -> tuple[str, ...]:
        """The mesh axes that shard a weight's `embed` axis."""
        axes = self.blueprint.weights[name].axes
        mesh_axes = self.specs[name][axes.index("embed")] if "embed" in axes else None
        return tuple(jax.tree.leaves(mesh_axes))

    def is_sharded_by_layer(self, weight: Weight) -> bool:
        counts = {len(set(group) & set(weight.layers)) for group in self.groups}
        return bool(weight.layers) and len(self.groups) == self.stages > 1 and len(counts) == 1

    def _mesh_axis(self, axis: str | None) -> str | None:
        return self.split_axes.get(axis) if axis else None

    def _spec(self, name: str, weight: Weight) -> P:
        spec: list[Any] = list(map(self._mesh_axis, weight.axes))
        if self.is_sharded_by_layer(weight):
            spec[0] = MESH_AXES["layer"]
        if len(weight.axes) - bool(weight.layers) > 1 and "embed" in weight.axes:
            axis = weight.axes.index("embed")
            mesh_axes = [one for one in self._in_use(FSDP_AXES) if self._fsdp and one not in spec]
            parts = self._devices([*mesh_axes, STAGE_AXIS])
            if self.stages > 1 and STAGE_AXIS not in spec and weight.shape[axis] % parts == 0:
                mesh_axes.append(STAGE_AXIS)
            spec[axis] = tuple(mesh_axes) or None
        # The config has checked the sizes of the built-in layers, but knows nothing of a plug-in's.
        for size, logical, sharded in zip(weight.stored_shape, weight.axes, spec, strict=True):
            if logical != "embed" and size % (parts := self._devices(sharded)):
                raise InputError(
                    f'{parts} devices cannot share the axis "{logical}" of {name}, of size {size}.'
                )
        return P(*spec)

    def _devices(self, mesh_axes: Any) -> int:
        return math.prod(self.mesh.shape[axis] for axis in jax.tree.leaves(mesh_axes))

    def _split_axes(self) -> Mapping[str, str]:
        """The logical axes that stay sharded while the model runs."""
        axes = {"experts"} if self.experts > 1 else set()
        if self.tensor > 1:
            splits = tensor_splits(self.blueprint.config, self.tensor, self._partition)
            axes |= {split.axis for split in splits}
            tables = [one for one in self.blueprint.weights.values() if "vocab" in one.axes]
            if all(w.stored_shape[w.axes.index("vocab")] % self.tensor == 0 for w in tables):
                axes.add("vocab")
        return FrozenDict({axis: MESH_AXES[axis] for axis in sorted(axes)})
