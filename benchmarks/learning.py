"""Does each task learn? `python -m benchmarks.learning dpo grpo distill` scores held-out records.

It runs on a CPU. `grpo` downloads SmolLM2-135M-Instruct. It exits with 1 if a task falls short.
"""

import argparse
import itertools
import json
import logging
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ultrajax
from ultrajax.runs.metrics import read_metrics

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEEDS = (1, 2, 3)

Result = tuple[bool, dict[str, Any]]


def small(width: int, layers: int, steps: int, rows: int, rate: float) -> dict[str, Any]:
    sizes = {"n_layer": layers, "n_embd": width, "n_head": 2, "intermediate_size": 3 * width}
    schedule = {"type": "cosine", "warmup_steps": 20}
    return {
        "model": {"architecture": "transformer", **sizes},
        "training": {"rows_per_step": rows, "max_iters": steps, "log_frequency": steps},
        "optimizer": {"learning_rate": rate, "grad_clip_norm": 1.0, "lr_schedule": schedule},
    }


def validated(
    run: Path, base: Any, keys: dict[str, Any], data: Sequence[Any] | None = None
) -> dict[str, Any]:
    """Trains, and gives the last validation."""
    config = ultrajax.load_config(base, overrides=keys | {"logging.output_dir": str(run)})
    result = ultrajax.train(config, data=data)
    return [line for line in read_metrics(result.run_dir) if "val_loss" in line][-1]


def dpo(folder: Path) -> Result:
    """A new character model is to prefer the larger of two numbers."""
    pairs = [
        {"prompt": f"{a} or {b}?", "chosen": f" {max(a, b)}", "rejected": f" {min(a, b)}"}
        for a, b in itertools.combinations(range(10, 100), 2)
    ]
    for pair in pairs[::2]:  # so that the place does not tell
        pair["prompt"] = f"{pair['chosen'][1:]} or {pair['rejected'][1:]}?"
    found = {}
    for loss in ("dpo", "ipo", "simpo"):
        task = {"type": "dpo", "loss": loss}
        keys = {"dataset.type": "custom", "training.block_size": 32, "training.task": task}
        line = validated(folder / loss, small(32, 1, 150, 16, 3e-3), keys, pairs)
        found[loss] = line["val_accuracy"]
    return min(found.values()) > 0.8, found


def grpo(folder: Path) -> Result:
    """A chat model is to answer "372 starts with" by "3", in one token."""
    system = {"role": "system", "content": ""}  # or the template writes a long one
    records = [
        {"prompt": [system, {"role": "user", "content": f"{n} starts with"}], "answer": n // 100}
        for n in range(100, 1000)
    ]
    keys = {
        "dataset.val_samples": 48,
        "training.init_checkpoint_path": CHAT_MODEL,
        "training.task": {"max_completion_tokens": 1, "group_size": 6, "kl": 0.0},
        "training.block_size": 20,
        "training.rows_per_step": 24,
        "training.max_iters": 10,
        "optimizer.learning_rate": 1e-5,
        "optimizer.lr_schedule": {"warmup_steps": 2, "decay_fraction": 0.4},
    }
    after = validated(folder / "grpo", "grpo", keys, records)["val_reward"]
    before = json.loads((folder / "grpo" / "pre_step_validation.json").read_text())["val_reward"]
    return before < 0.3 and after > 0.7, {"before": before, "after": after}


def distill(folder: Path) -> Result:
    """The same student and rows of Python's standard library, with a teacher and without."""
    text = {"type": "python_stdlib", "max_records": 200, "tokenizer": {"type": "byte"}}
    keys: dict[str, Any] = {"dataset": text | {"val_samples": 512}, "training.block_size": 64}
    teacher = validated(folder / "teacher", small(96, 2, 1000, 16, 4e-3), keys)["val_loss"]
    tasks = {"alone": {"type": "next_token"}}
    tasks["distilled"] = {"type": "distill", "teacher": str(folder / "teacher")}
    losses = {
        name: [
            validated(
                folder / f"{name}{seed}",
                small(48, 1, 400, 4, 8e-3),
                keys | {"training.task": task, "training.seed": seed},
            )["val_loss"]
            for seed in SEEDS
        ]
        for name, task in tasks.items()
    }
    wins = all(a < b for a, b in zip(losses["distilled"], losses["alone"], strict=True))
    return wins, {"teacher": teacher, **losses}


CHECKS = {"dpo": dpo, "grpo": grpo, "distill": distill}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", choices=CHECKS)
    parser.add_argument("--output_dir", type=Path, help="keeps the runs, which then resume")
    args = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("ultrajax").setLevel(logging.INFO)
    passes = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.tasks:
            passed, figures = CHECKS[name](args.output_dir or Path(scratch))
            print(json.dumps({"task": name, "passed": passed, **figures}), flush=True)
            passes.append(passed)
    return 0 if all(passes) else 1


if __name__ == "__main__":
    sys.exit(main())
