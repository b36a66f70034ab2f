"""Both directions against transformers itself."""

import functools
import json
import logging

import jax
import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file

from tests.inference.released import LLAMA, RELEASED, settings
from tests.inference.test_huggingface import EQUIVALENTS
from tests.inference.theirs import greedy, load, shaken, torch, transformers
from tests.support import FLOAT32, VOCAB, forward, random_model, text_layer, tiny_config
from ultrajax import load_run, train
from ultrajax.config.generation import GenerationConfig
from ultrajax.config.huggingface.families import FAMILIES
from ultrajax.config.huggingface.reading import describe
from ultrajax.config.huggingface.writing import spelled_out
from ultrajax.data.tokenizers.simple import ByteTokenizer
from ultrajax.inference.huggingface import export_model, import_model
from ultrajax.inference.huggingface.layouts import layout_for_export, layout_for_import
from ultrajax.inference.huggingface.tokenizer_files import export_tokenizer, unfit_model_types
from ultrajax.inference.huggingface.weight_files import write_weights
from ultrajax.models.context import Context

pytestmark = pytest.mark.transformers

TOKENS = np.random.default_rng(0).integers(37, size=(2, 11), dtype=np.int32)
QUICK = ("llama3", "qwen2", "gpt2", "mamba", "gemma3", "granite")


def their_logits(model, tokens):
    with torch.no_grad():
        return model.eval()(torch.tensor(tokens).long(), use_cache=False).logits.numpy()


def our_logits(run, tokens):
    model = load_run(run)
    return forward(model.blueprint)(model.params, tokens)[0]


def their_gradients(model, folder):
    """Of the summed loss, by the names of the file. The model's weights are used up."""
    tokens = torch.tensor(TOKENS).long()
    logits = model(tokens, use_cache=False).logits[:, :-1].flatten(0, 1)
    torch.nn.functional.cross_entropy(logits, tokens[:, 1:].flatten(), reduction="sum").backward()
    for buffer in model.buffers():
        buffer.zero_()
    for parameter in model.parameters():
        parameter.data = parameter.grad
    model.save_pretrained(folder)
    return load_file(folder / "model.safetensors")


def our_logits_and_gradients(run, settings):
    ours, weights = load_run(run), np.ones(TOKENS.shape, np.float32)
    weights[:, -1] = 0

    def loss(params):
        model = ours.blueprint.bind(params)
        features = model(Context.of(TOKENS, FLOAT32)).features
        total = model.loss(features, np.roll(TOKENS, -1, 1), weights, FLOAT32)
        return total, model.logits(features, FLOAT32)

    gradients, logits = jax.device_get(jax.jit(jax.grad(loss, has_aux=True))(ours.params))
    zeros = jax.tree.map(np.zeros_like, gradients)  # A form may add a constant.
    tensors = layout_for_import(settings, "").tensors
    return logits, {name: one.take(gradients) - one.take(zeros) for name, one in tensors.items()}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in RELEASED],
)
def test_a_random_model_agrees_in_both_directions_and_so_do_its_gradients(tmp_path, name):
    if name == "grouped mamba2" and not hasattr(
        transformers.models.mamba2.modeling_mamba2, "Mamba2RMSNormGated"
    ):
        pytest.skip("this transformers normalises over all groups at once")
    model_type, keys = RELEASED[name]
    theirs = shaken(model_type, **keys)
    theirs.save_pretrained(tmp_path / "theirs", max_shard_size="4KB")
    assert (tmp_path / "theirs" / "model.safetensors.index.json").exists()
    saved = json.loads((tmp_path / "theirs" / "config.json").read_text())
    as_released, as_saved = (describe(one, "").config.model for one in (settings(name), saved))
    assert spelled_out(as_released) == spelled_out(as_saved)

    import_model(tmp_path / "theirs", tmp_path / "run")
    logits, gradients = our_logits_and_gradients(tmp_path / "run", saved)
    np.testing.assert_allclose(logits, their_logits(theirs, TOKENS), atol=1e-4, rtol=0)
    export_model(tmp_path / "run", tmp_path / "ours")
    exported = load(tmp_path / "ours")
    assert type(exported) is type(theirs)
    np.testing.assert_allclose(logits, their_logits(exported, TOKENS), atol=1e-4, rtol=0)

    expected = their_gradients(theirs, tmp_path / "gradients")
    floor = 1e-2 * max(np.abs(one).max() for one in expected.values())  # A key's bias has none.
    for key, want in expected.items():
        limit = 1e-4 * max(np.abs(want).max(), floor)
        np.testing.assert_allclose(gradients[key], want, rtol=0, atol=limit, err_msg=key)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["phi3", "phi3 within its context", "gemma3", "olmo3", "granite"])
