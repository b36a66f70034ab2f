"""Times a PyTorch training step or op. The CPU serves only to test the peers."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.timing import GIB, OP_CALLS, STEP_CALLS, Measurement, median_ms

PROFILED_CALLS = 5


def measure_step(
    model: nn.Module, vocab_size: int, rows: int, length: int, attention: str = "CUDNN"
) -> Measurement:
    """A step of `model(inputs, targets) -> loss`: bfloat16 autocast, clipping, fused AdamW.

    `attention` is PyTorch's kernel: CUDNN, FLASH or EFFICIENT.
    """
    torch.set_float32_matmul_precision("high")  # TF32
    # The compiler's cache does not know the order, and would serve a block with another kernel.
    torch.compiler.config.cache_key_tag = attention
    device = next(model.parameters()).device.type
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    inputs = torch.randint(vocab_size, (rows, length), device=device)
    targets = inputs.roll(-1, dims=1)
    attention_order = [getattr(SDPBackend, f"{attention}_ATTENTION")]
    if attention == "CUDNN" or device == "cpu":  # for the calls that it does not take
        attention_order.append(SDPBackend.FLASH_ATTENTION)

    def step() -> None:
        with (
            torch.autocast(device, torch.bfloat16),
            sdpa_kernel(attention_order, set_priority=True),
        ):
            loss = model(inputs, targets)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return _measure(step, device, STEP_CALLS)


def measure_op(op: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Measurement:
    """Forward plus backward. Python's launches may bound a short op, so the GPU's busy time counts
    instead of the wall time when it is smaller."""
    torch.set_float32_matmul_precision("high")
    device = inputs[0].device.type
    cotangent = torch.randn_like(op(*inputs))

    def both_passes() -> None:
        torch.autograd.grad(op(*inputs), inputs, cotangent)

    measurement = _measure(both_passes, device, OP_CALLS)
    if device == "cuda" and (busy_ms := _gpu_busy_ms(both_passes)):
        measurement.ms = min(measurement.ms, busy_ms)
    return measurement


def _measure(call: Callable[[], Any], device: str, calls: int) -> Measurement:
    backend = torch.get_device_module(device)
    start = time.perf_counter()
    call()
    backend.synchronize()
    compile_s = time.perf_counter() - start
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()  # forget the compiler's scratch
    ms = median_ms(call, lambda _: backend.synchronize(), calls)
    gib = torch.cuda.max_memory_allocated() / GIB if device == "cuda" else None
    return Measurement(ms, gib, compile_s)


def _gpu_busy_ms(call: Callable[[], Any]) -> float:
    """Zero where the driver does not allow profiling."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(PROFILED_CALLS):
            call()
        torch.cuda.synchronize()
    microseconds = sum(event.self_device_time_total for event in profile.key_averages())
    return microseconds / PROFILED_CALLS / 1e3
