"""The two ops whose Hopper kernels are epilogues of one matrix product."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.kernels.support import (
    assert_same,
    compile_for_h100,
    interpreting_gpu,
    needs_gpu,
    needs_pallas,
    normal,
    relative_error,
    with_gradients,
)
from ultrajax_kernels import cross_entropy, swiglu

BF16 = jnp.bfloat16


def swiglu_inputs(tokens, width, hidden, dtype=BF16):
    gate, up = (normal(seed, width, hidden) / width**0.5 for seed in (1, 2))
    return normal(0, tokens, width, dtype=dtype), gate, up, normal(3, hidden, width) / hidden**0.5


def assert_swiglu_is_right(*inputs):
    backends = (functools.partial(swiglu, backend=name) for name in ("pallas", "reference"))
    assert_same(*backends, *inputs, tolerance=1e-2)


def assert_loss_is_right(tokens, width, vocabulary, spread):
    """A spread of 40 gives losses of over 100, which need the second launch."""
    targets = np.random.default_rng(0).integers(vocabulary - 5, size=tokens)
    weights = np.arange(tokens, dtype=np.float32) % 3
    loss = functools.partial(
        cross_entropy, targets=targets, weights=weights, vocab_size=vocabulary - 5
    )
    backends = (functools.partial(loss, backend=name) for name in ("pallas", "reference"))
    head = normal(1, vocabulary, width) * spread / width**0.5
    assert_same(*backends, normal(0, tokens, width, dtype=BF16), head, tolerance=1e-2)


@pytest.mark.parametrize("backend", ["reference", "xla"])
def test_swiglu_matches_its_formula(backend):
    inputs = swiglu_inputs(5, 6, 7, jnp.float32)
    x, gate, up, down = (np.asarray(array, np.float64) for array in inputs)
    expected = ((x @ gate) / (1 + np.exp(-x @ gate)) * (x @ up)) @ down
    assert relative_error(swiglu(*inputs, backend=backend), expected) < 1e-6


@pytest.fixture
def interpreted(monkeypatch):
    # So few blocks that each takes several tiles.
    monkeypatch.setattr("ultrajax_kernels.hopper_product.MULTIPROCESSORS", 2)
    with interpreting_gpu():
        yield


@needs_pallas
@pytest.mark.parametrize("dtype", [BF16, pytest.param(jnp.float16, marks=pytest.mark.slow)])
def test_interpreted_swiglu_with_some_gates_at_zero(interpreted, dtype):
    x, gate, up, down = swiglu_inputs(128, 128, 384, dtype)
    gate = gate * (np.arange(384) % 3 > 0)
    assert_swiglu_is_right(x, gate, up, down)


@needs_pallas
@pytest.mark.parametrize("spread", [1, 40])
def test_interpreted_loss(interpreted, spread):
    assert_loss_is_right(256, 128, 384, spread)


@needs_gpu
@pytest.mark.parametrize("tokens", [384, 8192])
def test_on_the_card(tokens):
    for dtype in (BF16, jnp.float16):
        assert_swiglu_is_right(*swiglu_inputs(tokens, 320, 1152, dtype))
    for spread in (1, 40):
        assert_loss_is_right(tokens, 320, 4992, spread)


@needs_pallas
@pytest.mark.compiles
def test_both_compile_at_the_sizes_of_llama124m():
    def both(x, gate, down, head):
        y = swiglu(x, gate, gate, down, backend="pallas")
        targets = jnp.zeros(len(x), jnp.int32)
        return cross_entropy(y, head, targets, targets + 1.0, vocab_size=50257, backend="pallas")

    shapes = [(32768, 768), (768, 2048), (2048, 768), (50304, 768)]
    inputs = [jax.ShapeDtypeStruct(shape, BF16) for shape in shapes]
    assert "mosaic_gpu" in compile_for_h100(with_gradients(both), *inputs).as_text()
