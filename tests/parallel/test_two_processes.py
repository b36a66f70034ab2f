"""Rows that two processes share give one device's gradients. This file is also each process."""

import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.experimental.multihost_utils import process_allgather

from tests.parallel.cases import ROUNDING, assert_same_leaves, layout, shaken_state
from tests.parallel.test_context import BATCH, FAMILIES, on_one_device, program

# Each process has two devices.
PAIRS = {
    "alone": layout(context=4),
    "fsdp": layout(2, context=2, fsdp=True),
    "tensor": layout(1, 2, context=2),
    "pipeline": layout(context=2, stages=2),
}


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
    for model in FAMILIES:
        with np.load(tmp_path / f"{model}.npz") as actual:
            assert_same_leaves(dict(actual), on_one_device(model, True), ROUNDING)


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
    for model in FAMILIES:
        split = program(model, PAIRS[pair])
        rows = BATCH._make(array[split.local_rows] for array in BATCH)
        loss, grads = split.gradients(shaken_state(split), split.place(rows))
        leaves = process_allgather(grads | {"loss": loss}, tiled=True)
        if rank == "0":
            np.savez(Path(folder) / model, **leaves)


if __name__ == "__main__":
    work(*sys.argv[1:])
