"""The eight-bit products, against NumPy's rounding and the 16-bit ops' definitions."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ultrajax_kernels as kernels
from tests.kernels.other_cards import in_process_of
from tests.kernels.support import (
    interpret_on_gpu,
    needs_pallas,
    normal,
    relative_error,
    with_gradients,
)
from ultrajax.parallel.topologies import absent_devices
from ultrajax.runtime import compiler_options
from ultrajax_kernels import float8, int8
from ultrajax_kernels.float8.formats import E4M3, E5M2, scale_for

TOKENS, WIDTH, HIDDEN, VOCABULARY = 120, 96, 160, 200  # all need padding
X = normal(0, TOKENS, WIDTH, dtype=jnp.bfloat16)
GATE, UP = (normal(seed, WIDTH, HIDDEN) / WIDTH**0.5 for seed in (1, 2))
DOWN, HEAD = normal(3, HIDDEN, WIDTH) / HIDDEN**0.5, normal(4, 256, WIDTH) / 4
TARGETS = np.random.default_rng(0).integers(VOCABULARY, size=TOKENS)
WEIGHTS = np.asarray(normal(5, TOKENS))  # of either sign


def both_passes(function):
    @jax.jit
    def run(dy, *arguments):
        y, backward = jax.vjp(function, *arguments)
        return y, *backward(dy)

    return run


SWIGLU = both_passes(float8.swiglu)


def loss(library, **options):
    targets, weights = jnp.asarray(TARGETS), jnp.asarray(WEIGHTS)
    options |= {"vocab_size": VOCABULARY}
    return lambda x, head: library.cross_entropy(x, head, targets, weights, **options)


def errors(actual, expected):
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    return [relative_error(*pair) for pair in pairs]


def wide(x):
    return np.asarray(x).astype(jnp.bfloat16).astype(np.float64)


def with_mantissa(x, bits):
    """As a float8 format with no limit to its exponent would round."""
    mantissa, exponent = np.frexp(wide(x))
    return np.ldexp(np.round(mantissa * 2 ** (bits + 1)), exponent - bits - 1)


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_a_scale_is_the_least_power_of_two_that_fits_and_rounding_keeps_it(dtype):
    largest = np.exp2(np.random.default_rng(0).uniform(-40, 100, 4000)).astype(np.float32)
    find = jax.jit(functools.partial(scale_for, dtype=dtype))
    scale, most = np.asarray(find(largest)), float(jnp.finfo(dtype).max)
    assert (np.frexp(scale)[0] == 0.5).all()
    rounded = (largest / scale).astype(dtype).astype(np.float32)
    assert (rounded <= most).all() and (largest / scale > most / 2).all()
    if dtype == E4M3:
        np.testing.assert_array_equal(find(rounded * scale), scale)
    zero, *others = np.asarray(find(np.resize(np.float32([0, np.inf, np.nan]), 4000)))[:3]
    assert 0 < zero * zero < 1e-30 and np.isnan(others).all()


def test_a_projections_three_products_take_rounded_factors():
    dy = normal(6, TOKENS, 2 * HIDDEN, dtype=jnp.bfloat16) * 1e-7
    sizes = jnp.asarray(np.exp2(np.arange(TOKENS) % 5 + 9.0)[:, None], X.dtype)
    ours = both_passes(float8.linear)(dy, X * sizes, [GATE, UP * 4])
    x, matrix = with_mantissa(X * sizes, 3), with_mantissa(np.hstack([GATE, UP * 4]), 3)
    dy = with_mantissa(dy, 2)
    assert max(errors(ours, (x @ matrix, dy @ matrix.T, np.hsplit(x.T @ dy, 2)))) < 3e-3


def test_swiglu_is_within_float8s_rounding_of_its_definition():
    arguments = normal(6, TOKENS, WIDTH, dtype=X.dtype), X, GATE, UP, DOWN
    exact = both_passes(functools.partial(kernels.swiglu, backend="reference"))(*arguments)
    assert all(0.03 < error < 0.13 for error in errors(SWIGLU(*arguments), exact))


def test_no_token_is_rounded_differently_for_the_others_in_its_batch():
    dy = normal(6, TOKENS, WIDTH, dtype=X.dtype)
    usual = SWIGLU(dy, X, GATE, UP, DOWN)
    beside_outlier = SWIGLU(dy.at[0].multiply(300), X.at[0].multiply(3000), GATE, UP, DOWN)
    for one, other in zip(usual[:2], beside_outlier[:2], strict=True):
        np.testing.assert_array_equal(one[1:], other[1:])


def test_the_weights_gradients_add_up_over_parts_of_a_batch():
    dy, is_first = normal(6, TOKENS, WIDTH, dtype=X.dtype), np.arange(TOKENS)[:, None] < 40
    x = jnp.where(is_first, X * 4, X)
    parts = [SWIGLU(dy * own, x * own, GATE, UP, DOWN)[2:] for own in (is_first, ~is_first)]
    assert max(errors(jax.tree.map(np.add, *parts), SWIGLU(dy, x, GATE, UP, DOWN)[2:])) < 4e-3


@pytest.mark.parametrize("which", range(5))
def test_a_value_that_is_not_finite_reaches_the_gradients(which):
    arguments = [np.array(one) for one in (X, X, GATE, UP, DOWN)]
    arguments[which][3, 5] = np.inf
    assert not all(np.isfinite(one).all() for one in SWIGLU(*arguments)[2:])


@pytest.mark.parametrize("cap", [None, pytest.param(4.0, marks=pytest.mark.slow)])
def test_the_loss_follows_its_definition_for_sure_tokens_and_lost_ones(cap):
    ours, exact = (
        jax.jit(jax.value_and_grad(function, (0, 1)))
        for function in (loss(float8, cap=cap), loss(kernels, cap=cap, backend="reference"))
    )
    head = with_mantissa(HEAD, 3).astype(np.float32)
    # The target's probability is usual, about 0.999, and below exp(-100).
    for x in (X, 2.2 * head[TARGETS], -32 * head[TARGETS]):
        x = with_mantissa(x, 3).astype(X.dtype)
        value, *gradients = errors(ours(x, head), exact(x, head))
        # Without a cap the target's term is exact. With one, the formats alone give 5.9%.
        assert value < 1e-2 and max(gradients) < (0.07 if cap else 0.06)
    assert not np.asarray(ours(x, head)[1][1])[VOCABULARY:].any()


@needs_pallas
@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "arguments", "tolerance"),
    [
        (lambda **keys: functools.partial(float8.linear, **keys), (X, [GATE, UP]), 1e-3),
        (lambda **keys: functools.partial(float8.swiglu, **keys), (X, GATE, UP, DOWN), 4e-2),
        (functools.partial(loss, float8), (X, HEAD), 1e-2),
        (functools.partial(loss, float8, cap=4.0), (X, HEAD), 1e-2),
    ],
    ids=["linear", "swiglu", "loss", "capped"],
)
def test_the_kernels_agree_with_plain_jax(function, arguments, tolerance):
    ours = interpret_on_gpu(with_gradients(function(backend="pallas")), *arguments)
    plain = jax.jit(with_gradients(function(backend="xla")))(*arguments)
    assert max(errors(ours, plain)) < tolerance


def cublas_products(card):
    topology = absent_devices(card)
    sharding = jax.NamedSharding(jax.sharding.Mesh(topology.devices, ("x",)), jax.P())
    shapes = [
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in (X, GATE, UP, DOWN)
    ]
    with topology.targeted():
        step = jax.jit(with_gradients(float8.swiglu), compiler_options=compiler_options("gpu"))
        text = step.lower(*shapes).compile().as_text()
    return [text.count(f'target="__cublas$lt$matmul{kind}"') for kind in ("$f8", "")]


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.parametrize("card", ["l4", "b200", "rtx5090"])
def test_cublas_gets_all_six_products_in_float8(card):
    assert in_process_of(card, cublas_products, card) == [6, 0]


def test_int8_rounds_each_token_and_column_and_leaves_the_weights_gradient():
    def whole_steps(x, axis):
        step = np.abs(x).max(axis, keepdims=True) / 127
        return np.round(x / np.where(step, step, 1)) * step

    x, dy = X.at[0].set(0).at[1].multiply(1000), normal(6, TOKENS, HIDDEN, dtype=X.dtype)
    ours = both_passes(int8.linear)(dy, x, [GATE])
    x, dy, matrix = wide(x), wide(dy), whole_steps(wide(GATE), 0)
    columns = np.abs(matrix).max(0)
    dx = whole_steps(dy * columns, 1) @ (matrix / columns).T
    assert max(errors(ours, (whole_steps(x, 1) @ matrix, dx, x.T @ dy))) < 3e-3
    assert relative_error(ours[0][2:], x[2:] @ wide(GATE)) < 0.015
