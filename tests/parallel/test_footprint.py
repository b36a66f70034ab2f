"""What a device holds and sends, from the step's shapes and from the compiled step."""

import math
import re

import jax
import pytest

from tests.parallel.cases import KEEP, OFFLOAD, RECOMPUTE, SCAN, layout, program_of
from tests.support import tiny_config
from ultrajax.parallel.traffic import sent_bytes
from ultrajax.training.program import Program


def slow(*models):
    return [pytest.param(name, marks=pytest.mark.slow) for name in models]


def scratch_bytes(program):
    return program.compile_step().memory_analysis().temp_size_in_bytes


def traffic(program):
    return sent_bytes(program.trace_step().jaxpr, program.partitioner.mesh)


@pytest.mark.parametrize("model", ["transformer", "dragon", "mamba", *slow("moe", "hybrid")])
@pytest.mark.parametrize(
    ("keys", "parts"),
    [
        (layout(4), 1),
        (layout(4, fsdp=True), 4),
        (layout(2, context=2, fsdp=True), 4),
        (layout(2, 2), 2),
        (layout(2, 2, fsdp=True, stages=2), 8),
        (layout(stages=2, virtual_stages_per_rank=2), 2),
    ],
)
def test_each_device_holds_only_its_share_of_weights_and_moments(model, keys, parts):
    state = program_of(model, keys | {"model.n_embd": 512}).state_shapes()
    for tree in (state.params, state.optimizer):
        leaves = jax.tree.leaves(tree)
        # Vectors and the narrow matrices inside Mamba's mixers are not cut every way.
        large = [leaf for leaf in leaves if leaf.size > max(one.size for one in leaves) / 16]
        assert sum(leaf.size for leaf in large) > 0.85 * sum(leaf.size for leaf in leaves)
        for leaf in large:
            assert math.prod(leaf.sharding.shard_shape(leaf.shape)) * parts == leaf.size


@pytest.mark.parametrize(("devices", "group", "share"), [(7, None, 74), (6, 3, 171), (8, 4, 128)])
def test_fsdp_shards_any_width_and_gathers_only_within_a_group(devices, group, share):
    keys = {"parallel.data.size": devices, "parallel.fsdp": {"enabled": True, "group_size": group}}
    program = program_of("dragon", keys | {"model.n_embd": 512, "model.n_layer": 1})
    table = program.state_shapes().optimizer["adam"].mu["embedding"]
    assert table.sharding.shard_shape(table.shape) == (128, share)
    columns = table.sharding.devices_indices_map(table.shape)
    firsts = [columns[device][1].start for device in jax.devices()[:devices]]
    assert firsts == [share * (index % (group or devices)) for index in range(devices)]


@pytest.mark.slow
def test_padding_moves_nothing_between_devices():
    def collectives(width):
        keys = layout(3, fsdp=True) | SCAN | {"model.n_embd": width, "model.head_dim": 4}
        text = program_of("transformer", keys).compile_step().as_text()
        return sorted(re.findall(r" (all-gather|all-to-all|collective-permute)\(", text))

    assert collectives(16) == collectives(18)


@pytest.mark.parametrize("model", slow("mamba", "mamba3", "hybrid", "dragon", "gated_delta"))
def test_what_a_recurrence_sends_does_not_grow_with_the_row(model):
    keys = layout(context=4) | SCAN | {"training.isolate_documents": True, "model.n_layer": 1}
    keys |= {"model.attention_layers": []} if model == "hybrid" else {}
    keys |= {"model.layers": [{"mixer": model}]} if model == "gated_delta" else {}
    short, long = (traffic(program_of(model, keys | {"training.block_size": n})) for n in (64, 512))
    assert short == long


def test_offloaded_moments_rest_in_host_memory():
    state = program_of("dragon", layout(2, fsdp=True) | OFFLOAD).state_shapes()
    assert {leaf.sharding.memory_kind for leaf in state.optimizer["adam"].mu.values()} == {
        "pinned_host"
    }
    assert {leaf.sharding.memory_kind for leaf in state.params.values()} == {"device"}


