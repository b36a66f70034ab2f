"""Import and export without PyTorch. test_huggingface_transformers.py checks the mathematics."""

import contextlib
import json
import logging
import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from etils import epath
from safetensors.numpy import load_file, save_file

from tests.inference import files, released
from tests.support import (
    TRANSFORMER,
    VOCAB,
    assert_trees_close,
    logged,
    saved_arrays,
    text_layer,
    tiny_config,
    tiny_layer,
)
from ultrajax import InputError, load_config, load_run, model_files, train
from ultrajax.config.huggingface.reading import names_model
from ultrajax.errors import UltrajaxError
from ultrajax.inference.huggingface import as_run, export_model, import_model, weight_files
from ultrajax.inference.huggingface.layouts import layout_for_export, layout_for_import
from ultrajax.models.blueprint import Blueprint
from ultrajax.runs import arrays, slices
from ultrajax.runs.checkpoints import Checkpoints
from ultrajax.runs.layout import read_config

GPT2 = TRANSFORMER | {"norm": "layer", "position": "learned", "bias": True, "activation": "gelu"}
MAMBA = {"architecture": "mamba", "n_layer": 2, "n_embd": 16, "norm_eps": 1e-5}
MAMBA2 = MAMBA | {"mamba": {"d_state": 4, "headdim": 8, "ngroups": 2}}
DRAGON = {"n_layer": 2, "n_embd": 16, "n_head": 2, "mlp_internal_dim_multiplier": 3}
SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 4,
}
TEMPLATE = "{% for m in messages %}«{{ m.content }}»{% endfor %}"


def with_experts(**keys):
    return TRANSFORMER | {"moe": {"enabled": True, "num_experts": 4, **keys}}


_HYBRID = MAMBA2 | {"norm_eps": 1e-2, "n_head": 2, "tie_word_embeddings": True}
_HYBRID["layers"] = [{"feed_forward": True}, {"mixer": "attention"}]
# Models that a class holds only with added zeros or scaled weights.
EQUIVALENTS = {
    "no shared expert": (with_experts(top_k=1), "qwen2_moe"),
    "ungated": (with_experts(every=2, shared_intermediate_size=4, gate_shared=False), "qwen2_moe"),
    "sigmoid": (with_experts(scoring="sigmoid", choice_bias=False), "glm4_moe"),
    "two epsilons": (_HYBRID | {"moe": with_experts()["moe"]}, "granitemoehybrid"),
}


def read(path):
    return json.loads(path.read_text())


def edit(path, **keys):
    path.write_text(json.dumps(read(path) | keys))


def random_params(blueprint):
    rng = np.random.default_rng(0)
    params = {}
    for name, weight in blueprint.weights.items():
        padding = [(0, b - a) for a, b in zip(weight.shape, weight.stored_shape, strict=True)]
        params[name] = np.pad(rng.standard_normal(weight.shape, np.float32), padding)
    return params


