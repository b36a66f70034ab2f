import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import (
    FLOAT32,
    TRANSFORMER,
    VOCAB,
    assert_trees_close,
    forward,
    random_model,
    random_tokens,
    tiny_config,
)
from ultrajax import load_config
from ultrajax.config.rope import RopeScalingConfig
from ultrajax.models.blueprint import Blueprint
from ultrajax.models.spec import RotarySpec
from ultrajax.models.transformer import rotary
from ultrajax.runtime import seed_words
from ultrajax_kernels.attention.rotary import rotate

ACTIVATIONS = {
    "swiglu": lambda x: x / (1 + np.exp(-x)),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}
ACTIVATIONS["geglu"] = ACTIVATIONS["gelu_tanh"]


def turned(u, positions, frequencies):
    first, second, rest = np.split(u, [len(frequencies), 2 * len(frequencies)], -1)
    pairs = (first + 1j * second) * np.exp(1j * positions[:, None, None] * frequencies)
    return np.concatenate([pairs.real, pairs.imag, rest], -1)


def logits_in_float64(config, params, tokens):
    params = {name: np.asarray(value, np.float64) for name, value in params.items()}
    t = np.arange(len(tokens))

    def norm(x, w, name, kind=config.norm):
        if f"{name}.gain" not in w:
            return x
        x = x - x.mean(-1, keepdims=True) if kind == "layer" else x
        x = x / np.sqrt((x**2).mean(-1, keepdims=True) + config.norm_eps)
        return x * w[f"{name}.gain"] + w.get(f"{name}.bias", 0)

    def linear(x, w, name):
        return x @ w[f"{name}.kernel"] + w.get(f"{name}.bias", 0)

    x = params["embedding"][tokens] * config.embedding_scale
    x += params["position_table"][t] if config.max_positions else 0
    for layer in range(config.n_layer):
        window, theta = config.sliding_window, config.rope_theta
        if len(config.layers) > 1 and layer % 2:
            window, theta = config.layers[1].sliding_window, config.layers[1].rope_theta
        is_valued = config.layer(layer).value_embedding
        prefix = "blocks.valued_transformer." if is_valued else "blocks.transformer."
        w = {k.removeprefix(prefix): v[layer] for k, v in params.items() if k.startswith(prefix)}
        z = norm(x, w, "attention_norm")
        q, k, v = (
            linear(z, w, f"attention.{name}").reshape(len(t), -1, config.head_dim)
            for name in ("query", "key", "value")
        )
        if is_valued:
            v += 25 * w["attention.value_embedding.table"][tokens].reshape(v.shape)
        if config.qk_norm:
            spans = (len(t), 1, -1) if config.qk_norm == "all_heads" else (-1, config.head_dim)
            q = norm(q.reshape(spans), w, "attention.query_norm", "rms").reshape(q.shape)
            k = norm(k.reshape(spans), w, "attention.key_norm", "rms").reshape(k.shape)
        if config.position == "rope":
            pairs = config.head_dim * config.rope_fraction / 2
            frequencies = theta ** (-np.arange(pairs) / pairs)
            q, k = turned(q, t, frequencies), turned(k, t, frequencies)
        read = np.zeros_like(q)
        for i, head in np.ndindex(q.shape[:2]):
            group = head * config.n_kv_head // config.n_head
            seen = slice(max(0, i + 1 - (window or len(t))), i + 1)
            scale = config.attention_scale or config.head_dim**-0.5
            scores = np.exp(k[seen, group] @ q[i, head] * scale)
            read[i, head] = scores @ v[seen, group] / scores.sum()
        read = read.reshape(len(t), -1)
        if config.attention_gate:
            read /= 1 + np.exp(-linear(z, w, "attention.gate"))
        x = x + config.residual_scale * norm(
            linear(read, w, "attention.output"), w, "mixer_post_norm"
        )
        z = norm(x, w, "feed_forward_norm")
        up, activation = linear(z, w, "feed_forward.up"), ACTIVATIONS[config.activation]
        gated = config.activation in ("swiglu", "geglu")
        hidden = activation(linear(z, w, "feed_forward.gate")) * up if gated else activation(up)
        fed = linear(hidden, w, "feed_forward.down")
        x = x + config.residual_scale * norm(fed, w, "feed_forward_post_norm")
    head = params["embedding" if config.tie_word_embeddings else "output"]
    logits = norm(x, params, "final_norm") @ head[:VOCAB].T / config.logit_divisor
    return config.logit_cap * np.tanh(logits / config.logit_cap) if config.logit_cap else logits


