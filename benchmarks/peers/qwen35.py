"""transformers' Qwen3.5 with flash-linear-attention's kernels, each layer under torch.compile."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.models.qwen3_5 import Qwen3_5TextConfig
from transformers.models.qwen3_5 import modeling_qwen3_5 as modeling

from benchmarks.peers.measure import measure_step
from benchmarks.timing import Measurement


class Qwen35(nn.Module):
    """The head is the embedding, and is compiled together with the loss."""

    def __init__(self, layers: int, **sizes: Any) -> None:
        super().__init__()
        config = Qwen3_5TextConfig(
            num_hidden_layers=layers, **sizes, use_cache=False, attn_implementation="sdpa"
        )
        self.model = modeling.Qwen3_5TextModel(config)
        for layer in self.model.layers:
            layer.compile()

    @torch.compile
    def loss(self, x: Tensor, targets: Tensor) -> Tensor:
        logits = functional.linear(self.model.norm(x), self.model.embed_tokens.weight)
        return functional.cross_entropy(logits.float().flatten(0, 1), targets.flatten())

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        x = self.model.embed_tokens(inputs).bfloat16()  # as our residual stream is
        positions = torch.arange(inputs.shape[1], device=x.device).expand(3, 1, -1)
        rotation = self.model.rotary_emb(x, positions)
        for layer in self.model.layers:
            x = layer(x, position_embeddings=rotation)
        return self.loss(x, targets)


def shifted_convolution(x: Tensor, weight: Tensor, *_: Any, **__: Any) -> Tensor:
    """silu(conv(x[B, C, T])) as shifted products, which the compiler fuses in x's own layout.

    Without the causal-conv1d package, transformers would copy x for cuDNN, and back.
    """
    taps, length = weight.shape[1], x.shape[2]
    padded = functional.pad(x.mT, (0, 0, taps - 1, 0))
    total = sum(padded[:, i : i + length] * weight[:, i] for i in range(taps))
    return functional.silu(total).to(x.dtype).mT


def measure(device: str, *, rows: int, length: int, layers: int, **sizes: Any) -> Measurement:
    """`sizes` are arguments of `Qwen3_5TextConfig`."""
    if device == "cuda":
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        # Under PyTorch 2.11's compiler, transformers would take its slow form.
        modeling.torch_chunk_gated_delta_rule = chunk_gated_delta_rule
    modeling.causal_conv1d_fn = shifted_convolution
    with torch.device(device):
        model = Qwen35(layers, **sizes)
    return measure_step(model, sizes["vocab_size"], rows, length)
