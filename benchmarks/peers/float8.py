"""The transformer with torchao's float8, in its fastest recipe: a scale for each tensor."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchao.float8 import convert_to_float8_training

from benchmarks.peers.measure import measure_step
from benchmarks.peers.transformer import Transformer
from benchmarks.timing import Measurement


class WithHead(Transformer):
    """Its head is a module, so that torchao converts that too."""

    def __init__(self, *arguments: Any, **sizes: Any) -> None:
        super().__init__(*arguments, **sizes)
        self.head = nn.Linear(*self.embedding.weight.shape[::-1], bias=False)
        self.head.weight = self.embedding.weight

    @torch.compile
    def loss(self, x: Tensor, targets: Tensor) -> Tensor:
        logits = self.head(self.final_norm(x))
        return functional.cross_entropy(logits.float().flatten(0, 1), targets.flatten())


def measure(
    device: str, *, vocab_size: int, rows: int, length: int, attention: str, **sizes: Any
) -> Measurement:
    with torch.device(device):
        model = convert_to_float8_training(WithHead(vocab_size, length, **sizes))
    return measure_step(model, vocab_size, rows, length, attention)
