"""The `verglas::` operators of the block-scaled formats and the Hadamard transform."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from verglas import _core
from verglas.torch._fast_path import fast_path
from verglas.torch._library import define
from verglas.torch._runtime import dtype_name, run_graph, run_op

Values = Mapping[str, _core.Value]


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
) -> list[Tensor]:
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
    return results


def add_quantize(graph: _core.Graph, x: _core.Value, values: Values, **arguments: object) -> dict[str, _core.Value]:
    """Append `quantize`. A norm that it finds is called found_norm, since `norm` names the graph's input."""
    results = graph.add("quantize", x=x, norm=values.get("norm"), **arguments)
    return {"found_norm" if name == "norm" else name: value for name, value in results.items()}


def in_order(outputs: Mapping[str, Tensor]) -> list[Tensor]:
    names = ("y", "c", "data", "scales", "found_norm", "padded_offsets")
    return [outputs[name] for name in names if name in outputs]


def _build_quantize(graph: _core.Graph, values: Values, hadamard: int | None, **options: str) -> Values:
    if hadamard is None:
        return add_quantize(graph, values["x"], values, offsets=values.get("offsets"), **options)
    operands = {name: value for name, value in values.items() if name != "norm"}
    block = encoding_of(options["format"]).block
    rotated = graph.add("hadamard", size=hadamard, axis="tokens", pad_to=block, **operands)
    return add_quantize(graph, rotated.pop("y"), values, **options) | rotated


def _quantize(
    x: Tensor,
    norm: Tensor | None,
    offsets: Tensor | None,
    signs: Tensor | None,
    format: str,
    scale_layout: str,
    hadamard: int | None,
    engine: str | None,
) -> list[Tensor]:
    """Along tokens if there are offsets."""
    axis = "features" if offsets is None else "tokens"
    inputs = {"x": x, "norm": norm, "offsets": offsets, "signs": signs}
    options = {"format": format, "scale_layout": scale_layout, "axis": axis, "hadamard": hadamard}
    return in_order(run_graph(_build_quantize, inputs, options, engine))


def _fake_quantize(
    x: Tensor,
    norm: Tensor | None,
    offsets: Tensor | None,
    signs: Tensor | None,
    format: str,
    scale_layout: str,
    hadamard: int | None,
    engine: str | None,
) -> list[Tensor]:
    if offsets is None:
        return empty_quantized(x, list(x.shape), format, scale_layout, norm)
    block = max(encoding_of(format).block, hadamard or 0)
    rows = _blocks(x.shape[0] + offsets.shape[0] * (block - 1), block) * block
    data, scales, *found = empty_quantized(x, [x.shape[1], rows], format, scale_layout, norm)
    return [data.T, scales if scale_layout == "swizzled" else scales.T, *found, offsets.new_empty(offsets.shape)]


def _dequantize(
    data: Tensor, scales: Tensor, norm: Tensor | None, format: str, axis: str, dtype: torch.dtype, engine: str | None
) -> Tensor:
    options = {"format": format, "axis": axis, "out_dtype": dtype_name(dtype)}
    return run_op("dequantize", {"data": data, "scales": scales, "norm": norm}, options, engine)["y"]


def _fake_dequantize(
    data: Tensor, scales: Tensor, norm: Tensor | None, format: str, axis: str, dtype: torch.dtype, engine: str | None
) -> Tensor:
    return data.new_empty(values_shape(data, format, axis), dtype=dtype)


def _hadamard(x: Tensor, signs: Tensor | None, size: int, engine: str | None) -> Tensor:
    return run_op("hadamard", {"x": x, "signs": signs}, {"size": size}, engine)["y"]


def inverse_hadamard(y: Tensor, signs: Tensor | None, size: int, engine: str | None) -> Tensor:
    """The transform is orthogonal, so this is its transpose too."""
    x: Tensor = hadamard(y, None, size, engine)
    return x if signs is None else torch.where((signs < 0).repeat(x.shape[1] // size), -x, x)


def _save_signs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.options = inputs[2:]


def _differentiate_hadamard(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    return inverse_hadamard(dy, *ctx.saved_tensors, *ctx.options), None, None, None


quantize = fast_path(define(_quantize, _fake_quantize))
dequantize = fast_path(define(_dequantize, _fake_dequantize))
hadamard = fast_path(
    define(_hadamard, lambda x, *_: x.new_empty(x.shape), backward=_differentiate_hadamard, setup_context=_save_signs)
)
