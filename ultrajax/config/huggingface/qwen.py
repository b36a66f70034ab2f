"""Qwen2 and Qwen3, dense."""

from ultrajax.config.huggingface import llama, windows
from ultrajax.config.huggingface.family import Family, Rule, Table
from ultrajax.config.huggingface.rope import rope


def _read_windows(theirs: Table) -> Table:
    window = theirs.get("sliding_window", 4096) if theirs.get("use_sliding_window") else None
    if window is None:
        return {}
    first = theirs.get("max_window_layers", 28)
    by_depth = [index >= first for index in range(theirs["num_hidden_layers"])]
    return windows.read_windows(window, windows.sliding_layers(theirs) or by_depth)


def _write_windows(ours: Table) -> Table:
    sliding = [index for index, layer in enumerate(ours["layers"]) if layer["sliding_window"]]
    return windows.write_windows(ours) | {
        "use_sliding_window": bool(sliding),
        "max_window_layers": min(sliding, default=ours["n_layer"]),
    }


def _dense(version: int, head_dim: int | None, implied: Table, required: Table) -> Family:
    sizes = llama.sizes(vocab=151936, kv_heads=32, head_dim=head_dim, hidden=22016, context=32768)
    return Family(
        f"qwen{version}",
        f"Qwen{version}ForCausalLM",
        keys=(*sizes, llama.SWIGLU),
        implied={"architecture": "transformer"} | implied,
        required=required,
        rules=(rope(), Rule(_read_windows, _write_windows)),
        tensors=llama.TENSORS,
    )


QWEN2 = _dense(2, None, {"qkv_bias": True}, {})
QWEN3 = _dense(3, 128, {"qk_norm": True}, {"attention_bias": False})
