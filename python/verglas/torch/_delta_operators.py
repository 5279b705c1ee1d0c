"""The `verglas::delta_rule*` operators, which all four variants share."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from verglas.torch._library import define, in_order, refuse_second_derivative
from verglas.torch._runtime import run_op


class Operands(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor | None = None
    b: Tensor | None = None
    w: Tensor | None = None
    initial_state: Tensor | None = None
    cu_seqlens: Tensor | None = None
    A_log: Tensor | None = None
    dt_bias: Tensor | None = None


class Options(NamedTuple):
    variant: str
    num_householder: int = 1
    scale: float | None = None
    output_final_state: bool = False
    state_v_first: bool = False
    use_qk_l2norm_in_kernel: bool = False
    use_gate_in_kernel: bool = False
    lower_bound: float | None = None
    use_beta_sigmoid_in_kernel: bool = False
    allow_neg_eigval: bool = False
    batch_invariant: bool = False
    engine: str | None = None


class Serving(NamedTuple):
    state_pool: Tensor | None = None
    state_indices: Tensor | None = None
    has_initial_state: Tensor | None = None
    num_accepted_tokens: Tensor | None = None
    checkpoints: Tensor | None = None
    null_slot: int | None = None
    checkpoint_every_n_tokens: int | None = None


_SERVING = (
    "Tensor(a!)? state_pool, Tensor? state_indices, Tensor? has_initial_state, Tensor? num_accepted_tokens, "
    "Tensor(b!)? checkpoints, int? null_slot, int? checkpoint_every_n_tokens"
)
_SERVING_TENSORS, _SERVING_ARGUMENTS = 5, len(Serving._fields)

# Each operator takes its own tensors, then the operands, then the options.
_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor g, Tensor? beta, Tensor? b, Tensor? w, Tensor? initial_state, "
    "Tensor? cu_seqlens, Tensor? A_log, Tensor? dt_bias, str variant, int num_householder, float? scale, "
    "bool output_final_state, bool state_v_first, bool use_qk_l2norm_in_kernel, bool use_gate_in_kernel, "
    "float? lower_bound, bool use_beta_sigmoid_in_kernel, bool allow_neg_eigval, bool batch_invariant, str? engine"
)
_OPERANDS = len(Operands._fields)
_INFERENCE_INPUTS = Operands._fields + Serving._fields[:_SERVING_TENSORS]
_INFERENCE_OPTIONS = Options._fields[:-1] + Serving._fields[_SERVING_TENSORS:]
DEFAULTS = tuple((name, Options._field_defaults.get(name)) for name in (*Operands._fields, *Options._fields))
"""The name and the default of each of those arguments."""


def _split(arguments: tuple[Any, ...]) -> tuple[Operands, Options]:
    return Operands(*arguments[:_OPERANDS]), Options(*arguments[_OPERANDS:])


def _run(op: str, arguments: tuple[Any, ...], **tensors: Tensor | None) -> dict[str, Tensor]:
    options: dict[str, Hashable] = dict(zip(Options._fields, arguments[_OPERANDS:-1], strict=False))
    inputs = dict(zip(Operands._fields, arguments, strict=False), **tensors)
    return run_op(op, inputs, options, arguments[-1])


def _empty_state(x: Operands, options: Options, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
    sequences = x.q.shape[0] if x.cu_seqlens is None else x.cu_seqlens.shape[0] - 1
    matrix = (width, x.q.shape[3]) if options.state_v_first else (x.q.shape[3], width)
    return x.q.new_empty((sequences, x.v.shape[2], *matrix), dtype=dtype)


def _differentiable(x: Operands) -> dict[str, Tensor]:
    return {name: t for name, t in zip(x._fields, x, strict=True) if t is not None and name != "cu_seqlens"}


def _delta_rule(*arguments: Any) -> list[Tensor]:
    return in_order(_run("delta_rule", arguments), "o", "final_state")


def _fake_forward(*arguments: Any) -> list[Tensor]:
    x, options = _split(arguments)
    o = x.v.new_empty((*x.q.shape[:2], torch.sym_max(x.q.shape[2], x.v.shape[2]), x.v.shape[3]))
    dtype = torch.float32 if x.initial_state is None else x.initial_state.dtype
    return [o, _empty_state(x, options, x.v.shape[3], dtype)] if options.output_final_state else [o]


def _delta_rule_inference(*arguments: Any) -> tuple[Tensor, Tensor]:
    """The forward pass outside autograd, with the serving arguments.

    An operator that writes in place cannot return a list, so a final state that is not asked for is an empty tensor.
    """
    shared = arguments[_SERVING_ARGUMENTS:]
    inputs = dict(zip(_INFERENCE_INPUTS, shared[:_OPERANDS] + arguments[:_SERVING_TENSORS], strict=True))
    options = zip(
        _INFERENCE_OPTIONS, shared[_OPERANDS:-1] + arguments[_SERVING_TENSORS:_SERVING_ARGUMENTS], strict=True
    )
    outputs = run_op("delta_rule", inputs, dict(options), shared[-1])
    return outputs["o"], outputs["final_state"] if "final_state" in outputs else outputs["o"].new_empty(0)


def _fake_inference(*arguments: Any) -> tuple[Tensor, Tensor]:
    o, *states = _fake_forward(*arguments[_SERVING_ARGUMENTS:])
    return o, states[0] if states else o.new_empty(0)


def _delta_rule_backward(d_o: Tensor, d_final_state: Tensor | None, *arguments: Any) -> list[Tensor]:
    outputs = _run("delta_rule_backward", arguments, d_o=d_o, d_final_state=d_final_state)
    return [outputs[f"d_{name}"] for name in _differentiable(_split(arguments)[0])]


def _fake_backward(d_o: Tensor, d_final_state: Tensor | None, *arguments: Any) -> list[Tensor]:
    return [t.new_empty(t.shape) for t in _differentiable(_split(arguments)[0]).values()]


def _delta_rule_summary(*arguments: Any) -> list[Tensor]:
    return in_order(_run("delta_rule_summary", arguments), "transition", "state")


def _fake_summary(*arguments: Any) -> list[Tensor]:
    x, options = _split(arguments)
    return [_empty_state(x, options, x.q.shape[3]), _empty_state(x, options, x.v.shape[3])]


def _delta_rule_summary_backward(d_o: Tensor, *arguments: Any) -> list[Tensor]:
    return [_run("delta_rule_summary_backward", arguments, d_o=d_o)["d_state"]]


def _fake_summary_backward(d_o: Tensor, *arguments: Any) -> list[Tensor]:
    return _fake_summary(*arguments)[1:]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, ctx.options = _split(inputs)
    ctx.save_for_backward(*x)


def _differentiate(ctx: Any, gradients: list[Tensor]) -> tuple[Tensor | None, ...]:
    x, options = Operands(*ctx.saved_tensors), ctx.options
    results = backward(gradients[0], gradients[1] if options.output_final_state else None, *x, *options)
    by_name = dict(zip(_differentiable(x), results, strict=True))
    return tuple(by_name.get(name) for name in (*x._fields, *options._fields))


forward = define(
    _delta_rule, _fake_forward, schema=f"({_ARGUMENTS}) -> Tensor[]", backward=_differentiate, setup_context=_save
)
inference = define(_delta_rule_inference, _fake_inference, schema=f"({_SERVING}, {_ARGUMENTS}) -> (Tensor, Tensor)")
backward = define(
    _delta_rule_backward,
    _fake_backward,
    schema=f"(Tensor d_o, Tensor? d_final_state, {_ARGUMENTS}) -> Tensor[]",
    backward=refuse_second_derivative,
)
summary = define(_delta_rule_summary, _fake_summary, schema=f"({_ARGUMENTS}) -> Tensor[]")
summary_backward = define(
    _delta_rule_summary_backward, _fake_summary_backward, schema=f"(Tensor d_o, {_ARGUMENTS}) -> Tensor[]"
)
