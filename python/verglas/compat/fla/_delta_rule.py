"""FLA's delta-rule functions. Its chunked and recurrent forms are one op here: the planner picks the kernel."""

from typing import Any

import torch
from torch import Tensor

from verglas.torch._delta_rule import (
    Result,
    gated_delta_net,
    gated_delta_net_v2,
    gated_delta_product,
    kimi_delta_attention,
)
from verglas.torch._replay import replayed

_UNSUPPORTED = (
    "cp_context",
    "return_intermediate_states",
    "gv",
    "head_first",
    "ssm_state_indices",
    "num_accepted_tokens",
    "inplace_final_state",
)
_SHARED = (
    "scale",
    "initial_state",
    "output_final_state",
    "state_v_first",
    "cu_seqlens",
    "use_qk_l2norm_in_kernel",
    "use_beta_sigmoid_in_kernel",
    "allow_neg_eigval",
)
_GATE = ("use_gate_in_kernel", "A_log", "dt_bias", "lower_bound")


def _keywords(**given: Any) -> dict[str, Any]:
    """Verglas's keywords for FLA's. Like FLA, this drops those it does not know: models pass all of theirs along."""
    for name in _UNSUPPORTED:
        if given.get(name) is not None and given[name] is not False:
            raise NotImplementedError(f"verglas.compat.fla does not support {name}")
    if given.get("transpose_state_layout"):
        given["state_v_first"] = True
    names = _SHARED + _GATE if given.get("use_gate_in_kernel") else _SHARED
    return {name: given[name] for name in names if name in given}


def _constant_gate(value: float, q: Tensor, v: Tensor) -> Tensor:
    return q.new_full((), value, dtype=torch.float32).expand(*q.shape[:2], v.shape[2])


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
) -> Result:
    """See `verglas.torch.gated_delta_net`."""
    kwargs.pop("lower_bound", None)  # FLA bounds only its vector gates.
    keywords = _keywords(
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        state_v_first=state_v_first,
        cu_seqlens=cu_seqlens,
        cp_context=cp_context,
        return_intermediate_states=return_intermediate_states,
        **kwargs,
    )
    return gated_delta_net(q, k, v, g, beta, **keywords)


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
) -> Result:
    """See `verglas.torch.kimi_delta_attention`."""
    keywords = _keywords(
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
        cp_context=cp_context,
        **kwargs,
    )
    return kimi_delta_attention(q, k, v, g, beta, **keywords)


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
) -> Result:
    """See `verglas.torch.gated_delta_net_v2`."""
    keywords = _keywords(
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_gate_in_kernel=use_gate_in_kernel,
        cu_seqlens=cu_seqlens,
        lower_bound=lower_bound,
        return_intermediate_states=return_intermediate_states,
        state_v_first=state_v_first,
        cp_context=cp_context,
        **kwargs,
    )
    return gated_delta_net_v2(q, k, v, g, b, w, **keywords)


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
    keywords = _keywords(
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        cu_seqlens=cu_seqlens,
        cp_context=cp_context,
    )
    g = _constant_gate(0, q, v) if g is None else g
    return gated_delta_product(q, k, v, g, beta, num_householder, **keywords)


@replayed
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
    """See `verglas.torch.gated_delta_net`. gk is a log decay for each channel of the keys; beta is 1 by default."""
    kwargs.pop("lower_bound", None)  # FLA bounds only its vector gates.
    keywords = _keywords(
        gv=gv,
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
        **kwargs,
    )
    if use_gate_in_kernel and g is None:
        raise ValueError("fused_recurrent_gated_delta_rule: use_gate_in_kernel is true, but g is missing")
    beta = _constant_gate(1, q, v) if beta is None else beta
    if gk is None:
        return gated_delta_net(q, k, v, _constant_gate(0, q, v) if g is None else g, beta, **keywords)
    if use_gate_in_kernel:
        raise NotImplementedError("verglas.compat.fla does not support gk with use_gate_in_kernel")
    return kimi_delta_attention(q, k, v, gk if g is None else gk.float() + g[..., None], beta, **keywords)


@replayed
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
    """See `verglas.torch.kimi_delta_attention`."""
    keywords = _keywords(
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
        **kwargs,
    )
    return kimi_delta_attention(q, k, v, g, beta, **keywords)


@replayed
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
    keywords = _keywords(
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
        **kwargs,
    )
    return gated_delta_net_v2(q, k, v, g, b, w, **keywords)
