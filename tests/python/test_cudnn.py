"""cuDNN Frontend's linear attention and convolutions, against the float64 recurrence."""

import inspect
import re
from itertools import pairwise
from pathlib import Path

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from delta_rule_oracle import VARIANTS, error, gradients, make_inputs, recurrence  # noqa: E402
from torch_checks import assert_same_with_gradients, normal  # noqa: E402

from verglas.compat import cudnn  # noqa: E402

OFFSETS = [0, 5, 5, 21]
RENAMED = {"b": "beta", "A_log": "a_log", "use_gate_in_kernel": "safe_gate"}


def call(variant, **x):
    """The function on the oracle's operands."""
    x = {name: value[0] if name in ("q", "k", "v", "g", "beta", "b", "w") else value for name, value in x.items()}
    o, *rest = getattr(cudnn, variant)(**{RENAMED.get(name, name): value for name, value in x.items()})
    return o[None], *rest


def packed(variant, device, **options):
    return make_inputs(variant, device, batch=1, offsets=options.pop("offsets", OFFSETS), v_first=True, **options)


def expected(**x):
    return recurrence(**x, state_v_first=True)


@pytest.mark.parametrize("variant", VARIANTS)
def test_raw_gates_give_the_recurrence_and_its_gradients(variant, device):
    x = packed(variant, device, raw=True) | {"use_gate_in_kernel": True}
    bound = {"lower_bound": -5} if x["g"].dim() == 4 else {}
    beta = "b" if "b" in x else "beta"
    if "w" in x:
        x["w"] = x["w"].sigmoid()
    wanted = gradients(lambda **x: expected(**x | {beta: 2 * x[beta].sigmoid()}, **bound), x)
    got = gradients(lambda **x: call(variant, **x), x, use_beta_sigmoid_in_kernel=True, allow_neg_eigval=True)
    assert max(error(got[name], wanted[name]) for name in wanted) < 1e-4


