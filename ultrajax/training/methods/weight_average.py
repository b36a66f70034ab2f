"""An exponential moving average of the weights, which training itself never reads."""

from typing import Any

import jax
import jax.numpy as jnp

from ultrajax.config import Config
from ultrajax.models.context import Aux
from ultrajax.models.rounding import widened
from ultrajax.models.weights import Params
from ultrajax.training.methods.base import Method, Metrics
from ultrajax.training.state import TrainState


class WeightAverage(Method):
    """Its state is the averaged `params`, and the `mass`: the sum of the factors in them.

    Dividing by the mass, as Adam corrects its bias, leaves no trace of the initial weights.
    """

    name = "ema"

    @classmethod
    def is_enabled(cls, config: Config) -> bool:
        return config.training.ema_decay is not None

    def init(self, params: Params) -> Any:
        params = self.setting.partitioner.blueprint.unfrozen(params)
        params = params | widened(self.setting.optimizer.trained(params))
        return {"params": jax.tree.map(jnp.copy, params), "mass": jnp.float32(0)}

    def after_update(self, state: TrainState, aux: Aux) -> tuple[TrainState, Metrics]:
        own, decay = state.methods[self.name], self.setting.config.training.ema_decay
        assert decay is not None
        mass = decay * own["mass"] + 1
        params = {
            name: mean + ((state.params[name] - mean) / mass).astype(mean.dtype)
            for name, mean in own["params"].items()
        }
        return self.with_own(state, {"params": params, "mass": mass}), {}


def averaged_params(state: TrainState) -> Params | None:
    own = state.methods.get(WeightAverage.name)
    return state.params | own["params"] if own else None
