"""The reference model of DPO and GRPO: the weights that the run began with."""

from typing import Any

import jax.numpy as jnp

from ultrajax import runtime
from ultrajax.config import Config
from ultrajax.models.weights import Params
from ultrajax.training.methods.base import Method
from ultrajax.training.state import TrainState


class Reference(Method):
    """Its state is the first value of each weight that can change, in the type it is used in.

    So under LoRA it is only the adapters, which begin as nothing. Checkpoints hold it, and a
    resume therefore needs no other run.
    """

    name = "reference"

    @classmethod
    def is_enabled(cls, config: Config) -> bool:
        return config.training.task.needs_reference

    def init(self, params: Params) -> Any:
        dtype = runtime.compute_dtype(self.setting.config.training.precision)
        return {
            name: jnp.array(params[name], dtype if weight.is_castable else None)
            for name, weight in self.setting.partitioner.blueprint.weights.items()
            if not weight.frozen
        }


def reference_params(state: TrainState) -> Params:
    return state.params | state.methods[Reference.name]
