"""Each way into the library from Python, many times. Every call has new arrays, so a kept reference is kept memory."""

import contextlib
import ctypes
import gc
import sys

import pytest

import verglas

np = pytest.importorskip("numpy", reason="NumPy is not installed")


class Mallinfo2(ctypes.Structure):
    """glibc's ten counters, of which two are read."""

    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("hblkhd", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("uordblks", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


def in_use():
    """The bytes of the C heap, and the blocks of Python's."""
    gc.collect()
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = Mallinfo2
    heap = mallinfo2()
    return heap.uordblks + heap.hblkhd, sys.getallocatedblocks()


def assert_keeps_nothing(call, times):
    for _ in range(1000):
        call()
    before = in_use()
    for _ in range(times):
        call()
    after = in_use()
    # The least that a call can keep is 32 bytes, or one block.
    assert after[0] - before[0] < 4 * times
    assert after[1] - before[1] < times / 8


def rows():
    return np.ones((2, 8), np.float32)


def norm_graph():
    graph = verglas.Graph()
    graph.output("y", graph.add("rms_norm", x=graph.input("x", rows()))["y"])
    return graph


def run(plan, y):
    plan.run({"x": rows(), "y": y}, workspace=np.empty(plan.workspace_bytes, np.uint8))


def test_runs_of_a_plan():
    plan = norm_graph().plan()
    assert_keeps_nothing(lambda: run(plan, rows()), 100_000)


def test_refused_runs():
    plan = norm_graph().plan()

    def call():
        with contextlib.suppress(ValueError):
            run(plan, rows()[:1])
            pytest.fail("y has too few rows")

    assert_keeps_nothing(call, 20_000)


def test_plans_with_an_engine_in_python():
    def call():
        launch = verglas.Launch(lambda bound: np.from_dlpack(bound.outputs[0]["y"]).fill(0))
        engine = verglas.Engine("mine", [verglas.Kernel("zero", ["rms_norm"], lambda *_: launch)])
        run(norm_graph().plan(engines=[engine]), rows())

    assert_keeps_nothing(call, 20_000)


@pytest.mark.parametrize(("trains", "times"), [(False, 100_000), (True, 10_000)])
def test_calls_from_pytorch(trains, times):
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    from verglas.torch import causal_conv1d

    def call():
        x, weight = torch.ones(1, 5, 8, requires_grad=trains), torch.ones(8, 4)
        y, _ = causal_conv1d(x, weight, output_final_state=True)
        if trains:
            y.sum().backward()

    assert_keeps_nothing(call, times)
