"""A transformer with tied embeddings and fused projections, under torch.compile."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.peers.attention import causal_attention
from benchmarks.peers.measure import measure_step
from benchmarks.timing import Measurement

VOCABULARY_MULTIPLE = 128  # cuBLAS is much slower on a head of any other size


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary positions: x [B, T, H, h] by angles [T, 1, h / 2]."""
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


class Block(nn.Module):
    """Llama's, or with `gpt2` one with layer norms, biases and GELU, and no rotation."""

    def __init__(
        self,
        width: int,
        head_size: int,
        gpt2: bool,
        *,
        heads: int,
        kv_heads: int,
        hidden: int,
        qk_norm: bool = False,
    ) -> None:
        super().__init__()
        self.head_size, self.gpt2 = head_size, gpt2
        self.head_counts = [heads, kv_heads, kv_heads]
        norm = nn.LayerNorm if gpt2 else nn.RMSNorm
        self.attention_norm = norm(width)
        self.qkv = nn.Linear(width, sum(self.head_counts) * head_size, bias=gpt2)
        self.q_norm = nn.RMSNorm(head_size) if qk_norm else nn.Identity()
        self.k_norm = nn.RMSNorm(head_size) if qk_norm else nn.Identity()
        self.attention_out = nn.Linear(heads * head_size, width, bias=gpt2)
        self.mlp_norm = norm(width)
        self.up = nn.Linear(width, hidden if gpt2 else 2 * hidden, bias=gpt2)
        self.down = nn.Linear(hidden, width, bias=gpt2)

    def attend(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, self.head_size))
        q, k, v = qkv.split(self.head_counts, dim=2)
        q, k = self.q_norm(q).to(v.dtype), self.k_norm(k).to(v.dtype)
        if not self.gpt2:
            q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        return x + self.attention_out(causal_attention(q, k, v).transpose(1, 2).flatten(2))

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Any:
        x = self.attend(x, cos, sin)
        hidden = self.up(self.mlp_norm(x))
        if self.gpt2:
            return x + self.down(functional.gelu(hidden, approximate="tanh"))
        gate, up = hidden.chunk(2, dim=-1)
        return x + self.down(functional.silu(gate) * up)


class Transformer(nn.Module):
    """Each block is a compiled region, and so are the head and loss together."""

    block_type: Any = Block

    def __init__(
        self,
        vocab_size: int,
        length: int,
        *,
        layers: int,
        width: int,
        head_size: int,
        gpt2: bool = False,
        **block: Any,
    ) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab_size + -vocab_size % VOCABULARY_MULTIPLE, width)
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.positions = nn.Parameter(0.02 * torch.randn(length, width)) if gpt2 else None
        self.blocks = nn.ModuleList(
            self.block_type(width, head_size, gpt2, **block) for _ in range(layers)
        )
        self.final_norm = nn.LayerNorm(width) if gpt2 else nn.RMSNorm(width)
        frequencies = 10_000.0 ** -(torch.arange(0, head_size, 2) / head_size)
        angles = torch.arange(length)[:, None, None] * frequencies
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())
        for one in self.blocks:
            one.compile()

    @torch.compile
    def loss(self, x: Tensor, targets: Tensor) -> Tensor:
        logits = functional.linear(self.final_norm(x), self.embedding.weight)
        return functional.cross_entropy(logits.float().flatten(0, 1), targets.flatten())

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        x = self.embedding(inputs)
        if self.positions is not None:
            x = x + self.positions
        x = x.bfloat16()  # as ours is; autocast would leave the residual stream in float32
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        return self.loss(x, targets)


def measure(
    device: str, *, vocab_size: int, rows: int, length: int, attention: str, **sizes: Any
) -> Measurement:
    """`sizes` are the other arguments of `Transformer` and `Block`."""
    with torch.device(device):
        model = Transformer(vocab_size, length, **sizes)
    return measure_step(model, vocab_size, rows, length, attention)
