"""The tables under `training` for rates per module, continual backpropagation and GDPO."""

import re
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, field_validator

from ultrajax.config.base import Section
from ultrajax.config.switched import BelowOne, Count, NotNegative, Positive, Switched
from ultrajax.config.transfer import Share

RateTarget = Literal[
    "embedding",
    "normalization",
    "output_head",
    "shared_lowrank_encoder",
    "shared_lowrank_decoder",
    "shared_lowrank_decay",
    "attention",
    "mamba",
    "residual_modules",
    "other_backbone",
]


class ScaleSchedule(Section):
    """A straight line from `scale` to `final_scale`."""

    final_scale: PositiveFloat
    """The factor that the line ends at."""
    start_fraction: Share = 0.0
    """The share of the run after which the line begins."""
    end_fraction: Share = 1.0
    """The share of the run after which it ends."""


class ModuleRate(Section):
    """A factor on the learning rate of one group of weights."""

    target: RateTarget
    """The group."""
    scale: PositiveFloat
    """The factor, which scales the group's weight decay too."""
    schedule: ScaleSchedule | None = None
    """How the factor changes; constant if unset."""


def broken_rate_rules(rates: tuple[ModuleRate, ...]) -> Iterator[str]:
    targets = [rate.target for rate in rates]
    for index, rate in enumerate(rates):
        here, line = f"training.module_lr_scales[{index}]", rate.schedule
        if (first := targets.index(rate.target)) < index:
            yield f'{here}.target = "{rate.target}" repeats training.module_lr_scales[{first}]'
        if line and line.end_fraction < line.start_fraction:
            yield (
                f"{here}.schedule.end_fraction = {line.end_fraction} must be at least "
                f"{here}.schedule.start_fraction = {line.start_fraction}"
            )


class ContinualBackpropConfig(Switched):
    """Continual backpropagation: a Dragon's least useful neurons are drawn anew as it trains."""

    enabled: bool = False
    """Replace neurons."""
    target: Literal["shared_lowrank_latents"] = "shared_lowrank_latents"
    """What is replaced. A unit is one neuron index, in all heads."""
    utility_decay: BelowOne = 0.99
    """Decay of a unit's running activity."""
    replacement_rate: Positive = 1e-4
    """The share of the mature units that is replaced per step."""
    maturity_steps: Count = 100
    """A unit is safe for this many steps."""
    sample_interval_steps: Count = 8
    """Steps between measurements of the activity."""
    replace_interval_steps: Count = 64
    """Steps between rounds of replacement."""
    utility_epsilon: Positive = 1e-6
    """The least size of a unit's input weights, by which its utility is divided."""
    lr_coupling: Literal["none", "global_ratio", "target_group_ratio"] = "none"
    """Scale the replacement rate with the schedule, or also with `module_lr_scales`."""
    lr_coupling_power: NotNegative = 1.0
    """The power to which that ratio is raised."""

    def broken_rules(self) -> Iterator[str]:
        yield from self.out_of_bounds("training.continual_backprop")


class OpenGate(Section):
    """Every sample keeps its easy reward."""

    type: Literal["off"] = "off"


class FixedGate(Section):
    """A sample keeps its easy reward if its hard one reaches a threshold."""

    type: Literal["fixed"] = "fixed"
    threshold: float
    """The least hard reward."""


class PercentileGate(Section):
    """A sample keeps its easy reward if its hard one reaches a quantile of its group's."""

    type: Literal["percentile"] = "percentile"
    quantile: float
    """From 0 to 1, interpolated linearly."""


class GivenFunction(str):
    """A function from Python. As a string, which a run stores, it is the function's import path."""

    function: Callable[..., Any]

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "GivenFunction":
        named = function if hasattr(function, "__qualname__") else type(function)
        given = cls(f"{named.__module__}:{named.__qualname__}")
        given.function = function
        return given


class GdpoConfig(Switched):
    """GDPO: each reward is normalised on its own. Under `grpo` the first is hard, the rest easy."""

    enabled: bool = False
    """Under `next_token`, also continue each row, and add that policy gradient."""
    group_size: Count = 1
    """Samples per row. It must be 2 or more, so that they can be compared."""
    reward: str | None = None
    """`package.module:function` or `file.py:function`; by default, agreement with the text."""
    hard_weight: NotNegative = 1.0
    """Weight of the normalised hard reward."""
    easy_weight: NotNegative = 1.0
    """Weight of the normalised easy reward."""
    policy_weight: NotNegative = 1.0
    """Weight of the policy loss beside the cross-entropy."""
    policy_clip_range: NotNegative = 0.2
    """Recorded only: it clips the probability ratio, which is 1 for the trainer's new samples."""
    hard_gate: Annotated[OpenGate | FixedGate | PercentileGate, Field(discriminator="type")] = (
        PercentileGate(quantile=0.5)
    )
    """Which samples keep their easy reward; by default those from the median up."""
    norm_epsilon: float = 1e-6
    """Added to each variance; below 1e-12 it acts as that."""
    advantage_clip: NotNegative = 0.0
    """Clip advantages to this size; 0 is off."""
    advantage_ema_decay: BelowOne = 0.0
    """Normalise advantages by running statistics with this decay; 0 is off."""

    @field_validator("reward", mode="wrap")
    @classmethod
    def _name_function(cls, reward: Any, validate: Callable[[Any], str | None]) -> str | None:
        if isinstance(reward, GivenFunction):
            return reward
        return GivenFunction.of(reward) if callable(reward) else validate(reward)

    def broken_rules(self) -> Iterator[str]:
        if not self.enabled:
            return
        yield from self.out_of_bounds("training.gdpo")
        gate = self.hard_gate
        if isinstance(gate, PercentileGate) and not 0 <= gate.quantile <= 1:
            yield f"training.gdpo.hard_gate.quantile = {gate.quantile} must be from 0 to 1"
        if self.reward is not None and not re.fullmatch(r".+:[^:]+", self.reward):
            yield (
                f'training.gdpo.reward = "{self.reward}" must be "package.module:function" or '
                '"file.py:function"'
            )
