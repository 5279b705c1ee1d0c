"""The `verglas::` operators of the block-scaled formats and the Hadamard transform."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from verglas import _core
from verglas.torch._autograd import Arguments, Results
from verglas.torch._operator import Operator, empty_like_each
from verglas.torch._runtime import run_graph

Values = Mapping[str, _core.Value]
_QUANTIZED = ("data", "scales", "found_norm")


class Encoding(NamedTuple):
    data: torch.dtype
    scales: torch.dtype
    block: int
    values_per_byte: int
    has_norm: bool = False


_ENCODINGS = {
    "nvfp4": Encoding(torch.float4_e2m1fn_x2, torch.float8_e4m3fn, 16, 2, has_norm=True),
    "nvfp4_e5m3": Encoding(torch.float4_e2m1fn_x2, torch.uint8, 16, 2, has_norm=True),
    "mxfp4": Encoding(torch.float4_e2m1fn_x2, torch.float8_e8m0fnu, 32, 2),
    "mxfp8": Encoding(torch.float8_e4m3fn, torch.float8_e8m0fnu, 32, 1),
    "mxfp8_e5m2": Encoding(torch.float8_e5m2, torch.float8_e8m0fnu, 32, 1),
    "fp8_block": Encoding(torch.float8_e4m3fn, torch.float32, 128, 1),
    "int4": Encoding(torch.uint8, torch.bfloat16, 128, 2),
}


def encoding_of(format: str) -> Encoding:
    if format not in _ENCODINGS:
        raise ValueError(f'format is "{format}", but it must be one of {", ".join(_ENCODINGS)}')
    return _ENCODINGS[format]


def values_shape(data: Tensor, format: str | None, axis: str = "features") -> list[int]:
    """The shape of the values that `data` holds."""
    shape = list(data.shape)
    if format is not None:
        shape[-1 if axis == "features" else -2] *= encoding_of(format).values_per_byte
    return shape


def _blocks(count: int, block: int) -> int:
    return (count + block - 1) // block


TILE_ROWS, TILE_BLOCKS, TILE_BYTES = 128, 4, 512


def tiles_of(rows: int, blocks: int) -> tuple[int, int, int]:
    """The shape of swizzled scales."""
    return _blocks(rows, TILE_ROWS), _blocks(blocks, TILE_BLOCKS), TILE_BYTES


def empty_quantized(
    like: Tensor, shape: list[int], format: str, scale_layout: str, norm: Tensor | None
) -> dict[str, Tensor]:
    """The data, scales and found norm of a tensor of `shape` that is quantised along its last axis."""
    encoding = encoding_of(format)
    *batch, rows, columns = shape
    scales = [_blocks(rows, 128) if batch and format == "fp8_block" else rows, _blocks(columns, encoding.block)]
    if scale_layout == "swizzled":
        scales = list(tiles_of(*scales))
    results = [
        like.new_empty((*batch, rows, columns // encoding.values_per_byte), dtype=encoding.data),
        like.new_empty((*batch, *scales), dtype=encoding.scales),
    ]
    if encoding.has_norm and norm is None:
        results.append(like.new_empty(batch or (1,), dtype=torch.float32))
    return dict(zip(_QUANTIZED, results, strict=False))


def _add_quantize(graph: _core.Graph, x: _core.Value, values: Values, **arguments: object) -> dict[str, _core.Value]:
    """Append `quantize`. A norm that it finds is called found_norm, since `norm` names the graph's input."""
    results = graph.add("quantize", x=x, norm=values.get("norm"), **arguments)
    return {"found_norm" if name == "norm" else name: value for name, value in results.items()}


def _build_quantize(graph: _core.Graph, values: Values, hadamard: int | None, **options: str) -> Values:
    if hadamard is None:
        return _add_quantize(graph, values["x"], values, offsets=values.get("offsets"), **options)
    operands = {name: value for name, value in values.items() if name != "norm"}
    block = encoding_of(options["format"]).block
    rotated = graph.add("hadamard", size=hadamard, axis="tokens", pad_to=block, **operands)
    return _add_quantize(graph, rotated.pop("y"), values, **options) | rotated


def _quantize(given: Arguments) -> dict[str, Tensor]:
    inputs = {name: given[name] for name in ("x", "norm", "offsets", "signs")}
    options = {name: given[name] for name in ("format", "scale_layout", "axis", "hadamard")}
    return run_graph(_build_quantize, inputs, options, given["engine"])


def _fake_quantize(x: Tensor, offsets: Tensor, axis: str, hadamard: int | None, **others: Any) -> Results:
    encoded = others["format"], others["scale_layout"], others["norm"]
    if axis == "features":
        return empty_quantized(x, list(x.shape), *encoded)
    block = max(encoding_of(others["format"]).block, hadamard or 0)
    rows = _blocks(x.shape[0] + offsets.shape[0] * (block - 1), block) * block
    data, scales, *found = empty_quantized(x, [x.shape[1], rows], *encoded).values()
    parts = data.T, scales if others["scale_layout"] == "swizzled" else scales.T, *found
    return dict(zip(_QUANTIZED, parts, strict=False)) | empty_like_each(padded_offsets=offsets)


def _fake_dequantize(data: Tensor, format: str, axis: str, out_dtype: torch.dtype, **_: Any) -> Results:
    return {"y": data.new_empty(values_shape(data, format, axis), dtype=out_dtype)}


def _differentiate_backward(given: Arguments, _: Collection[str]) -> Results:
    """The transform is linear, so this is the transform again."""
    options = {name: given.get(name) for name in ("signs", "size", "engine")}
    return {"d_d_y": hadamard(x=given["d_d_x"], **options)["y"]}


quantize = Operator(
    "quantize",
    _fake_quantize,
    run=_quantize,
    extra={"signs": Tensor | None, "hadamard": int | None},
    outputs=(*_QUANTIZED, "padded_offsets"),
)
"""Along tokens it needs offsets, and takes the size of a Hadamard transform to apply first."""
dequantize = Operator("dequantize", _fake_dequantize)
hadamard_backward = Operator(
    "hadamard_backward", lambda d_y, **_: empty_like_each(d_x=d_y), saves=("signs",), backward=_differentiate_backward
)
hadamard: Operator = Operator(
    "hadamard", lambda x, **_: empty_like_each(y=x), saves=("signs",), backward=hadamard_backward.gradients
)
"""Along features, without offsets."""
