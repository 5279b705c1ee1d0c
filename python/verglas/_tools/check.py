"""Runs every op on every engine of this machine, and compares the results with those of `reference`."""

import argparse
import math
import subprocess
import sys
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

import verglas
from verglas._tools.patterns import regular_expression
from verglas._tools.samples import DTYPES, Sample, samples
from verglas.torch._runtime import dtype_name

# RMS(difference) / RMS(reference). The bound for float32 is set by the sums of FP8 tensor cores.
_TOLERANCES = {torch.bfloat16: 0.025, torch.float16: 0.005, torch.float32: 0.001}
# These have never run on their hardware. A hang or a fault in one must not take the other engines' results with it.
_EXPERIMENTAL = ("blackwell",)
_CHILD = (sys.executable, "-m", "verglas", "check")
_CHILD_SECONDS = 300
# The exit status when no engine took any of the chosen cases.
_NOTHING_CHECKED = 5


def _difference(actual: Tensor, expected: Tensor) -> float:
    """Indices and the codes of a format must be equal."""
    if expected.dtype not in _TOLERANCES:
        return 0 if torch.equal(*(x.view(torch.uint8).cpu() for x in (actual, expected))) else math.inf
    error = float((actual.cpu().double() - expected).norm() / expected.double().norm())
    return math.inf if math.isnan(error) else error


def _targets(sample: Sample, only: str | None) -> Iterator[tuple[str, str, str]]:
    """Each engine that takes some of the work, the engines to ask for, and its device. Later ones take the rest."""
    devices = {device.device: device for device in verglas.devices()}
    engines = [engine for engine in verglas.engines() if engine.name != "reference"]
    for index, engine in enumerate(engines):
        is_wanted = engine.name == only if only else engine.name not in _EXPERIMENTAL
        for device in engine.devices if is_wanted else []:
            names = [later.name for later in engines[index:] if device in later.devices]
            is_usable = device == "cpu" or torch.cuda.is_available()
            if is_usable and (len(names) == 1 or engine.name in sample.engines_used(names, devices[device])):
                yield engine.name, ", ".join(names), device


def _verdicts(sample: Sample, tolerance: float, targets: list[tuple[str, str, str]]) -> Iterator[tuple[bool, str]]:
    expected = sample.run("reference")
    for name, engine, device in targets:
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


def _passes_in_child(engine: str, pattern: str) -> bool | None:
    """None if the engine takes none of the cases."""
    print(f"{engine} is experimental, and is checked in a process of its own", flush=True)
    try:
        child = subprocess.run(
            [*_CHILD, "--engine", engine, "--", pattern], capture_output=True, text=True, timeout=_CHILD_SECONDS
        )
    except subprocess.TimeoutExpired:
        print(f"{engine} FAILED: it did not finish in {_CHILD_SECONDS} s")
        return False
    print(child.stdout, child.stderr, sep="", end="")
    if child.returncode == _NOTHING_CHECKED:
        return None
    if child.returncode != 0:
        print(f"{engine} FAILED: its process ended with status {child.returncode}")
        return False
    if "failed its self-check" in child.stderr:
        print(f"{engine} FAILED: the results above are those of the engine that ran in its place")
        return False
    return True


def main(command: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m verglas check", description=__doc__)
    parser.add_argument(
        "pattern", type=regular_expression, nargs="?", default="", help="a regular expression on '<op>, <kind> <dtype>'"
    )
    engines = {engine.name: engine for engine in verglas.engines() if engine.name != "reference"}
    parser.add_argument("--engine", choices=engines, help="check this engine alone, in this process")
    arguments = parser.parse_args(command)
    pattern, only = arguments.pattern, arguments.engine
    named = [(f"{sample.label} {dtype_name(dtype)}", sample, dtype) for dtype in DTYPES for sample in samples(dtype)]
    chosen = [case for case in named if pattern.search(case[0])]
    if not chosen:
        parser.error(f"no case matches {pattern.pattern!r}")
    usable = []
    for engine in [engines[only]] if only else engines.values():
        if engine.available and (engine.devices == ["cpu"] or torch.cuda.is_available()):
            usable.append(engine.name)
        else:
            print(f"{engine.name} is not checked: {engine.reason or 'this PyTorch cannot use the GPU'}")
    if not usable:
        return 1

    results = []
    for number, (name, sample, dtype) in enumerate(chosen, 1):
        if targets := list(_targets(sample, only)):
            print(f"[{number:3}/{len(chosen)}] {name:<52}", end="", flush=True)
            for passed, verdict in _verdicts(sample, _TOLERANCES[dtype], targets):
                results.append(passed)
                print(f"  {verdict}", end="", flush=True)
            print()
    if not only:
        children = [_passes_in_child(name, pattern.pattern) for name in usable if name in _EXPERIMENTAL]
        results += [passed for passed in children if passed is not None]
    if not results:
        print(f"nothing is checked: none of these cases runs on {', '.join(usable)}")
        return _NOTHING_CHECKED
    print(f"{sum(results)} passed, {results.count(False)} failed")
    return 0 if all(results) else 1
