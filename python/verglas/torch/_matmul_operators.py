"""The `verglas::` operators of the grouped matmuls. One operator serves every chain that starts with a GEMM."""

import math
from collections.abc import Collection
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from verglas.torch import _format_operators as formats
from verglas.torch._autograd import Arguments, Results
from verglas.torch._operator import Operator
from verglas.torch._runtime import run_op

_FACTORS = ("prob", "alpha", "row_scale", "bias", "bias_scale")
_OPERANDS = ("x", "w", "offsets", "x_scales", "x_norm", "w_scales", "w_norm", "w_zeros", *_FACTORS)
# Separately allocated experts, in the place of w and w_scales.
_LISTS = dict.fromkeys(("w_list", "w_scales_list"), list[Tensor])


@lru_cache(maxsize=1024)
def _address_table(addresses: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(addresses, dtype=torch.int64, device=device)


# A CUDA graph reads its tables at every replay, so they must outlive the cache.
_captured_tables: dict[int, Tensor] = {}


def _by_address(name: str, table_name: str, experts: list[Tensor]) -> dict[str, Tensor]:
    """The expert that stands for the layout of all, and their addresses.

    It is the least aligned one. Among equals it is the lowest, so that no tensor map needs its addresses to wrap.
    """
    if not experts:
        return {}
    first = experts[0]
    for e, x in enumerate(experts):
        if (x.shape, x.stride(), x.dtype, x.device) != (first.shape, first.stride(), first.dtype, first.device):
            raise ValueError(f"grouped_matmul: {name}[{e}] differs from {name}[0] in shape, strides, dtype or device")
    table = _address_table(tuple(x.data_ptr() for x in experts), first.device)
    if first.is_cuda and torch.cuda.is_current_stream_capturing():
        _captured_tables[id(table)] = table
    chosen = min(experts, key=lambda x: (math.gcd(x.data_ptr(), 16), x.data_ptr()))
    return {name: chosen, table_name: table}


def _result_dtype(given: Arguments, *operands: str, otherwise: torch.dtype = torch.bfloat16) -> torch.dtype:
    floats = [given[name] for name in operands if given[f"{name}_format"] == "none"]
    return given.get("out_dtype") or (floats[0].dtype if floats else otherwise)


def _run_chain(given: Arguments) -> dict[str, Tensor]:
    arguments = {name: x for name, x in given.items() if name not in _LISTS}
    arguments |= _by_address("w", "w_pointers", given["w_list"])
    arguments |= _by_address("w_scales", "w_scale_pointers", given["w_scales_list"])
    return run_op("fused_matmul", arguments, {}, given["engine"])


def _fake_chain(**given: Any) -> Results:
    x, w = given["x"], (given["w_list"] or [given["w"]])[0]
    shape = [x.shape[0], w.shape[-2] if given["activation"] in (None, "srelu") else w.shape[-2] // 2]
    dtype = _result_dtype(given | {"w": w}, "x", "w")
    kept = {"c": x.new_empty((x.shape[0], w.shape[-2]), dtype=dtype)} if given["output_c"] else {}
    if given["out_format"] == "none":
        return kept | {"y": x.new_empty(shape, dtype=dtype)}
    return kept | formats.empty_quantized(x, shape, given["out_format"], given["scale_layout"], given["norm"])


def _run_backward(given: Arguments) -> dict[str, Tensor]:
    arguments = {name: x for name, x in given.items() if name not in _LISTS}
    if not given["w_scales_list"]:
        arguments |= _by_address("w", "w_pointers", given["w_list"])
    else:  # They are dequantised as one tensor. PyTorch cannot copy every one-byte dtype.
        for name in ("w", "w_scales"):
            arguments[name] = torch.stack(
                [x.view(torch.uint8) if x.itemsize == 1 else x for x in given[f"{name}_list"]]
            )
    return run_op("fused_matmul_backward", arguments, {}, given["engine"])


def _fake_backward(**given: Any) -> Results:
    d_y, w = given["d_y"], (given["w_list"] or [given["w"]])[0]
    dtype = _result_dtype(given | {"w": w}, "x", "w", otherwise=d_y.dtype)
    rows, depth = formats.values_shape(given["x"], None if given["x_format"] == "none" else given["x_format"])
    shapes = {"x": (rows, depth), "w": (given["offsets"].shape[0], w.shape[-2], depth)}
    shapes |= {name: given[name].shape for name in _FACTORS if given[name] is not None}
    return {
        f"d_{name}": d_y.new_empty(shape, dtype=torch.float32 if name in _FACTORS else dtype)
        for name, shape in shapes.items()
        if given[f"output_d_{name}"]
    }


def _gemm_gradients(given: Arguments, needed: Collection[str]) -> dict[str, Tensor]:
    wanted = [name for name in ("x", "w", *_FACTORS) if name in needed or f"{name}_list" in needed]
    return backward.gradients(given, wanted) if wanted else {}


def _by_expert(gradients: Results, needed: Collection[str]) -> Results:
    return {**gradients, "d_w_list": [*gradients["d_w"]]} if "w_list" in needed and "d_w" in gradients else gradients


def _differentiate_chain(given: Arguments, needed: Collection[str]) -> Results:
    return _by_expert(_gemm_gradients(given, needed), needed)


def _differentiate_backward(given: Arguments, needed: Collection[str]) -> Results:
    """y is linear in each operand, so each gradient adds a call of both ops with its own gradient as that operand."""
    if given["activation"] is not None or given["hadamard"] is not None:
        raise NotImplementedError("grouped_matmul_glu has no second derivative")
    operands = {name: x for name, x in given.items() if name in (*_OPERANDS, *_LISTS, "x_format", "w_format", "engine")}
    if given.get("w_list") and given["w_format"] == "none":
        operands["w"] = torch.stack(operands.pop("w_list"))
    d_y, totals = given["d_y"], dict[str, Tensor]()
    for name in (name for name in ("x", "w", *_FACTORS) if f"d_d_{name}" in given):
        term = operands | {"d_y": d_y, name: given[f"d_d_{name}"].contiguous()}
        wanted = {other.removesuffix("_list") for other in needed} - {name}
        # y is prob times a sum of two terms. One that lacks the operand is left out.
        if name in ("bias", "bias_scale"):
            term["alpha"] = d_y.new_zeros(given["offsets"].shape)
            wanted -= {"x", "w", "alpha", "row_scale"}
        elif name != "prob":
            term |= {"bias": None, "bias_scale": None}
            wanted -= {"bias", "bias_scale"}
        results = _gemm_gradients(term, wanted)
        if "d_y" in needed:
            results["d_d_y"] = chain(out_dtype=term.pop("d_y").dtype, **term)["y"]
        totals |= {key: totals[key] + x if key in totals else x for key, x in results.items()}
    return _by_expert(totals, needed)


def _run_wgrad(given: Arguments) -> dict[str, Tensor]:
    arguments = {name: x for name, x in given.items() if name != "overwrite"}
    into = {"dw": arguments.pop("accumulator")} if given["overwrite"] else {}
    results = run_op("grouped_matmul_wgrad", arguments, {}, given["engine"], into)
    return {} if into else results


def _fake_wgrad(**given: Any) -> Results:
    shape = given["offsets"].shape[0], given["dy"].shape[1], given["x"].shape[1]
    dtype = _result_dtype(given, "dy", "x")
    return {} if given["accumulator"] is not None else {"dw": given["x"].new_empty(shape, dtype=dtype)}


def _differentiate_wgrad(given: Arguments, needed: Collection[str]) -> Results:
    """Each operand's gradient is a grouped matmul of the other, with dw's gradient as the weights."""
    w, engine, results = given["d_dw"], given["engine"], {}
    w = w if w.mT.is_contiguous() else w.contiguous()  # No engine copies weights.
    for name, other, weights in (("dy", "x", w), ("x", "dy", w.mT)):
        if name not in needed:
            continue
        x, format, dtype = given[other], given[f"{other}_format"], given[name].dtype
        if format != "none":
            parts = {"data": x, "scales": given[f"{other}_scales"], "norm": given.get(f"{other}_norm")}
            x = formats.dequantize(**parts, format=format, axis="tokens", out_dtype=dtype, engine=engine)["y"]
        results[f"d_{name}"] = chain(x=x, w=weights.to(dtype), offsets=given["offsets"], engine=engine)["y"]
    return results


chain = Operator(
    "fused_matmul",
    _fake_chain,
    saves=(*_OPERANDS, *_LISTS, "signs", "c"),
    backward=_differentiate_chain,
    run=_run_chain,
    name="grouped_matmul",
    extra=_LISTS,
)
backward = Operator(
    "fused_matmul_backward",
    _fake_backward,
    saves=("d_y", *_OPERANDS, *_LISTS),
    backward=_differentiate_backward,
    reads_layouts=True,
    run=_run_backward,
    name="grouped_matmul_backward",
    extra=_LISTS,
)
wgrad = Operator(
    "grouped_matmul_wgrad",
    _fake_wgrad,
    saves=("dy", "x", "offsets", "dy_scales", "dy_norm", "x_scales", "x_norm"),
    backward=_differentiate_wgrad,
    reads_layouts=True,
    run=_run_wgrad,
    extra={"overwrite": bool},
)
"""With `overwrite`, the result replaces the contents of `accumulator`, which may then have any float dtype."""
