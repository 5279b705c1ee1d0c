"""The gradients of the grouped matmuls, composed from their own operators."""

from typing import Any

import torch
from torch import Tensor

from verglas.torch import _format_operators as formats
from verglas.torch._formats import QuantizedTensor, dequantize
from verglas.torch._matmul_operators import (
    Call,
    Glu,
    Operands,
    Options,
    call_of,
    chain,
    glu_backward,
    scale_rows,
    wgrad,
)


def _multiply(w: list[Tensor], operands: Operands, options: Options) -> Tensor:
    y: Tensor = chain(*Call(w, [], operands, Glu(), options).flat())[0]
    return y


def _product_of(*factors: Tensor | None) -> Tensor | None:
    present = [x.float() for x in factors if x is not None]
    return torch.stack(present).prod(0) if present else None


def _scaled(x: Tensor, *factors: Tensor | None) -> Tensor:
    factor = _product_of(*factors)
    return x if factor is None else (x * factor.view(-1, *[1] * (x.dim() - 1))).to(x.dtype)


class _Linear:
    """y = prob (alpha row_scale x w' + bias_scale bias), given dy. Block-scaled operands count as their values."""

    def __init__(self, call: Call, dy: Tensor) -> None:
        self.call, self.operands = call, call.operands
        floats = [
            x
            for x, format in ((call.operands.x, call.options.x_format), (call.w[0], call.options.w_format))
            if format is None
        ]
        self.dy = dy.to(floats[0].dtype) if floats else dy
        # `hopper` declines the narrow GEMMs that sum the factors' gradients.
        self.engine = None if call.options.engine == "hopper" else call.options.engine

    def _values(self, data: Tensor, scales: Tensor | None, norm: Tensor | None, format: str | None) -> Tensor:
        return (
            data
            if format is None
            else dequantize(QuantizedTensor(data, scales, format, norm), self.dy.dtype, engine=self.engine)  # type: ignore[arg-type]
        )

    def _x(self) -> Tensor:
        return self._values(self.operands.x, self.operands.x_scales, self.operands.x_norm, self.call.options.x_format)

    def _times_w(self, out_dtype: torch.dtype | None = None, **factors: Tensor | None) -> Tensor:
        w, scales, operands, _, options = self.call
        if options.w_format is not None:
            norm = operands.w_norm
            norms = [norm[e] if norm is not None and options.w_is_list else norm for e in range(len(w))]
            w = [self._values(*parts, options.w_format) for parts in zip(w, scales, norms, strict=True)]
        options = Options(w_is_list=options.w_is_list, out_dtype=out_dtype, engine=self.engine)
        return _multiply([x.mT for x in w], Operands(self.dy, operands.offsets, **factors), options)

    def _sum_by_expert(self, a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
        total: Tensor = wgrad(a, None, None, b, None, None, self.operands.offsets, None, None, dtype, self.engine)
        return total

    def _column_sums(self, a: Tensor) -> Tensor:
        return self._sum_by_expert(a.new_ones((a.shape[0], 8)), a, torch.float32)[:, 0]

    def _dy_times(self, scale: Tensor | None) -> Tensor:
        """prob scale dy. The scale may take it out of float16's range."""
        factor = _product_of(self.operands.prob, scale)
        dtype = torch.float32 if scale is not None and self.dy.dtype == torch.float16 else self.dy.dtype
        return self.dy if factor is None else scale_rows(self.dy, factor, None, None, dtype, self.engine)[0]

    def w(self) -> list[Tensor]:
        alpha, dy = self.operands.alpha, self._dy_times(self.operands.row_scale)
        dw = self._sum_by_expert(dy, self._x().to(dy.dtype), dy.dtype if alpha is None else torch.float32)
        if alpha is not None:  # The sum alone may not fit float16, and an empty expert's alpha may be anything.
            dw = torch.where(dw == 0, 0, _scaled(dw, alpha))
        dw = dw.to(self.dy.dtype)
        return list(dw.unbind()) if self.call.options.w_is_list else [dw]

    def bias(self) -> Tensor:
        return self._column_sums(self._dy_times(self.operands.bias_scale))

    def x(self) -> Tensor:
        return self._times_w(prob=self.operands.prob, alpha=self.operands.alpha, row_scale=self.operands.row_scale)

    def x_and_factors(self, needed: set[str]) -> dict[str, Tensor]:
        """Those that are `needed`, which include a factor's. One GEMM, dy w, serves them all."""
        given, offsets = self.operands, self.operands.offsets
        experts = torch.searchsorted(
            offsets.contiguous(), torch.arange(self.dy.shape[0], device=offsets.device), right=True
        )
        live = experts < offsets.shape[0]
        alpha = None if given.alpha is None else given.alpha[torch.where(live, experts, 0)]

        def of_live_rows(*factors: Tensor | None) -> Tensor:
            product = _product_of(*factors)
            assert product is not None
            return torch.where(live, product, 0)

        results: dict[str, Tensor] = {}
        if needed & {"prob", "alpha", "row_scale"}:
            scale = of_live_rows(given.prob, given.row_scale, alpha) if "x" in needed else None
            # Without its factors, the GEMM may be out of float16's range.
            unscaled = self._times_w(torch.float32 if self.dy.dtype == torch.float16 else None)
            *dx, with_product = scale_rows(unscaled, scale, self._x(), None, self.dy.dtype, self.engine)
            results |= {"x": dx[0]} if dx else {}
        elif "x" in needed:
            results["x"] = self.x()
        if given.bias is not None and needed & {"prob", "bias_scale"}:
            (with_bias,) = scale_rows(self.dy, None, given.bias, experts, self.dy.dtype, self.engine)

        if "prob" in needed:
            results["prob"] = of_live_rows(with_product, alpha, given.row_scale)
            if given.bias is not None:
                results["prob"] = results["prob"] + of_live_rows(with_bias, given.bias_scale)
        if "row_scale" in needed:
            results["row_scale"] = of_live_rows(with_product, given.prob, alpha)
        if "bias_scale" in needed:
            results["bias_scale"] = of_live_rows(with_bias, given.prob)
        if "alpha" in needed:
            results["alpha"] = self._column_sums(_scaled(with_product, given.prob, given.row_scale)[:, None])[:, 0]
        return results


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    w, scales, operands, ctx.glu, ctx.options = call_of(*inputs)
    ctx.counts = len(w), len(scales)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*w, *scales, *operands, output[1] if ctx.options.keeps_c else None)


