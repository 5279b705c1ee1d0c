"""The command line: `python -m verglas info`."""

import argparse

import verglas


def info() -> None:
    """Print the version, the devices, and what each engine can do here."""
    print(f"verglas {verglas.__version__}")
    print("devices")
    for device in verglas.devices():
        kind = f", sm_{device.compute_capability}, {device.processors} SMs" if device.compute_capability else ""
        print(f"  {device.device:<10} {device.name}{kind}")
    print("engines")
    for engine in verglas.engines():
        print(f"  {engine.name:<10} {', '.join(engine.devices) or f'unavailable: {engine.reason}'}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m verglas")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help=info.__doc__).set_defaults(run=info)
    parser.parse_args().run()


if __name__ == "__main__":
    main()
