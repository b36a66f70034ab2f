"""Rules for the product's source, beyond the order of packages that `lint-imports` checks."""

import graphlib
import re

import pytest

from tests.sources import SOURCES, imported


def test_no_imports_go_in_a_circle():
    graph = {name: set(imported(source)) for name, source in SOURCES.items()}
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize(
    ("pattern", "allowed"),
    [
        (r"jax\._src|from jax import _src", []),
        (r"primitive\.name", []),
        (r"jax\.shard_map\(", ["ultrajax.parallel.sharding"]),
        (r"\.get_value\(|\.head\(\)", ["ultrajax.models.base", "ultrajax.models.stored"]),
        (r"stored(\.| import .*)(read|operand|summed)\b", ["ultrajax.models.linear"]),
    ],
)
def test_what_has_one_place_or_none(pattern, allowed):
    assert sorted(name for name, source in SOURCES.items() if re.search(pattern, source)) == allowed
