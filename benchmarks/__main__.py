"""Times Verglas on the standard workloads, after checking each result, beside the peers that are installed."""

import argparse
import importlib
import pkgutil
import re
import sys
from collections.abc import Iterator

import torch

import benchmarks
from benchmarks import harness


def all_cases(device: torch.device, engine: str | None) -> Iterator[harness.Case]:
    for module in pkgutil.iter_modules(benchmarks.__path__):
        if not module.name.startswith("_") and module.name != "harness":
            yield from importlib.import_module(f"benchmarks.{module.name}").cases(device, engine)


def measure(case: harness.Case, device: torch.device, with_peers: bool) -> bool:
    """Print the case's row. A wrong result is not timed, and gives False."""
    torch.manual_seed(0)
    error = harness.check(case)
    row = f"{case.workload:<18} {case.pass_name:<34} error {error:.4f}"
    if not error <= case.tolerance:
        print(f"{row}  WRONG: the bound is {case.tolerance}", flush=True)
        return False
    sets = harness.input_sets(case, device)
    ours = harness.microseconds(case.call, sets, device)
    row += f" {ours:12.1f} us"
    if device.type == "cuda":
        row += f" {harness.peak_bytes(case.call, sets[0]) / 2**20:7.0f} MiB"
    for name, load in case.peers.items() if with_peers else ():
        try:
            call = load()
        except ImportError:
            continue
        theirs = harness.microseconds(call, sets, device)
        row += f"   {name} {theirs:.1f} us ({theirs / ours:.2f}x)"
    print(row, flush=True)
    return True


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression on '<workload> <pass>'")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--engine", help="use this engine alone")
    parser.add_argument("--no-peers", action="store_true", help="FLA compiles for minutes on its first call")
    arguments = parser.parse_args()

    device = arguments.device
    cases = [
        x for x in all_cases(device, arguments.engine) if re.search(arguments.pattern, f"{x.workload} {x.pass_name}")
    ]
    if not cases:
        parser.error(f"no workload for {device} matches {arguments.pattern!r}")
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
    print(torch.cuda.get_device_name() if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads")
    passed = [measure(case, device, not arguments.no_peers) for case in cases]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
