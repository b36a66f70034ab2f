"""PEFT's adapters on all projections of transformers' Llama, whose weights are bfloat16."""

from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModel, LlamaConfig

from benchmarks.peers.measure import measure_step
from benchmarks.timing import Measurement


class Tuned(nn.Module):
    """Each layer is a compiled region, and so are the tied head and the loss together."""

    def __init__(self, config: LlamaConfig, rank: int) -> None:
        super().__init__()
        base = AutoModel.from_config(config, dtype=torch.bfloat16)
        self.body = inject_adapter_in_model(LoraConfig(r=rank, target_modules=_TARGETS), base)
        for weight in self.body.parameters():
            if weight.requires_grad:
                weight.data = weight.data.float()
        for layer in self.body.layers:
            layer.compile()

    @torch.compile
    def loss(self, features: Tensor, targets: Tensor) -> Tensor:
        logits = functional.linear(features, self.body.embed_tokens.weight)
        return functional.cross_entropy(logits.float().flatten(0, 1), targets.flatten())

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return self.loss(self.body(inputs, use_cache=False).last_hidden_state, targets)


_TARGETS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]


def measure(
    device: str, *, rows: int, length: int, rank: int, layers: int, **sizes: Any
) -> Measurement:
    """`sizes` are those of `LlamaConfig`."""
    config = LlamaConfig(num_hidden_layers=layers, max_position_embeddings=length, **sizes)
    with torch.device(device):
        model = Tuned(config, rank)
    return measure_step(model, config.vocab_size, rows, length)
