"""Every family, in the order in which an export tries them."""

from ultrajax.config.huggingface import (
    deepseek,
    experts,
    gemma,
    gpt2,
    granite,
    llama,
    mamba,
    nemotron,
    olmo,
    phi,
    qwen,
    qwen3_5,
)

_IN_ORDER = (
    llama.LLAMA,
    qwen.QWEN2,
    qwen.QWEN3,
    gpt2.GPT2,
    mamba.MAMBA,
    mamba.MAMBA_2,
    llama.MISTRAL,
    llama.MINISTRAL,
    phi.PHI3,
    gemma.GEMMA3,
    olmo.OLMO2,
    olmo.OLMO3,
    experts.MIXTRAL,
    experts.QWEN2_MOE,
    experts.QWEN3_MOE,
    experts.GLM4_MOE,
    granite.GRANITE,
    qwen3_5.QWEN3_5,
    qwen3_5.QWEN3_5_MOE,
    nemotron.NEMOTRON_H,
    deepseek.DEEPSEEK_V3,
)
FAMILIES = {family.model_type: family for family in _IN_ORDER}
WRAPPED = {wrapper: family for family in _IN_ORDER for wrapper in family.wrappers}
"""The usual text model of each model that also sees images."""
