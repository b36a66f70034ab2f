"""The gradient of weights that have no float32 master copy, in no more room than they take."""

import dataclasses
import zlib
from typing import Any

import jax
import jax.numpy as jnp

from ultrajax.models.base import LanguageModel
from ultrajax.models.context import Carry
from ultrajax.models.rounding import RunningSum, stochastic_add, widened
from ultrajax.models.weights import Params
from ultrajax.training.gradients import Accumulation, DeviceShare, Totals
from ultrajax.training.objective import Objective
from ultrajax.training.tasks.base import Step, Tokens
from ultrajax_kernels.dropout import fold


@dataclasses.dataclass(frozen=True)
class Bfloat16Sums:
    """The `DeviceShare` that adds up the micro-batches of `inner` with stochastic rounding.

    Rounding to nearest would lose the later ones of a long step.
    """

    objective: Objective
    micro_batches: int
    inner: DeviceShare

    def __call__(
        self, params: Params, tokens: Tokens, carry: Carry | None, step: Step
    ) -> tuple[Totals, Carry | None]:
        objective, parts = self.objective, self.micro_batches
        weights = objective.partitioner.blueprint.weights
        trained = {name: array for name, array in params.items() if weights[name].trained}
        if not isinstance(self.inner, Accumulation) or self.inner.chunk_size:
            # Slices and chunks have sums of their own, which are right only in float32.
            return self._inner(objective, parts)(params | widened(trained), tokens, carry, step)
        # So has a weight of no single layer: over its uses, and over the repeats of a token.
        shared = {name: array for name, array in trained.items() if not weights[name].layers}
        if parts == 1:
            return self._inner(objective, 1)(params | widened(shared), tokens, carry, step)
        in_loop = [name for name in trained if name not in shared and objective.mode.scan_layers]

        def add(sums: Params, part: tuple[Tokens, Carry | None]) -> tuple[Params, Any]:
            seed = part[0].seeds[0, 0]  # which differs by step, device and micro-batch
            keys = {name: fold(seed, zlib.crc32(name.encode())) for name in sums}
            running = {name: (sums[name], keys[name]) for name in in_loop}
            inner = self._inner(_Summing(objective.forward, objective.task, running), 1)
            (loss, grads, aux), after = inner(params | widened(shared), *part, step)
            return {
                name: grads[name] if name in running else stochastic_add(total, grads[name], key)
                for (name, total), key in zip(sums.items(), keys.values(), strict=True)
            }, (loss, aux, after)

        split = jax.tree.map(lambda a: a.reshape(parts, -1, *a.shape[1:]), (tokens, carry))
        zeros = jax.tree.map(jnp.zeros_like, objective.partitioner.blueprint.unfrozen(params))
        grads, (*each, after) = jax.lax.scan(add, zeros, split)
        loss, aux = jax.tree.map(lambda a: a.sum(0), each)
        return Totals(loss, grads, aux), jax.tree.map(lambda a: jax.lax.collapse(a, 0, 2), after)

    def _inner(self, objective: Objective, micro_batches: int) -> DeviceShare:
        inner: Any = self.inner
        return dataclasses.replace(inner, objective=objective, micro_batches=micro_batches)


@dataclasses.dataclass(frozen=True)
class _Summing(Objective):
    """The gradients of the `running` weights come out added to their totals."""

    running: dict[str, tuple[jax.Array, jax.Array]]  # name -> (total, key)

    def bind(self, params: Params) -> LanguageModel:
        leaves: dict[str, Any] = dict(params)
        for name, (total, key) in self.running.items():
            layers = jnp.arange(len(total)).reshape(-1, *[1] * (total.ndim - 1))
            leaves[name] = RunningSum(params[name], total, fold(key, layers))
        return super().bind(leaves)
