"""The plug-in for SGLang, which `VERGLAS_SGLANG=1` switches on. See docs/servers.md."""

from verglas.integrations._servers import Server

SGLANG = Server("SGLang", "1.0")


def register() -> None:
    """The entry point, which SGLang calls in each of its processes."""
    if SGLANG.is_asked_for():
        from verglas.integrations.sglang import _hooks

        _hooks.install()