@pytest.fixture(scope="module")
def exported(run_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")  # empty, and there already
    export_model(run_dir, folder)
    return folder


@pytest.fixture
def model_dir(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "model")


@pytest.fixture(scope="module")
def imported(exported, tmp_path_factory):
    """A run imported from a chat model's folder, which is gone."""
    folder = tmp_path_factory.mktemp("imported")
    chat = shutil.copytree(exported, folder / "chat")
    (chat / "chat_template.jinja").write_text(TEMPLATE, encoding="utf-8")
    edit(chat / "generation_config.json", eos_token_id=[2, 5], repetition_penalty=1.1)
    edit(chat / "generation_config.json", do_sample=True, temperature=0.5)
    edit(chat / "config.json", max_position_embeddings=4096)
    import_model(chat, folder / "run")
    shutil.rmtree(chat)
    return folder / "run"


@pytest.mark.parametrize(
    ("model", "model_type"),
    [
        (TRANSFORMER | {"n_kv_head": 1, "rope_scaling": SCALING, "dropout": 0.1}, "llama"),
        (TRANSFORMER | {"bias": True, "tie_word_embeddings": True, "scan_layers": True}, "llama"),
        (TRANSFORMER | {"qkv_bias": True, "sliding_window": 3}, "qwen2"),
        (TRANSFORMER | {"qk_norm": True, "n_head": 3, "head_dim": 4}, "qwen3"),
        (TRANSFORMER | {"qk_norm": True, "layers": [{"sliding_window": 3}, {}]}, "qwen3"),
        (TRANSFORMER | {"qk_norm": True, "layers": [{"rope_theta": 9}, {}]}, "ultrajax"),
        (GPT2, "gpt2"),
        (MAMBA | {"sequence_kernel": "mamba1_selective_scan"}, "mamba"),
        (MAMBA2, "mamba2"),
        (MAMBA2 | {"sequence_kernel": "mamba3_state_space_duality"}, "ultrajax"),
        (MAMBA2 | {"attention_layers": [1], "n_head": 2}, "ultrajax"),
        (TRANSFORMER | {"sliding_window": 3}, "mistral"),
        (TRANSFORMER | {"n_head": 3, "head_dim": 4}, "mistral"),
        (TRANSFORMER | {"layers": [{"sliding_window": 3}, {}]}, "ministral"),
        (TRANSFORMER | {"rope_fraction": 0.5}, "phi3"),
        (TRANSFORMER | {"position": "none", "residual_scale": 0.5}, "granitemoehybrid"),
        (TRANSFORMER | {"logit_cap": 5.0}, "ultrajax"),
        (with_experts(), "mixtral"),
        (with_experts(shared_intermediate_size=4, every=2), "qwen2_moe"),
        (with_experts(top_k=1) | {"qk_norm": True}, "qwen3_moe"),
        (with_experts(shared_intermediate_size=4) | {"qk_norm": True}, "ultrajax"),
        (TRANSFORMER | {"norm": "layer"}, "ultrajax"),
        (GPT2 | {"n_kv_head": 1}, "ultrajax"),
        (DRAGON | {"rotary_embedding": "alibi", "normalization": {"affine": True}}, "ultrajax"),
        (DRAGON | {"sequence_kernel": "mamba1_selective_scan"}, "ultrajax"),
    ],
)
def test_every_model_comes_back_from_its_shards(tmp_path, monkeypatch, model, model_type):
    blueprint = Blueprint(tiny_config(model=model).model, VOCAB)
    params = random_params(blueprint)
    monkeypatch.setattr(weight_files, "SHARD_BYTES", 4000)
    settings = files.exported(blueprint, params, tmp_path)
    assert settings["model_type"] == model_type
    index = read(tmp_path / "model.safetensors.index.json")
    assert len(set(index["weight_map"].values())) > 1
    assert index["metadata"]["total_size"] == 4 * sum(w.size for w in blueprint.weights.values())

    back, restored = files.imported(settings, tmp_path)
    np.testing.assert_equal(restored, params)
    if model_type == "ultrajax":
        assert back.config.model_dump() == blueprint.config.model_dump() | {"vocab_size": 23}


@pytest.mark.parametrize("name", released.RELEASED)
def test_a_released_config_is_exported_as_its_own_class(tmp_path, name):
    given = released.settings(name)
    blueprint = layout_for_import(given, name).blueprint
    params = random_params(blueprint)
    settings = files.exported(blueprint, params, tmp_path, prefer=given["model_type"])
    assert settings["model_type"] == given["model_type"]
    assert_trees_close(files.imported(settings, tmp_path)[1], params, 1e-7)  # 1 + (gain - 1)


@pytest.mark.parametrize("name", EQUIVALENTS)
def test_experts_and_hybrids_find_a_class(name):
    model, model_type = EQUIVALENTS[name]
    layout = layout_for_export(Blueprint(tiny_config(model=model).model, VOCAB), 8)
    assert layout.settings["model_type"] == model_type


def test_a_gpt2_without_biases_gets_zeros():
    blueprint = Blueprint(tiny_config(model=GPT2 | {"bias": False}).model, VOCAB)
    layout = layout_for_export(blueprint, 8)
    params = random_params(blueprint)
    params = {name: layout.converted(params, name) for name in layout.weights}
    assert layout.settings["model_type"] == "gpt2"
    for name, tensor in layout.tensors.items():
        assert tensor.take(params).any() != name.endswith(".bias")


def test_dragon_has_the_tensors_of_the_original():
    blueprint = Blueprint(tiny_config(model=DRAGON).model, VOCAB)
    params, tensors = random_params(blueprint), layout_for_export(blueprint, 8).tensors
    assert {name: tensor.take(params).shape for name, tensor in tensors.items()} == {
        "embed": (23, 16),
        "encoder": (2, 16, 24),
        "encoder_v": (2, 16, 24),
        "decoder": (48, 16),
        "lm_head": (16, 23),
    }
    np.testing.assert_equal(tensors["decoder"].take(params)[24 + 5], params["block.decoder"][1, 5])


def test_both_spellings_of_rope_are_read():
    old = {"model_type": "llama", "rope_theta": 5e5, "rope_scaling": SCALING}
    new = {"model_type": "llama", "rope_parameters": SCALING | {"rope_theta": 5e5}}
    first, second = (layout_for_import(settings, "").blueprint.config for settings in (old, new))
    assert first == second
    assert (first.rope_theta, first.rope_scaling.model_dump(exclude_unset=True)) == (5e5, SCALING)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "gemma"}, 'model_type = "gemma" is not supported'),
        ({"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification"),
        ({"rope_scaling": {"type": "dynamic"}}, 'rope_scaling.rope_type = "dynamic"'),
        ({"rope_scaling": {"type": "linear"}}, "rope_scaling.factor"),
        ({"model_type": "phi3", "rope_scaling": {"type": "longrope"}}, "short_factor"),
        (
            {"model_type": "gemma3_text", "attn_logit_softcapping": 50},
            "attn_logit_softcapping = 50",
        ),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "bidirectional"),
        ({"model_type": "olmo3", "layer_types": ["chunked"]}, 'layer_types = "chunked"'),
        ({"model_type": "olmo3", "layer_types": ["full_attention"]}, "num_hidden_layers = 32"),
        ({"model_type": "granitemoehybrid", "mamba_proj_bias": True}, "mamba_proj_bias = true"),
        ({"model_type": "qwen3_5", "text_config": {"attention_bias": True}}, "attention_bias"),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "M?"}, 'pattern = "?"'),
        ({"model_type": "deepseek_v3", "scoring_func": "softmax"}, 'scoring_func = "softmax"'),
        ({"model_type": "deepseek_v3", "num_key_value_heads": 8}, "mla needs model.n_kv_head"),
        ({"model_type": "deepseek_v3", "v_head_dim": 256}, "mla.value_dim = 256"),
        ({"model_type": "deepseek_v3", "qk_rope_head_dim": 7}, "mla.rope_dim = 7"),
        ({"model_type": "mistral3", "text_config": {"model_type": "x"}}, "text_config.model_type"),
        ({"model_type": "gemma3", "text_config": {}, "quantization_config": {"a": 1}}, "quantiz"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor = 0.5"),
        ({"hidden_act": "gelu"}, 'hidden_act = "gelu"'),
        ({"attention_bias": True}, "mlp_bias must equal attention_bias"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"num_key_value_heads": 5}, "n_kv_head = 5"),
        ({"hidden_size": [1]}, "wrong type"),
        ({"model_type": "qwen3", "attention_bias": True}, "attention_bias = true"),
        ({"model_type": "gpt2", "scale_attn_weights": False}, "scale_attn_weights = false"),
        ({"model_type": "mamba", "use_bias": True}, "use_bias = true"),
        ({"model_type": "mamba2", "time_step_limit": [0.0, 0.1]}, "time_step_limit = [0.0, 0.1]"),
        ({"model_type": "ultrajax", "format_version": 2}, "format_version = 2"),
        (
            {"model_type": "ultrajax", "format_version": 1}
            | {"model": {"summary_memory": {"enabled": True, "write_trigger_text": "a"}}},
            "write_trigger_token_ids is missing",
        ),
    ],
)
def test_what_is_unsupported_is_named_before_any_download(tmp_path, monkeypatch, settings, message):
    path = tmp_path / "config.json"
    path.write_text(json.dumps({"model_type": "llama"} | settings))
    asked = {"config.json": path, "adapter_config.json": None}
    monkeypatch.setattr(model_files, "hub_model_file", lambda _, name, revision: asked[name])
    with pytest.raises(InputError, match=re.escape(message)):
        import_model("someone/model", tmp_path / "run")
    assert list(tmp_path.iterdir()) == [path]


