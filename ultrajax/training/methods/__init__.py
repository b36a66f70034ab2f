"""Methods that attach to the training step. `base.Method` names the points where they can."""

from ultrajax.training.methods.base import Method, Setting
from ultrajax.training.methods.continual_backprop import ContinualBackprop
from ultrajax.training.methods.dynamic_reasoning import DynamicReasoning
from ultrajax.training.methods.expert_balancing import ExpertBalancing
from ultrajax.training.methods.gdpo import Gdpo
from ultrajax.training.methods.reference import Reference
from ultrajax.training.methods.weight_average import WeightAverage

METHODS: list[type[Method]] = [
    DynamicReasoning,
    ExpertBalancing,
    ContinualBackprop,
    Gdpo,
    Reference,
    WeightAverage,
]
"""In the order in which they act."""


def enabled_methods(setting: Setting) -> tuple[Method, ...]:
    return tuple(method(setting) for method in METHODS if method.is_enabled(setting.config))
