"""cuDNN Frontend's grouped GEMMs for the backward pass."""

from collections.abc import Hashable
from enum import Enum
from typing import SupportsInt

import torch
from torch import Tensor

from verglas import _core
from verglas.compat.cudnn import _layouts as layouts
from verglas.compat.cudnn._arguments import Arguments, look_up, unsupported
from verglas.compat.cudnn._gemm import (
    Gemm,
    Options,
    Results,
    Values,
    add_gemm,
    begin,
    check_c_dtype,
    format_of,
    glu_options,
)
from verglas.torch import QuantizedTensor, grouped_matmul_wgrad
from verglas.torch._format_operators import TILE_BLOCKS, encoding_of, tiles_of
from verglas.torch._runtime import run_graph, run_op


def _build_dglu(graph: _core.Graph, values: Values, gemm: Options, glu: Options) -> Values:
    dy = add_gemm(graph, values, gemm, "c", "prob")
    return graph.add(
        "glu_backward", d_y=dy, c=values["c"], prob=values.get("prob"), offsets=values["offsets"], **dict(glu)
    )


def _dglu(gemm: Gemm, c: Tensor, glu: dict[str, Hashable], rounds_gemm: bool) -> dict[str, Tensor]:
    """The results of `glu_backward`, in float32. It takes the gemm's accumulators, unless they are to be rounded."""
    if not rounds_gemm:
        options = {"gemm": gemm.options(torch.float32), "glu": tuple(glu.items())}
        return run_graph(_build_dglu, gemm.inputs | {"c": c}, options, None)
    if gemm.x_format != "none":
        raise ValueError("round_dgrad_to_input_dtype must be false with block-scaled operands")
    d_y = gemm.rounded(gemm.given["a_tensor"].dtype).float()
    return run_op("glu_backward", {"d_y": d_y, "c": c, "prob": gemm.inputs["prob"], "offsets": gemm.offsets}, glu, None)


def _scaled_by_expert(c: Tensor, factors: Tensor, offsets: Tensor) -> Tensor:
    rows = torch.arange(c.shape[0], device=c.device, dtype=offsets.dtype)
    expert = torch.searchsorted(offsets[:-1], rows, right=True)
    return c * factors[expert, None].float()