def _differentiate(ctx: Any, gradients: list[Tensor | None]) -> tuple[Any, ...]:
    *saved, c = ctx.saved_tensors
    experts, parts = ctx.counts[0], sum(ctx.counts)
    call = Call(saved[:experts], saved[experts:parts], Operands(*saved[parts:]), ctx.glu, ctx.options)
    given, engine, dy = call.operands, call.options.engine, gradients[0]
    needed = {name for name, flag in zip(given._fields, ctx.needs_input_grad[2:], strict=False) if flag}
    results: dict[str, Tensor] = {}
    dw: list[Tensor] | list[None] = [None] * experts
    if dy is not None:
        if call.options.hadamard is not None:
            dy = formats.inverse_hadamard(dy, given.signs, call.options.hadamard, engine)
        if call.glu.activation is not None:
            dy, *dprob = glu_backward(dy, c, given.prob, given.offsets, engine, *call.glu)
            results = {"prob": dprob[0]} if dprob else {}
            call = call._replace(operands=given._replace(prob=None))
        linear, left = _Linear(call, dy), needed - results.keys()
        if left & {"prob", "alpha", "row_scale", "bias_scale"}:
            results |= linear.x_and_factors(left)
        elif "x" in left:
            results["x"] = linear.x()
        if "bias" in left:
            results["bias"] = linear.bias()
        if any(ctx.needs_input_grad[0]):
            dw = linear.w()
    by_operand = [results.get(name) if name in needed else None for name in given._fields]
    return dw, [None] * len(call.w_scales), *by_operand, *[None] * (len(call.glu) + len(call.options))


def _save_wgrad(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:7])
    ctx.options = inputs[7:]


def _differentiate_wgrad(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    dy, dy_scales, dy_norm, x, x_scales, x_norm, offsets = ctx.saved_tensors
    dy_format, x_format, _, engine = ctx.options
    # It takes the place of the weights, which no engine copies.
    gradient = gradient if gradient.mT.is_contiguous() else gradient.contiguous()

    def times(
        w: Tensor, dtype: torch.dtype, other: Tensor, scales: Tensor | None, norm: Tensor | None, format: str | None
    ) -> Tensor:
        values = other
        if format is not None and scales is not None:
            values = dequantize(QuantizedTensor(other, scales, format, norm, "tokens"), dtype, engine=engine)
        return _multiply([w.to(dtype)], Operands(values, offsets), Options(engine=engine))

    d_dy = times(gradient, dy.dtype, x, x_scales, x_norm, x_format) if ctx.needs_input_grad[0] else None
    d_x = times(gradient.mT, x.dtype, dy, dy_scales, dy_norm, dy_format) if ctx.needs_input_grad[3] else None
    return d_dy, None, None, d_x, *[None] * 7


def _save_scale_rows(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4])


def _differentiate_scale_rows(ctx: Any, gradients: list[Tensor]) -> tuple[Tensor | None, ...]:
    """Only second derivatives of a GEMM need this."""
    x, scale, other, other_rows = ctx.saved_tensors
    dx, d_scale, d_other = torch.zeros_like(x, dtype=torch.float32), None, None
    if scale is not None:
        dx, d_scale = dx + scale[:, None] * gradients[0], (gradients[0].float() * x).sum(1)
    if other is not None and other_rows is None:
        dx, d_other = dx + gradients[-1][:, None] * other, gradients[-1][:, None] * x
    elif other is not None:
        exists = ((other_rows >= 0) & (other_rows < other.shape[0]))[:, None]
        rows, d_dots = other_rows * exists[:, 0], gradients[-1][:, None]
        dx = dx + torch.where(exists, d_dots * other[rows], 0)
        d_other = dx.new_zeros(other.shape).index_add(0, rows, torch.where(exists, d_dots * x, 0))
    return dx, d_scale, d_other, None, None, None


def _refuse_gradient(ctx: Any, gradients: list[Tensor]) -> None:
    raise NotImplementedError("grouped_matmul_glu has no second derivative")


def register() -> None:
    torch.library.register_autograd("verglas::grouped_matmul", _differentiate, setup_context=_save)
    torch.library.register_autograd("verglas::grouped_matmul_wgrad", _differentiate_wgrad, setup_context=_save_wgrad)
    torch.library.register_autograd("verglas::scale_rows", _differentiate_scale_rows, setup_context=_save_scale_rows)
    torch.library.register_autograd("verglas::glu_backward", _refuse_gradient)
