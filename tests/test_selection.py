"""Which slow tests CI runs first, and what it leaves out."""

import os
import subprocess
import sys

import pytest

from tests.selection import CHANGED, FAR, NAMED, SAME_PACKAGE, Change, changed_files, git, ordered
from tests.sources import ROOT

HOUR = 3600


@pytest.fixture
def commit(tmp_path, monkeypatch):
    """Commits files in a new repository, at some hour."""
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    git(tmp_path, "init", "-q", "-b", "main")

    def commit(hour, files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setenv("GIT_COMMITTER_DATE", f"@{10**9 + hour * HOUR} +0000")
        git(tmp_path, "add", ".")
        git(tmp_path, "-c", "user.name=a", "-c", "user.email=a@b", "commit", "-qm", "Add files")

    return commit


def test_the_change_is_what_followed_the_base_or_else_the_last_hours(commit, tmp_path):
    for hour, name in [(0, "first"), (1, "old"), (20, "recent"), (30, "last")]:
        commit(hour, {name: ""})
    assert changed_files(tmp_path) == {"recent", "last"}
    assert changed_files(tmp_path, "HEAD~3") == {"old", "recent", "last"}
    (tmp_path / "first").write_text("edited")
    (tmp_path / "new").touch()
    assert changed_files(tmp_path, "main") == {"first", "new"}


@pytest.mark.parametrize(("depth", "expected"), [(1, set()), (2, {"last"})])
def test_a_shallow_clone_knows_what_its_commits_show(commit, tmp_path, depth, expected):
    for hour, name in enumerate(["first", "second", "last"]):
        commit(hour, {name: ""})
    git(tmp_path, "clone", "-q", f"--depth={depth}", tmp_path.as_uri(), "clone")
    assert changed_files(tmp_path / "clone") == expected


@pytest.mark.parametrize(
    ("file", "test", "distance"),
    [
        ("tests/runs/test_faults.py", "runs/test_faults.py::test_a", CHANGED),
        ("tests/runs/test_faults.py", "config/test_faults.py::test_a", FAR),
        ("tests/parallel/cases.py", "training/test_step.py::test_a", NAMED),
        ("ultrajax/models/linear.py", "training/test_step.py::test_a", NAMED),
        ("kernels/ultrajax_kernels/ssd/gpu.py", "kernels/test_ssd_devices.py::test_a", NAMED),
        (
            "kernels/ultrajax_kernels/ssd/gpu.py",
            "kernels/test_dragon.py::test_a[gpu]",
            SAME_PACKAGE,
        ),
        ("ultrajax/models/mamba/mixer.py", "parallel/test_runs.py::test_a[mamba3-fsdp]", NAMED),
        ("ultrajax/models/mamba/mixer.py", "parallel/test_runs.py::test_a[dragon]", FAR),
        ("ultrajax/models/lora.py", "data/test_hub.py::test_exploration", FAR),
        ("ultrajax/parallel/__init__.py", "parallel/test_runs.py::test_a", SAME_PACKAGE),
        ("configs/qwen7b.py", "parallel/test_plan.py::test_a[qwen7b]", NAMED),
        ("docs/lora.md", "models/test_lora.py::test_a", FAR),
    ],
)
def test_how_near_a_test_is_to_a_file(file, test, distance):
    imported = {"tests.parallel.cases", "ultrajax.models.linear"}
    assert Change({file}).distance(f"tests/{test}", imported) == distance


def test_the_nearest_come_first_and_every_test_has_its_turn_in_time():
    distances = dict(enumerate([FAR] * 20 + [SAME_PACKAGE] * 20 + [NAMED] * 3 + [CHANGED] * 3))
    orders = [ordered(distances, day) for day in range(100)]
    for order in orders:
        assert sorted(order) == list(distances)
        assert set(order[:4]) >= {43, 44, 45} and set(order[:8]) >= {40, 41, 42}
    assert {test for order in orders for test in order[:18]} == set(distances)
    assert ordered(distances, 0) == orders[0]


def test_once_the_time_is_spent_the_rest_is_reported_as_left_out(commit, tmp_path):
    far = "import pytest\n@pytest.mark.parametrize('n', range(5))\ndef test_far(n): pass"
    near = "import time\ndef test_near():\n    time.monotonic = lambda: 1e99\n    assert False"
    commit(0, {"tests/test_a.py": far})
    commit(1, {"tests/test_b.py": near})
    # Python's own path takes the checkout's `tests` before this folder's, which is no package.
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-ra", "-p", "tests.selection", "--minutes=9"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 1
    assert "1 failed, 5 skipped" in done.stdout
    assert "left out: the 9 minutes are spent" in done.stdout
