import math

import jax
import numpy as np
import pytest

from tests.models import recurrences
from tests.models.families import DRAGON, MAMBA1, MAMBA2, MAMBA3, split_logits
from tests.models.recurrences import TOKENS
from tests.support import (
    FLOAT32,
    assert_trees_close,
    forward,
    random_model,
    tiny_config,
)
from ultrajax import load_config
from ultrajax.models.blueprint import Blueprint
from ultrajax.models.context import Context
from ultrajax.runtime import seed_words

slow = pytest.mark.slow
THRESHOLDS = {"kind": "explicit_thresholds", "x_threshold": 0.1, "y_threshold": -0.2}


def with_mixer(model):
    return {key: model[key] for key in ("sequence_kernel", "mamba")}


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {
            "rotary_embedding": "pope",
            "relu_threshold": 0.1,
            "normalization": {"kind": "rms_norm", "affine": True},
            "sequence_kernel": {
                "family": "linear_attention",
                "executor": "dense_score_short_context",
            },
        },
        {
            "rotary_embedding": "alibi",
            "init": {"firing_targets": THRESHOLDS},
            "normalization": {"kind": "derf"},
        },
        with_mixer(MAMBA1) | {"normalization": {"kind": "dynamic_tanh"}},
        pytest.param({"rotary_embedding": "alibi", "alibi_slopes": [0, 30]}, marks=slow),
        pytest.param({"block_size": None, "fused_kernels": False}, marks=slow),
        pytest.param(with_mixer(MAMBA2), marks=slow),
        pytest.param(with_mixer(MAMBA3), marks=slow),
    ],
)
def test_values_and_gradients_match_the_float64_definition(keys):
    recurrences.assert_matches(DRAGON | keys, recurrences.dragon)


@pytest.mark.parametrize("code", ["rope", "pope", pytest.param("alibi", marks=slow)])
def test_an_empty_state_gives_the_same_logits_at_any_position(code):
    blueprint, params = random_model(DRAGON | {"rotary_embedding": code, "n_layer": 1})
    call, empty = forward(blueprint), blueprint.init_carry(2, 0, np.float32)
    late = empty._replace(position=empty.position + 1_000_000)
    assert_trees_close(call(params, TOKENS, late)[0], call(params, TOKENS, empty)[0], 2e-5)


@pytest.mark.parametrize(
    ("code", "axis"),
    [
        ("pope", "neurons"),
        ("alibi", "neuron_heads"),
        pytest.param("rope", "neurons", marks=slow),
    ],
)
def test_neurons_split_between_devices(code, axis):
    built = random_model(DRAGON | {"rotary_embedding": code, "n_layer": 1})
    assert_trees_close(*split_logits(*built, TOKENS[:, :3], axis, 2), 2e-5)


def test_the_first_token_reads_nothing_so_its_logits_ignore_the_block():
    blueprint, params = random_model(DRAGON | {"n_layer": 1})
    flipped = {name: -value for name, value in params.items() if name.startswith("block.")}
    call = forward(blueprint)
    before, after = (np.asarray(call(one, TOKENS)[0]) for one in (params, params | flipped))
    np.testing.assert_array_equal(after[:, 0], before[:, 0])
    assert np.abs(after[:, 1:] - before[:, 1:]).max() > 0.1


def test_each_layer_draws_its_own_dropout_mask():
    blueprint, params = random_model(DRAGON | {"dropout": 0.3, "block_size": None})

    @jax.jit
    def outputs(params):
        model = blueprint.bind(params)
        plain = Context.of(TOKENS, FLOAT32)
        dropped = Context.of(TOKENS, FLOAT32, seeds=TOKENS.astype(np.uint32))
        x = model.embed(plain)
        cases = [(plain, range(1)), (dropped, range(1)), (dropped, range(1, 2))]
        return [model.layers(x, [None], ctx, which)[0] for ctx, which in cases]

    plain, first, second = map(np.asarray, outputs(params))
    assert np.abs(plain - first).max() > 0.1
    assert np.abs(first - second).max() > 0.1


def test_the_default_sizes_and_cost():
    blueprint = Blueprint(load_config("bdh25m").model, 256)
    deeper = Blueprint(load_config("bdh25m", overrides={"model.n_layer": 9}).model, 256)
    assert blueprint.parameter_count == deeper.parameter_count == 25_296_896
    layer = 6 * 32768 * 256 + 512 * (32768 + 4 * 256)
    assert blueprint.flops_per_token(512) == 3 * (6 * layer + 2 * 256 * 256)


