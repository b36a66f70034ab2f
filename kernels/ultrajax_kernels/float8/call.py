"""What a back end needs to know of one float8 layer."""

from typing import NamedTuple

import jax

CAST_KERNEL = "pallas_float8_cast"  # by which a checkpoint policy can tell this cheap kernel


class Call(NamedTuple):
    x: jax.Array  # [N, D]
    widest: int  # the most columns of any array that has a row for each token
    weight_size: int  # elements of the largest joined weight
