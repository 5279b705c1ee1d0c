"""Asks the planner which engine takes which op in which dtype, and prints the answers as Markdown. No GPU is needed."""

import argparse
from collections.abc import Sequence

import torch

import verglas
from verglas._tools.samples import DTYPES, Sample, samples

_SHORT_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
H100 = verglas.DeviceInfo(
    "cuda", compute_capability=90, processors=132, shared_memory_per_block=227 << 10, l2_bytes=50 << 20
)
CPU = verglas.DeviceInfo("cpu")
_DEVICES = {"hopper": H100, "cuda": H100, "cpu": CPU, "reference": CPU}
_PREFACE = """# Ops by engine and dtype

`python -m verglas support` makes this page by asking the planner, for an H100 and a CPU. Each row is one call with
heads of 128 and dense tensors. `hopper` may decline other sizes, layouts and options, which then go to `cuda`; for a
graph of your own, see `plan.explain()`. Brackets mean that it takes some of an op's steps. For a block-scaled format,
the dtype is that of the float input or result.
"""


def _cell(engine: str, by_dtype: Sequence[Sample]) -> str:
    names = []
    for dtype, sample in zip(DTYPES, by_dtype, strict=True):
        if sample.engines_used([engine], _DEVICES[engine]):
            names.append(_SHORT_NAMES[dtype])
        elif engine in sample.engines_used([engine, "cuda"], _DEVICES[engine]):
            names.append(f"({_SHORT_NAMES[dtype]})")
    return " ".join(names)


def main(command: Sequence[str]) -> int:
    argparse.ArgumentParser(prog="python -m verglas support", description=__doc__).parse_args(command)
    print(_PREFACE)
    print("| Op | Kind |", " | ".join(f"`{engine}`" for engine in _DEVICES), "|")
    print("|---" * (2 + len(_DEVICES)) + "|")
    for row in zip(*map(samples, DTYPES), strict=True):
        print(f"| `{row[0].op}` | {row[0].kind} |", " | ".join(_cell(engine, row) for engine in _DEVICES), "|")
    return 0