def rewrite(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def indexed(folder, shard):
    names = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").rename(folder.parent / "outside.safetensors")
    index = {"weight_map": dict.fromkeys(names, shard)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "config.json").unlink(), "has no config.json"),
        (lambda f: (f / "tokenizer.json").write_text("{\n,"), "model/tokenizer.json, line 2"),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "never read"),
        (lambda f: (f / "model.safetensors").write_bytes(b"cut"), "as safetensors"),
        (lambda f: indexed(f, "../outside.safetensors"), "in the same folder"),
        (lambda f: indexed(f, str(f.parent / "outside.safetensors")), "in the same folder"),
        (lambda f: indexed(f, "absent.safetensors"), "lacks absent.safetensors"),
        (lambda f: rewrite(f, lambda t: t.pop("model.norm.weight")), "norm.weight is missing"),
        (lambda f: rewrite(f, lambda t: t.update(extra=np.ones(1))), "extra has no place"),
        (lambda f: rewrite(f, lambda t: t.update({"lm_head.weight": np.ones(1, "i1")})), "I8"),
        (lambda f: rewrite(f, lambda t: t["lm_head.weight"].put(3, np.nan)), "not finite"),
        (lambda f: edit(f / "config.json", intermediate_size=8), "has shape (24, 16), but"),
        (lambda f: edit(f / "config.json", tie_word_embeddings=True), "lm_head.weight differs"),
        (lambda f: edit(f / "config.json", vocab_size=5), "does not belong to these weights"),
    ],
)
def test_a_faulty_folder_is_refused_and_leaves_no_run(model_dir, tmp_path, damage, message):
    damage(model_dir)
    before = set(tmp_path.iterdir())
    with pytest.raises(InputError, match=re.escape(message)):
        import_model(model_dir, tmp_path / "run")
    assert set(tmp_path.iterdir()) == before


