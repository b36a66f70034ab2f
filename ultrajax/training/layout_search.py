"""Ranks the layouts that a config could take on some devices, without compiling any.

The figures here are rough. They only choose which layouts are worth a compilation.
"""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ultrajax import runtime
from ultrajax.config import Config
from ultrajax.config.loading import revised
from ultrajax.config.parallel_sizes import Sizes, divisors, implied_mode
from ultrajax.errors import InputError
from ultrajax.models.blueprint import Blueprint
from ultrajax.models.context import Context, Mode
from ultrajax.models.weights import Params
from ultrajax.parallel.layout import Layout, layout_for
from ultrajax.parallel.mesh import (
    AXES,
    CONTEXT_AXIS,
    EXPERT_AXIS,
    TENSOR_AXIS,
    Device,
    build_mesh,
    neighbours,
)
from ultrajax.parallel.schedule import even_ranges
from ultrajax.parallel.sharding import FSDP_AXES, Partitioner
from ultrajax.parallel.traffic import Route, aval_bytes
from ultrajax.training.batch_split import micro_batch_size, split_batch, with_training
from ultrajax.training.chips import chip_of
from ultrajax.training.memory import bytes_per_parameter
from ultrajax.training.step_time import Cluster, recomputes

_MOST_MISSES = 3  # layouts that the compiler finds too large, before only the smallest is left
_LEVELS = ("none", "selective", "full")
_LAYERS_AT_WORK = 2  # one layer's activations, and as much again for their gradients
_USUAL_CHIP = "H100"  # stands for unknown ones, since only its ratios matter here


class Candidate(NamedTuple):
    keys: dict[str, dict[str, Any]]  # a config layer that chooses the layout
    config: Config
    layout: Layout
    bytes: float
    seconds: float

    @property
    def recompute(self) -> str:
        return self.config.training.recompute

    def __str__(self) -> str:
        return f'{self.layout} and training.recompute = "{self.recompute}"'


def tries(ranked: Sequence[Candidate], wanted: int = 1) -> list[Candidate]:
    """Those to compile, in order, until `wanted` fit: the fastest, and then the smallest."""
    count = wanted + _MOST_MISSES - 1
    return [*ranked[:count], *sorted(ranked[count:], key=lambda one: one.bytes)[:1]]


