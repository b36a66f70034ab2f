import math
import re

import pytest

from tests.models.dragon_options import connector, option, quant
from tests.support import tiny_config
from ultrajax import InputError, load_config
from ultrajax.config import idle_keys
from ultrajax.config.files import PRESETS

SMALL = {"n_layer": 4, "n_embd": 8, "n_head": 2, "mlp_internal_dim_multiplier": 4}
CONNECTORS = ("mhc", "attention_residual", "block_attention_residual")
DEPTH = {"num_heads": [0], "dropout": [-0.1, 1.0]}
OUT_OF_RANGE = {
    "y_neuron_recurrence": {
        "carry_in_scale": [-0.1],
        "chunk_tokens": [0],
        "state_decay": [-0.1, 1.1],
        "state_update_scale": [0.0],
        "state_rms_cap": [0.0],
    },
    "clocked_slow_memory": {"chunk_tokens": [0], "residual_scale": [0.0]},
    "summary_memory": {
        "chunk_tokens": [0],
        "residual_scale": [0.0],
        "state_update_scale": [0.0],
        "state_decay": [-0.1, 1.1],
        "surprise_gate_threshold": [-0.1],
        "surprise_gate_sharpness": [0.0],
        "write_trigger_text": [" "],
        "write_trigger_token_ids": [[]],
    },
    "mhc": {"num_streams": [0], "num_views": [0], "mhc_tau": [0.0], "dropout": [-0.1, 1.0]},
    "attention_residual": DEPTH | {"history_window": [0]},
    "block_attention_residual": DEPTH
    | {"layers_per_block": [0], "intra_block_history_window": [0], "block_history_window": [0]},
}


def fanout(least, **keys):
    kind = {"type": "late_layer", "base_latent_total": least}
    table = kind | keys if keys else {"type": "geometric", "min_latent_total": least}
    return {"latent_fanout_schedule": table}


def refusal(model, overrides=()):
    with pytest.raises(InputError) as caught:
        tiny_config(overrides, model=SMALL | model)
    return str(caught.value)


@pytest.mark.parametrize("table", OUT_OF_RANGE)
def test_a_value_out_of_range_is_refused_only_while_its_table_is_enabled(table):
    enabled = connector if table in CONNECTORS else option
    for key, values in (OUT_OF_RANGE[table] | {"last_layers": [0]}).items():
        for value in values:
            assert f"model.{table}.{key} = {value!r}" in refusal(enabled(table, **{key: value}))
            idle = idle_keys(tiny_config(model=SMALL | {table: {key: value}}))
            assert idle == [f"model.{table}.{key}"]


RECURRENCE = option("y_neuron_recurrence")
SAVED = {"saved_activations": {"mode": "quantized_cache_exp"}}
COMPRESSED = {"rho": {"compression": "int8_block_exp"}}


@pytest.mark.parametrize(
    ("model", "names"),
    [
        (fanout(0), "min_latent_total"),
        (fanout(40, last_layers=1), "base_latent_total"),
        (fanout(40), "min_latent_total latent_total"),
        (fanout(12), "min_latent_total n_embd n_head"),
        (fanout(8) | {"n_head": 8}, "min_latent_total rotary_embedding"),
        (fanout(8, last_layers=0), "last_layers"),
        (fanout(8, type="late_layer"), "last_layers"),
        ({"rollout_fast_steps": 3}, "rollout_fast_steps_per_slow_step"),
        (RECURRENCE | option("summary_memory"), "y_neuron_recurrence summary_memory"),
        (RECURRENCE | option("clocked_slow_memory"), "y_neuron_recurrence clocked_slow_memory"),
        (RECURRENCE | {"kernels": {"dragon": "pallas"}}, "y_neuron_recurrence kernels.dragon"),
        (option("summary_memory", residual_scale=math.inf), "residual_scale"),
        ({"residual_connector": "mhc"}, "residual_connector mhc.enabled"),
        (option("attention_residual"), "residual_connector attention_residual.enabled"),
        (connector("mhc") | option("attention_residual"), "attention_residual.enabled"),
        (connector("mhc", mhc_iters=-1), "mhc_iters"),
        (connector("attention_residual", num_heads=3), "num_heads n_embd"),
        (connector("block_attention_residual", num_heads=3), "num_heads n_embd"),
        (quant(protocol="none"), "quant.enable quant.protocol"),
        (quant(target_modules=["decoder"]), "target_modules"),
        (quant(target_modules=[], strict_bitnet_reference=True), "strict_bitnet target_modules"),
        (quant(act_format="uint8_pos_exp"), "act_format target_modules"),
        (quant(weight_grouping="per_group"), "weight_grouping"),
        (quant(act_grouping="per_head_group"), "act_grouping"),
        (quant(**SAVED), "saved_activations.mode training_mode"),
        ({"quant": SAVED}, "saved_activations.mode quant.enable"),
        (quant() | {"kernels": {"dragon": "reference"}}, "quant.enable kernels.dragon"),
        ({"rho": {"precision": "fp8_exp"}}, "rho.precision"),
        ({"rho": {"compression": "lowrank_delta_exp"}}, "rho.compression"),
        (
            {"rho": COMPRESSED["rho"] | {"compression_interval": "step"}},
            "rho.compression compression_interval",
        ),
        (
            {"rho": {"carry_across_tbptt": False, "detach_between_windows": False}},
            "carry_across_tbptt detach_between_windows",
        ),
    ],
)
def test_a_broken_rule_names_its_keys(model, names):
    message = refusal(model)
    assert [name for name in names.split() if name not in message] == []


