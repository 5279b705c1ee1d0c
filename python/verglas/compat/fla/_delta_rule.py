"""FLA's delta-rule functions. Its chunked and recurrent forms are one op here: the planner picks the kernel.

As in FLA, the chunked functions give o in q's dtype, and the recurrent ones in v's.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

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


def _chunked(name: str, function: Function, kwargs: Arguments, **named: Any) -> ChunkedResult:
    arguments = translate(name, kwargs, **named)
    if not named["return_intermediate_states"]:
        o, final_state = attend(function, arguments)
        return o.to(named["q"].dtype), final_state
    check_static_shapes(named)
    chunk_size = kwargs.get("chunk_size", 64)
    o, final_state, states = attend_with_chunk_states(function, arguments, chunk_size, named["cu_seqlens_cpu"])
    return o.to(named["q"].dtype), final_state, states.to(named["k"].dtype)


def _recurrent(function: Function, arguments: Arguments, dtype: torch.dtype, gv: Tensor | None = None) -> Result:
    is_by_column = gv is not None or ("beta" in arguments and arguments["beta"].dim() == 4)
    o, final_state = attend_by_column(function, arguments, gv) if is_by_column else attend(function, arguments)
    return o.to(dtype), final_state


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
    return _chunked(
        "chunk_gated_delta_rule",
        gated_delta_net,
        kwargs,
        q=q,
        k=k,
        v=v,
        g=g,
        beta=beta,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        state_v_first=state_v_first,
        cu_seqlens=cu_seqlens,
        cu_seqlens_cpu=cu_seqlens_cpu,
        cp_context=cp_context,
        return_intermediate_states=return_intermediate_states,
        use_graph=use_graph,
    )


@fast_path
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
    return _chunked(
        "chunk_kda",
        kimi_delta_attention,
        kwargs,
        q=q,
        k=k,
        v=v,
        g=g,
        beta=beta,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_gate_in_kernel=use_gate_in_kernel,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        lower_bound=lower_bound,
        return_intermediate_states=return_intermediate_states,
        state_v_first=state_v_first,
        cu_seqlens=cu_seqlens,
        cu_seqlens_cpu=cu_seqlens_cpu,
        cp_context=cp_context,
        use_graph=use_graph,
    )


@fast_path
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
    return _chunked(
        "chunk_gdn2",
        gated_delta_net_v2,
        kwargs,
        q=q,
        k=k,
        v=v,
        g=g,
        b=b,
        w=w,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_gate_in_kernel=use_gate_in_kernel,
        cu_seqlens=cu_seqlens,
        cu_seqlens_cpu=cu_seqlens_cpu,
        lower_bound=lower_bound,
        return_intermediate_states=return_intermediate_states,
        state_v_first=state_v_first,
        cp_context=cp_context,
    )


@fast_path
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
    g = _constant_gate(0, q, v) if g is None else g
    arguments = translate(
        "chunk_gated_delta_product",
        {},
        q=q,
        k=k,
        v=v,
        g=g,
        beta=beta,
        num_householder=num_householder,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        cu_seqlens=cu_seqlens,
        cp_context=cp_context,
    )
    o, final_state = attend(gated_delta_product, arguments)
    return o.to(q.dtype), final_state


@fast_path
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
    if use_gate_in_kernel and g is None:
        raise ValueError("fused_recurrent_gated_delta_rule: use_gate_in_kernel is true, but g is missing")
    g = _constant_gate(0, q, v) if g is None else g
    beta = _constant_gate(1, q, v) if beta is None else beta
    arguments = translate(
        "fused_recurrent_gated_delta_rule",
        kwargs,
        q=q,
        k=k,
        v=v,
        g=g,
        beta=beta,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_gate_in_kernel=use_gate_in_kernel,
        A_log=A_log,
        dt_bias=dt_bias,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        state_v_first=state_v_first,
        cu_seqlens=cu_seqlens,
    )
    if gk is not None or gv is not None:
        arguments = _with_activated_gate(arguments)
    if gk is None:
        return _recurrent(gated_delta_net, arguments, v.dtype, gv)
    return _recurrent(kimi_delta_attention, arguments | {"g": arguments["g"][..., None] + gk.float()}, v.dtype, gv)


@fast_path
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
    arguments = translate(
        "fused_recurrent_kda",
        kwargs,
        q=q,
        k=k,
        v=v,
        g=g,
        beta=beta,
        A_log=A_log,
        dt_bias=dt_bias,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_gate_in_kernel=use_gate_in_kernel,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        lower_bound=lower_bound,
        state_v_first=state_v_first,
        cu_seqlens=cu_seqlens,
    )
    return _recurrent(kimi_delta_attention, arguments, v.dtype)


@fast_path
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
    arguments = translate(
        "fused_recurrent_gdn2",
        kwargs,
        q=q,
        k=k,
        v=v,
        g=g,
        b=b,
        w=w,
        A_log=A_log,
        dt_bias=dt_bias,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_gate_in_kernel=use_gate_in_kernel,
        lower_bound=lower_bound,
        state_v_first=state_v_first,
        cu_seqlens=cu_seqlens,
    )
    return _recurrent(gated_delta_net_v2, arguments, v.dtype)
