"""The keys of `model` that every architecture has."""

from typing import Literal

from pydantic import PositiveInt

from ultrajax.config.base import Section
from ultrajax.config.lora import LoraConfig


class KernelsConfig(Section):
    """The back end of each op. `auto` takes the fastest that fits; a named one runs or fails."""

    attention: Literal["auto", "pallas", "cudnn", "xla", "reference"] = "auto"
    """Back end of softmax attention."""
    selective_scan: Literal["auto", "pallas", "xla", "reference"] = "auto"
    """Back end of Mamba-1's scan."""
    ssd: Literal["auto", "pallas", "xla", "reference"] = "auto"
    """Back end of Mamba-2's and Mamba-3's scan."""
    gated_delta: Literal["auto", "pallas", "xla", "reference"] = "auto"
    """Back end of Gated DeltaNet's recurrence."""
    causal_conv: Literal["auto", "pallas", "xla", "reference"] = "auto"
    """Back end of the convolutions of Mamba-1, Mamba-2 and Gated DeltaNet."""
    dragon: Literal["auto", "pallas", "xla", "reference"] = "auto"
    """Back end of Dragon's memory read and of its gate."""
    cross_entropy: Literal["auto", "pallas", "xla", "reference"] = "auto"
    """Back end of the output head and its loss."""
    swiglu: Literal["auto", "pallas", "xla", "reference"] = "auto"
    """Back end of a SwiGLU feed-forward layer that has no biases."""
    mlp: Literal["auto", "pallas", "xla", "reference"] = "auto"
    """Back end of a GELU or ReLU feed-forward layer."""
    experts: Literal["auto", "pallas", "xla", "reference"] = "auto"
    """Back end of a mixture of experts."""
    rms_norm: Literal["auto", "pallas", "xla", "reference"] = "auto"
    """Back end of the RMS or layer norms at which a block leaves the residual stream."""


class ArchitectureConfig(Section):
    """The base of each architecture's table."""

    vocab_size: PositiveInt | None = None
    """Number of token ids; the tokenizer's if unset, and never fewer."""
    scan_layers: Literal["auto"] | bool = "auto"
    """Compile one layer and loop over it, rather than unroll. Checkpoints do not depend on it."""
    fused_kernels: bool = True
    """Allow hand-written kernels. If false, every op left at `auto` uses XLA."""
    kernels: KernelsConfig = KernelsConfig()
    """The back end of each op."""
    mup_base_width: PositiveInt | None = None
    """Turns on muP: rates that were tuned at this `n_embd` carry over to the model's own."""
    lora: LoraConfig | None = None
    """Trains low-rank adapters on a frozen model."""

    def backend(self, op: str) -> str:
        """The back end to ask the kernel library for; `op` is a key of `kernels`."""
        chosen: str = getattr(self.kernels, op)
        return "xla" if chosen == "auto" and not self.fused_kernels else chosen
