"""The whole mixture-of-experts layer."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import verglas.torch as vt

from ._experts import MIXTURES, Mixture, compiled, normal, swiglu
from ._gradients import with_gradients
from .harness import Call, Case, Inputs, relative_error

_OPERANDS = ("x", "topk_indices", "topk_weights", "gate_up", "down", "d_y")


def _loop(x: Tensor, topk_indices: Tensor, topk_weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    y = torch.zeros_like(x)
    for e, (first, second) in enumerate(zip(gate_up, down, strict=True)):
        tokens, j = torch.where(topk_indices == e)
        y = y.index_add(0, tokens, topk_weights[tokens, j, None] * (swiglu(x[tokens] @ first.T) @ second.T))
    return y


def _error(inputs: Inputs, results: dict[str, Tensor]) -> float:
    """Against a float64 loop: over all of the first tokens, and for the weights over all tokens of the first expert."""
    given = {name: inputs[name] for name in _OPERANDS if name in inputs}
    given = {name: x if isinstance(x, Tensor) else vt.dequantize(x, torch.float32) for name, x in given.items()}
    experts = ("gate_up", "down")
    hit, places = given["topk_indices"][:4].unique(return_inverse=True)
    first_tokens = {name: x[hit] if name in experts else x[:4] for name, x in given.items()} | {"topk_indices": places}
    first_expert = {name: x[:1] if name in experts else x for name, x in given.items()}
    errors = []
    for part, of_experts in ((first_tokens, False), (first_expert, True))[: 1 + ("d_y" in given)]:
        expected = with_gradients(_loop, {name: x.double() if x.is_floating_point() else x for name, x in part.items()})
        errors += [
            relative_error(results[key][: len(x)], x) for key, x in expected.items() if (key in experts) == of_experts
        ]
    return max(errors)


def _gather(x: Tensor, tokens: Tensor) -> Tensor:
    return x[tokens]


def _combine(y: Tensor, rows: Tensor, topk_weights: Tensor) -> Tensor:
    return (y[rows] * topk_weights[..., None]).sum(1).to(y.dtype)


def _pytorch() -> Call:
    """`_grouped_mm` with compiled glue. It is given the choices already sorted."""

    torch.compiler.reset()

    def call(inputs: Inputs) -> dict[str, Tensor]:
        def layer(x: Tensor, topk_indices: Tensor, topk_weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
            c = torch._grouped_mm(compiled(_gather)(x, inputs["tokens"]), gate_up.mT, inputs["offsets"])
            y = torch._grouped_mm(compiled(swiglu)(c), down.mT, inputs["offsets"])
            return compiled(_combine)(y, inputs["rows"], topk_weights)

        return with_gradients(layer, {name: inputs[name] for name in _OPERANDS if name in inputs})

    return call


def _layer(name: str, mixture: Mixture, kind: str | None, device: torch.device, engine: str | None) -> Case:
    """`kind` is "backward", the format of the weights, or None."""
    experts, top_k, hidden, intermediate, tokens = mixture
    format = None if kind == "backward" else kind

    def make_inputs() -> Inputs:
        topk_weights, topk_indices = mixture.route(device, skewed=name.endswith("skewed"))
        order = topk_indices.flatten().argsort()
        inputs: dict[str, Any] = {
            "x": normal(tokens, hidden, device=device),
            "topk_indices": topk_indices,
            "topk_weights": topk_weights,
            "gate_up": normal(experts, 2 * intermediate, hidden, device=device, deviation=hidden**-0.5),
            "down": normal(experts, hidden, intermediate, device=device, deviation=intermediate**-0.5),
            "tokens": order // top_k,
            "rows": order.argsort().view(tokens, top_k),
            "offsets": mixture.offsets_of(topk_indices),
        }
        for key in ("gate_up", "down") if format else ():
            inputs[key] = vt.quantize(inputs[key], format or "")
            # The harness sizes a set by its plain tensors.
            inputs[f"{key} data"] = inputs[key].data
        return inputs | ({"d_y": normal(tokens, hidden, device=device)} if kind == "backward" else {})

    def call(inputs: Inputs) -> dict[str, Tensor]:
        given = {key: inputs[key] for key in _OPERANDS if key in inputs}
        return with_gradients(lambda **operands: vt.moe(**operands, engine=engine), given)

    suffix = "+bwd" if kind == "backward" else f" {format} weights" if format else ""
    tolerance = 0.06 if format == "fp8_block" else 0.008
    peers = {} if format else {"PyTorch": _pytorch}
    return Case(name, f"layer fwd{suffix}", make_inputs, call, _error, tolerance, peers)


def cases(device: torch.device, engine: str | None) -> Iterator[Case]:
    if device.type != "cuda":
        return
    qwen, oss = MIXTURES["moe-qwen"], MIXTURES["moe-oss"]
    for name, mixture in MIXTURES.items():
        yield from (_layer(name, mixture, kind, device, engine) for kind in (None, "backward", "fp8_block"))
    for name, mixture in (("moe-qwen-skewed", qwen), ("moe-qwen-next", qwen._replace(experts=512, top_k=10))):
        yield from (_layer(name, mixture, kind, device, engine) for kind in (None, "backward"))
    yield from (_layer("moe-qwen-64", qwen._replace(tokens=64), kind, device, engine) for kind in (None, "nvfp4"))
    yield from (_layer("moe-oss-16", oss._replace(tokens=16), kind, device, engine) for kind in (None, "mxfp4"))
