"""The plug-in for vLLM, which `VERGLAS_VLLM=1` switches on. See docs/servers.md."""

from verglas.integrations._servers import Server

VLLM = Server("vLLM", "0.36")


def register() -> None:
    """The entry point, which vLLM calls in each of its processes."""
    if VLLM.is_asked_for():
        from verglas.integrations.vllm import _hooks

        _hooks.install()
