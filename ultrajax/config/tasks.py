"""`training.task`: what a run learns."""

import re
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator

from ultrajax.config.base import Location, Section
from ultrajax.config.methods import GivenFunction

RECORD_TASKS = ("dpo", "grpo")
"""Those that read records of their own kind, and give each row to one record."""
_USUAL_COMPLETION_TOKENS = 256


class _Task(Section):
    @property
    def needs_reference(self) -> bool:
        """Whether the run keeps the weights that it began with."""
        return False


class NextTokenConfig(_Task):
    """Predict the next token: pre-training, and supervised tuning."""

    type: Literal["next_token"] = "next_token"


class DpoConfig(_Task):
    """Prefer each record's `chosen` reply to its `rejected` one. A row holds both."""

    type: Literal["dpo"] = "dpo"
    loss: Literal["dpo", "sigmoid", "ipo", "simpo"] = "dpo"
    """`sigmoid` is TRL's name for `dpo`. `simpo` needs no reference model."""
    beta: PositiveFloat = Field(
        default_factory=lambda keys: 2.0 if keys["loss"] == "simpo" else 0.1
    )
    """The higher, the nearer the model stays to its start: 0.1, or 2 for `simpo`."""
    margin: NonNegativeFloat = 0.5
    """SimPO's gamma: by how much the chosen reply's reward should lead."""

    @property
    def needs_reference(self) -> bool:
        return self.loss != "simpo"


class GrpoConfig(_Task):
    """Sample a group of completions of each prompt, and favour the better rewarded."""

    type: Literal["grpo"] = "grpo"
    rewards: tuple[str, ...] = Field(min_length=1)
    """`exact_match`, `numeric`, `format`, a registered name, `file.py:name` or `module:name`."""
    reward_weights: tuple[float, ...] | None = None
    """A factor for each reward in their sum (under GDPO, once it is normalised); unset: all 1."""
    group_size: int = Field(8, ge=2)
    """Completions of each prompt. Each is a row, so it must divide the rows of a step."""
    kl: NonNegativeFloat = 0.0
    """Weight of the KL divergence from the first weights; at 0 they are not kept."""
    loss: Literal["grpo", "dapo", "dr_grpo"] = "dapo"
    """Average over each completion's tokens, over the step's, or over `max_completion_tokens`."""
    scale_rewards: bool = Field(default_factory=lambda keys: keys["loss"] != "dr_grpo")
    """Divide advantages by the group's standard deviation: true, except for `dr_grpo`."""
    max_completion_tokens: PositiveInt | None = None
    """The rest of `training.block_size` is the prompt's; unset: half of it, and at most 256."""
    temperature: PositiveFloat = 1.0
    """Of the sampler, and so of the probabilities that are learned."""
    rollout_rows: PositiveInt = 128
    """Completions that a data replica samples at once, in whole groups. Lower it to save memory."""
    answer_field: str = "answer"
    """The record's field with which `exact_match` and `numeric` compare."""
    format_pattern: str = r"<think>.*?</think>\s*\S.*"
    """The regular expression that `format` wants a whole completion to match."""

    @property
    def needs_reference(self) -> bool:
        return self.kl > 0

    @property
    def rewards_needing_answers(self) -> list[str]:
        return [name for name in self.rewards if name in ("exact_match", "numeric")]

    def completion_tokens(self, block_size: int) -> int:
        return self.max_completion_tokens or max(1, min(_USUAL_COMPLETION_TOKENS, block_size // 2))

    @field_validator("rewards", mode="wrap")
    @classmethod
    def _name_functions(cls, given: Any, validate: Callable[[Any], Any]) -> tuple[str, ...]:
        if not isinstance(given, tuple):
            return tuple(validate(given))
        named = tuple(GivenFunction.of(each) if callable(each) else each for each in given)
        validate(named)  # which would turn them into plain strings
        return named

    def broken_rules(self) -> Iterator[str]:
        if self.reward_weights is not None and len(self.reward_weights) != len(self.rewards):
            yield (
                f"training.task.reward_weights has {len(self.reward_weights)} entries, and "
                f"training.task.rewards has {len(self.rewards)}"
            )
        try:
            re.compile(self.format_pattern)
        except re.error as error:
            yield f"training.task.format_pattern is no regular expression: {error}"


class DistillConfig(_Task):
    """Match a teacher's probabilities for each next token of the dataset."""

    type: Literal["distill"] = "distill"
    teacher: Location
    """A run, a checkpoint or a Hub id, of any family but with the same tokenizer."""
    temperature: PositiveFloat = 1.0
    """Both models' logits are divided by it, and the divergence is multiplied by its square."""
    text_weight: float = Field(0.0, ge=0, le=1)
    """The share of the loss that is the cross-entropy with the text."""


TaskConfig = Annotated[
    NextTokenConfig | DpoConfig | GrpoConfig | DistillConfig, Field(discriminator="type")
]
