"""The speeds of each device at its best, from the makers' data sheets."""

from typing import NamedTuple


class Chip(NamedTuple):
    flops: float  # per second, in dense bfloat16 products
    memory: float  # bytes per second
    link: float  # bytes per second that it can send within its machine or TPU slice
    network: float  # its share of what that machine can send to others, as clouds usually fit it


# TFLOP/s and GB/s, by the first name that `device_kind` holds. A TPU's link is one ring, both ways.
_CHIPS = {
    "H100 PCIe": (756, 2000, 64, 12.5),
    "H100 NVL": (835, 3900, 64, 12.5),
    "H200 NVL": (835, 4800, 64, 12.5),
    "H100": (989, 3350, 450, 50),
    "H200": (989, 4800, 450, 50),
    "GB200": (2500, 8000, 900, 50),
    "B200": (2250, 7700, 900, 50),
    "NVIDIA A100-SXM4-40GB": (312, 1555, 300, 25),
    "NVIDIA A100-SXM4-80GB": (312, 2039, 300, 25),
    "NVIDIA A100 80GB PCIe": (312, 1935, 32, 12.5),
    "NVIDIA A100": (312, 1555, 32, 12.5),
    "L40S": (362, 864, 32, 3),
    "L40": (181, 864, 32, 3),
    "NVIDIA L4": (121, 300, 32, 1.5),
    "Tesla T4": (65, 320, 16, 1.5),
    "RTX 3090": (71, 936, 32, 1.25),
    "RTX 4090": (165, 1008, 32, 1.25),
    "RTX 5090": (210, 1792, 64, 1.25),
    "TPU v4": (275, 1200, 90, 6.25),
    "TPU v5 lite": (197, 819, 90, 3.125),
    "TPU v5": (459, 2765, 180, 6.25),
    "TPU v6 lite": (918, 1640, 180, 12.5),
}


def chip_of(device_kind: str) -> Chip | None:
    for name, (tflops, *bandwidths) in _CHIPS.items():
        if name in device_kind:
            return Chip(tflops * 1e12, *(rate * 1e9 for rate in bandwidths))
    return None


def peak_flops(device_kind: str) -> float | None:
    """What MFU is counted against."""
    chip = chip_of(device_kind)
    return chip.flops if chip else None
