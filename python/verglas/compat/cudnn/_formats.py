"""cuDNN Frontend's dtypes and scales, as Verglas's formats."""

import torch
from torch import Tensor

from verglas.compat.cudnn import _layouts as layouts
from verglas.compat.cudnn._arguments import Arguments, look_up
from verglas.torch import QuantizedTensor, dequantize
from verglas.torch._format_operators import encoding_of

FP4 = torch.float4_e2m1fn_x2
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
FP8_FORMATS = {torch.float8_e4m3fn: "mxfp8", torch.float8_e5m2: "mxfp8_e5m2"}
UNSCALED = dict.fromkeys((*FLOATS, *FP8_FORMATS))
"""The dtypes of results that have no scales."""
SHORT_MXFP4 = "mxfp4 in blocks of 16"
"""No engine has this one, so its operands are `expanded` first."""

_E8M0_OF_ONE = 127
_FORMATS = {(data, torch.float8_e8m0fnu, 32, None): name for data, name in FP8_FORMATS.items()} | {
    (FP4, torch.float8_e8m0fnu, 32, None): "mxfp4",
    (FP4, torch.float8_e8m0fnu, 16, None): SHORT_MXFP4,
    (FP4, torch.float8_e4m3fn, 16, None): "nvfp4",
    (FP4, torch.float8_e4m3fn, 16, "e5m3"): "nvfp4_e5m3",
}


def converted(x: Tensor, dtype: torch.dtype) -> Tensor:
    """x in one of the `UNSCALED` dtypes. FP8 saturates, as on a GPU's own conversion."""
    if dtype.itemsize == 1:
        x = x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return x.to(dtype)


def format_of(dtype: torch.dtype, given: Arguments) -> str:
    """The format of an operand that has `dtype`."""
    if given["sfa_tensor"] is None:
        return "none"
    data = FP4 if dtype == torch.uint8 else dtype
    key = (data, given["sfa_tensor"].dtype, given["sf_vec_size"], given["sf_fp8_dtype_override"])
    return look_up("(dtype, scale dtype, sf_vec_size, sf_fp8_dtype_override)", key, _FORMATS)


def values_per_byte(format: str) -> int:
    return 1 if format == "none" else 2 if format == SHORT_MXFP4 else encoding_of(format).values_per_byte


def expanded(data: Tensor, scales: Tensor) -> Tensor:
    """The values of `SHORT_MXFP4` in bfloat16, which holds them exactly. Its scales are rows or swizzled tiles."""
    *rows, columns = data.shape
    if columns % 8 != 0:
        raise ValueError(f"an FP4 operand has rows of {2 * columns} values, but its blocks need a multiple of 16")
    if scales.dim() > data.dim():
        scales = layouts.unswizzled(scales)[..., : rows[-1], : columns // 8]
    ones = scales.new_full((*rows, -(-columns // 16)), _E8M0_OF_ONE)
    values = dequantize(QuantizedTensor(data.view(torch.uint8), ones, "mxfp4"), torch.bfloat16)
    values.view(*rows, columns // 8, 16).mul_(scales.view(torch.float8_e8m0fnu).bfloat16()[..., None])
    return values
