import csv
import itertools
import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from tests.support import tiny_config
from ultrajax.main import main
from ultrajax.runs.ranking import Setting
from ultrajax.runs.scaling_law import fit

# Steps of 4 rows of 8 tokens: two at 16 tokens/s take 4 s, and the next two at 64 take 1 s.
LINES = [
    {"step": 2, "loss": 3.0, "lr": 0.1, "grad_norm": 1.0, "tokens": 64, "tokens_per_s": 16},
    {"step": 3, "val_loss": 2.5},
    {"step": 4, "loss": None, "lr": 0.1, "grad_norm": None, "tokens": 128, "tokens_per_s": 64},
    {"step": 4, "val_loss": 2.0},
]


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def logged_run(name, lines=LINES, keys=(), **more_info):
    run = Path(name)
    run.mkdir(parents=True)
    info = {"format_version": 1, "identity": {"rows_per_step": 4}, "flops_per_token": 1000}
    (run / "run.json").write_text(json.dumps(info | more_info))
    (run / "config.json").write_text(json.dumps(tiny_config(keys).to_dict()))
    (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"st')
    return f"--run={name}"


def test_the_table_has_a_row_for_each_step_of_each_run():
    runs = logged_run("a, b"), logged_run("=1+1", LINES[:1])
    assert main(["report", *runs, "--output=new/r.CSV"]) == 0
    rows = csv.DictReader(Path("new/r.CSV").read_text().splitlines())
    names = ["run", "step", "tokens", "flops", "seconds", "loss", "val_loss"]
    assert [[row[name] for name in names] for row in rows] == [
        ["a, b", "2", "64", "64000", "4.0", "3.0", ""],
        ["a, b", "3", "96", "96000", "4.5", "", "2.5"],
        ["a, b", "4", "128", "128000", "5.0", "", "2.0"],
        ["./=1+1", "2", "64", "64000", "4.0", "3.0", ""],
    ]


def test_a_plot_names_its_runs_as_typed():
    runs = logged_run("_first"), logged_run(r"$\second$", LINES[1:2])
    assert main(["report", *runs, "--output=r.svg", "--x=time"]) == 0
    picture = Path("r.svg").read_text()
    assert all(text in picture for text in ("_first", r"$\second$", "seconds of training"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--output=r.txt"], "must end in"),
        (["--output=r.csv", "--run=missing"], "missing is not a run"),
        (["--output=r.csv", "--x=training.seed"], "no axis or key"),
        (["--output=r.csv", "--fit"], "three or more values"),
        (["--output=r.png"], "needs matplotlib"),
    ],
)
def test_a_refusal_leaves_the_old_report(arguments, cause, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    Path("r.csv").write_text("old")
    assert main(["report", logged_run("run"), *arguments]) == 2
    assert cause in capsys.readouterr().err
    assert Path("r.csv").read_text() == "old"


def test_a_long_run_is_interpolated_in_one_pass(monkeypatch):
    """A pass for each line took 33 s on 20,000 lines."""
    monkeypatch.setattr(np, "interp", mock.Mock(wraps=np.interp))
    run = logged_run("long", [{"step": n, "tokens_per_s": 64} for n in range(1, 20_001)])
    assert main(["report", run, "--output=r.csv"]) == 0
    assert Path("r.csv").read_text().splitlines()[-1].split(",")[4] == "10000.0"
    assert np.interp.call_count == 1


def table_in(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def ending_at(loss, step=4):
    return [{"step": step, "loss": 9.0}, {"step": step, "val_loss": loss}]


def test_a_glob_may_hold_files_folders_and_runs_that_have_just_begun(capsys):
    logged_run("runs/a"), logged_run("runs/sweep/b"), logged_run("runs/new", [])
    Path("runs/latest").write_text("a")
    assert main(["report", "--run", *map(str, Path("runs").iterdir()), "--output=r.csv"]) == 0
    assert {row["run"] for row in table_in("r.csv")} == {"runs/a", "runs/sweep/b"}
    assert main(["report", "--run=runs/new", "--output=r.csv"]) == 2
    assert "logged no step" in capsys.readouterr().err


def test_settings_are_ranked_by_their_mean_over_the_seeds(capsys):
    ends = [
        (0.1, ending_at(1.0)),
        (0.1, ending_at(4.0)),
        (0.2, ending_at(2.0)),
        (0.2, ending_at(2.5)),
        (0.2, ending_at(0.5, step=2)),  # still training
        (0.4, [*ending_at(0.1, step=2), {"step": 4, "loss": None}]),  # diverged
    ]
    for seed, (rate, lines) in enumerate(ends):
        keys = {"optimizer.learning_rate": rate, "training.seed": seed}
        logged_run(f"sweep/{seed}", lines, keys, last_step=4)
    assert main(["report", "--run=sweep", "--x=optimizer.learning_rate", "--output=r.svg"]) == 0
    assert [line.split() for line in capsys.readouterr().out.splitlines()] == [
        ["val_loss", "deviation", "runs", "step", "finished", "optimizer.learning_rate", "run"],
        ["2.25", "0.353553", "2", "4", "true", "0.2", "sweep/2"],
        ["2.5", "2.12132", "2", "4", "true", "0.1", "sweep/0"],
        ["0.5", "-", "1", "2", "false", "0.2", "sweep/4"],
        ["-", "-", "1", "4", "false", "0.4", "sweep/5"],
    ]
    assert "optimizer.learning_rate" in Path("r.svg").read_text()


def test_a_run_that_was_never_validated_is_finished_but_not_compared(capsys):
    logged_run("runs/a", [{"step": 4, "loss": 1.0}], {"optimizer.learning_rate": 0.1}, last_step=4)
    logged_run("runs/b", ending_at(2.0), {"optimizer.learning_rate": 0.2}, last_step=4)
    assert main(["report", "--run=runs", "--x=optimizer.learning_rate", "--output=r.svg"]) == 0
    assert [line.split() for line in capsys.readouterr().out.splitlines()[1:]] == [
        ["2", "-", "1", "4", "true", "0.2", "runs/b"],
        ["-", "-", "1", "4", "true", "0.1", "runs/a"],
    ]


def test_names_and_values_stay_text_in_a_spreadsheet():
    prompts = {"=1+1": "'=1+1", " @A1": "' @A1", "-2": "'-2", "a\r=1": '"a\\r=1"', "a,b": "a,b"}
    runs = [logged_run(f"+{n}", LINES, {"generation.prompt": p}) for n, p in enumerate(prompts)]
    assert main(["report", *runs, "--x=generation.prompt", "--output=r.csv"]) == 0
    cells = [(row["run"], row["generation.prompt"]) for row in table_in("r.csv")]
    assert cells == [(f"./+{n}", cell) for n, cell in enumerate(prompts.values())]


LAW = {"E": 1.7, "A": 400, "alpha": 0.34, "B": 410, "beta": 0.28}
SIZES = list(itertools.product([10**7, 4 * 10**7, 2 * 10**8, 10**9], [2**28, 2**30, 2**33, 2**35]))


def loss_by_law(parameters, tokens):
    return LAW["E"] + LAW["A"] / parameters ** LAW["alpha"] + LAW["B"] / tokens ** LAW["beta"]


def test_a_fit_recovers_the_law_from_the_best_rate_of_each_size():
    for n, ((parameters, tokens), excess) in enumerate(itertools.product(SIZES, (0.3, 0))):
        keys = {"model.n_layer": n + 1, "optimizer.learning_rate": 1 + excess}
        lines = ending_at(loss_by_law(parameters, tokens) + excess, step=tokens // 32)
        logged_run(f"sweep/{n}", lines, keys, parameters=parameters)
    assert main(["report", "--run=sweep", "--fit", "--output=r.csv"]) == 0
    assert {row["name"]: float(row["value"]) for row in table_in("r.csv")} == pytest.approx(LAW)
    assert main(["report", "--run=sweep", "--fit", "--output=r.svg"]) == 0
    assert "B / tokens^beta" in Path("r.svg").read_text()


def settings_of(sizes, loss):
    return [Setting({}, 1, True, n, d, 6 * n * d, ["run"], [loss(n, d)]) for n, d in sizes]


def test_the_intervals_hold_the_true_exponents_as_often_as_they_say():
    rng, values, reaches = np.random.default_rng(0), [], []
    for _ in range(60):
        noisy = settings_of(SIZES, lambda n, d: loss_by_law(n, d) * rng.lognormal(0, 0.003))
        estimates = fit(noisy).estimates
        values += [estimates[name].value - LAW[name] for name in ("alpha", "beta")]
        reaches += [estimates[name].high - estimates[name].value for name in ("alpha", "beta")]
    assert 0.88 < np.mean(np.abs(values) < reaches) < 1
    assert np.mean(reaches) < 3 * np.std(values)


@pytest.mark.parametrize(
    ("tokens", "exponent", "value"),
    [(lambda n: 10**9, "alpha", 0.3), (lambda n: 20 * n, "gamma", 0.15)],
)
def test_sizes_that_cannot_be_told_apart_get_one_term(tokens, exponent, value):
    sizes = [(10**power, tokens(10**power)) for power in range(5, 10)]
    estimates = fit(settings_of(sizes, lambda n, d: 2 + 50 / n**0.3)).estimates
    assert len(estimates) == 3
    assert estimates[exponent].value == pytest.approx(value)
