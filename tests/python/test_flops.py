"""`FlopCounterMode` on each function, against its count for the same mathematics in PyTorch's own operators."""

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from torch.nn.functional import conv1d, pad, silu  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

import verglas.torch as vt  # noqa: E402


def flops(function):
    with FlopCounterMode(display=False) as mode:
        function()
    return mode.get_total_flops()


def with_backward(function):
    return flops(function), flops(lambda: function().sum().backward())


def leaves(*shapes):
    return [torch.rand(shape, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("updates", [1, 2])
def test_the_delta_rule_counts_its_recurrence(updates):
    q, k, v, g, beta = leaves(
        (2, 5, 1, 8), (2, 5 * updates, 1, 8), (2, 5 * updates, 3, 6), (2, 5, 3), (2, 5 * updates, 3)
    )

    def recurrence():
        state, outputs = torch.zeros(2, 3, 8, 6, requires_grad=True), []
        for t in range(5):
            for key, value in zip(
                *(x[:, t * updates : (t + 1) * updates, :, None].unbind(1) for x in (k, v)), strict=True
            ):
                state = state + key.mT @ (value - key @ state)
            outputs.append(q[:, t, :, None] @ state)
        return torch.stack(outputs)

    forward = flops(recurrence)
    assert with_backward(lambda: vt.gated_delta_product(q, k, v, -g, beta, updates)[0]) == (forward, 3 * forward)
    with torch.no_grad():
        assert (
            flops(lambda: vt.gated_delta_product(q, k, v, -g, beta, updates, state_pool=torch.zeros(2, 3, 8, 6)))
            == forward
        )
    assert flops(lambda: vt.delta_rule_summary(q, k, v, -g, beta, num_householder=updates)) == 4 * 30 * updates * 8 * 14


def test_mamba2_counts_its_recurrence_and_its_mixer_its_ops():
    x, dt, A, B, projection, weight = leaves((2, 5, 3, 6), (2, 5, 3), (3,), (2, 5, 1, 8), (2, 5, 55), (34, 4))
    forward = flops(lambda: (x[..., None] @ B[..., None, :]) @ B[..., None])
    assert with_backward(lambda: vt.mamba2(x, dt, -A, B, B)[0]) == (forward, 3 * forward)
    assert flops(lambda: (vt.mamba2_summary(x, dt, -A, B), vt.mamba2_summary_backward(x, dt, -A, B))) == forward
    forward += flops(lambda: vt.causal_conv1d(projection[..., :34], weight))
    assert with_backward(lambda: vt.mamba2_mixer(projection, weight, -A, head_size=6)[0]) == (forward, 3 * forward)


def test_convolutions():
    x, weight, taps, skip = leaves((2, 9, 6), (6, 4), (2, 3), (2,))
    forward = flops(lambda: conv1d(pad(x.mT, (3, 0)), weight[:, None], groups=6))
    assert with_backward(lambda: vt.causal_conv1d(x, weight)[0]) == (forward, 3 * forward)
    assert with_backward(lambda: vt.causal_conv1d(x, weight.detach())[0]) == (forward, 2 * forward)
    forward += flops(lambda: conv1d(pad(x.mT[:, :2], (2, 0)), taps[:, None], groups=2))
    assert with_backward(lambda: vt.b2b_causal_conv1d(x.mT, weight, taps, skip)) == (forward, 3 * forward)


def test_the_mixer_counts_as_its_ops():
    projection, weight, *others = leaves((2, 5, 12 + 28 + 4), (28, 4), (2,), (2,), (6,))
    q, v, g = leaves((2, 5, 1, 8), (2, 5, 2, 6), (2, 5, 2))
    parts = flops(lambda: (vt.causal_conv1d(projection[..., :28], weight), vt.gated_delta_net(q, q, v, -g, g)))
    mixer = with_backward(lambda: vt.delta_mixer(projection, weight, *others, k_heads=1, key_size=8)[0])
    assert mixer == (parts, 3 * parts)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_experts_count_as_dense_matmuls_of_their_rows(is_frozen):
    x, prob, up, down = leaves((6, 32), (6, 2), (3, 16, 32), (3, 32, 8))
    up, down = (w.detach() if is_frozen else w for w in (up, down))
    indices, offsets = torch.arange(12).view(6, 2) % 3, torch.tensor([1, 4, 6])
    dense = with_backward(lambda: x @ up[0].T)
    assert with_backward(lambda: vt.grouped_matmul(x, up, offsets)) == dense
    assert with_backward(lambda: vt.grouped_matmul_glu(x, list(up), offsets)) == dense
    assert flops(lambda: vt.grouped_matmul_wgrad(torch.rand(6, 16), x, offsets)) == dense[0]
    assert flops(lambda: vt.grouped_matmul(*(vt.quantize(y.detach(), "mxfp4") for y in (x, up)), offsets)) == dense[0]
    dense = with_backward(lambda: silu((x.repeat(2, 1) @ up[0].T)[:, :8]) @ down[0].T)
    assert with_backward(lambda: vt.moe(x, indices, prob, up, down)) == dense
