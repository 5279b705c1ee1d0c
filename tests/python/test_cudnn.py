"""cuDNN Frontend's linear attention and convolutions, against the float64 recurrence."""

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


def test_checkpoints_follow_each_full_block():
    x = packed("kimi_delta_attention", "cpu", tokens=130, offsets=[0, 130])
    options = {"checkpoint_every_n_tokens": 64, "checkpoint_after_block": True, "output_context": True}
    _, _, checkpoints, context = call("kimi_delta_attention", **x, **options)
    assert error(checkpoints[1:], expected(**x | {"cu_seqlens": torch.tensor([0, 128])})[1]) < 1e-5
    assert context.numel() == 0


@pytest.mark.parametrize(
    "option", [{"beta_guard": True}, {"preceding_transition": torch.ones(2)}, {"checkpoint_every_n_tokens": 64}]
)
def test_what_would_change_the_result_is_refused_by_name(option):
    with pytest.raises(NotImplementedError, match=next(iter(option))):
        call("gated_delta_net_v2", **packed("gated_delta_net_v2", "cpu"), **option)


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
