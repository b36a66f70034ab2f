"""How long does a sweep of rates take, beside one `train` command for each?

Each side starts with no compiled program and no prepared token, and keeps both from then on: only
the first command compiles. Other arguments, such as `--config.KEY=VALUE`, go to both sides.
"""

import argparse
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ultrajax.runs.metrics import read_metrics

RATE = "optimizer.learning_rate"
RATES = (0.0005, 0.00075, 0.001, 0.0015, 0.002, 0.003, 0.004, 0.006)


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    steps_built: int  # by compiling, or from the compilation cache


def measure(
    arguments: Sequence[str], rates: Sequence[float], folder: Path
) -> Iterator[dict[str, Any]]:
    """The figures of the sweep, of each command, and of the comparison."""
    grid = [f"--vary={RATE}={list(rates)}", f"--output_dir={folder / 'sweep'}"]
    swept, printed = _timed(["sweep", *arguments, *grid], folder / "cache_of_sweep")
    runs = {line["values"][RATE]: line["run"] for line in map(json.loads, printed.splitlines())}
    yield {"sweep": len(rates), **swept._asdict()}
    costs, gaps = [], []
    for rate in rates:
        alone = folder / str(rate)
        own = [f"--config.{RATE}={rate}", f"--output_dir={alone}"]
        costs.append(_timed(["train", *arguments, *own], folder / "cache_of_commands")[0])
        pairs = zip(_losses(runs[rate]), _losses(alone), strict=True)
        gaps.append(max(abs(one - other) for one, other in pairs))
        yield {"command": rate, **costs[-1]._asdict(), "loss_gap": gaps[-1]}
    yield {
        "ratio": swept.seconds / sum(cost.seconds for cost in costs),
        "cpu_ratio": swept.cpu_seconds / sum(cost.cpu_seconds for cost in costs),
        "steps_built": swept.steps_built,
        "loss_gap": max(gaps),
    }


def _timed(arguments: Sequence[str], cache: Path) -> tuple[Cost, str]:
    """With what the command printed."""
    environment = os.environ | {
        "XDG_CACHE_HOME": str(cache),
        "JAX_COMPILATION_CACHE_DIR": str(cache / "xla"),
        "JAX_LOG_COMPILES": "1",
    }
    command = [sys.executable, "-m", "ultrajax.main", *arguments]
    started, used = time.perf_counter(), _cpu_seconds()
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    # JAX may log a message twice, but each compilation takes its own time.
    built = set(re.findall(r"XLA compilation of jit\(train_step\) in (\S+)", done.stderr))
    return Cost(time.perf_counter() - started, _cpu_seconds() - used, len(built)), done.stdout


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _losses(run: str | Path) -> list[float]:
    return [line[key] for line in read_metrics(run) for key in ("loss", "val_loss") if key in line]


def main(argv: Sequence[str] | None = None) -> int:
    """Fails if the sweep builds its step twice, or if a loss differs at all."""
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.sweep", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("--config", default="quickstart")
    parser.add_argument("--rates", nargs="+", type=float, default=RATES)
    options, others = parser.parse_known_args(argv)
    # Otherwise not even two commands on a GPU have the same losses.
    arguments = [f"--config={options.config}", "--config.training.deterministic=true", *others]
    with tempfile.TemporaryDirectory() as folder:
        for figures in measure(arguments, options.rates, Path(folder)):
            print(json.dumps({k: float(f"{v:.4g}") for k, v in figures.items()}), flush=True)
    return 0 if (figures["steps_built"], figures["loss_gap"]) == (1, 0) else 1


if __name__ == "__main__":
    sys.exit(main())
