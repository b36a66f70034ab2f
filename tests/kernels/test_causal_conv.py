import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.accuracy.causal_conv import random_inputs
from benchmarks.accuracy.ssd import document_starts
from tests.kernels import support
from tests.kernels.float64 import assert_matches_float64, differentiated
from tests.kernels.scan_support import V5E
from tests.kernels.support import H100, needs_pallas
from ultrajax_kernels import backends
from ultrajax_kernels.causal_conv import causal_conv


def definition(inputs, starts):
    rows, _, channels = inputs["x"].shape
    empty = np.zeros((rows, len(inputs["kernel"]) - 1, channels), inputs["x"].dtype)
    y, history = np.empty_like(inputs["x"]), inputs.get("history", empty).copy()
    for row, t in np.ndindex(starts.shape):
        window = np.vstack([history[row] * ~starts[row, t], inputs["x"][row, t]])
        y[row, t], history[row] = (window * inputs["kernel"]).sum(0) + inputs["bias"], window[1:]
    return y / (1 + np.exp(-y)), history if "history" in inputs else None


@pytest.mark.parametrize("backend", ["reference", "xla"])
@pytest.mark.parametrize("sizes", [(2, 67, 5, 4), (2, 2, 5, 4)])
def test_values_and_gradients_match_float64(backend, sizes):
    starts = document_starts(*sizes[:2])
    program = differentiated(lambda x: causal_conv(**x, starts=starts, backend=backend))
    inputs = random_inputs(sizes, np.float32)
    assert_matches_float64(program, lambda x: definition(x, starts), inputs, 1e-5)


@needs_pallas
@pytest.mark.parametrize(("tokens", "history"), [(9, True), (8, False)])
def test_the_kernel_matches_float64(tokens, history, monkeypatch):
    """With no history and no padding, as in training, the kernel reads past both ends of a row."""
    from ultrajax_kernels.causal_conv import gpu

    monkeypatch.setattr(gpu, "BLOCK_TOKENS", 4)
    monkeypatch.setattr(gpu, "GROUP", 2)
    starts = np.arange(tokens)[None] == 5
    program = differentiated(lambda x: causal_conv(**x, starts=starts, backend="pallas"))
    inputs = random_inputs((1, tokens, 5, 3), np.float32)
    if not history:
        del inputs["history"]
    with support.interpreting_gpu():
        assert_matches_float64(program, lambda x: definition(x, starts), inputs, 1e-5)


def shapes(rows, tokens, channels):
    x = jax.ShapeDtypeStruct((rows, tokens, channels), jnp.bfloat16)
    return x, jax.ShapeDtypeStruct((4, channels), jnp.float32)


@needs_pallas
@pytest.mark.parametrize(
    ("target", "sizes", "expected"),
    [
        (H100, (4, 4096, 2048), "pallas"),
        (H100, (4, 4001, 2048), "xla"),
        (H100, (257, 4096, 2048), "xla"),
        (("gpu", "NVIDIA A100", "8.0"), (4, 4096, 2048), "pallas"),
        (V5E, (4, 4096, 2048), "xla"),
    ],
)
def test_what_auto_takes(target, sizes, expected):
    with backends.target(*target), backends.record_choices() as choices:
        jax.eval_shape(causal_conv, *shapes(*sizes))
    assert choices == {"causal_conv": expected}


@needs_pallas
@pytest.mark.compiles
@pytest.mark.parametrize(("channels", "isolated"), [(2048, False), (128, True)])
def test_compiles_for_h100(channels, isolated):
    starts = document_starts(4, 4096) if isolated else None
    both = support.with_gradients(lambda *x: causal_conv(*x, starts=starts, backend="pallas"))
    assert "mosaic_gpu" in support.compile_for_h100(both, *shapes(4, 4096, channels)).as_text()


@pytest.mark.parametrize("name", ["bias", "history", "starts"])
def test_wrong_shapes_are_named(name):
    with pytest.raises(ValueError, match=f"{name} must have shape"):
        causal_conv(**random_inputs((1, 4, 5, 3), np.float32) | {name: np.zeros(7)})
