"""The convolutions against float64 PyTorch expressions and their autograd."""

import itertools

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from torch_checks import assert_same_with_gradients, leaves, normal, opcheck  # noqa: E402

from verglas.compat import causal_conv1d as compat  # noqa: E402
from verglas.compat import fla  # noqa: E402
from verglas.torch import _conv, b2b_causal_conv1d, causal_conv1d  # noqa: E402

F = torch.nn.functional


def convolve(x, weight, bias=None):
    """For x of shape [...,C,T], from a zero history."""
    return F.conv1d(F.pad(x, (weight.shape[1] - 1, 0)), weight[:, None], bias, groups=weight.shape[0])


def expected(x, weight, bias, state):
    """y and the final state for x of shape [B,T,C]."""
    length = state.shape[2]
    stream = torch.cat([state, x.mT], 2)
    return F.silu(convolve(stream, weight, bias))[..., length:].mT, stream[..., -length:]


def expected_packed(x, weight, bias, state, offsets):
    pieces = [expected(x[:, a:b], weight, bias, state[n, None]) for n, (a, b) in enumerate(itertools.pairwise(offsets))]
    y = torch.cat([y for y, _ in pieces], 1)
    return F.pad(y, (0, 0, offsets[0], x.shape[1] - offsets[-1])), torch.cat([state for _, state in pieces])


def stateful(x, weight, bias, state, **keywords):
    return causal_conv1d(x, weight, bias, activation="silu", initial_state=state, output_final_state=True, **keywords)


@pytest.mark.parametrize(("tokens", "width", "length"), [(37, 4, 3), (2, 4, 4), (20, 2, 5), (40, 33, 32)])
@pytest.mark.parametrize("time_contiguous", [False, True])
def test_matches_pytorch(device, engine, tokens, width, length, time_contiguous):
    x, *others = normal(device, (2, tokens, 8), (8, width), (8,), (2, 8, length))
    x = x.mT.contiguous().mT if time_contiguous else x
    assert_same_with_gradients(lambda *t: stateful(*t, engine=engine), expected, x, *others)
    assert stateful(x, *others)[0].stride() == x.stride()


def test_packed_sequences_equal_separate_ones(device, engine):
    offsets = [1, 2, 4, 4, 9, 73]
    cu_seqlens = torch.tensor(offsets, device=device)
    assert_same_with_gradients(
        lambda *t: stateful(*t, cu_seqlens=cu_seqlens, engine=engine),
        lambda *t: expected_packed(*t, offsets),
        *normal(device, (1, 80, 8), (8, 4), (8,), (5, 8, 4)),
    )


def test_a_state_enters_the_first_and_leaves_the_last_sequence_of_a_row(device, engine):
    seq_idx = torch.tensor([[-1] * 2 + [0] * 2 + [1] * 9 + [0] * 2 + [-1] * 3], device=device)

    def separately(x, weight, bias, state):
        y, states = expected_packed(x, weight, bias, F.pad(state, (0, 0, 0, 0, 0, 2)), [2, 4, 13, 15])
        return y, states[-1:]

    tensors = normal(device, (1, 18, 8), (8, 4), (8,), (1, 8, 3))
    assert_same_with_gradients(lambda *t: stateful(*t, seq_idx=seq_idx, engine=engine), separately, *tensors)


def test_back_to_back_matches_pytorch(device, engine):
    def separately(x, proj, mixer, skip):
        p = convolve(x, proj)
        u = p[:, 1::3] * p[:, 2::3]
        return p[:, ::3] * (convolve(u, mixer) + skip[:, None] * u)

    tensors = normal(device, (2, 12, 50), (12, 3), (4, 17), (4,))
    assert_same_with_gradients(lambda *t: b2b_causal_conv1d(*t, engine=engine), separately, *tensors)


