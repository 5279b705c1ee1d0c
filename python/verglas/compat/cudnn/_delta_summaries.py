"""cuDNN Frontend's summaries of its linear attention. They are float32 and have no gradients.

A sequence takes a V-first state S to S M + H, and the gradient D of its final state to D M' + G. A given
`initial_state` or `d_final_state` is already folded into H or G. `output_context` appends an empty tensor.
"""

# mypy: disable-error-code="empty-body"

from typing import Any

from torch import Tensor

from verglas.compat.cudnn._arguments import declared
from verglas.compat.cudnn._delta_calls import summarise, summarise_backward


@declared(summarise)
def gated_delta_net_summary(
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    cu_seqlens: Tensor,
    *,
    initial_state: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    gate_domain: str = "log",
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    batch_invariant: bool = False,
    plan_name: str | None = None,
    output_context: bool = False,
) -> tuple[Tensor, ...]:
    """H and M of `gated_delta_net`."""


@declared(summarise_backward)
def gated_delta_net_summary_bwd(
    q: Tensor,
    k: Tensor,
    g: Tensor,
    beta: Tensor,
    dO: Tensor,
    cu_seqlens: Tensor,
    *,
    scale: float | None = None,
    d_final_state: Tensor | None = None,
    output_transition: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    gate_domain: str = "log",
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    batch_invariant: bool = False,
    plan_name: str | None = None,
    output_context: bool = False,
    checkpoint_every_n_tokens: int = 0,
) -> Any:
    """G of `gated_delta_net`, and with `output_transition` also M'."""


@declared(summarise)
def kimi_delta_attention_summary(
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    cu_seqlens: Tensor,
    *,
    initial_state: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    gate_lower_bound: float | None = None,
    gate_domain: str = "log",
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    batch_invariant: bool = False,
    plan_name: str | None = None,
) -> tuple[Tensor, ...]:
    """H and M of `kimi_delta_attention`."""


@declared(summarise_backward)
def kimi_delta_attention_summary_bwd(
    q: Tensor,
    k: Tensor,
    g: Tensor,
    beta: Tensor,
    dO: Tensor,
    cu_seqlens: Tensor,
    *,
    scale: float | None = None,
    d_final_state: Tensor | None = None,
    output_transition: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    gate_lower_bound: float | None = None,
    gate_domain: str = "log",
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    batch_invariant: bool = False,
    plan_name: str | None = None,
    output_context: bool = False,
    checkpoint_every_n_tokens: int = 0,
) -> Any:
    """G of `kimi_delta_attention`, and with `output_transition` also M'."""


@declared(summarise)
def gated_delta_net_v2_summary(
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    w: Tensor,
    cu_seqlens: Tensor,
    *,
    initial_state: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    beta_guard: bool = False,
    safe_gate: bool = False,
    gate_domain: str = "log",
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    batch_invariant: bool = False,
    plan_name: str | None = None,
) -> tuple[Tensor, ...]:
    """H and M of `gated_delta_net_v2`."""


@declared(summarise_backward)
def gated_delta_net_v2_summary_bwd(
    q: Tensor,
    k: Tensor,
    g: Tensor,
    beta: Tensor,
    dO: Tensor,
    cu_seqlens: Tensor,
    *,
    scale: float | None = None,
    d_final_state: Tensor | None = None,
    output_transition: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    beta_guard: bool = False,
    safe_gate: bool = False,
    gate_domain: str = "log",
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    batch_invariant: bool = False,
    plan_name: str | None = None,
    output_context: bool = False,
    checkpoint_every_n_tokens: int = 0,
) -> Any:
    """G of `gated_delta_net_v2`, and with `output_transition` also M'."""


@declared(summarise)
def gated_delta_product_summary(
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    cu_seqlens: Tensor,
    num_householder: int,
    *,
    initial_state: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    gate_domain: str = "log",
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    batch_invariant: bool = False,
    plan_name: str | None = None,
    output_context: bool = False,
    qk_l2norm_eps: float | None = None,
) -> tuple[Tensor, ...]:
    """H and M of `gated_delta_product`."""


@declared(summarise_backward)
def gated_delta_product_summary_bwd(
    q: Tensor,
    k: Tensor,
    g: Tensor,
    beta: Tensor,
    dO: Tensor,
    cu_seqlens: Tensor,
    num_householder: int,
    *,
    scale: float | None = None,
    d_final_state: Tensor | None = None,
    output_transition: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    gate_domain: str = "log",
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    batch_invariant: bool = False,
    plan_name: str | None = None,
    output_context: bool = False,
    checkpoint_every_n_tokens: int = 0,
    qk_l2norm_eps: float | None = None,
) -> Any:
    """G of `gated_delta_product`, and with `output_transition` also M'."""
