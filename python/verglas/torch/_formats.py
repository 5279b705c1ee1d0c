"""Block-scaled tensors and the Hadamard transform."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from verglas.torch import _format_operators as operators
from verglas.torch._fast_path import fast_path
from verglas.torch._runtime import Engines

_FLOAT32 = torch.finfo(torch.float32)
_quantize, _dequantize, _hadamard = map(fast_path, (operators.quantize, operators.dequantize, operators.hadamard))


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """Values `(data - zeros) * scale / norm`, with one scale for each block along `axis`.

    Build one directly to wrap a checkpoint's tensors as they are. Data and one-byte scales may be uint8.

    Attributes:
        data: The shape of the values, with the blocked axis halved for the 4-bit formats.
        scales: The shape of the values with the blocked axis counted in blocks, or swizzled. In "int4" and
            "fp8_block", their shape and dtype may be those of other blocks than `quantize` gives.
        format: "nvfp4", "nvfp4_e5m3", "mxfp4", "mxfp8", "mxfp8_e5m2", "fp8_block" or "int4".
        norm: For the two nvfp4 formats: float32, one element, one for each expert, or `[E,2]` for the two halves of
            each expert's rows. None stands for 1.
        axis: "features" (the last axis) or "tokens".
        zeros: For "int4" weights: uint8 from 0 to 15, with the shape of the scales. None stands for 8.
    """

    data: Tensor
    scales: Tensor
    format: str
    norm: Tensor | None = None
    axis: str = "features"
    zeros: Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        """Of the values."""
        return torch.Size(operators.values_shape(self.data, self.format, self.axis))


def _constant_parts(q: QuantizedTensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """Data, scales and norm, which have no gradient even if a module holds them as parameters."""

    def constant(x: Tensor) -> Tensor:
        return x.detach() if x.requires_grad else x

    return constant(q.data), constant(q.scales), None if q.norm is None else constant(q.norm)


def _own_norm(norm: float | Tensor | None, like: Tensor) -> Tensor | None:
    # A copy, so that a result keeps its meaning when the caller updates a running norm in place.
    if isinstance(norm, Tensor):
        return norm.detach().clone()
    if norm is not None and not _FLOAT32.tiny <= norm <= _FLOAT32.max:
        raise ValueError(f"norm is {norm}, but it must be positive and in float32's range")
    return None if norm is None else like.new_full((1,), norm, dtype=torch.float32)


def quantize(
    x: Tensor,
    format: str,
    *,
    norm: float | Tensor | None = None,
    scale_layout: str = "row_major",
    engine: Engines = None,
) -> QuantizedTensor:
    """Quantise `[M,K]`, or expert weights `[E,N,K]`, in blocks along K. The result carries no gradient.

    Args:
        norm: The tensor's constant, for the nvfp4 formats. By default a first pass finds it, for each expert.
        scale_layout: "row_major", or "swizzled" as Blackwell libraries store scales.
    """
    norm = _own_norm(norm, x)
    parts = _quantize(x=x.detach(), norm=norm, format=format, scale_layout=scale_layout, engine=engine)
    return QuantizedTensor(parts["data"], parts["scales"], format, parts.get("found_norm", norm))


def quantize_tokens(
    x: Tensor,
    offsets: Tensor,
    format: str,
    *,
    hadamard: int | None = None,
    signs: Tensor | None = None,
    norm: float | Tensor | None = None,
    scale_layout: str = "row_major",
    engine: Engines = None,
) -> tuple[QuantizedTensor, Tensor]:
    """Quantise `[M,K]` in blocks along tokens, after an optional Hadamard transform of that size along them.

    Each expert's rows are padded with zeros to whole blocks. Returns the result and the experts' end rows in it, which
    `grouped_matmul_wgrad` takes as they are.
    """
    if signs is not None and hadamard is None:
        raise ValueError("signs must not be given without hadamard")
    if offsets is None:
        raise ValueError("quantize_tokens: offsets is missing")
    norm = _own_norm(norm, x)
    options = {"format": format, "scale_layout": scale_layout, "axis": "tokens", "hadamard": hadamard, "engine": engine}
    parts = _quantize(x=x.detach(), norm=norm, offsets=offsets, signs=signs, **options)
    quantized = QuantizedTensor(parts["data"], parts["scales"], format, parts.get("found_norm", norm), "tokens")
    return quantized, parts["padded_offsets"]


def dequantize(q: QuantizedTensor, dtype: torch.dtype, *, engine: Engines = None) -> Tensor:
    """The values of `q`, in bfloat16, float16 or float32. They carry no gradient."""
    if not isinstance(q, QuantizedTensor):
        raise TypeError(f"q is a {type(q).__name__}, but it must be a QuantizedTensor")
    data, scales, norm = _constant_parts(q)
    options = {"format": q.format, "axis": q.axis, "out_dtype": dtype, "engine": engine}
    return _dequantize(data=data, scales=scales, norm=norm, zeros=q.zeros, **options)["y"]


def hadamard(x: Tensor, size: int = 16, *, signs: Tensor | None = None, engine: Engines = None) -> Tensor:
    """Multiply each block of `size` (16, 32, 64 or 128) along the last axis by the orthonormal Hadamard matrix.

    First, elements change sign where `signs`, a float `[size]`, is negative.
    """
    rows = x.reshape(math.prod(x.shape[:-1]), *x.shape[-1:])
    return _hadamard(x=rows, signs=signs, size=size, engine=engine)["y"].view(x.shape)