def test_an_imported_run_generates_and_scores_like_the_original(run_dir, imported):
    original, copy = load_run(run_dir), load_run(imported)
    assert copy.step == 0
    np.testing.assert_equal(jax.device_get(copy.params), jax.device_get(original.params))
    options = {"top_k": 1, "max_tokens": 6, "repetition_penalty": 1.1}
    assert copy.generate("to be", **options) == original.generate("to be", **options)
    assert copy.evaluate("to be or not", 8) == original.evaluate("to be or not", 8)
    assert (copy.config.generation.temperature, copy.config.generation.top_k) == (0.5, 50)
    with pytest.raises(InputError, match="no dataset of its own"):
        copy.evaluate_dataset()


def test_tuning_keeps_the_template_the_stop_ids_and_the_context(imported, tmp_path):
    layer = {key: table for key, table in tiny_layer().items() if key != "model"}
    moved = shutil.copytree(imported, tmp_path / "moved")
    keys = {"training.init_checkpoint_path": str(moved), "training.max_iters": 1}
    keys |= {"logging.output_dir": str(tmp_path / "tuned")}
    tuned = train(load_config(layer, text_layer(tmp_path, 200), overrides=keys)).run_dir
    assert logged(tuned, "loss")[1] < 2  # it starts at ln 14 = 2.6 without the weights
    assert load_run(tuned).config.dataset.tokenizer.path == str(moved)
    shutil.rmtree(moved)

    served = tmp_path / "served"
    export_model(tuned, served, dtype="bfloat16")
    assert (served / "chat_template.jinja").read_text(encoding="utf-8") == TEMPLATE
    assert read(served / "tokenizer_config.json")["chat_template"] == TEMPLATE
    generation, settings = read(served / "generation_config.json"), read(served / "config.json")
    assert (generation["eos_token_id"], generation["repetition_penalty"]) == ([2, 5], 1.1)
    assert (settings["max_position_embeddings"], settings["dtype"]) == (4096, "bfloat16")
    assert (served / "model.safetensors").stat().st_mode == (served / "config.json").stat().st_mode

    model = load_run(tuned)
    head = load_file(served / "model.safetensors")["lm_head.weight"]
    assert (head.dtype, len(head)) == (jnp.bfloat16, model.tokenizer.vocab_size)
    import_model(served, tmp_path / "again")
    for name, values in load_run(tmp_path / "again").params.items():
        rounded = np.asarray(model.params[name]).astype(jnp.bfloat16).astype(np.float32)
        np.testing.assert_array_equal(values, rounded)


