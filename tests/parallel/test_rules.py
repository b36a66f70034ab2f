"""The rules of the `parallel` table, and the layouts that its messages suggest."""

import re

import pytest

from tests.support import tiny_layer
from ultrajax.config import idle_keys, load_config
from ultrajax.errors import InputError
from ultrajax.parallel.layout import Layout, layout_for

DRAGON = {"architecture": "dragon", "n_layer": 8, "n_embd": 24, "n_head": 4, "latent_total": 96}
TRANSFORMER = {"architecture": "transformer", "n_embd": 48, "n_head": 12, "n_kv_head": 4}
MAMBA1 = {"architecture": "mamba", "n_embd": 8, "sequence_kernel": "mamba1_selective_scan"}
MAMBA2 = {"architecture": "mamba", "n_embd": 8, "mamba": {"headdim": 8}}
PIPELINE = "pipeline.enabled=true"
COLLECTIVE = (
    "data.collective_num_nodes=2 data.collective_global_address=ws://host:1 "
    "data.collective_node_address=host data.collective_data_service_port=65535"
)


def overrides(keys):
    """Keys lie under `parallel` unless they name another table."""
    is_whole = re.compile(r"(parallel|model|training|wgpu)\.").match
    return [key if is_whole(key) else f"parallel.{key}" for key in keys.split()]


def load(keys, model=DRAGON):
    return load_config(tiny_layer(model), overrides=overrides(keys))


def refusal(keys, model=DRAGON, devices=8):
    with pytest.raises(InputError) as caught:
        layout_for(load(keys, model), devices)
    return str(caught.value)


def suggestion(message):
    return message.rpartition("this would work: ")[2].replace(" = ", "=").replace(",", "")


@pytest.mark.parametrize(
    ("keys", "mode", "layout"),
    [
        ("", "auto", Layout(replicas=8)),
        ("fsdp.enabled=true", "auto", Layout(replicas=8, fsdp=True)),
        ("mode=auto world_size=4 tensor.size=2", "auto", Layout(replicas=2, tensor=2)),
        ("mode=single", "single", Layout()),
        ("data.size=1", "single", Layout()),
        (f"{PIPELINE} pipeline.stage_count=1", "single", Layout()),
        ("data.size=2", "ddp", Layout(replicas=2)),
        ("data.size=2 fsdp.enabled=true", "fsdp", Layout(replicas=2, fsdp=True)),
        ("data.size=7 fsdp.enabled=true", "fsdp", Layout(replicas=7, fsdp=True)),
        ("context.size=4 fsdp.enabled=true", "fsdp", Layout(fsdp=True, context=4)),
        ("context.size=2 tensor.size=2", "hybrid_2d", Layout(tensor=2, context=2)),
        (
            "mode=auto context.size=2 fsdp={enabled=true,group_size=4}",
            "auto",
            Layout(replicas=4, fsdp=True, context=2, group=2),
        ),
        ("tensor.size=4", "tensor_parallel_neuron", Layout(tensor=4)),
        ("data.size=2 tensor.size=2", "hybrid_2d", Layout(1, 2, 2)),
        ("mode=hybrid2_d data.size=2 tensor.size=4", "hybrid_2d", Layout(1, 2, 4)),
        ("data.size=4 tensor.size=2 fsdp.enabled=true", "hybrid_2d", Layout(1, 4, 2, fsdp=True)),
        (f"{PIPELINE} pipeline.stage_count=2 pipeline.microbatches=2", "ddp", Layout(stages=2)),
        (
            f"mode=single {PIPELINE} pipeline.stage_count=4 pipeline.schedule=gpipe",
            "single",
            Layout(),
        ),
        ("data.size=2 pipeline.stage_count=3 pipeline.microbatches=0", "ddp", Layout(replicas=2)),
    ],
)
def test_the_sizes_imply_the_mode_and_the_mesh(keys, mode, layout):
    config = load(keys)
    assert (config.parallel.mode, layout_for(config, 8)) == (mode, layout)
    assert mode == "auto" or config.parallel.world_size == layout.devices
    assert layout_for(load_config(config.to_dict()), 8) == layout


