"""Adapters' sums and gradients, in their own GPU kernels and through the fused ones."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.kernels.product_support import interpreting_two_blocks
from tests.kernels.support import (
    H100,
    assert_same,
    interpret_on_gpu,
    needs_pallas,
    normal,
    relative_error,
)
from ultrajax.models.recompute import POLICIES
from ultrajax_kernels import backends, low_rank, mlp, swiglu
from ultrajax_kernels.cards import CARDS
from ultrajax_kernels.low_rank import Factors
from ultrajax_kernels.low_rank.xla import added

pytestmark = [needs_pallas, pytest.mark.slow]
BF16 = jnp.bfloat16


def factors_of(inputs, outputs, rank=5, backend="auto"):
    return Factors(normal(5, inputs, rank) / inputs**0.5, normal(6, rank, outputs) / 8, backend)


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


@pytest.mark.parametrize(
    ("inputs", "outputs", "rank", "multiprocessors"), [(128, 768, 24, 3), (4096, 128, 5, 1)]
)
def test_the_narrow_products(inputs, outputs, rank, multiprocessors, monkeypatch):
    """Blocks take several steps, and not all as many."""
    card = dataclasses.replace(CARDS["h100"], multiprocessors=multiprocessors)
    monkeypatch.setattr(backends, "current_card", lambda: card)
    tokens = 64 * (7 if multiprocessors > 1 else 3)
    x, dy = normal(0, tokens, inputs, dtype=BF16), normal(1, tokens, outputs, dtype=BF16)
    factors = factors_of(inputs, outputs, rank, "pallas")
    actual = interpret_on_gpu(low_rank.gradients, factors, x, dy)
    x, dy, a, b = (np.asarray(one, np.float64) for one in (x, dy, factors.a, factors.b))
    assert relative_error(actual.a, x.T @ dy @ b.T) < 1e-2
    assert relative_error(actual.b, a.T @ x.T @ dy) < 1e-2


@pytest.mark.parametrize(
    ("widths", "interleaves", "dtype"),
    [((128, 64, 64), False, BF16), ((128, 128), True, BF16), ((128,), False, jnp.float16)],
)
def test_the_kernel_forms_the_bits_that_decoding_and_export_use(widths, interleaves, dtype):
    matrices = [normal(seed, 128, width, dtype=dtype) for seed, width in enumerate(widths)]
    # Sums of these are exact in any order.
    a, b = jnp.round(4 * normal(5, 128, 20)), jnp.round(4 * normal(6, 20, sum(widths))) / 2**12
    merged = functools.partial(low_rank.merged, interleaves=interleaves)
    actual = interpret_on_gpu(merged, matrices, Factors(a, b, "pallas"))
    base = merged(matrices, None)
    np.testing.assert_array_equal(actual, added(base, a, b))
    assert relative_error(actual, base + a @ b) < 5e-3 < relative_error(actual, base)


@pytest.mark.parametrize("recompute", ["none", "selective"])
def test_recomputation_keeps_no_sum(recompute):
    def layer(x, matrix, factors):
        return jnp.tanh(low_rank.product(x, [matrix], factors))

    kept = jax.checkpoint(layer, policy=POLICIES[recompute])
    x, matrix = jnp.ones((64, 128), BF16), jnp.ones((128, 256), BF16)
    with backends.target(*H100):
        factors = factors_of(128, 256, backend="pallas")
        saved = jax.eval_shape(lambda x: jax.vjp(lambda x: kept(x, matrix, factors), x)[1], x)
    assert sum(one.shape == matrix.shape for one in jax.tree.leaves(saved)) == 1  # the frozen one
