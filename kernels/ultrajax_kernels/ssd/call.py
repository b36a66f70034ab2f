"""The arguments of one call of Mamba-2's or Mamba-3's recurrence."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ultrajax_kernels.shapes import require_shape


class TrapezoidalState(NamedTuple):
    """What Mamba-3 carries from one token to the next, all in float32."""

    h: jax.Array  # [B, J, P, S]
    angles: jax.Array  # [B, J, M], in radians
    key: jax.Array  # [B, J, S]: the last token's, biased and turned
    value: jax.Array  # [B, J, P]: the last token's


def trapezoidal_state(rows: int, heads: int, width: int, size: int, pairs: int) -> TrapezoidalState:
    """The empty state for B = rows, J = heads, P = width, S = size and M = pairs."""
    shapes = (width, size), (pairs,), (size,), (width,)
    return TrapezoidalState(*(jnp.zeros((rows, heads, *shape), jnp.float32) for shape in shapes))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Trapezoid:
    """What Mamba-3 adds to Mamba-2's arguments; see `ssd_trapezoidal`."""

    mix: jax.Array
    rate: jax.Array
    write_bias: jax.Array
    read_bias: jax.Array


State = jax.Array | TrapezoidalState


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Call:
    """See `ssd`. With `trapezoid`, the state is a TrapezoidalState."""

    v: jax.Array
    step: jax.Array
    log_decay: jax.Array
    write: jax.Array
    read: jax.Array
    skip: jax.Array | None
    state: State | None
    starts: jax.Array | None
    trapezoid: Trapezoid | None
    chunk_size: int = dataclasses.field(metadata={"static": True})

    def check(self) -> None:
        """Raises ValueError unless the arguments fit one another."""
        v, write = self.v, self.write
        shapes = f"v is {v.shape} and write {write.shape}"
        if v.ndim != 4 or write.ndim != 4 or v.shape[:2] != write.shape[:2]:
            raise ValueError(f"ssd takes v[B, T, J, P] and write[B, T, G, S], but {shapes}")
        if not v.size or not write.size or v.shape[2] % write.shape[2]:
            raise ValueError(f"ssd needs no empty axis, and J a multiple of G, but {shapes}")
        if not v.dtype == write.dtype == self.read.dtype:
            dtypes = f"{v.dtype}, {write.dtype} and {self.read.dtype}"
            raise ValueError(f"v, write and read differ in dtype: {dtypes}")
        if self.chunk_size < 1:
            raise ValueError(f"chunk_size must be at least 1, not {self.chunk_size}")
        if self.state is not None and isinstance(self.state, TrapezoidalState) != bool(
            self.trapezoid
        ):
            kind = "a TrapezoidalState" if self.trapezoid else "an array"
            raise ValueError(f"state must be {kind}, not {type(self.state).__name__}")
        for name, (value, shape) in self._expected_shapes().items():
            require_shape(name, value, shape)
        if self.trapezoid and not 1 <= self.trapezoid.rate.shape[2] <= write.shape[3] // 2:
            pairs, size = self.trapezoid.rate.shape[2], write.shape[3]
            raise ValueError(f"rate must turn 1 to S / 2 pairs, but M is {pairs} and S {size}")

    def _expected_shapes(self) -> dict[str, tuple[jax.Array | None, tuple[int, ...]]]:
        rows, tokens, heads, width = self.v.shape
        size = self.write.shape[3]
        expected: dict[str, tuple[jax.Array | None, tuple[int, ...]]] = {
            "step": (self.step, (rows, tokens, heads)),
            "log_decay": (self.log_decay, (rows, tokens, heads)),
            "read": (self.read, self.write.shape),
            "skip": (self.skip, (heads,)),
            "starts": (self.starts, (rows, tokens)),
        }
        if not isinstance(self.state, TrapezoidalState):
            expected["state"] = self.state, (rows, heads, width, size)
        if self.trapezoid:
            pairs = self.trapezoid.rate.shape[-1]
            expected["mix"] = self.trapezoid.mix, (rows, tokens, heads)
            expected["rate"] = self.trapezoid.rate, (rows, tokens, pairs)
            expected["write_bias"] = self.trapezoid.write_bias, (heads, size)
            expected["read_bias"] = self.trapezoid.read_bias, (heads, size)
            if isinstance(self.state, TrapezoidalState):
                shapes = (width, size), (pairs,), (size,), (width,)
                for name, value, shape in zip(self.state._fields, self.state, shapes, strict=True):
                    expected[f"state.{name}"] = value, (rows, heads, *shape)
        return expected
