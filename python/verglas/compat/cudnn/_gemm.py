"""The gemm that the grouped GEMM wrappers share, and what they do with its result."""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from verglas import _core
from verglas.compat.cudnn import _layouts as layouts
from verglas.compat.cudnn._arguments import Arguments, look_up, refuse_unsupported, unsupported
from verglas.torch._format_operators import TILE_BLOCKS, encoding_of, tiles_of, values_shape
from verglas.torch._runtime import dtype_name, run_graph, run_op

Values = Mapping[str, _core.Value]
Options = tuple[tuple[str, Hashable], ...]

FP4 = torch.float4_e2m1fn_x2
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_FP8_FORMATS = {torch.float8_e4m3fn: "mxfp8", torch.float8_e5m2: "mxfp8_e5m2"}
_GLU_LAYOUTS = {"interleaved_32": "interleaved32", "gate_then_up": "halves"}


class Results(dict[str, Any]):
    """Outputs by name or by position. Unpacking gives the values."""

    def __iter__(self) -> Iterator[Any]:
        return iter(self.values())

    def __getitem__(self, key: str | int) -> Any:
        return list(self.values())[key] if isinstance(key, int) else super().__getitem__(key)


def begin(given: Arguments) -> AbstractContextManager[Any]:
    """Refuse what no wrapper supports. The context puts the work on the caller's stream."""
    refuse_unsupported(given)
    look_up("acc_dtype", given["acc_dtype"], {None: (), torch.float32: ()})
    stream, device = given["current_stream"], given["a_tensor"].device
    if stream is None or device.type != "cuda":
        return nullcontext()
    return torch.cuda.stream(torch.cuda.get_stream_from_external(int(stream), device))


def format_of(dtype: torch.dtype, given: Arguments) -> str:
    """The format of an operand that has `dtype`."""
    scales, block = given["sfa_tensor"], given["sf_vec_size"]
    override = given.get("sf_fp8_dtype_override")
    if scales is None:
        return "none"
    formats = {(data, torch.float8_e8m0fnu, 32, None): name for data, name in _FP8_FORMATS.items()} | {
        (FP4, torch.float8_e8m0fnu, 32, None): "mxfp4",
        (FP4, torch.float8_e4m3fn, 16, None): "nvfp4",
        (FP4, torch.float8_e4m3fn, 16, "e5m3"): "nvfp4_e5m3",
    }
    key = (FP4 if dtype == torch.uint8 else dtype, scales.dtype, block, override)
    return look_up("(dtype, scale dtype, sf_vec_size, sf_fp8_dtype_override)", key, formats)


def glu_options(given: Arguments, activations: Mapping[str, str]) -> dict[str, Hashable]:
    """The options of the `glu` op. What cuDNN Frontend calls geglu is a clamped SwiGLU."""
    activation = look_up("act_func", given["act_func"], activations)
    options: dict[str, Hashable] = {
        "activation": activation,
        "glu_layout": look_up("glu_layout", given["glu_layout"], _GLU_LAYOUTS),
    }
    if activation == "clamped_swiglu" and "glu_clamp_max" in given:
        if given["glu_clamp_min"] != -given["glu_clamp_max"]:
            raise unsupported("a glu_clamp_min that is not -glu_clamp_max")
        offset = 1.0 if given["linear_offset"] is None else given["linear_offset"]
        options |= {"limit": given["glu_clamp_max"], "slope": given["geglu_alpha"], "offset": offset}
    return options


def check_c_dtype(dtype: torch.dtype) -> None:
    if dtype not in _FLOATS:
        raise unsupported(f"a c_dtype or c_tensor of {dtype}")


