"""A run's adapters in PEFT's layout.

Their class may join several of our projections in one matrix, as GPT-2 does with the query, key and
value. Its adapter is then ours side by side, with the sum of their ranks. Zeros pad all others to
that rank, since servers read only one.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from ultrajax.config.huggingface.families import WRAPPED
from ultrajax.config.huggingface.family import Table
from ultrajax.config.huggingface.reading import OWN_TYPE
from ultrajax.config.huggingface.rows import SAME
from ultrajax.errors import InputError
from ultrajax.inference.huggingface.layouts import Exported
from ultrajax.inference.huggingface.tensors import Tensor
from ultrajax.inference.huggingface.weight_files import save_file
from ultrajax.model_files import ADAPTER_PREFIX, ADAPTER_WEIGHTS
from ultrajax.models.lora import Lora, factor_names

_MERGE = "Export the merged model instead, without --adapter."
# transformers' scans read these matrices directly, past an adapter.
_OUT_OF_REACH = re.compile(r"(mixer|mamba)\.(out_proj|dt_proj)\.weight$")


def write_adapter(
    folder: Path,
    lora: Lora,
    layout: Exported,
    params: Mapping[str, Any],
    dtype: str,
    base_type: str | None,
) -> Table:
    """Writes the factors, and returns adapter_config.json. `base_type` is a `model_type`."""
    tensors = _adapted_tensors(lora, layout)
    stacks = {
        name: [np.asarray(params[part], np.float32) for part in factor_names(name)]
        for name in lora.targets
    }
    most_joined = max(len(stacks.keys() & tensor.parts.keys()) for tensor in tensors.values())
    rank = most_joined * lora.config.rank
    inner = "model.language_model." if base_type in WRAPPED else "model."
    arrays, modules = {}, dict[str, None]()
    for name, tensor in tensors.items():
        module = re.sub(r"^model\.", inner, name.removesuffix(".weight"))
        modules[re.sub(r"\\\.\d+(?=\\\.)", r"\\.\\d+", re.escape(module))] = None
        a, b = _joined(tensor, stacks, layout.factors, rank)
        b = b.T if tensor.form is SAME else tensor.form.out(b)
        for key, factor in (("lora_A", a.T), ("lora_B", b)):
            array = np.asarray(factor, jnp.dtype(dtype), order="C")
            arrays[f"{ADAPTER_PREFIX}{module}.{key}.weight"] = array
    save_file(arrays, folder / ADAPTER_WEIGHTS)
    alpha = most_joined * (lora.config.alpha or lora.config.rank)
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "inference_mode": True,
        "r": rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": all(tensor.form is SAME for tensor in tensors.values()),
        # Whole names, so that PEFT refuses another class instead of leaving the adapters at zero.
        "target_modules": "|".join(modules),
    }


def _adapted_tensors(lora: Lora, layout: Exported) -> dict[str, Tensor]:
    if layout.settings["model_type"] == OWN_TYPE:
        raise InputError(f"No Hugging Face class computes this model, so PEFT cannot. {_MERGE}")
    tensors = {
        name: tensor
        for name, tensor in layout.tensors.items()
        if not tensor.parts.keys().isdisjoint(lora.targets)
    }
    unfit = {
        part
        for name, tensor in tensors.items()
        for part in tensor.parts
        if _OUT_OF_REACH.search(name) or len(lora.declared[part].shape) > 3  # stacked experts
    }
    if named := [name for name in lora.targets if name in unfit]:
        raise InputError(
            f"PEFT has no adapter for {', '.join(named)}. {_MERGE} For PEFT's layout, train with "
            "model.lora.targets that leave these out."
        )
    return tensors


def _joined(
    tensor: Tensor, stacks: Mapping[str, list[np.ndarray]], factors: Mapping[str, float], rank: int
) -> tuple[np.ndarray, np.ndarray]:
    """a[inputs, rank] and b[rank, outputs] of the tensor's parts side by side."""
    inputs, outputs = tensor.joined_shape
    a, b = np.zeros((inputs, rank), np.float32), np.zeros((rank, outputs), np.float32)
    row = column = 0
    for part, (_, width) in tensor.parts.items():
        if part in stacks:
            first, second = (stack[tensor.index] for stack in stacks[part])
            own = slice(row, row := row + len(second))
            a[:, own], b[own, column : column + width] = first, factors[part] * second
        column += width
    return a, b
