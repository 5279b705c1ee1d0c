"""Times Verglas on the standard workloads, after checking each result, beside the peers that are installed."""

import argparse
import csv
import importlib
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from verglas._tools.patterns import regular_expression

from . import _chart, harness

_WITHOUT_CASES = ("harness", "in_jax", "latency", "training")


class Row(NamedTuple):
    workload: str
    pass_name: str
    library: str
    microseconds: float


def all_cases(device: torch.device, engine: str | None) -> Iterator[harness.Case]:
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        if not module.name.startswith("_") and module.name not in _WITHOUT_CASES:
            yield from importlib.import_module(f".{module.name}", __package__).cases(device, engine)


def measure(case: harness.Case, device: torch.device, with_peers: bool) -> list[Row]:
    """Print the case's line, and return its times. A wrong result is not timed, and has none."""
    torch.manual_seed(0)
    error = harness.check(case)
    line = f"{case.workload:<18} {case.pass_name:<34} error {error:.4f}"
    if not error <= case.tolerance:
        print(f"{line}  WRONG: the bound is {case.tolerance}", flush=True)
        return []
    sets = [case.make_inputs()] if case.is_eager else harness.input_sets(case, device)
    ours = harness.microseconds(case, case.call, sets, device)
    rows = [Row(case.workload, case.pass_name, _chart.OURS, ours)]
    line += f" {ours:12.1f} us"
    if device.type == "cuda":
        line += f" {harness.peak_bytes(case.call, sets[0]) / 2**20:7.0f} MiB"
    for name, load in case.peers.items() if with_peers else ():
        try:
            call = load()
        except ImportError:
            continue
        theirs = harness.microseconds(case, call, sets, device)
        rows.append(Row(case.workload, case.pass_name, name, theirs))
        line += f"   {name} {theirs:.1f} us ({theirs / ours:.2f}x)"
        if device.type == "cuda":
            line += f" {harness.peak_bytes(call, sets[0]) / 2**20:.0f} MiB"
    print(line, flush=True)
    return rows


def main(command: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m verglas bench", description=__doc__)
    parser.add_argument(
        "pattern", type=regular_expression, nargs="?", default="", help="a regular expression on '<workload> <pass>'"
    )
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--engine", help="use this engine alone")
    parser.add_argument("--no-peers", action="store_true", help="FLA compiles for minutes on its first call")
    parser.add_argument("--csv", type=Path, help="also write the times to this file")
    parser.add_argument("--chart", type=Path, help="also draw them in this SVG file")
    arguments = parser.parse_args(command)

    device, pattern = arguments.device, arguments.pattern
    cases = [x for x in all_cases(device, arguments.engine) if pattern.search(f"{x.workload} {x.pass_name}")]
    if not cases:
        parser.error(f"no workload for {device} matches {pattern.pattern!r}")
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
    machine = torch.cuda.get_device_name() if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    print(machine)
    results = [measure(case, device, not arguments.no_peers) for case in cases]

    if arguments.csv:
        with arguments.csv.open("w", newline="") as file:
            csv.writer(file).writerows([Row._fields, *(row for rows in results for row in rows)])
    if arguments.chart:
        times = {" ".join(rows[0][:2]): {x.library: x.microseconds for x in rows} for rows in results if rows}
        arguments.chart.write_text(_chart.draw(machine, times))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
