import pytest

from benchmarks.accuracy.__main__ import main

PACKAGE = "tests.benchmarks.tiny_checks"


@pytest.mark.parametrize(
    ("name", "status", "finding"),
    [
        ("near", 0, "off by 1.5e-03 (XLA: 1.0e-03)"),
        ("far", 1, "gradient.0 is off by 3.0e-03"),
        ("undefined", 1, "output is off by nan"),
        ("broken", 1, "ZeroDivisionError"),
        ("refused", 0, "too large"),
        ("taken", 1, "accepted"),
    ],
)
def test_verdicts(name, status, finding, capsys):
    assert main(["square", "-k", name], PACKAGE) == status
    assert finding in capsys.readouterr().out


@pytest.mark.parametrize("argv", [["cube"], ["-k", "nothing"], ["--threads", "0"]])
def test_wrong_arguments_are_named(argv, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(argv, PACKAGE)
    assert argv[-1] in capsys.readouterr().err


def test_another_card_is_not_held_to_kernels_that_it_does_not_get(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["low_rank", "float8", "running_sum", "--card", "a100"])
    assert "only Hopper has their kernels: low_rank, float8, running_sum" in capsys.readouterr().out