PIPELINE = {"parallel.pipeline": {"enabled": True, "stage_count": 2, "microbatches": 2}}
PERSIST = {"training.tbptt_chunk_size": 4, "training.tbptt_persist_across_steps": True}


@pytest.mark.parametrize(
    ("model", "overrides", "pattern"),
    [
        (
            connector("attention_residual"),
            PIPELINE | {"parallel.pipeline.communication": "block_residual_cache"},
            "communication .*residual_connector",
        ),
        ({"rho": {"carry_across_tbptt": False}}, PERSIST, "tbptt_persist.*carry_across_tbptt"),
        (
            {"rho": {"carry_across_tbptt": False}},
            {"training.tbptt_chunk_size": 4, "training.gdpo.enabled": True},
            "gdpo.enabled .*carry_across_tbptt",
        ),
        (fanout(8), {"parallel.tensor.size": 4}, "tensor.size .*latent_fanout_schedule"),
        (COMPRESSED, {"parallel.tensor.size": 4}, "tensor.size .*rho.compression"),
        (
            COMPRESSED | {"n_embd": 4, "mlp_internal_dim_multiplier": 3},
            {"parallel.tensor.size": 2},
            "rho.compression .*tensor.size",
        ),
    ],
)
def test_an_unsupported_combination_names_both_keys(model, overrides, pattern):
    assert re.search(pattern, refusal(model, overrides))


@pytest.mark.parametrize(
    ("model", "totals"),
    [
        (fanout(4096) | {"n_layer": 4}, [4096, 8192, 16384, 32768]),
        (fanout(4096) | {"n_layer": 1}, [32768]),
        (fanout(8192, last_layers=4), [8192] * 2 + [32768] * 4),
        (fanout(8192, last_layers=9), [32768] * 6),
        (SMALL | fanout(8) | {"mlp_internal_dim_multiplier": 4}, [8, 16, 16, 32]),  # 20 is a tie
    ],
)
def test_the_neurons_of_each_layer(model, totals):
    model = tiny_config(model=model).model
    assert [model.n_head * model.neurons_per_head_in(i) for i in range(model.n_layer)] == totals


@pytest.mark.parametrize(
    ("protocol", "formats"),
    [
        ("bitnet_b1", ("int8", "sign1")),
        ("bitnet_b158", ("int8", "ternary158")),
        ("bitnet_a48_exp", ("int4_exp", "ternary158")),
        ("bitnet_v2_exp", ("int4_exp", "ternary158")),
    ],
)
def test_a_protocol_fills_in_the_formats(protocol, formats):
    table = tiny_config(model=quant(protocol=protocol, decoder_x_mode="fp16")).model.quant
    assert table.formats("decoder_y") == table.formats("encoder") == formats
    assert table.formats("decoder_x") == (formats[0], "fp16")


@pytest.mark.parametrize(
    ("keys", "is_idle"),
    [
        ({"target_modules": ["decoder_x"]}, True),
        ({"target_modules": ["encoder"], "encoder_mode": "int8"}, True),
        ({"target_modules": ["encoder"]}, False),
        ({"target_modules": ["decoder_y"]}, False),
    ],
)
def test_a_weight_format_that_no_target_takes_is_idle(keys, is_idle):
    idle = idle_keys(tiny_config(model=quant(weight_format="sign1", **keys)))
    assert ("model.quant.weight_format" in idle) == is_idle


def test_aliases_and_an_infinite_cap_survive_being_stored():
    model = option("y_sparse_recurrence", state_rms_cap=math.inf) | {"rollout_fast_steps": 4}
    config = tiny_config(model=model | quant())
    assert config.model.fast_steps == 4
    assert config.model.y_neuron_recurrence.state_rms_cap == "inf"
    assert load_config(config.to_dict()).to_dict() == config.to_dict()


def test_each_overlay_changes_its_preset_and_sets_no_unused_key():
    files = (PRESETS / "options").iterdir()
    names = {file.name.removesuffix(".py") for file in files if file.name.endswith(".py")}
    assert len(names) > 10
    for name in names:
        preset = "llama124m" if name in ("dre", "moe", "small_experts") else "dragon_shakespeare"
        config = load_config(preset, f"options/{name}")
        assert config.model != load_config(preset).model
        assert idle_keys(config) == []