def test_decoding_gives_the_same_logits_past_the_window(tmp_path, name):
    model_type, keys = RELEASED[name]
    theirs = shaken(model_type, **keys | {"eos_token_id": None})
    theirs.save_pretrained(tmp_path / "theirs")
    import_model(tmp_path / "theirs", tmp_path / "run")
    reader, ids = load_run(tmp_path / "run").reader(), TOKENS[0].tolist()
    logits = reader.feed(ids)
    for _ in range(4):
        np.testing.assert_allclose(logits, their_logits(theirs, [ids])[0, -1], atol=1e-4, rtol=0)
        ids.append(int(logits.argmax()))
        logits = reader.feed(ids[-1:])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "text"),
    [("mistral3", "mistral"), *((name, name) for name in ("gemma3", "qwen3_5", "qwen3_5_moe"))],
)
def test_the_text_model_is_taken_from_beside_a_vision_tower(tmp_path, caplog, model_type, text):
    vision = dict(hidden_size=8, intermediate_size=8, image_size=8, patch_size=4)
    vision |= dict(num_hidden_layers=1, num_attention_heads=2, depth=1, num_heads=2)
    keys = dict(text_config=settings(text), vision_config=vision, mm_tokens_per_image=4)
    theirs = shaken(model_type, transformers.AutoModelForImageTextToText, **keys)
    for folder, is_original in (("original", True), ("renamed", False)):
        theirs.save_pretrained(tmp_path / folder, save_original_format=is_original)
        with caplog.at_level(logging.INFO, "ultrajax"):
            import_model(tmp_path / folder, tmp_path / f"{folder}-run")
    assert caplog.text.count("not its vision tower") == 2
    for run in ("original-run", "renamed-run"):
        ours = our_logits(tmp_path / run, TOKENS)
        np.testing.assert_allclose(ours, their_logits(theirs, TOKENS), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", EQUIVALENTS)
def test_a_model_that_is_changed_to_fit_a_class_keeps_its_logits(tmp_path, name):
    model, model_type = EQUIVALENTS[name]
    blueprint, params = random_model(model)
    layout = layout_for_export(blueprint, 16)
    ids = {f"{role}_token_id": None for role in ("bos", "eos", "pad")}
    (tmp_path / "config.json").write_text(json.dumps(layout.settings | ids))
    weight = functools.partial(layout.converted, jax.device_get(params))
    write_weights(tmp_path, layout.tensors, weight, "float32")
    theirs, tokens = load(tmp_path), TOKENS % VOCAB
    assert theirs.config.model_type == model_type
    ours = forward(blueprint)(params, tokens)[0]
    np.testing.assert_allclose(ours, their_logits(theirs, tokens), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("model", "tokenizer"),
    [
        # Not as a Qwen2, whose own way of splitting text transformers would impose.
        ({"architecture": "transformer", "n_head": 2, "qkv_bias": True}, "char"),
        pytest.param(
            {"architecture": "transformer", "n_head": 2, "moe": {"enabled": True, "every": 2}},
            "char",
            marks=pytest.mark.slow,
        ),
        # Its two epsilons differ, as they do by default.
        pytest.param(
            {"architecture": "mamba", "tie_word_embeddings": True, "mamba": {"headdim": 8}},
            "byte",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_trained_run_is_served_with_the_same_text(tmp_path, model, tokenizer):
    keys = {"logging.output_dir": str(tmp_path / "run"), "dataset.tokenizer.type": tokenizer}
    model = model | {"n_layer": 2, "n_embd": 16}
    run = train(tiny_config(keys, model=model, layer=text_layer(tmp_path, 200))).run_dir
    export_model(run, tmp_path / "served")
    ours, theirs = load_run(run), load(tmp_path / "served")
    their_tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "served")
    text = "to be or  not that\nis"
    tokens = ours.tokenizer.encode(text)[None]
    assert their_tokenizer(text)["input_ids"] == tokens[0].tolist()
    assert their_tokenizer.eos_token_id == ours.tokenizer.eos_id
    np.testing.assert_allclose(our_logits(run, tokens), their_logits(theirs, tokens), atol=1e-4)
    expected = ours.generate("to be", top_k=1, max_tokens=8)
    assert greedy(theirs, their_tokenizer, "to be", 8) == expected


@pytest.mark.slow
def test_no_class_imposes_its_own_tokenizer(tmp_path):
    ours, text = ByteTokenizer(), "naïve 1234  don't\n"
    export_tokenizer(ours, GenerationConfig(), None, tmp_path)
    for model_type in FAMILIES.keys() - unfit_model_types(ours):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
        theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
        assert theirs(text)["input_ids"] == ours.encode(text).tolist(), model_type


def test_a_prompt_begins_with_bos_if_theirs_does(tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(37)}))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.post_processor = tokenizers.processors.TemplateProcessing("w1 $A", None, [("w1", 1)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="w1")
    theirs = shaken("llama", **LLAMA)
    for part in (tokenizer, theirs):
        part.save_pretrained(tmp_path / "theirs")
    import_model(tmp_path / "theirs", tmp_path / "run")
    ours = load_run(tmp_path / "run")
    assert ours.generate("w7", top_k=1, max_tokens=6) == greedy(theirs, tokenizer, "w7", 6)
    expected = torch.tensor(their_logits(theirs, [[1, 7]])).log_softmax(-1)[0, 1, 9].item()
    [found] = ours.log_likelihood([("w7", " w9")])
    assert found.log_probability == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_a_hub_model_gives_the_same_loss_and_greedy_text(tmp_path, name):
    import_model(name, tmp_path / "run")
    ours, theirs = load_run(tmp_path / "run"), load(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    text = "In 1969, Apollo 11 landed on the Moon.\nIts crew of three came home eight days later."
    ids = tokenizer(text, return_tensors="pt")["input_ids"]
    with torch.no_grad():
        loss = theirs(ids, labels=ids).loss.item()
    assert ours.evaluate(text).loss == pytest.approx(loss, abs=1e-3)
    prompt = "The capital of France is"
    expected = greedy(theirs, tokenizer, prompt, 12)
    assert ours.generate(prompt, top_k=1, max_tokens=12) == expected

    export_model(tmp_path / "run", tmp_path / "served")
    served = transformers.AutoTokenizer.from_pretrained(tmp_path / "served")
    assert (served.chat_template, served.eos_token) == (
        tokenizer.chat_template,
        tokenizer.eos_token,
    )
    assert greedy(load(tmp_path / "served"), served, prompt, 12) == expected
    written = json.loads((tmp_path / "served" / "config.json").read_text())
    assert written["model_type"] == theirs.config.model_type
