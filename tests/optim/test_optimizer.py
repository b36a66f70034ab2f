import jax
import jax.numpy as jnp
import numpy as np

from tests.support import TRANSFORMER, random_model, tiny_program

MATRIX = "embedding"


def test_adamw_matches_its_formula_in_float64():
    keys = {"optimizer.beta1": 0.8, "optimizer.beta2": 0.9, "optimizer.eps": 1e-3}
    optimizer = tiny_program(keys).optimizer
    expected, *grads = np.random.default_rng(0).standard_normal((4, 5))
    params = {MATRIX: jnp.asarray(expected)}
    moments, mean, square = optimizer.init(params), 0, 0
    for step, grad in enumerate(grads):
        params, moments = optimizer.update(params, moments, {MATRIX: grad}, jnp.int32(step))
        mean, square = 0.8 * mean + 0.2 * grad, 0.9 * square + 0.1 * grad**2
        direction = (
            mean / (1 - 0.8 ** (step + 1)) / (np.sqrt(square / (1 - 0.9 ** (step + 1))) + 1e-3)
        )
        expected = expected * (1 - 0.01 * 0.1) - 0.01 * direction
    np.testing.assert_allclose(params[MATRIX], expected, rtol=1e-6)


def test_cautious_decay_spares_the_elements_that_the_update_enlarges():
    optimizer = tiny_program({"optimizer.cautious_decay": True}).optimizer
    params, grad = {MATRIX: jnp.array([2.0, 2, -2, -2])}, jnp.array([1.0, -1, 1, -1])
    after, _ = optimizer.update(params, optimizer.init(params), {MATRIX: grad}, jnp.int32(0))
    np.testing.assert_allclose(after[MATRIX], [1.988, 2.01, -2.01, -1.988], rtol=1e-6)


def test_gains_and_biases_do_not_decay():
    model = TRANSFORMER | {"norm": "layer", "position": "learned", "bias": True, "qk_norm": True}
    optimizer, (_, params) = tiny_program(model=model).optimizer, random_model(model)
    zeros = jax.tree.map(np.zeros_like, params)
    after, _ = jax.jit(optimizer.update)(params, optimizer.init(params), zeros, 0)
    for name, before in params.items():
        factor = 1 if name.endswith((".gain", ".bias")) else 1 - 0.01 * 0.1
        np.testing.assert_allclose(after[name], before * factor, rtol=3e-7, err_msg=name)


def test_clipping_by_norm_scales_all_gradients_together():
    optimizer = tiny_program({"optimizer.grad_clip_norm": 2.5}).optimizer
    grads = {"a": jnp.float32(3), "b": jnp.float32(-4)}
    assert optimizer.clip(grads, jnp.float32(5)) == {"a": 1.5, "b": -2}
    assert optimizer.clip(grads, jnp.float32(2)) == grads


def test_clipping_by_value_acts_on_each_element():
    keys = {"optimizer.grad_clip_norm": None, "optimizer.grad_clip_value": 3.5}
    grads = {"a": jnp.float32(3), "b": jnp.float32(-4)}
    assert tiny_program(keys).optimizer.clip(grads, jnp.float32(5)) == {"a": 3, "b": -3.5}
