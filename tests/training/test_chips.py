import pytest

from ultrajax.training.chips import peak_flops


@pytest.mark.parametrize(
    ("kind", "tflops"),
    [
        ("NVIDIA GB200", 2500),
        ("NVIDIA B200", 2250),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA L40S", 362),
    ],
)
def test_a_name_that_holds_another_has_its_own_peak(kind, tflops):
    assert peak_flops(kind) == tflops * 1e12
