"""Verglas's ops on PyTorch tensors, with autograd, autocast, `torch.compile` and CUDA graphs.

Each function takes `engine`, the name of the one engine to use, or a list of names in order of preference. By default
the fastest that applies is chosen.
"""

from verglas.torch import _flops  # noqa: F401 (it registers formulas)
from verglas.torch._checkpoints import from_checkpoint, stack_experts
from verglas.torch._context_parallel import ContextParallel
from verglas.torch._conv import b2b_causal_conv1d, causal_conv1d
from verglas.torch._delta_rule import (
    delta_rule_summary,
    delta_rule_summary_backward,
    gated_delta_net,
    gated_delta_net_v2,
    gated_delta_product,
    kimi_delta_attention,
)
from verglas.torch._expert_parallel import expert_parallel_moe
from verglas.torch._experts import moe
from verglas.torch._formats import QuantizedTensor, dequantize, hadamard, quantize, quantize_tokens
from verglas.torch._layers import GatedDeltaNet, KimiDeltaAttention
from verglas.torch._mamba2 import mamba2, mamba2_summary, mamba2_summary_backward
from verglas.torch._mamba2_mixer import mamba2_mixer
from verglas.torch._matmul import grouped_matmul, grouped_matmul_glu, grouped_matmul_wgrad
from verglas.torch._mixer import delta_mixer
from verglas.torch._norm import add_rms_norm, rms_norm

__all__ = [
    "ContextParallel",
    "GatedDeltaNet",
    "KimiDeltaAttention",
    "QuantizedTensor",
    "add_rms_norm",
    "b2b_causal_conv1d",
    "causal_conv1d",
    "delta_mixer",
    "delta_rule_summary",
    "delta_rule_summary_backward",
    "dequantize",
    "expert_parallel_moe",
    "from_checkpoint",
    "gated_delta_net",
    "gated_delta_net_v2",
    "gated_delta_product",
    "grouped_matmul",
    "grouped_matmul_glu",
    "grouped_matmul_wgrad",
    "hadamard",
    "kimi_delta_attention",
    "mamba2",
    "mamba2_mixer",
    "mamba2_summary",
    "mamba2_summary_backward",
    "moe",
    "quantize",
    "quantize_tokens",
    "rms_norm",
    "stack_experts",
]
