"""Rules for the product's source, beyond the order of packages that `lint-imports` checks."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = {
    ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    ): path.read_text()
    for package in (ROOT / "ultrajax", ROOT / "kernels" / "ultrajax_kernels")
    for path in package.rglob("*.py")
}


def imported(source):
    """Also inside functions, and for type checking."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                module = f"{node.module}.{alias.name}"
                yield module if module in SOURCES else node.module


def test_no_imports_go_in_a_circle():
    graph = {name: set(imported(source)) for name, source in SOURCES.items()}
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize(
    ("pattern", "allowed"),
    [
        (r"jax\._src|from jax import _src", []),
        (r"primitive\.name", []),
        (r"jax\.shard_map\(", ["ultrajax.parallel.sharding"]),
        (r"\.get_value\(|\.head\(\)", ["ultrajax.models.base", "ultrajax.models.linear"]),
    ],
)
def test_what_has_one_place_or_none(pattern, allowed):
    assert sorted(name for name, source in SOURCES.items() if re.search(pattern, source)) == allowed
