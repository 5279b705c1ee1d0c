"""Runs every op on every engine of this machine, and compares the results with those of `reference`."""

import argparse
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

import verglas
from verglas._tools.patterns import regular_expression
from verglas._tools.samples import DTYPES, Sample, samples
from verglas.torch._runtime import dtype_name

# RMS(difference) / RMS(reference). The bound for float32 is set by the sums of FP8 tensor cores.
_TOLERANCES = {torch.bfloat16: 0.025, torch.float16: 0.005, torch.float32: 0.001}


def _difference(actual: Tensor, expected: Tensor) -> float:
    """Indices and the codes of a format must be equal."""
    if expected.dtype not in _TOLERANCES:
        return 0 if torch.equal(*(x.view(torch.uint8).cpu() for x in (actual, expected))) else math.inf
    error = float((actual.cpu().double() - expected).norm() / expected.double().norm())
    return math.inf if math.isnan(error) else error


def _targets(sample: Sample) -> Iterator[tuple[str, str, str]]:
    """Each engine that takes some of the work, the engines to ask for, and its device. Later ones take the rest."""
    devices = {device.device: device for device in verglas.devices()}
    engines = [engine for engine in verglas.engines() if engine.name != "reference"]
    for index, engine in enumerate(engines):
        for device in engine.devices:
            names = [later.name for later in engines[index:] if device in later.devices]
            is_usable = device == "cpu" or torch.cuda.is_available()
            if is_usable and (len(names) == 1 or engine.name in sample.engines_used(names, devices[device])):
                yield engine.name, ", ".join(names), device


def _verdicts(sample: Sample, tolerance: float) -> Iterator[tuple[bool, str]]:
    expected = sample.run("reference")
    for name, engine, device in _targets(sample):
        try:
            actual = sample.run(engine, device)
            error, worst = max((_difference(actual[key], x), key) for key, x in expected.items())
        except RuntimeError as failure:
            yield False, f"{name} FAILED on {device}: {failure}"
        else:
            passed = error <= tolerance
            yield (
                passed,
                f"{name} {error:.1e}" + ("" if passed else f" FAILED on {device}: {worst} is beyond {tolerance}"),
            )


def main(command: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m verglas check", description=__doc__)
    parser.add_argument(
        "pattern", type=regular_expression, nargs="?", default="", help="a regular expression on '<op>, <kind> <dtype>'"
    )
    pattern = parser.parse_args(command).pattern
    named = [(f"{sample.label} {dtype_name(dtype)}", sample, dtype) for dtype in DTYPES for sample in samples(dtype)]
    chosen = [case for case in named if pattern.search(case[0])]
    if not chosen:
        parser.error(f"no case matches {pattern.pattern!r}")
    for engine in verglas.engines():
        if not engine.available or (engine.devices != ["cpu"] and not torch.cuda.is_available()):
            print(f"{engine.name} is not checked: {engine.reason or 'this PyTorch cannot use the GPU'}")

    results = []
    for number, (name, sample, dtype) in enumerate(chosen, 1):
        print(f"[{number:3}/{len(chosen)}] {name:<52}", end="", flush=True)
        for passed, verdict in _verdicts(sample, _TOLERANCES[dtype]):
            results.append(passed)
            print(f"  {verdict}", end="", flush=True)
        print()
    print(f"{sum(results)} passed, {results.count(False)} failed")
    return 0 if all(results) else 1
