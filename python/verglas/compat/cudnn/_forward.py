"""cuDNN Frontend's grouped GEMMs for the forward pass."""

# mypy: disable-error-code="empty-body"

from typing import SupportsInt

import torch
from torch import Tensor

from verglas.compat.cudnn._epilogues import activate, multiply
from verglas.compat.cudnn._hadamard import activate_and_measure, activate_and_transform
from verglas.compat.cudnn._wrapper import Results, wrapper

_D = "d d_col amax sfd_row sfd_col"
_TRANSFORMED = "c d sfd rht_rowwise sfrht_rowwise rht_colwise sfrht_colwise"


@wrapper(multiply, "d c")
def grouped_gemm_wrapper_sm100(
    a_tensor: Tensor,
    padded_offsets: Tensor,
    alpha_tensor: Tensor,
    b_tensor: Tensor | None = None,
    bias_tensor: Tensor | None = None,
    b_ptrs: Tensor | None = None,
    n: int | None = None,
    b_dtype: torch.dtype | None = None,
    b_major: str = "k",
    prob_tensor: Tensor | None = None,
    acc_dtype: torch.dtype | None = None,
    c_dtype: torch.dtype | None = None,
    d_dtype: torch.dtype | None = None,
    c_tensor: Tensor | None = None,
    d_tensor: Tensor | None = None,
    cd_major: str = "n",
    mma_tiler_mn: tuple[int, int] | None = None,
    cluster_shape_mn: tuple[int, int] | None = None,
    vector_f32: bool = False,
    m_aligned: int = 256,
    generate_c: bool = False,
    use_dynamic_sched: bool = False,
    current_stream: SupportsInt | None = None,
) -> Results:
    """D = prob alpha A B', or with a bias D = alpha A B' + prob bias. C is alpha A B', or with a bias D again."""


grouped_gemm_wrapper_sm90 = grouped_gemm_wrapper_sm100


@wrapper(multiply, _D)
def grouped_gemm_quant_wrapper_sm100(
    a_tensor: Tensor,
    sfa_tensor: Tensor,
    padded_offsets: Tensor,
    alpha_tensor: Tensor,
    b_tensor: Tensor | None = None,
    sfb_tensor: Tensor | None = None,
    bias_tensor: Tensor | None = None,
    b_ptrs: Tensor | None = None,
    sfb_ptrs: Tensor | None = None,
    n: int | None = None,
    b_dtype: torch.dtype | None = None,
    b_major: str = "k",
    norm_const_tensor: Tensor | None = None,
    prob_tensor: Tensor | None = None,
    row_scale_tensor: Tensor | None = None,
    acc_dtype: torch.dtype | None = None,
    d_dtype: torch.dtype | None = None,
    d_tensor: Tensor | None = None,
    cd_major: str = "n",
    mma_tiler_mn: tuple[int, int] = (256, 256),
    cluster_shape_mn: tuple[int, int] | None = None,
    sf_vec_size: int = 16,
    sf_fp8_dtype_override: str | None = None,
    vector_f32: bool = False,
    m_aligned: int = 256,
    discrete_col_sfd: bool = False,
    use_dynamic_sched: bool = False,
    use_single_group_runtime_offsets: bool = False,
    current_stream: SupportsInt | None = None,
    *,
    generate_amax: bool = True,
    scheduler_counter_tensor: Tensor | None = None,
    streaming_output_notify: object = None,
    streaming_signal_workspace: Tensor | None = None,
    use_pdl: bool = False,
    launch_pdl_dependents_at_entry: bool = False,
) -> Results:
    """D = prob alpha row_scale A B', or with a bias D = alpha row_scale A B' + prob bias."""


