"""The `verglas::` operators of the grouped matmuls. One operator serves every chain that starts with a GEMM."""

import math
from collections.abc import Hashable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from verglas import _core
from verglas.torch._fast_path import fast_path
from verglas.torch._format_operators import Values, add_quantize, empty_quantized, in_order
from verglas.torch._library import define
from verglas.torch._runtime import dtype_name, run_graph, run_op


class Operands(NamedTuple):
    x: Tensor
    offsets: Tensor
    x_scales: Tensor | None = None
    x_norm: Tensor | None = None
    w_norm: Tensor | None = None
    prob: Tensor | None = None
    alpha: Tensor | None = None
    row_scale: Tensor | None = None
    bias: Tensor | None = None
    bias_scale: Tensor | None = None
    signs: Tensor | None = None
    norm: Tensor | None = None


class Glu(NamedTuple):
    activation: str | None = None
    glu_layout: str = "halves"
    limit: float | None = None
    offset: float | None = None
    slope: float | None = None


class Options(NamedTuple):
    x_format: str | None = None
    w_format: str | None = None
    w_is_list: bool = False
    out_dtype: torch.dtype | None = None
    keeps_c: bool = False
    hadamard: int | None = None
    out_format: str | None = None
    scale_layout: str = "row_major"
    engine: str | None = None


class Call(NamedTuple):
    """The arguments of the operator. Stacked weights are a list of one."""

    w: list[Tensor]
    w_scales: list[Tensor]
    operands: Operands
    glu: Glu
    options: Options

    def flat(self) -> tuple[Any, ...]:
        return self.w, self.w_scales, *self.operands, *self.glu, *self.options


GLU_SCHEMA = "str? activation, str glu_layout, float? limit, float? offset, float? slope"
_SCHEMA = (
    "(Tensor[] w, Tensor[] w_scales, Tensor x, Tensor offsets, "
    + "".join(f"Tensor? {name}, " for name in Operands._fields[2:])
    + f"{GLU_SCHEMA}, str? x_format, str? w_format, bool w_is_list, ScalarType? out_dtype, bool keeps_c, "
    "int? hadamard, str? out_format, str scale_layout, str? engine) -> Tensor[]"
)


def call_of(w: list[Tensor], w_scales: list[Tensor], *rest: Any) -> Call:
    glu, options = len(Operands._fields), len(Operands._fields) + len(Glu._fields)
    return Call(w, w_scales, Operands(*rest[:glu]), Glu(*rest[glu:options]), Options(*rest[options:]))


def _gemm_options(out_dtype: torch.dtype | None, **formats: str | None) -> dict[str, Hashable]:
    names: dict[str, Hashable] = {name: format or "none" for name, format in formats.items()}
    return names | {"out_dtype": None if out_dtype is None else dtype_name(out_dtype)}


def _result_dtype(asked: torch.dtype | None, *operands: tuple[Tensor, str | None]) -> torch.dtype:
    return asked or next((x.dtype for x, format in operands if format is None), torch.bfloat16)


