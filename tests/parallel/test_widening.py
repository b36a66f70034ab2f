"""The widened trace computes the same function, with nothing left in float32."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from tests.parallel.widening import in_float64


def test_a_gradient_through_a_scan_and_a_checkpoint_meets_its_formula():
    rng = np.random.default_rng(0)
    x, factors = rng.standard_normal(5, np.float32), rng.standard_normal((3, 5), np.float32)

    def total(x):
        def term(factor):
            kept = checkpoint_name(factor * x, "kept")
            return jnp.sin(kept).sum(dtype=jnp.float32)

        policy = jax.checkpoint_policies.save_only_these_names("kept")
        return jax.lax.map(jax.checkpoint(term, policy=policy), factors).sum()

    wide = factors.astype(np.float64)
    expected = (wide * np.cos(wide * x)).sum(0)
    np.testing.assert_allclose(in_float64(jax.grad(total), x), expected, rtol=1e-13)
