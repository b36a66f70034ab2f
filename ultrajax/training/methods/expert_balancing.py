"""Evens out the experts' loads with no loss term, through a bias on their choice (DeepSeek-V3)."""

import jax
import jax.numpy as jnp

from ultrajax.config import Config
from ultrajax.config.transformer import TransformerConfig
from ultrajax.models.context import Aux
from ultrajax.models.transformer.experts import VISITS
from ultrajax.training.methods.base import Method, Metrics, Setting
from ultrajax.training.state import TrainState


class ExpertBalancing(Method):
    name = "expert_balancing"

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        model, weights = setting.config.model, setting.partitioner.blueprint.weights
        assert isinstance(model, TransformerConfig)
        self._rate = model.moe.bias_update_rate
        # A frozen router keeps its bias: an adapter must fit the base as it was published.
        self._biases = {
            name: weight.layers
            for name, weight in weights.items()
            if weight.role == "choice_bias"
            and weights[name.removesuffix("choice_bias") + "router"].trained
        }

    @classmethod
    def is_enabled(cls, config: Config) -> bool:
        return isinstance(config.model, TransformerConfig) and config.model.moe.moves_bias

    def after_update(self, state: TrainState, aux: Aux) -> tuple[TrainState, Metrics]:
        visits = aux[VISITS]
        params, steps = dict(state.params), self._rate * _towards_mean(visits)
        for name, layers in self._biases.items():
            params[name] += steps[jnp.array(layers)]
        loads = visits.max(1) / jnp.maximum(visits.sum(1), 1) * visits.shape[1]
        return state._replace(params=params), {"moe/max_step_load": loads.max()}


def _towards_mean(visits: jax.Array) -> jax.Array:
    """int32[layers, E]: the sign of mean - visits. In integers, so no split can round it apart."""
    mean, rest = jnp.divmod(visits.sum(1, keepdims=True), visits.shape[1])
    return jnp.where(visits == mean, jnp.sign(rest), jnp.sign(mean - visits))
