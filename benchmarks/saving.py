"""How long does a save hold up training? It needs room for one checkpoint in the folder."""

import argparse
import contextlib
import json
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from etils import epath

from benchmarks.stepping import Stepper, random_batch
from benchmarks.steps import preset_program
from benchmarks.timing import GIB
from ultrajax import runtime
from ultrajax.runs.checkpoints import Checkpoints
from ultrajax.runs.files import absolute
from ultrajax.runs.pinning import pinning_for_saves
from ultrajax.training.program import Program
from ultrajax.training.state import to_arrays

CALM_STEPS = 5


def measure(program: Program, folder: epath.Path) -> Iterator[dict[str, Any]]:
    """The first save of a run: its figures once training goes on, and once it is on the disk."""
    stepper, batch = Stepper(program), random_batch(program)

    def timed_step() -> float:
        start = time.perf_counter()
        stepper.step(batch)
        stepper.wait()
        return time.perf_counter() - start

    step_s = statistics.median(timed_step() for _ in range(CALM_STEPS))
    size = sum(array.nbytes for array in jax.tree.leaves(stepper.state))
    with contextlib.closing(Checkpoints(folder, keep=1)) as checkpoints:
        checkpoints.get_ready()
        start = time.perf_counter()
        checkpoints.save(1, to_arrays(stepper.state), {})
        yield {"state_gib": size / GIB, "step_s": step_s, "stall_s": time.perf_counter() - start}
        steps = 0
        while not (folder / "1").exists():
            timed_step()
            steps += 1
            checkpoints.check()
        durable_s = time.perf_counter() - start
    # The stall, and whatever the writing threads took from the steps beside them.
    yield {"durable_s": durable_s, "lost_s": durable_s - steps * step_s}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.saving", description=__doc__)
    parser.add_argument("preset", nargs="?", default="llama1b")
    parser.add_argument("--folder", help="default: the system's temporary folder")
    options = parser.parse_args(argv)
    runtime.configure()
    program = preset_program(options.preset, {})
    with pinning_for_saves(program.state_shapes(), jax.devices()[:1]):
        program.lower_step()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        for figures in measure(program, absolute(folder)):
            print(json.dumps({name: round(figures[name], 3) for name in figures}), flush=True)


if __name__ == "__main__":
    main()
