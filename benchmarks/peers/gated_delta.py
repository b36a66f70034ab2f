"""The gated delta rule through the Triton kernels of flash-linear-attention (fla-core)."""

import torch
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from torch.nn import functional

from benchmarks.peers.measure import measure_op
from benchmarks.timing import Measurement


def measure(device: str, rows: int, length: int, heads: int, width: int) -> Measurement:
    q, k, v = torch.randn(3, rows, length, heads, width, device=device, dtype=torch.bfloat16)
    step, beta = torch.rand(2, rows, length, heads, device=device)
    inputs = functional.normalize(q, dim=-1), functional.normalize(k, dim=-1), v, -0.1 * step, beta
    return measure_op(
        lambda *inputs: chunk_gated_delta_rule(*inputs)[0],
        [x.clone().requires_grad_() for x in inputs],
    )
