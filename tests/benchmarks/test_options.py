import json

import pytest

from benchmarks import options
from tests.benchmarks.runs import short_run
from ultrajax import train


def test_every_run_differs_from_the_others():
    configs = {json.dumps(options.row_config(name).to_dict()) for name in options.ROWS}
    assert len(configs) == len(options.ROWS)


def test_a_subset_is_merged_into_the_results_and_set_against_its_plain_model(
    tmp_path, monkeypatch, capsys
):
    sizes, path = {"parameters": 10**6, "gib": 0.5}, tmp_path / "options.json"
    recorded = {"dragon": {"loss": 2.0, "step_ms": 4.0}, "mhc": {"loss": 1.9, "step_ms": 9.0}}
    path.write_text(json.dumps({name: sizes | recorded[name] for name in recorded}))
    monkeypatch.setattr(options, "measure", lambda config, trains: sizes | {"step_ms": 5.0})
    assert options.main(["--run=mhc", "--run=dre", "--no-loss", f"--output={path}"]) == 0
    assert capsys.readouterr().out.splitlines()[2:] == [
        "| `dragon` | 1.00M | 2.000 | 4.00 | 0.50 |",
        "| `mhc` | 1.00M | 1.900 (-0.100) | 5.00 (1.25x) | 0.50 |",
        "| `dre` | 1.00M | - | 5.00 | 0.50 |",
    ]
    assert json.loads(path.read_text())["mhc"] == sizes | {"loss": 1.9, "step_ms": 5.0}


def test_a_file_of_another_kind_is_refused_and_kept(tmp_path):
    (path := tmp_path / "notes.txt").write_text("notes")
    with pytest.raises(SystemExit, match="2"):
        options.main([f"--output={path}"])
    assert path.read_text() == "notes"


@pytest.mark.slow
def test_runs_are_measured_side_by_side(tmp_path):
    keys, path = short_run(tmp_path), tmp_path / "options.json"
    flags = ["--run=dragon", "--run=dragon_reseeded", "--jobs=2", f"--output={path}"]
    assert options.main([*keys, *flags]) == 0
    measured = json.loads(path.read_text())
    expected = train(options.row_config("dragon", keys)).val_loss
    assert measured["dragon"]["loss"] == pytest.approx(expected, abs=2e-4)
    assert measured["dragon_reseeded"]["loss"] != measured["dragon"]["loss"]
    assert measured["dragon"]["step_ms"] > 0
