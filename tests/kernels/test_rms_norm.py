import dataclasses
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
from ultrajax_kernels import rms_norm
from ultrajax_kernels.cards import CARDS

pallas, reference = (
    functools.partial(rms_norm, eps=0.1, backend=name) for name in ("pallas", "reference")
)


def test_the_reference_matches_the_formula():
    x, gain = np.asarray(normal(0, 3, 5), np.float64), np.asarray(normal(1, 5))
    normed, stream = reference(jnp.asarray(x), gain)
    assert relative_error(normed, gain * x / np.sqrt((x**2).mean(1, keepdims=True) + 0.1)) < 1e-6
    np.testing.assert_array_equal(stream, x)


def test_the_layer_norm_matches_the_formula():
    x, (gain, bias) = np.asarray(normal(0, 3, 5), np.float64), np.asarray(normal(1, 2, 5))
    expected = gain * (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 0.1) + bias
    normed, _ = reference(jnp.asarray(x), gain, bias=bias, center=True)
    assert relative_error(normed, expected) < 1e-6


@needs_pallas
@pytest.mark.parametrize(("tokens", "width", "center"), [(20, 192, False), (5, 2048, True)])
def test_interpreted(tokens, width, center, monkeypatch):
    """Blocks of two steps, of which the last has one."""
    monkeypatch.setitem(CARDS, "h100", dataclasses.replace(CARDS["h100"], multiprocessors=1))

    def of(norm):
        return lambda x, gain, bias: norm(x, gain, bias=bias if center else None, center=center)

    with interpreting_gpu():
        x = normal(0, tokens, width, dtype=jnp.bfloat16) + 1
        assert_same(of(pallas), of(reference), x, *normal(1, 2, width), tolerance=5e-3)


@needs_pallas
@pytest.mark.parametrize("trains_bias", [False, True])
def test_a_frozen_gain_and_an_unused_stream_leave_the_other_gradients(trains_bias):
    x, (gain, frozen_bias) = normal(0, 8, 64, dtype=jnp.bfloat16), normal(1, 2, 64)

    def of(norm):
        return lambda x, bias=frozen_bias: norm(x, gain, bias=bias)[0]

    with interpreting_gpu():
        assert_same(of(pallas), of(reference), x, *[frozen_bias] * trains_bias, tolerance=5e-3)


@needs_gpu
@pytest.mark.parametrize(("width", "dtype"), [(384, jnp.float16), (2048, jnp.bfloat16)])
def test_on_the_card(width, dtype):
    x = normal(0, 4160, width, dtype=dtype)
    assert_same(pallas, reference, x, normal(1, width), tolerance=5e-3)


@needs_pallas
@pytest.mark.compiles
def test_it_compiles_at_the_size_of_llama124m():
    x, gain = jax.ShapeDtypeStruct((32768, 768), jnp.bfloat16), np.ones(768, np.float32)
    assert "mosaic_gpu" in compile_for_h100(with_gradients(pallas), x, gain).as_text()
