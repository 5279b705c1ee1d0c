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
_GLOBAL_SCALES = ("weight_global_scale", "weight_scale_2")


def _bytes(x: Tensor) -> Tensor:
    return x.contiguous().view(torch.uint8)


def _nibbles(words: Tensor) -> Tensor:
    """The codes in int32 words, lowest first, along a new last axis."""
    octets = _bytes(words).unflatten(-1, (-1, 4))
    return torch.stack([octets & 15, octets >> 4], -1).flatten(-2)


def _check_groups(groups: Tensor | None, name: str) -> None:
    """`groups` has the group of each input."""
    if groups is None or not groups.diff().any():
        return
    if (groups.diff() < 0).any():
        raise ValueError(f"{name} reorders the inputs (desc_act), but a group must be adjacent columns")
    columns = torch.arange(groups.shape[-1], device=groups.device)
    if not any((groups == columns // side).all() for side in _BLOCK_SIDES):
        raise ValueError(f"{name} has groups that are not 32, 64 or 128 long")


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
    """compressed-tensors packs them along N, or else leaves them signed."""
    if zeros.dtype == torch.int32:
        return _nibbles(zeros.mT).flatten(-2).mT[..., : shape[-2], :].contiguous()
    if zeros.dtype != torch.int8:
        raise ValueError(f"weight_zero_point is {zeros.dtype}, but it must be packed in int32, or int8")
    return (zeros + 8).to(torch.uint8).reshape(*shape[:-2], -1, shape[-1]).expand(shape).contiguous()


def _from_packed_integers(stored: Stored) -> QuantizedTensor:
    data, scales, zeros = _bytes(stored["weight_packed"]), stored["weight_scale"], stored.get("weight_zero_point")
    columns = int(stored["weight_shape"].flatten()[-1]) if "weight_shape" in stored else 2 * data.shape[-1]
    if columns % 2 != 0 or math.ceil(columns / 8) != stored["weight_packed"].shape[-1]:
        raise ValueError(f"weight_packed has {data.shape[-1]} bytes for {columns} inputs, but it needs 4 bits for each")
    if scales.dim() < data.dim():  # One for the whole matrix.
        scales = scales.reshape(*data.shape[:-2], 1, 1).expand(*data.shape[:-1], 1)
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
    if scales.dim() == data.dim():
        return QuantizedTensor(data, scales, "fp8_block")
    if scales.dim() == data.dim() + 2 and scales.shape[-3] == scales.shape[-1] == 1:  # ModelOpt's blocks.
        return QuantizedTensor(data, scales[..., 0, :, 0], "fp8_block")
    if scales.dim() > data.dim():
        raise ValueError(f"the scales are {list(scales.shape)}, which is no layout for FP8 weights {list(data.shape)}")
    scales = scales.reshape(*data.shape[:-2], -1, 1)
    if scales.shape[-2] == 2:  # One for the gates, and one for the values.
        scales = _as_copyable(scales).repeat_interleave(data.shape[-2] // 2, -2)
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
    weights = _from_any_layout(stored)
    for name in _GLOBAL_SCALES:
        if name in stored and weights.norm is None:
            raise ValueError(f"{name} is only for NVFP4, but the weights are {weights.format}")
    if "weight_zero_point" in stored and weights.zeros is None and stored["weight_zero_point"].float().any():
        raise ValueError(f"weight_zero_point is not zero, but {weights.format} weights must be symmetric")
    for name in ("g_idx", "weight_g_idx"):
        _check_groups(stored.get(name), name)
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
