import jax
import jax.numpy as jnp
import numpy as np

from ultrajax.models.rounding import stochastic_add, stochastic_round

UNIT = 2.0**-7  # between bfloat16 values in [1, 2)
rounded = jax.jit(stochastic_round)


def test_a_value_goes_to_its_neighbours_in_proportion():
    shares = np.array([0, 0.01, 0.25, 0.5, 0.9])
    for sign in (1, -1):
        values = np.tile(sign * (1 + shares * UNIT), (20_000, 1)).astype(np.float32)
        steps = (np.abs(np.asarray(rounded(values, np.uint32(3)), np.float64)) - 1) / UNIT
        assert set(np.unique(steps)) == {0, 1}
        error = np.sqrt(shares * (1 - shares) / len(values))
        assert (np.abs(steps.mean(0) - shares) <= 4 * error).all()


def test_what_is_not_finite_stays_so():
    bits = np.array([0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001, 0x7F800000, 0xFF800000], np.uint32)
    values = np.tile(bits.view(np.float32), (20_000, 1))
    np.testing.assert_array_equal(np.asarray(rounded(values, np.uint32(3)), np.float32), values)


def test_terms_far_below_a_unit_add_up():
    def add(key, total):
        return stochastic_add(total, jnp.float32(UNIT / 64), key)

    total = jax.lax.fori_loop(0, 1024, add, jnp.ones(4096, jnp.bfloat16))
    steps = (np.asarray(total, np.float64) - 1) / UNIT
    # A binomial's mean and deviation, as long as the draws of different keys are independent.
    np.testing.assert_allclose([steps.mean(), steps.std()], [16, np.sqrt(16 * 63 / 64)], atol=0.25)
