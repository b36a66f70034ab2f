"""Which changes a resume refuses, and which it accepts."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from etils import epath

from ultrajax.config import Config, changed_keys
from ultrajax.config.optimizer import GIVEN
from ultrajax.errors import InputError
from ultrajax.runs.files import absolute
from ultrajax.runs.layout import CHECKPOINTS, read_config, read_info
from ultrajax.runs.lookup import CheckpointRef

if TYPE_CHECKING:
    from ultrajax.runs.launch import Launch

# Each entry stands for a key and for everything under it.
_FIXED = (
    "model",
    "dataset",
    "training.seed",
    "training.frozen",
    "training.block_size",
    "training.isolate_documents",
    "training.min_logical_block_size",
    "training.sequence_kernel_override",
    "training.tbptt_chunk_size",
    "training.tbptt_persist_across_steps",
    "training.continual_backprop.enabled",
    "training.gdpo.enabled",
    "training.task.type",
    "training.task.loss",
    "training.task.group_size",
    "training.task.max_completion_tokens",
)
# Exceptions to _FIXED: speed, validation, and locations whose contents the fingerprints cover.
_FREE = (
    "model.kernels",
    "model.fused_kernels",
    "model.scan_layers",
    "dataset.cache_dir",
    "dataset.max_cache_gb",
    "dataset.encoding",
    "dataset.skip_bad_records",
    "dataset.validation.skip_bad_records",
    "dataset.num_workers",
    "dataset.val_samples",
    "dataset.validation_sets",
    "dataset.path",
    "dataset.url",
    "dataset.tokenizer.vocab_path",
    "dataset.tokenizer.name",
    "dataset.tokenizer.path",
    "dataset.chat_template",
    "training.task.teacher",
    "training.task.rollout_rows",
)
# Runs of a sweep differ in these, and must not continue one another by accident.
_ONLY_BY_NAME = (
    "optimizer",
    "training.module_lr_scales",
    "training.continual_backprop",
    "training.gdpo",
    "training.task",
)
# These say how to launch, so their change is no news.
_LAUNCH = ("training.launch_mode", "training.resume_run_dir", "training.resume_checkpoint_epoch")
# These gave the run its first weights. A resume may leave them out, or repeat them.
_INIT = (
    "training.init_checkpoint_path",
    "training.init_checkpoint_epoch",
    "training.init_transfer",
)
_BRANCH = "training.branch_from"  # likewise
_AUTOTUNE = "wgpu.training.startup_autotune"
_NUM_ITERS = "optimizer.lr_schedule.num_iters"
_IDENTITY_FAULTS = {
    "tokenizer": "dataset.tokenizer: its vocabulary differs from the run's",
    "data": "dataset: its contents differ from those that the run was trained on",
    "stage_data": "training.stages: the contents of a stage's data differ from the run's",
    "teacher": "training.task.teacher: the run learned from ({old}), and this is ({new})",
    "optimizer": "optimizer: its state has the fields {new}, and the run's has {old}",
    "rows_per_step": (
        "rows per step (training.rows_per_step, or training.batch_size x data replicas x "
        "training.gradient_accumulation_steps): {old} -> {new}"
    ),
}


def check_resume(
    launch: Launch,
    config: Config,
    identity: Mapping[str, Any],
    continues_data: Callable[[str], bool] = lambda _: False,
) -> None:
    """Raises InputError, naming each key, if `config` does not continue the resumed run.

    `identity` is compared with the one that `open_run` stored. `continues_data` may accept another
    fingerprint of the data. `open_run` logs the accepted changes, so that they reach training.log.
    """
    if launch.resume is None:
        return
    run = launch.resume.run
    changes = config_changes(launch, config)
    fixed = [key for key in changes if _is_under(key, _FIXED) and not _is_under(key, _FREE)]
    before = read_config(run)
    if "optimizer.name" in changes and (config.optimizer.is_custom or before.optimizer.is_custom):
        fixed.append("optimizer.name")  # We cannot tell what the state of one means to the other.
        if before.optimizer.name == GIVEN:
            changes["optimizer.name"] += " (the run needs ultrajax.train's `optimizer` again)"
    by_name = [
        key
        for key in changes
        if _is_under(key, _ONLY_BY_NAME) and key not in fixed and not _is_under(key, _FREE)
    ]
    if config.training.launch_mode == "resume_exact_run" or launch.branches:
        by_name = []
    if _NUM_ITERS in by_name and _pins_schedule(before, config, launch.resume):
        by_name.remove(_NUM_ITERS)
    faults = [changes[key] for key in fixed + by_name]
    if config.training.task.needs_reference > before.training.task.needs_reference and not fixed:
        faults.append(f"{changes['training.task.kl']}, but the run has kept no reference model")
    faults += _too_late(changes, before, config, launch.resume.step)
    faults += _changed_stages(before, config, launch.resume.step)
    faults += _changed_start(run, config) + _changed_parent(launch, config)
    stored = read_info(run).get("identity", {})
    ours = json.loads(json.dumps(dict(identity)))
    begun = config.training.stage_at(launch.resume.step - 1)
    for one in (stored, ours):
        one["stage_data"] = one.get("stage_data", [])[:begun]
    if faults or "stage_data" not in identity:  # other stages have other data
        del ours["stage_data"]
    for name, new in ours.items():
        if stored.get(name, new) != new and not (name == "data" and continues_data(stored[name])):
            fault = _IDENTITY_FAULTS.get(name, name + ": {old} -> {new}")
            faults.append(fault.format(old=stored[name], new=new))
    if faults:
        advice = "Undo these changes, or start a new run in another logging.output_dir."
        if by_name:
            advice += (
                " To continue with another optimizer or task setting, set training.launch_mode = "
                "'resume_exact_run' and training.resume_run_dir."
            )
        listing = "".join(f"\n  {fault}" for fault in faults)
        if launch.branches:
            advice = (
                "A branch keeps these keys. Change its data, block_size or rows_per_step with an "
                f"entry of training.stages whose from_step is {launch.resume.step} or later."
            )
        verb = "branch from" if launch.branches else "resume"
        raise InputError(f"Cannot {verb} {run}, because these changed:{listing}\n{advice}")


def config_changes(launch: Launch, config: Config) -> dict[str, str]:
    """Dotted key -> "key: old -> new", for each key that differs from the resumed run's."""
    if launch.resume is None:
        return {}
    old, new = read_config(launch.resume.run).to_dict(), config.to_dict()
    return {
        key: f"{key}: {_shown(before)} -> {_shown(after)}"
        for key, (before, after) in changed_keys(old, new).items()
        if not _is_under(key, (*_LAUNCH, *_INIT, _BRANCH))
    }


