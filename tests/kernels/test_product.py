"""The ops whose GPU kernels are epilogues of one matrix product."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.kernels.other_cards import compile_for_card, targeting
from tests.kernels.product_support import interpreting_two_blocks
from tests.kernels.support import (
    assert_same,
    compile_for_h100,
    needs_gpu,
    needs_pallas,
    normal,
    relative_error,
    with_gradients,
)
from ultrajax_kernels import backends, cross_entropy, mlp, swiglu

BF16 = jnp.bfloat16
slow = pytest.mark.slow


def swiglu_inputs(tokens, width, hidden, dtype=BF16):
    gate, up = (normal(seed, width, hidden) / width**0.5 for seed in (1, 2))
    return normal(0, tokens, width, dtype=dtype), gate, up, normal(3, hidden, width) / hidden**0.5


def assert_swiglu_is_right(*inputs):
    forms = (functools.partial(swiglu, backend=name) for name in ("pallas", "reference"))
    assert_same(*forms, *inputs, tolerance=1e-2)


def assert_loss_is_right(tokens, width, vocabulary, spread, cap=None):
    """A spread of 40 gives losses of over 100, which need the second launch."""
    targets = np.random.default_rng(0).integers(vocabulary - 5, size=tokens)
    weights = np.arange(tokens, dtype=np.float32) % 3
    loss = functools.partial(
        cross_entropy, targets=targets, weights=weights, vocab_size=vocabulary - 5, cap=cap
    )
    forms = (functools.partial(loss, backend=name) for name in ("pallas", "reference"))
    head = normal(1, vocabulary, width) * spread / width**0.5
    assert_same(*forms, normal(0, tokens, width, dtype=BF16), head, tolerance=1e-2)


@pytest.mark.parametrize("backend", ["reference", "xla"])
def test_swiglu_matches_its_formula(backend):
    inputs = swiglu_inputs(5, 6, 7, jnp.float32)
    x, gate, up, down = (np.asarray(array, np.float64) for array in inputs)
    expected = ((x @ gate) / (1 + np.exp(-x @ gate)) * (x @ up)) @ down
    assert relative_error(swiglu(*inputs, backend=backend), expected) < 1e-6


@pytest.mark.parametrize("backend", ["reference", "xla"])
def test_mlp_matches_its_formula(backend):
    x, up, _, down = swiglu_inputs(5, 6, 7, jnp.float32)
    bias = normal(4, 7)
    z = np.asarray(x, np.float64) @ np.asarray(up) + np.asarray(bias)
    expected = (z * (1 + np.vectorize(math.erf)(z / 2**0.5)) / 2) @ np.asarray(down)
    found = mlp(x, up, down, bias, activation="gelu", backend=backend)
    assert relative_error(found, expected) < 1e-6


@needs_pallas
@pytest.mark.parametrize("name", ["gelu", "gelu_tanh", "relu", "relu2"])
def test_the_epilogue_has_each_activation_and_its_slope(name):
    from ultrajax_kernels.mlp import call, gpu

    x = jnp.append(jnp.linspace(-12, 12, 200), jnp.array([-6e4, 0, 6e4]))
    expected = jax.jit(jax.vmap(jax.value_and_grad(call.ACTIVATIONS[name])))(x)
    np.testing.assert_allclose(jax.jit(gpu.WITH_SLOPE[name])(x), expected, atol=5e-5)


@needs_pallas
@pytest.mark.parametrize(
    ("card", "dtype"),
    [
        ("h100", BF16),
        pytest.param("h100", jnp.float16, marks=slow),
        pytest.param("a100", BF16, marks=slow),
    ],
)
def test_interpreted_swiglu_with_some_gates_at_zero(card, dtype):
    x, gate, up, down = swiglu_inputs(120, 100, 330, dtype)
    with interpreting_two_blocks(card):
        assert_swiglu_is_right(x, gate * (np.arange(330) % 3 > 0), up, down)


@needs_pallas
@slow
def test_interpreted_swiglu_in_wide_tiles(monkeypatch):
    monkeypatch.setattr("ultrajax_kernels.product.hopper.is_wide", lambda *_: True)
    with interpreting_two_blocks("h100"):
        assert_swiglu_is_right(*swiglu_inputs(256, 128, 512))


@needs_pallas
@slow
def test_interpreted_swiglu_with_its_projections_apart(monkeypatch):
    from ultrajax_kernels.swiglu import gpu

    monkeypatch.setattr(gpu, "LEAST_WIDTH_APART", 0)
    monkeypatch.setattr(gpu, "interleaved", None)
    with interpreting_two_blocks("h100"):
        assert_swiglu_is_right(*(array.astype(BF16) for array in swiglu_inputs(250, 100, 330)))


@needs_pallas
@pytest.mark.parametrize(
    ("card", "tokens", "expected"),
    [("l4", 1000, "pallas"), ("a100", 1000, "xla"), ("h100", 1000, "pallas"), ("h100", 64, "xla")],
)
def test_auto_takes_the_product_at_any_size_where_it_beats_cublas(card, tokens, expected):
    shapes = [(tokens, 200), (200, 808), (200, 808), (808, 200)]
    with targeting(card), backends.record_choices() as choices:
        jax.eval_shape(swiglu, *(jax.ShapeDtypeStruct(shape, BF16) for shape in shapes))
    assert choices == {"swiglu": expected}


@needs_pallas
@pytest.mark.parametrize("card", ["a100", pytest.param("h100", marks=slow)])
def test_interpreted_mlp(card):
    x, up, _, down = swiglu_inputs(100, 50, 330)
    names = "pallas", "reference"
    forms = (functools.partial(mlp, activation="gelu_tanh", backend=name) for name in names)
    with interpreting_two_blocks(card):
        assert_same(*forms, x, up, down, normal(4, 330), tolerance=1e-2)


@needs_pallas
@pytest.mark.parametrize(
    ("card", "spread"),
    [
        ("h100", 1),
        ("h100", 40),
        ("a100", 1),
        *(pytest.param(c, 40, marks=slow) for c in ("a100", "l4")),
    ],
)
def test_interpreted_loss(card, spread):
    with interpreting_two_blocks(card):
        assert_loss_is_right(250, 100, 330, spread)


@needs_pallas
@slow
@pytest.mark.parametrize(
    ("card", "spread", "cap"), [("h100", 4, 5), ("h100", 40, 60), ("a100", 4, 5)]
)
def test_interpreted_loss_under_a_cap(card, spread, cap):
    with interpreting_two_blocks(card):
        assert_loss_is_right(250, 100, 330, spread, cap)


@needs_gpu
@pytest.mark.parametrize("tokens", [384, 8192])
def test_on_the_card(tokens):
    for dtype in (BF16, jnp.float16):
        assert_swiglu_is_right(*swiglu_inputs(tokens, 320, 1152, dtype))
    for spread in (1, 40):
        assert_loss_is_right(tokens, 320, 4992, spread)
    assert_loss_is_right(tokens, 320, 4992, 4, cap=5)


@needs_pallas
@pytest.mark.compiles
@pytest.mark.parametrize(
    "card", ["h100", *(pytest.param(c, marks=slow) for c in ("a100", "l4", "b200", "rtx5090"))]
)
def test_all_compile_at_the_sizes_of_llama124m(card):
    def layers(x, gate, down, head):
        y = swiglu(x, gate, gate, down, backend="pallas")
        y = mlp(y, gate, down, gate[0], activation="gelu", backend="pallas")
        targets = jnp.zeros(len(x), jnp.int32)
        return cross_entropy(y, head, targets, targets + 1.0, vocab_size=50257, backend="pallas")

    shapes = [(32768, 768), (768, 2048), (2048, 768), (50304, 768)]
    call = with_gradients(layers), *(jax.ShapeDtypeStruct(shape, BF16) for shape in shapes)
    text = compile_for_h100(*call).as_text() if card == "h100" else compile_for_card(card, *call)
    assert "mosaic_gpu" in text
