import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.kernels.product_support import interpreting_two_blocks
from tests.kernels.support import (
    H100,
    assert_same,
    compile_for_h100,
    compile_for_tpu,
    needs_gpu,
    needs_pallas,
    normal,
    relative_error,
    with_gradients,
)
from ultrajax_kernels import backends, experts
from ultrajax_kernels.mlp import ACTIVATIONS

BF16, GELU = jnp.bfloat16, ACTIVATIONS["gelu_tanh"]


def inputs(tokens, width, hidden, count, dtype=jnp.float32):
    """Uneven loads: expert 1 gets no token, and some choices are `count`, which is none."""
    odds = np.array([4, 0] + [1] * (count - 1))
    choices = np.random.default_rng(0).choice(count + 1, (tokens, 2), p=odds / odds.sum())
    gate, up = (normal(seed, count, width, hidden) / width**0.5 for seed in (1, 2))
    down = normal(3, count, hidden, width) / hidden**0.5
    x = normal(0, tokens, width, dtype=dtype)
    return x, choices.astype(np.int32), normal(4, tokens, 2), gate, up, down


def assert_matches_reference(backend, *arguments, tolerance, **options):
    plain = options | {"backend": "reference", "visits_per_pass": None}
    both = (functools.partial(experts, **keys) for keys in (options | {"backend": backend}, plain))
    assert_same(*both, *arguments, tolerance=tolerance)


def test_the_reference_is_a_loop_over_tokens_and_their_experts():
    arguments = inputs(9, 6, 7, 3)
    x, choices, weights, gate, up, down = jax.device_get(arguments)
    expected = np.zeros(x.shape)
    for (token, copy), e in np.ndenumerate(choices):
        if e < 3:
            z = x[token].astype(np.float64)
            hidden = z @ gate[e] / (1 + np.exp(-z @ gate[e])) * (z @ up[e])
            expected[token] += weights[token, copy] * hidden @ down[e]
    actual = jax.jit(functools.partial(experts, backend="reference"))(*arguments)
    assert relative_error(actual, expected) < 1e-6


@pytest.mark.parametrize(("platform", "tokens"), [("cpu", 1), ("cpu", 300), ("tpu", 30)])
def test_xla(platform, tokens):
    with backends.target(platform):
        assert_matches_reference("xla", *inputs(tokens, 6, 7, 4), tolerance=1e-5)


def test_xla_without_a_gate():
    x, choices, weights, _, up, down = inputs(20, 6, 7, 4)
    arguments = x, choices, weights, None, up, down
    assert_matches_reference("xla", *arguments, tolerance=1e-5, activation=jnp.cos)


@pytest.mark.parametrize("visits_per_pass", [7, pytest.param(59, marks=pytest.mark.slow)])
def test_visits_beyond_the_buffers_take_further_passes(visits_per_pass):
    arguments = inputs(30, 6, 7, 4)
    assert 7 * 7 < (arguments[1] < 4).sum() <= 59
    assert_matches_reference("xla", *arguments, tolerance=1e-5, visits_per_pass=visits_per_pass)


def test_the_buffers_follow_the_visits_of_one_pass():
    def scratch(**options):
        shapes = [(2**13, 16), (2**13, 4), (2**13, 4), *[(4, 16, 4096)] * 2, (4, 4096, 16)]
        arguments = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
        compiled = jax.jit(functools.partial(experts, **options)).lower(*arguments).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch(visits_per_pass=2**12) < 0.3 * 2 * 2**15 * 4096 * 4  # gate and up, of all visits


def test_doubling_the_experts_adds_little_work():
    def flops(count):
        shapes = [(2**15, 256), (2**15, 2), (2**15, 2), *[(count, 256, 256)] * 3]
        arguments = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
        return jax.jit(experts).lower(*arguments).compile().cost_analysis()["flops"]

    useful = 2**16 * 3 * 2 * 256**2
    assert useful < flops(8) < flops(16) < 1.25 * flops(8) < 1.5 * useful


def test_shapes_that_do_not_fit_are_refused():
    x, choices, weights, *matrices = inputs(4, 6, 7, 3)
    with pytest.raises(ValueError, match="choices"):
        experts(x, choices[:3], weights, *matrices)


@needs_pallas
def test_the_kernel_says_what_it_cannot_do():
    arguments = inputs(128, 128, 128, 2, BF16)
    with backends.target(*H100), pytest.raises(backends.UnsupportedBackend, match="SiLU"):
        experts(*arguments, activation=jnp.cos, backend="pallas")


@needs_pallas
@pytest.mark.slow
@pytest.mark.parametrize(
    ("card", "activation", "gated"),
    [("h100", jax.nn.silu, True), ("h100", GELU, True), ("a100", ACTIVATIONS["relu2"], False)],
    ids=["swiglu", "geglu", "relu2"],
)
def test_interpreted_kernels(card, activation, gated):
    x, choices, weights, gate, up, down = inputs(128, 120, 72, 2, BF16)
    arguments = x, choices, weights.at[:9].set(0), gate if gated else None, up, down
    with interpreting_two_blocks(card):
        assert_matches_reference("pallas", *arguments, tolerance=1e-2, activation=activation)


@needs_gpu
@pytest.mark.parametrize(("tokens", "width", "dtype"), [(300, 384, jnp.float16), (8192, 512, BF16)])
def test_on_the_card(tokens, width, dtype):
    assert_matches_reference("pallas", *inputs(tokens, width, 768, 8, dtype), tolerance=1e-2)


@needs_pallas
@pytest.mark.compiles
@pytest.mark.parametrize(
    ("compile_for", "mark"), [(compile_for_h100, "mosaic_gpu"), (compile_for_tpu, "ragged")]
)
def test_it_compiles(compile_for, mark):
    shapes = [(512, 256), (512, 2), (512, 2), *[(4, 256, 256)] * 3]
    arguments = [jax.ShapeDtypeStruct(shape, BF16) for shape in shapes]
    assert mark in compile_for(with_gradients(experts), *arguments).as_text()
