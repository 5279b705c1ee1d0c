"""cuDNN Frontend's linear attention: packed [T,H,D] inputs and V-first states.

Each returns o and the final state, which is empty unless it is asked for; then checkpoints, if they are. With preceding
summaries, it always returns checkpoints, which may be empty, and then the state that the summaries compose.
"""

# mypy: disable-error-code="empty-body"

from functools import partial

import torch
from torch import Tensor

import verglas.torch
from verglas.compat.cudnn._arguments import declared
from verglas.compat.cudnn._delta_calls import attend


@declared(partial(attend, verglas.torch.gated_delta_net))
def gated_delta_net(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    cu_seqlens: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    batch_invariant: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    gate_domain: str = "log",
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    checkpoint_every_n_tokens: int = 0,
    checkpoint_dtype: torch.dtype | None = None,
    plan_name: str | None = None,
    overwrite_initial_state: bool = False,
    state_indices: Tensor | None = None,
    preceding_state_update: Tensor | None = None,
    preceding_transition: Tensor | None = None,
    context: Tensor | None = None,
    checkpoint_after_block: bool = False,
    output_context: bool = False,
) -> tuple[Tensor, ...]:
    """See `verglas.torch.gated_delta_net`. `safe_gate` is its `use_gate_in_kernel`."""


@declared(partial(attend, verglas.torch.kimi_delta_attention))
def kimi_delta_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    cu_seqlens: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    batch_invariant: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    gate_lower_bound: float | None = None,
    gate_domain: str = "log",
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    checkpoint_every_n_tokens: int = 0,
    checkpoint_dtype: torch.dtype | None = None,
    plan_name: str | None = None,
    overwrite_initial_state: bool = False,
    state_indices: Tensor | None = None,
    preceding_state_update: Tensor | None = None,
    preceding_transition: Tensor | None = None,
    checkpoint_after_block: bool = False,
    output_context: bool = False,
) -> tuple[Tensor, ...]:
    """See `verglas.torch.kimi_delta_attention`. `safe_gate` is its `use_gate_in_kernel` with a `lower_bound`."""


@declared(partial(attend, verglas.torch.gated_delta_net_v2))
def gated_delta_net_v2(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    w: Tensor,
    cu_seqlens: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    batch_invariant: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    beta_guard: bool = False,
    safe_gate: bool = False,
    gate_domain: str = "log",
    gate_lower_bound: float | None = None,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    checkpoint_every_n_tokens: int = 0,
    checkpoint_dtype: torch.dtype | None = None,
    plan_name: str | None = None,
    overwrite_initial_state: bool = False,
    state_indices: Tensor | None = None,
    preceding_state_update: Tensor | None = None,
    preceding_transition: Tensor | None = None,
    checkpoint_after_block: bool = False,
    output_context: bool = False,
) -> tuple[Tensor, ...]:
    """See `verglas.torch.gated_delta_net_v2`, whose b is `beta`. `use_beta_sigmoid_in_kernel` leaves w alone."""


@declared(partial(attend, verglas.torch.gated_delta_product))
def gated_delta_product(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    cu_seqlens: Tensor,
    num_householder: int,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    batch_invariant: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    gate_domain: str = "log",
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    checkpoint_every_n_tokens: int = 0,
    checkpoint_dtype: torch.dtype | None = None,
    plan_name: str | None = None,
    overwrite_initial_state: bool = False,
    state_indices: Tensor | None = None,
    preceding_state_update: Tensor | None = None,
    preceding_transition: Tensor | None = None,
    context: Tensor | None = None,
    checkpoint_after_block: bool = False,
    output_context: bool = False,
    qk_l2norm_eps: float | None = None,
) -> tuple[Tensor, ...]:
    """See `verglas.torch.gated_delta_product`. k, v and beta may also have the updates as a second axis."""
