"""What lies between a Mamba-2 layer's projections: convolution -> scan -> gated norm, as one op."""

# mypy: disable-error-code="empty-body"

from typing import Any

from torch import Tensor

from verglas._declarations import implemented_by
from verglas.torch._autograd import Results
from verglas.torch._fast_path import fast_path_for_any_shape
from verglas.torch._mamba2_operators import empty_saved_states
from verglas.torch._mixer import State, empty_final_states, results_of, split_pairs
from verglas.torch._operator import Operator, autocast, gradients_like, needs_gradient
from verglas.torch._runtime import Engines

_PARAMETERS = ("conv_weight", "conv_bias", "A", "D", "dt_bias", "norm_weight")
_DIFFERENTIABLE = ("projection", *_PARAMETERS, "conv_state", "initial_state")


def sizes_of(conv_weight: Tensor, A: Tensor, head_size: int, groups: int, **_: Any) -> tuple[int, int, int]:
    """H, P and N."""
    return A.shape[0], head_size, (conv_weight.shape[0] - A.shape[0] * head_size) // (2 * groups)


def _fake_forward(projection: Tensor, **a: Any) -> Results:
    rows, sizes, empty = projection.shape[:2], sizes_of(**a), projection.new_empty
    outputs: dict[str, Tensor | None] = {"y": empty(*rows, sizes[0] * sizes[1])}
    if a["output_saved"]:
        outputs["convolved"] = empty(*rows, a["conv_weight"].shape[0])
        outputs["o"] = None if a["norm_weight"] is None else empty(*rows, sizes[0] * sizes[1])
        outputs["saved_states"] = None if a["recompute"] else empty_saved_states(projection, a["cu_seqlens"], *sizes)
    return outputs | empty_final_states(projection, sizes, a)


backward = Operator("mamba2_mixer_backward", gradients_like(*_DIFFERENTIABLE))
forward = Operator(
    "mamba2_mixer",
    _fake_forward,
    saves=(*_DIFFERENTIABLE, "cu_seqlens", "seq_idx", "convolved", "o", "saved_states"),
    backward=backward.gradients,
)


def _mix(name: str, given: dict[str, Any]) -> tuple[Tensor, State | None]:
    split_pairs(name, given)
    given["projection"] = autocast(given["projection"])
    given["activation"] = given.get("activation", "silu") or "none"
    return results_of(forward, given, output_saved=needs_gradient(*given.values()))


@fast_path_for_any_shape
@implemented_by(_mix)
def mamba2_mixer(
    projection: Tensor,
    conv_weight: Tensor,
    A: Tensor,
    *,
    head_size: int = 64,
    groups: int = 1,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    norm_weight: Tensor | None = None,
    conv_bias: Tensor | None = None,
    activation: str | None = "silu",
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = False,
    dt_min: float | None = None,
    dt_max: float | None = None,
    A_is_log: bool = False,
    batch_invariant: bool = False,
    recompute: bool = False,
    cu_seqlens: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_state: State | None = None,
    output_final_state: bool = False,
    state_pool: State | None = None,
    state_indices: Tensor | None = None,
    null_slot: int | None = None,
    has_initial_state: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    checkpoints: Tensor | None = None,
    checkpoint_every_n_tokens: int | None = None,
    checkpoint_offsets: Tensor | None = None,
    checkpoint_indices: Tensor | None = None,
    draft_states: State | None = None,
    draft_indices: Tensor | None = None,
    draft_parents: Tensor | None = None,
    out: Tensor | None = None,
    engine: Engines = None,
) -> tuple[Tensor, State | None]:
    """All of a Mamba-2 layer between its projections. Returns y, [B,T,H P], and the final state or None.

    x, B, C = activation(causal_conv1d(x, B, C))
    y = rms_norm(mamba2(x, dt, A, B, C) silu(z))

    The scan applies the softplus. The keywords that are not listed here are those of `mamba2`.

    Args:
        projection: [B,T, H P + C + H]: the channels of z, x, B, C and dt, in that order.
        conv_weight: [C,W], with C = H P + 2 G N.
        A: [H].
        head_size: P.
        groups: G.
        norm_weight: [H P]. Without it there is no norm, and only the gate.
        conv_bias: [C].
        activation: the convolution's: "silu" or None.
        eps: the norm's.
        group_size: the channels of each mean of the norm. By default H P / G.
        norm_before_gate: apply the gate after the norm instead.
        initial_state: a pair: the convolution's, [S,C,L] with L >= W-1, and the scan's, [S,H,P,N].
        output_final_state: also return such a pair. Without an initial state, L is W.
        state_pool: a pair, [slots,C,L] and [slots,H,P,N], which is updated in place. Forward only.
        num_accepted_tokens: [S], with `state_indices` [S,D]. The convolution uses slot [n,0], and needs L >= W-2+D.
        checkpoint_offsets: both states go to the slots `checkpoint_indices`.
        draft_states: a pair, with rows of states like those of the two pools.
        out: receives y, and is returned as it. Forward only.
    """
