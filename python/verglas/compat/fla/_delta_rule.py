"""FLA's delta-rule functions. Its chunked and recurrent forms are one op here: the planner picks the kernel.

As in FLA, the chunked functions give o in q's dtype, and the recurrent ones in v's.
"""

# mypy: disable-error-code="empty-body"

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from verglas._declarations import implemented_by
from verglas.compat.fla._arguments import Arguments, Function, attend, translate
from verglas.compat.fla._chunk_states import attend_with_chunk_states
from verglas.compat.fla._value_gates import attend_by_column
from verglas.torch._delta_rule import (
    Result,
    gated_delta_net,
    gated_delta_net_v2,
    gated_delta_product,
    kimi_delta_attention,
)
from verglas.torch._fast_path import fast_path

ChunkedResult = Result | tuple[Tensor, Tensor | None, Tensor]
"""o and the final state or None; with `return_intermediate_states` also the state that enters each chunk."""


def check_static_shapes(named: Arguments) -> None:
    """With `use_graph` FLA pads the intermediate states of packed sequences to a count that needs no offsets."""
    if named.get("return_intermediate_states") and named.get("use_graph") and named.get("cu_seqlens") is not None:
        raise NotImplementedError("verglas.compat.fla does not support return_intermediate_states with use_graph")


def _chunked(function: Function, name: str, named: Arguments) -> ChunkedResult:
    arguments = translate(name, named)
    if not named.get("return_intermediate_states"):
        o, final_state = attend(function, arguments)
        return o.to(named["q"].dtype), final_state
    check_static_shapes(named)
    chunk_size = named["kwargs"].get("chunk_size", 64)
    o, final_state, states = attend_with_chunk_states(function, arguments, chunk_size, named.get("cu_seqlens_cpu"))
    return o.to(named["q"].dtype), final_state, states.to(named["k"].dtype)


def _recurrent(function: Function, name: str, named: Arguments) -> Result:
    arguments, gk, gv = translate(name, named), named.get("gk"), named.get("gv")
    if gk is not None or gv is not None:
        arguments = _with_activated_gate(arguments)
    if gk is not None:
        function, arguments = kimi_delta_attention, arguments | {"g": arguments["g"][..., None] + gk.float()}
    is_by_column = gv is not None or ("beta" in arguments and arguments["beta"].dim() == 4)
    o, final_state = attend_by_column(function, arguments, gv) if is_by_column else attend(function, arguments)
    return o.to(named["v"].dtype), final_state


def _with_default_gates(run: Callable[..., Any], function: Function, name: str, named: Arguments) -> Any:
    """Without g nothing decays, and without beta it is 1."""
    if named.get("use_gate_in_kernel") and named.get("g") is None:
        raise ValueError(f"{name}: use_gate_in_kernel is true, but g is missing")
    missing = {gate: value for gate, value in (("g", 0), ("beta", 1)) if named.get(gate) is None}
    gates = {gate: _constant_gate(value, named["q"], named["v"]) for gate, value in missing.items()}
    return run(function, name, {**named, **gates})


def _constant_gate(value: float, q: Tensor, v: Tensor) -> Tensor:
    return q.new_full((), value, dtype=torch.float32).expand(*q.shape[:2], v.shape[2])


def _with_activated_gate(arguments: Arguments) -> dict[str, Any]:
    """Applies the scalar gate's activation here, so that other decays can be added to it."""
    others = dict(arguments)
    g, a_log, dt_bias = others["g"].float(), others.pop("A_log", None), others.pop("dt_bias", None)
    if others.pop("use_gate_in_kernel", False):
        g = -softplus(g if dt_bias is None else g + dt_bias)
        g = g if a_log is None else a_log.float().exp() * g
    return others | {"g": g}


@fast_path
@implemented_by(_chunked, gated_delta_net)
def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: object = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> ChunkedResult:
    """See `verglas.torch.gated_delta_net`."""


@fast_path
@implemented_by(_chunked, kimi_delta_attention)
def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: object = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> ChunkedResult:
    """See `verglas.torch.kimi_delta_attention`."""


@fast_path
@implemented_by(_chunked, gated_delta_net_v2)
def chunk_gdn2(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    b: Tensor,
    w: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cp_context: object = None,
    **kwargs: Any,
) -> ChunkedResult:
    """See `verglas.torch.gated_delta_net_v2`."""


@fast_path
@implemented_by(_with_default_gates, _chunked, gated_delta_product)
def chunk_gated_delta_product(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor,
    num_householder: int,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: object = None,
) -> Result:
    """See `verglas.torch.gated_delta_product`. Without g nothing decays."""


@fast_path
@implemented_by(_with_default_gates, _recurrent, gated_delta_net)
def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Result:
    """See `verglas.torch.gated_delta_net`. beta is 1 by default, and may be [B,T,HV,V].

    gk and gv are further log decays, for each channel of the keys and of the values.
    """


@fast_path
@implemented_by(_recurrent, kimi_delta_attention)
def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Result:
    """See `verglas.torch.kimi_delta_attention`. beta may be [B,T,HV,V]."""


@fast_path
@implemented_by(_recurrent, gated_delta_net_v2)
def fused_recurrent_gdn2(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    b: Tensor,
    w: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Result:
    """See `verglas.torch.gated_delta_net_v2`."""
