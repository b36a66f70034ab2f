from types import SimpleNamespace

import pytest

from tests.support import tiny_config, tiny_layer
from ultrajax import InputError, load_config
from ultrajax.config.files import preset_files
from ultrajax.training.batch_split import layout_on, split_batch


def split(config, devices, per_process=8):
    """(replicas, rows of a micro-batch, micro-batches)."""
    found = [SimpleNamespace(process_index=index // per_process) for index in range(devices)]
    replicas = layout_on(config, found).replicas
    training = split_batch(config, replicas).training
    return replicas, training.batch_size, training.gradient_accumulation_steps


@pytest.mark.parametrize("preset", [name for name in preset_files() if "/" not in name])
def test_a_presets_step_is_the_same_on_any_number_of_devices(preset):
    config = load_config(preset)
    for devices in (1, 2, 4, 8) if config.parallel.fsdp.enabled else range(1, 9):
        replicas, size, count = split(config, devices * config.parallel.expert.size)
        assert replicas * size * count == config.training.rows_per_step
        assert size <= config.training.batch_size


@pytest.mark.parametrize(
    ("devices", "expected"),
    [(1, (1, 4, 6)), (2, (2, 4, 3)), (4, (4, 3, 2)), (5, (4, 3, 2)), (8, (8, 3, 1))],
)
def test_micro_batches_are_as_large_as_the_batch_size_allows(devices, expected):
    assert split(tiny_config({"training.rows_per_step": 24}), devices) == expected


def test_rows_per_step_needs_no_batch_size():
    layer = tiny_layer() | {"training": {"block_size": 1024, "rows_per_step": 12, "max_iters": 1}}
    assert split(load_config(layer), 1) == (1, 4, 3)


@pytest.mark.parametrize(
    ("overrides", "rows"),
    [
        (["training.batch_size=64"], 128),
        (["training.gradient_accumulation_steps=3"], 96),
        (["training.target_effective_batch_size=40"], 64),
        (["training.rows_per_step=16", "training.batch_size=2"], 16),
        (["training.batch_size=2", "training.rows_per_step=16"], 16),
    ],
)
def test_a_presets_rows_give_way_to_the_users_own_batch(overrides, rows):
    replicas, size, count = split(load_config("quickstart", overrides=overrides), 2)
    assert replicas * size * count == rows


def test_rows_that_would_leave_a_process_or_a_named_replica_idle_are_refused():
    with pytest.raises(InputError, match="rows_per_step = 16 would use them all"):
        split(tiny_config({"training.rows_per_step": 4}), 16)
    with pytest.raises(InputError, match="rows_per_step = 6 would use them all"):
        split(tiny_config({"training.rows_per_step": 4, "parallel.data.size": 3}), 3)


def test_a_step_past_the_limit_is_refused():
    with pytest.raises(InputError, match="limit of 2,147,483,647 tokens"):
        split(tiny_config({"training.batch_size": 10**9}), 1)
