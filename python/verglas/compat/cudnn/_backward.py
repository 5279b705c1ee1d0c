"""cuDNN Frontend's grouped GEMMs for the backward pass."""

# mypy: disable-error-code="empty-body"

from enum import Enum
from typing import SupportsInt

import torch
from torch import Tensor

from verglas.compat.cudnn._epilogues import differentiate_glu, differentiate_srelu
from verglas.compat.cudnn._wgrad import weight_gradient
from verglas.compat.cudnn._wrapper import Results, wrapper

_DGLU = "d_row d_col dprob dbias amax sfd_row sfd_col"


@wrapper(differentiate_glu, f"{_DGLU} h? sfh_col? activation?", activations=("dswiglu", "dgeglu", "dsituglu"))
def grouped_gemm_dglu_wrapper_sm100(
    a_tensor: Tensor,
    c_tensor: Tensor,
    sfa_tensor: Tensor | None,
    padded_offsets: Tensor,
    alpha_tensor: Tensor,
    beta_tensor: Tensor,
    prob_tensor: Tensor | None,
    dprob_tensor: Tensor | None,
    b_tensor: Tensor | None = None,
    sfb_tensor: Tensor | None = None,
    generate_dbias: bool = False,
    b_ptrs: Tensor | None = None,
    sfb_ptrs: Tensor | None = None,
    n: int | None = None,
    b_dtype: torch.dtype | None = None,
    b_major: str = "k",
    norm_const_tensor: Tensor | None = None,
    acc_dtype: torch.dtype | None = None,
    d_dtype: torch.dtype | None = None,
    cd_major: str = "n",
    mma_tiler_mn: tuple[int, int] = (256, 256),
    cluster_shape_mn: tuple[int, int] | None = None,
    sf_vec_size: int = 16,
    sf_fp8_dtype_override: str | None = None,
    vector_f32: bool = False,
    m_aligned: int = 256,
    discrete_col_sfd: bool = False,
    act_func: str = "dswiglu",
    linear_offset: float | None = None,
    geglu_alpha: float = 1.702,
    glu_clamp_max: float = 7.0,
    glu_clamp_min: float = -7.0,
    situ_beta1: float = 4.0,
    situ_beta2: float = 25.0,
    epilogue_op: str | None = None,
    use_dynamic_sched: bool = False,
    use_single_group_runtime_offsets: bool = False,
    current_stream: SupportsInt | None = None,
    round_dgrad_to_input_dtype: bool = False,
    activation_tensor: Tensor | None = None,
    deterministic: bool = False,
    glu_layout: str = "interleaved_32",
    generate_h: bool = False,
    generate_d_col: bool = True,
    streaming_signal_capacity: int | None = None,
    streaming_signal_workspace: Tensor | None = None,
    use_pdl: bool = False,
    launch_pdl_dependents_at_entry: bool = False,
    compact_sfa_sf_warp: bool = False,
    producer_is_pdl_primary: bool = False,
) -> Results:
    """D is the gradient of prob activation(X) at X = beta C, given alpha^2 A B'. Prob's is added to `dprob_tensor`.

    As in cuDNN Frontend, "dgeglu" with block-scaled operands takes C as it is.
    """


@wrapper(differentiate_glu, "d_row d_col dprob amax sfd_row sfd_col", activations=("dswiglu",))
def grouped_gemm_dswiglu_wrapper_sm100(
    a_tensor: Tensor,
    b_tensor: Tensor,
    c_tensor: Tensor,
    sfa_tensor: Tensor,
    sfb_tensor: Tensor,
    padded_offsets: Tensor,
    alpha_tensor: Tensor,
    beta_tensor: Tensor | None,
    prob_tensor: Tensor,
    norm_const_tensor: Tensor | None = None,
    acc_dtype: torch.dtype | None = None,
    d_dtype: torch.dtype | None = None,
    cd_major: str = "n",
    mma_tiler_mn: tuple[int, int] = (256, 256),
    cluster_shape_mn: tuple[int, int] | None = None,
    sf_vec_size: int = 16,
    vector_f32: bool = False,
    m_aligned: int = 256,
    discrete_col_sfd: bool = False,
    epilogue_op: str | None = None,
    current_stream: SupportsInt | None = None,
    dprob_tensor_buf: Tensor | None = None,
    amax_tensor_buf: Tensor | None = None,
    glu_layout: str = "interleaved_32",
) -> Results:
    """The dGLU wrapper, for SwiGLU and dense weights. It overwrites `dprob_tensor_buf` and `amax_tensor_buf`."""


