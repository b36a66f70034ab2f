import numpy as np
import pytest

from benchmarks import families, scaling
from tests.benchmarks.runs import short_run
from ultrajax import train
from ultrajax.models.blueprint import Blueprint


def test_the_families_are_alike_in_size():
    models = (families.family_config(name).model for name in families.FAMILIES)
    counts = [Blueprint(model, 66).parameter_count for model in models]
    np.testing.assert_allclose(counts, np.mean(counts), rtol=0.08)


@pytest.mark.slow
def test_a_run_that_misses_the_target_is_reported_and_fails(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    keys = short_run(tmp_path)
    plot = tmp_path / "families.png"
    assert families.main([*keys, "--family=Dragon", f"--plot={plot}"]) == 1
    row = capsys.readouterr().out.splitlines()[-1].split(" | ")
    expected = train(families.family_config("Dragon", keys)).val_loss
    assert float(row[3]) == pytest.approx(expected, abs=1e-3)
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.parametrize("family", scaling.RECURRENT)
def test_a_steps_memory_is_linear_in_length_and_generations_constant(family, capsys):
    keys = ["model.n_embd=32", f"--family={family}", "--length=256", "--length=2560"]
    assert scaling.main(keys) == 0
    short, long = (
        line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[2:]
    )
    assert 0 < float(long[5]) < 1.5 * float(short[5])
    assert long[6] == short[6] != "0"
