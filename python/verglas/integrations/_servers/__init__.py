"""What the plug-ins for vLLM and SGLang share. Each process of a server imports this module, so it stays light."""

import functools
import importlib.metadata
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Server:
    name: str
    version: str
    """The release whose internals the plug-in knows, without its patch number."""

    @property
    def switch(self) -> str:
        return f"VERGLAS_{self.name.upper()}"

    def is_asked_for(self) -> bool:
        """Whether the user has switched the plug-in on, and it knows the installed release."""
        setting = os.environ.get(self.switch, "")
        if setting in ("", "0"):
            return False
        try:
            installed = importlib.metadata.version(self.name)
        except importlib.metadata.PackageNotFoundError:  # It runs from its sources, or its package has another name.
            installed = "this one"
        obstacles = {
            f"{self.switch} is {setting!r}, but it must be 1 or 0": setting != "1",
            f"it knows version {self.version}, not {installed}": installed.split(".")[:2] != self.version.split("."),
        }
        return not self.keeps("every layer", first_of(obstacles))

    def keeps(self, what: str, why: str | None) -> bool:
        """Whether there is a reason to leave `what` to the server. If so, it is logged."""
        if why is not None:
            _log_once(self, logging.WARNING, f"Verglas leaves {what} to {self.name}: {why}")
        return why is not None

    def hands_over(self, what: str, why_not: str | None) -> bool:
        """The opposite of `keeps`, which logs either outcome."""
        if self.keeps(what, why_not):
            return False
        _log_once(self, logging.INFO, f"Verglas runs {what}")
        return True


@functools.cache
def _log_once(server: Server, level: int, line: str) -> None:
    # Below the server's own logger, whose handlers and level the user has set.
    logging.getLogger(f"{server.name.lower()}.verglas").log(level, line)


def first_of(obstacles: Mapping[str, object]) -> str | None:
    """The first reason whose condition holds."""
    return next((reason for reason, holds in obstacles.items() if holds), None)


def derive(stock: type, overrides: type) -> type:
    """A subclass of a server's class with the members of `overrides`.

    It keeps the name, which the servers' loaders go by. It has no other base, so an object can change between the two.
    """
    members = {name: x for base in reversed(overrides.__mro__[:-1]) for name, x in vars(base).items()}
    return type(stock.__name__, (stock,), {k: x for k, x in members.items() if k not in ("__dict__", "__weakref__")})
