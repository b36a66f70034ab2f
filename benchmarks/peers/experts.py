"""A transformer with experts, under torch.compile, on PyTorch's grouped products.

The visits are sorted by expert, with no padding and no wait for the host. Rows move by gathers in
both passes, where autograd would add them atomically.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.peers.measure import measure_step
from benchmarks.peers.transformer import Block, Transformer
from benchmarks.timing import Measurement

BALANCE_WEIGHT, Z_LOSS_WEIGHT = 0.01, 0.001  # our defaults


class Gather(torch.autograd.Function):
    """x[rows], where places[i] lists the results that are copies of x[i]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return x[rows]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (places,) = ctx.saved_tensors
        return gradient[places].sum(1, dtype=gradient.dtype), None, None


class Collect(torch.autograd.Function):
    """The transpose of `Gather`."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, rows: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return y[places].sum(1, dtype=y.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (rows,) = ctx.saved_tensors
        return gradient[rows], None, None


class ExpertsBlock(Block):
    def __init__(self, width: int, *more: Any, experts: int, top_k: int, **sizes: Any) -> None:
        super().__init__(width, *more, **sizes)
        del self.up, self.down
        self.top_k, hidden = top_k, sizes["hidden"]
        self.router = nn.Parameter(0.02 * torch.randn(width, experts))
        self.gate_up = nn.Parameter(0.02 * torch.randn(experts, 2 * hidden, width))
        self.outward = nn.Parameter(0.02 * torch.randn(experts, width, hidden))

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        x = self.attend(x, cos, sin)
        y, loss = self.experts(self.mlp_norm(x).to(x.dtype))
        return x + y, loss

    def experts(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """x [B, T, D] -> the experts' output, and the auxiliary loss."""
        count = len(self.gate_up)
        logits = (x @ self.router).float()
        probabilities = logits.softmax(-1)
        weights, choices = probabilities.topk(self.top_k)
        weights = weights / weights.sum(-1, keepdim=True)
        visits = (choices[..., None] == torch.arange(count, device=x.device)).sum(2).sum(1)
        balance = count * (visits * probabilities.mean(1)).sum(-1).mean() / choices[0].numel()
        loss = BALANCE_WEIGHT * balance + Z_LOSS_WEIGHT * logits.logsumexp(-1).square().mean()

        order = choices.flatten().short().argsort(stable=True)
        places = torch.empty_like(order).scatter(
            0, order, torch.arange(len(order), device=x.device)
        )
        route = order // self.top_k, places.view(-1, self.top_k)
        ends = visits.sum(0).cumsum(0).int()
        rows = Gather.apply(x.flatten(0, 1), *route)
        gate, up = torch._grouped_mm(rows, self.gate_up.to(x.dtype).mT, ends).chunk(2, dim=-1)
        scales = Gather.apply(weights.reshape(-1, 1), order, places[:, None])
        hidden = (functional.silu(gate) * up * scales).to(x.dtype)
        y = torch._grouped_mm(hidden, self.outward.to(x.dtype).mT, ends)
        return Collect.apply(y, *route).view_as(x), loss


class ExpertsTransformer(Transformer):
    block_type = ExpertsBlock

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        x, losses = self.embedding(inputs).bfloat16(), []
        for block in self.blocks:
            x, loss = block(x, self.cos, self.sin)
            losses.append(loss)
        return self.loss(x, targets) + torch.stack(losses).mean()


def measure(device: str, *, vocab_size: int, rows: int, length: int, **sizes: Any) -> Measurement:
    """`sizes` are the other arguments of `Transformer`, `Block` and `ExpertsBlock`."""
    with torch.device(device):
        model = ExpertsTransformer(vocab_size, length, **sizes)
    return measure_step(model, vocab_size, rows, length)
