import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.models import families
from tests.support import (
    FLOAT32,
    TRANSFORMER,
    VOCAB,
    assert_trees_close,
    model_config,
    random_tokens,
)
from ultrajax.errors import InputError
from ultrajax.models.blueprint import Blueprint
from ultrajax.models.context import Context
from ultrajax.models.lora import Adapted, code_names, factor_names
from ultrajax.models.quantised import NF4, Quantised

LORA = {"rank": 3, "alpha": 4.5}
TOKENS = random_tokens(2, 9)
ONE_GROUP = families.MAMBA2 | {"mamba": families.MAMBA2["mamba"] | {"ngroups": 1}}
slow = pytest.mark.slow


def adapted(model=TRANSFORMER, frozen=(), dtype="float32", **lora):
    return Blueprint(model_config(model | {"lora": LORA | lora}), VOCAB, frozen, dtype)


def drawn(blueprint):
    rng = np.random.default_rng(0)

    def draw(like):
        if like.dtype.itemsize == 1:
            return rng.integers(0, 256, like.shape).astype(like.dtype)
        return 0.3 * rng.standard_normal(like.shape, np.float32)

    return jax.device_put({name: draw(like) for name, like in blueprint.shapes().items()})


def loss_of(blueprint, params):
    model = blueprint.bind(params)
    features = model(Context.of(TOKENS[:, :-1], FLOAT32)).features
    return model.loss(features, TOKENS[:, 1:], jnp.ones((2, 8)), FLOAT32)


@pytest.mark.parametrize(
    ("model", "lora"),
    [
        (TRANSFORMER | {"n_layer": 1}, {"targets": ["query", "value", "up", "down"]}),
        pytest.param(TRANSFORMER, {"base_bits": 4}, marks=slow),
        pytest.param(TRANSFORMER | {"bias": True, "activation": "gelu"}, {}, marks=slow),
        pytest.param(TRANSFORMER | {"qk_norm": True, "scan_layers": True}, {}, marks=slow),
        pytest.param(families.MOE, {"base_bits": 8}, marks=slow),
        pytest.param(families.MAMBA1, {}, marks=slow),
        pytest.param(ONE_GROUP, {}, marks=slow),
        pytest.param(families.MAMBA3, {"base_bits": 8}, marks=slow),
        pytest.param(families.DRAGON, {"base_bits": 4}, marks=slow),
    ],
)
def test_loss_and_gradients_are_those_of_the_summed_matrices(model, lora):
    ours, plain = adapted(model, **lora), Blueprint(model_config(model), VOCAB)
    params = drawn(ours)
    trained = {name: params[name] for name, weight in ours.weights.items() if weight.trained}

    def summed(trained):
        whole = {}
        for name in plain.weights:
            base = ours.lora.base(name, params)
            whole[name] = base.decoded() if isinstance(base, Quantised) else base
            if (pair := factor_names(name))[0] in trained:
                whole[name] += 1.5 * trained[pair[0]] @ trained[pair[1]]
        return loss_of(plain, whole)

    actual = jax.jit(jax.value_and_grad(lambda trained: loss_of(ours, params | trained)))(trained)
    assert_trees_close(actual, jax.jit(jax.value_and_grad(summed))(trained), 1e-4)
    assert all(gradient.any() for gradient in jax.device_get(actual[1]).values())


def trained_modules(blueprint):
    names = (name for name, weight in blueprint.weights.items() if weight.trained)
    return {name.removeprefix("blocks.transformer.").rpartition(".")[0] for name in names}


@pytest.mark.parametrize(
    ("targets", "modules"),
    [
        (["q_proj", "value"], {"attention.query", "attention.value"}),
        (["output"], {"attention.output"}),
        (["feed_forward"], {"feed_forward.gate", "feed_forward.up", "feed_forward.down"}),
        (["attention.[qk]*"], {"attention.query", "attention.key"}),
    ],
)
def test_targets_choose_projections_and_nothing_else_is_trained(targets, modules):
    assert trained_modules(adapted(targets=targets)) == modules