def test_speculation_leaves_the_history_and_then_the_drafts_in_the_slot(device, engine):
    x, weight, bias, pool = normal(device, (1, 3, 8), (8, 4), (8,), (3, 8, 5))
    before, version = pool.clone(), pool._version
    slot, accepted = torch.tensor([[2], [2]], device=device)
    keywords = {"state_pool": pool, "state_indices": slot, "num_accepted_tokens": accepted, "engine": engine}
    y, _ = causal_conv1d(x, weight, bias, activation="silu", **keywords)
    torch.testing.assert_close(y, expected(x, weight, bias, before[2:, :, 1:4])[0], atol=1e-3, rtol=1e-3)
    assert torch.equal(pool[2], torch.cat([before[2, :, 2:4], x[0].T], 1))
    assert torch.equal(pool[:2], before[:2])
    assert pool._version > version


@pytest.mark.parametrize("width", [1, 257])
def test_a_width_out_of_range_is_named(device, width):
    x, weight = normal(device, (1, 5, 8), (8, width))
    with pytest.raises(ValueError, match=f"causal_conv1d: weight's width W is {width}, but it must be from 2 to 256"):
        causal_conv1d(x, weight)
    with pytest.raises(ValueError, match=f"causal_conv1d_backward: weight's width W is {width}, .* from 2 to 256"):
        _conv.conv_backward(x=x, weight=weight, d_y=x)


def test_misuse_is_named():
    x, weight, pool = normal("cpu", (1, 5, 8), (8, 4), (1, 8, 3))
    with pytest.raises(ValueError, match='activation is "relu", but it must be one of none, silu'):
        causal_conv1d(x, weight, activation="relu")
    with pytest.raises(TypeError, match="x has dtype float64"):
        causal_conv1d(x.double(), weight)
    with pytest.raises(ValueError, match="null_slot must not be given without state_pool"):
        causal_conv1d(x, weight, null_slot=0)
    with pytest.raises(ValueError, match="state_pool has no backward pass"):
        causal_conv1d(x.requires_grad_(), weight, state_pool=pool)


def test_follows_autocast(device):
    x, weight = leaves(normal(device, (1, 9, 8), (8, 4)))
    with torch.autocast(device, torch.bfloat16):
        y, _ = causal_conv1d(x, weight)
    y.sum().backward()
    assert (y.dtype, x.grad.dtype, weight.grad.dtype) == (torch.bfloat16, torch.float32, torch.float32)


def test_operators_pass_pytorchs_checks():
    x, weight, bias, state = normal("cpu", (2, 8, 9), (8, 4), (8,), (2, 8, 4))
    trained = dict(zip(("x", "weight", "bias", "initial_state"), leaves([x.mT, weight, bias, state]), strict=True))
    opcheck(_conv.conv, **trained, activation="silu", output_final_state=True)
    opcheck(_conv.conv, x=x.mT.contiguous(), weight=weight, output_final_state=True, state_length=4)
    opcheck(_conv.conv, x=x.mT, weight=weight, state_pool=state)
    x, proj, mixer, skip = leaves(normal("cpu", (2, 6, 9), (6, 3), (2, 5), (2,)))
    opcheck(_conv.b2b, x=x, weights_proj=proj, weights_mixer=mixer, skip_bias=skip)


def test_compiles_to_one_graph_for_any_number_of_sequences(device, compile_once):
    compiled = compile_once(stateful)
    for sequences in (2, 3, 7):
        cu_seqlens = torch.arange(sequences + 1, device=device) * 5
        assert_same_with_gradients(
            lambda *t, offsets=cu_seqlens: compiled(*t, cu_seqlens=offsets),
            lambda *t, offsets=cu_seqlens: expected_packed(*t, offsets.tolist()),
            *normal(device, (1, 5 * sequences, 16), (16, 5), (16,), (sequences, 16, 6)),
        )


def test_a_compiled_decode_step_updates_its_pool(device, compile_once):
    x, weight, bias, pool = normal(device, (2, 1, 8), (8, 4), (8,), (2, 8, 3))
    wanted = expected(x, weight, bias, pool)
    y, _ = compile_once(causal_conv1d)(x, weight, bias, activation="silu", state_pool=pool)
    torch.testing.assert_close((y, pool), wanted, atol=1e-3, rtol=1e-3)


def test_waits_for_a_slow_producer_on_its_stream(gpu):
    x, weight, pool = normal(gpu, (4, 1, 64), (64, 4), (4, 64, 3))
    wanted, _ = causal_conv1d(x, weight, initial_state=pool)
    late = torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        y, _ = causal_conv1d(late.add_(x), weight, state_pool=pool)
    torch.cuda.synchronize()
    assert torch.equal(y, wanted)


