"""What is settled from the step's memory at start-up: the batch size, and FSDP under `auto`."""

import jax
import pytest

from tests.support import VOCAB, assert_same_run, tiny_config
from ultrajax import train
from ultrajax.errors import InputError
from ultrajax.runs.launch import find_checkpoint
from ultrajax.training import fitting

MIB = 2**20


def tuning(**keys):
    table = {"enabled": True, "target_device_memory_mb": 11, "max_batch_size": 32} | keys
    return {"wgpu.training.startup_autotune": table}


def fitted(keys, devices=1, memory=None):
    return fitting.Fitter(jax.devices()[:devices], memory, VOCAB, 10**4).program(tiny_config(keys))


@pytest.fixture
def probes(monkeypatch):
    """The sizes tried. A row takes 1 MiB, or half with FSDP; the compiler refuses 16 rows."""
    sizes = []

    def step_memory(program):
        sizes.append(program.config.training.batch_size)
        return None if sizes[-1] >= 16 else sizes[-1] * MIB // (1 + program.layout.fsdp)

    monkeypatch.setattr(fitting, "step_memory", step_memory)
    return sizes


@pytest.mark.parametrize(
    ("keys", "tried", "chosen"),
    [
        ({}, [1, 2, 4, 8, 16, 12, 10, 11], 11),
        ({"binary_search": False}, [1, 2, 4, 8, 16], 8),
        ({"min_batch_size": 3, "max_batch_size": 7}, [3, 6, 7], 7),
        ({"max_batch_size": None}, [1, 2, 4], 4),
        ({"max_batch_size": None, "min_batch_size": 5}, [5], 5),
    ],
)
def test_the_search_doubles_and_then_bisects(probes, keys, tried, chosen):
    program = fitted(tuning(**keys) | {"training.target_effective_batch_size": 40})
    assert (probes, program.config.training.batch_size) == (tried, chosen)
    assert program.micro_batches == -(-40 // chosen)


def test_a_pipeline_needs_a_row_for_each_slice(probes):
    fitted(tuning() | {"parallel.pipeline": {"enabled": True, "microbatches": 3}})
    assert probes[:2] == [3, 6]


def test_the_device_limits_the_target(probes):
    assert fitted(tuning(), memory=5 * MIB).config.training.batch_size == 5


def test_no_fit_lists_the_probe_with_its_compiled_size():
    keys = tuning(target_device_memory_mb=1) | {"model.n_layer": 1, "training.block_size": 1024}
    with pytest.raises(InputError, match=r"memory_mb = 1: training.batch_size = 1 needs \d.* MiB"):
        fitted(keys)


def test_a_tuned_run_equals_one_with_that_batch_and_keeps_it_on_resuming(probes, tmp_path):
    def run(name, keys):
        keys |= {"logging.output_dir": str(tmp_path / name), "model.vocab_size": 16}
        return train(tiny_config(keys)).run_dir

    first = {"training.batch_size": 1, "training.stop_at_step": 3}
    run("tuned", tuning(target_device_memory_mb=4) | first)
    probes.clear()
    with pytest.raises(InputError, match="memory_mb: 4 -> 11, too late"):
        run("tuned", tuning() | {"training.batch_size": 1})
    tuned = run("tuned", tuning(target_device_memory_mb=4) | {"training.batch_size": 1})
    assert (probes, find_checkpoint(tuned).meta["batch_size"]) == ([], 4)
    assert_same_run(tuned, run("plain", {"training.batch_size": 4}))


@pytest.mark.parametrize(
    ("keys", "memory", "fsdp"),
    [
        ({}, 4 * MIB, False),
        ({}, 3 * MIB, True),
        ({}, None, False),
        ({"parallel.data.size": 2}, 3 * MIB, False),
    ],
)
def test_auto_cuts_the_weights_only_if_the_step_would_not_fit(probes, keys, memory, fsdp):
    layout = fitted(keys, devices=2, memory=memory).layout
    assert (layout.replicas, layout.fsdp) == (2, fsdp)


def test_auto_splits_a_row_that_no_device_can_hold_and_keeps_the_rows(monkeypatch):
    monkeypatch.setattr(fitting, "step_memory", lambda one: 64 * MIB // one.layout.context)
    keys = {"training.block_size": 4096, "training.batch_size": 1, "model.n_layer": 8}
    program = fitted(keys | {"training.recompute": "full"}, devices=8, memory=MIB * 8)
    assert (program.layout.context, program.rows_per_step) == (8, 8)
