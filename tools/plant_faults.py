"""Plants faults one at a time in a copy of the checkout, and runs the quick test that guards each.

    python tools/plant_faults.py [NAME ...]

It exits with 1 if a fault survives, or if its test fails without it.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
KERNELS = "kernels/ultrajax_kernels"


class Fault(NamedTuple):
    file: str
    right: str  # stands once in the file
    wrong: str
    test: str  # under tests/


FAULTS = {
    "kernel-layer-norm-gradient-is-not-centred": Fault(
        f"{KERNELS}/rms_norm/gpu.py",
        "dscaled -= rows.spread(rows.mean(dunit))",
        "pass",
        "kernels/test_rms_norm.py::test_interpreted",
    ),
    "kernel-convolution-repeats-the-edge-of-a-row": Fault(
        f"{KERNELS}/causal_conv/gpu.py",
        " * (t == start + i).astype(jnp.float32)",
        "",
        "kernels/test_causal_conv.py::test_the_kernel_matches_float64",
    ),
    "mask-window-is-one-short-for-key-gradients": Fault(
        f"{KERNELS}/attention/gpu_spans.py",
        "else window - offset)",
        "else window - offset - 1)",
        "kernels/test_attention_gpu.py::test_the_kernels_match_the_reference",
    ),
    "mask-last-token-counts-as-padding": Fault(
        "ultrajax/training/objective.py",
        "real = columns <= ",
        "real = columns < ",
        "training/test_dynamic_reasoning.py::"
        "test_a_threshold_follows_the_quantile_of_each_rows_real_tokens",
    ),
    "loss-distillation-scales-by-the-temperature-once": Fault(
        "ultrajax/training/tasks/distill.py",
        "keys.temperature**2",
        "keys.temperature",
        "training/tasks/test_gradients.py::"
        "test_distillation_weighs_the_divergence_against_the_text",
    ),
    "loss-target-gradient-misses-the-slope-of-the-cap": Fault(
        f"{KERNELS}/cross_entropy/xla.py",
        "chunk.through_cap(jnp.exp(target_logits - top) - total, target_logits)",
        "jnp.exp(target_logits - top) - total",
        "kernels/test_cross_entropy.py::test_token_losses_and_their_gradients_follow_the_formula",
    ),
    "sharding-fsdp-sums-gradients-in-sixteen-bits": Fault(
        "ultrajax/models/shards.py",
        "psum_scatter(wide, mesh_axes, scatter_dimension=axis, tiled=True)",
        "psum_scatter(gradient, mesh_axes, scatter_dimension=axis, tiled=True).astype(wide.dtype)",
        "parallel/test_footprint.py::test_what_replicas_send_follows_the_formula_of_a_ring",
    ),
    "sharding-fsdp-replicates-over-the-context-axis": Fault(
        "ultrajax/parallel/sharding.py",
        "FSDP_AXES = (DATA_AXIS, EXPERT_AXIS, CONTEXT_AXIS)",
        "FSDP_AXES = (DATA_AXIS, EXPERT_AXIS)",
        "parallel/test_footprint.py::test_each_device_holds_only_its_share_of_weights_and_moments",
    ),
    "resume-stream-forgets-its-pass": Fault(
        "ultrajax/data/stream.py",
        '_Start(at["passes"], lanes,',
        "_Start(0, lanes,",
        "data/test_stream.py::test_each_pass_uses_every_token_once_in_a_new_order",
    ),
    "resume-moving-average-begins-again": Fault(
        "ultrajax/training/resuming.py",
        "(name for name in average if name not in arrays)",
        "average",
        "training/test_watching.py::test_the_average_weighs_the_steps_since_it_began",
    ),
}


def pytest_in(copy: Path, *tests: str) -> subprocess.CompletedProcess[str]:
    """The copy's packages come before an installed ultrajax."""
    paths = os.pathsep.join([str(copy), str(copy / "kernels")])
    command = [sys.executable, "-B", "-m", "pytest", "-qx", "--tb=line", "-m", "not slow"]
    return subprocess.run(
        [*command, *(f"tests/{test}" for test in tests)],
        cwd=copy,
        env=os.environ | {"PYTHONPATH": paths},
        stdout=subprocess.PIPE,
        text=True,
    )


def is_caught(copy: Path, fault: Fault) -> bool:
    """Only a failed assertion counts: a fault that merely crashes would prove nothing."""
    path = copy / fault.file
    source = path.read_text()
    path.write_text(source.replace(fault.right, fault.wrong))
    output = pytest_in(copy, fault.test).stdout
    path.write_text(source)
    return " 1 failed" in f" {output.splitlines()[-1]}" and "assert" in output.lower()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="a part of some faults' names")
    parts = parser.parse_args().names or [""]
    faults = {name: FAULTS[name] for name in FAULTS if any(part in name for part in parts)}
    if not faults:
        parser.error(f"there is no such fault among {', '.join(FAULTS)}")
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "checkout")
        ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info")
        for name in ("ultrajax", "kernels", "configs", "benchmarks", "tests"):
            shutil.copytree(ROOT / name, copy / name, symlinks=True, ignore=ignored)
        shutil.copy(ROOT / "pyproject.toml", copy)
        sound = pytest_in(copy, *(fault.test for fault in faults.values()))
        if sound.returncode:
            sys.exit(f"{sound.stdout}\nThe tests fail with no fault planted.")
        survivors = 0
        for name, fault in faults.items():
            caught = is_caught(copy, fault)
            print("caught  " if caught else "SURVIVED", name, flush=True)
            survivors += not caught
    return int(survivors > 0)


if __name__ == "__main__":
    sys.exit(main())
