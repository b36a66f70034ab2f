import json
from pathlib import Path

import numpy as np
import pytest

import ultrajax
from benchmarks import quality
from benchmarks.python_sources import Corpus

SOURCES = Path(ultrajax.__file__).parent / "config"
TINY = {
    "model.n_layer": 1,
    "model.n_embd": 16,
    "model.n_head": 2,
    "model.intermediate_size": 16,
    "model.vocab_size": 300,
    "training.block_size": 32,
    "training.max_iters": 20,
    "optimizer.lr_schedule": None,
}


def test_no_row_repeats_before_all_have_come():
    corpus = Corpus(np.arange(25, dtype=np.uint16), np.arange(0))
    batches = list(corpus.batches(rows=2, length=4, steps=4, seed=0))
    assert sorted(np.ravel([batch.inputs for batch in batches[:3]])) == list(range(24))
    assert all((batch.targets == batch.inputs + 1).all() for batch in batches)
    assert (batches[3].inputs == batches[0].inputs).all()


@pytest.mark.slow
def test_a_variant_passes_only_near_the_first_loss(monkeypatch, capsys):
    monkeypatch.setattr(quality, "SMALL", TINY | {"optimizer.learning_rate": 1e-2})
    monkeypatch.setitem(quality.VARIANTS, "idle", {"optimizer.learning_rate": 1e-9})
    arguments = ["precision", f"--sources={SOURCES}", "--variants"]
    assert quality.main([*arguments, "no_master"]) == 0
    assert quality.main([*arguments, "idle"]) == 1
    assert capsys.readouterr().out.splitlines()[-1].startswith("idle: +")


@pytest.mark.slow
@pytest.mark.parametrize(("rate", "reaches"), [(1e-2, True), (1e-9, False)])
def test_a_recipe_is_recorded_only_if_it_reaches_the_loss(tmp_path, monkeypatch, rate, reaches):
    rates, trial = {quality.RECIPE: rate, quality.BASELINE: 1e-3}, quality.Trial

    def tiny_trial(preset, _):
        return trial(quality.BASELINE, TINY | {"optimizer.learning_rate": rates[preset]})

    monkeypatch.setattr(quality, "Trial", tiny_trial)
    output = tmp_path / "results.json"
    status = quality.main(["recipe", f"--sources={SOURCES}", f"--output={output}"])
    assert output.exists() == reaches
    if reaches:
        (entry,) = json.loads(output.read_text())
        assert (entry["case"], entry["peer"]) == ("recipe124m", "llama124m")
    else:
        assert status == 1
