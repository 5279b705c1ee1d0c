"""The grouped matmuls of a mixture of experts.

Expert e owns the rows from `offsets[e - 1]` (or 0) up to `offsets[e]`. The offsets stay on the device, and any counts
are allowed. Rows past the last offset affect nothing, and their results are zero.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from verglas.torch import _matmul_autograd
from verglas.torch import _matmul_operators as operators
from verglas.torch._fast_path import fast_path
from verglas.torch._formats import QuantizedTensor, _check_signs, _constant_parts, _own_norm, _wrap
from verglas.torch._library import autocast

_matmul_autograd.register()

Operand = Tensor | QuantizedTensor
Weights = Operand | Sequence[Tensor] | Sequence[QuantizedTensor]


def _parts(name: str, x: Operand, axis: str = "features") -> tuple[Tensor, Tensor | None, Tensor | None, str | None]:
    if isinstance(x, Tensor):
        return autocast(x), None, None, None
    if not isinstance(x, QuantizedTensor):
        raise TypeError(f"{name} is a {type(x).__name__}, but it must be a Tensor or a QuantizedTensor")
    if x.axis != axis:
        raise ValueError(f"{name} is quantised along {x.axis}, but this GEMM sums along {axis}")
    return *_constant_parts(x), x.format


def _weight_parts(w: Weights) -> tuple[list[Tensor], list[Tensor], Tensor | None, str | None]:
    experts = [_parts("w", x) for x in (w if isinstance(w, Sequence) else [w])]
    if len({(norm is None, format) for _, _, norm, format in experts}) != 1:
        raise ValueError("w must have at least one expert, all in one format, and each with a norm or none")
    norms = [norm for _, _, norm, _ in experts if norm is not None]
    norm = torch.stack([x.reshape(()) for x in norms]) if norms and isinstance(w, Sequence) else experts[0][2]
    return [x[0] for x in experts], [x[1] for x in experts if x[1] is not None], norm, experts[0][3]


def _run_chain(
    x: Operand,
    w: Weights,
    offsets: Tensor,
    factors: dict[str, Tensor | None],
    norm: float | Tensor | None,
    glu: operators.Glu,
    out_format: str | None,
    **options: Any,
) -> Operand:
    if norm is not None and out_format is None:
        raise ValueError("norm must not be given without out_format")
    if options["scale_layout"] != "row_major" and out_format is None:
        raise ValueError("scale_layout must not be given without out_format")
    data, x_scales, x_norm, x_format = _parts("x", x)
    weights, w_scales, w_norm, w_format = _weight_parts(w)
    norm = _own_norm(norm, data)
    operands = operators.Operands(data, offsets, x_scales, x_norm, w_norm, norm=norm, **factors)
    trains = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (*weights, *operands))
    keeps_c = trains and glu.activation is not None and out_format is None
    chosen = operators.Options(
        x_format, w_format, isinstance(w, Sequence), keeps_c=keeps_c, out_format=out_format, **options
    )
    arguments = operators.Call(weights, w_scales, operands, glu, chosen).flat()
    if out_format is None:
        y: Tensor = operators.chain(*arguments)[0]
        return y
    with torch.no_grad():
        return _wrap(operators.chain(*arguments), out_format, norm)


@fast_path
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
    engine: str | None = None,
) -> Operand:
    """`y[m] = prob[m] * (alpha[e] * row_scale[m] * x[m] @ w[e].T + bias_scale[m] * bias[e])` for row m of expert e.

    Every float tensor gets a gradient, unless the result is quantised.

    Args:
        x: `[M,K]`, float or block-scaled.
        w: `[E,N,K]`, or a list of E `[N,K]` with one layout; float or block-scaled. Two float operands share a dtype.
        offsets: `[E]`, int32 or int64.
        out_dtype: By default that of a float operand, or else bfloat16.
        out_format: Quantise the result, after rounding it to `out_dtype`. `norm` and `scale_layout` are as in
            `quantize`; the nvfp4 formats need a `norm` to be written by the matmul's own kernel.
    """
    factors = {"prob": prob, "alpha": alpha, "row_scale": row_scale, "bias": bias, "bias_scale": bias_scale}
    options = {"out_dtype": out_dtype, "scale_layout": scale_layout, "engine": engine}
    return _run_chain(x, w, offsets, factors, norm, operators.Glu(), out_format, **options)


@fast_path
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
    engine: str | None = None,
) -> Operand:
    """`prob * activation(c)`, where c is `grouped_matmul` with 2I columns; then optional Hadamard and quantisation.

    c reaches memory only when a gradient needs it. The arguments that are not listed are as in `grouped_matmul`.

    Args:
        activation: "swiglu", "clamped_swiglu", "geglu", or "srelu", which has no gate, so that c has I columns.
        limit: With `offset` and `slope`, for "clamped_swiglu" alone. The defaults are gpt-oss's: 7, 1 and 1.702.
        glu_layout: Where gates and values lie in c, gates first: "halves", "interleaved32" or "interleaved".
        hadamard: The size of a transform along features, after `signs`.
    """
    _check_signs(signs, hadamard)
    if activation is None:
        raise ValueError("grouped_matmul_glu: activation is missing")
    factors = {"prob": prob, "alpha": alpha, "row_scale": row_scale, "bias": bias, "signs": signs}
    options = {"out_dtype": out_dtype, "hadamard": hadamard, "scale_layout": scale_layout, "engine": engine}
    glu = operators.Glu(activation, glu_layout, limit, offset, slope)
    return _run_chain(x, w, offsets, factors, norm, glu, out_format, **options)


def grouped_matmul_wgrad(
    dy: Operand,
    x: Operand,
    offsets: Tensor,
    *,
    out: Tensor | None = None,
    accumulate: bool = False,
    out_dtype: torch.dtype | None = None,
    engine: str | None = None,
) -> Tensor:
    """`dw[e] = dy[rows of e].T @ x[rows of e]`, which is exactly zero for an empty expert.

    Args:
        dy: `[M,N]`, and x `[M,K]`: float, or from `quantize_tokens` together with its padded offsets.
        out: `[E,N,K]`, to write the result to. No gradient passes through it.
        accumulate: Add to `out`, which must then be float32.
    """
    if offsets is None:
        raise ValueError("grouped_matmul_wgrad: offsets is missing")
    dy_parts, x_parts = _parts("dy", dy, "tokens"), _parts("x", x, "tokens")
    arguments = (*dy_parts[:3], *x_parts[:3], offsets, dy_parts[3], x_parts[3])
    if out is None:
        if accumulate:
            raise ValueError("grouped_matmul_wgrad: accumulate is true, but it needs out")
        dw: Tensor = operators.wgrad(*arguments, out_dtype, engine)
        return dw
    with torch.no_grad():
        operators.wgrad_into(out, accumulate, *arguments, out_dtype or out.dtype, engine)
    return out
