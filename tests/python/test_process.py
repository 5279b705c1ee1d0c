"""Verglas in its caller's process: `fork`, PyTorch's deterministic mode, and the streams of DLPack arrays."""

import os
import subprocess
import sys

import pytest

import verglas

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from test_cudnn_gemm import Problem  # noqa: E402

import verglas.torch as vt  # noqa: E402
from verglas.compat import cudnn  # noqa: E402

FORK = """
import os, signal, sys
import torch
from verglas.torch import gated_delta_net

torch.set_num_threads(4)
x, g = torch.randn(2, 40, 4, 16) / 4, -torch.rand(2, 40, 4)

def work():
    return [gated_delta_net(x, x, x, g, -g, engine=engine)[0] for engine in ("cpu", "reference")]

before = work() if sys.argv[1] == "verglas" else torch.ones(1 << 20).exp()
if (child := os.fork()) == 0:
    signal.alarm(20)
    torch.testing.assert_close(*work())
    os._exit(0 if len(os.listdir("/proc/self/task")) >= 4 else 3)
assert os.waitpid(child, 0)[1] == 0
torch.testing.assert_close(*work())
assert torch.get_num_threads() == 4
"""


@pytest.mark.parametrize("started_the_threads", ["verglas", "torch"])
def test_a_forked_child_and_its_parent_run_on_all_threads(started_the_threads):
    environment = os.environ | {"OMP_NUM_THREADS": "4", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", FORK, started_the_threads], env=environment, check=True)


@pytest.fixture
def deterministic():
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(before)


@pytest.mark.parametrize("format", ["nvfp4", "nvfp4_e5m3", "mxfp4", "mxfp8", "mxfp8_e5m2", "fp8_block"])
def test_deterministic_mode_takes_every_format(format, device, request):
    x, offsets = torch.randn(130, 128, device=device), torch.tensor([50, 130], device=device)
    w = torch.randn(2, 256, 128, device=device)

    def results():
        along_tokens = vt.quantize_tokens(x, offsets, format)[0]
        quantized = vt.quantize(x, format), vt.grouped_matmul_glu(x, w, offsets, out_format=format)
        return [vt.dequantize(q, torch.float32)[:130] for q in (along_tokens, *quantized)]

    expected = results()
    request.getfixturevalue("deterministic")
    torch.testing.assert_close(results(), expected, rtol=0, atol=0)


def test_deterministic_mode_takes_four_bit_weights_by_pointer(device, request):
    problem = Problem("nvfp4", device, "pointers")
    expected = cudnn.grouped_gemm_quant_wrapper_sm100(**problem.arguments)["d_tensor"]
    request.getfixturevalue("deterministic")
    assert torch.equal(cudnn.grouped_gemm_quant_wrapper_sm100(**problem.arguments)["d_tensor"], expected)


def norm_plan(x):
    graph = verglas.Graph()
    graph.output("y", graph.add("rms_norm", x=graph.input("x", x))["y"])
    return graph.plan()


@pytest.mark.parametrize("consumer", ["current", "default", "another"])
def test_a_plan_waits_for_a_slow_producer_on_pytorchs_stream(consumer, gpu):
    x, y = torch.zeros(2, 64, 128, device=gpu)
    plan, another = norm_plan(x), torch.cuda.Stream()
    plan.run({"x": x, "y": y})
    x.fill_(0)  # Loading a kernel synchronises, so each is loaded before the race.
    torch.cuda._sleep(1)
    seen = y.clone()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        x.fill_(3)
        plan.run({"x": x, "y": y}, stream={"current": None, "default": 0, "another": another.cuda_stream}[consumer])
        if consumer != "current":
            torch.cuda.synchronize()
        seen.copy_(y)
    torch.cuda.synchronize()
    torch.testing.assert_close(seen, torch.ones_like(y))


@pytest.mark.parametrize("stream", [None, 0])
def test_a_plan_waits_for_a_slow_producer_on_cupys_stream(stream, gpu):
    cupy = pytest.importorskip("cupy", reason="CuPy is not installed")
    x, y, seen = torch.zeros(3, 64, 128, device=gpu)
    arrays = {"x": cupy.from_dlpack(x), "y": cupy.from_dlpack(y)}
    plan = norm_plan(arrays["x"])
    plan.run(arrays)
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    side = cupy.cuda.Stream(non_blocking=True)
    with side:
        with torch.cuda.stream(torch.cuda.ExternalStream(side.ptr)):
            torch.cuda._sleep(50_000_000)
            x.fill_(3)
        plan.run(arrays, stream=stream)
        if stream is not None:
            torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.ExternalStream(side.ptr)):
            seen.copy_(y)
    torch.cuda.synchronize()
    torch.testing.assert_close(seen, torch.ones_like(y))


def test_a_plan_is_captured_on_the_current_stream(gpu):
    x, y = torch.zeros(2, 64, 128, device=gpu)
    plan, graph = norm_plan(x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        plan.run({"x": x, "y": y})
    x.fill_(3)
    graph.replay()
    torch.testing.assert_close(y, torch.ones_like(y))