def test_no_device_holds_more_logits_than_those_of_its_rows_and_its_part_of_the_vocabulary():
    vocabulary, length = 4096, 32
    config = tiny_config(layout(2, 2) | {"training.block_size": length, "model.n_layer": 1})
    text = Program(config, vocab_size=vocabulary, train_tokens=10**4).compile_step().as_text()
    shapes = [list(map(int, sizes.split(","))) for sizes in re.findall(r"f32\[([\d,]+)\]", text)]
    assert max(map(math.prod, shapes)) == config.training.batch_size * length * vocabulary // 2
    assert not any(vocabulary in shape for shape in shapes)
    assert "all-gather" not in text


@pytest.mark.parametrize("model", ["transformer", *slow("mamba")])
def test_fsdp_holds_all_layers_weights_only_if_told_to_keep_them(model):
    keys = layout(4, fsdp=True) | {"training.batch_size": 1, "parallel.data.size": 8}
    keys |= {"model.n_layer": 32, "model.n_embd": 256}
    regathers, keeps = program_of(model, keys), program_of(model, keys | KEEP)
    weights = 4 * keeps.blueprint.parameter_count
    assert scratch_bytes(regathers) < weights / 2 < weights < scratch_bytes(keeps)


@pytest.mark.parametrize("model", ["transformer", *slow("dragon", "mamba")])
def test_activation_memory_under_1f1b_does_not_grow_with_the_slices(model):
    def scratch(schedule, slices):
        keys = layout(stages=2, schedule=schedule, microbatches=slices) | SCAN
        keys |= {"training.batch_size": 2 * slices, "training.block_size": 64, "model.n_layer": 2}
        return scratch_bytes(program_of(model, keys))

    few, many = scratch("interleaved_1f1b", 4), scratch("interleaved_1f1b", 16)
    assert many < 1.02 * few  # each token's id and dropout seed is all that grows
    assert scratch("gpipe", 16) > 2 * many


@pytest.mark.parametrize(
    ("keys", "bytes_per_weight"),
    [
        ({"parallel.fsdp.enabled": False}, 2 * 4),  # an all-reduce
        ({}, 4 + 4 + 4),  # two gathers and a reduce-scatter
        (RECOMPUTE, 4 + 4 + 4),
        (KEEP, 4 + 4),
        ({"parallel.fsdp.mixed_precision": "bf16"}, 2 + 2 + 4),
        ({"parallel.fsdp.mixed_precision": "f16"}, 2 + 2 + 4),
        ({"parallel.fsdp.mixed_precision": "disabled", "training.precision": "bfloat16"}, 12),
    ],
)
def test_what_replicas_send_follows_the_formula_of_a_ring(keys, bytes_per_weight):
    sizes = {"model.n_layer": 64, "model.n_embd": 1024, "model.intermediate_size": 4096}
    program = program_of("transformer", layout(4, fsdp=True) | sizes | keys)
    expected = program.blueprint.parameter_count * bytes_per_weight * 3 / 4
    if program.layout.fsdp and keys != KEEP:  # to work a layer ahead costs a gather and a scatter
        expected += program.blueprint.layer_size * (program.dtype.itemsize + 4) * 3 / 4
    assert traffic(program) == {"data": pytest.approx(expected, rel=0.005)}
    state, metrics = program.trace_step().out_info
    assert {leaf.dtype.name for leaf in state.params.values()} == {"float32"}
    assert ("loss_scale" in metrics) == (keys.get("parallel.fsdp.mixed_precision") == "f16")


def test_a_tensor_split_sums_activations_four_times_in_a_layer():
    def sent(layers):
        keys = {"model.n_layer": layers, "training.block_size": 1024}
        return traffic(program_of("transformer", layout(1, 2) | SCAN | keys))["tensor"]

    stream = 12 * 1024 * 16 * 4
    assert sent(3) - sent(2) == pytest.approx(4 * stream, rel=0.005)
