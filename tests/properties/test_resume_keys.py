"""Any key that changes on a resume takes effect or is refused, and the record says which."""

import json
import shutil
import sys

from tests.schema_keys import leaf_keys
from tests.training.runs import by_name, config_in
from ultrajax import InputError, train
from ultrajax.config import Config, changed_keys, idle_keys, schema
from ultrajax.config.base import Section
from ultrajax.config.loading import revised
from ultrajax.config.overrides import override_layers
from ultrajax.runs.launch import resolve_launch
from ultrajax.runs.layout import read_config, read_info
from ultrajax.runs.resume import check_resume
from ultrajax.training.fitting import Fitter
from ultrajax.training.trainer import available_devices

VALUES = {bool: [True, False], int: [1, 2, 8, 50], float: [0.5, 0.001, 2.0], str: ["other"]}
# Code that compares, checks or copies the config, and so does not put a key to use.
BOOKKEEPING = ("ultrajax.runs.resume", "ultrajax.runs.migrations", "pydantic", "tests")
CHECKS = ("broken_", "_broken_", "idle_", "_given", "given", "_is_chosen", "_walk")
# These act on every launch, but only beside something that this test's resume lacks.
NEEDS_MORE = {
    "logging.run_name": "a tracker",
    "parallel.fsdp.mixed_precision": "several devices",
    "parallel.fsdp.reshard_after_forward": "several devices",
    "training.fuse_micro_batches": "an accelerator",
    "training.resume_checkpoint_epoch": "a launch by name",
    "training.resume_run_dir": "a launch by name",
}


def keys_read_during(launch, patch):
    """(section's class, key) of each key that the product looks at."""
    seen = set()

    def spy(section, key):
        frame = sys._getframe(1)
        callers = [frame.f_code.co_name, frame.f_back.f_code.co_name]
        is_check = any(name.startswith(CHECKS) for name in callers)
        if not is_check and not frame.f_globals["__name__"].startswith(BOOKKEEPING):
            seen.add((type(section), key))
        return object.__getattribute__(section, key)

    with patch.context() as spying:
        spying.setattr(Section, "__getattribute__", spy, raising=False)
        launch()
    return seen


def changes_of(config, tables):
    """For every key of the schema that can change alone: the key, and `config` so changed."""
    before = config.to_dict()
    for key, types in leaf_keys():
        values = schema.choices(types) + [v for kind in types for v in VALUES.get(kind, [])]
        for value in values if key.startswith(tables) and "[]" not in key else []:
            try:
                changed = revised(config, *override_layers({key: value}, [Config]))
            except InputError:
                continue
            if key in changed_keys(before, changed.to_dict()):
                yield key, changed
                break


def owner(config, key):
    *tables, name = key.split(".")
    for table in tables:
        config = getattr(config, table)
    return config, name


def test_a_changed_key_is_used_or_refused(tmp_path, monkeypatch):
    base = train(config_in(tmp_path, "base", {"training.stop_at_step": 1})).run_dir
    keys = {"training.init_checkpoint_path": str(base), "generation.prompt": "to"}
    keys |= {"generation.max_tokens": 1, "training.stop_at_step": 2}
    run = train(config_in(tmp_path, "run", keys)).run_dir
    same_command = config_in(tmp_path, "run", keys | {"training.stop_at_step": 4})
    copy = shutil.copytree(run, tmp_path / "copy")
    resumed = revised(same_command, {"logging": {"output_dir": str(copy)}})
    used = keys_read_during(lambda: train(resumed), monkeypatch)
    assert json.loads((copy / "config.json").read_text()) == resumed.to_dict()

    launch, identity = resolve_launch(same_command), read_info(run)["identity"]
    named = config_in(tmp_path, "run", by_name(run) | {"generation": same_command.generation})
    stored, outcomes, ignored = read_config(run).to_dict(), {}, set()
    for config, tables in ((same_command, ""), (named, ("optimizer.", "training."))):
        for key, changed in changes_of(config, tables):
            try:
                check_resume(launch, changed, identity)
                fitter = Fitter(available_devices(changed.parallel), None, 32, 1000)
                if key.startswith(("training.", "wgpu.")):  # the fitter may adjust these
                    program = fitter.program(changed, launch.resume)
                    check_resume(launch, changed, {"rows_per_step": program.rows_per_step})
                    changed_back = getattr(*owner(program.config, key)) != getattr(
                        *owner(changed, key)
                    )
                    assert not changed_back or key in idle_keys(changed), key
            except InputError:
                outcomes.setdefault(key, "refused")
                continue
            outcomes[key] = "accepted"
            section, name = owner(changed, key)
            is_default = getattr(section, name) == type(section).model_fields[name].default
            if not ((type(section), name) in used or key in idle_keys(changed) or is_default):
                ignored.add(key)
    assert sorted(ignored - NEEDS_MORE.keys()) == []
    assert read_config(run).to_dict() == stored
    assert outcomes["training.init_checkpoint_path"] == outcomes["model.n_layer"] == "refused"
    assert outcomes["optimizer.eps"] == outcomes["training.log_frequency"] == "accepted"
    assert len(outcomes) > 100