def history(launch: Launch, config: Config) -> dict[str, Any]:
    """Entries of run.json that say how the run began, and which keys changed at which step."""
    if launch.resume is None:
        return {"started_from": _init_keys(config), "changes": []}
    run, step = launch.resume.run, launch.resume.step
    earlier = [
        entry | {"step": min(entry["step"], step)} for entry in read_info(run).get("changes", [])
    ]
    changes = list(config_changes(launch, config).values())
    latest = [{"step": step, "keys": changes}] if changes else []
    entries = {"started_from": _started_from(run), "changes": earlier + latest}
    if launch.branches:
        named = str(absolute(config.training.branch_from or ""))
        entries["branched_from"] = {"run": str(run), "step": step, "named": named}
    return entries


def _pins_schedule(before: Config, config: Config, checkpoint: CheckpointRef) -> bool:
    """Whether `num_iters` only says how long the schedule has been all along."""
    length = checkpoint.meta.get("total_steps", before.training.max_iters)
    old, new = (getattr(one.optimizer.lr_schedule, "num_iters", None) for one in (before, config))
    return old is None and new == length


def _too_late(changes: Mapping[str, str], before: Config, config: Config, step: int) -> list[str]:
    """The changes that could have acted only on steps that are done."""
    past = []
    if config.wgpu.training.startup_autotune.enabled:  # The run keeps the batch size that it has.
        past += [key for key in changes if _is_under(key, (_AUTOTUNE, "training.batch_size"))]
    warmups = before.training.amp_warmup_steps, config.training.amp_warmup_steps
    if max(warmups) <= step:
        past.append("training.amp_warmup_steps")
    if (traced := config.logging.profile_steps) and traced[1] <= step:
        past.append("logging.profile_steps")
    return [f"{changes[key]}, too late at step {step}" for key in past if key in changes]


def _changed_stages(before: Config, config: Config, step: int) -> list[str]:
    """A stage may come, change or go until its first step is done; its micro-batches always."""

    def begun(one: Config) -> list[dict[str, Any]]:
        stages = one.to_dict()["training"]["stages"][: one.training.stage_at(step - 1)]
        return [{k: v for k, v in stage.items() if v is not None} for stage in stages]

    absent: dict[str, Any] = {}
    pairs = itertools.zip_longest(begun(before), begun(config), fillvalue=absent)
    return [
        f"training.stages[{index}].{key}: {_shown(old)} -> {_shown(new)}, too late at step {step}"
        for index, pair in enumerate(pairs)
        for key, (old, new) in changed_keys(*pair).items()
        if key != "batch_size"
    ]


def _changed_parent(launch: Launch, config: Config) -> list[str]:
    named = config.training.branch_from
    if named is None or launch.branches or launch.resume is None:
        return []
    parent = read_info(launch.resume.run).get("branched_from")
    if parent:
        run = absolute(parent["run"])
        checkpoint = run / CHECKPOINTS / str(parent["step"])
        if absolute(named) in (absolute(parent["named"]), checkpoint):
            return []
    old = parent and parent["named"]
    return [f"{_BRANCH}: {_shown(old)} -> {_shown(named)}, but a branch needs a folder of its own"]


def _changed_start(run: epath.Path, config: Config) -> list[str]:
    if config.training.init_checkpoint_path is None:
        return []
    old, new = _started_from(run), _init_keys(config)
    return [
        f"{key}: {_shown(old.get(key))} -> {_shown(new.get(key))}, but a resumed run keeps the "
        "weights that it has"
        for key in old | new
        if not _means_the_same(key, old.get(key), new.get(key))
    ]


def _means_the_same(key: str, old: Any, new: Any) -> bool:
    is_path = key.endswith("_path") and old and new
    return old == new or bool(is_path and absolute(old) == absolute(new))


def _started_from(run: epath.Path) -> dict[str, Any]:
    """Only the config of its last launch tells, if the run has been stored in format 1 so far."""
    info = read_info(run)
    return info["started_from"] if "started_from" in info else _init_keys(read_config(run))


def _init_keys(config: Config) -> dict[str, Any]:
    """Those that are set."""
    values = {key: new for key, (_, new) in changed_keys({}, config.to_dict()).items()}
    return {key: new for key, new in values.items() if _is_under(key, _INIT) and new is not False}


def _is_under(key: str, prefixes: tuple[str, ...]) -> bool:
    return any(key == prefix or key.startswith(f"{prefix}.") for prefix in prefixes)


def _shown(value: Any) -> str:
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)
