"""The whole mixture-of-experts layer."""

from collections.abc import Iterator, Sequence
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
    """`kind` is "backward", "backward in fp8", the format of the weights, or None."""
    experts, top_k, hidden, intermediate, tokens = mixture
    trains = kind is not None and kind.startswith("backward")
    format, compute_format = None if trains else kind, "fp8_block" if kind == "backward in fp8" else None
    dtype = torch.float16 if name.endswith("fp16") else torch.bfloat16

    def make_inputs() -> Inputs:
        topk_weights, topk_indices = mixture.route(device, skewed=name.endswith("skewed"))
        order = topk_indices.flatten().argsort()
        inputs: dict[str, Any] = {
            "x": normal(tokens, hidden, device=device).to(dtype),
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
        return inputs | ({"d_y": normal(tokens, hidden, device=device)} if trains else {})

    def call(inputs: Inputs) -> dict[str, Tensor]:
        given = {key: inputs[key] for key in _OPERANDS if key in inputs}
        return with_gradients(
            lambda **operands: vt.moe(**operands, compute_format=compute_format, engine=engine), given
        )

    suffix = "+bwd in fp8" if compute_format else "+bwd" if trains else f" {format} weights" if format else ""
    tolerance = 0.12 if compute_format else 0.06 if format == "fp8_block" else 0.008
    peers = {} if format or compute_format else {"PyTorch": _pytorch}
    bits = 16 if format is None else 8 if format == "fp8_block" else 4
    read_bytes = min(experts, tokens * top_k) * 3 * hidden * intermediate * bits // 8
    return Case(name, f"layer fwd{suffix}", make_inputs, call, _error, tolerance, peers, read_bytes=read_bytes)


def cases(device: torch.device, engine: str | None) -> Iterator[Case]:
    if device.type != "cuda":
        return
    qwen, oss = MIXTURES["moe-qwen"], MIXTURES["moe-oss"]
    stored = (None, "fp8_block", "nvfp4", "int4")
    workloads: dict[str, tuple[Mixture, Sequence[str | None]]] = {
        name: (mixture, (None, "backward", "backward in fp8", "fp8_block")) for name, mixture in MIXTURES.items()
    }
    workloads |= {
        "moe-qwen": (qwen, ("backward", "backward in fp8", *stored)),
        "moe-qwen-skewed": (qwen, (None, "backward")),
        "moe-qwen-next": (qwen._replace(experts=512, top_k=10), (None, "backward")),
        "moe-qwen-1": (qwen._replace(tokens=1), stored),
        "moe-qwen-8": (qwen._replace(tokens=8), stored),
        "moe-qwen-64": (qwen._replace(tokens=64), stored),
        "moe-qwen-1k": (qwen._replace(tokens=1024), stored),
        "moe-oss-16": (oss._replace(tokens=16), (None, "mxfp4")),
        "moe-oss-tp2-1": (Mixture(128, 4, 2880, 1440, 1), ("mxfp4",)),
        # Odd sizes and float16, each beside its neighbour.
        "moe-oss-1472-1": (Mixture(128, 4, 2880, 1472, 1), ("mxfp4",)),
        "moe-qwen-16": (qwen._replace(tokens=16), ("nvfp4",)),
        "moe-qwen-16-fp16": (qwen._replace(tokens=16), ("nvfp4",)),
        "moe-qwen-352-16": (qwen._replace(intermediate=352, tokens=16), ("fp8_block",)),
        "moe-qwen-384-16": (qwen._replace(intermediate=384, tokens=16), ("fp8_block",)),
    }
    for name, (mixture, kinds) in workloads.items():
        yield from (_layer(name, mixture, kind, device, engine) for kind in kinds)
