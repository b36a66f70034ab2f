"""Several real processes on loopback, each with one device."""

import contextlib
import functools
import json
import os
import random
import re
import signal
import socket

import numpy as np
import pytest

from benchmarks.trainers import Trainer, write_config
from tests.runs import faults
from tests.runs.bucket_stand_in import BUCKET, BucketStandIn, connect_anonymously
from tests.runs.helpers import checkpoint_names
from tests.support import assert_trees_close, logged, saved_arrays, tiny_config
from ultrajax import load_config
from ultrajax.data import open_data
from ultrajax.inference.huggingface import export_model
from ultrajax.parallel.processes import SILENCE_SECONDS
from ultrajax.runs.launch import find_checkpoint

STEPS = 20
VALIDATION_ROWS = {"local_text_0": 1, "local_text_1": 7, "local_text_2": 17}
WEIGHTS = [0.2, 0.3, 0.5]
DEADLINE_SECONDS = SILENCE_SECONDS + 30
FSDP = {"parallel.data.size": 2, "parallel.fsdp.enabled": True, "training.batch_size": 2}
HYBRID = {"parallel.data.size": 2, "parallel.tensor.size": 2, "training.batch_size": 2}
PROMPT = {"generation.prompt": "to", "generation.top_k": 1, "generation.max_tokens": 4}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder, mix = tmp_path_factory.mktemp("processes"), []
    for rows, weight in zip(VALIDATION_ROWS.values(), WEIGHTS, strict=True):
        path = folder / f"{rows}.txt"
        length = 10 * (8 * rows + 1)  # a tenth is held out
        path.write_text("".join(random.Random(rows).choices("to be\n", k=length)))
        mix.append({"type": "local_text", "path": str(path), "weight": weight})
    keys = {
        "model.n_layer": 1,
        "model.dropout": 0.1,
        "optimizer.eps": 1e-3,
        "training.max_iters": STEPS,
        "training.checkpoint_interval_iters": 4,
    }
    whole = tiny_config(
        keys, layer={"dataset": {"type": "mix", "mix": mix, "split_by": "tail"}}
    ).to_dict()
    del whole["parallel"], whole["training"]["launch_mode"]
    (folder / "config.json").write_text(json.dumps(whole))
    return folder / "config.json"