@pytest.mark.parametrize(
    ("setting", "faulty"),
    [
        *(("", f"{key}=0") for key in ("world_size", "data.size", "tensor.size")),
        *(
            ("", f"{key}=other")
            for key in (
                *("mode", "cluster", "tensor.axis", "tensor.partition", "fsdp.mixed_precision"),
                *("checkpoint.format", "data.backend", "pipeline.schedule", "pipeline.partition"),
                *("pipeline.shared_weight_sync", "pipeline.communication", "pipeline.cache.policy"),
                *("pipeline.cache.eviction", "pipeline.cache.transport_dtype"),
            )
        ),
        ("", "world_size=4 data.size=2 tensor.size=1"),
        ("mode=auto", f"data.size={2**32} tensor.size={2**32}"),
        ("", "mode=single world_size=2"),
        ("", "mode=single data.size=2"),
        ("", "mode=single tensor.size=2"),
        ("", "mode=single fsdp.enabled=true"),
        ("", "mode=ddp world_size=1"),
        ("data.size=2", "mode=ddp tensor.size=2"),
        ("data.size=2", "mode=ddp fsdp.enabled=true"),
        ("fsdp.enabled=true", "mode=fsdp world_size=1"),
        ("data.size=2 fsdp.enabled=true", "mode=fsdp tensor.size=2"),
        ("data.size=2", "mode=fsdp fsdp.enabled=false"),
        ("", "mode=tensor_parallel_neuron world_size=1"),
        ("tensor.size=2", "mode=tensor_parallel_neuron data.size=2"),
        ("tensor.size=2", "mode=tensor_parallel_neuron fsdp.enabled=true"),
        ("data.size=2", "mode=hybrid_2d world_size=2"),
        ("tensor.size=4", "mode=hybrid_2d data.size=1"),
        ("data.size=4", "mode=hybrid_2d tensor.size=1"),
        *((COLLECTIVE, key.partition("=")[0] + "=None") for key in COLLECTIVE.split()),
        (COLLECTIVE, "data.collective_num_nodes=0"),
        (COLLECTIVE, r'data.collective_global_address="\t"'),
        (COLLECTIVE, r'data.collective_node_address="\t"'),
        (COLLECTIVE, "data.collective_data_service_port=0"),
        (COLLECTIVE, "data.collective_data_service_port=65536"),
        (COLLECTIVE, "cluster=slurm"),
        (PIPELINE, "pipeline.stage_count=0"),
        (PIPELINE, "pipeline.virtual_stages_per_rank=0"),
        (PIPELINE, "pipeline.microbatches=0"),
        (PIPELINE, "pipeline.cache.max_inflight_microbatches=0"),
        (f"{PIPELINE} mode=auto pipeline.microbatches=4", "pipeline.stage_count=4 world_size=2"),
        (f"{PIPELINE} pipeline.microbatches=2", "pipeline.stage_count=2 world_size=3"),
        (PIPELINE, "pipeline.virtual_stages_per_rank=2 pipeline.stage_count=1"),
        (PIPELINE, "pipeline.microbatches=5 training.batch_size=4"),
        (PIPELINE, "pipeline.stage_count=2 pipeline.schedule=interleaved_1f1b"),
        (
            f"{PIPELINE} pipeline.schedule=gpipe",
            "pipeline.stage_count=3 pipeline.virtual_stages_per_rank=3 model.n_layer=8",
        ),
        (PIPELINE, "pipeline.communication=block_residual_cache"),
        ("", "pipeline.cache.enabled=true pipeline.enabled=false"),
        (PIPELINE, "pipeline.cache.enabled=true pipeline.communication=activation_tensor"),
        ("", f"{PIPELINE} training.tbptt_chunk_size=4"),
        *(
            ("wgpu.training.startup_autotune.enabled=true", f"wgpu.training.startup_autotune.{key}")
            for key in (
                *("target_device_memory_mb=0", "min_batch_size=0"),
                *("max_batch_size=0", "probe_steps=0"),
            )
        ),
        (
            "wgpu.training.startup_autotune={enabled=true,target_device_memory_mb=1}",
            "wgpu.training.startup_autotune.min_batch_size=3 "
            "wgpu.training.startup_autotune.max_batch_size=2",
        ),
        (
            f"{PIPELINE} wgpu.training.startup_autotune={{enabled=true,target_device_memory_mb=1}}",
            "pipeline.microbatches=3 wgpu.training.startup_autotune.max_batch_size=2",
        ),
    ],
)
def test_a_broken_rule_names_its_keys(setting, faulty):
    message = refusal(f"{setting} {faulty}")
    for override in overrides(faulty):
        assert override.partition("=")[0] in message


