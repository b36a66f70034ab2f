"""A pytest plug-in that runs the tests nearest to a change, and a share of the rest, for a time.

python -m pytest -p tests.selection -m slow --minutes=10 --base=main
"""

import functools
import hashlib
import re
import subprocess
import time
from pathlib import PurePosixPath

import pytest

from tests.sources import imported

RECENT_SECONDS = 12 * 3600
NEAR_PER_ROTATING = 2
CHANGED, NAMED, SAME_PACKAGE, FAR = range(4)
_DEADLINE = pytest.StashKey[float]()


def git(root, *arguments):
    return subprocess.check_output(["git", *arguments], cwd=root, text=True).splitlines()


def changed_files(root, base=None):
    """Since `base`, or else in the hours before the last commit, which any clone can tell."""
    (last,) = git(root, "log", "-1", "--format=%ct")
    commits = f"{base}..HEAD" if base else f"--max-age={int(last) - RECENT_SECONDS}"
    # The oldest commit of a shallow clone would seem to add every file.
    committed = git(root, "-c", "log.showRoot=false", "log", "--format=", "--name-only", commits)
    edited = git(root, "diff", "--name-only", "HEAD")
    return {*committed, *edited, *git(root, "ls-files", "--others", "--exclude-standard")}


class Change:
    """What ties tests to changed files.

    ultrajax/models/mamba/mixer.py is a module of the package `models`, on the topic `mamba`.
    """

    def __init__(self, files):
        self.files, self.modules, self.packages, self.topics = files, set(), set(), set()
        for file in filter(lambda file: file.endswith(".py"), files):
            parts = PurePosixPath(file.removesuffix("/__init__.py")).with_suffix("").parts
            self.modules.add(".".join(parts).removeprefix("kernels."))
            if parts[0] != "tests":
                self.packages.add(parts[:2][-1] if parts[0] == "ultrajax" else parts[0])
                self.topics.add(parts[:3][-1])

    def distance(self, test_id, imported):
        """`imported` holds the modules that the test's file imports."""
        file = test_id.partition("::")[0]
        if file in self.files:
            return CHANGED
        topics = "|".join(map(re.escape, self.topics - self.packages))
        is_named = topics and re.search(rf"(?<![a-z])({topics})(?![a-z])", test_id)
        if is_named or imported & self.modules:
            return NAMED
        return SAME_PACKAGE if file.split("/")[1] in self.packages else FAR


def ordered(distances, day):
    """The keys of `distances`, nearest first, but every third is drawn from them all by the day.

    So a wide change cannot keep the far tests from ever running, and the commit that is to mend a
    failure meets the same tests again.
    """
    rotating = sorted(distances, key=lambda id: hashlib.sha256(f"{day}{id}".encode()).digest())
    near = sorted(rotating, key=distances.get)
    turns, order = [iter(near)] * NEAR_PER_ROTATING + [iter(rotating)], {}
    while len(order) < len(distances):
        order[next(id for id in turns[len(order) % len(turns)] if id not in order)] = None
    return list(order)


@functools.cache
def _modules_imported(path):
    return set(imported(path.read_text()))


def pytest_addoption(parser):
    parser.addoption("--minutes", type=float, required=True, help="after which no test starts")
    parser.addoption("--base", help="the commit before the change (default: 12 hours of commits)")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    root, by_id = config.rootpath, {item.nodeid: item for item in items}
    change = Change(changed_files(root, config.option.base))
    distances = {id: change.distance(id, _modules_imported(by_id[id].path)) for id in by_id}
    items[:] = map(by_id.get, ordered(distances, *git(root, "log", "-1", "--format=%cs")))
    config.stash[_DEADLINE] = time.monotonic() + 60 * config.option.minutes


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if time.monotonic() > item.config.stash[_DEADLINE]:
        pytest.skip(f"left out: the {item.config.option.minutes:g} minutes are spent")