@dataclasses.dataclass(frozen=True)
class LayoutSearch:
    """It keeps the rows per step, the pipeline, and any split or FSDP that the config asks for."""

    config: Config
    vocab_size: int
    devices: Sequence[Device]

    def ranked(self, memory: int | None) -> list[Candidate]:
        """Those that should fit in `memory`, fastest first; or else the one that comes nearest."""
        recompute = self.config.training.recompute
        levels = _LEVELS if recompute == "auto" else (recompute,)
        fitting: list[Candidate] = []
        too_large: list[Candidate] = []
        for parallel in self._tables():
            for level in levels:
                if candidate := self.candidate(parallel, level):
                    fits = memory is None or candidate.bytes <= memory
                    (fitting if fits else too_large).append(candidate)
        # The sort is stable, so among equals the plainer layout and less recomputation come first.
        fitting.sort(key=lambda one: float(f"{one.seconds:.3g}"))
        return fitting or sorted(too_large, key=lambda one: one.bytes)[:1]

    def _tables(self) -> Iterator[dict[str, Any]]:
        """Values for `parallel` that use all the devices, from the fewest splits to the most."""
        parallel, near = self.config.parallel, neighbours(self.devices)
        world = (parallel.mode == "auto" and parallel.world_size) or len(self.devices)
        in_stage = world // parallel.pipeline.stages
        moe = getattr(self.config.model, "moe", None)

        def choices(given: int, among: int) -> list[int]:
            return [given] if given > 1 else divisors(math.gcd(among, in_stage))

        splits = itertools.product(
            choices(parallel.tensor.size, min(near, in_stage)),
            choices(parallel.context.size, self.config.training.block_size),
            choices(parallel.expert.size, moe.num_experts if moe and moe.enabled else 1),
        )
        for split in sorted(splits, key=math.prod):
            if in_stage % math.prod(split):
                continue
            sizes = Sizes(in_stage // math.prod(split), *split)
            switches = [True] if parallel.fsdp.enabled else [False, True]
            shardings: list[dict[str, int]] = [{"enabled": on} for on in switches]
            if near < in_stage and not parallel.fsdp.group_size:
                shardings.append({"enabled": True, "group_size": near})
            for fsdp in shardings:
                yield {axis: {"size": size} for axis, size in sizes._asdict().items()} | {
                    "fsdp": fsdp,
                    "world_size": world,
                    "mode": implied_mode(sizes, world, bool(fsdp["enabled"])),
                }

    def candidate(self, parallel: dict[str, Any], recompute: str) -> Candidate | None:
        """None if the model, the batch or the devices rule it out."""
        rows = {"rows_per_step": self._rows_per_step, "target_effective_batch_size": None}
        keys = {"parallel": parallel, "training": rows}
        try:
            config = with_training(revised(self.config, keys), recompute=recompute)
            layout = layout_for(config, len(self.devices))
            if not micro_batch_size(config, layout.replicas):
                return None
            split = split_batch(config, layout.replicas)
            partitioner = self._partitioner(layout)
        except InputError:
            return None
        if layout.fsdp and layout.weight_shards == 1:
            return None
        chip = chip_of(self.devices[0].device_kind) or chip_of(_USUAL_CHIP)
        assert chip
        sent = self.sent(split, partitioner)
        time = Cluster(chip, self.devices).step_time(split, self._blueprint, layout, sent)
        needed = self._state_bytes(partitioner) + self._activation_bytes(split, layout)
        return Candidate(keys, config, layout, needed, sum(time))

    def sent(self, config: Config, partitioner: Partitioner) -> dict[Route, float]:
        """By a device in a step, as `traffic.sent_by_route` would find in the traced step."""
        training, mesh = config.training, partitioner.mesh
        micro_batches, itemsize = training.gradient_accumulation_steps, self._dtype.itemsize
        sent: dict[Route, float] = collections.defaultdict(float)
        widths = {CONTEXT_AXIS: 0.0, EXPERT_AXIS: 0.0, TENSOR_AXIS: 0.0}  # that a token sends
        expert_layers: set[int] = set()
        for name, weight in self._blueprint.weights.items():
            sharded = jax.tree.leaves(tuple(partitioner.specs[name]))
            own = weight.size / _devices(mesh, sharded)
            gradient = 0 if weight.frozen else 4
            over = tuple(axis for axis in partitioner.embed_mesh_axes(name) if axis in FSDP_AXES)
            each = itemsize * (2 if weight.layers else 1) + gradient
            sent[Route("gather", over)] += micro_batches * own * each * (_devices(mesh, over) - 1)
            copies = tuple(axis for axis in AXES if axis not in sharded and mesh.shape[axis] > 1)
            sent[Route("sum", copies)] += own * gradient * 2 * (1 - 1 / _devices(mesh, copies))
            if weight.role == "projection" and {"heads", "kv_heads"} & set(weight.axes):
                widths[CONTEXT_AXIS] += weight.size / config.model.n_embd / partitioner.tensor
            if "experts" in weight.axes:
                expert_layers.update(weight.layers)

        model, context, tensor = config.model, partitioner.context, partitioner.tensor
        tokens = micro_batches * training.batch_size * training.block_size / context
        # Each sum of a tensor split follows a product that writes to the residual stream.
        writers = [one for one in self._blueprint.declared.values() if one.writes_residual]
        sums = sum(len(one.layers) or model.n_layer for one in writers if one.is_matrix)
        by_route = {
            Route("exchange", (CONTEXT_AXIS,)): widths[CONTEXT_AXIS] * (1 - 1 / context),
            Route("sum", (TENSOR_AXIS,)): sums * model.n_embd * 2 * (1 - 1 / tensor),
            Route("gather", (EXPERT_AXIS,)): (
                len(expert_layers) * model.n_embd * 2 * (partitioner.experts - 1)
            ),
        }
        for route, width in by_route.items():
            sent[route] += (2 + recomputes(config)) * tokens * width * itemsize / partitioner.stages
        return {route: size for route, size in sent.items() if size}

    def _state_bytes(self, partitioner: Partitioner) -> float:
        """With the gathered weights and their gradients: the tables', and those of two layers."""
        total = 0.0
        for name, weight in self._blueprint.weights.items():
            own = weight.size / _devices(partitioner.mesh, tuple(partitioner.specs[name]))
            each = bytes_per_parameter(self.config) if weight.trained else weight.dtype.itemsize
            shards = _devices(partitioner.mesh, partitioner.embed_mesh_axes(name))
            at_once = min(_LAYERS_AT_WORK / len(weight.layers), 1) if weight.layers else 1
            total += own * (each + (shards > 1) * shards * at_once * (self._dtype.itemsize + 4))
        return total

    def _activation_bytes(self, config: Config, layout: Layout) -> float:
        training, pipeline = config.training, config.parallel.pipeline
        inputs = self._kept("full")  # of each layer, which a tensor split leaves whole

        def kept(level: str) -> float:
            return inputs + (self._kept(level) - inputs) / layout.tensor

        level = "full" if recomputes(config) else training.recompute
        at_work = _LAYERS_AT_WORK * kept("none") / config.model.n_layer
        rows = training.batch_size / layout.context
        if pipeline.enabled and pipeline.schedule != "gpipe":
            rows *= min((2 * pipeline.stages - 1) / pipeline.microbatches, 1)
        return rows * (kept(level) / layout.stages + at_work)

    @functools.cached_property
    def _kept(self) -> Any:
        """By level of recomputation, the bytes that a whole row leaves for the backward pass."""
        blueprint, training = self._blueprint, self.config.training
        length = training.tbptt_chunk_size or training.block_size

        def residual_bytes(level: str, rows: int) -> int:
            mode = Mode(self._dtype, True, True, level, rederive_weights=True)

            def pull_back(params: Params, tokens: jax.Array) -> Any:
                def features(unfrozen: Params) -> jax.Array:
                    return blueprint.bind(params | unfrozen)(Context.of(tokens, mode)).features

                return jax.vjp(features, blueprint.unfrozen(params))[1]

            tokens = jax.ShapeDtypeStruct((rows, length), jnp.int32)
            shapes = jax.eval_shape(pull_back, blueprint.shapes(), tokens)
            return sum(map(aval_bytes, jax.tree.leaves(shapes)))

        # The difference leaves out the weights.
        return functools.cache(lambda level: residual_bytes(level, 2) - residual_bytes(level, 1))

    def _partitioner(self, layout: Layout) -> Partitioner:
        model, parallel = self.config.model, self.config.parallel
        groups = parallel.pipeline.groups
        return Partitioner(
            self._blueprint,
            build_mesh(layout, self.devices),
            fsdp=layout.fsdp,
            partition=parallel.tensor.partition,
            groups=even_ranges(model.n_layer, groups) if parallel.pipeline.enabled else (),
        )

    @functools.cached_property
    def _rows_per_step(self) -> int:
        """Those of the layout that the config itself gives."""
        if rows := self.config.training.rows_per_step:
            return rows
        replicas = layout_for(self.config, len(self.devices)).replicas
        training = split_batch(self.config, replicas).training
        return training.batch_size * training.gradient_accumulation_steps * replicas

    @functools.cached_property
    def _dtype(self) -> jnp.dtype:
        return runtime.compute_dtype(self.config.training.precision)

    @functools.cached_property
    def _blueprint(self) -> Blueprint:
        config = self.config
        return Blueprint(config.model, self.vocab_size, config.training.frozen, self._dtype)


def _devices(mesh: jax.sharding.Mesh, axes: Any) -> int:
    return math.prod(mesh.shape[axis] for axis in jax.tree.leaves(axes))
