"""Whole training steps of the transformer: float32 weights, bfloat16 compute, clipping, AdamW."""

from typing import Any

import ultrajax
from benchmarks.case import Case, Peer, step_case

GPT2: dict[str, Any] = {
    "activation": "gelu_tanh",
    "norm": "layer",
    "bias": True,
    "position": "learned",
    "rope_theta": None,
}
# PyTorch's fastest attention that uses no newer instructions than our side may.
PEER_ATTENTION = {None: "CUDNN", "sm80": "FLASH", "sm75": "EFFICIENT"}
# Every layer runs the same code, and the reference holds all of a row's scores at once.
CHECKED_LAYERS, CHECKED_LENGTH = 2, 8192


def against_torch(
    name: str,
    preset: str = "llama124m",
    *,
    card: str | None = None,
    batch: tuple[int, int] | None = None,
    float8: bool = False,
    torchao: bool = False,
    **model: Any,
) -> Case:
    """`preset` with other `model` keys and a `batch` of (rows, tokens), on both sides.

    `float8` is for our side, and `torchao` gives the peer that library's.
    """
    overrides = {f"model.{key}": value for key, value in model.items()}
    if float8:
        overrides["training.precision"] = "float8"
    if batch:
        overrides |= {"training.batch_size": batch[0], "training.block_size": batch[1]}
    config = ultrajax.load_config(preset, overrides=overrides)
    ours: Any = config.model
    training = config.training
    sizes = {
        "layers": ours.n_layer,
        "width": ours.n_embd,
        "heads": ours.n_head,
        "kv_heads": ours.n_kv_head,
        "head_size": ours.head_dim,
        "hidden": ours.intermediate_size,
        "qk_norm": ours.qk_norm,
        "gpt2": ours.position == "learned",
        "vocab_size": ours.vocab_size,
        # The peer takes all micro-batches at once, its fastest way.
        "rows": training.batch_size * training.gradient_accumulation_steps,
        "length": training.block_size,
        "attention": PEER_ATTENTION[card],
    }
    peer = Peer("torch.compile", function="benchmarks.peers.transformer:measure", arguments=sizes)
    if torchao:
        peer = Peer("torchao float8", function="benchmarks.peers.float8:measure", arguments=sizes)
    checked_with = {
        "model.n_layer": CHECKED_LAYERS,
        "training.block_size": min(training.block_size, CHECKED_LENGTH),
    }
    return step_case(
        name, peer, preset=preset, overrides=overrides, checked_with=checked_with, card=card
    )


def sized(layers: int, width: int, heads: int, kv_heads: int, hidden: int, vocab: int) -> Any:
    keys = "n_layer", "n_embd", "n_head", "n_kv_head", "intermediate_size", "vocab_size"
    return dict(zip(keys, (layers, width, heads, kv_heads, hidden, vocab), strict=True))


# Four of Llama 8B's layers.
WIDE = {"batch": (2, 8192), **sized(4, 4096, 32, 8, 14_336, 32_000)}
QWEN06 = {"batch": (4, 4096), **sized(28, 1024, 16, 8, 3072, 151_936)}
QWEN06 |= {"head_dim": 128, "qk_norm": True}

CASES = [
    against_torch("llama124m"),
    against_torch("llama124m_sm80", card="sm80"),
    against_torch("llama124m_sm75", card="sm75"),
    against_torch("llama1b", "llama1b", batch=(4, 4096)),
    against_torch("llama1b_sm80", "llama1b", batch=(4, 4096), card="sm80"),
    against_torch("colab", "colab"),
    against_torch("colab_sm75", "colab", card="sm75"),
    against_torch("gpt2", **sized(12, 768, 12, 12, 3072, 50_257), **GPT2),
    against_torch("smol135", batch=(16, 2048), **sized(30, 576, 9, 3, 1536, 49_152)),
    against_torch("qwen06", **QWEN06),
    against_torch("wide", **WIDE),
    against_torch("long", batch=(1, 32_768), **sized(8, 2048, 16, 8, 8192, 32_000)),
    # Four of Phi-3-mini's layers, and six of Gemma 2B's.
    against_torch("heads96", batch=(4, 4096), **sized(4, 3072, 32, 32, 8192, 32_064)),
    against_torch("heads256", batch=(4, 4096), **sized(6, 2048, 8, 1, 16_384, 32_000)),
    # Widths that are no power of two: SmolLM2-360M, and layers of GPT-2 XL, Qwen2.5-1.5B, Llama 3B.
    against_torch("smol360", batch=(8, 2048), **sized(32, 960, 15, 5, 2560, 49_152)),
    against_torch("gpt2_xl", batch=(16, 1024), **sized(12, 1600, 25, 25, 6400, 50_257), **GPT2),
    against_torch("qwen15", batch=(4, 4096), **sized(8, 1536, 12, 2, 8960, 151_936)),
    against_torch("llama3b", batch=(4, 4096), **sized(6, 3072, 24, 8, 8192, 128_256)),
    step_case(
        "llama124m_packed_sm80",
        Peer("our step on unpacked rows", case="llama124m_sm80"),
        preset="llama124m",
        overrides={"training.isolate_documents": True},
        checked_with={"model.n_layer": CHECKED_LAYERS},
        card="sm80",
    ),
    step_case(
        "llama124m_deterministic",
        Peer("our usual step", case="llama124m"),
        preset="llama124m",
        overrides={"training.deterministic": True},
    ),
]
