"""cuDNN Frontend's linear attention: packed [T,H,D] inputs and V-first states.

Each returns o and the final state, which is empty unless it is asked for; then checkpoints, if they are.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec

import torch
from torch import Tensor

import verglas.torch
from verglas.compat._autocast import without_autocast
from verglas.compat.cudnn._arguments import Arguments, look_up, refuse_unsupported
from verglas.compat.cudnn._states import checkpoint_keywords, results_of, state_keywords
from verglas.torch._delta_rule import Result

_P = ParamSpec("_P")
_SAME_NAMES = (
    "scale",
    "cu_seqlens",
    "use_qk_l2norm_in_kernel",
    "batch_invariant",
    "use_beta_sigmoid_in_kernel",
    "allow_neg_eigval",
)


def _operands(given: Arguments) -> list[Tensor]:
    """q, k, v and the gates, as a batch of one."""
    q, k, v, g, beta = (given[name] for name in ("q", "k", "v", "g", "beta"))
    if "num_householder" in given:
        k, v, beta = k.flatten(0, -3), v.flatten(0, -3), beta.flatten(0, -2)
    for name, x in (("q", q), ("k", k), ("v", v)):
        if x.dim() != 3:
            raise ValueError(f"{name} has shape {list(x.shape)}, but it must be [tokens, heads, size]")
    # Here each query head has a state and gates of its own, and keys may have more heads than queries.
    if q.shape[1] > v.shape[1]:
        v = v.repeat_interleave(q.shape[1] // v.shape[1], dim=1)
    if k.shape[1] > q.shape[1]:
        q = q.repeat_interleave(k.shape[1] // q.shape[1], dim=1)
    if look_up("gate_domain", given["gate_domain"], {"log": False, "linear": True}):
        if given["safe_gate"]:
            raise ValueError('safe_gate must be false with gate_domain="linear"')
        g = g.float().clamp(min=1e-10).log()
    if {g.dtype, q.dtype} == {torch.bfloat16, torch.float16}:
        g = g.float()
    return [x[None] for x in (q, k, v, g, beta, *([given["w"]] if "w" in given else []))]


def _keywords(given: Arguments) -> dict[str, Any]:
    keywords = {name: given[name] for name in (*_SAME_NAMES, "num_householder") if name in given}
    keywords |= {"use_gate_in_kernel": given["safe_gate"], "A_log": given["a_log"], "dt_bias": given["dt_bias"]}
    if given["safe_gate"] and "gate_lower_bound" in given:
        keywords["lower_bound"] = -5.0 if given["gate_lower_bound"] is None else given["gate_lower_bound"]
    return keywords | {"state_v_first": True}


def _attend(function: Callable[..., Result], given: Arguments) -> tuple[Tensor, ...]:
    refuse_unsupported(given)
    if "w" in given and given["use_beta_sigmoid_in_kernel"]:  # Verglas's own option would pass w through it too.
        beta = given["beta"].float().sigmoid() * (2 if given["allow_neg_eigval"] else 1)
        given = {
            **given,
            "beta": beta.to(given["beta"].dtype),
            "use_beta_sigmoid_in_kernel": False,
            "allow_neg_eigval": False,
        }
    operands = _operands(given)
    states = state_keywords(given) | checkpoint_keywords(given, operands[2], given["k"].shape[-1])
    with without_autocast(given["q"]):
        o, final_state = function(*operands, **_keywords(given), **states)
    results = results_of(given, states, o, final_state)
    if given["output_context"]:  # The backward pass needs only the inputs.
        results.append(o.new_empty(0, dtype=torch.uint8))
    return tuple(results)


def _adapted(declaration: Callable[_P, Any]) -> Callable[_P, tuple[Tensor, ...]]:
    """`declaration` has the signature, and returns the function that does the work on the translated arguments."""
    defaults = {name: x.default for name, x in inspect.signature(declaration).parameters.items()}
    names = list(defaults)

    @functools.wraps(declaration)
    def call(*arguments: _P.args, **keywords: _P.kwargs) -> tuple[Tensor, ...]:
        function = declaration(*arguments, **keywords)
        by_position = {names[i]: x for i, x in enumerate(arguments)}
        return _attend(function, {**defaults, **by_position, **keywords})

    return call


@_adapted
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
) -> Any:
    """See `verglas.torch.gated_delta_net`. `safe_gate` is its `use_gate_in_kernel`."""
    return verglas.torch.gated_delta_net


@_adapted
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
) -> Any:
    """See `verglas.torch.kimi_delta_attention`. `safe_gate` is its `use_gate_in_kernel` with a `lower_bound`."""
    return verglas.torch.kimi_delta_attention


@_adapted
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
) -> Any:
    """See `verglas.torch.gated_delta_net_v2`, whose b is `beta`. `use_beta_sigmoid_in_kernel` leaves w alone."""
    return verglas.torch.gated_delta_net_v2


@_adapted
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
) -> Any:
    """See `verglas.torch.gated_delta_product`. k, v and beta may also have the updates as a second axis."""
    return verglas.torch.gated_delta_product
