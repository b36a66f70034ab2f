"""The gated delta rule's back ends, against a float64 transcription of its definition."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.accuracy.gated_delta import random_inputs
from benchmarks.accuracy.ssd import document_starts
from tests.kernels.float64 import assert_matches_float64, differentiated
from tests.kernels.scan_support import V5E, running
from tests.kernels.support import (
    H100,
    interpreting_gpu,
    needs_pallas,
    relative_error,
    with_gradients,
)
from ultrajax_kernels import backends, gated_delta

slow = pytest.mark.slow


def definition(x, starts=None, normalize=True, scale=None):
    q, k, v = x["q"], x["k"], x["v"]
    rows, tokens, heads, width = v.shape
    groups, size = k.shape[2:]
    if normalize:
        q, k = (a / np.sqrt(np.square(a).sum(-1, keepdims=True) + 1e-6) for a in (q, k))
    out, last = np.empty_like(v), np.empty((rows, heads, size, width))
    for b, j in np.ndindex(rows, heads):
        h = x["state"][b, j] if "state" in x else np.zeros((size, width))
        for t in range(tokens):
            key, beta = k[b, t, j * groups // heads], x["beta"][b, t, j]
            kept = 0 if starts is not None and starts[b, t] else np.exp(x["log_decay"][b, t, j])
            h = kept * (h - beta * np.outer(key, key @ h)) + beta * np.outer(key, v[b, t, j])
            out[b, t, j] = (scale or size**-0.5) * q[b, t, j * groups // heads] @ h
        last[b, j] = h
    return out, last if "state" in x else None


def assert_right(backend, inputs, tolerance, **options):
    options = {"normalize": True} | options
    program = differentiated(lambda x: gated_delta(**x, backend=backend, **options))
    assert_matches_float64(program, functools.partial(definition, **options), inputs, tolerance)


@pytest.mark.parametrize("backend", ["xla", pytest.param("reference", marks=slow)])
def test_values_and_gradients_with_a_state_and_documents(backend):
    inputs = random_inputs((2, 150, 4, 5, 2, 6), jnp.float32)
    assert_right(backend, inputs, 1e-5, starts=document_starts(2, 150))


@slow
@needs_pallas
@pytest.mark.parametrize(
    ("card", "sizes", "normalize"),
    [("h100", (1, 200, 2, 40, 1, 50), True), ("l4", (1, 130, 1, 128, 1, 128), False)],
    ids=["padded, with shared keys", "one stage at a time"],
)
def test_gpu_kernels_interpreted(card, sizes, normalize):
    inputs = random_inputs(sizes, jnp.bfloat16, options=normalize)
    inputs["beta"][:, ::9] = 0  # its gradient is found by a division
    starts = np.isin(np.arange(sizes[1]), (5, 128, 129))[None] if normalize else None
    with interpreting_gpu(card):
        assert_right("pallas", inputs, 1e-2, starts=starts, normalize=normalize)


@slow
@needs_pallas
def test_gpu_kernels_lose_less_than_xla_on_keys_that_are_nearly_equal():
    """Terms cancel then, so any form in bfloat16 is off by about 1e-2."""
    inputs = random_inputs((1, 128, 1, 64, 1, 64), jnp.bfloat16, options=False, likeness=4)
    true, _ = definition(jax.tree.map(lambda x: x.astype(float), inputs), normalize=False)
    with interpreting_gpu():
        ours, plain = (
            relative_error(jax.jit(functools.partial(gated_delta, backend=name))(**inputs)[0], true)
            for name in ("pallas", "xla")
        )
    assert ours < plain < 1.5e-2


@slow
@needs_pallas
def test_tpu_kernel_interpreted():
    inputs = random_inputs((2, 150, 4, 16, 2, 6), jnp.float32)
    with running("tpu"):
        assert_right("pallas", inputs, 2e-5, starts=document_starts(2, 150))


@slow
@needs_pallas
@pytest.mark.parametrize(("target", "platform"), [(H100, "cuda"), (V5E, "tpu")])
def test_kernels_lower(target, platform):
    passes = with_gradients(lambda x: gated_delta(**x, normalize=True, backend="pallas"))
    with backends.target(*target):
        traced = jax.jit(passes).trace(random_inputs((1, 256, 4, 128, 2, 128), jnp.bfloat16))
        text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ("mosaic_gpu" if platform == "cuda" else "tpu_custom_call") in text


@needs_pallas
@pytest.mark.parametrize(
    ("target", "tokens", "size", "dtype"),
    [
        (H100, 1, 128, jnp.bfloat16),
        (H100, 64, 256, jnp.bfloat16),
        (H100, 64, 128, jnp.float16),
        (("gpu", "Tesla T4", "7.5"), 64, 128, jnp.bfloat16),
        (V5E, 128, 128, jnp.bfloat16),
    ],
)
def test_where_auto_takes_xla(target, tokens, size, dtype):
    inputs = random_inputs((1, tokens, 1, 64, 1, size), dtype)
    with backends.target(*target), backends.record_choices() as choices:
        jax.eval_shape(lambda x: gated_delta(**x), inputs)
    assert choices == {"gated_delta": "xla"}


@slow
@pytest.mark.parametrize("tokens", [1, 7])
def test_keys_as_they_come_and_a_scale(tokens):
    inputs = random_inputs((2, tokens, 2, 5, 2, 6), jnp.float32, options=False)
    assert_right("xla", inputs, 1e-5, normalize=False, scale=0.7)


@slow
def test_a_key_that_is_written_again_gives_back_its_latest_value():
    """Equal keys at full strength make the chunk's system as far from the identity as it gets."""
    v = random_inputs((1, 130, 1, 8, 1, 4), jnp.float32)["v"]
    k, ones = np.full((1, 130, 1, 4), 0.5, np.float32), np.ones((1, 130, 1))
    out, _ = jax.jit(functools.partial(gated_delta, scale=1.0))(k, k, v, 0 * ones, ones)
    assert relative_error(out, v) < 1e-5


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("v", (2, 9, 3, 5), "J a multiple of G"),
        ("k", (2, 9, 6), r"takes k\[B, T, G, K\]"),
        ("beta", (2, 9, 2), r"beta must have shape \(2, 9, 4\)"),
        ("state", (2, 4, 5, 6), r"state must have shape \(2, 4, 6, 5\)"),
    ],
)
def test_names_an_argument_that_does_not_fit(name, shape, message):
    inputs = random_inputs((2, 9, 4, 5, 2, 6), jnp.float32) | {name: np.zeros(shape, np.float32)}
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda x: gated_delta(**x), inputs)