D, H, N, L = 64, 2, 4096, 4


def initialised(**table):
    sizes = {"n_embd": D, "n_head": H, "latent_total": H * N, "n_layer": L}
    blueprint = Blueprint(tiny_config(model=sizes | {"initialization": table}).model, 128)
    params = jax.device_get(jax.jit(blueprint.init)(seed_words(0)))
    return blueprint, {name.removeprefix("block."): value for name, value in params.items()}


CRITICAL = (0.02, (D + N) ** -0.5 / 2, (H * N + D) ** -0.5 / 2, 0.02)


@pytest.mark.parametrize(
    ("table", "deviations"),
    [
        ({}, (0.02, 0.02, 0.02, 0.02)),
        (
            {"simple_normal_std": 0.1, "residual_scaling": {"kind": "depth_scaled", "gain": 3}},
            (0.1, 0.15, 0.15, 0.1),
        ),
        ({"kind": "near_critical"}, CRITICAL),
        (
            {"kind": "near_critical", "residual_scaling": {"kind": "disabled"}},
            np.multiply(CRITICAL, (1, 2, 2, 1)),
        ),
        (
            {"kind": "he_glorot"},
            (D**-0.5, math.sqrt(2 / D), math.sqrt(2 / (H * N + D)), math.sqrt(2 / (D + 128))),
        ),
    ],
)
def test_initial_deviations(table, deviations):
    _, params = initialised(**table)
    found = [params[name].std() for name in ("embedding", "encoder", "decoder", "output")]
    np.testing.assert_allclose(found, deviations, rtol=0.03)
    assert abs(np.corrcoef(params["encoder"].ravel(), params["encoder_v"].ravel())[0, 1]) < 0.01


def test_orthogonal_heads():
    _, params = initialised(kind="headwise_semi_orthogonal")
    grams = params["encoder"] @ params["encoder"].mT / (CRITICAL[1] ** 2 * N)
    np.testing.assert_allclose(grams, [np.eye(D)] * H, atol=1e-4)
    tile = params["decoder"][1, :D]
    np.testing.assert_allclose(tile @ tile.T / (CRITICAL[2] ** 2 * D), np.eye(D), atol=1e-4)


def test_neuron_gains_are_log_normal_and_drawn_for_each_matrix():
    plain = initialised()[1]
    _, params = initialised(neuron_gains={"kind": "heavy_tailed_log_normal", "max_gain": 2.0})
    gains = params["encoder"][:, 0] / plain["encoder"][:, 0]
    np.testing.assert_allclose(params["encoder"], plain["encoder"] * gains[:, None], rtol=1e-5)
    assert np.square(gains).mean() == pytest.approx(1, rel=1e-4)
    low, median, cap = np.quantile(gains, [0.1587, 0.5, 1])
    assert (math.log(median / low), cap / median) == pytest.approx((0.75, 2), rel=0.05)
    others = params["decoder"][..., 0] / plain["decoder"][..., 0]
    assert abs(np.corrcoef(gains.ravel(), others.ravel())[0, 1]) < 0.05


def test_communities_agree_between_encoders_and_decoder():
    plain = initialised()[1]
    _, params = initialised(topology_prior={"kind": "modular_bridges", "bridge_fraction": 0.125})
    mask = np.kron(0.5 + np.eye(4), np.ones((D // 4, N // 4)))
    mask[:, -N // 8 :] = 1
    mask /= np.sqrt(np.square(mask).mean())
    for name, factors in {"encoder": mask, "encoder_v": mask, "decoder": mask.T}.items():
        np.testing.assert_allclose(params[name], plain[name] * factors, rtol=1e-4)


def test_the_estimated_thresholds_let_the_target_shares_fire():
    blueprint, params = initialised(kind="he_glorot", firing_targets={"kind": "gaussian_estimate"})
    thresholds = blueprint.bind(blueprint.shapes()).block.thresholds
    drive = recurrences.rms(params["embedding"], 0) @ params["encoder"]
    assert [(drive > low).mean() for low in thresholds] == pytest.approx([0.15, 0.05], abs=0.005)
