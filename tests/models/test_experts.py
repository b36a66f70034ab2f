"""The mixture of experts, against a loop over tokens in float64."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from tests.models.families import BALANCED, MOE
from tests.support import FLOAT32, TRANSFORMER, VOCAB, forward, random_model, tiny_config
from ultrajax.models.blueprint import Blueprint
from ultrajax.models.context import Context
from ultrajax.models.linear import router_logits

LAYER = "blocks.experts.feed_forward."
TRAINING = dataclasses.replace(FLOAT32, training=True)
ROWS, LENGTH, REAL = 2, 8, (8, 5)
X, DIRECTION = np.random.default_rng(0).standard_normal((2, ROWS, LENGTH, 16), np.float32)
TABLES = {
    "shared": MOE["moe"] | {"importance_weight": 0.3, "load_balance_weight": 1.0},
    "switch": {"enabled": True, "num_experts": 3, "top_k": 1, "capacity_factor": 0.7},
    "sigmoid": BALANCED["moe"],
}


def one_layer(table):
    return TRANSFORMER | {"n_layer": 1, "moe": table}


@functools.cache
def built(name):
    """(config, weights, a jitted (weights, x) -> ((objective, (y, aux)), gradients))."""
    blueprint, params = random_model(one_layer(TABLES[name]))
    weights = {k[len(LAYER) :]: np.asarray(v)[0] for k, v in params.items() if LAYER in k}

    def objective(weights, x):
        model = blueprint.bind(params | {LAYER + key: value for key, value in weights.items()})
        ctx = Context.of(np.zeros((ROWS, LENGTH), np.int32), TRAINING)
        ctx = dataclasses.replace(ctx, real=np.arange(LENGTH) < np.array(REAL)[:, None])
        y, aux = model.layer(0).feed_forward(x, ctx.at_layer(0))
        return (y * DIRECTION).sum() + aux["loss"], (y, aux)

    call = jax.jit(jax.value_and_grad(objective, (0, 1), has_aux=True))
    return blueprint.config.moe, weights, call


def swiglu(z, gate, up, down):
    return (z @ gate / (1 + np.exp(-z @ gate)) * (z @ up)) @ down


def looped(moe, w, x):
    count, top_k = moe.num_experts, moe.top_k
    capacity = math.ceil((moe.capacity_factor or count) * top_k * LENGTH / count)
    y, rows, visits = np.zeros(x.shape), [], np.zeros(count, int)
    inward, outward = (w.get(f"{way}_latent.kernel", np.eye(16)) for way in ("to", "from"))
    for row, real in enumerate(REAL):
        logits = x[row].astype(np.float64) @ w["router"]
        p = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
        scores = p if moe.scoring == "softmax" else 1 / (1 + np.exp(-logits))
        p = scores / scores.sum(1, keepdims=True)
        groups = (scores + w.get("choice_bias", 0)).reshape(LENGTH, moe.n_group, -1)
        ranks = np.argsort(np.argsort(-np.sort(groups)[..., -2:].sum(-1)))
        merits = np.where(ranks[..., None] < moe.topk_group, groups, -np.inf).reshape(LENGTH, -1)
        best = np.argsort(-merits, axis=1, kind="stable")[:, :top_k]
        visits += np.bincount(best[:real].ravel(), minlength=count)
        taken, dropped = np.zeros(count), 0
        for t, z in enumerate(x[row].astype(np.float64)):
            for e in best[t]:
                taken[e] += 1
                if taken[e] > capacity:
                    dropped += t < real
                    continue
                share = scores[t, e] / (scores[t, best[t]].sum() if moe.norm_topk_prob else 1)
                output = swiglu(z @ inward, w["gate"][e], w["up"][e], w["down"][e]) @ outward
                y[row, t] += moe.routed_scaling_factor * share * output
            if moe.shared_intermediate_size:
                shared = swiglu(z, *(w[f"shared.{key}.kernel"] for key in ("gate", "up", "down")))
                y[row, t] += shared / (1 + np.exp(-z @ w["shared_gate"]) if moe.gate_shared else 1)
        load = np.bincount(best[:real].ravel(), minlength=count) / (top_k * real)
        mean = p[:real].mean(0)
        rows.append(
            {
                "moe/balance": count * load @ mean,
                "moe/z_loss": np.mean(np.log(np.exp(logits[:real]).sum(1)) ** 2),
                "moe/importance": mean.var() / mean.mean() ** 2,
                "moe/max_load": count * load.max(),
                "moe/router_entropy": -(p * np.log(p))[:real].sum(1).mean(),
                "moe/dropped": dropped / (top_k * real),
            }
        )
    aux = {name: sum(row[name] for row in rows) for name in rows[0]}
    factors = moe.load_balance_weight, moe.z_loss_weight, moe.importance_weight
    aux["loss"] = np.dot(factors, list(aux.values())[:3])
    if moe.choice_bias:
        aux["moe/visits"] = visits[None]
    return (y * DIRECTION).sum() + aux["loss"], y, aux


@pytest.mark.parametrize("name", TABLES)
def test_output_losses_and_gradients_match_the_loop(name):
    moe, weights, call = built(name)
    (_, (y, aux)), (gradients, dx) = jax.device_get(call(weights, X))
    _, expected, terms = looped(moe, weights, X)
    np.testing.assert_allclose(y, expected, atol=1e-5)
    np.testing.assert_equal(aux.pop("moe/visits", None), terms.pop("moe/visits", None))
    assert aux == pytest.approx(terms, rel=1e-4)
    assert (terms["moe/dropped"] > 0) == (name == "switch")

    inputs = weights | {"x": X}
    for key, gradient in (gradients | {"x": dx}).items():
        nudge = 1e-6 * np.random.default_rng(1).standard_normal(gradient.shape)
        sides = (inputs | {key: inputs[key] + sign * nudge} for sign in (1, -1))
        above, below = (looped(moe, side, side["x"])[0] for side in sides)
        assert (gradient * nudge).sum() == pytest.approx((above - below) / 2, rel=1e-3), key


def test_the_router_works_in_float32_on_16_bit_activations():
    moe, weights, call = built("switch")
    x = X.astype(jnp.bfloat16)
    (_, (_, aux)), _ = jax.device_get(call(weights, x))
    assert aux == pytest.approx(looped(moe, weights, x)[2], rel=1e-5)


def test_a_router_of_zeros_is_balanced_and_breaks_ties_downwards():
    moe, weights, call = built("shared")
    weights = weights | {"router": np.zeros_like(weights["router"])}
    (_, (y, aux)), _ = jax.device_get(call(weights, X))
    assert aux["moe/balance"] / ROWS == pytest.approx(1)
    assert aux["moe/z_loss"] / ROWS == pytest.approx(math.log(4) ** 2)
    np.testing.assert_allclose(y, looped(moe, weights, X)[1], atol=1e-5)


@pytest.mark.parametrize("activation", ["swiglu", pytest.param("gelu", marks=pytest.mark.slow)])
def test_one_expert_is_the_dense_layer_and_drops_nothing_outside_training(activation):
    plain = TRANSFORMER | {"n_layer": 1, "activation": activation}
    dense, params = random_model(plain)
    table = {"enabled": True, "num_experts": 1, "top_k": 1, "capacity_factor": 0.1}
    mixture = Blueprint(tiny_config(model=plain | {"moe": table}).model, VOCAB)
    renamed = {LAYER + "router": np.ones((1, 16, 1), np.float32)}
    for name, value in jax.device_get(params).items():
        name = name.replace("transformer", "experts")
        renamed |= (
            {name.removesuffix(".kernel"): value[:, None]} if LAYER in name else {name: value}
        )
    tokens = np.arange(16).reshape(2, 8)
    expected = forward(dense)(params, tokens)[0]
    np.testing.assert_allclose(forward(mixture)(renamed, tokens)[0], expected, atol=1e-5)


def test_only_the_visited_experts_count_as_work():
    def flops(keys):
        return Blueprint(tiny_config(keys).model, VOCAB).flops_per_token(8)

    halves = {"model.moe": {"enabled": True, "intermediate_size": 12}}
    routers = 3 * 2 * (2 * 16 * 8)
    assert flops(halves) == flops({}) + routers


def test_a_bfloat16_models_router_keeps_the_digits_of_float32():
    x, matrix = X[0].astype(jnp.bfloat16), DIRECTION[0].T
    logits = jax.jit(lambda x, matrix: router_logits(x, nnx.Param(matrix)))
    np.testing.assert_allclose(logits(x, matrix), x.astype(np.float64) @ matrix, 0, 2e-6)
    dx, dmatrix = jax.grad(lambda *both: logits(*both).sum(), (0, 1))(x, matrix)
    np.testing.assert_allclose(dx[0].astype(np.float32), matrix.sum(1), 0, 0.05)
    np.testing.assert_allclose(dmatrix[:, 0], x.astype(np.float32).sum(0), 0, 0.05)
