"""RMS norms over the last axis, computed in float32."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from verglas.torch._fast_path import fast_path
from verglas.torch._library import define, gradients_by_input, in_order, refuse_second_derivative
from verglas.torch._runtime import run_op

_OPTIONS = "float eps, bool zero_centered, str gate_activation, str? engine"


def _run(op: str, names: Sequence[str], arguments: Sequence[Any]) -> dict[str, Tensor]:
    *tensors, eps, zero_centered, gate_activation, engine = arguments
    options = {"eps": eps, "zero_centered": zero_centered, "gate_activation": gate_activation}
    return run_op(op, dict(zip(names, tensors, strict=True)), options, engine)


def _rms_norm(*arguments: Any) -> list[Tensor]:
    return in_order(_run("rms_norm", ("x", "weight", "gate", "residual"), arguments), "y", "sum")


def _rms_norm_backward(*arguments: Any) -> list[Tensor]:
    outputs = _run("rms_norm_backward", ("x", "weight", "gate", "d_y", "d_sum"), arguments)
    return in_order(outputs, "d_x", "d_weight", "d_gate")


def _empty_like_each(*tensors: Tensor | None) -> list[Tensor]:
    return [t.new_empty(t.shape) for t in tensors if t is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, weight, gate, residual, *ctx.options = inputs
    ctx.save_for_backward(x if residual is None else output[1], weight, gate)
    ctx.adds = residual is not None
    # Otherwise a sum that nothing reads would be given a gradient of zeros, which costs two passes over memory.
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, gradients: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    tensors = ctx.saved_tensors
    d_y = torch.zeros_like(tensors[0]) if gradients[0] is None else gradients[0]
    results = _backward(*tensors, d_y, gradients[1] if ctx.adds else None, *ctx.options)
    d_x, d_weight, d_gate, *others = gradients_by_input(results, tensors, others=len(ctx.options))
    return d_x, d_weight, d_gate, d_x if ctx.adds else None, *others


_forward = define(
    _rms_norm,
    lambda x, weight, gate, residual, *_: _empty_like_each(x, residual),
    schema=f"(Tensor x, Tensor? weight, Tensor? gate, Tensor? residual, {_OPTIONS}) -> Tensor[]",
    backward=_differentiate,
    setup_context=_save,
)
_backward = define(
    _rms_norm_backward,
    lambda x, weight, gate, *_: _empty_like_each(x, weight, gate),
    schema=f"(Tensor x, Tensor? weight, Tensor? gate, Tensor d_y, Tensor? d_sum, {_OPTIONS}) -> Tensor[]",
    backward=refuse_second_derivative,
)


def _promoted(x: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    """Autocast leaves a mix of dtypes, such as a 16-bit branch and a float32 residual. The wider one is used."""
    if x.dtype == other.dtype or not torch.is_autocast_enabled(x.device.type):
        return x, other
    dtype = torch.promote_types(x.dtype, other.dtype)
    return x.to(dtype), other.to(dtype)


@fast_path
def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    *,
    eps: float = 1e-6,
    zero_centered: bool = False,
    gate: Tensor | None = None,
    gate_activation: str = "silu",
    engine: str | None = None,
) -> Tensor:
    """x / sqrt(mean(x^2) + eps) * weight * activation(gate), in x's dtype.

    Args:
        x: [...,D] with any strides: bfloat16, float16 or float32.
        weight: [D] in any of those dtypes, or None.
        eps: at least 0.
        zero_centered: use 1 + weight, as Qwen does.
        gate: of x's shape and dtype.
        gate_activation: "silu" (Qwen) or "sigmoid" (Kimi).
        engine: the one engine to use.
    """
    if gate is not None:
        x, gate = _promoted(x, gate)
    y: Tensor = _forward(x, weight, gate, None, eps, zero_centered, gate_activation, engine)[0]
    return y


@fast_path
def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    *,
    eps: float = 1e-6,
    zero_centered: bool = False,
    engine: str | None = None,
) -> tuple[Tensor, Tensor]:
    """`rms_norm(x + residual)` and `x + residual`, in one pass. `residual` has x's shape and dtype."""
    x, residual = _promoted(x, residual)
    y, total = _forward(x, weight, None, residual, eps, zero_centered, "silu", engine)
    return y, total
