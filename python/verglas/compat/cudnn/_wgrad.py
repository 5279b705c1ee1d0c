"""The weight gradient of cuDNN Frontend's grouped GEMMs."""

import torch
from torch import Tensor

from verglas.compat.cudnn import _layouts as layouts
from verglas.compat.cudnn._addresses import tensors_at
from verglas.compat.cudnn._arguments import Arguments, check_shape, look_up, unsupported
from verglas.compat.cudnn._formats import FLOATS, SHORT_MXFP4, expanded, format_of, values_per_byte
from verglas.compat.cudnn._wrapper import Computed
from verglas.torch import QuantizedTensor, grouped_matmul_wgrad
from verglas.torch._format_operators import TILE_BLOCKS, tiles_of


def _along_tokens(x: Tensor, scales_name: str, given: Arguments) -> Tensor | QuantizedTensor:
    """One operand of the weight gradient, [tokens, features], from x, which is [features, tokens]."""
    order = getattr(given["input_order"], "value", given["input_order"])
    is_ragged = look_up("input_order", order, {"tensor2d": False, "tensor_ragged": True})
    offsets, format = given["offsets_tensor"], format_of(x.dtype, given)
    packing, block = values_per_byte(format), given["sf_vec_size"]
    x = x if format == "none" else x.view(torch.uint8)
    (features, length), piece = x.shape, 64
    if is_ragged and x.stride(1) == 1:
        pieces = x.as_strided((x.numel(),), (1,)).view(features, length * packing // piece, piece // packing)
        x = layouts.join_experts(pieces, offsets, piece).flatten(1)
    elif is_ragged:
        x = x.as_strided(x.shape, (1, features))
    if format == "none":
        return x.T
    tiles = layouts.read_scales(scales_name, given[scales_name], tiles_of(features, length * packing // block))
    tiles = layouts.join_experts(tiles, offsets, TILE_BLOCKS * block)
    return expanded(x, tiles).T if format == SHORT_MXFP4 else QuantizedTensor(x.T, tiles, format, axis="tokens")


def _check_options(given: Arguments) -> None:
    takes_pointers = look_up("output_mode", given["output_mode"], {"dense": False, "discrete": True})
    if given["wgrad_ptrs"] is not None and not takes_pointers:
        raise ValueError('wgrad_ptrs needs output_mode="discrete"')
    if given["scheduler_counter_tensor"] is not None:
        raise unsupported("a scheduler_counter_tensor that shares a weight gradient among calls")
    if (given["global_scale_a"] is None) != (given["global_scale_b"] is None):
        raise ValueError("global_scale_a and global_scale_b must be given together")


def weight_gradient(given: Arguments) -> Computed:
    """It goes to `wgrad_ptrs`, or else to `wgrad_tensor`, or else to a new tensor."""
    _check_options(given)
    offsets, out, table, scale = (given[x] for x in ("offsets_tensor", "wgrad_tensor", "wgrad_ptrs", "global_scale_a"))
    dy, x = (
        _along_tokens(given["a_tensor"], "sfa_tensor", given),
        _along_tokens(given["b_tensor"].t(), "sfb_tensor", given),
    )
    shape, dtype = (offsets.shape[0], dy.shape[1], x.shape[1]), given["wgrad_dtype"] or torch.bfloat16
    look_up("wgrad_dtype", dtype, dict.fromkeys(FLOATS))
    accumulates = given["accumulate_on_output"] and (out is not None or table is not None)
    if out is None and table is None:
        out = offsets.new_empty(shape, dtype=dtype)
    if out is not None:
        check_shape("wgrad_tensor", out, shape)
    if table is None and scale is None and (not accumulates or out.dtype == torch.float32):
        return {"wgrad": grouped_matmul_wgrad(dy, x, offsets, out=out, accumulate=accumulates)}

    targets = (
        [out]
        if table is None
        else tensors_at("wgrad_ptrs", table, offsets, shape[1:], dtype if out is None else out.dtype)
    )
    dw = grouped_matmul_wgrad(dy, x, offsets, out_dtype=torch.float32)
    if scale is not None:
        dw *= (scale * given["global_scale_b"]).view(-1, 1, 1)
    for target, part in zip(targets, [dw] if table is None else dw, strict=True):
        (target.add_ if accumulates else target.copy_)(part)
    return {"wgrad": out}