@wrapper(activate, f"c {_D}", activations=("swiglu", "geglu", "situglu"))
def grouped_gemm_glu_wrapper_sm100(
    a_tensor: Tensor,
    sfa_tensor: Tensor | None,
    padded_offsets: Tensor,
    alpha_tensor: Tensor,
    b_tensor: Tensor | None = None,
    sfb_tensor: Tensor | None = None,
    bias_tensor: Tensor | None = None,
    b_ptrs: Tensor | None = None,
    sfb_ptrs: Tensor | None = None,
    n: int | None = None,
    b_dtype: torch.dtype | None = None,
    b_major: str = "k",
    norm_const_tensor: Tensor | None = None,
    prob_tensor: Tensor | None = None,
    acc_dtype: torch.dtype | None = None,
    c_dtype: torch.dtype | None = None,
    d_dtype: torch.dtype | None = None,
    cd_major: str = "n",
    mma_tiler_mn: tuple[int, int] = (256, 256),
    cluster_shape_mn: tuple[int, int] | None = None,
    sf_vec_size: int = 16,
    vector_f32: bool | None = None,
    m_aligned: int = 256,
    discrete_col_sfd: bool = False,
    act_func: str = "swiglu",
    linear_offset: float | None = None,
    geglu_alpha: float = 1.702,
    glu_clamp_max: float = 7.0,
    glu_clamp_min: float = -7.0,
    situ_beta1: float = 4.0,
    situ_beta2: float = 25.0,
    use_dynamic_sched: bool = False,
    use_single_group_runtime_offsets: bool = False,
    current_stream: SupportsInt | None = None,
    generate_c: bool = False,
    sf_fp8_dtype_override: str | None = None,
    *,
    scheduler_counter_tensor: Tensor | None = None,
    glu_layout: str = "interleaved_32",
    streaming_signal_capacity: int | None = None,
    streaming_signal_workspace: Tensor | None = None,
    device_layout: bool = False,
    use_pdl: bool = False,
    launch_pdl_dependents_at_entry: bool = False,
    compact_sfa_sf_warp: bool = False,
    producer_is_pdl_primary: bool = False,
) -> Results:
    """C = alpha A B' + bias, and D = prob activation(C). Float operands give C only with `generate_c`."""


@wrapper(activate, f"c {_D}", activations=("swiglu",))
def grouped_gemm_swiglu_wrapper_sm100(
    a_tensor: Tensor,
    b_tensor: Tensor,
    sfa_tensor: Tensor,
    sfb_tensor: Tensor,
    padded_offsets: Tensor,
    alpha_tensor: Tensor,
    norm_const_tensor: Tensor | None = None,
    prob_tensor: Tensor | None = None,
    acc_dtype: torch.dtype | None = None,
    c_dtype: torch.dtype | None = None,
    d_dtype: torch.dtype | None = None,
    cd_major: str = "n",
    mma_tiler_mn: tuple[int, int] = (256, 256),
    cluster_shape_mn: tuple[int, int] | None = None,
    sf_vec_size: int = 16,
    vector_f32: bool = False,
    m_aligned: int = 256,
    discrete_col_sfd: bool = False,
    current_stream: SupportsInt | None = None,
    glu_layout: str = "interleaved_32",
) -> Results:
    """The GLU wrapper, for SwiGLU and dense weights."""


@wrapper(activate, f"c {_D}", activations=("swiglu", "geglu"))
def discrete_grouped_gemm_swiglu_wrapper_sm100(
    a_tensor: Tensor,
    b_ptrs: Tensor,
    sfa_tensor: Tensor,
    sfb_ptrs: Tensor,
    padded_offsets: Tensor,
    alpha_tensor: Tensor,
    n: int,
    b_dtype: torch.dtype,
    bias_tensor: Tensor | None = None,
    norm_const_tensor: Tensor | None = None,
    prob_tensor: Tensor | None = None,
    acc_dtype: torch.dtype | None = None,
    c_dtype: torch.dtype | None = None,
    d_dtype: torch.dtype | None = None,
    cd_major: str = "n",
    mma_tiler_mn: tuple[int, int] = (256, 256),
    cluster_shape_mn: tuple[int, int] | None = None,
    sf_vec_size: int = 16,
    vector_f32: bool = False,
    m_aligned: int = 256,
    discrete_col_sfd: bool = False,
    act_func: str = "swiglu",
    b_major: str = "k",
    linear_offset: float | None = None,
    geglu_alpha: float = 1.702,
    glu_clamp_max: float = 7.0,
    glu_clamp_min: float = -7.0,
    use_dynamic_sched: bool = False,
    current_stream: SupportsInt | None = None,
    glu_layout: str = "interleaved_32",
) -> Results:
    """The GLU wrapper, for one pointer for each expert."""