def _empty(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """In deterministic mode PyTorch fills new memory, which it cannot do in every one-byte dtype."""
    return like.new_empty(shape, dtype=torch.uint8 if dtype.itemsize == 1 else dtype).view(dtype)


def _weights(given: Arguments, k: int) -> dict[str, Tensor | None]:
    a, b, pointers = given["a_tensor"], given["b_tensor"], given["b_ptrs"]
    major = look_up("b_major", given["b_major"], {"k": "k", "n": "n"})
    if (b is None) == (pointers is None):
        raise ValueError("exactly one of b_tensor and b_ptrs must be given")
    if b is not None:
        return {"w": layouts.experts_first(b, major)}
    if given["n"] is None or given["b_dtype"] is None:
        raise ValueError("b_ptrs needs n and b_dtype")
    # Beside pointers, w only shows an expert's layout.
    like = _empty(a, (given["n"], k) if major == "k" else (k, given["n"]), given["b_dtype"])
    return {"w": like if major == "k" else like.T, "w_pointers": pointers, "w_scale_pointers": given["sfb_ptrs"]}


def add_gemm(graph: _core.Graph, values: Values, options: Options, *later: str) -> _core.Value:
    """The gemm of all the values but those that are for `later` ops."""
    operands = {name: value for name, value in values.items() if name not in later}
    return graph.add("grouped_matmul", **operands, **dict(options))["y"]


def _build_glu(graph: _core.Graph, values: Values, gemm: Options, glu: Options, keeps_c: bool) -> Values:
    c = add_gemm(graph, values, gemm, "prob")
    d = graph.add("glu", c=c, prob=values.get("prob"), offsets=values["offsets"], **dict(glu))["y"]
    return {"c": c, "d": d} if keeps_c else {"d": d}


class Gemm:
    """A wrapper's A, B, scales, offsets, alpha, bias and prob, as the operands of `grouped_matmul`."""

    def __init__(self, given: Arguments) -> None:
        self.given = given
        x, bias = layouts.matrix(given["a_tensor"]), given.get("bias_tensor")
        self.is_legacy = given["a_tensor"].dim() == 3
        self.offsets: Tensor = given["padded_offsets"]
        if given.get("use_single_group_runtime_offsets"):
            self.offsets = self.offsets.new_full((1,), x.shape[0])
        self.inputs = _weights(given, x.shape[1]) | {
            "x": x,
            "offsets": self.offsets,
            "alpha": layouts.vector(given["alpha_tensor"]),
            "prob": layouts.vector(given["prob_tensor"]),
            "bias": None if bias is None else bias.t(),
        }
        w = self.inputs["w"]
        assert w is not None
        self.x_format, self.w_format = format_of(x.dtype, given), format_of(w.dtype, given)
        if self.x_format != "none":
            self._add_scales(x, w)
        elif given["sfb_tensor"] is not None:
            raise ValueError("sfb_tensor must not be given without sfa_tensor")

    def _add_scales(self, x: Tensor, w: Tensor) -> None:
        given = self.given
        blocks = -(-values_shape(x, self.x_format)[1] // encoding_of(self.x_format).block)
        x_shape = (x.shape[0], blocks) if given.get("compact_sfa_sf_warp") else tiles_of(x.shape[0], blocks)
        w_shape = (*w.shape[:-2], *tiles_of(w.shape[-2], blocks))
        w_scales = given["sfb_tensor"] if w.dim() == 3 else x.new_empty(w_shape, dtype=torch.uint8)
        self.inputs["x_scales"] = layouts.read_scales("sfa_tensor", given["sfa_tensor"], x_shape)
        self.inputs["w_scales"] = layouts.read_scales("sfb_tensor", w_scales, w_shape)

    def options(self, dtype: torch.dtype) -> Options:
        return ("x_format", self.x_format), ("w_format", self.w_format), ("out_dtype", dtype_name(dtype))

    def rounded(self, dtype: torch.dtype) -> Tensor:
        """The gemm alone, without prob."""
        return run_op("grouped_matmul", self.inputs | {"prob": None}, dict(self.options(dtype)), None)["y"]

    def glu(self, glu: Mapping[str, Hashable], c_dtype: torch.dtype, keeps_c: bool) -> tuple[Tensor | None, Tensor]:
        """C, and its activation in float32. That is computed from the accumulators, before they are rounded to C.

        The exception is "srelu", which cuDNN Frontend applies to C as stored, so that the backward pass can repeat it.
        """
        check_c_dtype(c_dtype)
        if glu["activation"] == "srelu":
            c = self.rounded(c_dtype)
            inputs = {"c": c.float(), "prob": self.inputs["prob"], "offsets": self.offsets}
            return self.like_a(c), run_op("glu", inputs, glu, None)["y"]
        options = {"gemm": self.options(torch.float32), "glu": tuple(glu.items()), "keeps_c": keeps_c}
        out = run_graph(_build_glu, self.inputs, options, None)
        return self.like_a(out["c"].to(c_dtype)) if keeps_c else None, out["d"]

    def like_a(self, x: Tensor) -> Tensor:
        """A result in the convention that A came in."""
        return x.view(1, *x.shape).permute(1, 2, 0) if self.is_legacy else x

    def amax(self, x: Tensor, of_empty: float = -torch.inf) -> Tensor:
        """[E,1]."""
        amax = run_op("amax", {"x": x, "offsets": self.offsets}, {}, None)["amax"]
        return amax.masked_fill_(self.offsets.diff(prepend=self.offsets.new_zeros(1)) == 0, of_empty)[:, None]

    def has_amax(self, d_dtype: torch.dtype) -> bool:
        return self.x_format != "none" and d_dtype in (torch.bfloat16, torch.float16)

    def deliver(self, y: Tensor, d_dtype: torch.dtype, with_columns: bool = True) -> list[Tensor | None]:
        """D and its scales, quantised along rows, then the same along columns. A float D has none of the others."""
        if d_dtype in _FLOATS:
            return [self.like_a(y.to(d_dtype)), None, None, None]
        format, norm = look_up("d_dtype", d_dtype, _FP8_FORMATS), self.given["norm_const_tensor"]
        if norm is None:
            raise ValueError("an FP8 d_dtype needs norm_const_tensor")
        y = y * norm.reshape(())
        results: list[Tensor | None] = []
        for axis in ("features", "tokens") if with_columns else ("features",):
            options = {"format": format, "scale_layout": "swizzled", "axis": axis}
            data, scales = run_op("quantize", {"x": y}, options, None, {"data": _empty(y, y.shape, d_dtype)}).values()
            scales = scales.view(torch.uint8)
            if axis == "tokens" and self.given["discrete_col_sfd"]:
                scales = layouts.split_by_expert(scales, self.offsets, TILE_BLOCKS * encoding_of(format).block)
            results += [self.like_a(data), layouts.write_scales(scales, torch.float8_e8m0fnu, self.is_legacy)]
        return results if with_columns else [*results, None, None]
