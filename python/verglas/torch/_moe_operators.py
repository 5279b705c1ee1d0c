"""The `verglas::` operators of the mixture-of-experts layer, and its gradient."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from verglas.torch._autograd import Arguments, Results
from verglas.torch._operator import Operator

_WEIGHTS = tuple(name + part for name in ("gate_up", "down") for part in ("", "_scales", "_norm", "_zeros"))


def _fake_moe(x: Tensor, topk_indices: Tensor, gate_up: Tensor, output_c: bool, **_: Any) -> Results:
    return {"y": x.new_empty(x.shape), "c": x.new_empty((topk_indices.numel(), gate_up.shape[1])) if output_c else None}


def _fake_down_backward(d_y: Tensor, c: Tensor, down: Tensor, down_bias: Tensor | None, **others: Any) -> Results:
    experts, columns = down.shape[0], c.shape[1]
    shapes = {"d_topk_weights": others["topk_indices"].shape}
    if others["output_d_gate_up_bias"]:
        shapes["d_gate_up_bias"] = experts, columns
    if down_bias is not None:
        shapes["d_down_bias"] = down_bias.shape
    results = {name: c.new_empty(shape, dtype=torch.float32) for name, shape in shapes.items()}
    if others["output_d_down"]:
        inner = columns if others["activation"] == "srelu" else columns // 2
        results["d_down"] = c.new_empty((experts, d_y.shape[1], inner))
    return results | {"d_c": c.new_empty(c.shape)}


def _fake_up_backward(x: Tensor, gate_up: Tensor, **others: Any) -> Results:
    shapes = {"d_x": x.shape, "d_gate_up": (*gate_up.shape[:2], x.shape[1])}
    return {name: x.new_empty(shape) for name, shape in shapes.items() if others[f"output_{name}"]}


def _differentiate(given: Arguments, needed: Collection[str]) -> Results:
    given["dgrad_format"] = given["wgrad_format"] = given["compute_format"]
    results = moe_down_backward.gradients(given, needed)
    del given["c"]  # Before the largest gradient is allocated.
    given["d_c"] = results.pop("d_c")
    return results | moe_up_backward.gradients(given, needed) if "x" in needed or "gate_up" in needed else results


moe_down_backward = Operator("moe_down_backward", _fake_down_backward)
moe_up_backward = Operator("moe_up_backward", _fake_up_backward)
moe = Operator(
    "moe",
    _fake_moe,
    saves=("x", "topk_indices", "topk_weights", *_WEIGHTS, "down_bias", "c"),
    backward=_differentiate,
)
