"""The command line: `python -m verglas {info,support,check,bench}`."""

import argparse
import importlib
import importlib.util
import sys

import verglas

# Each but `info` is the `main` of a module that needs PyTorch.
_COMMANDS = {
    "info": ("", "print the version, the devices, and what each engine can do here"),
    "support": ("verglas._tools.support", "print which engine takes which op in which dtype"),
    "check": ("verglas._tools.check", "run every op on every engine here, against `reference`"),
    "bench": ("verglas._benchmarks.__main__", "time the standard workloads, beside the peers that are installed"),
}


def _info() -> None:
    print(f"verglas {verglas.__version__}")
    print("devices")
    for device in verglas.devices():
        kind = f", sm_{device.compute_capability}, {device.processors} SMs" if device.compute_capability else ""
        print(f"  {device.device:<10} {device.name}{kind}")
    print("engines")
    for engine in verglas.engines():
        print(f"  {engine.name:<10} {', '.join(engine.devices) or f'unavailable: {engine.reason}'}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m verglas")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (module, summary) in _COMMANDS.items():
        commands.add_parser(name, help=summary, add_help=not module)
    arguments, rest = parser.parse_known_args()
    if arguments.command == "info":
        parser.parse_args()
        _info()
        return 0
    if importlib.util.find_spec("torch") is None:
        parser.error(f"{arguments.command} needs PyTorch: pip install torch")
    status: int = importlib.import_module(_COMMANDS[arguments.command][0]).main(rest)
    return status


if __name__ == "__main__":
    sys.exit(main())
