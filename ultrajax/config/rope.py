"""The `model.rope_scaling` table."""

from collections.abc import Iterator
from typing import Literal

from pydantic import Field, PositiveFloat

from ultrajax.config.base import Section

_ORIGINAL = "original_max_position_embeddings"
# What each method reads besides `factor`.
SCALING_KEYS = {
    "llama3": (_ORIGINAL, "low_freq_factor", "high_freq_factor"),
    "linear": (),
    "yarn": (_ORIGINAL, "beta_fast", "beta_slow", "truncate", "attention_factor"),
    "longrope": (_ORIGINAL, "short_factor", "long_factor", "attention_factor"),
}


class RopeScalingConfig(Section):
    """Stretches the rotary frequencies over a longer context, under Hugging Face's names."""

    rope_type: Literal["llama3", "linear", "yarn", "longrope"] = "llama3"
    """The method. `linear` slows every frequency, and `llama3` and `yarn` only the slow ones."""
    factor: float = Field(ge=1)
    """How many times longer the context becomes."""
    low_freq_factor: PositiveFloat | None = None
    """`llama3`: a frequency with fewer turns than this in the original context is fully scaled."""
    high_freq_factor: PositiveFloat | None = None
    """`llama3`: a frequency with more turns than this in the original context is left alone."""
    original_max_position_embeddings: int | None = Field(default=None, gt=1)
    """Length of the original context, in tokens. Every method but `linear` needs it."""
    beta_slow: PositiveFloat = 1.0
    """`yarn`: as `low_freq_factor`."""
    beta_fast: PositiveFloat = 32.0
    """`yarn`: as `high_freq_factor`."""
    truncate: bool = True
    """`yarn`: round the ends of the ramp between the two outwards, to whole frequencies."""
    attention_factor: PositiveFloat | None = None
    """`yarn` and `longrope`: multiplies rotated queries and keys; by default as in their papers."""
    short_factor: tuple[PositiveFloat, ...] | None = None
    """`longrope`: a divisor for each frequency, in rows and caches within the original context."""
    long_factor: tuple[PositiveFloat, ...] | None = None
    """`longrope`: the same in longer ones."""

    def broken_rules(self) -> Iterator[str]:
        for key in SCALING_KEYS[self.rope_type]:
            if getattr(self, key) is None and key != "attention_factor":
                yield (
                    f'model.rope_scaling.rope_type = "{self.rope_type}" needs '
                    f"model.rope_scaling.{key}"
                )
        for low, high in (("low_freq_factor", "high_freq_factor"), ("beta_slow", "beta_fast")):
            least, most = getattr(self, low), getattr(self, high)
            if least and most and most <= least:
                yield (
                    f"model.rope_scaling.{high} = {most} must exceed "
                    f"model.rope_scaling.{low} = {least}"
                )

    def broken_rules_for(self, rotated: int) -> Iterator[str]:
        """Those that depend on how many elements of a head are rotated."""
        for key in ("short_factor", "long_factor") if self.rope_type == "longrope" else ():
            if (count := len(getattr(self, key))) != rotated // 2:
                yield (
                    f"model.rope_scaling.{key} has {count} entries, but model.head_dim and "
                    f"model.rope_fraction give {rotated // 2} frequencies"
                )
