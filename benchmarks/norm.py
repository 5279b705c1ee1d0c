"""The RMS norm workloads: 2^25 elements on a GPU and 2^22 on a CPU, in bfloat16 unless the name says otherwise."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from verglas.torch._norm import norm, norm_backward

from .harness import Call, Case, Inputs, relative_error


def _inputs(device: torch.device, width: int, dtype: torch.dtype, names: tuple[str, ...]) -> Inputs:
    rows = (1 << 25 if device.type == "cuda" else 1 << 22) // width
    inputs = dict(zip(names, torch.randn(len(names), rows, width, device=device, dtype=dtype), strict=True))
    return inputs | {"weight": torch.randn(width, device=device, dtype=dtype)}


def _run(engine: str | None, inputs: Inputs) -> list[Tensor]:
    """The operators are called directly, so that the backward pass is timed alone."""
    x, weight, gate, addend = (inputs.get(name) for name in ("x", "weight", "gate", "addend"))
    shared = {"x": x, "weight": weight, "gate": gate, "engine": engine}
    if "d_y" in inputs:
        return list(norm_backward(**shared, d_y=inputs["d_y"], d_sum=addend).values())
    return list(norm(**shared, residual=addend).values())


def _error(inputs: Inputs, results: list[Tensor]) -> float:
    """Against `reference` on the last rows, which leaves out the weight's gradient."""
    expected = _run("reference", {name: (x[-64:] if x.dim() == 2 else x).float().cpu() for name, x in inputs.items()})
    return max(relative_error(got[-64:], x) for got, x in zip(results, expected, strict=True) if x.dim() == 2)


def _copy(tensors: int) -> Call:
    """Moves as many bytes as a call that reads or writes `tensors` like x. The inputs lie in one block, from x on."""
    return lambda inputs: inputs["x"].as_strided([tensors * inputs["x"].numel() // 2], [1]).clone()


def _pytorch() -> Call:
    return lambda inputs: torch.nn.functional.rms_norm(inputs["x"], inputs["weight"].shape, inputs["weight"], 1e-6)


def cases(device: torch.device, engine: str | None) -> Iterator[Case]:
    kinds = {"": (), "-gated": ("gate",), "-residual": ("addend",)}
    passes = {"fwd": ("x",), "bwd": ("x", "d_y")}
    rows = {str(width): (width, torch.bfloat16) for width in (128, 2048)}
    if device.type == "cuda":
        rows |= {str(width): (width, torch.bfloat16) for width in (8192, 12288, 32768)}
        rows |= {f"{width}-fp32": (width, torch.float32) for width in (4096, 5120)}
    for (name, (width, dtype)), kind, pass_name in itertools.product(rows.items(), kinds, passes):
        names = passes[pass_name] + kinds[kind]
        results = 2 if (kind, pass_name) in (("-gated", "bwd"), ("-residual", "fwd")) else 1
        make_inputs = partial(_inputs, device, width, dtype, names)
        peers: dict[str, Callable[[], Call]] = {"copy": partial(_copy, len(names) + results)}
        if names == ("x",):
            peers["PyTorch"] = _pytorch
        yield Case(f"norm-{name}{kind}", pass_name, make_inputs, partial(_run, engine), _error, 0.004, peers)