def _check_activation(activation: Tensor, c: Tensor) -> None:
    shape = [c.shape[0], c.shape[1] // 2]
    if list(activation.shape) != shape or not activation.is_floating_point():
        raise ValueError(f"activation_tensor must have shape {shape} and a float dtype")


def _amax_of_halves(gemm: Gemm, dc: Tensor, glu_layout: str) -> Tensor:
    """[E,2,1]: of the gates' gradients, then of the values'."""
    halves = dc.unflatten(1, (-1, 2, 32) if glu_layout == "interleaved_32" else (1, 2, -1)).unbind(2)
    return torch.stack([gemm.amax(half.flatten(1)) for half in halves], dim=1)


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
    given, d_dtype = locals(), d_dtype or torch.bfloat16
    with begin(given):
        check_c_dtype(c_tensor.dtype)
        gemm = Gemm(given)
        glu = glu_options(given, {"dswiglu": "swiglu", "dgeglu": "clamped_swiglu"})
        glu |= {"output_d_bias": generate_dbias, "output_y": activation_tensor is not None}
        if beta_tensor.numel() != gemm.offsets.numel():
            raise ValueError(
                f"beta_tensor has shape {list(beta_tensor.shape)}, but it needs one element for each expert"
            )
        c = layouts.matrix(c_tensor)
        if activation_tensor is not None:
            _check_activation(layouts.matrix(activation_tensor), c)
        ignores_beta = act_func == "dgeglu" and sfa_tensor is not None
        c = c.float() if ignores_beta else _scaled_by_expert(c, beta_tensor.flatten(), gemm.offsets)
        gemm.inputs["alpha"] = alpha_tensor.flatten().float().square()
        if prob_tensor is None and dprob_tensor is not None:
            gemm.inputs["prob"] = c.new_ones(c.shape[0])
        out = _dglu(gemm, c, glu, round_dgrad_to_input_dtype)
        if activation_tensor is not None:
            layouts.matrix(activation_tensor).copy_(out["y"])
        d_row, sfd_row, d_col, sfd_col = gemm.deliver(out["d_c"], d_dtype, generate_d_col)
        return Results(
            d_row_tensor=d_row,
            d_col_tensor=d_col,
            dprob_tensor=None if dprob_tensor is None else dprob_tensor.add_(out["d_prob"].view_as(dprob_tensor)),
            dbias_tensor=out["d_bias"].bfloat16()[..., None] if generate_dbias else None,
            amax_tensor=_amax_of_halves(gemm, out["d_c"], glu_layout) if gemm.has_amax(d_dtype) else None,
            sfd_row_tensor=sfd_row,
            sfd_col_tensor=sfd_col,
            **({} if activation_tensor is None else {"activation_tensor": activation_tensor}),
        )


def _along_tokens(x: Tensor, scales_name: str, given: Arguments, is_ragged: bool) -> Tensor | QuantizedTensor:
    """One operand of the weight gradient, [tokens, features], from x, which is [features, tokens]."""
    offsets, format = given["offsets_tensor"], format_of(x.dtype, given)
    packing = 1 if format == "none" else encoding_of(format).values_per_byte
    x = x if format == "none" else x.view(torch.uint8)
    (features, length), piece = x.shape, 64
    if is_ragged and x.stride(1) == 1:
        pieces = x.as_strided((x.numel(),), (1,)).view(features, length * packing // piece, piece // packing)
        x = layouts.join_experts(pieces, offsets, piece).flatten(1)
    elif is_ragged:
        x = x.as_strided(x.shape, (1, features))
    if format == "none":
        return x.T
    block = encoding_of(format).block
    tiles = layouts.read_scales(scales_name, given[scales_name], tiles_of(features, length * packing // block))
    return QuantizedTensor(x.T, layouts.join_experts(tiles, offsets, TILE_BLOCKS * block), format, axis="tokens")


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
    given = locals()
    look_up("output_mode", output_mode, {"dense": (), "discrete": ()})
    is_ragged = look_up(
        "input_order", getattr(input_order, "value", input_order), {"tensor2d": False, "tensor_ragged": True}
    )
    if scheduler_counter_tensor is not None:
        raise unsupported("a scheduler_counter_tensor that shares a weight gradient among calls")
    if (global_scale_a is None) != (global_scale_b is None):
        raise ValueError("global_scale_a and global_scale_b must be given together")
    with begin(given):
        dy = _along_tokens(a_tensor, "sfa_tensor", given, is_ragged)
        x = _along_tokens(b_tensor.t(), "sfb_tensor", given, is_ragged)
        shape = (offsets_tensor.shape[0], dy.shape[1], x.shape[1])
        accumulates = accumulate_on_output and wgrad_tensor is not None
        out = a_tensor.new_empty(shape, dtype=wgrad_dtype or torch.bfloat16) if wgrad_tensor is None else wgrad_tensor
        if out.shape != shape:
            raise ValueError(f"wgrad_tensor has shape {list(out.shape)}, but it must be {list(shape)}")
        if global_scale_a is None and (not accumulates or out.dtype == torch.float32):
            return Results(wgrad_tensor=grouped_matmul_wgrad(dy, x, offsets_tensor, out=out, accumulate=accumulates))
        dw = grouped_matmul_wgrad(dy, x, offsets_tensor, out_dtype=torch.float32)
        if global_scale_a is not None and global_scale_b is not None:
            dw *= (global_scale_a * global_scale_b).view(-1, 1, 1)
        return Results(wgrad_tensor=out.add_(dw) if accumulates else out.copy_(dw))
