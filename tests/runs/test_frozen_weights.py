"""A checkpoint that leaves out frozen weights opens only beside those that it was trained on."""

import shutil

import pytest

from tests.support import text_layer, tiny_layer
from ultrajax import load_config, train
from ultrajax.errors import InputError
from ultrajax.runs.files import absolute, read_json
from ultrajax.runs.lookup import find_checkpoint


def test_a_checkpoint_is_refused_beside_the_frozen_weights_of_another_start(tmp_path):
    run, aside = tmp_path / "run", tmp_path / "aside"

    def launch(seed, stop):
        training = {"frozen": ["embedding"], "seed": seed, "stop_at_step": stop}
        own = {"training": training, "logging": {"output_dir": str(run)}}
        train(load_config(tiny_layer(), text_layer(tmp_path), own))

    launch(seed=0, stop=2)
    first = read_json(absolute(run / "frozen/0/manifest.json"))["crc32"]
    recorded = find_checkpoint(shutil.copytree(run, tmp_path / "copy")).meta.get("frozen_crc32")
    (run / "checkpoint").rename(aside)
    launch(seed=1, stop=1)
    shutil.copytree(aside / "2", run / "checkpoint/2")
    for path in (run, run / "checkpoint/2"):
        with pytest.raises(InputError, match=r"checkpoint/2 was not saved with .*run/frozen/0"):
            find_checkpoint(path)
    assert find_checkpoint(run, 1).step == 1
    assert recorded == first