def test_a_hub_id_or_a_folder_is_tuned_from_in_one_command(model_dir, tmp_path, monkeypatch):
    asked = []

    def hub(repository, name, revision):
        asked.append(name)
        return model_dir / name if repository == "a/b" and (model_dir / name).exists() else None

    monkeypatch.setattr(model_files, "hub_model_file", hub)
    monkeypatch.chdir(tmp_path)
    layer = {key: table for key, table in tiny_layer().items() if key != "model"}

    def config(source, **keys):
        keys = {"training": {"init_checkpoint_path": source, "max_iters": 2, **keys}}
        return load_config(layer, text_layer(tmp_path, 200), keys, {"logging": {"output_dir": "o"}})

    assert config("a/b").model == config("model").model
    assert "model.safetensors" not in asked
    with pytest.raises(InputError, match=r"init_checkpoint_path: a/c .* no such folder or Hub"):
        config("a/c")
    assert not any(map(names_model, ["runs/base", "model/absent", "base", "./a/b", "a/b/c"]))

    tuned = train(config("a/b", stop_at_step=1)).run_dir
    assert logged(tuned, "loss")[1] < 2  # it starts at ln 14 = 2.6 without the weights
    asked.clear()
    assert train(config("a/b")).step == 2
    assert as_run("a/b") and "model.safetensors" not in asked

    with monkeypatch.context() as patch:  # It has gone, as a folder `a/b` may.
        patch.setattr(model_files, "hub_model_file", lambda *_: None)
        assert config("a/b").model == read_config(tuned).model

    first = as_run("model")
    assert as_run("model") == first
    rewrite(model_dir, lambda tensors: tensors["lm_head.weight"].fill(3))
    assert saved_arrays(as_run("model"))["params/output"][0, 0] == 3


def test_an_added_token_without_a_row_is_left_out(model_dir, tmp_path):
    definition, size = (
        read(model_dir / "tokenizer.json"),
        read(model_dir / "config.json")["vocab_size"],
    )
    image = definition["added_tokens"][-1] | {"id": size, "content": "<image>"}
    edit(model_dir / "tokenizer.json", added_tokens=[*definition["added_tokens"], image])
    assert load_run(as_run(str(model_dir))).tokenizer.vocab_size == size


def test_weights_pass_through_in_blocks(tmp_path, run_dir, exported, monkeypatch):
    """Chunks and blocks that divide nothing evenly give the same files."""
    monkeypatch.setattr(slices, "_BLOCK_SIZE", 100)
    monkeypatch.setattr(arrays, "CHUNK_BYTES", 200)
    import_model(exported, tmp_path / "run")
    weights = saved_arrays(tmp_path / "run")
    original = saved_arrays(run_dir)
    np.testing.assert_equal(weights, {name: original[name] for name in weights})
    with contextlib.closing(Checkpoints(epath.Path(tmp_path / "run/checkpoint"), 2)) as saver:
        saver.save(1, jax.device_put(weights), meta={})
    for step in (0, 1):
        export_model(tmp_path / "run", tmp_path / str(step), step=step)
        found, expected = (
            load_file(one / "model.safetensors") for one in (tmp_path / str(step), exported)
        )
        np.testing.assert_equal(found, expected)


def test_nothing_is_trained_into_an_imported_run(imported):
    before = {path: path.stat().st_mtime_ns for path in imported.rglob("*.json")}
    keys = {"logging.output_dir": str(imported), "training.block_size": 8}
    keys["training.launch_mode"] = "resume_latest_checkpoint_if_present"
    with pytest.raises(InputError, match=r"logging\.output_dir"):
        train(load_config(imported / "config.json", overrides=keys))
    assert {path: path.stat().st_mtime_ns for path in imported.rglob("*.json")} == before


def test_without_a_tokenizer_the_run_works_on_ids(model_dir, tmp_path, caplog):
    (model_dir / "tokenizer.json").unlink()
    with caplog.at_level(logging.WARNING):
        import_model(model_dir, tmp_path / "run")
    assert "has no tokenizer.json" in caplog.text
    export_model(tmp_path / "run", tmp_path / "out")
    assert not (tmp_path / "out" / "tokenizer.json").exists()
    assert read(tmp_path / "out" / "config.json")["eos_token_id"] == 2


def test_no_folder_is_overwritten_or_left_half_written(run_dir, model_dir, tmp_path, monkeypatch):
    for convert, origin in ((export_model, run_dir), (import_model, model_dir)):
        with pytest.raises(InputError, match="not an empty folder"):
            convert(origin, model_dir)

    def full_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(weight_files, "save_file", full_disk)
    with pytest.raises(UltrajaxError, match="No space left") as failure:
        export_model(run_dir, tmp_path / "out")
    assert failure.value.exit_status == 1  # trying again can help
    assert list(tmp_path.iterdir()) == [model_dir]
