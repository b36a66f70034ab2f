"""The `optimizer` table and its learning-rate schedules."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator

from ultrajax.config.base import Section, Span

BuiltInOptimizer = Literal["adamw", "bitnet_published", "muon_hybrid_exp"]
GIVEN = "given"  # The name under which a run records the `optimizer` argument of `train`.


class _Schedule(Section):
    initial_lr: PositiveFloat | None = None
    """The rate that the schedule starts from, after warm-up; by default `learning_rate`."""
    warmup_steps: Span | Literal["auto"] | None = None
    """The rate first climbs linearly for this long; `auto` is a tenth of the run, up to 10,000."""


class ConstantSchedule(_Schedule):
    """The same rate at every step."""

    type: Literal["constant"] = "constant"


class CosineSchedule(_Schedule):
    """Half a cosine down to `min_lr`, which then holds."""

    type: Literal["cosine"] = "cosine"
    min_lr: NonNegativeFloat = 0.0
    """The final rate, at most the initial one."""
    num_iters: Span | None = None
    """Steps to the final rate, with warm-up; the run's length if unset or under `epochs`."""


class LinearSchedule(_Schedule):
    """A straight line to `final_lr`, which then holds."""

    type: Literal["linear"] = "linear"
    final_lr: NonNegativeFloat
    """The final rate."""
    num_iters: Span | None = None
    """Steps to the final rate, with warm-up; the run's length if unset or under `epochs`."""


class ExponentialSchedule(_Schedule):
    """The rate changes by one factor at every step."""

    type: Literal["exponential"] = "exponential"
    gamma: PositiveFloat
    """The factor per step."""


class StepSchedule(_Schedule):
    """The rate changes by one factor at fixed intervals."""

    type: Literal["step"] = "step"
    gamma: PositiveFloat = 0.1
    """The factor per interval."""
    step_size: Span | None = None
    """Steps per interval; by default the run's length."""


class NoamSchedule(_Schedule):
    """A linear climb, then the inverse square root of the step."""

    type: Literal["noam"] = "noam"
    initial_lr: PositiveFloat | None = None
    """The peak is this over sqrt(`model_size` * `warmup_steps`); by default `learning_rate`."""
    warmup_steps: Span | None = None
    """The step of the peak; by default the run's length."""
    model_size: PositiveInt | None = None
    """The width that scales the rate; by default `model.mup_base_width` or `model.n_embd`."""


class WsdSchedule(_Schedule):
    """Warm-up, a stable rate, and a linear decay at the end of the run."""

    type: Literal["wsd"] = "wsd"
    final_lr: NonNegativeFloat = 0.0
    """The rate that the decay ends at."""
    decay_fraction: float = Field(default=0.2, ge=0, le=1)
    """The share of the run that the decay takes."""


ScheduleConfig = Annotated[
    ConstantSchedule
    | CosineSchedule
    | LinearSchedule
    | ExponentialSchedule
    | StepSchedule
    | NoamSchedule
    | WsdSchedule,
    Field(discriminator="type"),
]


class MuonConfig(Section):
    """Muon, which `muon_hybrid_exp` uses for hidden matrices. AdamW takes the other weights."""

    enabled: bool = False
    """Must be true under `muon_hybrid_exp`."""
    momentum: float = 0.95
    """Decay of the momentum, between 0 and 1."""
    ns_steps: int = 5
    """Newton-Schulz iterations; above 0."""
    polar_express: bool = False
    """Give each iteration its own best polynomial, which lifts small singular values sooner."""
    variance_decay: float | None = Field(default=None, ge=0, lt=1)
    """If set, evens out the neurons' updates by mean squares that decay so, as NorMuon does."""
    nesterov: bool = True
    """Use Nesterov's momentum."""
    split_decoder_heads: bool = True
    """Treat each head of a Dragon as a matrix of its own, rather than stack them by rows."""
    adjust_lr_fn: Literal["match_rms_adamw"] = "match_rms_adamw"
    """Updates are scaled to the size of AdamW's, so one rate serves both."""
    target_modules: tuple[str, ...] | None = None
    """The matrices, by their own names (`encoder`, `query`, `up`); by default the hidden ones."""

    def broken_rules_in_use(self) -> Iterator[str]:
        if not self.enabled:
            yield 'optimizer.name = "muon_hybrid_exp" needs optimizer.muon.enabled = true'
        if not 0 < self.momentum < 1:
            yield f"optimizer.muon.momentum = {self.momentum} must be above 0 and below 1"
        if self.ns_steps == 0:
            yield "optimizer.muon.ns_steps = 0 must be greater than 0"
        if self.target_modules == ():
            yield "optimizer.muon.target_modules must not be empty"


