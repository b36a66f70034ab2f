import json

import pytest

from benchmarks.__main__ import main
from benchmarks.case import find_cases

TINY = "tests.benchmarks.tiny_cases"


def test_failures_cost_neither_the_other_cases_nor_older_results(tmp_path, capfd):
    output = tmp_path / "results.json"
    other_device = {"case": "step", "device": "another", "ours_ms": 1.0}
    output.write_text(json.dumps([other_device, {"case": "step", "device": "cpu", "ours_ms": -1}]))

    arguments = ["crashes", "wrong", "step", "--profile", f"--output={output}", "--commit=abc"]
    assert main(arguments, TINY) == 1

    kept, step = json.loads(output.read_text())
    assert kept == other_device
    assert step["ours_ms"] > 0
    assert (step["case"], step["device"], step["commit"]) == ("step", "cpu", "abc")
    assert (step["peer"], step["peer_ms"], step["peer_measured"]) == ("absent", 5.0, False)
    printed = capfd.readouterr()
    assert "no GPU kernels" in printed.out
    assert "ZeroDivisionError" in printed.err
    assert "output is off by 1.0e-01" in printed.err


def test_op_cases_compile_together_and_one_is_the_others_peer(tmp_path):
    output = tmp_path / "results.json"
    assert main(["again", "--jobs=2", f"--output={output}"], TINY) == 0
    again, entry = json.loads(output.read_text())
    assert (again["peer_ms"], again["peer_measured"]) == (entry["ours_ms"], True)
    assert (entry["case"], entry["peer_ms"], entry["peer_measured"]) == ("attention", 2.0, False)


@pytest.mark.slow
def test_a_grpo_step_is_checked_and_timed(tmp_path):
    output = tmp_path / "results.json"
    assert main(["grpo", "--no-peer", f"--output={output}"], TINY) == 0
    assert json.loads(output.read_text())[0]["ours_ms"] > 0


@pytest.mark.parametrize("argument", ["llama2m", "--output=missing/a.json", "--output=notes.txt"])
def test_bad_arguments_are_refused_before_anything_runs(argument, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(SystemExit, match="2"):
        main([argument], TINY)
    assert argument.split("=")[-1].split("/")[0] in capsys.readouterr().err
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_broken_module_hides_no_other(tmp_path, monkeypatch):
    package = tmp_path / "some_cases"
    package.mkdir()
    (package / "broken.py").write_text("import no_such_module")
    (package / "sound.py").write_text("from benchmarks.cases.attention import CASES")
    monkeypatch.syspath_prepend(tmp_path)
    cases, broken = find_cases("some_cases")
    assert (list(cases), broken) == (
        ["attention_1k", "attention_4k", "attention_packed"],
        ["some_cases.broken"],
    )
