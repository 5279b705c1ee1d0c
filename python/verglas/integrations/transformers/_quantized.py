"""The weights of quantised experts, as Transformers and Verglas keep them in a module."""

from typing import Any

import torch
from torch import Tensor, nn

from verglas.torch import QuantizedTensor, from_checkpoint

_PARTS = ("data", "scales", "norm", "zeros")


class StoredWeights(nn.Module):
    """A `QuantizedTensor` that moves with its model. Its parts are held as bytes, so no cast changes them."""

    def __init__(self, weights: QuantizedTensor) -> None:
        super().__init__()
        parts = {name: x for name in _PARTS if (x := getattr(weights, name)) is not None}
        self.format = weights.format
        self.wide_dtypes = {name: x.dtype for name, x in parts.items() if x.itemsize > 1}
        for name, x in parts.items():
            self.register_buffer(name, x.contiguous().view(torch.uint8))

    def forward(self) -> QuantizedTensor:
        parts: dict[str, Any] = dict(self.named_buffers())
        parts |= {name: parts[name].view(dtype) for name, dtype in self.wide_dtypes.items()}
        return QuantizedTensor(format=self.format, **parts)

    def extra_repr(self) -> str:
        return self.format


def is_fp8_experts(module: nn.Module) -> bool:
    """Whether it is the class that Transformers makes for a checkpoint in its `fp8` method."""
    forward = type(module).forward
    return (forward.__module__, forward.__qualname__) == (
        "transformers.integrations.finegrained_fp8",
        "FP8Experts.forward",
    )


def why_fp8_is_left(module: Any) -> str | None:
    has_blocks = module.block_size is not None and module.down_proj.dtype == torch.float8_e4m3fn
    if has_blocks and not set(module.block_size) <= {32, 64, 128}:
        return f"its blocks are {list(module.block_size)}, and their sides must be 32, 64 or 128"
    if has_blocks and module.has_gate and module.intermediate_dim % module.block_size[0] != 0:
        return "its gates end inside a block of scales; pass enable the checkpoint"
    return None


def weights_of(module: Any, name: str) -> Tensor | QuantizedTensor:
    """A projection's weights, as `[E,N,K]`."""
    weights: Tensor | StoredWeights = getattr(module, name)
    if isinstance(weights, StoredWeights):
        return weights.forward()
    if weights.itemsize > 1:
        return weights.mT if module.is_transposed else weights
    scales = getattr(module, f"{name}_scale_inv").detach()
    if module.block_size is None and weights.dtype == torch.float8_e4m3fn:
        scales = scales.flatten(1)
    return from_checkpoint({"weight": weights.detach(), "weight_scale_inv": scales})
