"""The kernels of Mamba-2 and -3 compiled for real devices; benchmarks/accuracy/ runs them."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

from benchmarks.accuracy.ssd import random_inputs, recurrence
from tests.kernels import support
from tests.kernels.scan_support import V4, V5E, both_passes, bytes_on_tpu, in_form, resized
from tests.kernels.support import H100, needs_pallas
from ultrajax_kernels import backends

pytestmark = needs_pallas
MAMBA2, MAMBA3 = ((8, 4096, 32, 64, 1, 128, pairs) for pairs in (0, 32))  # the benchmarks' shapes
slow = pytest.mark.slow


def abstract_inputs(sizes, dtype=jnp.bfloat16, options=False):
    return resized(random_inputs((*range(1, 7), 7 if sizes[-1] else 0), dtype, options), sizes)


@pytest.mark.parametrize(
    ("target", "sizes", "dtype", "expected"),
    [
        (H100, (3, 1001, 5, 80, 1, 50, 0), jnp.bfloat16, "pallas"),
        (H100, (8, 1, *MAMBA2[2:]), jnp.bfloat16, "xla"),
        (H100, (8, 4096, 32, 64, 1, 256, 0), jnp.bfloat16, "pallas"),
        (H100, MAMBA2, jnp.float16, "xla"),
        (("gpu", "NVIDIA A100", "8.0"), MAMBA2, jnp.bfloat16, "pallas"),
        (("gpu", "Tesla T4", "7.5"), MAMBA2, jnp.bfloat16, "xla"),
        (V5E, MAMBA2, jnp.bfloat16, "pallas"),
        (V5E, (8, 4000, *MAMBA2[2:]), jnp.bfloat16, "xla"),
        (V4, (2, 1024, 128, 64, 1, 128, 0), jnp.bfloat16, "xla"),
        (V4, (2, 1024, 8, 256, 1, 256, 0), jnp.bfloat16, "xla"),
    ],
)
def test_what_auto_takes(target, sizes, dtype, expected):
    with backends.target(*target), backends.record_choices() as choices:
        jax.eval_shape(in_form(recurrence, "auto"), abstract_inputs(sizes, dtype))
    assert choices == {"ssd": expected}


def test_gpu_kernel_refuses_what_32_bits_cannot_index():
    with backends.target(*H100), pytest.raises(backends.UnsupportedBackend, match=r"2\^31"):
        jax.eval_shape(in_form(recurrence, "pallas"), abstract_inputs((128, *MAMBA2[1:])))


@pytest.mark.compiles
@pytest.mark.parametrize(
    "sizes", [MAMBA2, MAMBA3, pytest.param((*MAMBA2[:-1], 64), marks=slow)], ids=str
)
def test_compiles_for_h100(sizes):
    passes = both_passes(recurrence, "pallas", abstract_inputs(sizes, options=True))
    assert "mosaic_gpu" in support.compile_for_h100(*passes).as_text()


@pytest.mark.compiles
@pytest.mark.parametrize("chip", ["v5e", "v6e"])
@pytest.mark.parametrize("sizes", [MAMBA2, MAMBA3], ids=["mamba2", "mamba3"])
def test_compiles_for_tpu(sizes, chip):
    """The kernels alone: XLA takes thirty times as long over the small arrays around them."""
    from ultrajax_kernels.ssd import tpu

    with (
        backends.target(*V5E),
        mock.patch.object(tpu, "scan_chunks", wraps=tpu.scan_chunks) as scan,
    ):
        jax.eval_shape(in_form(recurrence, "pallas"), abstract_inputs(sizes))

    def run(*tiles):
        outputs, pull_back = jax.vjp(
            functools.partial(tpu.scan_chunks, *scan.call_args.args[:2]), *tiles
        )
        return pull_back(outputs)

    compiled = support.compile_for_tpu(run, *scan.call_args.args[2:], chip=chip)
    assert compiled.as_text().count('"tpu_custom_call"') == 2


@pytest.mark.compiles
@slow
@pytest.mark.parametrize("chip", ["v5e", "v6e"])
@pytest.mark.parametrize("sizes", [MAMBA2, MAMBA3, (32, 128, 24, 64, 4, 128, 0)], ids=str)
def test_tpu_kernel_takes_less_memory_than_xla(sizes, chip):
    inputs = abstract_inputs(sizes)
    ours, theirs = (bytes_on_tpu(recurrence, name, inputs, chip) for name in ("pallas", "xla"))
    assert ours < theirs