@wrapper(activate, f"c {_D}", activations=("srelu",))
def grouped_gemm_srelu_wrapper_sm100(
    a_tensor: Tensor,
    b_tensor: Tensor | None = None,
    sfa_tensor: Tensor | None = None,
    sfb_tensor: Tensor | None = None,
    padded_offsets: Tensor | None = None,
    alpha_tensor: Tensor | None = None,
    bias_tensor: Tensor | None = None,
    b_ptrs: Tensor | None = None,
    sfb_ptrs: Tensor | None = None,
    n: int | None = None,
    b_dtype: torch.dtype | None = None,
    b_major: str = "k",
    norm_const_tensor: Tensor | None = None,
    prob_tensor: Tensor | None = None,
    acc_dtype: torch.dtype | None = None,
    c_dtype: torch.dtype | None = None,
    d_dtype: torch.dtype | None = None,
    cd_major: str = "n",
    mma_tiler_mn: tuple[int, int] = (256, 256),
    cluster_shape_mn: tuple[int, int] | None = None,
    sf_vec_size: int = 16,
    vector_f32: bool = False,
    m_aligned: int = 256,
    discrete_col_sfd: bool = False,
    use_dynamic_sched: bool = False,
    tanh_clamp_scale: float | None = None,
    current_stream: SupportsInt | None = None,
) -> Results:
    """C = alpha A B' + bias, and D = prob relu(C)^2, or with a `tanh_clamp_scale` s, prob (s tanh(relu(C) / s))^2."""


@wrapper(activate_and_measure, "c d amax post_rht_amax", activations=("swiglu", "geglu", "situglu", "srelu"))
def grouped_gemm_glu_hadamard_wrapper_sm100(
    a_tensor: Tensor,
    sfa_tensor: Tensor,
    padded_offsets: Tensor,
    alpha_tensor: Tensor,
    prob_tensor: Tensor,
    b_tensor: Tensor | None = None,
    sfb_tensor: Tensor | None = None,
    b_ptrs: Tensor | None = None,
    sfb_ptrs: Tensor | None = None,
    n: int | None = None,
    b_dtype: torch.dtype | None = None,
    b_major: str = "k",
    bias_tensor: Tensor | None = None,
    acc_dtype: torch.dtype | None = None,
    c_dtype: torch.dtype | None = None,
    d_dtype: torch.dtype | None = None,
    cd_major: str = "n",
    mma_tiler_mn: tuple[int, int] = (256, 256),
    cluster_shape_mn: tuple[int, int] | None = None,
    sf_vec_size: int = 16,
    vector_f32: bool = False,
    m_aligned: int = 256,
    act_func: str = "swiglu",
    situ_beta1: float = 4.0,
    situ_beta2: float = 25.0,
    use_dynamic_sched: bool = False,
    use_tmem_post_rht_amax: bool = False,
    current_stream: SupportsInt | None = None,
    tanh_clamp_scale: float | None = None,
    rht_sign_mask: int = 0,
    glu_layout: str = "interleaved_32",
) -> Results:
    """C and D as in the GLU wrapper, and each expert's amax of D before and after a transform along tokens."""


@wrapper(activate_and_transform, _TRANSFORMED, activations=("swiglu", "geglu", "srelu"))
def grouped_gemm_glu_hadamard_quant_wrapper_sm100(
    a_tensor: Tensor,
    sfa_tensor: Tensor,
    padded_offsets: Tensor,
    alpha_tensor: Tensor,
    prob_tensor: Tensor,
    b_tensor: Tensor | None = None,
    sfb_tensor: Tensor | None = None,
    b_ptrs: Tensor | None = None,
    sfb_ptrs: Tensor | None = None,
    n: int | None = None,
    b_dtype: torch.dtype | None = None,
    b_major: str = "k",
    bias_tensor: Tensor | None = None,
    acc_dtype: torch.dtype | None = None,
    c_dtype: torch.dtype | None = None,
    d_dtype: torch.dtype | None = None,
    cd_major: str = "n",
    rht_rowwise_dtype: torch.dtype | None = None,
    rht_colwise_dtype: torch.dtype | None = None,
    glu_alpha: float | None = None,
    glu_limit: float | None = None,
    norm_const: float = 1.0,
    rht_norm_const: float = 1.0,
    mma_tiler_mn: tuple[int, int] = (256, 256),
    cluster_shape_mn: tuple[int, int] | None = None,
    sf_vec_size: int = 16,
    sf_fp8_dtype_override: str | None = None,
    vector_f32: bool = False,
    m_aligned: int = 256,
    act_func: str = "swiglu",
    use_dynamic_sched: bool = False,
    current_stream: SupportsInt | None = None,
    glu_layout: str = "interleaved_32",
) -> Results:
    """C, D and D's transform along rows or columns. With a 4-bit dtype a result is NVFP4, with scales of A's kind."""