@contextlib.contextmanager
def started(config, run, count, keys=None, *, own=None, folder=None, command="train"):
    """`own(rank)` gives a process's further `keys`, `environment` and `prepare`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    cluster = {
        "parallel.data.collective_num_nodes": count,
        "parallel.data.collective_global_address": f"127.0.0.1:{port}",
        "parallel.data.collective_node_address": "127.0.0.1",
        "parallel.data.collective_data_service_port": port,
    }
    shared = {"logging.output_dir": str(run)} | (cluster if count > 1 else {}) | (keys or {})
    with contextlib.ExitStack() as stack:
        trainers = []
        for rank in range(count):
            extra = (own and own(rank)) or {}
            overrides = shared | extra.get("keys", {})
            arguments = [f"--config.{key}={json.dumps(value)}" for key, value in overrides.items()]
            trainer = Trainer(
                [command, f"--config={config}", *arguments],
                (folder or run.parent) / f"process-{rank}.txt",
                {"RANK": str(rank)} | extra.get("environment", {}),
                extra.get("prepare", ()),
            )
            trainers.append(stack.enter_context(trainer))
        yield trainers


def finished(statuses, *arguments, **options):
    """The output of each process, once they have ended with these statuses."""
    with started(*arguments, **options) as trainers:
        found = [trainer.wait() for trainer in trainers]
    outputs = [trainer.output for trainer in trainers]
    assert found == statuses, "\n=====\n".join(outputs)
    return outputs


def only(rank, *prepare):
    return {rank: {"prepare": prepare}}.get


@pytest.fixture(scope="module")
def alone(config):
    run = config.parent / "alone"
    finished([0], config, run, 1, PROMPT)
    return run


def assert_like(run, expected):
    for name in ("loss", "val_loss", *(f"val_loss/{name}" for name in VALIDATION_ROWS)):
        assert logged(run, name) == pytest.approx(logged(expected, name), rel=2e-5), name
    assert_trees_close(saved_arrays(run), saved_arrays(expected), 1e-4)


def test_a_mix_is_validated_by_source_and_weighted(config, alone):
    parts = open_data(load_config(str(config))).validation_parts
    assert {name: len(list(batches(1))) for name, (_, batches) in parts.items()} == VALIDATION_ROWS
    losses = [logged(alone, f"val_loss/{name}")[STEPS] for name in VALIDATION_ROWS]
    assert len(set(losses)) == 3
    assert logged(alone, "val_loss")[STEPS] == pytest.approx(np.dot(WEIGHTS, losses))


def test_a_run_outlives_a_preemption_and_a_death_on_two_four_and_one(config, alone, tmp_path):
    run = tmp_path / "run"
    preempted = only(1, faults.before(faults.STEP, 5, faults.send, signal.SIGTERM))
    leader, follower = finished([143, 143], config, run, 2, FSDP, own=preempted)
    stopped = find_checkpoint(run)
    assert 5 <= stopped.step <= 7
    assert all(f"step {stopped.step} is saved" in output for output in (leader, follower))
    assert "loss" in leader and "loss" not in follower
    manifest = json.loads((stopped.path / "manifest.json").read_text())
    on_disk = (run / f"checkpoint/{stopped.step}/arrays").rglob("*")
    assert len(manifest["files"]) == sum(path.is_file() for path in on_disk)
    assert any("process_1/d/" in name for name in manifest["files"])

    # Process 2 dies in its third save, having written its shards.
    def dies(rank):
        impatient = faults.assign("ultrajax.parallel.processes:SILENCE_SECONDS", 10)
        return {"prepare": [impatient] + [faults.before(faults.SEAL, 3, faults.kill)] * (rank == 2)}

    with started(config, run, 4, HYBRID, own=dies) as trainers:
        assert trainers[2].wait() == -signal.SIGKILL, trainers[2].output
        assert all(trainer.wait(DEADLINE_SECONDS) for trainer in trainers)
    assert find_checkpoint(run).step == 12

    finished([0], config, run, 1)
    assert_like(run, alone)


@pytest.mark.slow
def test_each_host_imports_a_model_into_its_own_cache(config, alone, tmp_path):
    def host(rank):
        return {"environment": {"XDG_CACHE_HOME": str(tmp_path / f"host-{rank}")}}

    export_model(alone, tmp_path / "model")
    keys = {"training.init_checkpoint_path": str(tmp_path / "model"), "training.stop_at_step": 1}
    keys["dataset.cache_dir"] = str(tmp_path / "tokens")
    outputs = finished([2, 2], config, tmp_path / "run", 2, FSDP | keys, own=host)
    for rank, output in enumerate(outputs):
        assert f"Imported into {tmp_path}/host-{rank}/" in output
        assert "another tokenizer" in output  # which is found in the imported run


@pytest.mark.slow
def test_two_processes_save_frozen_weights_that_their_checkpoint_accepts(config, tmp_path):
    keys = {"training.frozen": ["embedding"], "training.stop_at_step": 1}
    finished([0, 0], config, tmp_path / "run", 2, FSDP | keys)
    assert find_checkpoint(tmp_path / "run").frozen


@pytest.mark.slow
def test_two_hosts_with_only_a_bucket_in_common_match_one(config, alone, tmp_path):
    def host(rank):
        environment = bucket.environment | {"XDG_CACHE_HOME": str(tmp_path / f"host-{rank}")}
        keys = {"training.checkpoint_interval_minutes": 1e-9, "training.keep_checkpoints": 99}
        return {"environment": environment, "prepare": [connect_anonymously], "keys": keys}

    keys = FSDP | PROMPT | {"dataset.cache_dir": f"gs://{BUCKET}/cache", "training.stop_at_step": 4}
    with BucketStandIn(tmp_path) as bucket:
        finished([0, 0], config, f"gs://{BUCKET}/run", 2, keys, own=host, folder=tmp_path)
        run = bucket.copy_to("run", tmp_path / "run")
    assert checkpoint_names(run) > {"4"}, "the timer saved too"
    assert logged(run, "val_loss")[4] == pytest.approx(logged(alone, "val_loss")[4], rel=2e-5)
    assert (alone / "samples.txt").read_text().startswith((run / "samples.txt").read_text())
    finished([0], config, run, 1)
    assert_like(run, alone)


def test_hosts_divide_the_tokenizing_between_them(tmp_path):
    def host(rank):
        environment = bucket.environment | {"XDG_CACHE_HOME": str(tmp_path / f"host-{rank}")}
        a_part_per_file = faults.assign("ultrajax.data.prepare:PART_BYTES", 1)
        return {"environment": environment, "prepare": [connect_anonymously, a_part_per_file]}

    config = write_config(tmp_path, "transformer", False, 4)
    keys = {"dataset.cache_dir": f"gs://{BUCKET}/cache"}
    with BucketStandIn(tmp_path) as bucket:
        first, second = finished(
            [0, 0], config, tmp_path / "run", 2, keys, own=host, command="prepare"
        )
    assert re.findall(r"Tokenizing part (\d) of 4", first) == ["1", "3"]
    assert "Fetching" not in first  # only rows need shards
    assert json.dumps(open_data(load_config(str(config))).summary()) in first
    assert "train_tokens" not in second


def test_a_cluster_that_is_not_there_is_named(config, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)
    (output,) = finished([2], config, tmp_path / "run", 1, {"parallel.cluster": "slurm"})
    assert "parallel.cluster = 'slurm', but" in output


@pytest.mark.slow
def test_a_save_that_fails_in_one_process_is_reported_by_all(config, tmp_path):
    run, full = tmp_path / "run", only(1, faults.before(faults.SEAL, 2, faults.fill_disk))
    for output in finished([1, 1], config, run, 2, FSDP, own=full):
        assert re.search("checkpoint/8 failed: .*No space left", output)
    assert find_checkpoint(run).step == 4


@pytest.mark.slow
def test_validation_rows_that_one_process_cannot_read_cost_no_training(config, alone, tmp_path):
    run = tmp_path / "run"
    outage = only(1, faults.cut_validation_short)
    for output in finished([1, 1], config, run, 2, FSDP, own=outage):
        assert "The bucket is down" in output
    assert find_checkpoint(run).step == 4
    finished([0], config, run, 1)
    assert_trees_close(saved_arrays(run), saved_arrays(alone), 1e-4)


@pytest.mark.slow
def test_a_process_that_fails_alone_ends_all_without_a_save(config, tmp_path):
    run = tmp_path / "run"
    fault = only(1, faults.before("ultrajax.training.program:Program.place", 6, faults.outage))
    for output in finished([1, 1], config, run, 2, FSDP, own=fault):
        assert "The bucket is down" in output
    assert find_checkpoint(run).step == 4


def test_what_one_process_refuses_ends_all_with_its_cause(config, tmp_path):
    run = tmp_path / "run"
    other_seed = {1: {"keys": {"training.seed": 99}}}.get
    for output in finished([2, 2], config, run, 2, FSDP, own=other_seed):
        assert "training.seed = 99, but" in output
    assert not run.exists()
    run.mkdir()
    (run / "notes.txt").touch()
    for output in finished([2, 2], config, run, 2, FSDP):
        assert "neither empty nor a run" in output


@pytest.mark.slow
def test_a_disk_that_is_not_shared_is_refused(config, tmp_path):
    # The path is the same, but leads each process to a folder of its own.
    def own_disk(rank):
        (tmp_path / str(rank)).mkdir()
        return {"prepare": [functools.partial(os.chdir, tmp_path / str(rank))]}

    for output in finished([2, 2], config, "/proc/self/cwd/run", 2, own=own_disk, folder=tmp_path):
        assert "a disk that they share" in output
    assert not list(tmp_path.glob("*/run"))


@pytest.mark.slow
@pytest.mark.parametrize(("rank", "number"), [(0, signal.SIGKILL), (1, signal.SIGSTOP)])
def test_a_dead_leader_or_a_silent_host_ends_the_other(config, tmp_path, rank, number):
    fault = only(rank, faults.before(faults.STEP, 3, faults.send, number))
    with started(config, tmp_path / "run", 2, FSDP, own=fault) as trainers:
        trainers[0].until(lambda: "step 1/" in trainers[0].output)
        assert trainers[1 - rank].wait(DEADLINE_SECONDS) != 0
