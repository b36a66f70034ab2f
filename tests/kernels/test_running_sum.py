"""Gradients that are added to their sums inside the product, through the loop that asks for it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.kernels.product_support import interpreting_two_blocks
from tests.kernels.support import needs_pallas, normal, relative_error
from ultrajax.models.layer_loop import layer_loop
from ultrajax.models.rounding import RunningSum, stochastic_round
from ultrajax_kernels import comparison, float8, swiglu
from ultrajax_kernels.running_sum_sample import running_sum_samples
from ultrajax_kernels.summable import SUMMABLE

pytestmark = needs_pallas
LAYERS, TOKENS, WIDTH, HIDDEN = 2, 128, 128, 256
BF16 = jnp.bfloat16


def test_the_kernel_rounds_one_layer_to_the_very_bits_of_the_plain_sum():
    """Whole numbers have exact products, so only the draws decide."""
    from ultrajax_kernels import running_sum

    x, dy = (jnp.round(normal(n, TOKENS, 256) * 8).astype(BF16) for n in (0, 1))
    total, key = normal(2, LAYERS, 256, 256, dtype=BF16).at[1, 5, 7].set(jnp.nan), jnp.uint32(9)
    with interpreting_two_blocks("h100"):
        (ours,) = running_sum.add([total], jnp.int32(1), [key], [x, dy])
    exact = np.float32(total[1]) + np.float32(x).T @ np.float32(dy)
    expected = total.at[1].set(stochastic_round(exact, key))
    np.testing.assert_array_equal(np.float32(ours), np.float32(expected))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "launches", "tolerance"), [(swiglu, 3, 0.015), (float8.swiglu, 2, 0.08)]
)
def test_the_loop_adds_swiglus_gradients_in_their_products(op, launches, tolerance, monkeypatch):
    from ultrajax_kernels import running_sum
    from ultrajax_kernels.swiglu import gpu

    monkeypatch.setattr(gpu, "LEAST_WIDTH_APART", WIDTH)
    shapes = [(WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)]
    weights = [normal(n, LAYERS, *shape, dtype=BF16) / 16 for n, shape in enumerate(shapes)]
    totals = [normal(3 + n, LAYERS, *shape, dtype=BF16) for n, shape in enumerate(shapes)]
    x, dy = normal(6, 2, TOKENS, WIDTH, dtype=BF16)
    keys = np.arange(LAYERS, dtype=np.uint32).reshape(-1, 1, 1)

    def sums(backend, weights):
        def body(x, own, _):
            return x + op(x, *own, backend=backend), None

        def run(weights):
            running = [RunningSum(*pair, keys) for pair in zip(weights, totals, strict=True)]
            return layer_loop(body, x, running, None)[0]

        return jax.vjp(run, weights)[1](dy)[0]

    add, calls = running_sum.add, []
    monkeypatch.setattr(running_sum, "add", lambda *args: calls.append(1) or add(*args))
    with interpreting_two_blocks("h100"):
        ours = jax.block_until_ready(jax.jit(functools.partial(sums, "pallas"))(weights))
    plain = jax.jit(functools.partial(sums, "xla"))(weights)
    assert len(calls) == launches
    assert max(map(relative_error, ours, plain)) < tolerance


@pytest.mark.slow
@pytest.mark.parametrize(("op", "more"), [("swiglu", []), ("float8", ["cast_weight"])])
def test_the_first_use_check_reaches_the_kernels_of_bfloat16_weights(op, more):
    with interpreting_two_blocks("h100"):
        traced = "".join(
            str(jax.make_jaxpr(comparison.results(sample, "pallas"))(*sample.arguments))
            for sample in comparison.samples(op)
        )
    assert [name for name in (SUMMABLE, "running_sum", *more) if name not in traced] == []


@pytest.mark.slow
@pytest.mark.parametrize("in_float8", [False, True])
def test_the_first_use_check_passes_the_sum_and_fails_a_lost_term(in_float8, monkeypatch):
    from ultrajax_kernels import running_sum

    monkeypatch.setattr(comparison, "samples", lambda _: running_sum_samples(in_float8))
    with interpreting_two_blocks("h100"):
        assert comparison.compare("", "pallas").outcome == "passed"
        monkeypatch.setattr(running_sum, "add", lambda totals, *_: totals)
        assert comparison.compare("", "pallas").outcome == "failed"
