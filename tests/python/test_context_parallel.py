"""Two and three Gloo processes, on the loopback device, against one process."""

import itertools

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from delta_rule_oracle import VARIANTS  # noqa: E402
from mamba2_oracle import scan_inputs  # noqa: E402
from ranks import from_manual, needs_distributed, on_two_and_three_ranks  # noqa: E402
from torch_checks import leaves, normal  # noqa: E402

import verglas.torch as vt  # noqa: E402

dist = torch.distributed
TOKENS = 90
SPLITS = [(45, 45), (30, 30, 30), (41, 1, 48), (20, 0, 70)]
PACKINGS = [None, [0, 90], [0, 29, 30, 30, 43, 45, 90], [3, 10, 70], [0, 8]]


def compare(function, sliced, shared, counts, group):
    """`function(parallel, *tensors)` on this rank's tokens, against `function(None, ...)` on all of them."""
    rank = dist.get_rank(group)

    def mine(x):
        rows = x.shape[1] // TOKENS
        return x.split([rows * count for count in counts], 1)[rank]

    whole = leaves(sliced + shared)
    y = function(None, *whole)
    (d_y,) = normal("cpu", y.shape, seed=1)
    expected = torch.autograd.grad(y, whole, d_y)

    own = leaves([mine(x) for x in sliced] + shared)
    own_y = function(group, *own)
    actual = [x.clone() for x in torch.autograd.grad(own_y, own, mine(d_y))]
    for gradient in actual[len(sliced) :]:
        dist.all_reduce(gradient, group=group)
    wanted = [mine(y), *map(mine, expected[: len(sliced)]), *expected[len(sliced) :]]
    torch.testing.assert_close([own_y, *actual], wanted, atol=2e-4, rtol=2e-4)


def check_convolution(counts, group, batch, cu_seqlens):
    def function(group, x, weight, bias):
        if group is None:
            return vt.causal_conv1d(x, weight, bias, activation="silu", cu_seqlens=cu_seqlens)[0]
        parallel = vt.ContextParallel(x.shape[1], "cpu", cu_seqlens=cu_seqlens, group=group)
        return parallel.causal_conv1d(x, weight, bias, activation="silu")

    x, *shared = normal("cpu", (batch, TOKENS, 6), (6, 4), (6,))
    compare(function, [x], shared, counts, group)


def check_delta_rule(counts, group, batch, cu_seqlens, variant):
    steps = 2 if variant == "gated_delta_product" else 1
    tokens, rows = (batch, TOKENS), (batch, steps * TOKENS)
    gates = {
        "kimi_delta_attention": [(*tokens, 4, 8), (*rows, 4)],
        "gated_delta_net_v2": [(*tokens, 4, 8), (*tokens, 4, 8), (*tokens, 4, 6)],
    }.get(variant, [(*tokens, 4), (*rows, 4)])
    *sliced, a_log = normal("cpu", (*tokens, 2, 8), (*rows, 2, 8), (*rows, 4, 6), *gates, (4,))

    def function(group, *tensors):
        arguments = (*tensors[:-1], steps) if steps > 1 else tensors[:-1]
        keywords = dict.fromkeys(("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"), True)
        keywords["A_log"] = tensors[-1] - 5  # A slow decay, so that states cross whole ranks.
        if group is None:
            return getattr(vt, variant)(*arguments, cu_seqlens=cu_seqlens, **keywords)[0]
        parallel = vt.ContextParallel(tensors[0].shape[1], "cpu", cu_seqlens=cu_seqlens, group=group)
        return parallel.delta_rule(getattr(vt, variant), *arguments, **keywords)

    compare(function, sliced, [a_log], counts, group)


def check_mamba2(counts, group, batch, cu_seqlens):
    def function(group, x, dt, B, C, z, A, D, dt_bias):
        keywords = {"D": D, "z": z, "dt_bias": dt_bias - 2, "dt_softplus": True}
        if group is None:
            return vt.mamba2(x, dt, A, B, C, cu_seqlens=cu_seqlens, **keywords)[0]
        return vt.ContextParallel(x.shape[1], "cpu", cu_seqlens=cu_seqlens, group=group).mamba2(
            x, dt, A, B, C, **keywords
        )

    x, dt, A, B, C, D, z, dt_bias, _ = scan_inputs("cpu", batch, TOKENS).values()
    compare(function, [x, dt, B, C, z], [A, D, dt_bias], counts, group)


def check_the_manual(counts, group):
    offsets = torch.tensor([0, 50, TOKENS])

    def function(group, qkv, g, beta, weight):
        if group is not None:
            return from_manual("attend")(qkv, g, beta, weight, offsets, group)
        qkv = vt.causal_conv1d(qkv, weight, activation="silu", cu_seqlens=offsets)[0][:, :, None].chunk(3, 3)
        return vt.gated_delta_net(*qkv, g, beta, cu_seqlens=offsets, use_qk_l2norm_in_kernel=True)[0]

    qkv, gate, weight = normal("cpu", (1, TOKENS, 384), (1, TOKENS, 1), (384, 4))
    compare(function, [qkv, -0.1 * gate.abs(), gate.sigmoid()], [weight], counts, group)


def check_group(group):
    check_the_manual(SPLITS[dist.get_world_size(group) - 2], group)
    for (counts, offsets), variant in zip(itertools.product(SPLITS, PACKINGS), itertools.cycle(VARIANTS)):
        if len(counts) == dist.get_world_size(group):
            case = (counts, group, *((2, None) if offsets is None else (1, torch.tensor(offsets))))
            check_convolution(*case)
            check_delta_rule(*case, variant)
            check_mamba2(*case)


@needs_distributed
def test_ranks_give_the_outputs_and_gradients_of_one_process(tmp_path):
    on_two_and_three_ranks(check_group, tmp_path)
