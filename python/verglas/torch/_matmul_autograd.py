"""The gradients of the grouped matmuls, composed from their own operators."""

from typing import Any

import torch
from torch import Tensor

from verglas.torch import _format_operators as formats
from verglas.torch._matmul_operators import Call, Glu, Operands, Options, call_of, chain, glu_backward, wgrad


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
        # `hopper` declines the narrow products that sum the factors' gradients.
        self.engine = None if call.options.engine == "hopper" else call.options.engine

    def _values(self, data: Tensor, scales: Tensor | None, norm: Tensor | None, format: str | None) -> Tensor:
        return (
            data
            if format is None
            else formats.dequantize(data, scales, norm, format, "features", self.dy.dtype, self.engine)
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
        dy = self.dy.float() if scale is not None and self.dy.dtype == torch.float16 else self.dy
        return _scaled(dy, self.operands.prob, scale)

    def x(self) -> Tensor:
        return self._times_w(prob=self.operands.prob, alpha=self.operands.alpha, row_scale=self.operands.row_scale)

    def w(self) -> list[Tensor]:
        alpha, dy = self.operands.alpha, self._dy_times(self.operands.row_scale)
        dw = self._sum_by_expert(dy, self._x().to(dy.dtype), dy.dtype if alpha is None else torch.float32)
        if alpha is not None:  # The sum alone may not fit float16, and an empty expert's alpha may be anything.
            dw = torch.where(dw == 0, 0, _scaled(dw, alpha))
        dw = dw.to(self.dy.dtype)
        return list(dw.unbind()) if self.call.options.w_is_list else [dw]

    def bias(self) -> Tensor:
        return self._column_sums(self._dy_times(self.operands.bias_scale))

    def factors(self) -> dict[str, Tensor]:
        given = self.operands
        rows = torch.arange(self.dy.shape[0], device=self.dy.device)
        experts = torch.searchsorted(given.offsets.contiguous(), rows, right=True)
        live = experts < given.offsets.shape[0]
        experts = torch.where(live, experts, 0)
        alpha = None if given.alpha is None else given.alpha[experts]
        with_product = (self._times_w(torch.float32) * self._x()).sum(1)
        with_bias = (
            torch.zeros_like(with_product) if given.bias is None else (self.dy * given.bias.float()[experts]).sum(1)
        )
        by_row = {
            "prob": _scaled(with_product, alpha, given.row_scale) + _scaled(with_bias, given.bias_scale),
            "row_scale": _scaled(with_product, given.prob, alpha),
            "bias_scale": _scaled(with_bias, given.prob),
        }
        dalpha = self._column_sums(_scaled(with_product, given.prob, given.row_scale)[:, None])[:, 0]
        return {name: torch.where(live, gradient, 0) for name, gradient in by_row.items()} | {"alpha": dalpha}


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
        dprob = []
        if call.glu.activation is not None:
            dy, *dprob = glu_backward(dy, c, given.prob, given.offsets, engine, *call.glu)
            call = call._replace(operands=given._replace(prob=None))
        linear = _Linear(call, dy)
        if needed & {"alpha", "row_scale", "bias_scale"} or ("prob" in needed and not dprob):
            results = linear.factors()
        if dprob:
            results["prob"] = dprob[0]
        results |= {name: find() for name, find in (("x", linear.x), ("bias", linear.bias)) if name in needed}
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

    def times(
        w: Tensor, dtype: torch.dtype, other: Tensor, scales: Tensor | None, norm: Tensor | None, format: str | None
    ) -> Tensor:
        values = other if format is None else formats.dequantize(other, scales, norm, format, "tokens", dtype, engine)
        return _multiply([w.to(dtype)], Operands(values, offsets), Options(engine=engine))

    d_dy = times(gradient, dy.dtype, x, x_scales, x_norm, x_format) if ctx.needs_input_grad[0] else None
    d_x = times(gradient.mT, x.dtype, dy, dy_scales, dy_norm, dy_format) if ctx.needs_input_grad[3] else None
    return d_dy, None, None, d_x, *[None] * 7


def _refuse_gradient(ctx: Any, gradients: list[Tensor]) -> None:
    raise NotImplementedError("grouped_matmul_glu has no second derivative")


def register() -> None:
    torch.library.register_autograd("verglas::grouped_matmul", _differentiate, setup_context=_save)
    torch.library.register_autograd("verglas::grouped_matmul_wgrad", _differentiate_wgrad, setup_context=_save_wgrad)
    torch.library.register_autograd("verglas::glu_backward", _refuse_gradient)
