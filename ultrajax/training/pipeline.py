"""The loss and gradients of a pipeline: one loop over a static plan, backward passes included.

In each tick a stage runs the task that the plan gives it, then passes the result to a neighbour.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ultrajax.config.pipeline import PipelineConfig
from ultrajax.models.base import Activations
from ultrajax.models.context import Aux, Carry, add_aux
from ultrajax.models.weights import Params
from ultrajax.parallel import schedule
from ultrajax.parallel.buffers import Buffers, PackedBuffers
from ultrajax.parallel.mesh import STAGE_AXIS
from ultrajax.parallel.passes import RecomputedActivations, SavedActivations, zeros_like
from ultrajax.parallel.stages import StageWeights, stage_weights
from ultrajax.training.gradients import Totals
from ultrajax.training.objective import Objective
from ultrajax.training.tasks.base import Step, Tokens

_TRANSPORT_TYPES = {"fp32": "float32", "bf16": "bfloat16", "f16": "float16"}


class _Forward(NamedTuple):
    sent: Activations
    kept: Any
    loss: jax.Array
    aux: Aux
    grads: Params  # of the head, from the last group


class _Group:
    """The two tasks of some consecutive layers, for slices of one size."""

    def __init__(
        self,
        objective: Objective,
        step: Step,
        index: int,
        held: StageWeights,
        frozen: StageWeights,
        received: Activations,
        piece: Tokens,
        config: PipelineConfig,
    ) -> None:
        """`received` and `piece` are examples, of which only the shapes count."""
        partitioner = objective.partitioner
        self._layers = partitioner.groups[index]
        self._is_last = index == len(partitioner.groups) - 1
        self._objective, self._step = objective.in_mode(first_layer=self._layers.start), step
        self.chunk = index // partitioner.stages
        self._held, self._frozen = held, frozen.of_chunk(self.chunk)
        self._condenses = config.sends_summaries and not self._is_last
        self._summary_type = _TRANSPORT_TYPES.get(
            config.cache.transport_dtype, objective.mode.dtype
        )
        self.received = received
        passes = RecomputedActivations if config.activation_checkpointing else SavedActivations
        self._passes = passes(self._run, held.of_chunk(self.chunk), received, piece)
        self.forward = jax.jit(self._forward)  # traced once for both the shapes and the loop
        self.shapes: _Forward = self.forward.eval_shape(held, received, piece)

    def _run(self, weights: Params, x: Activations, piece: Tokens) -> tuple[Any, Aux]:
        objective, step = self._objective, self._step
        model, ctx = objective.bind(self._frozen | weights), objective.context(piece, step)
        if self._layers.start == 0:
            x = model.embed(ctx)
        x, _, aux = model.layers(x, [None] * len(self._layers), ctx, self._layers)
        if self._condenses:
            x = model.condensed(x, jnp.dtype(self._summary_type))
        aux = objective.aux(aux, piece, step)
        return (x, objective.scaled(aux.get("loss", jnp.float32(0)), step)), aux

    def _forward(self, held: StageWeights, x: Activations, piece: Tokens) -> _Forward:
        (y, _), aux, kept = self._passes.forward(held.of_chunk(self.chunk), x, piece)
        if not self._is_last:
            return _Forward(y, (kept, None), jnp.float32(0), aux, {})

        def head(shared: Params, y: Activations) -> tuple[jax.Array, tuple[jax.Array, Aux]]:
            model = self._objective.bind(self._frozen | shared | held.chunks[self.chunk])
            loss, figures = self._objective.loss(model, model.features(y), piece, self._step)
            return self._objective.scaled(loss, self._step), (loss, figures)

        # The loss yields its gradients as it goes, and the head's is too large to keep per slice.
        (grads, cotangent), (loss, figures) = jax.grad(head, (0, 1), has_aux=True)(held.shared, y)
        return _Forward(None, (kept, cotangent), loss, aux | figures, grads)

    def backward(self, kept: Any, cotangent: Any, piece: Tokens) -> tuple[Params, Activations]:
        kept, own_cotangent = kept
        cotangents = own_cotangent if self._is_last else cotangent, jnp.float32(1)
        return self._passes.backward(self._held.of_chunk(self.chunk), kept, piece, cotangents)


class _Stage(NamedTuple):
    """What a stage's tasks add to."""

    stash: Buffers
    loss: jax.Array
    aux: Aux
    grads: StageWeights


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """The `DeviceShare` of a pipelined model. Micro-batches follow one another through the plan."""

    objective: Objective
    config: PipelineConfig
    micro_batches: int

    def __call__(
        self, params: Params, tokens: Tokens, carry: Carry | None, step: Step
    ) -> tuple[Totals, None]:
        partitioner = self.objective.partitioner
        unfrozen = partitioner.blueprint.unfrozen(params)
        held, send_back = jax.vjp(functools.partial(stage_weights, partitioner), unfrozen)
        frozen = stage_weights(partitioner, {k: v for k, v in params.items() if k not in unfrozen})
        batch_size = len(tokens.inputs) // self.micro_batches
        slices = schedule.even_ranges(batch_size, self.config.microbatches)
        groups = self._groups(held, frozen, tokens, step, sorted({len(rows) for rows in slices}))
        wire = PackedBuffers(group.shapes.sent for group in groups.values())
        stash = PackedBuffers(group.shapes.kept for group in groups.values())

        def run_task(
            backward: bool,
            index: int,
            rows: int,
            stage: _Stage,
            inbox: Buffers,
            first_row: jax.Array,
            slots: schedule.Slots,
        ) -> tuple[_Stage, Buffers]:
            group, piece = groups[index, rows], _rows(tokens, first_row, rows)
            if backward:
                kept = stash.read(stage.stash, slots.stash, group.shapes.kept)
                cotangent = wire.read(inbox, slots.inbox, group.shapes.sent)
                grads, sent = group.backward(kept, cotangent, piece)
            else:
                x = wire.read(inbox, slots.inbox, group.received)
                sent, kept, loss, aux, grads = group.forward(held, x, piece)
                written = stash.write(stage.stash, slots.stash, kept)
                stage = _Stage(written, stage.loss + loss, add_aux(stage.aux, aux), stage.grads)
            stage = stage._replace(grads=stage.grads.plus(group.chunk, grads))
            return stage, wire.write(wire.empty(1), 0, sent)

        kinds = [(backward, *key) for key in groups for backward in (False, True)]
        branches: list[Callable[..., Any]] = [lambda stage, *_: (stage, wire.empty(1))]
        branches += [functools.partial(run_task, *kind) for kind in kinds]

        def tick(before: tuple[_Stage, Buffers], row: Any) -> tuple[Any, None]:
            branch, first_row, *rest = row[self._stage_index()]
            slots = schedule.Slots(*rest)
            stage, sent = jax.lax.switch(branch, branches, *before, first_row, slots)
            inbox = self._receive(before[1], sent, slots.from_previous, shift=1)
            return (stage, self._receive(inbox, sent, slots.from_next, shift=-1)), None

        table = self._table(slices, kinds)
        most = schedule.Slots(*table.max((0, 1))[2:])
        aux = {name: s for group in groups.values() for name, s in group.shapes.aux.items()}
        first = _Stage(stash.empty(most.stash + 1), jnp.float32(0), *zeros_like((aux, held)))
        (last, _), _ = jax.lax.scan(tick, (first, wire.empty(most.inbox + 1)), table)
        return Totals(last.loss, send_back(last.grads)[0], last.aux), None

    def _groups(
        self, held: StageWeights, frozen: StageWeights, tokens: Tokens, step: Step, sizes: list[int]
    ) -> dict[tuple[int, int], _Group]:
        """By index and slice size. Padding the shorter slices would count in the auxiliary sums."""
        groups = {}
        for rows in sizes:
            x, piece = None, _rows(tokens, 0, rows)
            for index in range(self.config.groups):
                group = _Group(self.objective, step, index, held, frozen, x, piece, self.config)
                groups[index, rows], x = group, zeros_like(group.shapes.sent)
        return groups

    def _table(self, slices: list[range], kinds: list[tuple[bool, int, int]]) -> np.ndarray:
        """int32[ticks, stages, 6]: a branch (0 idles), its slice's first row, and its `Slots`."""
        config = self.config
        plan = schedule.make_plan(config.schedule, config.stage_count, config.groups, len(slices))
        if self.objective.partitioner.stages == 1:
            plan = schedule.on_one_device(plan)

        def entry(task: schedule.Task | None, slots: schedule.Slots, first_row: int) -> list[int]:
            if task is None:
                return [0, 0, *slots]
            rows = slices[task.microbatch]
            branch = 1 + kinds.index((task.backward, task.group, len(rows)))
            return [branch, first_row + rows.start, *slots]

        ticks = list(zip(plan, schedule.assign_slots(plan, config.groups), strict=True))
        table = [
            [entry(*both, micro_batch * slices[-1].stop) for both in zip(*tick, strict=True)]
            for micro_batch in range(self.micro_batches)
            for tick in ticks
        ]
        return np.array(table, np.int32)

    def _stage_index(self) -> jax.Array | int:
        return jax.lax.axis_index(STAGE_AXIS) if self.objective.partitioner.stages > 1 else 0

    def _receive(self, inbox: Buffers, sent: Buffers, slot: Any, shift: int) -> Buffers:
        stages = self.objective.partitioner.stages
        if stages > 1:
            ring = [(stage, (stage + shift) % stages) for stage in range(stages)]
            sent = jax.lax.ppermute(sent, STAGE_AXIS, ring)
        write = functools.partial(jax.lax.dynamic_update_index_in_dim, index=slot, axis=0)
        return jax.tree.map(write, inbox, sent)


def _rows(tokens: Tokens, first: jax.Array | int, count: int) -> Tokens:
    return jax.tree.map(lambda a: jax.lax.dynamic_slice_in_dim(a, first, count), tokens)