@wrapper(differentiate_glu, _DGLU, activations=("dswiglu", "dgeglu"))
def discrete_grouped_gemm_dswiglu_wrapper_sm100(
    a_tensor: Tensor,
    b_ptrs: Tensor,
    c_tensor: Tensor,
    sfa_tensor: Tensor,
    sfb_ptrs: Tensor,
    padded_offsets: Tensor,
    alpha_tensor: Tensor,
    beta_tensor: Tensor,
    prob_tensor: Tensor,
    dprob_tensor: Tensor,
    n: int,
    b_dtype: torch.dtype,
    generate_dbias: bool = False,
    norm_const_tensor: Tensor | None = None,
    acc_dtype: torch.dtype | None = None,
    d_dtype: torch.dtype | None = None,
    cd_major: str = "n",
    mma_tiler_mn: tuple[int, int] = (256, 256),
    cluster_shape_mn: tuple[int, int] | None = None,
    sf_vec_size: int = 16,
    vector_f32: bool = False,
    m_aligned: int = 256,
    discrete_col_sfd: bool = False,
    act_func: str = "dswiglu",
    b_major: str = "k",
    epilogue_op: str | None = None,
    linear_offset: float | None = None,
    geglu_alpha: float = 1.702,
    glu_clamp_max: float = 7.0,
    glu_clamp_min: float = -7.0,
    use_dynamic_sched: bool = False,
    current_stream: SupportsInt | None = None,
    glu_layout: str = "interleaved_32",
) -> Results:
    """The dGLU wrapper, for one pointer for each expert."""


@wrapper(
    differentiate_srelu, "d_row d_col d_srelu dprob dbias amax sfd_row sfd_col sfd_col_d_srelu", activations=("dsrelu",)
)
def grouped_gemm_dsrelu_wrapper_sm100(
    a_tensor: Tensor,
    b_tensor: Tensor | None = None,
    c_tensor: Tensor | None = None,
    sfa_tensor: Tensor | None = None,
    sfb_tensor: Tensor | None = None,
    padded_offsets: Tensor | None = None,
    alpha_tensor: Tensor | None = None,
    prob_tensor: Tensor | None = None,
    dprob_tensor: Tensor | None = None,
    generate_dbias: bool = False,
    b_ptrs: Tensor | None = None,
    sfb_ptrs: Tensor | None = None,
    n: int | None = None,
    b_dtype: torch.dtype | None = None,
    b_major: str = "k",
    norm_const_tensor: Tensor | None = None,
    acc_dtype: torch.dtype | None = None,
    d_dtype: torch.dtype | None = None,
    cd_major: str = "n",
    mma_tiler_mn: tuple[int, int] = (256, 256),
    cluster_shape_mn: tuple[int, int] | None = None,
    sf_vec_size: int = 16,
    vector_f32: bool = False,
    m_aligned: int = 256,
    discrete_col_sfd: bool = False,
    use_dynamic_sched: bool = False,
    use_dsrelu_reuse: bool = False,
    deterministic: bool | None = None,
    tanh_clamp_scale: float | None = None,
    current_stream: SupportsInt | None = None,
) -> Results:
    """D is the gradient of prob srelu(C), given alpha A B'. Prob's is added to `dprob_tensor`, or to zeros."""


@wrapper(weight_gradient, "wgrad")
def grouped_gemm_wgrad_wrapper_sm100(
    a_tensor: Tensor,
    b_tensor: Tensor,
    sfa_tensor: Tensor | None,
    sfb_tensor: Tensor | None,
    offsets_tensor: Tensor,
    output_mode: str = "dense",
    wgrad_tensor: Tensor | None = None,
    wgrad_ptrs: Tensor | None = None,
    global_scale_a: Tensor | None = None,
    global_scale_b: Tensor | None = None,
    acc_dtype: torch.dtype | None = None,
    wgrad_dtype: torch.dtype | None = None,
    mma_tiler_mn: tuple[int, int] = (256, 256),
    cluster_shape_mn: tuple[int, int] | None = None,
    sf_vec_size: int = 16,
    sf_fp8_dtype_override: str | None = None,
    accumulate_on_output: bool = False,
    input_order: Enum | str = "tensor2d",
    current_stream: SupportsInt | None = None,
    *,
    descriptor_workspace: Tensor | None = None,
    atomic_counter_claim: bool = False,
    scheduler_counter_tensor: Tensor | None = None,
    streaming_signal: Tensor | None = None,
    streaming_signal_rows: int = 0,
) -> Results:
    """[E,M,N]: A[:, tokens of e] B[tokens of e], times the expert's two global scales."""


grouped_gemm_dglu_backward = grouped_gemm_dglu_wrapper_sm100
grouped_gemm_wgrad_backward = grouped_gemm_wgrad_wrapper_sm100


def get_grouped_gemm_wgrad_workspace_size_sm100(
    num_experts: int,
    *,
    output_mode: str = "dense",
    input_order: Enum | str = "tensor2d",
    atomic_counter_claim: bool = False,
) -> int:
    """The least size that cuDNN Frontend gives, since `descriptor_workspace` is not used here."""
    return 1
