"""Keys that have no effect, always or with the other settings. Commands list those that are set."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from ultrajax.config import (
    dataset,
    dataset_sources,
    dragon,
    dragon_connectors,
    dragon_initialization,
    dragon_low_bit,
    dragon_memories,
    generation,
    logging,
    methods,
    optimizer,
    parallel,
    pipeline,
    routing,
    tasks,
    tokenizer,
    wgpu,
)
from ultrajax.config.architecture import ArchitectureConfig
from ultrajax.config.base import Section
from ultrajax.config.mamba import MambaConfig
from ultrajax.config.mamba_mixer import LINEAR_ATTENTION, MAMBA1, MAMBA2, MAMBA3, OWN_KEYS
from ultrajax.config.model import has_mixer
from ultrajax.config.root import Config
from ultrajax.config.rope import SCALING_KEYS, RopeScalingConfig
from ultrajax.config.switched import Switched
from ultrajax.config.training import TrainingConfig
from ultrajax.config.transfer import InitTransferConfig
from ultrajax.config.transformer import TransformerConfig


class Idle(NamedTuple):
    """Keys or tables, as dotted paths from a section, that are unused `when` this holds of it."""

    keys: str | Callable[[Any], Iterable[str]]  # separated by spaces, or from the section
    when: Callable[[Any], Any] = lambda _: True


def _all(section: Section) -> Iterable[str]:
    return type(section).model_fields


def _changed(section: Section) -> Iterable[str]:
    return (key for key, value in section if value != type(section).model_fields[key].default)


def _all_but_the_switch(section: Section) -> Iterable[str]:
    return type(section).model_fields.keys() - {"enabled"}


def _of_other_mixers(model: Any) -> Iterable[str]:
    own = OWN_KEYS.get(model.memory_system, ())
    return (f"mamba.{key}" for keys in OWN_KEYS.values() for key in keys if key not in own)


def _of_transformer_layers(_: Section) -> Iterable[str]:
    shared = {"n_layer", "n_embd", "dropout", "norm_eps", "tie_word_embeddings", "layers"}
    shared |= {"norm_placement", "embedding_scale", "residual_scale", "logit_divisor", "logit_cap"}
    shared.add("gated_delta")
    return TransformerConfig.model_fields.keys() - ArchitectureConfig.model_fields.keys() - shared


def _of_other_scalings(scaling: RopeScalingConfig) -> Iterable[str]:
    return set(_all(scaling)) - {"rope_type", "factor", *SCALING_KEYS[scaling.rope_type]}


def _of_other_sources(source: dataset_sources.SourceConfig) -> Iterable[str]:
    return dataset_sources.SourceConfig.model_fields.keys() - {"type", *source.used_keys}


def _of_whole_files(data: Any) -> Iterator[str]:
    for prefix, source in data.all_sources().items():
        is_text = isinstance(source, dataset_sources.LocalTextConfig)
        if is_text and dataset.document_unit(source, data.tokenizer) == "file":
            yield from (prefix + key for key in ("append_eos", "max_records", "skip_bad_records"))


def _of_plain_documents(config: Config) -> Iterator[str]:
    for prefix in config.dataset.all_sources():
        yield from (f"dataset.{prefix}{key}" for key in ("append_eos", "text_fields"))
        if config.training.task.type == "grpo":
            yield f"dataset.{prefix}long_conversations"


def _rate_schedules(training: TrainingConfig) -> Iterable[str]:
    return (f"module_lr_scales[{i}].schedule" for i in range(len(training.module_lr_scales)))


def _only_mixers(model: MambaConfig) -> bool:
    return not any(one.mixer == "attention" or one.feed_forward for one in model.kinds_of_layer())


def _only_experts(moe: routing.MoeConfig) -> bool:
    return moe.enabled and moe.every == 1 and not (moe.shared_intermediate_size or moe.dense_layers)


def _takes_weight_format(quant: dragon_low_bit.QuantConfig) -> bool:
    sets_encoder = "encoder" in quant.target_modules and quant.encoder_mode == quant.weight_format
    return sets_encoder or "decoder_y" in quant.target_modules


def _derives_accumulation(training: TrainingConfig) -> bool:
    rows = training.batch_size * training.gradient_accumulation_steps
    return bool(training.target_effective_batch_size or training.rows_per_step not in (None, rows))


# Accepted only so that burn_dragon's files load as they are.
NEVER_USED: dict[type[Section], str] = {
    TrainingConfig: "fast_train",
    methods.GdpoConfig: "policy_clip_range",
    dragon_connectors.BlockAttentionResidualConfig: "cache_block_summaries two_phase_compute",
    parallel.DataParallelConfig: "backend find_unused_parameters gradient_as_bucket_view",
    parallel.TensorParallelConfig: "sequence_parallel",
    parallel.ParallelCheckpointConfig: "format",
    pipeline.PipelineCacheConfig: "enabled policy max_inflight_microbatches reuse_across_backward",
    wgpu.AutotuneConfig: "probe_steps",
    wgpu.WgpuTrainingConfig: "fused_core_recurrent fused_core_rollout",
    wgpu.WgpuConfig: "backend tasks_max memory inference",
}

_MIXER = [
    Idle("kernels.selective_scan", lambda m: m.memory_system != MAMBA1),
    Idle("kernels.ssd", lambda m: m.memory_system not in (MAMBA2, MAMBA3)),
    Idle(
        "kernels.causal_conv",
        lambda m: m.memory_system not in (MAMBA1, MAMBA2) and not has_mixer(m, "gated_delta"),
    ),
    Idle("mamba", lambda m: m.memory_system == LINEAR_ATTENTION),
    Idle("mamba.mimo_rank"),
    Idle("mamba.expand", lambda m: m.mamba.d_inner),
    Idle(_of_other_mixers),
]

# An entry holds for its section's subclasses too.
IDLE: dict[type[Section], list[Idle]] = {
    Config: [
        Idle("optimizer.muon.split_decoder_heads", lambda c: c.model.architecture != "dragon"),
        Idle(
            "model.rho.carry_across_tbptt model.rho.detach_between_windows",
            lambda c: not c.training.tbptt_chunk_size,
        ),
        Idle("optimizer.lr_schedule.num_iters", lambda c: c.training.epochs is not None),
        Idle("optimizer.weight_decay_final", lambda c: c.training.continuous),
        Idle(
            "training.context_strategy training.sample_interval_iters",
            lambda c: c.generation.prompt is None,
        ),
        Idle(_of_plain_documents, lambda c: c.training.task.type in tasks.RECORD_TASKS),
        Idle("model.dropout", lambda c: c.training.task.type in tasks.RECORD_TASKS),
        Idle("run_layout", lambda c: c.logging.output_dir or c.training.resume_run_dir),
        Idle(
            "logging.output_dir",
            lambda c: c.training.resume_run_dir not in (None, c.logging.output_dir),
        ),
    ],
    Switched: [Idle(_changed, lambda s: not s.enabled)],
    # Data
    dataset.Dataset: [
        Idle("validation.weight"),
        Idle(
            lambda d: (f"validation_sets[{i}].source.weight" for i in range(len(d.validation_sets)))
        ),
        Idle("tokenizer", lambda d: d.type == "dummy"),
        Idle("allow_dropped_parts", lambda d: not d.has_conversations()),
        Idle(
            "train_split_ratio split_by split_seed num_workers",
            lambda d: d.validation is None and isinstance(d, dataset.WITH_OWN_TOKENS),
        ),
        Idle(
            "epoch_rows",
            lambda d: d.type != "mix" and (d.streaming is False or "streaming" not in d.used_keys),
        ),
        Idle("split_seed", lambda d: d.split_by == "tail"),
        Idle(_of_whole_files),
    ],
    dataset_sources.SourceConfig: [Idle(_of_other_sources)],
    dataset_sources.RecordsConfig: [
        Idle("append_eos documents", lambda s: s.chat),
        Idle("chat_fields long_conversations", lambda s: not s.chat),
        Idle(
            "text_fields field_separator template", lambda s: s.chat or s.sequence_field is not None
        ),
        Idle("field_separator", lambda s: s.template is not None or len(s.text_fields) == 1),
    ],
    dataset_sources.HuggingFaceConfig: [Idle("auto_discover_train_files", lambda s: s.train_files)],
    dataset_sources.NamedCorpusConfig: [Idle("subset", lambda s: s.type == "pile-unc")],
    tokenizer.TokenizerSection: [Idle("vocab_path", lambda t: t.type not in ("char", "rust_bpe"))],
    tokenizer.RustBpeConfig: [Idle("reserve_eos", lambda t: t.eos_id is not None)],
    # Training
    TrainingConfig: [
        Idle("max_iters max_tokens max_flops", lambda t: t.continuous),
        Idle(_rate_schedules, lambda t: t.continuous),
        Idle("max_iters", lambda t: t.epochs or t.max_tokens or t.max_flops),
        Idle("harness", lambda t: not t.harness.tasks),
        Idle("gradient_accumulation_steps", _derives_accumulation),
        Idle("eval_frequency", lambda t: t.eval_interval_iters and t.sample_interval_iters),
        Idle("amp_warmup_steps", lambda t: t.precision == "float32"),
        Idle("gdpo.group_size gdpo.reward", lambda t: t.task.type == "grpo"),
        Idle("task.scale_rewards", lambda t: t.task.type == "grpo" and t.gdpo.enabled),
    ],
    tasks.DpoConfig: [Idle("margin", lambda t: t.loss != "simpo")],
    tasks.GrpoConfig: [
        Idle("answer_field", lambda t: not t.rewards_needing_answers),
        Idle("format_pattern", lambda t: "format" not in t.rewards),
    ],
    InitTransferConfig: [
        Idle("decoder_blend_alpha", lambda t: t.preserve_fresh_decoder),
        Idle("norm_blend_alpha", lambda t: t.preserve_fresh_norm),
    ],
    methods.ContinualBackpropConfig: [Idle("lr_coupling_power", lambda c: c.lr_coupling == "none")],
    optimizer.OptimizerConfig: [
        Idle(
            "learning_rate",
            lambda o: o.lr_schedule and o.lr_schedule.initial_lr not in (None, o.learning_rate),
        ),
        Idle("schedule_mode", lambda o: o.lr_schedule),
        Idle("muon", lambda o: o.name != "muon_hybrid_exp"),
        Idle("weight_decay weight_decay_final beta1 beta2 eps", lambda o: o.is_custom),
        Idle(
            "cautious_decay", lambda o: o.is_custom or not (o.weight_decay or o.weight_decay_final)
        ),
    ],
    # Transformers and Mamba
    TransformerConfig: [
        Idle("kernels.dragon"),
        Idle("kernels.experts", lambda m: not m.moe.enabled),
        Idle("kernels.mlp", lambda m: m.activation.endswith("glu") or _only_experts(m.moe)),
        Idle(
            "kernels.swiglu", lambda m: m.activation != "swiglu" or m.bias or _only_experts(m.moe)
        ),
        Idle("kernels.selective_scan kernels.ssd", lambda m: m.architecture == "transformer"),
        Idle(
            "kernels.causal_conv",
            lambda m: m.architecture == "transformer" and not has_mixer(m, "gated_delta"),
        ),
        Idle("gated_delta kernels.gated_delta", lambda m: not has_mixer(m, "gated_delta")),
        Idle(
            "n_head n_kv_head head_dim rope_theta rope_scaling rope_fraction qkv_bias qk_norm "
            "mla attention_gate attention_scale attention_dropout sliding_window kernels.attention",
            lambda m: not has_mixer(m, "attention"),
        ),
        Idle("rope_theta rope_scaling rope_fraction", lambda m: m.position != "rope"),
    ],
    routing.MoeConfig: [
        Idle(_all_but_the_switch, lambda r: not r.enabled),
        Idle("gate_shared", lambda r: not r.shared_intermediate_size),
        Idle("bias_update_rate", lambda r: not r.choice_bias),
        Idle("n_group topk_group", lambda r: r.topk_group == r.n_group),
    ],
    RopeScalingConfig: [Idle(_of_other_scalings)],
    routing.DreConfig: [
        Idle(_all_but_the_switch, lambda r: not r.enabled),
        Idle("warmup_steps burst", lambda r: r.force),
    ],
    MambaConfig: [
        *_MIXER,
        Idle("kernels.attention kernels.swiglu kernels.mlp kernels.experts", _only_mixers),
        Idle(_of_transformer_layers, _only_mixers),
    ],
    # Dragon
    dragon.DragonConfig: [
        *_MIXER,
        Idle("kernels.attention kernels.swiglu kernels.mlp kernels.experts kernels.rms_norm"),
        Idle("kernels.gated_delta"),
        Idle(
            "block_size rotary_embedding alibi_slopes rho.precision rho.compression "
            "rho.stats_monitoring",
            lambda m: m.memory_system != LINEAR_ATTENTION,
        ),
        Idle("block_size", lambda m: m.dense_scores),
        Idle("alibi_slopes", lambda m: m.rotary_embedding != "alibi"),
        Idle("relu_threshold", lambda m: m.initialization.firing_targets.kind != "disabled"),
    ],
    dragon.NormalizationConfig: [
        Idle("alpha_init", lambda n: n.kind in ("layer_norm", "rms_norm")),
        Idle("eps", lambda n: n.kind not in ("layer_norm", "rms_norm")),
        Idle("shift_init", lambda n: n.kind != "derf"),
    ],
    dragon_connectors.HyperConnectionsConfig: [
        Idle("mhc_iters mhc_tau dropout", lambda c: not c.add_branch_out_to_residual),
        Idle(_all, lambda c: c.num_streams == c.num_views == 1),
    ],
    dragon_initialization.InitializationConfig: [
        Idle("simple_normal_std", lambda i: i.kind != "simple_normal"),
        Idle(
            "neuron_gains.log_sigma neuron_gains.max_gain", lambda i: i.neuron_gains.kind == "iid"
        ),
        Idle("topology_prior", lambda i: i.topology_prior.kind == "iid"),
    ],
    dragon_initialization.FiringTargetsConfig: [
        Idle("x_target y_target", lambda f: f.kind != "gaussian_estimate"),
        Idle("x_threshold y_threshold", lambda f: f.kind != "explicit_thresholds"),
    ],
    dragon_low_bit.QuantConfig: [
        Idle(_all, lambda q: not q.enable),
        Idle("training_mode saved_activations", lambda q: q.strict_bitnet_reference),
        Idle("saved_activations.format", lambda q: q.saved_activations.mode == "disabled"),
        Idle("decoder_x_mode", lambda q: "decoder_x" not in q.target_modules),
        Idle("encoder_mode", lambda q: "encoder" not in q.target_modules),
        Idle("weight_format", lambda q: not _takes_weight_format(q)),
    ],
    dragon_low_bit.RhoConfig: [
        Idle("compression_interval", lambda r: r.compression == "none"),
        Idle("precision", lambda r: r.compression != "none"),
    ],
    dragon_memories.SummaryMemoryConfig: [
        Idle("surprise_gate_sharpness", lambda s: not s.surprise_gate_threshold)
    ],
    # Devices, sampling and logging
    parallel.ParallelConfig: [
        Idle("data.size", lambda p: p.mode == "auto"),
        Idle("fsdp", lambda p: p.mode != "auto" and not p.fsdp.enabled),
        Idle("tensor.partition", lambda p: p.tensor.size == 1),
    ],
    pipeline.PipelineConfig: [
        Idle(_all, lambda p: not p.enabled),
        Idle("cache", lambda p: not p.sends_summaries),
    ],
    wgpu.AutotuneConfig: [Idle(_all, lambda a: not a.enabled)],
    generation.GenerationConfig: [Idle("max_chars", lambda g: g.output_format == "token_ids")],
    generation.OtherTokenizer: [Idle(_all, lambda t: t.source == "dataset")],
    logging.LoggingConfig: [
        Idle("wandb", lambda log: not log.wandb.enabled),
        Idle("mlflow", lambda log: not log.mlflow.enabled),
    ],
}


def unused_keys(section: Section) -> Iterator[str]:
    """Dotted paths from `section` to each key or table in it that has no effect, set or not."""
    for prefix, inner in _walk(section, ""):
        for kind in type(inner).__mro__:
            for keys, when in [Idle(NEVER_USED.get(kind, "")), *IDLE.get(kind, ())]:
                if when(inner):
                    found = keys.split() if isinstance(keys, str) else keys(inner)
                    yield from (prefix + key for key in found)


def idle_keys(config: Section) -> list[str]:
    """The keys that were set to other than their default, yet have no effect."""
    unused = tuple(f"{key}." for key in unused_keys(config))
    return [
        prefix + key
        for prefix, section in _walk(config, "")
        for key in type(section).model_fields
        if f"{prefix}{key}.".startswith(unused) and _is_chosen(section, key)
    ]


def _is_chosen(section: Section, key: str) -> bool:
    # A stored config spells out every default, which deserves no notice.
    value, field = getattr(section, key), type(section).model_fields[key]
    if key not in section.model_fields_set or isinstance(value, Section):
        return False
    return bool(value != field.get_default(call_default_factory=True, validated_data=dict(section)))


def _walk(value: Any, prefix: str) -> Iterator[tuple[str, Section]]:
    if isinstance(value, Section):
        yield prefix, value
        for key, item in value:
            yield from _walk(item, f"{prefix}{key}.")
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _walk(item, f"{prefix[:-1]}[{index}].")
