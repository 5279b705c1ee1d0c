"""Every op is ordered on the caller's stream and device, from any number of host threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from torch_checks import leaves, normal  # noqa: E402

import verglas.torch as vt  # noqa: E402

HEADS, TOKENS = (1, 150, 2, 128), (2, 150, 48)


def delta_rule(function, **options):
    def call(q, k, v, g, *strengths):
        raw = {"use_qk_l2norm_in_kernel": True, "use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
        return function(q, k, v, g, *strengths, **raw, **options)[0]

    return call


def grouped_matmul(x, w):
    return vt.grouped_matmul_glu(x, w, torch.arange(50, 151, 50, device=x.device))


OPS = {
    "gdn": (delta_rule(vt.gated_delta_net), [HEADS] * 3 + [HEADS[:3]] * 2),
    "kda": (delta_rule(vt.kimi_delta_attention), [HEADS] * 4 + [HEADS[:3]]),
    "gdn2": (delta_rule(vt.gated_delta_net_v2), [HEADS] * 6),
    "gdp": (delta_rule(vt.gated_delta_product, num_householder=1), [HEADS] * 3 + [HEADS[:3]] * 2),
    "conv": (lambda x, w: vt.causal_conv1d(x, w, activation="silu")[0], [TOKENS, (48, 4)]),
    "b2b": (vt.b2b_causal_conv1d, [(2, 48, 150), (48, 3), (16, 7), (16,)]),
    "norm": (vt.rms_norm, [TOKENS, (48,)]),
    "matmul": (grouped_matmul, [(150, 64), (3, 128, 64)]),
}


@pytest.fixture(params=[(name, dtype) for name in OPS for dtype in ("bfloat16", "float32")], ids="-".join)
def op(request):
    """A function for the inputs of a device and a seed, and one for their output and gradients."""
    name, dtype = request.param
    function, shapes = OPS[name]

    def inputs(device, seed=0):
        return [x.to(getattr(torch, dtype)) for x in normal(device, *shapes, seed=seed)]

    def results(tensors):
        tensors = leaves(tensors)
        y = function(*tensors)
        return [y.detach(), *torch.autograd.grad(y, tensors, y.detach())]

    return inputs, results


def assert_same_bits(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        assert torch.equal(got.cpu(), wanted.cpu())


def test_a_slow_producer_on_a_side_stream_is_waited_for(op, gpu):
    inputs, results = op
    tensors = inputs(gpu)
    expected = results(tensors)
    late = [torch.full_like(x, torch.nan) for x in tensors]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        for target, source in zip(late, tensors, strict=True):
            target.copy_(source)
        assert_same_bits(results(late), expected)


def test_many_host_threads_get_their_own_results(op, device):
    inputs, results = op
    sets = [inputs(device, seed) for seed in range(8)]
    expected = [[x.cpu() for x in results(tensors)] for tensors in sets]

    def work(number):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            for _ in range(3):
                assert_same_bits(results(sets[number]), expected[number])

    with ThreadPoolExecutor(len(sets)) as pool:
        list(pool.map(work, range(len(sets))))


def test_a_thread_with_no_current_device_uses_that_of_its_tensors(op, gpu):
    inputs, results = op
    tensors = inputs(gpu)
    with ThreadPoolExecutor(1) as pool:
        actual = pool.submit(results, tensors).result()
    assert_same_bits(actual, results(tensors))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
def test_tensors_on_a_device_that_is_not_current(op):
    inputs, results = op
    tensors = inputs("cuda:1")
    with torch.cuda.device(0):
        actual = results(tensors)
        assert torch.cuda.current_device() == 0
    with torch.cuda.device(1):
        assert_same_bits(actual, results(tensors))


def test_a_decode_call_sees_slots_that_the_kernel_before_it_writes(gpu):
    """That kernel lets the next start early. As int32, its 0.0 is slot 0 and its 1.0 is padding."""
    q, v, g = normal(gpu, (2, 1, 2, 128), (2, 1, 2, 128), (2, 1, 2))
    flags, history = torch.zeros(1, 1, 256, device=gpu), torch.zeros(1, 256, 3, device=gpu)
    copy_last = torch.eye(4, device=gpu)[[3] * 256]
    pool = torch.zeros(1, 2, 128, 128, device=gpu)

    def step():
        slots = vt.causal_conv1d(flags, copy_last, state_pool=history)[0].view(torch.int32)[0, 0, :2]
        return delta_rule(vt.gated_delta_net, state_pool=pool, state_indices=slots)(q, q, v, g, g)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        o = step()
    for padding in [0, 1] * 10:
        flags.zero_()[0, 0, padding] = 1
        graph.replay()
        assert not o[padding].any()
        assert o[1 - padding].any()
