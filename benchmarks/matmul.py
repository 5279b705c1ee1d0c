"""The grouped matmuls, and the quantiser and Hadamard transform alone."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import verglas.torch as vt

from ._experts import MIXTURES, Mixture, compiled, normal, swiglu
from .harness import Call, Case, Inputs, relative_error

_FORMATS = ("nvfp4", "nvfp4_e5m3", "mxfp4", "mxfp8", "mxfp8_e5m2", "fp8_block")


def _values(x: Tensor | vt.QuantizedTensor) -> Tensor:
    return x if isinstance(x, Tensor) else vt.dequantize(x, torch.float32)


def _quantization_error(format: str | None) -> float:
    """A bound on the error of rounding normal values to a format, or to bfloat16."""
    return 0.005 if format is None else 0.13 if "fp4" in format else 0.06 if "e5m2" in format else 0.03


def _rows(offsets: Tensor) -> Iterator[tuple[int, slice]]:
    """The rows of the first, a middle and the last expert."""
    ends = [0, *offsets.tolist()]
    for e in (0, len(offsets) // 2, len(offsets) - 1):
        yield e, slice(ends[e], ends[e + 1])


def _fc1(name: str, mixture: Mixture, format: str | None, device: torch.device, engine: str | None) -> Case:
    rotates = format == "nvfp4"
    options: dict[str, Any] = {"hadamard": 16, "out_format": format, "norm": 200.0} if rotates else {}

    def make_inputs() -> Inputs:
        x = normal(mixture.tokens * mixture.top_k, mixture.hidden, device=device)
        w = normal(
            mixture.experts, 2 * mixture.intermediate, mixture.hidden, device=device, deviation=mixture.hidden**-0.5
        )
        operands = {"x": x, "w": w} if format is None else {"x": vt.quantize(x, format), "w": vt.quantize(w, format)}
        # The harness sizes a set by its plain tensors.
        data = {f"{key} data": q.data for key, q in operands.items() if isinstance(q, vt.QuantizedTensor)}
        return {**operands, **data, "offsets": mixture.offsets_of(mixture.route(device)[1])}

    def error(inputs: Inputs, result: Any) -> float:
        x, w, y = _values(inputs["x"]), _values(inputs["w"]), _values(result)
        y = vt.hadamard(y) if rotates else y
        return max(
            relative_error(y[rows], swiglu(x[rows].double() @ w[e].double().T)) for e, rows in _rows(inputs["offsets"])
        )

    def pytorch() -> Call:
        torch.compiler.reset()
        return lambda inputs: compiled(swiglu)(torch._grouped_mm(inputs["x"], inputs["w"].mT, inputs["offsets"]))

    suffix = "+hadamard+quant nvfp4" if rotates else f" {format}" if format else ""
    return Case(
        name,
        f"fc1+swiglu{suffix}",
        make_inputs,
        lambda inputs: vt.grouped_matmul_glu(inputs["x"], inputs["w"], inputs["offsets"], **options, engine=engine),
        error,
        _quantization_error(format if rotates else None),
        {} if format else {"PyTorch": pytorch},
    )


def _cpu_gemm(engine: str | None) -> Case:
    def make_inputs() -> Inputs:
        return {"x": torch.randn(2048, 2048), "w": torch.randn(8, 1024, 2048), "offsets": torch.arange(1, 9) * 256}

    def loop(inputs: Inputs) -> list[Tensor]:
        return [torch.mm(x, w.T) for x, w in zip(inputs["x"].split(256), inputs["w"], strict=True)]

    return Case(
        "experts-8x256",
        "grouped_matmul fp32",
        make_inputs,
        lambda inputs: vt.grouped_matmul(**inputs, engine=engine),
        lambda inputs, y: relative_error(y, torch.cat(loop(inputs))),
        1e-5,
        {"torch.mm": lambda: loop},
    )


def _streaming(label: str, format: str | None, size: int | None, device: torch.device, engine: str | None) -> Case:
    """Its peer is a plain copy that moves as many bytes."""
    shape = (32768, 4096) if device.type == "cuda" else (2048, 4096)

    def make_inputs() -> Inputs:
        return {"x": normal(*shape, device=device), "offsets": torch.tensor([shape[0]], device=device)}

    def call(inputs: Inputs) -> Tensor | vt.QuantizedTensor:
        if format is None:
            return vt.hadamard(inputs["x"], size or 16, engine=engine)
        norm = 400.0 if format.startswith("nvfp4") else None
        if size is None:
            return vt.quantize(inputs["x"], format, norm=norm, engine=engine)
        return vt.quantize_tokens(inputs["x"], inputs["offsets"], format, hadamard=size, norm=norm, engine=engine)[0]

    def error(inputs: Inputs, result: Any) -> float:
        y = _values(result)[:1024].float()
        if size is not None:
            y = vt.hadamard(y, size) if format is None else vt.hadamard(y.T, size).T
        return relative_error(y, inputs["x"][:1024])

    def copy() -> Call:
        result = call(make_inputs())
        written = result.nbytes if isinstance(result, Tensor) else result.data.nbytes + result.scales.nbytes
        return lambda inputs: inputs["x"].flatten()[: (inputs["x"].nbytes + written) // 4].clone()

    return Case(
        f"rows-{shape[0] // 1024}kx4k",
        label,
        make_inputs,
        call,
        error,
        _quantization_error(format),
        {"copy": copy},
    )


def cases(device: torch.device, engine: str | None) -> Iterator[Case]:
    if device.type == "cuda":
        for name, mixture in MIXTURES.items():
            yield from (_fc1(name, mixture, format, device, engine) for format in (None, "fp8_block", "nvfp4"))
    else:
        yield _cpu_gemm(engine)
    yield from (_streaming(f"quantize {format}", format, None, device, engine) for format in _FORMATS)
    yield from (_streaming(f"hadamard {size}", None, size, device, engine) for size in (16, 128))
    yield _streaming("hadamard+quant along tokens nvfp4", "nvfp4", 16, device, engine)
