"""Delta-rule linear attention. For each sequence and value head, with a K x V state S (* is elementwise):

S <- diag(exp g_t) S
S <- S + k_t (w_t * v_t - S' (b_t * k_t))'
o_t = scale S' q_t
"""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar

import torch
from torch import Tensor

from verglas.torch import _delta_operators as operators
from verglas.torch._fast_path import fast_path
from verglas.torch._operator import autocast, needs_gradient
from verglas.torch._runtime import Engines

if TYPE_CHECKING:
    from typing_extensions import Unpack

Result = tuple[Tensor, Tensor | None]
_F = TypeVar("_F", bound=Callable[..., Any])


class SegmentKeywords(TypedDict, total=False):
    """The keywords that say what the recurrence is. `gated_delta_net` describes them."""

    scale: float | None
    state_v_first: bool
    cu_seqlens: Tensor | None
    use_qk_l2norm_in_kernel: bool
    use_gate_in_kernel: bool
    A_log: Tensor | None
    dt_bias: Tensor | None
    lower_bound: float | None
    use_beta_sigmoid_in_kernel: bool
    allow_neg_eigval: bool
    batch_invariant: bool
    engine: Engines


class Keywords(SegmentKeywords, total=False):
    """The keywords of the four variants."""

    initial_state: Tensor | None
    output_final_state: bool
    recompute: bool
    state_pool: Tensor | None
    state_indices: Tensor | None
    null_slot: int | None
    has_initial_state: Tensor | None
    num_accepted_tokens: Tensor | None
    checkpoints: Tensor | None
    checkpoint_every_n_tokens: int | None


_SEGMENT_KEYWORDS = frozenset(SegmentKeywords.__optional_keys__)
_KEYWORDS = frozenset(Keywords.__optional_keys__)


def _spelled_out(keywords: type) -> Callable[[_F], _F]:
    """Show `help` and `inspect` each keyword, with the op's default, in place of `**keywords`."""
    defaults = operators.forward.defaults | {"recompute": False}
    spelled = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=defaults[name], annotation=annotation)
        for name, annotation in keywords.__annotations__.items()
    ]

    def decorate(function: _F) -> _F:
        signature = inspect.signature(function)
        own = [x for x in signature.parameters.values() if x.kind is not x.VAR_KEYWORD]
        function.__signature__ = signature.replace(parameters=own + spelled)  # type: ignore[attr-defined]
        return function

    return decorate


def _arguments(variant: str, tensors: dict[str, Any], keywords: Any, known: frozenset[str]) -> dict[str, Any]:
    """What the operators take. Under autocast q, k and v are cast, and gates stay in float32 or follow them."""
    for name in keywords:
        if name not in known:
            raise TypeError(f"{variant}: there is no keyword {name}; the keywords are {', '.join(sorted(known))}")
    arguments = {**tensors, **keywords, "variant": variant}
    arguments.pop("recompute", None)
    for name, x in tensors.items():
        if x is not None and (name in ("q", "k", "v") or x.dtype != torch.float32):
            arguments[name] = autocast(x)
    return arguments


def _attend(variant: str, tensors: dict[str, Any], keywords: Any, num_householder: int = 1) -> Result:
    arguments = _arguments(variant, tensors, keywords, _KEYWORDS)
    writes = keywords.get("state_pool") is not None or keywords.get("checkpoints") is not None
    if writes and needs_gradient(*arguments.values()):
        raise ValueError(f"{variant}: an input requires a gradient, but state_pool and checkpoints are forward only")
    outputs = operators.forward(**arguments, num_householder=num_householder)
    return outputs["o"], outputs.get("final_state")


