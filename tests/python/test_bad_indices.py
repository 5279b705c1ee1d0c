"""On a GPU a bad index gives NaN at once, and the CPU's error from the next call, with no wait for the GPU."""

import subprocess
import sys

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from torch_checks import normal  # noqa: E402

import verglas.torch as vt  # noqa: E402
from verglas.torch._runtime import run_graph  # noqa: E402


def decode(device, slots):
    """A step of three sequences, its slots and its pool."""
    x, weight, pool = normal(device, (3, 1, 64), (64, 4), (5, 64, 3))
    slots = torch.tensor(slots, device=device)
    return lambda: vt.causal_conv1d(x, weight, state_pool=pool, state_indices=slots)[0], slots, pool


def error_of(call):
    with pytest.raises(ValueError, match=", but ") as caught:
        call()
    return str(caught.value)


def test_the_next_call_raises_the_cpus_error_once_and_writes_nothing(gpu):
    step, slots, pool = decode(gpu, [4, 1, 4])
    y = step()
    assert y[[0, 2]].isnan().all()
    assert pool[4].isnan().all()
    assert y[1].isfinite().all()
    assert pool[:4].isfinite().all()
    slots.copy_(torch.arange(3))
    before = pool[:4].clone()
    vt.rms_norm(torch.ones(2, 8), None)  # The CPU has no error to raise.
    assert error_of(step) == error_of(decode("cpu", [4, 1, 4])[0])
    assert torch.equal(pool[:4], before)
    assert step().isfinite().all()
    step()


def test_a_call_does_not_wait_for_the_check(gpu):
    step, slots, _ = decode(gpu, [0, 1, 2])
    step()
    slots.zero_()
    torch.cuda.synchronize()
    torch.cuda._sleep(1 << 29)
    step()
    step()
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()
    assert "gives slot 0 to sequences 0 and 1" in error_of(lambda: vt.rms_norm(torch.ones(2, 8, device=gpu), None))


def test_validation_raises_in_the_faulty_call(gpu, monkeypatch):
    monkeypatch.setenv("VERGLAS_VALIDATE", "1")
    step, _, pool = decode(gpu, [4, 1, 4])
    assert "gives slot 4 to sequences 0 and 2" in error_of(step)
    assert pool.isfinite().all()


FIRST_CALL_IN_A_CAPTURE = """
import pytest, torch, verglas.torch as vt
x, weight = torch.randn(1, 100, 64, device="cuda"), torch.randn(64, 4, device="cuda")
offsets = torch.tensor([0, 30, 100], device="cuda")
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    y, _ = vt.causal_conv1d(x, weight, cu_seqlens=offsets)
for end in (101, 100, 102):
    offsets[2] = end
    graph.replay()
    assert (y.isfinite() if end == 100 else y.isnan()).all()
    if end > 100:
        with pytest.raises(ValueError, match=f"is {end}, but it must be from 0 to 100"):
            vt.rms_norm(x, None)
    vt.rms_norm(x, None)
"""


def test_replays_are_checked_when_the_first_call_was_captured(gpu):
    subprocess.run([sys.executable, "-c", FIRST_CALL_IN_A_CAPTURE], check=True)


def test_a_backward_pass_raises_the_error_of_its_forward_pass(gpu):
    q, g = normal(gpu, (1, 200, 2, 128), (1, 200, 2))
    q = q.bfloat16().requires_grad_()
    o, _ = vt.gated_delta_net(q, q, q, -g.abs(), g.sigmoid(), cu_seqlens=torch.tensor([0, 120, 90], device=gpu))
    assert o.isnan().all()
    assert "gated_delta_net: cu_seqlens[2] is 90" in error_of(lambda: o.backward(o.detach()))


def product_of_listed_experts(graph, values, **options):
    return graph.add("grouped_matmul", **values, **options)


# K = 96 is expanded before the product on `hopper`.
@pytest.mark.parametrize(("w_format", "depth"), [("none", 64), ("mxfp8", 128), ("mxfp8", 96)])
@pytest.mark.parametrize("engine_name", [None, "cuda"])
def test_a_bad_address_is_not_followed(gpu, engine_name, w_format, depth):
    x, w = (tensor.bfloat16() for tensor in normal(gpu, (40, depth), (2, 64, depth)))
    parts = {"w_pointers": w}
    if w_format != "none":
        quantized = vt.quantize(w, w_format)
        parts = {"w_pointers": quantized.data, "w_scale_pointers": quantized.scales}
    tables = {name: torch.tensor([expert.data_ptr() for expert in part], device=gpu) for name, part in parts.items()}
    firsts = dict(zip(("w", "w_scales"), (part[0] for part in parts.values()), strict=False))
    tensors = {"x": x, "offsets": torch.tensor([10, 40], device=gpu), **firsts, **tables}

    def call():
        return run_graph(product_of_listed_experts, tensors, {"w_format": w_format}, engine_name)["y"]

    for name, table in tables.items():
        good = int(table[1])
        for bad in (0, good + 1):
            table[1] = bad
            assert call().isnan().all()
            table[1] = good
            message = f"grouped_matmul: {name}[1] is {bad}, but it must be an address that is aligned to 16 bytes"
            assert error_of(call) == message
    assert call().isfinite().all()