def _default_beta2(keys: dict[str, Any]) -> float:
    return 0.95 if keys["name"] == "bitnet_published" else 0.999


class OptimizerConfig(Section):
    """The update rule, gradient clipping and the learning rate."""

    name: BuiltInOptimizer | str = "adamw"
    """`bitnet_published` is AdamW with BitNet's defaults. Other names are those of plug-ins."""
    learning_rate: PositiveFloat
    """The rate, which `lr_schedule` varies."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled decay of matrices and embeddings, times the rate. Gains and biases never decay."""
    weight_decay_final: NonNegativeFloat | None = None
    """Where the decay ramps to in the run's second half; 0 under `bitnet_published` if unset."""
    cautious_decay: bool = False
    """Decay only the elements that the step's update also moves towards zero."""
    beta1: float = Field(default=0.9, ge=0, lt=1)
    """Decay of Adam's first moment."""
    beta2: float = Field(default_factory=_default_beta2, ge=0, lt=1)
    """Decay of Adam's second moment; by default 0.999, or 0.95 under `bitnet_published`."""
    eps: PositiveFloat = 1e-8
    """Added to the root of the second moment."""
    grad_clip_norm: PositiveFloat | None = None
    """Scale a step's gradient down to this norm, taken over all parameters."""
    grad_clip_value: PositiveFloat | None = None
    """Clip each element of a step's gradient to this size. Excludes `grad_clip_norm`."""
    lr_schedule: ScheduleConfig | None = None
    """How the rate changes with the step; unset, `schedule_mode` decides."""
    schedule_mode: Literal["bdh_reference", "bitnet_b158_reference", "hybrid"] = "bdh_reference"
    """The first is constant. The others warm up, and fall by a third in the run's second half."""
    state_dtype: Literal["float32", "bfloat16"] = "float32"
    """Type of AdamW's and Muon's moments. `bfloat16` is rounded stochastically."""
    master_weights: bool = True
    """If false, matrices and their gradients are held in bfloat16 alone, rounded stochastically."""
    muon: MuonConfig = MuonConfig()
    """The settings of `muon_hybrid_exp`."""

    @field_validator("schedule_mode", mode="before")
    @classmethod
    def _resolve_alias(cls, mode: Any) -> Any:
        return "bdh_reference" if mode == "dragon_reference" else mode

    @property
    def is_custom(self) -> bool:
        return self.name not in get_args(BuiltInOptimizer)

    def broken_rules(self) -> Iterator[str]:
        if self.grad_clip_norm is not None and self.grad_clip_value is not None:
            yield "optimizer.grad_clip_norm and optimizer.grad_clip_value are both set; keep one"
        if self.name == "muon_hybrid_exp":
            yield from self.muon.broken_rules_in_use()
        if self.is_custom and self.state_dtype != "float32":
            yield (
                f'optimizer.state_dtype = "{self.state_dtype}" needs AdamW or Muon, not '
                f'optimizer.name = "{self.name}"'
            )
        schedule = self.lr_schedule
        if isinstance(schedule, CosineSchedule):
            key = "lr_schedule.initial_lr" if schedule.initial_lr else "learning_rate"
            peak = schedule.initial_lr or self.learning_rate
            if schedule.min_lr > peak:
                yield (
                    f"optimizer.lr_schedule.min_lr = {schedule.min_lr} must not exceed "
                    f"optimizer.{key} = {peak}"
                )
