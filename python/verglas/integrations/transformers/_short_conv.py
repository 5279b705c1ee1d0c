"""LFM2's gated convolution: out_proj(c * conv(b * u)), where b, c and u are the thirds of one projection."""

from typing import Any

from torch import Tensor

from verglas.integrations.transformers import _cache
from verglas.integrations.transformers._modules import conv_parameters
from verglas.torch import causal_conv1d


def run(layer: Any, x: Tensor, cache: Any, offsets: Tensor | None, mask: Tensor | None) -> Tensor:
    b, c, u = layer.in_proj(x).chunk(3, 2)
    gated, (weight, bias) = b * u, conv_parameters(layer.conv)
    index, width = layer.layer_idx, weight.shape[1]
    state = _cache.conv_state(cache, index, width)
    if state is not None and _cache.can_step_in_place(cache, index, x.shape[1]):
        y, _ = causal_conv1d(gated, weight, bias, state_pool=state)
        _cache.count_token(cache, index)
    else:
        states: dict[str, Any] = {"initial_state": state, "output_final_state": True, "state_length": width}
        y, final = causal_conv1d(gated, weight, bias, cu_seqlens=offsets, **({} if cache is None else states))
        if final is not None:
            _cache.store_conv_state(cache, index, final, [gated])
    output: Tensor = layer.out_proj(c * y)
    return output
