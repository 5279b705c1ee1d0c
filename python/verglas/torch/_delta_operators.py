"""The `verglas::delta_rule*` operators, which all four variants share."""

from typing import Any

import torch
from torch import Tensor

from verglas.torch._autograd import Arguments, Results
from verglas.torch._operator import Operator, gradients_like, sequences_of
from verglas.torch._saved_states import empty_saved_states

_DIFFERENTIABLE = ("q", "k", "v", "g", "beta", "b", "w", "initial_state", "A_log", "dt_bias")


def _empty_state(q: Tensor, v: Tensor, others: Arguments, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
    matrix = (width, q.shape[3]) if others["state_v_first"] else (q.shape[3], width)
    return q.new_empty((sequences_of(q, others["cu_seqlens"]), v.shape[2], *matrix), dtype=dtype)


def _fake_forward(q: Tensor, v: Tensor, initial_state: Tensor | None, **others: Any) -> Results:
    o = v.new_empty((*q.shape[:2], torch.sym_max(q.shape[2], v.shape[2]), v.shape[3]))
    dtype = torch.float32 if initial_state is None else initial_state.dtype
    outputs: dict[str, Tensor | None] = {"o": o}
    if others["output_final_state"]:
        outputs["final_state"] = _empty_state(q, v, others, v.shape[3], dtype)
    if others["output_saved_states"]:
        sizes = v.shape[2], q.shape[3], v.shape[3]
        outputs["saved_states"] = empty_saved_states(v, others["cu_seqlens"], others["variant"], *sizes)
    return outputs


def _fake_summary(q: Tensor, v: Tensor, **others: Any) -> Results:
    return {"transition": _empty_state(q, v, others, q.shape[3]), "state": _empty_state(q, v, others, v.shape[3])}


backward = Operator("delta_rule_backward", gradients_like(*_DIFFERENTIABLE))
forward = Operator(
    "delta_rule", _fake_forward, saves=(*_DIFFERENTIABLE, "cu_seqlens", "saved_states"), backward=backward.gradients
)
summary = Operator("delta_rule_summary", _fake_summary)
summary_backward = Operator("delta_rule_summary_backward", lambda **x: {"d_state": _fake_summary(**x)["state"]})