@lru_cache(maxsize=1024)
def _address_table(addresses: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(addresses, dtype=torch.int64, device=device)


# A CUDA graph reads its tables at every replay, so they must outlive the cache.
_captured_tables: dict[int, Tensor] = {}


def _expert_operands(name: str, table_name: str, experts: list[Tensor]) -> dict[str, Tensor]:
    """The expert that stands for the layout of all, and their addresses.

    It is the least aligned one. Among equals it is the lowest, so that no tensor map needs its addresses to wrap.
    """
    first = experts[0]
    for e, x in enumerate(experts):
        if (x.shape, x.stride(), x.dtype, x.device) != (first.shape, first.stride(), first.dtype, first.device):
            raise ValueError(f"grouped_matmul: {name}[{e}] differs from {name}[0] in shape, strides, dtype or device")
    table = _address_table(tuple(x.data_ptr() for x in experts), first.device)
    if first.is_cuda and torch.cuda.is_current_stream_capturing():
        _captured_tables[id(table)] = table
    chosen = min(experts, key=lambda x: (math.gcd(x.data_ptr(), 16), x.data_ptr()))
    return {name: chosen, table_name: table}


def _build_chain(graph: _core.Graph, values: Values, glu: Glu, options: Options) -> Values:
    later = ("signs", "norm") if glu.activation is None else ("signs", "norm", "prob")
    y = graph.add(
        "grouped_matmul",
        **{name: value for name, value in values.items() if name not in later},
        **_gemm_options(options.out_dtype, x_format=options.x_format, w_format=options.w_format),
    )["y"]
    kept = {"c": y} if options.keeps_c else {}
    if glu.activation is not None:
        y = graph.add("glu", c=y, prob=values.get("prob"), offsets=values["offsets"], **glu._asdict())["y"]
    if options.hadamard is not None:
        y = graph.add("hadamard", x=y, signs=values.get("signs"), size=options.hadamard)["y"]
    if options.out_format is None:
        return {"y": y, **kept}
    return add_quantize(graph, y, values, format=options.out_format, scale_layout=options.scale_layout)


def _grouped_matmul(*arguments: Any) -> list[Tensor]:
    call = call_of(*arguments)
    inputs = call.operands._asdict()
    for name, table_name, parts in (("w", "w_pointers", call.w), ("w_scales", "w_scale_pointers", call.w_scales)):
        if parts:
            inputs |= _expert_operands(name, table_name, parts) if call.options.w_is_list else {name: parts[0]}
    return in_order(run_graph(_build_chain, inputs, {"glu": call.glu, "options": call.options}, call.options.engine))


def _fake_chain(*arguments: Any) -> list[Tensor]:
    w, _, operands, glu, options = call_of(*arguments)
    x, columns = operands.x, w[0].shape[-2]
    shape = [x.shape[0], columns if glu.activation in (None, "srelu") else columns // 2]
    if options.out_format is not None:
        return empty_quantized(x, shape, options.out_format, options.scale_layout, operands.norm)
    y = x.new_empty(shape, dtype=_result_dtype(options.out_dtype, (x, options.x_format), (w[0], options.w_format)))
    return [y, y.new_empty((x.shape[0], columns))] if options.keeps_c else [y]


def _glu_backward(
    dy: Tensor, c: Tensor, prob: Tensor | None, offsets: Tensor, engine: str | None, *glu: Any
) -> list[Tensor]:
    outputs = run_op("glu_backward", {"d_y": dy, "c": c, "prob": prob, "offsets": offsets}, Glu(*glu)._asdict(), engine)
    return [outputs[name] for name in ("d_c", "d_prob") if name in outputs]


def _fake_glu_backward(dy: Tensor, c: Tensor, prob: Tensor | None, *_: Any) -> list[Tensor]:
    return [c.new_empty(c.shape)] + ([] if prob is None else [c.new_empty(prob.shape, dtype=torch.float32)])


def _scale_rows(
    x: Tensor,
    scale: Tensor | None,
    other: Tensor | None,
    other_rows: Tensor | None,
    out_dtype: torch.dtype,
    engine: str | None,
) -> list[Tensor]:
    inputs = {"x": x, "scale": scale, "other": other, "other_rows": other_rows}
    outputs = run_op("scale_rows", inputs, {"out_dtype": dtype_name(out_dtype)}, engine)
    return [outputs[name] for name in ("y", "dots") if name in outputs]


def _fake_scale_rows(
    x: Tensor, scale: Tensor | None, other: Tensor | None, _: Tensor | None, out_dtype: torch.dtype, engine: str | None
) -> list[Tensor]:
    y = [] if scale is None else [x.new_empty(x.shape, dtype=out_dtype)]
    return y if other is None else [*y, x.new_empty(x.shape[0], dtype=torch.float32)]


_WGRAD_OPERANDS = ("dy", "dy_scales", "dy_norm", "x", "x_scales", "x_norm", "offsets")
_WGRAD_SCHEMA = (
    "Tensor dy, Tensor? dy_scales, Tensor? dy_norm, Tensor x, Tensor? x_scales, Tensor? x_norm, Tensor offsets, "
    "str? dy_format, str? x_format, ScalarType? out_dtype, str? engine"
)


def _run_wgrad(arguments: tuple[Any, ...], accumulator: Tensor | None = None, **into: Tensor) -> dict[str, Tensor]:
    *tensors, dy_format, x_format, out_dtype, engine = arguments
    inputs = dict(zip(_WGRAD_OPERANDS, tensors, strict=True), accumulator=accumulator)
    return run_op(
        "grouped_matmul_wgrad",
        inputs,
        _gemm_options(out_dtype, dy_format=dy_format, x_format=x_format),
        engine,
        into,
    )


def _grouped_matmul_wgrad(*arguments: Any) -> Tensor:
    return _run_wgrad(arguments)["dw"]


def _fake_wgrad(*arguments: Any) -> Tensor:
    dy, _, _, x, _, _, offsets, dy_format, x_format, out_dtype, _ = arguments
    dw: Tensor = x.new_empty(
        (offsets.shape[0], dy.shape[1], x.shape[1]), dtype=_result_dtype(out_dtype, (dy, dy_format), (x, x_format))
    )
    return dw


def _grouped_matmul_wgrad_into(out: Tensor, accumulate: bool, *arguments: Any) -> None:
    _run_wgrad(arguments, accumulator=out) if accumulate else _run_wgrad(arguments, None, dw=out)


chain = fast_path(define(_grouped_matmul, _fake_chain, schema=_SCHEMA))
glu_backward = define(
    _glu_backward,
    _fake_glu_backward,
    schema=f"(Tensor dy, Tensor c, Tensor? prob, Tensor offsets, str? engine, {GLU_SCHEMA}) -> Tensor[]",
)
scale_rows = define(_scale_rows, _fake_scale_rows)
wgrad = define(_grouped_matmul_wgrad, _fake_wgrad, schema=f"({_WGRAD_SCHEMA}) -> Tensor")
wgrad_into = define(
    _grouped_matmul_wgrad_into, lambda *_: None, schema=f"(Tensor(a!) out, bool accumulate, {_WGRAD_SCHEMA}) -> ()"
)
