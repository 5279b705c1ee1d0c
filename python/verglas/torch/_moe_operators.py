"""The `verglas::` operators of the mixture-of-experts layer, and its gradient."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from verglas.torch._library import define, in_order, refuse_second_derivative
from verglas.torch._matmul_operators import GLU_SCHEMA, Glu
from verglas.torch._runtime import run_op


class Operands(NamedTuple):
    x: Tensor
    topk_indices: Tensor
    topk_weights: Tensor
    gate_up: Tensor
    gate_up_scales: Tensor | None
    gate_up_norm: Tensor | None
    down: Tensor
    down_scales: Tensor | None
    down_norm: Tensor | None
    gate_up_bias: Tensor | None
    down_bias: Tensor | None


_DOWN_OPERANDS = ("d_y", "c", "topk_indices", "topk_weights", "down", "down_scales", "down_norm", "down_bias")
_DOWN_RESULTS = ("d_c", "d_topk_weights", "d_down", "d_gate_up_bias", "d_down_bias")
_UP_OPERANDS = ("d_c", "x", "topk_indices", "gate_up", "gate_up_scales", "gate_up_norm")


def _schema(operands: tuple[str, ...], options: str) -> str:
    return f"({''.join(f'Tensor? {name}, ' for name in operands)}{options}, str? engine) -> Tensor[]"


def _run(op: str, operands: tuple[str, ...], options: tuple[str, ...], arguments: tuple[Any, ...]) -> dict[str, Tensor]:
    """The arguments are the operands, the options and the engine."""
    named: dict[str, Hashable] = dict(zip(options, arguments[len(operands) : -1], strict=True))
    return run_op(op, dict(zip(operands, arguments, strict=False)), named, arguments[-1])


def _moe(*arguments: Any) -> list[Tensor]:
    options = (*Glu._fields, "gate_up_format", "down_format", "output_c")
    return in_order(_run("moe", Operands._fields, options, arguments), "y", "c")


def _fake_moe(x: Tensor, topk_indices: Tensor, _: Tensor, gate_up: Tensor, *rest: Any) -> list[Tensor]:
    y, output_c = x.new_empty(x.shape), rest[-2]
    return [y, x.new_empty((topk_indices.numel(), gate_up.shape[1]))] if output_c else [y]


def _moe_down_backward(*arguments: Any) -> list[Tensor]:
    options = (*Glu._fields, "down_format", "output_d_down", "output_d_gate_up_bias")
    return in_order(_run("moe_down_backward", _DOWN_OPERANDS, options, arguments), *_DOWN_RESULTS)


def _fake_down_backward(d_y: Tensor, c: Tensor, topk_indices: Tensor, *rest: Any) -> list[Tensor]:
    _, down, _, _, down_bias, activation, *_, output_d_down, output_d_gate_up_bias, _ = rest
    experts, columns = down.shape[0], c.shape[1]
    results = [c.new_empty(c.shape), c.new_empty(topk_indices.shape, dtype=torch.float32)]
    if output_d_down:
        results.append(c.new_empty((experts, d_y.shape[1], columns if activation == "srelu" else columns // 2)))
    if output_d_gate_up_bias:
        results.append(c.new_empty((experts, columns), dtype=torch.float32))
    return results if down_bias is None else [*results, c.new_empty(down_bias.shape, dtype=torch.float32)]


def _moe_up_backward(*arguments: Any) -> list[Tensor]:
    options = ("gate_up_format", "output_d_x", "output_d_gate_up")
    return in_order(_run("moe_up_backward", _UP_OPERANDS, options, arguments), "d_x", "d_gate_up")


def _fake_up_backward(d_c: Tensor, x: Tensor, _: Tensor, gate_up: Tensor, *rest: Any) -> list[Tensor]:
    shapes = x.shape, (*gate_up.shape[:2], x.shape[1])
    return [x.new_empty(shape) for shape, asked in zip(shapes, rest[-3:-1], strict=True) if asked]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.options = inputs[len(Operands._fields) :]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[: len(Operands._fields)], *output[1:])


def _differentiate(ctx: Any, gradients: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    *glu, gate_up_format, down_format, _, engine = ctx.options
    if gradients[0] is None:
        return (None,) * (len(Operands._fields) + len(ctx.options))
    given: dict[str, Any] = dict(zip((*Operands._fields, "c"), ctx.saved_tensors, strict=True), d_y=gradients[0])
    # Unless the graph is retained, this lets c go before the largest gradient is allocated.
    ctx.maybe_clear_saved_tensors()
    needed = dict(zip(Operands._fields, ctx.needs_input_grad, strict=False))
    needed["gate_up"] &= gate_up_format == "none"
    needed["down"] &= down_format == "none"

    outputs = moe_down_backward(
        *(given[name] for name in _DOWN_OPERANDS), *glu, down_format, needed["down"], needed["gate_up_bias"], engine
    )
    del given["c"]
    names = ["topk_weights", *(name for name in ("down", "gate_up_bias") if needed[name]), "down_bias"]
    given["d_c"], results = outputs[0], dict(zip(names, outputs[1:], strict=False))
    if names := [name for name in ("x", "gate_up") if needed[name]]:
        outputs = moe_up_backward(
            *(given[name] for name in _UP_OPERANDS), gate_up_format, needed["x"], needed["gate_up"], engine
        )
        results.update(zip(names, outputs, strict=True))
    return *(results.get(name) if needed[name] else None for name in Operands._fields), *(None for _ in ctx.options)


moe = define(
    _moe,
    _fake_moe,
    schema=_schema(Operands._fields, f"{GLU_SCHEMA}, str gate_up_format, str down_format, bool output_c"),
    backward=_differentiate,
    setup_context=_save,
)
moe_down_backward = define(
    _moe_down_backward,
    _fake_down_backward,
    schema=_schema(_DOWN_OPERANDS, f"{GLU_SCHEMA}, str down_format, bool output_d_down, bool output_d_gate_up_bias"),
    backward=refuse_second_derivative,
)
moe_up_backward = define(
    _moe_up_backward,
    _fake_up_backward,
    schema=_schema(_UP_OPERANDS, "str gate_up_format, bool output_d_x, bool output_d_gate_up"),
    backward=refuse_second_derivative,
)
