"""Delta-rule linear attention."""

# mypy: disable-error-code="empty-body"

from typing import Any

from jax import Array

from verglas._declarations import implemented_by
from verglas._engines import runs_on_hopper
from verglas.jax._primitive import Engines, engine_names
from verglas.jax._vjp import Result, differentiable, saves_states, with_states


def _attend(variant: str, arguments: dict[str, Any]) -> Result:
    saves = saves_states(arguments) and arguments["q"].dtype != "float32"
    saves = saves and runs_on_hopper("cuda:0", engine_names(arguments.get("engine")))  # Only `hopper` reads them.
    given = arguments | {"variant": variant}
    outputs = differentiable("delta_rule", given, ["delta_rule_backward"], {"output_saved_states": saves})
    return with_states(outputs["o"], outputs)


@implemented_by(_attend)
def gated_delta_net(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    *,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Array | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Array | None = None,
    dt_bias: Array | None = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    batch_invariant: bool = False,
    recompute: bool = False,
    engine: Engines = None,
    state_pool: Array | None = None,
    state_indices: Array | None = None,
    null_slot: int | None = None,
    has_initial_state: Array | None = None,
    num_accepted_tokens: Array | None = None,
    checkpoints: Array | None = None,
    checkpoint_every_n_tokens: int | None = None,
    checkpoint_offsets: Array | None = None,
    checkpoint_indices: Array | None = None,
    draft_states: Array | None = None,
    draft_indices: Array | None = None,
    draft_parents: Array | None = None,
) -> Result:
    """See `verglas.torch.gated_delta_net`."""


@implemented_by(_attend)
def kimi_delta_attention(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    *,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Array | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Array | None = None,
    dt_bias: Array | None = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    batch_invariant: bool = False,
    recompute: bool = False,
    engine: Engines = None,
    state_pool: Array | None = None,
    state_indices: Array | None = None,
    null_slot: int | None = None,
    has_initial_state: Array | None = None,
    num_accepted_tokens: Array | None = None,
    checkpoints: Array | None = None,
    checkpoint_every_n_tokens: int | None = None,
    checkpoint_offsets: Array | None = None,
    checkpoint_indices: Array | None = None,
    draft_states: Array | None = None,
    draft_indices: Array | None = None,
    draft_parents: Array | None = None,
) -> Result:
    """See `verglas.torch.kimi_delta_attention`."""


@implemented_by(_attend)
def gated_delta_net_v2(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    b: Array,
    w: Array,
    *,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Array | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Array | None = None,
    dt_bias: Array | None = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    batch_invariant: bool = False,
    recompute: bool = False,
    engine: Engines = None,
    state_pool: Array | None = None,
    state_indices: Array | None = None,
    null_slot: int | None = None,
    has_initial_state: Array | None = None,
    num_accepted_tokens: Array | None = None,
    checkpoints: Array | None = None,
    checkpoint_every_n_tokens: int | None = None,
    checkpoint_offsets: Array | None = None,
    checkpoint_indices: Array | None = None,
    draft_states: Array | None = None,
    draft_indices: Array | None = None,
    draft_parents: Array | None = None,
) -> Result:
    """See `verglas.torch.gated_delta_net_v2`."""


@implemented_by(_attend)
def gated_delta_product(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    num_householder: int,
    *,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Array | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Array | None = None,
    dt_bias: Array | None = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    batch_invariant: bool = False,
    recompute: bool = False,
    engine: Engines = None,
    state_pool: Array | None = None,
    state_indices: Array | None = None,
    null_slot: int | None = None,
    has_initial_state: Array | None = None,
    num_accepted_tokens: Array | None = None,
    checkpoints: Array | None = None,
    checkpoint_every_n_tokens: int | None = None,
    checkpoint_offsets: Array | None = None,
    checkpoint_indices: Array | None = None,
    draft_states: Array | None = None,
    draft_indices: Array | None = None,
    draft_parents: Array | None = None,
) -> Result:
    """See `verglas.torch.gated_delta_product`."""
