"""An adapter's factors, and the arguments of the two calls that take them."""

import dataclasses
from typing import NamedTuple

import jax

TURN = 64  # columns that each of several interleaved matrices has before the next one's
MERGE_KERNEL = "pallas_low_rank_merge"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Factors:
    """An op that takes these multiplies by its matrix plus `a @ b`. The matrix gets no gradient."""

    a: jax.Array  # [D, R]
    b: jax.Array  # [R, F]
    backend: str = dataclasses.field(default="auto", metadata={"static": True})


class Merge(NamedTuple):
    """All arrays have one dtype."""

    matrices: tuple[jax.Array, ...]  # each [D, its part of F]
    a: jax.Array
    b: jax.Array
    interleaves: bool


class Products(NamedTuple):
    """All arrays have one dtype."""

    x: jax.Array  # [N, D]
    dy: jax.Array  # [N, F]
    a: jax.Array
    b: jax.Array