@pytest.mark.parametrize(("q_heads", "k_heads", "v_heads"), [(4, 4, 2), (4, 2, 2), (2, 4, 4)])
def test_every_query_head_has_its_own_state(q_heads, k_heads, v_heads):
    x = packed("gated_delta_net", "cpu")
    q, k, v = normal("cpu", (1, 21, q_heads, 10), (1, 21, k_heads, 10), (1, 21, v_heads, 6))
    x |= {"q": q, "k": k, "v": v}
    wanted = expected(**x | {name: x[name].repeat_interleave(4 // x[name].shape[2], 2) for name in "qkv"})
    assert max(map(error, call("gated_delta_net", **x), wanted)) < 1e-5


def test_a_raw_erase_gate_in_bfloat16(device):
    x = packed("gated_delta_net_v2", device)
    x |= {name: x[name].bfloat16() for name in "qkvbw"}
    got = call("gated_delta_net_v2", **x, use_beta_sigmoid_in_kernel=True)
    assert max(map(error, got, expected(**x | {"b": x["b"].double().sigmoid()}))) < 0.01


def test_linear_gates_and_token_major_updates():
    x = packed("gated_delta_product", "cpu")
    given = {name: x[name].unflatten(1, (-1, 2)) for name in ("k", "v", "beta")} | {"g": x["g"].exp()}
    assert max(map(error, call("gated_delta_product", **x | given, gate_domain="linear"), expected(**x))) < 1e-5


def test_a_pool_is_written_only_if_the_final_state_is_asked_for(device):
    x = packed("gated_delta_net", device)
    o, states = expected(**x)
    slots, pool = torch.tensor([4, 0, 2], device=device), torch.zeros(5, 4, 6, 10, device=device)
    pool[slots] = x["initial_state"]
    given = x | {"initial_state": pool, "state_indices": slots}
    read_o, nothing = call("gated_delta_net", **given | {"output_final_state": False})
    assert error(read_o, o) < 1e-5
    assert nothing.numel() == 0
    assert call("gated_delta_net", **given)[1] is pool
    assert error(pool[slots], states) < 1e-5
    assert not pool[1].any()


@pytest.mark.parametrize("slot", [-1, 7])
def test_a_slot_outside_the_pool_is_padding_whether_or_not_it_is_written(slot, device):
    x = packed("gated_delta_net", device) | {"state_indices": torch.tensor([1, 0, slot], device=device)}
    before = x["initial_state"].clone()
    read_o, _ = call("gated_delta_net", **x | {"output_final_state": False})
    assert torch.equal(x["initial_state"], before)
    assert torch.equal(read_o, call("gated_delta_net", **x)[0])


def test_g_may_have_the_other_half_dtype(device):
    x = packed("kimi_delta_attention", device)
    x |= {name: x[name].bfloat16() for name in "qkv"} | {"g": x["g"].half()}
    assert max(map(error, call("kimi_delta_attention", **x), expected(**x))) < 0.01


def test_final_states_out_is_never_left_unwritten():
    with pytest.raises(ValueError, match="needs return_final_states"):
        cudnn.causal_conv1d(torch.ones(1, 2, 5), torch.ones(2, 4), final_states_out=torch.empty(1, 2, 3))


def states_after(x, updates):
    """The state of each sequence after each of its `updates(count)`, from GDN on a token for each update."""
    n = x.get("num_householder", 1)
    if n > 1:
        first = (torch.arange(x["k"].shape[1], device=x["k"].device) % n == 0)[:, None]
        g = -x["A_log"].exp() * torch.nn.functional.softplus(x["g"] + x["dt_bias"])
        x = x | {"q": x["k"], "g": g.repeat_interleave(n, 1) * first, "num_householder": 1, "use_gate_in_kernel": False}
    states = []
    for state, (begin, end) in zip(x["initial_state"], pairwise((n * x["cu_seqlens"]).tolist()), strict=True):
        for start, stop in pairwise([0, *updates(end - begin)]):
            span = {"cu_seqlens": torch.tensor([begin + start, begin + stop]), "initial_state": state[None]}
            states.append(state := expected(**x | span)[1][0])
    return torch.stack(states)


@pytest.mark.parametrize("after", [False, True])
@pytest.mark.parametrize(
    ("variant", "interval"),
    [("gated_delta_net", 64), ("kimi_delta_attention", 16), ("gated_delta_net_v2", 80), ("gated_delta_product", 64)],
)
def test_checkpoints_leave_the_call_differentiable(variant, interval, after, device):
    x = packed(variant, device, raw=True, tokens=170, offsets=[0, 64, 64, 69, 170]) | {"use_gate_in_kernel": True}
    x |= {name: x[name].sigmoid() for name in ("beta", "b", "w") if name in x}
    if variant == "gated_delta_product":  # With three updates for each token, a block ends inside one.
        x |= {name: torch.cat([x[name], x[name][:, :170]], 1) for name in ("k", "v", "beta")} | {"num_householder": 3}
    bound = {"lower_bound": -5} if x["g"].dim() == 4 else {}
    wanted = states_after(x | bound, lambda count: range(interval * after, count + after, interval))
    options = {"checkpoint_every_n_tokens": interval, "checkpoint_after_block": after}
    for v in (x["v"], x["v"].clone().requires_grad_()):
        o, _, checkpoints = call(variant, **x | {"v": v}, **options)
        assert len(checkpoints) == x["v"].shape[1] // interval + (0 if after else 4)
        assert error(checkpoints[: len(wanted)], wanted) < 1e-4
        assert not checkpoints[len(wanted) :].any()
        assert not checkpoints.requires_grad
    plain = call(variant, **x | {"v": v})[0]
    assert error(*(torch.autograd.grad(y.square().sum(), v)[0] for y in (o, plain))) < 1e-6


@pytest.mark.parametrize("interval", [16, 64])
def test_checkpoints_start_from_the_pool_as_it_was(interval, device):
    x = packed("kimi_delta_attention", device)
    pool = x["initial_state"].clone()
    given = x | {"initial_state": pool, "state_indices": torch.tensor([-1, 1, 0], device=device)}
    checkpoints = call("kimi_delta_attention", **given, checkpoint_every_n_tokens=interval)[2]
    assert not checkpoints[0].any()
    assert torch.equal(checkpoints[1], x["initial_state"][0])
    assert not torch.equal(pool[0], x["initial_state"][0])


def test_a_series_has_a_row_at_least_and_the_dtype_that_is_asked_for():
    x = packed("gated_delta_net", "cpu")
    x |= {name: x[name].bfloat16() for name in "qkv"} | {"checkpoint_every_n_tokens": 64}
    _, _, checkpoints, context = call("gated_delta_net", **x, checkpoint_after_block=True, output_context=True)
    assert (checkpoints.shape, checkpoints.dtype, context.numel()) == ((1, 4, 6, 10), torch.bfloat16, 0)
    assert torch.equal(call("gated_delta_net", **x, checkpoint_dtype=torch.float32)[2][:2], x["initial_state"][::2])


def test_an_integer_checkpoint_dtype_is_refused_before_the_pool_is_written():
    x = packed("gated_delta_net", "cpu") | {"overwrite_initial_state": True, "checkpoint_every_n_tokens": 64}
    before = x["initial_state"].clone()
    with pytest.raises(NotImplementedError, match="checkpoint_dtype"):
        call("gated_delta_net", **x, checkpoint_dtype=torch.int32)
    assert torch.equal(x["initial_state"], before)


def test_states_may_be_float16(device):
    x = packed("gated_delta_net", device)
    x["initial_state"] = x["initial_state"].half()
    wanted = gradients(expected, x)
    got = gradients(lambda **x: call("gated_delta_net", **x), x)
    assert got["state"].dtype == got["initial_state"].dtype == torch.float16
    assert max(error(got[name], wanted[name]) for name in wanted) < 1e-3


def summary(function, x, **more):
    """On those of the oracle's operands that it takes."""
    taken = inspect.signature(getattr(cudnn, function)).parameters
    x = {
        RENAMED.get(name, name): t[0] if name in ("q", "k", "v", "g", "beta", "b", "w") else t for name, t in x.items()
    }
    return getattr(cudnn, function)(**{name: t for name, t in x.items() if name in taken} | more)


@pytest.mark.parametrize("variant", VARIANTS)
def test_summaries_give_the_final_state_and_the_gradient_of_the_first(variant, device):
    x = packed(variant, device, raw=True) | {"use_gate_in_kernel": True, "scale": 0.4}
    x |= {name: x[name].sigmoid() for name in ("beta", "b", "w") if name in x}
    x |= {"v": x["v"][:, :, :2], "q": x["q"].repeat(1, 1, 2, 1)}  # Values have fewer heads than the states.
    state, d_state = x["initial_state"].requires_grad_(), x["initial_state"].flip(0).detach()
    bound = {"lower_bound": -5} if x["g"].dim() == 4 else {}
    o, final = expected(**x | {"v": x["v"].repeat_interleave(2, 2)}, **bound)
    d_o = o.detach().float().cos()
    (wanted,) = torch.autograd.grad([o, final], state, [d_o.double(), d_state.double()])

    h, m = summary(f"{variant}_summary", x, initial_state=None)
    assert error(state.double() @ m.double() + h, final) < 1e-4
    assert error(summary(f"{variant}_summary", x)[0], final) < 1e-4
    g = summary(f"{variant}_summary_bwd", x, dO=d_o[0])
    folded, back = summary(f"{variant}_summary_bwd", x, dO=d_o[0], d_final_state=d_state, output_transition=True)
    assert max(error(d_state.double() @ back.double() + g, wanted), error(folded, wanted)) < 1e-4
    assert not any(y.requires_grad for y in (h, m, g, folded))


@pytest.mark.parametrize("has_state", [False, True])
def test_preceding_ranks_continue_into_the_first_sequence(has_state, device):
    x = packed("kimi_delta_attention", device, offsets=[0, 15, 21])
    initial = x["initial_state"] * has_state
    wanted_o, wanted_state = expected(**x | {"initial_state": initial})
    ranks = x | {"cu_seqlens": torch.tensor([0, 4, 9], device=device), "initial_state": None}
    h, m = summary("kimi_delta_attention_summary", ranks)
    own = x | {name: x[name][:, 9:].requires_grad_() for name in ("q", "k", "v", "g", "beta")}
    own |= {
        "cu_seqlens": torch.tensor([0, 6, 12], device=device),
        "initial_state": initial.requires_grad_() if has_state else None,
    }
    o, state, checkpoints, composed = call(
        "kimi_delta_attention", **own, preceding_state_update=h, preceding_transition=m
    )
    assert max(error(o, wanted_o[:, 9:]), error(state, wanted_state)) < 1e-4
    assert error(composed, expected(**x | {"cu_seqlens": torch.tensor([0, 9]), "initial_state": initial})[1]) < 1e-4
    o.sum().backward()
    assert (checkpoints.numel(), initial.grad) == (0, None)
    first = call("kimi_delta_attention", **own, preceding_state_update=h[:0], preceding_transition=m[:0])
    assert first[3].numel() == 0
    assert torch.equal(first[0], call("kimi_delta_attention", **own)[0])


def guarded(b, k, g, dtype):
    k = (k * (k.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).repeat_interleave(2, 2)
    n, c = k.square().sum(-1, keepdim=True), (-2 * g.amax(-1, keepdim=True)).exp()

    def measure(b):
        a, second = (b * k * k).sum(-1, keepdim=True), n * (b * k).square().sum(-1, keepdim=True)
        return a / n, (second - a * a).relu(), ((c - 1) * (1 - (1 - a) ** 2 / c)).relu(), second + a * a

    mean, r, limit, _ = measure(b)
    narrows = r > limit
    b = torch.where(narrows, mean + (31 / 32 * limit / r).sqrt().clamp(max=1) * (b - mean), b).to(dtype).double()
    mean, r, limit, size = measure(b)
    assert 0.1 < narrows.float().mean() < 0.9
    return torch.where(narrows & (r > limit + 4 * torch.finfo(dtype).eps * size), mean.to(dtype).double(), b)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.015)])
def test_beta_guard_narrows_the_erase_gate_and_passes_its_gradient_on(dtype, tolerance, device):
    x = packed("gated_delta_net_v2", device, raw=True) | {"use_gate_in_kernel": True}
    x |= {name: x[name].to(dtype) for name in "qkv"} | {"w": x["w"].sigmoid()}
    g = -5 * (x["A_log"].exp()[:, None] * (x["g"].double() + x["dt_bias"])).sigmoid()
    narrow = guarded(2 * x["b"].double().sigmoid(), x["k"].double(), g, dtype)

    def oracle(b, **others):
        b = 2 * b.double().sigmoid()
        return expected(**others, b=narrow + b - b.detach(), lower_bound=-5)

    options = {"use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": True, "beta_guard": True}
    wanted, got = gradients(oracle, x), gradients(lambda **x: call("gated_delta_net_v2", **x), x, **options)
    assert max(error(got[name], wanted[name]) for name in wanted) < tolerance
    assert error(summary("gated_delta_net_v2_summary", x, **options)[0], wanted["state"]) < tolerance


def test_another_epsilon_of_the_norm(device):
    def oracle(q, k, **others):
        q, k = (y.double() * (y.double().square().sum(-1, keepdim=True) + 3).rsqrt() for y in (q, k))
        return expected(q=q, k=k, **others | {"use_qk_l2norm_in_kernel": False})

    x = packed("gated_delta_product", device)
    wanted, got = gradients(oracle, x), gradients(lambda **x: call("gated_delta_product", **x), x, qk_l2norm_eps=3)
    assert max(error(got[name], wanted[name]) for name in wanted) < 1e-4
    assert error(summary("gated_delta_product_summary", x, qk_l2norm_eps=3)[0], wanted["state"]) < 1e-4


PRECEDING = {"preceding_state_update": torch.ones(1, 4, 6, 10), "preceding_transition": torch.ones(1, 4, 10, 10)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"beta_guard": True, "use_qk_l2norm_in_kernel": False}, "beta_guard needs"),
        ({"preceding_transition": torch.ones(2)}, "must be given together"),
        (PRECEDING | {"preceding_transition": torch.ones(1, 4, 10, 6)}, "preceding_transition must have shape"),
        (PRECEDING | {"overwrite_initial_state": True}, "must not be given with"),
        ({"checkpoint_after_block": True}, "checkpoint_every_n_tokens is 0"),
        ({"g": torch.ones(1, 21, 4)}, "g has shape"),
        ({"g": torch.ones(1, 21, 8, 10)}, "g has 8 heads"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        call("gated_delta_net_v2", **packed("gated_delta_net_v2", "cpu") | change)


# These choose or tune cuDNN Frontend's kernels, or hand them memory to work in.
WITHOUT_EFFECT = """atomic_counter_claim backend cluster_shape_mn context descriptor_workspace deterministic
launch_pdl_dependents_at_entry m_aligned mma_tiler_mn plan_name producer_is_pdl_primary streaming_signal_rows
streaming_signal_workspace use_dsrelu_reuse use_dynamic_sched use_pdl use_tmem_post_rht_amax vector_f32"""


def test_every_other_argument_is_read():
    source = "".join(path.read_text() for path in Path(cudnn.__file__).parent.glob("*.py"))
    source, unread = re.sub(r"(?s)\n_ABSENT.*?\n}", "", source), set()
    for function in (getattr(cudnn, name) for name in cudnn.__all__ if "workspace_size" not in name):
        body = inspect.getsource(function).rsplit('"""', 1)[1]
        read = re.findall(r"\w+", body) if body.strip() else re.findall(r'"(\w+)"', source)
        unread |= inspect.signature(function).parameters.keys() - read
    assert unread == set(WITHOUT_EFFECT.split())


def test_it_compiles_as_one_graph(compile_once):
    x = packed("gated_delta_net", "cpu")
    assert error(compile_once(lambda x: call("gated_delta_net", **x))(x)[0], expected(**x)[0]) < 1e-5


def convolve(x, weight, bias):
    padded = torch.nn.functional.pad(x, (weight.shape[1] - 1, 0))
    return torch.nn.functional.conv1d(padded, weight[:, None], bias, groups=len(weight))


def test_the_convolutions_in_each_layout(device):
    x, weight, bias = normal(device, (1, 6, 9), (6, 4), (6,))
    offsets = torch.tensor([0, 2, 9], device=device)
    assert_same_with_gradients(
        lambda *a: cudnn.causal_conv1d(*a, "identity", cu_seqlens=offsets),
        lambda x, *a: torch.cat([convolve(part, *a) for part in x.split([2, 7], 2)], 2),
        x,
        weight,
        bias,
    )
    assert_same_with_gradients(lambda x, w, b: cudnn.causal_conv1d_nwh(x.mT, w.T, b).mT, convolve, x, weight, bias)
    _, state = cudnn.causal_conv1d(x[..., :8], weight, bias, return_final_states=True)
    last = cudnn.causal_conv1d_update(x[..., 8], state, weight, bias, "identity")
    assert error(last.cpu(), convolve(x.cpu(), weight.cpu(), bias.cpu())[..., 8]) < 1e-5


@pytest.mark.parametrize(("length", "width"), [(9, 1), (9, 4), (9, 500), (300, 256), (300, 257), (257, 1000)])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.bfloat16, 4e-3), (torch.float32, 1e-5), (torch.float64, 1e-12)]
)
def test_the_long_convolution_has_reversed_taps(length, width, dtype, tolerance, device):
    tensors = [x.to(dtype) for x in normal(device, (2, 3, length), (3, width))]
    assert cudnn.fft_causal_conv1d(*tensors).dtype == dtype
    assert_same_with_gradients(
        cudnn.fft_causal_conv1d, lambda x, w: convolve(x, w.flip(1), None), *tensors, tolerance=tolerance
    )
