"""cuDNN Frontend's grouped GEMM with a GLU and a Hadamard transform of 16.

The transform, the amax and the quantisation read D as it is stored in 16 bits, as cuDNN Frontend's do. Their
results are then those that a separate pass over D would give.
"""

from collections.abc import Hashable

import torch
from torch import Tensor

from verglas import _core
from verglas.compat.cudnn import _layouts as layouts
from verglas.compat.cudnn._arguments import Arguments, look_up, unsupported
from verglas.compat.cudnn._epilogues import glu_options, stored_c
from verglas.compat.cudnn._formats import FP4
from verglas.compat.cudnn._gemm import Gemm, Values
from verglas.compat.cudnn._wrapper import Computed
from verglas.torch._format_operators import TILE_BLOCKS
from verglas.torch._runtime import run_graph

_SIZE = 16


def _activate(gemm: Gemm, glu: dict[str, Hashable], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """C, and its activation in `dtype`. Here "srelu" reads C as it is stored, so that a backward pass can repeat it."""
    if glu["activation"] != "srelu":
        out = gemm.glu(glu, keeps_c=True)
        return stored_c(gemm, out["c"]), out["y"].to(dtype)
    c = stored_c(gemm, gemm.product(torch.float32))
    return c, gemm.apart("glu", glu, c=layouts.matrix(c).float())["y"].to(dtype)


def _build_rotated_amax(graph: _core.Graph, values: Values) -> Values:
    rotated = graph.add("hadamard", **values, size=_SIZE, axis="tokens")
    return graph.add("amax", x=rotated["y"], offsets=rotated["padded_offsets"])


def activate_and_measure(given: Arguments) -> Computed:
    mask = given["rht_sign_mask"]
    if not 0 <= mask < 1 << _SIZE:
        raise ValueError(f"rht_sign_mask is {mask}, but it must have {_SIZE} bits")
    look_up("d_dtype", given["d_dtype"], dict.fromkeys((torch.bfloat16, torch.float16)))
    gemm = Gemm(given)
    c, d = _activate(gemm, glu_options(given), given["d_dtype"])
    signs = -((mask >> torch.arange(_SIZE, device=d.device)) & 1).float() if mask else None
    rotated = run_graph(_build_rotated_amax, {"x": d, "signs": signs, "offsets": gemm.offsets}, {}, None)
    return {"c": c, "d": gemm.like_a(d), "amax": gemm.amax(d, of_empty=0), "post_rht_amax": rotated["amax"][:, None]}


def _build_quantized(graph: _core.Graph, values: Values, format: str, axis: str | None) -> Values:
    """x, after a transform along `axis` if there is one. With a norm it is then quantised, and has scales."""
    x = values["x"] if axis is None else graph.add("hadamard", x=values["x"], size=_SIZE, axis=axis)["y"]
    if "norm" not in values:
        return {"data": x}
    options = {"format": format, "scale_layout": "swizzled", "axis": axis or "features"}
    return graph.add("quantize", x=x, norm=values["norm"], **options)


def _limited_glu(given: Arguments) -> dict[str, Hashable]:
    """Here only `glu_limit` clamps, and it clamps both halves on both sides."""
    glu, limit = glu_options(given), given["glu_limit"]
    if glu["activation"] == "swiglu" and limit is not None:
        glu |= {"activation": "clamped_swiglu", "offset": 0.0, "slope": 1.0}
    if glu["activation"] == "clamped_swiglu":
        limit = torch.finfo(torch.float32).max if limit is None else limit
        glu |= {"limit": limit, "lower_limit": -limit, "clamp_gate_below": True}
    return glu


def _by_expert(data: Tensor, scales: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Values that are quantised along tokens, as each expert's [features, tokens] matrix after the one before."""
    tokens = TILE_BLOCKS * _SIZE
    pieces = data.view(torch.uint8).T.unflatten(1, (-1, tokens // 2))
    flat = [layouts.split_by_expert(x, offsets, tokens).flatten() for x in (pieces, scales.view(torch.uint8))]
    return flat[0].view(FP4), flat[1].view(torch.float8_e4m3fn)


def _converted(
    gemm: Gemm, y: Tensor, axis: str | None, dtype: torch.dtype, norm: float
) -> tuple[Tensor, Tensor | None]:
    """y in `dtype`, after a transform along `axis` if there is one, and with FP4 its scales."""
    inputs = {"x": y, "norm": y.new_full((1,), norm, dtype=torch.float32) if dtype == FP4 else None}
    out = run_graph(_build_quantized, inputs, {"format": gemm.x_format, "axis": axis}, None)
    if dtype != FP4:
        return gemm.like_a(out["data"].to(dtype)), None
    if axis == "tokens":
        return _by_expert(out["data"], out["scales"], gemm.offsets)
    scales = layouts.write_scales(out["scales"], torch.float8_e4m3fn, gemm.is_legacy)
    return gemm.like_a(out["data"]), scales if gemm.is_legacy else scales.flatten()


def activate_and_transform(given: Arguments) -> Computed:
    d_dtype, by_rows, by_columns = given["d_dtype"], given["rht_rowwise_dtype"], given["rht_colwise_dtype"]
    if by_rows is not None and by_columns is not None:
        raise unsupported("rht_rowwise_dtype together with rht_colwise_dtype")
    look_up("rht_colwise_dtype", by_columns, dict.fromkeys((None, FP4)))
    look_up("rht_rowwise_dtype", by_rows, dict.fromkeys((None, torch.bfloat16, FP4)))
    look_up("d_dtype", d_dtype, dict.fromkeys((torch.bfloat16, torch.float16, FP4)))
    gemm = Gemm(given)
    if FP4 in (d_dtype, by_rows, by_columns) and not gemm.x_format.startswith("nvfp4"):
        raise unsupported("4-bit results unless A is NVFP4")
    if given["glu_alpha"] is not None and given["act_func"] != "srelu":
        gemm.inputs["prob"] = given["glu_alpha"] * given["prob_tensor"].flatten().float()
    c, y = _activate(gemm, _limited_glu(given), torch.bfloat16 if d_dtype == FP4 else d_dtype)

    results: dict[str, Tensor | None] = {"c": c, "d": gemm.like_a(y)}
    if d_dtype == FP4:
        results["d"], results["sfd"] = _converted(gemm, y, None, FP4, given["norm_const"])
    for name, axis, dtype in (("rht_rowwise", "features", by_rows), ("rht_colwise", "tokens", by_columns)):
        if dtype is not None:
            results[name], results[f"sf{name}"] = _converted(gemm, y, axis, dtype, given["rht_norm_const"])
    return results
