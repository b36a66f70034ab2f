import json

import pytest

from benchmarks.sweep import main
from tests.support import tiny_layer


@pytest.mark.slow
def test_a_sweep_is_compared_with_its_commands(tmp_path, capsys):
    (tmp_path / "tiny.json").write_text(json.dumps(tiny_layer()))
    assert main([f"--config={tmp_path / 'tiny.json'}", "--rates", "0.01", "0.02"]) == 0
    sweep, *commands, summary = map(json.loads, capsys.readouterr().out.splitlines())
    assert [one["command"] for one in commands] == [0.01, 0.02]
    seconds = sum(one["seconds"] for one in commands)
    assert summary["ratio"] == pytest.approx(sweep["seconds"] / seconds, rel=0.01)
