"""Tunes Llama 3 8B's sizes in four bits under a limit on the GPU's memory, loading included.

    python -m benchmarks.four_bits

It writes a base of random bfloat16 weights (16 GB) to a temporary folder, and trains from it as
`ultrajax train` does. The peak is the allocator's, over the whole process.
"""

import argparse
import contextlib
import json
import logging
import os
import tempfile
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

import ultrajax
from benchmarks.timing import GIB
from ultrajax.data import open_data
from ultrajax.models.blueprint import Blueprint
from ultrajax.runs import layout
from ultrajax.runs.checkpoints import Checkpoints
from ultrajax.runs.files import write_json

STEPS = 8
ONE_ROW = {
    "dataset": {"type": "dummy", "val_samples": 2},
    "training.block_size": 2048,
    "training.rows_per_step": 1,
    "training.max_iters": STEPS,
    "training.log_frequency": 2,
    "parallel.fsdp.enabled": False,
    "generation.prompt": None,
}


def write_base(config: ultrajax.Config, run: epath.Path) -> None:
    """A run that holds weights alone, as an import does."""
    data = open_data(config)
    blueprint = Blueprint(config.model, data.vocab_size)
    noise = (0.02 * np.random.default_rng(0).standard_normal(1_000_003)).astype(jnp.bfloat16)
    arrays: dict[str, Any] = {
        f"params/{name}": np.resize(noise if weight.is_matrix else 1.0, weight.stored_shape)
        for name, weight in blueprint.weights.items()
    }
    data.tokenizer.save(run / layout.TOKENIZER)
    with contextlib.closing(Checkpoints(run / layout.CHECKPOINTS, keep=1)) as checkpoints:
        checkpoints.save(0, arrays, meta={})
    write_json(run / layout.CONFIG, config.to_dict())
    info = {"format_version": layout.FORMAT_VERSION, "vocab_size": data.vocab_size}
    write_json(run / layout.INFO, info)


class Lines(ultrajax.Callback):
    def __init__(self) -> None:
        self.lines: list[tuple[int, float, float]] = []  # step, time and loss

    def on_log(self, step: int, metrics: Any) -> None:
        self.lines.append((step, time.perf_counter(), metrics["loss"]))


def tune(base: epath.Path, run: epath.Path, overrides: dict[str, Any]) -> dict[str, Any]:
    keys = {
        "model.lora": {"rank": 16, "base_bits": 4},
        "training.init_checkpoint_path": str(base),
        "logging.output_dir": str(run),
    }
    log, start = Lines(), time.perf_counter()
    ultrajax.train(ultrajax.load_config("llama8b", overrides=overrides | keys), [log])
    (first_step, first_time, _), (last_step, last_time, loss) = log.lines[0], log.lines[-1]
    memory = jax.local_devices()[0].memory_stats() or {}
    return {
        "limit_gib": memory.get("bytes_limit", 0) / GIB,
        "peak_gib": memory.get("peak_bytes_in_use", 0) / GIB,
        "step_ms": 1e3 * (last_time - first_time) / (last_step - first_step),
        "first_step_s": first_time - start,
        "loss": loss,
        "device": jax.local_devices()[0].device_kind,
    }


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--share", default="0.176", help="of the GPU (default: 14 GiB of an H100)")
    parser.add_argument("--overrides", type=json.loads, default={}, help="dotted keys, as JSON")
    args = parser.parse_args(arguments)
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = args.share
    logging.basicConfig(format="%(message)s")
    logging.getLogger("ultrajax").setLevel(logging.INFO)
    overrides = ONE_ROW | args.overrides
    with tempfile.TemporaryDirectory() as name:
        folder = epath.Path(name)
        write_base(ultrajax.load_config("llama8b", overrides=overrides), folder / "base")
        print(json.dumps(tune(folder / "base", folder / "tuned", overrides)))


if __name__ == "__main__":
    main()
