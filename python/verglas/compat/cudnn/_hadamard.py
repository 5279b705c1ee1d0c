"""cuDNN Frontend's grouped GEMM with a GLU and a Hadamard transform of 16.

The transform, the amax and the quantisation read D as it is stored in 16 bits, as cuDNN Frontend's do. Their
results are then those that a separate pass over D would give.
"""

from collections.abc import Hashable
from typing import SupportsInt

import torch
from torch import Tensor

from verglas import _core
from verglas.compat.cudnn import _layouts as layouts
from verglas.compat.cudnn._arguments import Arguments, look_up, unsupported
from verglas.compat.cudnn._gemm import FP4, Gemm, Results, Values, begin, glu_options
from verglas.torch._format_operators import TILE_BLOCKS
from verglas.torch._runtime import run_graph

_ACTIVATIONS = {"swiglu": "swiglu", "geglu": "clamped_swiglu", "srelu": "srelu"}
_SIZE = 16


def _build_rotated_amax(graph: _core.Graph, values: Values) -> Values:
    rotated = graph.add("hadamard", **values, size=_SIZE, axis="tokens")
    return graph.add("amax", x=rotated["y"], offsets=rotated["padded_offsets"])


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
    given, c_dtype, d_dtype = locals(), c_dtype or torch.bfloat16, d_dtype or torch.bfloat16
    if not 0 <= rht_sign_mask < 1 << _SIZE:
        raise ValueError(f"rht_sign_mask is {rht_sign_mask}, but it must have {_SIZE} bits")
    look_up("d_dtype", d_dtype, {torch.bfloat16: (), torch.float16: ()})
    with begin(given):
        gemm = Gemm(given)
        c, y = gemm.glu(glu_options(given, _ACTIVATIONS), c_dtype, keeps_c=True)
        d = y.to(d_dtype)
        signs = -((rht_sign_mask >> torch.arange(_SIZE, device=d.device)) & 1).float() if rht_sign_mask else None
        rotated = run_graph(_build_rotated_amax, {"x": d, "signs": signs, "offsets": gemm.offsets}, {}, None)
        return Results(
            c_tensor=c,
            d_tensor=gemm.like_a(d),
            amax_tensor=gemm.amax(d, of_empty=0),
            post_rht_amax_tensor=rotated["amax"][:, None],
        )


def _build_quantized(graph: _core.Graph, values: Values, format: str, axis: str | None) -> Values:
    """x, after a transform along `axis` if there is one. With a norm it is then quantised, and has scales."""
    x = values["x"] if axis is None else graph.add("hadamard", x=values["x"], size=_SIZE, axis=axis)["y"]
    if "norm" not in values:
        return {"data": x}
    options = {"format": format, "scale_layout": "swizzled", "axis": axis or "features"}
    return graph.add("quantize", x=x, norm=values["norm"], **options)


def _limited_glu(given: Arguments) -> dict[str, Hashable]:
    """Here only `glu_limit` clamps, and it clamps both halves on both sides."""
    glu, limit = glu_options(given, _ACTIVATIONS), given["glu_limit"]
    if glu["activation"] == "swiglu" and limit is not None:
        glu |= {"activation": "clamped_swiglu", "offset": 0.0, "slope": 1.0}
    if glu["activation"] == "clamped_swiglu":
        glu |= {"limit": torch.finfo(torch.float32).max if limit is None else limit, "clamp_gate_below": True}
    return glu


def _by_expert(data: Tensor, scales: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Values that are quantised along tokens, as each expert's [features, tokens] matrix after the one before."""
    tokens = TILE_BLOCKS * _SIZE
    pieces = data.view(torch.uint8).T.unflatten(1, (-1, tokens // 2))
    flat = [layouts.split_by_expert(x, offsets, tokens).flatten() for x in (pieces, scales.view(torch.uint8))]
    return flat[0].view(FP4), flat[1].view(torch.float8_e4m3fn)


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
    given, c_dtype, d_dtype = locals(), c_dtype or torch.bfloat16, d_dtype or torch.bfloat16
    if rht_rowwise_dtype is not None and rht_colwise_dtype is not None:
        raise unsupported("rht_rowwise_dtype together with rht_colwise_dtype")
    look_up("rht_colwise_dtype", rht_colwise_dtype, dict.fromkeys((None, FP4)))
    look_up("rht_rowwise_dtype", rht_rowwise_dtype, dict.fromkeys((None, torch.bfloat16, FP4)))
    look_up("d_dtype", d_dtype, dict.fromkeys((torch.bfloat16, torch.float16, FP4)))
    with begin(given):
        gemm = Gemm(given)
        if FP4 in (d_dtype, rht_rowwise_dtype, rht_colwise_dtype) and not gemm.x_format.startswith("nvfp4"):
            raise unsupported("4-bit results unless A is NVFP4")
        if glu_alpha is not None and act_func != "srelu":
            gemm.inputs["prob"] = glu_alpha * prob_tensor.flatten().float()
        c, y = gemm.glu(_limited_glu(given), c_dtype, keeps_c=True)
        y = y.to(torch.bfloat16 if d_dtype == FP4 else d_dtype)

        def convert(axis: str | None, dtype: torch.dtype, norm: float) -> dict[str, Tensor]:
            inputs = {"x": y, "norm": y.new_full((1,), norm, dtype=torch.float32) if dtype == FP4 else None}
            return run_graph(_build_quantized, inputs, {"format": gemm.x_format, "axis": axis}, None)

        def rowwise(axis: str | None, dtype: torch.dtype, norm: float) -> tuple[Tensor, Tensor | None]:
            out = convert(axis, dtype, norm)
            if dtype != FP4:
                return gemm.like_a(out["data"].to(dtype)), None
            scales = layouts.write_scales(out["scales"], torch.float8_e4m3fn, gemm.is_legacy)
            return gemm.like_a(out["data"]), scales if gemm.is_legacy else scales.flatten()

        d, sfd = rowwise(None, FP4, norm_const) if d_dtype == FP4 else (gemm.like_a(y), None)
        rows = (None, None) if rht_rowwise_dtype is None else rowwise("features", rht_rowwise_dtype, rht_norm_const)
        columns = (
            (None, None)
            if rht_colwise_dtype is None
            else _by_expert(**convert("tokens", FP4, rht_norm_const), offsets=gemm.offsets)
        )
        return Results(
            c_tensor=c,
            d_tensor=d,
            sfd_tensor=sfd,
            rht_rowwise_tensor=rows[0],
            sfrht_rowwise_tensor=rows[1],
            rht_colwise_tensor=columns[0],
            sfrht_colwise_tensor=columns[1],
        )
