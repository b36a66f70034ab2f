import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.models.families import DRAGON, DRE_MOE, MAMBA1, MAMBA2
from tests.support import TRANSFORMER, tiny_program
from ultrajax import InputError
from ultrajax.optim.muon import orthogonalize
from ultrajax.optim.polar_express import quintics


def muon_optimizer(model, overrides=None, **keys):
    muon = {"optimizer.name": "muon_hybrid_exp", "optimizer.muon": {"enabled": True} | keys}
    return tiny_program(muon | (overrides or {}), model=model).optimizer


def by_singular_values(matrix, steps):
    """The iteration is a polynomial of each singular value."""
    left, values, right = np.linalg.svd(matrix, full_matrices=False)
    values /= np.linalg.norm(values)
    for _ in range(steps):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return 0.2 * np.sqrt(max(matrix.shape)) * (left * values) @ right


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_five_iterations_bring_singular_values_near_one(dtype):
    x = np.random.default_rng(0).standard_normal((32, 128))
    result = jax.jit(orthogonalize, static_argnums=1)(jnp.asarray(x, dtype), 5)
    values = np.linalg.svd(np.asarray(result, np.float64), compute_uv=False)
    assert 0.65 <= values.min() <= values.max() <= 1.2


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_polar_express_lifts_singular_values_that_the_fixed_polynomial_leaves_small(dtype):
    left, _, right = np.linalg.svd(np.random.default_rng(0).standard_normal((16, 64)), False)
    x = jnp.asarray(left * np.geomspace(1.5e-3, 1, 16) @ right, dtype)
    fixed, express = (
        np.linalg.svd(np.asarray(orthogonalize(x, 5, flag), np.float64), compute_uv=False)
        for flag in (False, True)
    )
    assert fixed.min() < 0.65
    assert 0.8 <= express.min() <= express.max() <= 1.2


@pytest.mark.parametrize("steps", [8, 30])
def test_the_polar_express_converges_on_its_whole_interval(steps):
    values = np.geomspace(1e-3, 1, 1000)
    for a, b, c in quintics(steps):
        values = a * values + b * values**3 + c * values**5
    np.testing.assert_allclose(values, 1, atol=1e-4)


def test_normuon_matches_its_formula_in_float64():
    muon = muon_optimizer(TRANSFORMER, variance_decay=0.75, target_modules=["up", "down"]).muon
    rng, squares = np.random.default_rng(0), dict.fromkeys(muon.shapes, 0.0)
    draws = [
        {k: rng.standard_normal((2, *shape)) for k, shape in muon.shapes.items()} for _ in "ab"
    ]
    variances = muon.init_variances(draws[0])
    for directions in draws:
        evened, variances = jax.jit(muon.normalized)(directions, variances)
        for name, given in directions.items():
            inputs = 1 if ".up." in name else 2  # so that each hidden neuron has one mean square
            squares[name] = 0.75 * squares[name] + 0.25 * (given**2).mean(inputs, keepdims=True)
            scaled = given / np.sqrt(squares[name])
            norms = [np.linalg.norm(one, axis=(1, 2), keepdims=True) for one in (given, scaled)]
            np.testing.assert_allclose(evened[name], scaled * norms[0] / norms[1], rtol=1e-5)
    zeros = jax.tree.map(np.zeros_like, (directions, variances))
    np.testing.assert_equal(jax.device_get(jax.jit(muon.normalized)(*zeros)), zeros)


@pytest.mark.parametrize(
    ("model", "keys"),
    [
        (TRANSFORMER, {"target_modules": ["query", "key", "down"]}),
        (DRAGON, {"nesterov": False, "momentum": 0.5}),
        (DRAGON, {"split_decoder_heads": False, "ns_steps": 3}),
    ],
)
def test_updates_match_the_formula_in_float64(model, keys):
    ramp = {"training.max_iters": 3, "optimizer.weight_decay_final": 5.0}
    optimizer = muon_optimizer(model, ramp, **keys)
    rng, decay = np.random.default_rng(0), keys.get("momentum", 0.95)

    def drawn():
        weights = optimizer.weights.items()
        return {name: rng.standard_normal(w.stored_shape, np.float32) for name, w in weights}

    params = plain_params = drawn()
    plain = tiny_program(ramp, model=model).optimizer
    moments, plain_moments = jax.jit(lambda: (optimizer.init(params), plain.init(params)))()
    update, plain_update = jax.jit(optimizer.update), jax.jit(plain.update)
    expected = {name: params[name].astype(np.float64) for name in optimizer.muon.shapes}
    momenta = dict.fromkeys(expected, np.float64(0))
    for step, shrinkage in enumerate([0.1, 0.1, 5]):
        grads = drawn()
        params, moments = update(params, moments, grads, step)
        plain_params, plain_moments = plain_update(plain_params, plain_moments, grads, step)
        for name, before in expected.items():
            momenta[name] = ahead = decay * momenta[name] + grads[name].astype(np.float64)
            if keys.get("nesterov", True):
                ahead = grads[name] + decay * ahead
            if not keys.get("split_decoder_heads", True):
                ahead = ahead.reshape(1, -1, ahead.shape[-1])
            moves = np.stack([by_singular_values(one, keys.get("ns_steps", 5)) for one in ahead])
            expected[name] = before * (1 - 0.01 * shrinkage) - 0.01 * moves.reshape(before.shape)
    assert len(expected) == 3
    for name, values in params.items():
        np.testing.assert_allclose(values, expected.get(name, plain_params[name]), 0, 2e-6)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (DRAGON, "encoder encoder_v decoder"),
        (DRAGON | MAMBA2 | {"architecture": "dragon"}, "encoder encoder_v decoder"),
        (
            TRANSFORMER | {"position": "learned", "bias": True},
            "query key value output gate up down",
        ),
        (DRE_MOE, "query key value output gate up down"),
        (MAMBA1, "gate value read write step step_down output"),
    ],
)
def test_the_default_targets_are_the_hidden_matrices(model, expected):
    targets = muon_optimizer(model).muon.shapes
    assert {name.removesuffix(".kernel").split(".")[-1] for name in targets} == {*expected.split()}
    assert all(name.startswith("block") for name in targets)


def test_targets_that_the_model_lacks_are_named(caplog):
    with pytest.raises(InputError, match=r"optimizer.muon.target_modules.*encoder.*query"):
        muon_optimizer(TRANSFORMER, target_modules=["encoder"])
    assert len(muon_optimizer(TRANSFORMER, target_modules=["up", "encoder"]).muon.shapes) == 1
    assert "encoder" in caplog.text


@pytest.mark.parametrize("name", ["embed", "embedding"])
def test_the_embedding_has_two_names(name):
    assert list(muon_optimizer(DRAGON, target_modules=[name]).muon.shapes) == ["embedding"]
