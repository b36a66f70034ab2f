"""`model.gated_delta`: the mixer of the layers whose `mixer` is `gated_delta`."""

from collections.abc import Iterator

from pydantic import Field, PositiveFloat, PositiveInt

from ultrajax.config.base import Section


class GatedDeltaConfig(Section):
    """A Gated DeltaNet mixer. Its norm takes `model.norm_eps`."""

    key_heads: PositiveInt = 6
    """Heads of queries and keys."""
    value_heads: PositiveInt = Field(default_factory=lambda keys: keys["key_heads"])
    """Heads of values, each with a state: a multiple of `key_heads`, and by default as many."""
    key_dim: PositiveInt = 128
    """Width of a head's queries and keys."""
    value_dim: PositiveInt = 128
    """Width of a head's values."""
    d_conv: PositiveInt = 4
    """Tokens that the causal convolutions span."""
    conv_bias: bool = False
    """Give the convolutions a bias."""
    dt_min: PositiveFloat = 0.001
    """Step sizes, which multiply the decay rates, start log-uniform between this and `dt_max`."""
    dt_max: PositiveFloat = 0.1
    """Largest initial step size."""

    def broken_rules(self) -> Iterator[str]:
        table = "model.gated_delta"
        if self.value_heads % self.key_heads:
            yield (
                f"{table}.key_heads = {self.key_heads} must divide "
                f"{table}.value_heads = {self.value_heads}"
            )
        if self.dt_min > self.dt_max:
            yield f"{table}.dt_min = {self.dt_min} must not exceed {table}.dt_max = {self.dt_max}"
