"""Verglas's ops on PyTorch tensors, with autograd, autocast, `torch.compile` and CUDA graphs.

Each function takes `engine`, the name of the one engine to use. By default the fastest that applies is chosen.
"""

from verglas.torch.delta_rule import (
    delta_rule_summary,
    delta_rule_summary_backward,
    gated_delta_net,
    gated_delta_net_v2,
    gated_delta_product,
    kimi_delta_attention,
)

__all__ = [
    "delta_rule_summary",
    "delta_rule_summary_backward",
    "gated_delta_net",
    "gated_delta_net_v2",
    "gated_delta_product",
    "kimi_delta_attention",
]
