"""The `model.mla` table."""

from pydantic import PositiveInt

from ultrajax.config.base import Section


class MlaConfig(Section):
    """Multi-head latent attention. `model.head_dim` is the whole width of a query or key."""

    query_rank: PositiveInt | None = None
    """Width of the latent that the queries come from. Unset: they come from the input."""
    kv_rank: PositiveInt = 512
    """Width of the latent that all keys and values come from."""
    rope_dim: PositiveInt = 64
    """The last elements of a query or key, which are rotated. All heads' keys share them."""
    value_dim: PositiveInt = 128
    """Width of a head's values; at most `model.head_dim`."""
