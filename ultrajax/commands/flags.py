"""ULTRATHINK's command-line flags, each a short name for one or two config keys."""

import argparse
import dataclasses
import logging
import os
from collections.abc import Callable
from typing import Any

from ultrajax.errors import InputError

logger = logging.getLogger(__name__)

_TIKTOKEN = ("gpt2", "r50k_base", "p50k_base", "p50k_edit", "cl100k_base", "o200k_base")
_EXPERT_POOLS = [f"num_{pool}_experts" for pool in ("knowledge", "skill", "meta", "safety")]
_UNSUPPORTED = (
    "enable_multimodal",
    "enable_constitutional",
    "enable_rlhf",
    "use_synthetic_data",
    "deepspeed",
)


@dataclasses.dataclass(frozen=True)
class Flag:
    key: str
    read: Callable[[str], Any] | None = None  # None for a switch
    switched: Any = True
    note: str = ""


def count_or_none(text: str) -> int | None:
    return int(text) or None


def number_or_none(text: str) -> float | None:
    return float(text) or None


def _paths(text: str) -> str | list[str]:
    is_list = "," in text and not os.path.exists(text)
    if not is_list:
        return text
    parts: list[str] = []
    for part in text.split(","):
        # A signed query may hold commas. Its second half must not become a path, and be shown.
        if parts and "://" in parts[-1] and "?" in parts[-1] and "://" not in part and "=" in part:
            parts[-1] += f",{part}"
        else:
            parts.append(part)
    return [part.strip() for part in parts if part.strip()]


def _mix(text: str) -> list[dict[str, Any]]:
    entries = []
    for entry in filter(str.strip, text.split(",")):
        name, _, weight = entry.partition(":")
        try:
            entries.append({"type": name.strip(), "weight": float(weight)})
        except ValueError:
            raise argparse.ArgumentTypeError(f"{entry!r} is not NAME:WEIGHT") from None
    return entries


def _tokenizer(name: str) -> dict[str, str]:
    if name in _TIKTOKEN:
        return {"type": "tiktoken", "encoding": name}
    return {"type": "hugging_face", "name": name}


def _forced_path(name: str) -> str:
    dense = ("standard", "expert", "deep", "ultra_deep")
    if name not in ("fast", *dense):
        raise argparse.ArgumentTypeError(f"{name!r} is not one of fast, {', '.join(dense)}")
    return "none" if name == "fast" else "all"


def stage_above_zero(text: str) -> bool:
    return int(text) > 0


FLAGS = {
    "dataset": Flag("dataset.type", str),
    "dataset_subset": Flag("dataset.subset", str),
    "streaming": Flag("dataset.streaming"),
    "data_path": Flag("dataset.path", _paths, note="files, globs or URLs, with commas between"),
    "text_column": Flag("dataset.text_fields", lambda name: [name]),
    "mix_datasets": Flag("dataset.mix", _mix, note="NAME:WEIGHT,..."),
    "train_samples": Flag("dataset.train_samples", int),
    "val_samples": Flag("dataset.val_samples", int),
    "max_samples": Flag("dataset.max_records", int),
    "num_workers": Flag("dataset.num_workers", count_or_none),
    "tokenizer_name": Flag("dataset.tokenizer", _tokenizer, note="an encoding, Hub id or folder"),
    "vocab_size": Flag("model.vocab_size", int),
    "hidden_size": Flag("model.n_embd", int),
    "num_layers": Flag("model.n_layer", int),
    "num_heads": Flag("model.n_head", int),
    "num_kv_heads": Flag("model.n_kv_head", int),
    "intermediate_size": Flag("model.intermediate_size", int),
    "activation": Flag("model.activation", str),
    "dropout": Flag("model.dropout", float),
    "attention_dropout": Flag("model.attention_dropout", float),
    "use_flash_attention": Flag("model.fused_kernels"),
    "enable_dre": Flag("model.dre.enabled"),
    "dre_warmup_steps": Flag("model.dre.warmup_steps", int),
    "dre_force_path": Flag("model.dre.force", _forced_path, note="fast is none, others are all"),
    "enable_moe": Flag("model.moe.enabled"),
    "moe_top_k": Flag("model.moe.top_k", int),
    "expert_capacity": Flag("model.moe.capacity_factor", float),
    **{pool: Flag("model.moe.num_experts", int, note="these add up") for pool in _EXPERT_POOLS},
    "load_balance_weight": Flag("model.moe.load_balance_weight", float),
    "z_loss_weight": Flag("model.moe.z_loss_weight", float),
    "importance_weight": Flag("model.moe.importance_weight", float),
    "max_seq_length": Flag("training.block_size", int),
    "batch_size": Flag("training.batch_size", int),
    "gradient_accumulation_steps": Flag("training.gradient_accumulation_steps", int),
    "num_epochs": Flag("training.epochs", int),
    "max_steps": Flag("training.max_iters", int, note="replaces the epochs"),
    "continuous": Flag("training.continuous"),
    "seed": Flag("training.seed", int),
    "use_amp": Flag("training.precision", switched="auto"),
    "no_amp": Flag("training.precision", switched="float32"),
    "amp_warmup_steps": Flag("training.amp_warmup_steps", int),
    "gradient_checkpointing": Flag("training.recompute", switched="full"),
    "eval_frequency": Flag("training.eval_frequency", int, note="in epochs"),
    "perf_log_interval": Flag("training.log_frequency", int),
    "resume_checkpoint": Flag("training.resume_run_dir", str),
    "init_from_model_dir": Flag("training.init_checkpoint_path", str),
    "learning_rate": Flag("optimizer.learning_rate", float),
    "weight_decay": Flag("optimizer.weight_decay", float),
    "warmup_steps": Flag("optimizer.lr_schedule.warmup_steps", count_or_none, note="0 is none"),
    "gradient_clipping": Flag("optimizer.grad_clip_norm", number_or_none, note="0 is none"),
    "adam_beta1": Flag("optimizer.beta1", float),
    "adam_beta2": Flag("optimizer.beta2", float),
    "data_parallel_size": Flag("parallel.data.size", int),
    "tensor_parallel_size": Flag("parallel.tensor.size", int),
    "pipeline_parallel_size": Flag("parallel.pipeline.stage_count", int),
    "zero_stage": Flag("parallel.fsdp.enabled", stage_above_zero, note="true above 0"),
    "output_dir": Flag("logging.output_dir", str),
    "run_name": Flag("logging.run_name", str),
    "use_wandb": Flag("logging.wandb.enabled"),
    "use_mlflow": Flag("logging.mlflow.enabled"),
    "mlflow_tracking_uri": Flag("logging.mlflow.tracking_uri", str),
    "mlflow_experiment": Flag("logging.mlflow.experiment", str),
}

