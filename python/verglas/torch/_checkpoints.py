"""Quantised weights as checkpoints store them."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from verglas.torch._formats import QuantizedTensor

Stored = Mapping[str, Tensor]

# The nibble of a word in which AWQ keeps each of eight columns.
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)
_BLOCK_SIDES = (128, 64, 32)
_SCALES = ("weight_scale", "weight_scale_inv")
_GLOBAL_SCALES = ("weight_global_scale", "weight_scale_2")


def _bytes(x: Tensor) -> Tensor:
    return x.contiguous().view(torch.uint8)


def _nibbles(words: Tensor) -> Tensor:
    """The codes in int32 words, lowest first, along a new last axis."""
    octets = _bytes(words).unflatten(-1, (-1, 4))
    return torch.stack([octets & 15, octets >> 4], -1).flatten(-2)


def _check_groups(weights: QuantizedTensor, stored: Stored) -> None:
    """The length of a group is inferred from the number of scales, so refuse what says or suggests another."""
    columns, count = weights.shape[-1], weights.scales.shape[-1]
    names = [name for name in ("g_idx", "weight_g_idx") if name in stored and stored[name].diff().any()]
    for name in names:
        if (stored[name].diff() < 0).any():
            raise ValueError(f"{name} reorders the inputs (desc_act), but a group must be adjacent columns")
        inputs = torch.arange(stored[name].shape[-1], device=stored[name].device)
        if not any((stored[name] == inputs // side).all() for side in _BLOCK_SIDES):
            raise ValueError(f"{name} has groups that are not 32, 64 or 128 long")
    is_even = count > 1 and columns % count == 0
    if weights.format == "int4" and not names and is_even and columns // count not in _BLOCK_SIDES:
        raise ValueError(f"{columns} inputs have {count} scales, but groups must be 32, 64 or 128 long")


def _by_rows(x: Tensor, name: str, shape: torch.Size) -> Tensor:
    """`[..., 1, 1]` or `[..., N, 1]`, from an entry for all weights of `shape`, for each matrix, half or row."""
    experts, rows = shape[:-2], shape[-2]
    if x.numel() == 1:
        return x.reshape(1, 1).expand(*experts, 1, 1)
    counts = [(), (1,), (rows,), (rows, 1)] + ([(2,), (2, 1)] if rows % 2 == 0 else [])
    if x.shape not in [(*experts, *count) for count in counts]:
        raise ValueError(f"{name} is {list(x.shape)}, which is no layout for weights of shape {list(shape)}")
    x = x.reshape(*experts, -1, 1)
    return _as_copyable(x).repeat_interleave(rows // 2, -2).view(x.dtype) if x.shape[-2] == 2 else x


def _from_gptq(stored: Stored) -> QuantizedTensor:
    # The two versions of the format store a zero point of 8 as 7 and as 8, and nothing here tells which one this is.
    if "qzeros" in stored and _nibbles(stored["qzeros"]).unique().tolist() not in ([7], [8]):
        raise ValueError("qzeros holds zero points, but GPTQ weights must be symmetric, with 4 bits")
    return QuantizedTensor(_bytes(stored["qweight"].mT), stored["scales"].mT.contiguous(), "int4")


def _from_awq(stored: Stored) -> QuantizedTensor:
    if "qzeros" not in stored:
        raise ValueError("qweight has AWQ's packing, but qzeros is missing")
    codes, zeros = (_nibbles(stored[name])[..., _AWQ_NIBBLES].flatten(-2).mT for name in ("qweight", "qzeros"))
    data = codes[..., ::2] | codes[..., 1::2] << 4
    return QuantizedTensor(data.contiguous(), stored["scales"].mT.contiguous(), "int4", zeros=zeros.contiguous())


def _from_qweight(stored: Stored) -> QuantizedTensor:
    words, outputs = stored["qweight"].shape[-1], stored["scales"].shape[-1]
    if words == outputs:
        return _from_gptq(stored)
    if 8 * words == outputs:
        return _from_awq(stored)
    shapes = f"qweight is {list(stored['qweight'].shape)} and scales {list(stored['scales'].shape)}"
    raise ValueError(f"{shapes}, which is neither GPTQ's nor AWQ's packing of 4 bits")


def _zero_points(zeros: Tensor, shape: torch.Size) -> Tensor:
    """compressed-tensors packs them along N, or else leaves them signed. `shape` is that of the scales."""
    if zeros.dtype == torch.int32:
        return _nibbles(zeros.mT).flatten(-2).mT[..., : shape[-2], :].contiguous()
    if zeros.dtype != torch.int8 or ((zeros < -8) | (zeros > 7)).any():
        raise ValueError(f"weight_zero_point is {zeros.dtype}, but it must be packed in int32, or int8 from -8 to 7")
    zeros = zeros if zeros.shape == shape else _by_rows(zeros, "weight_zero_point", shape)
    return (zeros + 8).to(torch.uint8).expand(shape).contiguous()


def _from_packed_integers(stored: Stored) -> QuantizedTensor:
    data, scales, zeros = _bytes(stored["weight_packed"]), stored["weight_scale"], stored.get("weight_zero_point")
    columns = int(stored["weight_shape"].flatten()[-1]) if "weight_shape" in stored else 2 * data.shape[-1]
    if columns % 2 != 0 or math.ceil(columns / 8) != stored["weight_packed"].shape[-1]:
        raise ValueError(f"weight_packed has {data.shape[-1]} bytes for {columns} inputs, but it needs 4 bits for each")
    if scales.dim() < data.dim():
        scales = _by_rows(scales, "weight_scale", torch.Size((*data.shape[:-1], columns))).expand(*data.shape[:-1], 1)
    if zeros is not None:
        zeros = _zero_points(zeros, scales.shape)
    return QuantizedTensor(data[..., : columns // 2], scales, "int4", zeros=zeros)


def _from_e2m1(data: Tensor, scales: Tensor, stored: Stored) -> QuantizedTensor:
    if stored.keys().isdisjoint(_GLOBAL_SCALES):
        return QuantizedTensor(_bytes(data), scales, "mxfp4")
    norm = (
        stored["weight_global_scale"].float()
        if "weight_global_scale" in stored
        else 1 / stored["weight_scale_2"].float()
    )
    return QuantizedTensor(
        _bytes(data), scales, "nvfp4", norm if norm.dim() == 2 and norm.shape[1] == 2 else norm.flatten()
    )


def _from_e4m3(data: Tensor, scales: Tensor) -> QuantizedTensor:
    # No block is both higher than a row and longer than 128, so two such scales are those of the gates and the values.
    is_halves = scales.shape[-2:] == (2, 1) and data.shape[-1] > max(_BLOCK_SIDES)
    if scales.dim() == data.dim() + 2 and scales.shape[-3] == scales.shape[-1] == 1:  # ModelOpt's blocks.
        scales = scales[..., 0, :, 0]
    elif scales.dim() != data.dim() or is_halves:
        scales = _by_rows(scales, "the scale", data.shape)
    return QuantizedTensor(data, scales, "fp8_block")


def _from_any_layout(stored: Stored) -> QuantizedTensor:
    if "qweight" in stored and "scales" in stored:
        return _from_qweight(stored)
    if "blocks" in stored and "scales" in stored:
        return _from_e2m1(stored["blocks"].flatten(-2), stored["scales"], stored)
    data = stored.get("weight_packed", stored.get("weight"))
    scales = stored.get("weight_scale", stored.get("weight_scale_inv"))
    if data is not None and scales is not None:
        if data.dtype == torch.float8_e4m3fn:
            return _from_e4m3(data, scales)
        if data.dtype == torch.int32 and "weight_packed" in stored:
            return _from_packed_integers(stored)
        if data.dtype in (torch.uint8, torch.int8, torch.float4_e2m1fn_x2) and scales.itemsize == 1:
            return _from_e2m1(data, scales, stored)
    found = ", ".join(f"{name} ({x.dtype})" for name, x in stored.items())
    raise ValueError(f"no stored layout that Verglas reads has these tensors: {found}")


def from_checkpoint(stored: Stored) -> QuantizedTensor:
    """One projection's weights `[N,K]`, or those of all experts `[E,N,K]`, from its tensors in a checkpoint.

    The names and shapes tell the layout. GPTQ's and AWQ's are converted, and the others' data is not copied.

    Args:
        stored: The tensors by the last part of their names, such as "weight" and "weight_scale_inv". Those that do not
            describe the weights, such as a bias or the scale of the inputs, are ignored.
    """
    for names in (_SCALES, _GLOBAL_SCALES):
        if all(name in stored for name in names):
            raise ValueError(f"there are both {' and '.join(names)}, but a layout has only one of them")
    weights = _from_any_layout(stored)
    for name in _GLOBAL_SCALES:
        if name in stored and weights.norm is None:
            raise ValueError(f"{name} is only for NVFP4, but the weights are {weights.format}")
    if "weight_zero_point" in stored and weights.zeros is None and stored["weight_zero_point"].float().any():
        raise ValueError(f"weight_zero_point is not zero, but {weights.format} weights must be symmetric")
    _check_groups(weights, stored)
    return weights


def _block_height(q: QuantizedTensor) -> int:
    """The rows that share a scale. For one scale in all, any height would do."""
    rows, blocks = q.data.shape[0], q.scales.shape[0]
    heights = (1,) if blocks == rows else _BLOCK_SIDES
    for height in heights:
        if blocks in (1, math.ceil(rows / height)):
            return height
    raise ValueError(f"{blocks} rows of scales do not fit {rows} rows of weights")


def _joined_scales(parts: Sequence[QuantizedTensor]) -> Tensor:
    """If a part ends inside a block, its scales are repeated for lower blocks."""
    if len(parts) == 1:
        return _as_copyable(parts[0].scales)
    height = math.gcd(*(q.data.shape[0] for q in parts), *map(_block_height, parts))
    height = height if height in _BLOCK_SIDES else 1
    scales = []
    for q in parts:
        blocks = torch.arange(0, q.data.shape[0], height, device=q.scales.device) // _block_height(q)
        scales.append(_as_copyable(q.scales)[blocks.clamp(max=len(q.scales) - 1)])
    return torch.cat(scales)


def _as_copyable(x: Tensor) -> Tensor:
    """PyTorch cannot copy every one-byte dtype."""
    return x.view(torch.uint8) if x.itemsize == 1 else x


def stack_experts(*projections: Sequence[QuantizedTensor]) -> QuantizedTensor:
    """`[E,N,K]` from each expert's `[N,K]`, as in `stack_experts(downs)` or `stack_experts(gates, ups)`.

    An expert's rows of the second projection follow those of the first. Each keeps its own norm.
    """
    experts = list(zip(*projections, strict=True))
    kinds = {
        (q.format, q.axis, q.data.shape, q.scales.shape, q.scales.dtype, q.norm is None, q.zeros is None)
        for parts in experts
        for q in parts
    }
    if len(projections) > 2 or len(kinds) != 1:
        raise ValueError("stack_experts takes one or two lists of weights that all have one format and one layout")
    first = experts[0][0]
    if first.axis != "features" or first.data.dim() != 2 or first.scales.dim() != 2:
        raise ValueError("stack_experts takes matrices that have row-major scales along features")

    def stacked(tensors: Sequence[Tensor]) -> Tensor:
        return torch.unflatten(torch.cat([_as_copyable(x) for x in tensors]), 0, (len(experts), -1))

    flat = [q for parts in experts for q in parts]
    norms, zeros = (
        [q.norm.flatten() for q in flat if q.norm is not None],
        [q.zeros for q in flat if q.zeros is not None],
    )
    return QuantizedTensor(
        stacked([q.data for q in flat]).view(first.data.dtype),
        torch.stack([_joined_scales(parts) for parts in experts]).view(first.scales.dtype),
        first.format,
        stacked(norms).squeeze(1) if norms else None,
        zeros=stacked(zeros) if zeros else None,
    )