@_spelled_out(Keywords)
@fast_path
def gated_delta_net(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **keywords: "Unpack[Keywords]") -> Result:
    """Gated DeltaNet: one decay for each head, with b = w = beta. Returns o and the final state or None.

    Args:
        q: [B,T,H,K], or with a multiple of HV heads, which then share states and set o's head count.
        k: [B,T,H,K]. K is from 1 to 256.
        v: [B,T,HV,V], like o. HV is a multiple of H, and V is from 1 to 512. q, k and v share a dtype: bfloat16,
            float16 or float32.
        g: [B,T,HV], the log of the decay, at most 0. Gates are float32 or of q's dtype.
        beta: [B,T,HV], from 0 to 2.

    Keyword Args:
        scale: K ** -0.5 by default.
        initial_state: [N,HV,K,V] for N sequences, float32 or bfloat16. Zero by default.
        output_final_state: also return the final state, in the initial state's dtype or float32.
        state_v_first: states are [N,HV,V,K].
        cu_seqlens: [N+1] int32 or int64 offsets of packed sequences, with B = 1. Tokens in no sequence get zeros.
        use_qk_l2norm_in_kernel: replace q and k by x / sqrt(sum(x^2) + 1e-6).
        use_gate_in_kernel: replace g by -exp(A_log) softplus(g + dt_bias).
        A_log: [HV]. Zero by default.
        dt_bias: [HV], or for a vector gate also [HV,K] or [HV K]. Zero by default.
        lower_bound: with `use_gate_in_kernel`, replace g by lower_bound sigmoid(exp(A_log) (g + dt_bias)) instead.
        use_beta_sigmoid_in_kernel: pass beta, or b and w, through a sigmoid.
        allow_neg_eigval: then double beta, or b.
        batch_invariant: the bits of a sequence's results depend on that sequence alone.
        recompute: keep nothing but the inputs for the backward pass. Every engine does so today in any case.
        engine: the engine to use, or a list of engines in order of preference.

    For serving, forward only:
        state_pool: [slots,HV,K,V], updated in place, instead of the initial and the final state.
        state_indices: [N], the slot of each sequence. By default sequence n has slot n.
        null_slot: a slot that means padding, as negative ones and those past the pool do: zero output, no state.
        has_initial_state: bool [N]. False starts a sequence from zero, whatever its slot holds.
        num_accepted_tokens: [N], with `state_indices` [N,D]: start from slot [n, accepted[n] - 1], and store the
            state after token t in slot [n, t].
        checkpoints: at least B (T // c) states. Receives the state after each full block of c tokens, sequence
            after sequence.
        checkpoint_every_n_tokens: c, a multiple of 64.
    """
    return _attend("gated_delta_net", {"q": q, "k": k, "v": v, "g": g, "beta": beta}, keywords)


@_spelled_out(Keywords)
@fast_path
def kimi_delta_attention(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **keywords: "Unpack[Keywords]"
) -> Result:
    """KDA: as `gated_delta_net`, with one decay for each channel of the keys. g is [B,T,HV,K]."""
    return _attend("kimi_delta_attention", {"q": q, "k": k, "v": v, "g": g, "beta": beta}, keywords)


@_spelled_out(Keywords)
@fast_path
def gated_delta_net_v2(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, b: Tensor, w: Tensor, **keywords: "Unpack[Keywords]"
) -> Result:
    """GDN-2: as `gated_delta_net`, with a decay g and an erase gate b, [B,T,HV,K], and a write gate w, [B,T,HV,V]."""
    return _attend("gated_delta_net_v2", {"q": q, "k": k, "v": v, "g": g, "b": b, "w": w}, keywords)


@_spelled_out(Keywords)
@fast_path
def gated_delta_product(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, num_householder: int, **keywords: "Unpack[Keywords]"
) -> Result:
    """GDP: as `gated_delta_net`, but a token decays once, updates `num_householder` times and reads once.

    k, v and beta have that many rows for each token. `cu_seqlens` counts tokens.
    """
    return _attend("gated_delta_product", {"q": q, "k": k, "v": v, "g": g, "beta": beta}, keywords, num_householder)


def _segment_arguments(tensors: dict[str, Any], num_householder: int, keywords: SegmentKeywords) -> dict[str, Any]:
    if tensors["b"] is not None:
        variant = "gated_delta_net_v2"
    elif tensors["g"].dim() == 4:
        variant = "kimi_delta_attention"
    else:
        variant = "gated_delta_net" if num_householder == 1 else "gated_delta_product"
    return _arguments(variant, tensors, keywords, _SEGMENT_KEYWORDS) | {"num_householder": num_householder}


@_spelled_out(SegmentKeywords)
@torch.no_grad()
def delta_rule_summary(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None = None,
    *,
    b: Tensor | None = None,
    w: Tensor | None = None,
    num_householder: int = 1,
    **keywords: "Unpack[SegmentKeywords]",
) -> tuple[Tensor, Tensor]:
    """M and N, such that each sequence, as a segment of a longer one, takes a state S to M @ S + N.

    The gates select the variant. M is [N,HV,K,K] and N has a state's shape; both are float32, outside autograd. With
    `state_v_first` both are transposed, and S goes to S @ M + N.
    """
    tensors = {"q": q, "k": k, "v": v, "g": g, "beta": beta, "b": b, "w": w}
    outputs = operators.summary(**_segment_arguments(tensors, num_householder, keywords))
    return outputs["transition"], outputs["state"]


@_spelled_out(SegmentKeywords)
@torch.no_grad()
def delta_rule_summary_backward(
    d_o: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None = None,
    *,
    b: Tensor | None = None,
    w: Tensor | None = None,
    num_householder: int = 1,
    **keywords: "Unpack[SegmentKeywords]",
) -> Tensor:
    """The gradient that `d_o` alone gives the state that enters each segment.

    With D the gradient of the state that leaves, and M from `delta_rule_summary`, the whole gradient is this plus
    M.mT @ D, or plus D @ M.mT with `state_v_first`.
    """
    tensors = {"q": q, "k": k, "v": v, "g": g, "beta": beta, "b": b, "w": w}
    arguments = _segment_arguments(tensors, num_householder, keywords)
    return operators.summary_backward(d_o=autocast(d_o), **arguments)["d_state"]
