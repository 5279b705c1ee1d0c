"""A repeated eager call goes straight to its plan, and nothing that a caller can see changes."""

import contextlib
import ctypes
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch_checks import normal  # noqa: E402

import verglas.torch as vt  # noqa: E402
from verglas.torch import _runtime  # noqa: E402


def plain_norm(x, weight, eps=1e-6):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


def plans_looked_up():
    return _runtime.runtime.lookups


def exports_fp8():
    with contextlib.suppress(RuntimeError):
        return bool(torch.utils.dlpack.to_dlpack(torch.empty(1, dtype=torch.float8_e4m3fn)))
    return False


def decode(q, k, v, g, beta, pool):
    return vt.gated_delta_net(q, k, v, g, beta, state_pool=pool, use_gate_in_kernel=True)


def advance(projection, *others):
    return vt.delta_mixer(projection, *others[:4], k_heads=1, key_size=8, state_pool=others[4:])


CALLS = {
    "norm": (vt.add_rms_norm, (3, 8), (3, 8), (8,)),
    "convolution": (lambda x, w: vt.causal_conv1d(x.mT, w, output_final_state=True), (2, 8, 5), (8, 4)),
    "decode": (decode, *[(2, 1, 3, 8)] * 3, (2, 1, 3), (2, 1, 3), (2, 3, 8, 8)),
    "layer": (advance, (2, 1, 52), (32, 4), (2,), (2,), (8,), (2, 32, 4), (2, 2, 8, 8)),
    "matmul": (lambda x, w: vt.grouped_matmul_glu(x, w, torch.tensor([1, 4]).to(x.device)), (4, 16), (2, 32, 16)),
    "formats": (lambda x: vt.dequantize(vt.quantize(vt.hadamard(x), "mxfp8"), x.dtype), (4, 32)),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_repeated_call_skips_python_and_gives_the_same_bits(name, device):
    function, *shapes = CALLS[name]
    function(*normal(device, *shapes))
    short, long = (normal(device, *shapes, seed=1) for _ in range(2))
    before = plans_looked_up()
    result = function(*short)
    # Arguments are described through DLPack, and PyTorch 2.8 exports no FP8 tensor. Such calls take the long way.
    assert plans_looked_up() == before + (name == "formats" and not exports_fp8())
    before = plans_looked_up()
    with torch.device("cpu"):  # A mode.
        expected = function(*long)
    assert plans_looked_up() > before
    torch.testing.assert_close((result, short), (expected, long), atol=0, rtol=0)
    assert [x._version > 0 for x in short] == [x._version > 0 for x in long]


def test_each_layout_and_option_has_its_own_plan(device):
    base, weight = normal(device, (9, 16), (8,))
    negated = torch.complex(base, base).conj().imag
    views = [base[:8, :8], base[:8, 1:9], base[:8, :8].T, base[:4, :8], base[:8, ::2], negated[:8, :8]]
    views += [negated.resolve_neg().repeat_interleave(2, 1)[:8, :16:2], base[:8, :8].bfloat16(), base[:0, :8]]
    for x, eps in [(x, eps) for x in views for eps in (1e-6, 1, 2.0)] * 2:
        expected = plain_norm(x.float(), weight, eps).to(x.dtype)
        torch.testing.assert_close(vt.rms_norm(x, weight, eps=eps), expected)


def test_one_tensor_in_two_places_is_not_remembered_as_such(device):
    x, other, weight = normal(device, (5, 24), (5, 24), (24,))
    for residual in (x, other, x, other):
        torch.testing.assert_close(vt.add_rms_norm(x, residual, weight)[1], x + residual)


def test_gradients_autocast_and_modes_still_apply(device):
    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            self.seen = str(function)
            return function(*arguments, **keywords or {})

    x, weight = normal(device, (2, 5, 8), (8, 4))
    weight.requires_grad_()
    for context in (torch.no_grad, torch.no_grad, contextlib.nullcontext, torch.inference_mode):
        with context():
            assert vt.causal_conv1d(x, weight)[0].requires_grad == (context is contextlib.nullcontext)
    with torch.no_grad(), torch.autocast(device, torch.bfloat16):
        assert vt.causal_conv1d(x, weight)[0].dtype == torch.bfloat16
    with torch.no_grad(), Watcher() as watcher:
        vt.causal_conv1d(x, weight)
    assert watcher.seen == "verglas.causal_conv1d.default"


def test_contents_and_overlaps_are_checked_in_every_call():
    x, weight, pool = normal("cpu", (2, 1, 8), (8, 4), (3, 8, 3))
    vt.causal_conv1d(x, weight, state_pool=pool, state_indices=torch.tensor([0, 1]))
    with pytest.raises(ValueError, match="gives slot 1 to sequences 0 and 1"):
        vt.causal_conv1d(x, weight, state_pool=pool, state_indices=torch.tensor([1, 1]))
    with pytest.raises(ValueError, match="state_pool is written, so it must not overlap x"):
        vt.causal_conv1d(pool.flatten()[:16].view_as(x), weight, state_pool=pool, state_indices=torch.tensor([0, 1]))


def test_many_threads_share_a_function(device):
    def check(seed):
        x, weight = normal(device, (1 + seed % 5, 40), (40,), seed=seed)
        torch.testing.assert_close(vt.rms_norm(x, weight), plain_norm(x, weight))

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(check, range(200)))


def test_a_hundred_thousand_calls_keep_nothing():
    x, weight, pool = normal("cpu", (1, 1, 8), (8, 4), (1, 8, 3))

    def count_after(calls):
        for _ in range(calls):
            vt.causal_conv1d(x, weight, state_pool=pool)
        return sys.getallocatedblocks(), [sys.getrefcount(tensor) for tensor in (x, weight, pool)]

    (blocks, references), (later_blocks, later_references) = count_after(100), count_after(100_000)
    assert later_blocks < blocks + 100
    assert later_references == references


def asks_for_huge_pages(tensor):
    middle = tensor.data_ptr() + tensor.nbytes // 2
    mappings = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
    return next("hg" in flags.split() for begin, end, flags in mappings if int(begin, 16) <= middle < int(end, 16))


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="this kernel has no huge pages")
def test_large_cpu_outputs_ask_for_huge_pages():
    x, weight = normal("cpu", (4096, 4096), (4096,))
    for y in [vt.rms_norm(x, weight) for _ in range(2)]:
        assert asks_for_huge_pages(y)
        torch.testing.assert_close(y, plain_norm(x, weight))


def heap_in_use():
    class Counts(ctypes.Structure):
        _fields_ = [("sizes", ctypes.c_size_t * 10)]

    count = ctypes.CDLL(None).mallinfo2
    count.restype = Counts
    return count().sizes[7]


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="this C library does not count its heap")
def test_shapes_that_pass_leave_no_plans_and_may_come_back():
    x, weight = normal("cpu", (600, 8), (8,))
    weight.requires_grad_()

    def check(sizes):
        for size in sizes:
            y, expected = vt.rms_norm(x[:size], weight, eps=0.25), plain_norm(x[:size], weight, 0.25)
            gradients = [torch.autograd.grad(result, weight, x[:size]) for result in (y, expected)]
            torch.testing.assert_close((y, gradients[0]), (expected, gradients[1]), atol=1e-3, rtol=1e-4)

    check(range(1, 100))
    heap, lookups = heap_in_use(), plans_looked_up()
    check(range(100, 600))
    assert heap_in_use() - heap < 500 * 1000  # The two plans of a shape take several thousand bytes.
    check([*range(1, 40)] * 2)
    assert plans_looked_up() == lookups
