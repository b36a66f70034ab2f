"""One step's loss and gradients, summed over devices, micro-batches and chunks of time.

Shapes: R rows in the step, T tokens in a row.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from ultrajax.config.dragon_low_bit import RhoConfig
from ultrajax.data.batch import Batch
from ultrajax.models.context import Aux, Carry
from ultrajax.models.weights import Params
from ultrajax.parallel.passes import zeros_like
from ultrajax.parallel.sharding import Partitioner
from ultrajax.training.objective import Objective
from ultrajax.training.state import TrainState
from ultrajax.training.tasks.base import Step, TaskBatch, Tokens
from ultrajax_kernels import dropout


class Totals(NamedTuple):
    """Means over the whole step: `loss` per real target, `aux` per row."""

    loss: jax.Array
    grads: Params  # of the weights that are not frozen
    aux: Aux


LossAndGrads = Callable[[TrainState, Batch, jax.Array | float], tuple[Totals, Carry | None]]
"""(state, batch, loss scale) -> totals whose gradients bear that scale, and the next carry."""


class DeviceShare(Protocol):
    """What one device adds to the totals, from its own part of the weights, rows and carry.

    It is a dataclass.
    """

    @property
    def objective(self) -> Objective: ...

    @property
    def micro_batches(self) -> int: ...

    def __call__(
        self, params: Params, tokens: Tokens, carry: Carry | None, step: Step
    ) -> tuple[Totals, Carry | None]: ...


@dataclasses.dataclass(frozen=True)
class OverDevices:
    """The `LossAndGrads` that runs `share` on every device and adds up the results."""

    share: DeviceShare
    partitioner: Partitioner
    isolate_documents: bool = False
    averages: bool = True  # otherwise the loss is the weighted sum, and weights may be negative

    def replacing(self, **fields: Any) -> "OverDevices":
        """With another `objective` or number of `micro_batches`."""
        share: Any = self.share
        return dataclasses.replace(self, share=dataclasses.replace(share, **fields))

    def __call__(
        self, state: TrainState, batch: Batch, scale: jax.Array | float
    ) -> tuple[Totals, Carry | None]:
        partitioner = self.partitioner
        rows, length = batch.inputs.shape
        seeds = dropout.token_seeds(state.seed, state.step, jnp.arange(rows), jnp.arange(length))
        starts = batch.starts if self.isolate_documents else None
        *_, given, shared = TaskBatch(*batch)
        tokens = Tokens(batch.inputs, batch.targets, batch.weights, starts, seeds, given)
        tokens = partitioner.in_even_spans(tokens)
        targets = jnp.maximum(batch.weights.sum(), 1) if self.averages else jnp.float32(1)
        step = Step(state.step, targets, tokens.inputs.size, scale, shared)
        carry = None if state.carry is None else state.carry.cleared(batch.resets)

        share = self.replacing(objective=self.share.objective.splitting_rows()).share

        def summed(*args: Any) -> tuple[Totals, Carry | None]:
            (loss, grads, aux), carry = share(*args)
            loss, aux = partitioner.sum_over_rows_and_stages((loss, aux))
            grads = partitioner.sum_gradients(partitioner.blueprint.unfrozen(grads))
            return Totals(loss, grads, aux), carry

        carried = None if carry is None else partitioner.carry_specs(carry)
        whole: Any = jax.P()
        unfrozen: Any = partitioner.blueprint.unfrozen(partitioner.specs)
        run = partitioner.shard_map(
            summed,
            in_specs=(partitioner.specs, partitioner.tokens, carried, whole),
            out_specs=(Totals(whole, unfrozen, whole), carried),
        )
        totals, carry = run(partitioner.padded(state.params), tokens, carry, step)
        return totals._replace(grads=partitioner.trimmed(totals.grads)), carry


@dataclasses.dataclass(frozen=True)
class Accumulation:
    """The `DeviceShare` of a model that is not pipelined."""

    objective: Objective
    micro_batches: int
    chunk_size: int | None = None

    def __call__(
        self, params: Params, tokens: Tokens, carry: Carry | None, step: Step
    ) -> tuple[Totals, Carry | None]:
        objective, every = self.objective, params
        params = objective.partitioner.blueprint.unfrozen(every)

        def forward(params: Params, piece: Tokens, carry: Carry | None) -> tuple[jax.Array, Any]:
            model = objective.bind(every | params)
            features, carry, aux = model(objective.context(piece, step, carry), carry)
            loss, figures = objective.loss(model, features, piece, step)
            aux = objective.aux(aux, piece, step) | figures
            return objective.scaled(loss + aux.get("loss", 0), step), (loss, aux, carry)

        def linked(params: Params, piece: Tokens, carry: Carry | None) -> tuple[jax.Array, Any]:
            """`forward`, a chunk at a time. The backward pass recomputes each chunk."""

            @jax.checkpoint
            def chunk(carry: Carry | None, piece: Tokens) -> tuple[Carry | None, Any]:
                scaled, (loss, aux, carry) = forward(params, piece, carry)
                return carry, (scaled, loss, aux)

            carry, (scaled, loss, aux) = self._over_chunks(chunk, piece, carry)
            return scaled, (loss, aux, carry)

        def differentiate(
            carry: Carry | None, piece: Tokens, function: Callable[..., Any] = forward
        ) -> tuple[Carry | None, Totals]:
            grads, (loss, aux, carry) = jax.grad(function, has_aux=True)(params, piece, carry)
            return carry, Totals(loss, grads, aux)

        def micro_batch(part: tuple[Tokens, Carry | None]) -> tuple[Totals, Carry | None]:
            if self.chunk_size and not self._rho.detach_between_windows:
                after, totals = differentiate(part[1], part[0], linked)
            else:
                after, totals = self._over_chunks(differentiate, *part)
            return totals, None if carry is None else after

        return _sum_over_rows(micro_batch, (tokens, carry), self.micro_batches)

    @property
    def _rho(self) -> RhoConfig:
        """Other families carry and detach their state as a Dragon does by default."""
        return getattr(self.objective.partitioner.blueprint.config, "rho", RhoConfig())

    def _over_chunks(
        self, run: Callable[..., Any], tokens: Tokens, carry: Carry | None
    ) -> tuple[Carry | None, Any]:
        """Applies (carry, chunk of time) -> (carry, sums) to each chunk, and adds up the sums."""
        rows, length = tokens.inputs.shape
        size = self.chunk_size or length
        if size >= length:
            return run(carry, tokens)
        if carry is None and self._rho.carry_across_tbptt:
            carry = self.objective.partitioner.empty_carry(rows, length, self.objective.mode.dtype)
        whole = length - length % size
        chunks = jax.tree.map(lambda a: a[:, :whole].reshape(rows, -1, size).swapaxes(0, 1), tokens)

        def chunk(carry: Carry, piece: Tokens) -> tuple[Any, ...]:
            return *run(carry, piece), None

        carry, totals, _ = _scan_and_sum(chunk, carry, chunks)
        if whole < length:
            carry, rest = run(carry, jax.tree.map(lambda a: a[:, whole:], tokens))
            totals = jax.tree.map(jnp.add, totals, rest)
        return carry, totals


def _sum_over_rows(function: Callable[[Any], Any], tree: Any, parts: int) -> tuple[Totals, Any]:
    """Cuts the rows into `parts`; sums the function's first results and rejoins its second."""
    if parts == 1:
        return function(tree)
    split = jax.tree.map(lambda a: a.reshape(parts, len(a) // parts, *a.shape[1:]), tree)
    _, totals, outputs = _scan_and_sum(lambda _, part: (None, *function(part)), None, split)
    return totals, jax.tree.map(lambda a: jax.lax.collapse(a, 0, 2), outputs)


def _scan_and_sum(body: Callable[..., Any], carry: Any, inputs: Any) -> tuple[Any, Totals, Any]:
    """`lax.scan` of (carry, input) -> (carry, totals, output), with the totals added up."""
    body = jax.jit(body)  # traced once for both the shapes and the loop
    shapes = body.eval_shape(carry, jax.tree.map(lambda a: a[0], inputs))[1]

    def step(before: tuple[Any, Totals], one: Any) -> tuple[tuple[Any, Totals], Any]:
        carry, totals, output = body(before[0], one)
        return (carry, jax.tree.map(jnp.add, before[1], totals)), output

    (carry, totals), outputs = jax.lax.scan(step, (carry, zeros_like(shapes)), inputs)
    return carry, totals, outputs
