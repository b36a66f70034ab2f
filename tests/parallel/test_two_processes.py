"""Rows or experts split over two processes give one device's gradients. Each process runs this."""

import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.parallel import test_context, test_experts
from tests.parallel.cases import ROUNDING, assert_same_leaves, gradients, layout
from tests.parallel.test_context import BATCH

AXES = {"context": test_context, "expert": test_experts}
# Each process has two devices.
PAIRS = {
    "context-alone": layout(context=4),
    "context-data": layout(2, context=2),
    "context-fsdp": layout(2, context=2, fsdp=True),
    "context-tensor": layout(1, 2, context=2),
    "context-pipeline": layout(context=2, stages=2),
    "expert-alone": layout(expert=4),
    "expert-data": layout(2, expert=2),
    "expert-fsdp": layout(2, expert=2, fsdp=True),
    "expert-tensor": layout(1, 2, expert=2),
    "expert-pipeline": layout(expert=2, stages=2),
    "expert-context": layout(expert=2, context=2),
}


def cases_of(pair):
    return AXES[pair.partition("-")[0]]


@pytest.mark.slow
@pytest.mark.parametrize("pair", PAIRS)
def test_each_family(pair, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-m", __name__, address, pair, str(tmp_path)]
    workers = [subprocess.Popen([*command, rank], cwd=Path(__file__).parents[2]) for rank in "01"]
    try:
        assert [worker.wait(timeout=1800) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    for model in cases_of(pair).FAMILIES:
        with np.load(tmp_path / f"{model}.npz") as actual:
            assert_same_leaves(dict(actual), cases_of(pair).on_one_device(model), ROUNDING)


def work(address, pair, folder, rank):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_enable_compilation_cache", False)
    jax.distributed.initialize(
        address,
        2,
        int(rank),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    for model in cases_of(pair).FAMILIES:
        split = cases_of(pair).program(model, PAIRS[pair])
        rows = BATCH._make(array[split.local_rows] for array in BATCH)
        leaves = gradients(split, rows)
        if rank == "0":
            np.savez(Path(folder) / model, **leaves)


if __name__ == "__main__":
    work(*sys.argv[1:])
