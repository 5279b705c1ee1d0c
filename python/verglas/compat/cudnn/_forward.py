"""cuDNN Frontend's grouped GEMM, alone or with a GLU."""

from typing import SupportsInt

import torch
from torch import Tensor

from verglas.compat.cudnn._gemm import Gemm, Results, begin, glu_options
from verglas.torch._runtime import run_op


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
    given, d_dtype = locals(), d_dtype or torch.bfloat16
    with begin(given):
        gemm = Gemm(given)
        inputs = gemm.inputs | {"row_scale": row_scale_tensor}
        if bias_tensor is not None:
            inputs["bias_scale"] = inputs.pop("prob")
        options = gemm.options(torch.float32 if d_dtype.itemsize == 1 else d_dtype)
        y = run_op("grouped_matmul", inputs, dict(options), None)["y"]
        d, sfd_row, d_col, sfd_col = gemm.deliver(y, d_dtype)
        if d_tensor is not None and d is not None:
            if (d_tensor.shape, d_tensor.dtype) != (d.shape, d.dtype):
                raise ValueError(f"d_tensor must have shape {list(d.shape)} and dtype {d.dtype}")
            d = d_tensor.copy_(d)
        amax = gemm.amax(y) if generate_amax and gemm.has_amax(d_dtype) else None
    return Results(d_tensor=d, d_col_tensor=d_col, amax_tensor=amax, sfd_row_tensor=sfd_row, sfd_col_tensor=sfd_col)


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
    given, c_dtype, d_dtype = locals(), c_dtype or torch.bfloat16, d_dtype or torch.bfloat16
    with begin(given):
        gemm, glu = Gemm(given), glu_options(given, {"swiglu": "swiglu", "geglu": "clamped_swiglu"})
        c, y = gemm.glu(glu, c_dtype, keeps_c=generate_c or sfa_tensor is not None)
        d, sfd_row, d_col, sfd_col = gemm.deliver(y, d_dtype)
        return Results(
            c_tensor=c,
            d_tensor=d,
            d_col_tensor=d_col,
            amax_tensor=gemm.amax(y) if gemm.has_amax(d_dtype) else None,
            sfd_row_tensor=sfd_row,
            sfd_col_tensor=sfd_col,
        )
