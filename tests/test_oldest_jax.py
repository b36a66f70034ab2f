"""Faults of JAX 0.10.2 on a CPU, which is what Python 3.11 gets. CI runs this file there too.

Each case has its own process, because it would hang or crash this one.
"""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.accuracy.gated_delta import random_inputs
from ultrajax import runtime
from ultrajax.models.dragon.initialization import _orthogonal_tiles
from ultrajax_kernels import gated_delta


def the_sums_after_a_product():
    def lengths(x):
        return jax.vmap(lambda row: jnp.sum((jnp.eye(3) @ row) ** 2))(x)

    x = np.random.default_rng(0).normal(size=(32_769, 3)).astype(np.float32)
    np.testing.assert_allclose(runtime.jit(lengths, x.dtype)(x), np.square(x).sum(1), 1e-5)


def a_sum_over_one_of_seven_axes():
    x, y = np.random.default_rng(0).random((2, 3, 1, 2, 2, 8, 8, 8), np.float32)
    actual = runtime.jit(lambda a, b: jnp.sum(a * b, 3), x.dtype)(x, y)
    np.testing.assert_allclose(actual, (x * y).sum(3), 1e-5)


def assert_same_side_by_side(function, argument):
    """Equal arguments that XLA cannot tell to be equal, so it runs the calls at the same time."""
    expected = jax.jit(function)(argument)
    together = jax.jit(lambda arguments: [function(one) for one in arguments])
    for _ in range(30):  # the hang is a race
        for actual in together([argument] * 4):
            np.testing.assert_allclose(actual, expected, atol=1e-5)


def gated_deltas_side_by_side():
    inputs = random_inputs((2, 512, 16, 4, 2, 4), jnp.float32)
    assert_same_side_by_side(lambda x: gated_delta(**x, normalize=True)[0], inputs)


def orthogonal_weights_side_by_side():
    assert_same_side_by_side(lambda key: _orthogonal_tiles(key, (4, 128, 512)), np.uint32(0))


CASES = (
    the_sums_after_a_product,
    a_sum_over_one_of_seven_axes,
    gated_deltas_side_by_side,
    orthogonal_weights_side_by_side,
)


@pytest.mark.parametrize("case", [case.__name__ for case in CASES])
def test_it_ends_with_the_right_values(case):
    subprocess.run(
        [sys.executable, "-c", f"from {__name__} import {case}; {case}()"],
        cwd=Path(__file__).parents[1],
        # A user's flags, not the suite's. NPROC is the size of XLA's thread pool.
        env=os.environ | {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "", "NPROC": "2"},
        timeout=120,
        check=True,
    )
