"""The GEMM that the grouped wrappers share, and the forms in which they return its results."""

from collections.abc import Callable, Hashable, Mapping

import torch
from torch import Tensor

from verglas import _core
from verglas.compat.cudnn import _layouts as layouts
from verglas.compat.cudnn._addresses import tensors_at
from verglas.compat.cudnn._arguments import Arguments, look_up
from verglas.compat.cudnn._formats import FLOATS, FP8_FORMATS, SHORT_MXFP4, expanded, format_of, values_per_byte
from verglas.torch._format_operators import TILE_BLOCKS, encoding_of, tiles_of
from verglas.torch._runtime import dtype_name, run_graph, run_op

Values = Mapping[str, _core.Value]
Options = tuple[tuple[str, Hashable], ...]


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


def _build_glu(graph: _core.Graph, values: Values, gemm: Options, glu: Options, keeps_c: bool) -> Values:
    operands = {name: value for name, value in values.items() if name != "prob"}
    c = graph.add("grouped_matmul", **operands, **dict(gemm))["y"]
    y = graph.add("glu", c=c, prob=values.get("prob"), offsets=values["offsets"], **dict(glu))["y"]
    return {"c": c, "y": y} if keeps_c else {"y": y}


def _build_glu_backward(graph: _core.Graph, values: Values, gemm: Options, glu: Options) -> Values:
    operands = {name: value for name, value in values.items() if name not in ("c", "prob")}
    d_y = graph.add("grouped_matmul", **operands, **dict(gemm))["y"]
    return graph.add(
        "glu_backward", d_y=d_y, c=values["c"], prob=values.get("prob"), offsets=values["offsets"], **dict(glu)
    )


