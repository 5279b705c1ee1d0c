"""Verglas's ops on JAX arrays, with the names and keywords of `verglas.torch`, under `jit` and `grad`.

It needs no PyTorch. Arrays cannot be written in place, so a function returns the new value of a `state_pool`.
"""

from verglas.jax._conv import causal_conv1d
from verglas.jax._delta_rule import gated_delta_net, gated_delta_net_v2, gated_delta_product, kimi_delta_attention
from verglas.jax._experts import moe
from verglas.jax._mamba2 import mamba2

__all__ = [
    "causal_conv1d",
    "gated_delta_net",
    "gated_delta_net_v2",
    "gated_delta_product",
    "kimi_delta_attention",
    "mamba2",
    "moe",
]
