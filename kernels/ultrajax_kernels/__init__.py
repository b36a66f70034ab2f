"""Fast ops for language models. Each is one function with several back ends; only JAX is needed."""

from ultrajax_kernels.attention import attention
from ultrajax_kernels.causal_conv import causal_conv
from ultrajax_kernels.cross_entropy import cross_entropy, token_losses
from ultrajax_kernels.decode_attention import decode_attention
from ultrajax_kernels.decode_experts import decode_experts
from ultrajax_kernels.decode_linear import decode_gated, decode_linear
from ultrajax_kernels.dragon import dragon_gate, dragon_read
from ultrajax_kernels.experts import experts
from ultrajax_kernels.gated_delta import gated_delta
from ultrajax_kernels.mlp import mlp
from ultrajax_kernels.rms_norm import rms_norm
from ultrajax_kernels.selective_scan import selective_scan
from ultrajax_kernels.ssd import ssd, ssd_trapezoidal
from ultrajax_kernels.swiglu import swiglu

__all__ = [
    "attention",
    "causal_conv",
    "cross_entropy",
    "decode_attention",
    "decode_experts",
    "decode_gated",
    "decode_linear",
    "dragon_gate",
    "dragon_read",
    "experts",
    "gated_delta",
    "mlp",
    "rms_norm",
    "selective_scan",
    "ssd",
    "ssd_trapezoidal",
    "swiglu",
    "token_losses",
]
