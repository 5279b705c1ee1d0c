"""The grouped matmuls of a mixture of experts.

Expert e owns the rows from `offsets[e - 1]` (or 0) up to `offsets[e]`. The offsets stay on the device, and any counts
are allowed. Rows past the last offset affect nothing, and their results are zero.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from verglas.torch import _matmul_operators as operators
from verglas.torch._fast_path import fast_path_for_any_shape
from verglas.torch._format_operators import encoding_of
from verglas.torch._formats import QuantizedTensor, _constant_parts, _own_norm
from verglas.torch._operator import autocast, needs_gradient
from verglas.torch._runtime import Engines

_chain = fast_path_for_any_shape(operators.chain)

Operand = Tensor | QuantizedTensor
Weights = Operand | Sequence[Tensor] | Sequence[QuantizedTensor]


def _parts(name: str, x: Operand, axis: str = "features") -> dict[str, Any]:
    """The arguments of an operator that stand for its operand `name`."""
    if isinstance(x, Tensor):
        return {name: autocast(x)}
    if not isinstance(x, QuantizedTensor):
        raise TypeError(f"{name} is a {type(x).__name__}, but it must be a Tensor or a QuantizedTensor")
    if x.axis != axis:
        raise ValueError(f"{name} is quantised along {x.axis}, but this GEMM sums along {axis}")
    data, scales, norm = _constant_parts(x)
    parts = {name: data, f"{name}_scales": scales, f"{name}_norm": norm, f"{name}_format": x.format}
    if x.zeros is not None and name in ("x", "dy"):
        raise ValueError(f"{name} has zero points, but only weights may")
    return parts if x.zeros is None else parts | {f"{name}_zeros": x.zeros}


def _weight_parts(w: Weights) -> dict[str, Any]:
    if not isinstance(w, Sequence):
        return _parts("w", w)
    experts = [_parts("w", x) for x in w]
    if len({(x.get("w_norm") is None, "w_zeros" in x, x.get("w_format")) for x in experts}) != 1:
        raise ValueError("w must have at least one expert, all in one format, and each with a norm and zeros or none")
    parts: dict[str, Any] = {"w_list": [x["w"] for x in experts]}
    if "w_format" in experts[0]:
        parts |= {"w_scales_list": [x["w_scales"] for x in experts], "w_format": experts[0]["w_format"]}
    if experts[0].get("w_norm") is not None:
        parts["w_norm"] = torch.stack([x["w_norm"].reshape(()) for x in experts])
    if "w_zeros" in experts[0]:
        parts["w_zeros"] = torch.stack([x["w_zeros"] for x in experts])
    return parts


def _run_chain(
    x: Operand,
    w: Weights,
    norm: float | Tensor | None,
    out_format: str | None,
    compute_format: str | None,
    **given: Any,
) -> Operand:
    given |= _parts("x", x) | _weight_parts(w)
    given["norm"] = _own_norm(norm, given["x"])
    for name, format in (("compute_format", compute_format), ("out_format", out_format)):
        if format is not None:
            encoding_of(format)  # It refuses "none", which the operator would take for no quantisation.
            given[name] = format
    if out_format is None:
        output_c = "activation" in given and needs_gradient(*given.values(), *given.get("w_list", ()))
        return _chain(**given, output_c=output_c)["y"]
    with torch.no_grad():
        parts = _chain(**given)
    return QuantizedTensor(parts["data"], parts["scales"], out_format, parts.get("found_norm", given["norm"]))


@fast_path_for_any_shape
def grouped_matmul(
    x: Operand,
    w: Weights,
    offsets: Tensor,
    *,
    prob: Tensor | None = None,
    alpha: Tensor | None = None,
    row_scale: Tensor | None = None,
    bias: Tensor | None = None,
    bias_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out_format: str | None = None,
    norm: float | Tensor | None = None,
    scale_layout: str = "row_major",
    compute_format: str | None = None,
    engine: Engines = None,
) -> Operand:
    """`y[m] = prob[m] * (alpha[e] * row_scale[m] * x[m] @ w[e].T + bias_scale[m] * bias[e])` for row m of expert e.

    Every float tensor gets a gradient, unless the result is quantised. `engine` also computes the gradients.

    Args:
        x: `[M,K]`, float or block-scaled.
        w: `[E,N,K]`, or a list of E `[N,K]` with one layout; float or block-scaled. Two float operands share a dtype.
        offsets: `[E]`, int32 or int64.
        out_dtype: By default that of a float operand, or else bfloat16.
        out_format: Quantise the result, after rounding it to `out_dtype`. `norm` and `scale_layout` are as in
            `quantize`; the nvfp4 formats need a `norm` to be written by the matmul's own kernel.
        compute_format: Quantise both operands of this GEMM, and of the two in its backward pass, along the axis that
            each sums over. "fp8_block" is FP8 training. x, w and their gradients keep their dtype.
    """
    factors = {"prob": prob, "alpha": alpha, "row_scale": row_scale, "bias": bias, "bias_scale": bias_scale}
    options = {"out_dtype": out_dtype, "scale_layout": scale_layout, "engine": engine}
    return _run_chain(x, w, norm, out_format, compute_format, offsets=offsets, **factors, **options)


@fast_path_for_any_shape
def grouped_matmul_glu(
    x: Operand,
    w: Weights,
    offsets: Tensor,
    *,
    activation: str = "swiglu",
    glu_layout: str = "halves",
    limit: float | None = None,
    offset: float | None = None,
    slope: float | None = None,
    lower_limit: float | None = None,
    cap: float | None = None,
    value_cap: float | None = None,
    prob: Tensor | None = None,
    alpha: Tensor | None = None,
    row_scale: Tensor | None = None,
    bias: Tensor | None = None,
    hadamard: int | None = None,
    signs: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out_format: str | None = None,
    norm: float | Tensor | None = None,
    scale_layout: str = "row_major",
    compute_format: str | None = None,
    engine: Engines = None,
) -> Operand:
    """`prob * activation(c)`, where c is `grouped_matmul` with 2I columns; then optional Hadamard and quantisation.

    c reaches memory only when a gradient needs it. The arguments that are not listed are as in `grouped_matmul`.

    Args:
        activation: "swiglu", "clamped_swiglu", "situglu", "geglu" (with tanh), "geglu_erf", or "srelu", which has no
            gate, so that c has I columns.
        limit: With `offset` and `slope`, for "clamped_swiglu" alone. The defaults are gpt-oss's: 7, 1 and 1.702.
        lower_limit: Where "clamped_swiglu" clamps the values from below, by default at `-limit`.
        cap: With `value_cap`, the s of `s * tanh(x / s)` for the gates and the values of "situglu". The defaults are
            Kimi K3's: 4 and 25. "srelu" takes `cap` too, and has none by default.
        glu_layout: Where gates and values lie in c, gates first: "halves", "interleaved32" or "interleaved".
        hadamard: The size of a transform along features, after `signs`.
    """
    if activation is None:
        raise ValueError("grouped_matmul_glu: activation is missing")
    factors = {"prob": prob, "alpha": alpha, "row_scale": row_scale, "bias": bias, "signs": signs}
    options = {"out_dtype": out_dtype, "hadamard": hadamard, "scale_layout": scale_layout, "engine": engine}
    glu = {"activation": activation, "glu_layout": glu_layout, "limit": limit, "offset": offset, "slope": slope}
    glu |= {"lower_limit": lower_limit, "cap": cap, "value_cap": value_cap}
    return _run_chain(x, w, norm, out_format, compute_format, offsets=offsets, **factors, **glu, **options)


def grouped_matmul_wgrad(
    dy: Operand,
    x: Operand,
    offsets: Tensor,
    *,
    out: Tensor | None = None,
    accumulate: bool = False,
    out_dtype: torch.dtype | None = None,
    engine: Engines = None,
) -> Tensor:
    """`dw[e] = dy[rows of e].T @ x[rows of e]`, which is exactly zero for an empty expert.

    Args:
        dy: `[M,N]`, and x `[M,K]`: float, or from `quantize_tokens` together with its padded offsets.
        out: `[E,N,K]`, to write the result to. No gradient passes through it.
        accumulate: Add to `out`, which must then be float32.
    """
    if offsets is None:
        raise ValueError("grouped_matmul_wgrad: offsets is missing")
    given = _parts("dy", dy, "tokens") | _parts("x", x, "tokens") | {"offsets": offsets, "engine": engine}
    if out is None:
        if accumulate:
            raise ValueError("grouped_matmul_wgrad: accumulate is true, but it needs out")
        return operators.wgrad(**given, out_dtype=out_dtype)["dw"]
    with torch.no_grad():
        operators.wgrad(**given, accumulator=out, overwrite=not accumulate, out_dtype=out_dtype or out.dtype)
    return out