def test_captured_decode_steps_follow_one_another(gpu):
    x, weight = normal(gpu, (64, 50, 4096), (4096, 4))
    wanted, _ = causal_conv1d(x, weight)
    pool = x.new_zeros(64, 4096, 3)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        steps = [causal_conv1d(x[:, t, None], weight, state_pool=pool)[0] for t in range(50)]
    graph.replay()
    assert torch.equal(torch.cat(steps, 1), wanted)


def test_causal_conv1d_package_signatures(device):
    x, weight, bias, state = normal(device, (2, 8, 12), (8, 4), (8,), (2, 8, 3))
    y, final = stateful(x.mT, weight, bias, state)
    into = torch.empty_like(state)
    got, returned = compat.causal_conv1d_fn(x, weight, bias, None, state, True, into, "swish")
    assert returned is into
    torch.testing.assert_close((got, into), (y.mT, final))
    torch.testing.assert_close(compat.causal_conv1d_fn(x, weight), causal_conv1d(x.mT, weight)[0].mT)

    # As a ring that has seen four tokens, in the reverse order of slots.
    ring = F.pad(state, (1, 2)).flip(0)
    seen, slots = torch.tensor([[4, 4], [1, 0]], dtype=torch.int32, device=device)
    torch.testing.assert_close(
        compat.causal_conv1d_update(x[..., :3], ring, weight, bias, "silu", seen, slots), y.mT[..., :3]
    )
    assert torch.equal(ring.flip(0)[..., [4, 5, 0]], x[..., :3])
    torch.testing.assert_close(compat.causal_conv1d_update(x[..., 0], state, weight, bias, "silu"), y[:, 0])


def test_fla_signatures(device):
    x, weight, bias, residual = normal(device, (2, 12, 8), (8, 4), (8,), (2, 12, 8))
    wanted = causal_conv1d(x, weight, bias, activation="silu")[0] + residual
    y, cache = fla.causal_conv1d(x[:, :11], weight, bias, residual[:, :11], None, True, "swish", chunk_size=64)
    assert torch.equal(cache, x[:, 7:11].mT)
    last, same = fla.causal_conv1d_update(x[None, :, 11], cache, residual[None, :, 11], weight, bias, "silu")
    assert same is cache
    torch.testing.assert_close(torch.cat([y, last.transpose(0, 1)], 1), wanted)
    with pytest.raises(NotImplementedError, match="cp_context"):
        fla.causal_conv1d(x, weight, cp_context=object())


def _with_state(x, weight, bias, state):
    return causal_conv1d(x.mT, weight, bias, activation="silu", initial_state=state)[0]


@pytest.mark.parametrize(
    ("function", "shapes", "trained"),
    [
        *((_with_state, [(2, 16, 70), (16, width), (16,), (2, 16, width)], (0, 3)) for width in (4, 33)),
        (lambda x, weight: causal_conv1d(x, weight)[0], [(2, 70, 5), (5, 12)], (0,)),
        (lambda x, weight, bias: causal_conv1d(x, weight, bias)[0], [(2, 70, 8), (8, 4), (8,)], (2,)),
        (b2b_causal_conv1d, [(2, 12, 70), (12, 3), (4, 9), (4,)], (0,)),
        (b2b_causal_conv1d, [(2, 12, 70), (12, 3), (4, 9), (4,)], (3,)),
    ],
)
def test_frozen_inputs_leave_the_other_gradients_as_they_are(device, function, shapes, trained, compile_once):
    def gradients(call, differentiable):
        tensors = [x.requires_grad_(i in differentiable) for i, x in enumerate(normal(device, *shapes))]
        return torch.autograd.grad(call(*tensors).square().sum(), [tensors[i] for i in trained])

    # A compiled graph gets d_y in another layout, and so may sum in another order. Each is compared with its own kind.
    for wrap in (lambda f: f, compile_once):
        expected = gradients(wrap(function), range(len(shapes)))
        torch.testing.assert_close(gradients(wrap(function), trained), expected, rtol=0, atol=0)
