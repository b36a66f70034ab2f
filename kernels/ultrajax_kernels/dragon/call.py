"""The arguments of one call of `dragon_read` or `dragon_gate`."""

import dataclasses

import jax
from jax.typing import ArrayLike

from ultrajax_kernels.dragon.drive import Drive
from ultrajax_kernels.shapes import require_shape

CODES = ("rope", "pope", "alibi")
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Read:
    """See `dragon_read`. Positions and fractions are None under "alibi", which reads neither."""

    u: jax.Array
    encoder: jax.Array
    positions: jax.Array | None
    fractions: jax.Array | None
    log_decay: jax.Array | None
    state: jax.Array | None
    starts: jax.Array | None
    code: str = dataclasses.field(metadata=_STATIC)
    threshold: float = dataclasses.field(metadata=_STATIC)
    chunk_size: int | None = dataclasses.field(metadata=_STATIC)

    def check(self) -> None:
        """Raises ValueError unless the arguments fit one another."""
        rows, tokens, width, heads, neurons = _sizes(self.u, self.encoder)
        if self.code not in CODES:
            raise ValueError(f"code must be one of {', '.join(CODES)}, not {self.code!r}")
        if self.code != "alibi" and (self.positions is None or self.fractions is None):
            raise ValueError(f"the {self.code} code needs positions and fractions")
        if self.code == "rope" and neurons % 2:
            raise ValueError(f"the rope code needs an even number of neurons, not {neurons}")
        if self.chunk_size is not None and self.chunk_size < 1:
            raise ValueError(f"chunk_size must be at least 1, not {self.chunk_size}")
        keys = 2 * neurons if self.code == "pope" else neurons
        require_shape("positions", self.positions, (rows, tokens), (1, tokens))
        require_shape(
            "fractions", self.fractions, (neurons // 2 if self.code == "rope" else neurons,)
        )
        require_shape("log_decay", self.log_decay, (heads,))
        require_shape("state", self.state, (rows, heads, keys, width))
        require_shape("starts", self.starts, (rows, tokens))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Gate:
    """See `dragon_gate`. Arguments that only dropout reads are None without it."""

    u: jax.Array
    read: jax.Array
    encoder: jax.Array
    encoder_v: jax.Array
    decoder: jax.Array
    dropout_seeds: jax.Array | None
    first_head: ArrayLike | None
    first_neuron: ArrayLike | None
    drive: Drive | None  # a back end may take this way to the gradients of u and the encoder
    thresholds: tuple[float, float] = dataclasses.field(metadata=_STATIC)
    dropout_rate: float = dataclasses.field(metadata=_STATIC)

    def check(self) -> None:
        """Raises ValueError unless the arguments fit one another."""
        rows, tokens, width, heads, neurons = _sizes(self.u, self.encoder)
        if self.dropout_rate and self.dropout_seeds is None:
            raise ValueError("a dropout_rate above 0 needs dropout_seeds")
        require_shape("read", self.read, (rows, heads, tokens, width), (rows, 1, tokens, width))
        require_shape("encoder_v", self.encoder_v, (heads, width, neurons))
        require_shape("decoder", self.decoder, (heads, neurons, width))
        require_shape("dropout_seeds", self.dropout_seeds, (rows, tokens))


def _sizes(u: jax.Array, encoder: jax.Array) -> tuple[int, ...]:
    """B, T, D, H and N."""
    if u.ndim != 3 or encoder.ndim != 3 or u.shape[2] != encoder.shape[1] or not u.shape[1]:
        shapes = f"u is {u.shape} and encoder {encoder.shape}"
        raise ValueError(f"Dragon takes u[B, T, D] with T > 0 and encoder[H, D, N], but {shapes}")
    return (*u.shape, encoder.shape[0], encoder.shape[2])
