"""The gradients of adapters, through the fused GPU kernels."""

import functools

import jax
import jax.numpy as jnp
import pytest

from tests.kernels.product_support import interpreting_two_blocks
from tests.kernels.support import (
    assert_same,
    compile_for_h100,
    interpret_on_gpu,
    needs_pallas,
    normal,
    relative_error,
)
from ultrajax_kernels import low_rank, mlp, swiglu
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


@pytest.mark.parametrize(("inputs", "outputs", "rank"), [(64, 1024, 32), (512, 64, 5)])
def test_one_pass_over_the_wide_side(inputs, outputs, rank, monkeypatch):
    from ultrajax_kernels.product import narrow

    monkeypatch.setattr(narrow, "FEWEST_COLUMNS", 512)
    monkeypatch.setattr(narrow, "_resident_blocks", lambda: outputs // 256 or 1)
    x, dy = normal(0, 256, inputs, dtype=BF16), normal(1, 256, outputs, dtype=BF16)
    factors = factors_of(inputs, outputs, rank)
    expected = low_rank.gradients(factors, x.astype(jnp.float32), dy.astype(jnp.float32))
    actual = interpret_on_gpu(narrow.gradients, factors, x, dy)
    assert max(map(relative_error, actual, expected)) < 1e-2


@pytest.mark.compiles
def test_one_pass_compiles():
    from ultrajax_kernels.product import narrow

    x, dy = (jax.ShapeDtypeStruct((4096, width), BF16) for width in (2048, 16384))
    compiled = compile_for_h100(narrow.gradients, factors_of(2048, 16384, 32), x, dy)
    assert "mosaic" in compiled.as_text()