def test_frozen_patterns_match_whole_parts_and_hold_matrices_in_the_given_type():
    config = model_config(TRANSFORMER | {"tie_word_embeddings": False})
    weights = Blueprint(config, VOCAB, ["output", "final_norm"], "bfloat16").weights
    frozen = {name: weight.dtype.name for name, weight in weights.items() if weight.frozen}
    assert frozen == {"output": "bfloat16", "final_norm.gain": "float32"}
    with pytest.raises(InputError, match=r"training.frozen: 'embed' matches none of .*embedding"):
        Blueprint(config, VOCAB, ["embed"])
    with pytest.raises(InputError, match="no weight to train"):
        Blueprint(config, VOCAB, ["*"])
    with pytest.raises(InputError, match=r"model.lora.targets: 'embedding' matches none"):
        adapted(targets=["embedding"])


@pytest.mark.parametrize(("bits", "stored_bits"), [(16, 16), (8, 8.25), (4, 4.25)])
def test_bits_per_frozen_weight(bits, stored_bits):
    blueprint = adapted(TRANSFORMER | {"n_embd": 128}, dtype="bfloat16", base_bits=bits)
    name = "blocks.transformer.feed_forward.down.kernel"
    parts = [blueprint.weights[part] for part in (code_names(name) if bits < 16 else [name])]
    held = sum(8 * part.size * part.dtype.itemsize for part in parts)
    assert held == stored_bits * blueprint.declared[name].size


def test_nf4_has_the_papers_levels():
    np.testing.assert_allclose(
        NF4[[0, 1, 7, 8, 14, 15]], [-1, -0.69619, 0, 0.07958, 0.72296, 1], atol=1e-5
    )


@pytest.mark.parametrize(("bits", "axis"), [(4, -2), (4, -1), (8, -1)])
def test_each_entry_takes_the_nearest_level_of_its_block(bits, axis):
    matrix = np.random.default_rng(0).standard_normal((2, 128, 192), np.float32)
    matrix[0, :64, :64] = 0
    actual = jax.jit(lambda matrix: Quantised.of(matrix, axis, bits).decoded())(matrix)
    blocks = np.moveaxis(matrix, axis, -1).reshape(-1, 64)
    scales = np.abs(blocks).max(1, keepdims=True).astype(jnp.bfloat16).astype(np.float32)
    levels = scales[..., None] * (NF4 if bits == 4 else np.arange(-127, 128) / 127)
    errors = np.abs(np.moveaxis(np.asarray(actual), axis, -1).reshape(-1, 64) - blocks)
    np.testing.assert_allclose(errors, np.abs(levels - blocks[..., None]).min(-1), atol=2e-6)


def test_a_change_far_below_the_spacing_of_bfloat16_reaches_the_matrix():
    base = (0.02 * np.random.default_rng(0).standard_normal((512, 512))).astype(jnp.bfloat16)
    ones = np.ones((512, 1), np.float32)
    total = jax.jit(lambda change: Adapted(base, ones, change * ones.T, 1.0).decoded())
    for change in (1e-5, -1e-5):  # Rounding to the nearest would keep a quarter of it.
        difference = np.asarray(total(change), np.float64) - base.astype(np.float64)
        assert difference.mean() == pytest.approx(change, rel=0.1)
    np.testing.assert_array_equal(total(0.0), base)
    assert np.isnan(np.asarray(total(np.nan), np.float32)).all()


def test_switching_off_and_folding_copy_only_what_they_must():
    blueprint = adapted(targets=["query"])
    params, name = drawn(blueprint), "blocks.transformer.attention.query.kernel"
    a, b = factor_names(name)
    off, folded = blueprint.without_adapters(params), blueprint.folded(params)
    assert not off[b].any() and all(off[key] is params[key] for key in params.keys() - {b})
    np.testing.assert_allclose(folded[name], params[name] + 1.5 * params[a] @ params[b], atol=1e-6)
    assert blueprint.lora.matrix(name, folded) is folded[name] is blueprint.folded(folded)[name]
