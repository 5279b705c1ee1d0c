import itertools
import os

import pytest

import verglas

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX shares the GPU with the other tests.


def _require_engine(name):
    status = next(engine for engine in verglas.engines() if engine.name == name)
    if not status.available:
        give_up = pytest.fail if os.environ.get("VERGLAS_REQUIRE_GPU") == "1" else pytest.skip
        give_up(f"{name}: {status.reason}")


@pytest.fixture
def gpu():
    """The name of a GPU. Without one the test is skipped, or fails under VERGLAS_REQUIRE_GPU=1."""
    _require_engine("cuda")
    return "cuda"


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """The CPU, then a GPU."""
    _require_engine(request.param)
    return request.param


@pytest.fixture(params=[None, "reference"])
def engine(request, device):
    """The default engine, and on the CPU also `reference`."""
    if request.param is not None and device != "cpu":
        pytest.skip("`reference` runs on the CPU")
    return request.param


@pytest.fixture
def compile_once():
    """`torch.compile` with a whole graph and dynamic shapes. Compiling a function again is an error."""
    import torch

    def compile_function(function):
        compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
        stances = itertools.chain(["default"], itertools.repeat("fail_on_recompile"))

        def call(*arguments, **keywords):
            with torch.compiler.set_stance(next(stances)):
                return compiled(*arguments, **keywords)

        return call

    torch.compiler.reset()
    return compile_function
