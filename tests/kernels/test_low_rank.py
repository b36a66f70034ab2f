"""The gradients of adapters, through the fused GPU kernels."""

import functools

import jax.numpy as jnp
import pytest

from tests.kernels.product_support import interpreting_two_blocks
from tests.kernels.support import (
    assert_same,
    needs_pallas,
    normal,
)
from ultrajax_kernels import mlp, swiglu
from ultrajax_kernels.low_rank import Factors

pytestmark = [needs_pallas, pytest.mark.slow]
BF16 = jnp.bfloat16


def factors_of(inputs, outputs, rank=5):
    return Factors(normal(5, inputs, rank) / inputs**0.5, normal(6, rank, outputs))


@pytest.mark.parametrize("gated", [True, False])
def test_a_padded_layer_gives_its_adapters_the_gradients_of_the_chain_rule(gated):
    width, hidden = 100, 200
    x, down = normal(0, 120, width, dtype=BF16), normal(1, hidden, width) / hidden**0.5
    inward = [normal(2 + index, width, hidden) / width**0.5 for index in range(1 + gated)]
    op = swiglu if gated else functools.partial(mlp, activation="gelu")

    def layer(backend, x, factors):
        return op(x, *inward, down, factors=factors, backend=backend)

    factors = factors_of(width, len(inward) * hidden), factors_of(hidden, width)
    forms = (functools.partial(layer, backend) for backend in ("pallas", "reference"))
    with interpreting_two_blocks("h100"):
        assert_same(*forms, x, factors, tolerance=1e-2)