@pytest.mark.parametrize(
    "options",
    [
        {"n_head": 4, "n_kv_head": 2, "rope_theta": 100.0},
        {"norm": "layer", "position": "learned", "bias": True, "activation": "gelu_tanh"},
        {"head_dim": 6, "qkv_bias": True, "qk_norm": True, "activation": "gelu", "norm_eps": 0.1},
        {"sliding_window": 3, "activation": "relu", "tie_word_embeddings": True},
        {"n_layer": 3, "sliding_window": 2, "layers": [{}, {"sliding_window": 0, "rope_theta": 9}]},
        {"activation": "relu2", "logit_cap": 1.5, "attention_gate": True, "rope_fraction": 0.5}
        | {"norm_placement": "both", "embedding_scale": 3.0, "residual_scale": 0.4},
        {"activation": "geglu", "norm_placement": "post", "qk_norm": "all_heads", "n_kv_head": 1}
        | {"position": "none", "attention_scale": 0.9, "logit_divisor": 3.0},
        {"n_kv_head": 1, "layers": [{"value_embedding": True}]},
    ],
)
def test_logits_match_the_formulas_in_float64(options):
    blueprint, params = random_model(TRANSFORMER | options)
    tokens = random_tokens(1, 7)
    expected = logits_in_float64(blueprint.config, params, tokens[0])
    mode = dataclasses.replace(FLOAT32, scan_layers="layers" in options)
    assert_trees_close(forward(blueprint, mode)(params, tokens)[0][0], expected, 1e-5)


@pytest.mark.parametrize(
    ("options", "biases"),
    [({}, 0), ({"qkv_bias": True}, 3), ({"bias": True}, 7), ({"bias": True, "norm": "layer"}, 10)],
)
def test_biases_exist_only_where_asked_for(options, biases):
    weights = Blueprint(tiny_config(model=TRANSFORMER | options).model, VOCAB).weights
    assert sum(name.endswith(".bias") for name in weights) == biases


def test_the_default_model_has_the_colab_guides_size():
    config = tiny_config(model={"architecture": "transformer"})
    assert Blueprint(config.model, 50257).parameter_count == 48_038_016


def test_flops_are_six_per_matrix_weight_and_half_the_attention_square():
    blueprint = Blueprint(load_config("llama124m").model, 50304)
    matrices = 12 * (4 * 768**2 + 3 * 768 * 2048) + 50304 * 768
    assert blueprint.flops_per_token(1024) == 6 * matrices + 12 * 6 * 1024 * 768


def test_initial_weights_have_their_stated_spread():
    config = tiny_config(model=TRANSFORMER | {"n_embd": 128, "intermediate_size": 128})
    params = jax.device_get(jax.jit(Blueprint(config.model, 200).init)(seed_words(0)))
    cut = 0.8796  # the deviation of a unit normal cut at two
    down = params["blocks.transformer.feed_forward.down.kernel"]
    query = params["blocks.transformer.attention.query.kernel"]
    assert params["embedding"][:200].std() == pytest.approx(0.02, rel=0.03)
    assert query.std() == pytest.approx(0.02 * cut, rel=0.03)
    assert down.std() == pytest.approx(0.02 * cut / math.sqrt(4), rel=0.03)
    assert np.abs(query).max() <= 0.04
    assert not np.array_equal(query[0], query[1])
    assert not params["embedding"][200:].any()


def test_rotary_angles_are_right_at_position_131071_in_bfloat16():
    positions = np.array([131_070, 131_071], np.int32)
    x = jnp.ones((1, 2, 1, 64), jnp.bfloat16)
    expected = turned(np.ones((2, 1, 64)), positions, 500_000.0 ** -(np.arange(32) / 32))
    result = rotate(x, rotary.cos_sin(RotarySpec(500_000.0, 64), positions[None], 2)[:, :, None])
    assert result.dtype == jnp.bfloat16
    half_a_bfloat16_step = 2**-8
    assert np.abs(np.asarray(result[0], np.float64) - expected).max() < half_a_bfloat16_step + 2e-4


def test_llama3_scaling_slows_long_wavelengths_only():
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    scaling["original_max_position_embeddings"] = 8192
    spec = RotarySpec(500_000.0, 64, RopeScalingConfig(**scaling))
    expected = []
    for plain in 500_000.0 ** -(np.arange(32) / 32):
        wavelength = 2 * math.pi / plain
        smooth = (8192 / wavelength - 1) / 3
        blended = (1 - smooth) * plain / 8 + smooth * plain
        expected.append(plain if wavelength < 2048 else plain / 8 if wavelength > 8192 else blended)
    np.testing.assert_allclose(rotary.frequencies(spec), expected, rtol=1e-12)
