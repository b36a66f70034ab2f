"""The `model.lora` table."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat

from ultrajax.config.base import Section

Pattern = Annotated[str, Field(min_length=1)]
"""Whole parts of a weight's dotted name, with the wildcards `*`, `?` and `[ab]`."""


class LoraConfig(Section):
    """Freezes the model, and adds a trained product of two narrow matrices to its projections."""

    rank: int = Field(default=16, gt=0, le=4096)
    """Inner size of each adapter."""
    alpha: PositiveFloat | None = None
    """An adapter's product is scaled by `alpha / rank`; by 1 if unset."""
    targets: tuple[Pattern, ...] = Field(default=("*",), min_length=1)
    """Patterns of the projections that get an adapter, such as `query` or `feed_forward`."""
    base_bits: Literal[16, 8, 4] = 16
    """Bits per frozen weight of a projection. 16 stands for the type of the computation."""

    @property
    def scale(self) -> float:
        return (self.alpha or self.rank) / self.rank