class Gemm:
    """A wrapper's A, B, scales, offsets, alpha, bias and prob, as the operands of `grouped_matmul`."""

    def __init__(self, given: Arguments) -> None:
        self.given = given
        for name in ("padded_offsets", "alpha_tensor"):
            if given[name] is None:
                raise ValueError(f"{name} is missing")
        x, bias = layouts.matrix(given["a_tensor"]), given["bias_tensor"]
        self.is_legacy, self.is_scaled = given["a_tensor"].dim() == 3, given["sfa_tensor"] is not None
        self.offsets: Tensor = given["padded_offsets"]
        if given["use_single_group_runtime_offsets"]:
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
        if self.is_scaled:
            self._add_scales(x, w)
        elif given["sfb_tensor"] is not None:
            raise ValueError("sfb_tensor must not be given without sfa_tensor")

    def _add_scales(self, x: Tensor, w: Tensor) -> None:
        given = self.given
        blocks = -(-x.shape[1] * values_per_byte(self.x_format) // given["sf_vec_size"])
        x_shape = (x.shape[0], blocks) if given["compact_sfa_sf_warp"] else tiles_of(x.shape[0], blocks)
        w_shape = (*w.shape[:-2], *tiles_of(w.shape[-2], blocks))
        w_scales = given["sfb_tensor"] if w.dim() == 3 else x.new_empty(w_shape, dtype=torch.uint8)
        x_scales = layouts.read_scales("sfa_tensor", given["sfa_tensor"], x_shape)
        w_scales = layouts.read_scales("sfb_tensor", w_scales, w_shape)
        if self.x_format != SHORT_MXFP4:
            self.inputs |= {"x_scales": x_scales, "w_scales": w_scales}
            return
        if w.dim() == 2:
            look_up("b_major", given["b_major"], {"k": ()})
            w = torch.stack(tensors_at("b_ptrs", given["b_ptrs"], self.offsets, w.shape, torch.uint8))
            w_scales = torch.stack(tensors_at("sfb_ptrs", given["sfb_ptrs"], self.offsets, w_shape, torch.uint8))
        self.inputs |= {"x": expanded(x, x_scales), "w": expanded(w, w_scales)}
        self.inputs |= dict.fromkeys(("w_pointers", "w_scale_pointers"))
        self.x_format = self.w_format = "none"

    def _options(self, dtype: torch.dtype) -> Options:
        return ("x_format", self.x_format), ("w_format", self.w_format), ("out_dtype", dtype_name(dtype))

    def product(self, dtype: torch.dtype, **factors: Tensor | None) -> Tensor:
        """alpha A B' + bias. prob counts only if it is among the `factors`."""
        return run_op("grouped_matmul", self.inputs | {"prob": None} | factors, dict(self._options(dtype)), None)["y"]

    def _fused(
        self, build: Callable[..., Values], glu: Mapping[str, Hashable], inputs: Arguments, **options: Hashable
    ) -> dict[str, Tensor]:
        options |= {"gemm": self._options(torch.float32), "glu": tuple(glu.items())}
        return run_graph(build, {**self.inputs, **inputs}, options, None)

    def glu(self, glu: Mapping[str, Hashable], keeps_c: bool) -> dict[str, Tensor]:
        """y, the `glu` of the product, and c, the product if it is kept. Both are float32."""
        return self._fused(_build_glu, glu, {}, keeps_c=keeps_c)

    def glu_backward(self, glu: Mapping[str, Hashable], c: Tensor) -> dict[str, Tensor]:
        """The results of `glu_backward` in float32, with the product as its d_y."""
        return self._fused(_build_glu_backward, glu, {"c": c})

    def apart(self, op: str, glu: Mapping[str, Hashable], **operands: Tensor) -> dict[str, Tensor]:
        """Either of those two ops without the GEMM, for a product that is rounded first."""
        return run_op(op, {**operands, "prob": self.inputs["prob"], "offsets": self.offsets}, glu, None)

    def like_a(self, x: Tensor) -> Tensor:
        """A result in the convention that A came in."""
        return x.view(1, *x.shape).permute(1, 2, 0) if self.is_legacy else x

    def amax(self, x: Tensor, of_empty: float = -torch.inf) -> Tensor:
        """[E,1]."""
        amax = run_op("amax", {"x": x, "offsets": self.offsets}, {}, None)["amax"]
        return amax.masked_fill_(self.offsets.diff(prepend=self.offsets.new_zeros(1)) == 0, of_empty)[:, None]

    @property
    def has_amax(self) -> bool:
        return bool(self.is_scaled and self.given["generate_amax"] and self.given["d_dtype"].itemsize == 2)

    def normed(self, y: Tensor) -> Tensor:
        """What D stands for: in FP8 that is y times the norm."""
        if self.given["d_dtype"] in FLOATS:
            return y
        look_up("d_dtype", self.given["d_dtype"], FP8_FORMATS)
        norm: Tensor | None = self.given.get("norm_const_tensor")
        if norm is None:
            raise ValueError("an FP8 d_dtype needs norm_const_tensor")
        return y * norm.reshape(())

    def stored(self, y: Tensor, axis: str, by_expert: bool = False) -> tuple[Tensor, Tensor | None]:
        """A `normed` y in D's dtype. FP8 has scales for blocks along `axis`, with `by_expert` in a matrix for each."""
        dtype = self.given["d_dtype"]
        if dtype in FLOATS:
            return self.like_a(y.to(dtype)), None
        format = FP8_FORMATS[dtype]
        options = {"format": format, "scale_layout": "swizzled", "axis": axis}
        data, scales = run_op("quantize", {"x": y}, options, None, {"data": _empty(y, y.shape, dtype)}).values()
        scales = scales.view(torch.uint8)
        if by_expert:
            scales = layouts.split_by_expert(scales, self.offsets, TILE_BLOCKS * encoding_of(format).block)
        return self.like_a(data), layouts.write_scales(scales, torch.float8_e8m0fnu, self.is_legacy)

    def d_results(self, y: Tensor, name: str = "d") -> dict[str, Tensor | None]:
        """D under this name. In FP8 it is quantised along rows, and again along columns."""
        y = self.normed(y)
        results = dict(zip((name, "sfd_row"), self.stored(y, "features"), strict=True))
        if results["sfd_row"] is not None and self.given["generate_d_col"]:
            results["d_col"], results["sfd_col"] = self.stored(y, "tokens", self.given["discrete_col_sfd"])
        return results