DEFAULTS = {
    "dataset": {"tokenizer": _tokenizer("gpt2")},
    "model": {"architecture": "transformer"},
    "training": {
        "block_size": 512,
        "batch_size": 4,
        "gradient_accumulation_steps": 4,
        "epochs": 3,
        "log_frequency": 1,
    },
    "optimizer": {
        "learning_rate": 3e-5,
        "weight_decay": 0.01,
        "grad_clip_norm": 1.0,
        "lr_schedule": {"type": "linear", "final_lr": 0.0, "warmup_steps": "auto"},
    },
    "logging": {"run_name": "ultrathink_training"},
}
"""What a run made of flags alone has for the keys that it does not set."""


class _Record(argparse.Action):
    """Keeps the flags in the order given, so that the last of two for one key wins."""

    def __call__(self, _: Any, args: argparse.Namespace, value: Any, option: Any = None) -> None:
        if self.dest in _UNSUPPORTED:
            raise InputError(f"{option} is not supported: ultrajax trains text models in JAX.")
        earlier = {name: given for name, given in args.flags.items() if name != self.dest}
        args.flags = earlier | {self.dest: self.const if self.nargs == 0 else value}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(flags={})
    group = parser.add_argument_group("ULTRATHINK's flags, and the keys that they set")
    for name, flag in FLAGS.items():
        options: dict[str, Any] = {"type": flag.read, "metavar": "X"}
        description = f"{flag.key} ({flag.note})" if flag.note else flag.key
        if flag.read is None:
            options = {"nargs": 0, "const": flag.switched}
            description += f" = {str(flag.switched).lower()}"
        group.add_argument(
            f"--{name}", action=_Record, default=argparse.SUPPRESS, help=description, **options
        )
    for name in _UNSUPPORTED:
        group.add_argument(f"--{name}", action=_Record, nargs="?", help=argparse.SUPPRESS)


def keys_of(flags: dict[str, Any], *, alone: bool) -> dict[str, Any]:
    """Dotted key -> value. `alone` says that no config file lies beneath the flags."""
    keys = {FLAGS[name].key: value for name, value in flags.items()}
    if "mix_datasets" in flags:
        keys["dataset.type"] = "mix"
        if any(entry["type"] == "custom" for entry in flags["mix_datasets"]):
            own = {key: keys.pop(f"dataset.{key}", None) for key in ("path", "text_fields")}
            keys["dataset.mix"] = [
                entry | own if entry["type"] == "custom" else entry for entry in keys["dataset.mix"]
            ]
    elif alone:
        keys.setdefault("dataset.type", "custom" if "data_path" in flags else "wikitext")
    if "max_steps" in flags:
        if "num_epochs" in flags:
            logger.info("--max_steps sets the run's length, so --num_epochs has no effect.")
        keys["training.epochs"] = None
    if pools := [flags[pool] for pool in _EXPERT_POOLS if pool in flags]:
        keys["model.moe.num_experts"] = sum(pools)
    if (stages := flags.get("pipeline_parallel_size", 1)) > 1:
        keys |= {"parallel.pipeline.enabled": True, "parallel.pipeline.microbatches": stages}
    if "resume_checkpoint" in flags:
        keys["training.launch_mode"] = "resume_exact_run"
    elif "init_from_model_dir" in flags and "output_dir" not in flags:
        keys["training.launch_mode"] = "init_from_checkpoint"
    return keys