@pytest.mark.parametrize(
    ("model", "keys", "devices", "named"),
    [
        (DRAGON, "world_size=4", 8, "parallel.data.size"),
        (DRAGON, "world_size=3 tensor.size=2", 8, "parallel.world_size"),
        (DRAGON, "data.size=4 tensor.size=4", 8, "parallel.world_size = 16"),
        (DRAGON, "data.size=2 fsdp.enabled=true", 1, "parallel.world_size = 2"),
        (DRAGON, f"{PIPELINE} pipeline.stage_count=4 pipeline.microbatches=4", 2, "stage_count"),
        (DRAGON, "tensor.size=5", 8, "model.latent_total"),
        (DRAGON, "tensor.size=6 tensor.partition=head_aligned", 8, "model.n_head = 4"),
        (DRAGON, "tensor.size=3 tensor.partition=head_aligned", 8, "model.n_head = 4"),
        (DRAGON, "context.size=7", 8, "training.block_size"),
        (DRAGON, "context.size=4 data.size=4", 8, "parallel.context.size = 4"),
        (DRAGON, "context.size=8 tensor.size=2 fsdp.enabled=true", 4, "parallel.world_size = 16"),
        (DRAGON, "context.size=2 training.tbptt_chunk_size=4", 8, "training.tbptt_chunk_size"),
        (DRAGON, "expert.size=2", 8, "model.moe.enabled"),
        (DRAGON, "data.size=8 fsdp={enabled=true,group_size=3}", 8, "parallel.fsdp.group_size"),
        (DRAGON, "fsdp={enabled=true,group_size=4}", 6, "parallel.fsdp.group_size"),
        (TRANSFORMER, "tensor.size=8", 8, "model.n_head = 12"),
        (TRANSFORMER, "tensor.size=6", 8, "model.n_kv_head = 4"),
        (TRANSFORMER, "tensor.size=4 model.intermediate_size=50", 8, "model.intermediate_size"),
        (MAMBA1, "tensor.size=3", 8, "model.mamba.expand"),
        (MAMBA2, "tensor.size=4", 8, "model.mamba.headdim"),
    ],
)
def test_a_layout_that_fails_comes_with_one_that_works(model, keys, devices, named):
    message = refusal(keys, model, devices)
    assert named in message
    assert layout_for(load(f"{keys} {suggestion(message)}", model), devices).devices <= devices


def test_the_suggestion_keeps_the_tensor_size_and_uses_every_device():
    advice = suggestion(refusal("data.size=4 tensor.size=4"))
    assert layout_for(load(advice), 8) == Layout(replicas=2, tensor=4)


def test_there_may_be_fewer_key_value_heads_than_devices():
    assert layout_for(load("tensor.size=12", TRANSFORMER), 12) == Layout(tensor=12)


def test_keys_that_are_only_recorded_are_listed_as_idle():
    keys = (
        "data.backend=nccl data.find_unused_parameters=true data.gradient_as_bucket_view=false "
        "tensor.sequence_parallel=true checkpoint.format=sharded_v2 wgpu.backend=metal "
        "wgpu.memory=Exclusive wgpu.tasks_max=4 wgpu.training.fused_core_rollout=true "
        "wgpu.inference.generation_executor=rollout_chunked"
    )
    expected = {override.partition("=")[0] for override in overrides(keys)}
    assert set(idle_keys(load(f"{keys} {COLLECTIVE}"))) == expected
