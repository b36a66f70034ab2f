"""Adapters in both directions, and their gradients, against PEFT itself."""

import jax
import numpy as np
import pytest
import tokenizers

from tests.inference.released import GEMMA, RELEASED
from tests.inference.test_huggingface_transformers import TOKENS, our_logits, their_logits
from tests.inference.theirs import load, shaken, torch
from tests.support import FLOAT32, assert_trees_close, saved_arrays
from ultrajax import load_config, load_run, train
from ultrajax.errors import InputError
from ultrajax.inference.huggingface import export_model, import_model
from ultrajax.models.context import Context

peft = pytest.importorskip("peft")
pytestmark = [pytest.mark.transformers, pytest.mark.filterwarnings("ignore:fan_in_fan_out")]
slow = pytest.mark.slow
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
UNEVEN = {
    "target_modules": ["q_proj", "v_proj", "down_proj"],
    "rank_pattern": {"v_proj": 5},
    "alpha_pattern": {"mlp.down_proj": 1},
    "layers_to_transform": [1],
    "use_rslora": True,
}


def saved_base(folder, name):
    model_type, keys = RELEASED[name]
    shaken(model_type, **keys).save_pretrained(folder / "base")


def imported_adapter(folder, **options):
    """PEFT's model with a random adapter on `base`, which is also the run in `run`."""
    config = peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": "all-linear"} | options)
    theirs = peft.get_peft_model(load(folder / "base"), config).eval()
    for name, parameter in theirs.named_parameters():
        if "lora_B" in name:
            parameter.data += 0.1 * torch.randn_like(parameter)
    theirs.save_pretrained(folder / "theirs")
    import_model(folder / "theirs", folder / "run")
    return theirs


def assert_peft_agrees(folder, run, expected):
    export_model(run, folder / "adapter", adapter=True)
    export_model(run, folder / "merged")
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(folder / "adapter")
    for logits in (their_logits(adapted, TOKENS), their_logits(load(folder / "merged"), TOKENS)):
        np.testing.assert_allclose(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama3", UNEVEN),
        pytest.param("gpt2", {}, marks=slow),
        pytest.param("phi3", {}, marks=slow),
        pytest.param("gemma3", {}, marks=slow),
        pytest.param("qwen3_5", {}, marks=slow),
        pytest.param(
            "granite", {"target_modules": [*ATTENTION, "in_proj", "input_linear"]}, marks=slow
        ),
        pytest.param("qwen3_moe", {"target_modules": ATTENTION}, marks=slow),
        pytest.param(
            "deepseek_v3", {"target_modules": r".*self_attn\.\w+_proj(_with_mqa)?"}, marks=slow
        ),
        pytest.param("mamba", {"target_modules": ["in_proj", "x_proj"]}, marks=slow),
        pytest.param("mamba2", {"target_modules": ["in_proj"]}, marks=slow),
    ],
)
def test_an_adapter_keeps_its_logits_in_both_directions(tmp_path, name, options):
    saved_base(tmp_path, name)
    expected = their_logits(imported_adapter(tmp_path, **options), TOKENS)
    assert np.abs(expected - their_logits(load(tmp_path / "base"), TOKENS)).max() > 0.01
    np.testing.assert_allclose(our_logits(tmp_path / "run", TOKENS), expected, atol=1e-4, rtol=0)
    assert_peft_agrees(tmp_path, tmp_path / "run", expected)


@slow
def test_an_adapter_fits_its_base_beside_a_vision_tower(tmp_path):
    vision = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    keys = dict(vision_config=vision | dict(image_size=8, patch_size=4), mm_tokens_per_image=4)
    shaken("gemma3", text_config=GEMMA, **keys).save_pretrained(tmp_path / "base")
    expected = their_logits(imported_adapter(tmp_path), TOKENS)
    assert_peft_agrees(tmp_path, tmp_path / "run", expected)


def test_the_loss_and_the_gradients_are_pefts(tmp_path):
    saved_base(tmp_path, "llama3")
    theirs, tokens = imported_adapter(tmp_path), torch.tensor(TOKENS).long()
    expected = theirs(tokens, labels=tokens, use_cache=False).loss
    expected.backward()
    blueprint = load_run(tmp_path / "run").blueprint
    params = {name[7:]: array for name, array in saved_arrays(tmp_path / "run").items()}
    weights = np.ones(TOKENS.shape, np.float32)
    weights[:, -1] = 0

    def loss(trained):
        model = blueprint.bind(jax.device_put(params) | trained)
        features = model(Context.of(TOKENS, FLOAT32)).features
        return model.loss(features, np.roll(TOKENS, -1, 1), weights / weights.sum(), FLOAT32)

    actual, gradients = jax.jit(jax.value_and_grad(loss))(blueprint.unfrozen(params))
    assert actual == pytest.approx(expected.item(), abs=1e-4)
    modules = {
        f"attention.{ours}": f"self_attn.{ours[0]}" for ours in ("query", "key", "value", "output")
    }
    modules |= {f"feed_forward.{ours}": f"mlp.{ours}" for ours in ("gate", "up", "down")}
    layers = theirs.base_model.model.model.layers
    wanted = {
        f"blocks.transformer.{ours}.lora_{factor.lower()}": np.stack(
            [
                one.get_parameter(f"{module}_proj.lora_{factor}.default.weight").grad.T
                for one in layers
            ]
        )
        for ours, module in modules.items()
        for factor in "AB"
    }
    assert_trees_close(gradients, wanted, 1e-4)


@slow
@pytest.mark.parametrize(
    ("name", "targets"), [("qwen2", ["*"]), ("gpt2", ["query", "value", "up"]), ("mamba", ["*"])]
)
def test_peft_loads_what_we_train(tmp_path, name, targets):
    saved_base(tmp_path, name)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(37)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.save(str(tmp_path / "base/tokenizer.json"))
    config = {
        "model": {"lora": {"rank": 2, "alpha": 3, "targets": targets}},
        "training": {"init_checkpoint_path": str(tmp_path / "base"), "block_size": 8},
        "optimizer": {"learning_rate": 0.05},
        "logging": {"output_dir": str(tmp_path / "run")},
    }
    short = {"training": {"batch_size": 2, "max_iters": 3}}
    texts = [" ".join(f"w{i}" for i in range(first, 37)) for first in range(30)]
    run = train(load_config(config, short, {"dataset": {"type": "custom"}}), data=texts).run_dir
    expected = our_logits(run, TOKENS)
    assert np.abs(expected - their_logits(load(tmp_path / "base"), TOKENS)).max() > 0.01
    if name == "mamba":
        with pytest.raises(InputError, match=r"no adapter for .*mixer\.output"):
            export_model(run, tmp_path / "adapter", adapter=True)
    else:
        assert_peft_agrees(tmp_path, run, expected)
