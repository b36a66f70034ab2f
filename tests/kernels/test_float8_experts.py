"""The experts in float8, against their definition in float32."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import pytest

from tests.kernels.other_cards import targeting
from tests.kernels.product_support import interpreting_two_blocks
from tests.kernels.support import needs_pallas, relative_error, with_gradients
from tests.kernels.test_experts import inputs
from ultrajax_kernels import backends, experts

X, CHOICES, *OTHERS = inputs(128, 120, 72, 2, jnp.bfloat16)


def results(**options):
    op = with_gradients(lambda x, *others: experts(x, CHOICES, *others, **options))
    return jax.tree.leaves(jax.jit(op)(X, *OTHERS))


@functools.cache
def exact():
    return results(backend="reference")


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["xla", pytest.param("pallas", marks=needs_pallas)])
def test_a_back_end_is_within_float8s_rounding(backend):
    """One product of E4M3 values is off by 3.7%, and up to four are chained."""
    with interpreting_two_blocks("h100") if backend == "pallas" else contextlib.nullcontext():
        ours = results(float8=True, backend=backend)
    assert all(0.03 < error < 0.08 for error in map(relative_error, ours, exact()))


@needs_pallas
def test_only_hopper_has_the_kernels():
    with targeting("l4"), pytest.raises(backends.UnsupportedBackend, match=r"float8.*Hopper"):
        experts(X, CHOICES, *OTHERS, float8=True, backend="pallas")
