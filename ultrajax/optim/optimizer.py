"""Clipping, and AdamW, Muon or a user's rule, over a flat dict of parameters."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ultrajax import registry
from ultrajax.config import Config
from ultrajax.config.optimizer import GIVEN, OptimizerConfig
from ultrajax.errors import InputError
from ultrajax.models import mup
from ultrajax.models.rounding import widened
from ultrajax.models.stack import FEW_LAYERS
from ultrajax.models.weights import Params, Weight
from ultrajax.optim import schedules
from ultrajax.optim.custom import CustomRule, OptimizerFactory
from ultrajax.optim.hyperparameters import Hyperparameters
from ultrajax.optim.muon import Muon
from ultrajax.optim.rates import RateFactors
from ultrajax_kernels.backends import current_target

Moments = dict[str, Any]
"""The optimiser's state. Its keys and field names are stored in checkpoints."""


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """The rate follows the run's step, not optax's count, which a skipped step leaves behind."""

    config: OptimizerConfig
    weights: Mapping[str, Weight]
    hyperparameters: Callable[[jax.Array], Hyperparameters]  # of a step
    factors: RateFactors
    muon: Muon | None
    custom: CustomRule | None
    uses_mup: bool
    is_pipelined: bool

    @classmethod
    def of(
        cls,
        config: Config,
        weights: Mapping[str, Weight],
        total_steps: int,
        dtype: jnp.dtype,
        mesh: jax.sharding.Mesh,
        given: OptimizerFactory | None = None,
    ) -> "Optimizer":
        """`given` is the argument of `train`."""
        keys, schedule = config.optimizer, schedules.of_run(config, total_steps)
        factors = RateFactors(config.training, weights, total_steps)
        muon = Muon(keys.muon, weights, dtype, mesh) if keys.name == "muon_hybrid_exp" else None
        custom = CustomRule(_factory(keys.name, given), schedule) if keys.is_custom else None
        hyperparameters = functools.partial(Hyperparameters.at, config, total_steps)
        uses_mup = config.model.mup_base_width is not None
        is_pipelined = config.parallel.pipeline.enabled
        return cls(keys, weights, hyperparameters, factors, muon, custom, uses_mup, is_pipelined)

    def holding(self, values: Hyperparameters) -> "Optimizer":
        """With these values at every step."""
        return dataclasses.replace(self, hyperparameters=lambda _: values)

    def stored(self, params: Params) -> Params:
        """In the types that the state holds them in."""
        if self.config.master_weights:
            return params
        matrices = {k: v for k, v in self.trained(params).items() if self.weights[k].is_castable}
        return params | optax.tree.cast(matrices, jnp.bfloat16)

    def init(self, params: Params) -> Moments:
        moments: Moments = {"backbone": self.factors.init()}
        if self.custom:
            return moments | {"custom": self.custom.init(widened(self.trained(params)))}
        like = optax.tree.cast(self.trained(params), self.config.state_dtype)
        moments |= {"adam": optax.scale_by_adam().init(self._for_adam(like))}
        if self.muon and self.config.muon.variance_decay is not None:
            moments |= {"muon_variance": self.muon.init_variances(like)}
        return moments | ({"muon": self.muon.init(like)} if self.muon else {})

    def widened(self, params: Params, moments: Moments) -> tuple[Params, Moments]:
        """In float32, for `update`. The state of a user's rule is its own affair."""
        own = moments if self.custom else widened(moments)
        return params | widened(self.trained(params)), own

    def state_fields(self, moments: Moments) -> list[str]:
        """Such as `0.count` and `0.mu`: enough to tell most of optax's optimisers apart."""
        paths = (path for path, _ in jax.tree.leaves_with_path(moments["custom"]))
        fields = (
            [key for key in path if getattr(key, "key", 0) not in self.weights] for path in paths
        )
        return sorted({jax.tree_util.keystr(tuple(f), simple=True, separator=".") for f in fields})

    def trained(self, arrays: Params) -> Params:
        """Leaves out the weights that no gradient changes."""
        return {name: array for name, array in arrays.items() if self.weights[name].trained}

    def rate(self, step: jax.Array) -> jax.Array:
        return jnp.asarray(self.hyperparameters(step).rate)

    def norm(self, grads: Params) -> jax.Array:
        """Of all of `grads` together."""
        holds_all_layers = current_target().platform == "gpu" and not self.is_pipelined

        def squares(name: str, grad: jax.Array) -> Any:
            # A shallow stack's gradient is a sum of padded layers, which a GPU is slow to reduce.
            if holds_all_layers and 0 < len(self.weights[name].layers) <= FEW_LAYERS:
                return sum(grad[layer] ** 2 for layer in range(len(grad)))
            return grad**2

        return jnp.sqrt(sum(squares(name, grads[name]).sum() for name in sorted(grads)))

    def clip(self, grads: Params, norm: jax.Array) -> Params:
        """`norm` is that of all of `grads`; the step has it already."""
        limit = self.hyperparameters(jnp.int32(0)).clip_limit  # which no step changes
        if self.config.grad_clip_norm:
            return optax.tree.scale(limit / jnp.maximum(norm, limit), grads)
        if self.config.grad_clip_value:
            return optax.tree.clip(grads, -limit, limit)
        return grads

    def update(
        self,
        params: Params,
        moments: Moments,
        grads: Params,
        step: jax.Array,
        skipped: jax.Array | int = 0,
    ) -> tuple[Params, Moments]:
        moments = dict(moments)
        if self.custom:
            changes, moments["custom"] = self.custom.update(
                self.trained(params), moments["custom"], grads, skipped
            )
            factor = functools.partial(
                self.factors.of_weight, step=step, backbone=moments["backbone"]
            )
            return params | {k: params[k] + factor(k) * v for k, v in changes.items()}, moments
        hyper = self.hyperparameters(step)
        directions, moments["adam"] = _adam(self._for_adam(grads), moments["adam"], hyper)
        if self.muon:
            orthogonal, moments["muon"] = self.muon.update(
                grads, moments["muon"], hyper.muon_momentum
            )
            if "muon_variance" in moments:
                orthogonal, moments["muon_variance"] = self.muon.normalized(
                    orthogonal, moments["muon_variance"]
                )
            directions |= orthogonal
        if self.uses_mup:  # It leaves the decay alone, which then acts alike at any width.
            directions = {k: v * hyper.width_ratio ** self._power(k) for k, v in directions.items()}
        updated = dict(params)
        for name, direction in directions.items():
            decay = hyper.weight_decay if self.weights[name].decays else 0.0
            if self.config.cautious_decay:
                decay = jnp.where(direction * params[name] > 0, decay, 0)
            own_rate = hyper.rate * self.factors.of_weight(name, step, moments["backbone"])
            updated[name] = params[name] - own_rate * (direction + decay * params[name])
        return updated, moments

    def _power(self, name: str) -> float:
        powers = mup.POWERS[self.weights[name].mup_kind]
        return powers.muon if self.muon and name in self.muon.shapes else powers.adam

    def _for_adam(self, arrays: Params) -> Params:
        taken = self.muon.shapes if self.muon else ()
        return {name: array for name, array in self.trained(arrays).items() if name not in taken}


def _adam(grads: Params, state: Any, hyper: Hyperparameters) -> tuple[Params, Any]:
    """`optax.scale_by_adam`, which would take 1 - beta in float32 if it were given an array."""
    count = optax.safe_increment(state.count)
    mu = {k: hyper.one_minus_beta1 * g + hyper.beta1 * state.mu[k] for k, g in grads.items()}
    nu = {k: hyper.one_minus_beta2 * g**2 + hyper.beta2 * state.nu[k] for k, g in grads.items()}
    filled1, filled2 = 1 - hyper.beta1**count, 1 - hyper.beta2**count
    directions = {k: mu[k] / filled1 / (jnp.sqrt(nu[k] / filled2) + hyper.eps) for k in grads}
    return directions, optax.ScaleByAdamState(count, mu, nu)


def _factory(name: str, given: OptimizerFactory | None) -> OptimizerFactory:
    if name != GIVEN:
        return registry.lookup("optimizer", name)
    if given is None:
        raise InputError(
            f'optimizer.name = "{GIVEN}" stands for an optimiser that was given in Python. Pass '
            "the same one again: ultrajax.train(config, optimizer=...)."
        )
    return given
