"""What the frameworks' front ends ask about the engines before a call is planned."""

from verglas import _core


def runs_on_hopper(device: str, engines: str | None) -> bool:
    """Whether `hopper` is the first to be asked on the device. `engines` has names with commas between them."""
    serving = [engine.name for engine in _core.engines() if device in engine.devices]
    preferred = [name.strip() for name in engines.split(",")] if engines else serving
    return next((name for name in preferred if name in serving), None) == "hopper"
