"""The PyTorch functions of cuDNN Frontend, under its names, signatures and data layouts. It need not be installed.

They run on any GPU or CPU, whatever architecture a name mentions. Arguments that only tune its kernels are accepted and
have no effect. One that would change the result and is not supported raises `NotImplementedError`.
"""

from verglas.compat.cudnn._backward import (
    discrete_grouped_gemm_dswiglu_wrapper_sm100,
    get_grouped_gemm_wgrad_workspace_size_sm100,
    grouped_gemm_dglu_backward,
    grouped_gemm_dglu_wrapper_sm100,
    grouped_gemm_dsrelu_wrapper_sm100,
    grouped_gemm_dswiglu_wrapper_sm100,
    grouped_gemm_wgrad_backward,
    grouped_gemm_wgrad_wrapper_sm100,
)
from verglas.compat.cudnn._conv import (
    b2b_causal_conv1d,
    causal_conv1d,
    causal_conv1d_nwh,
    causal_conv1d_update,
    fft_causal_conv1d,
)
from verglas.compat.cudnn._delta_rule import (
    gated_delta_net,
    gated_delta_net_v2,
    gated_delta_product,
    kimi_delta_attention,
)
from verglas.compat.cudnn._delta_summaries import (
    gated_delta_net_summary,
    gated_delta_net_summary_bwd,
    gated_delta_net_v2_summary,
    gated_delta_net_v2_summary_bwd,
    gated_delta_product_summary,
    gated_delta_product_summary_bwd,
    kimi_delta_attention_summary,
    kimi_delta_attention_summary_bwd,
)
from verglas.compat.cudnn._forward import (
    discrete_grouped_gemm_swiglu_wrapper_sm100,
    grouped_gemm_glu_hadamard_quant_wrapper_sm100,
    grouped_gemm_glu_hadamard_wrapper_sm100,
    grouped_gemm_glu_wrapper_sm100,
    grouped_gemm_quant_wrapper_sm100,
    grouped_gemm_srelu_wrapper_sm100,
    grouped_gemm_swiglu_wrapper_sm100,
    grouped_gemm_wrapper_sm90,
    grouped_gemm_wrapper_sm100,
)
from verglas.compat.cudnn._mamba2 import mamba2, mamba2_summary, mamba2_summary_bwd

__all__ = [
    "b2b_causal_conv1d",
    "causal_conv1d",
    "causal_conv1d_nwh",
    "causal_conv1d_update",
    "discrete_grouped_gemm_dswiglu_wrapper_sm100",
    "discrete_grouped_gemm_swiglu_wrapper_sm100",
    "fft_causal_conv1d",
    "gated_delta_net",
    "gated_delta_net_summary",
    "gated_delta_net_summary_bwd",
    "gated_delta_net_v2",
    "gated_delta_net_v2_summary",
    "gated_delta_net_v2_summary_bwd",
    "gated_delta_product",
    "gated_delta_product_summary",
    "gated_delta_product_summary_bwd",
    "get_grouped_gemm_wgrad_workspace_size_sm100",
    "grouped_gemm_dglu_backward",
    "grouped_gemm_dglu_wrapper_sm100",
    "grouped_gemm_dsrelu_wrapper_sm100",
    "grouped_gemm_dswiglu_wrapper_sm100",
    "grouped_gemm_glu_hadamard_quant_wrapper_sm100",
    "grouped_gemm_glu_hadamard_wrapper_sm100",
    "grouped_gemm_glu_wrapper_sm100",
    "grouped_gemm_quant_wrapper_sm100",
    "grouped_gemm_srelu_wrapper_sm100",
    "grouped_gemm_swiglu_wrapper_sm100",
    "grouped_gemm_wgrad_backward",
    "grouped_gemm_wgrad_wrapper_sm100",
    "grouped_gemm_wrapper_sm90",
    "grouped_gemm_wrapper_sm100",
    "kimi_delta_attention",
    "kimi_delta_attention_summary",
    "kimi_delta_attention_summary_bwd",
    "mamba2",
    "mamba2_summary",
    "mamba2_summary_bwd",
]
