import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from delta_rule_oracle import VARIANTS, error, gradients, make_inputs, recurrence  # noqa: E402

import verglas.torch as vt  # noqa: E402

RAW = {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
CASES = {
    "plain": ({}, {}),
    "packed": ({"batch": 1, "offsets": [1, 4, 4, 19]}, {"scale": 0.7, "state_v_first": True}),
    "shared states": ({"q_heads": 8}, {}),
    "softplus gate": ({"raw": True}, RAW),
    "bounded gate": ({"raw": True}, {**RAW, "lower_bound": -3.0, "allow_neg_eigval": True}),
}


def check_against_oracle(variant, case, bound, device="cpu", engine=None):
    shape, options = CASES[case]
    inputs = make_inputs(variant, device=device, v_first=options.get("state_v_first", False), **shape)
    actual = gradients(getattr(vt, variant), inputs, **options, engine=engine)
    expected = gradients(recurrence, inputs, **options)
    assert actual.keys() == expected.keys()
    for name in expected:
        assert error(actual[name], expected[name]) < bound, name


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_reference_matches_autograd_of_the_recurrence(variant, case):
    check_against_oracle(variant, case, 2e-7, engine="reference")


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_values_and_gradients(variant, case, device):
    check_against_oracle(variant, case, 1e-4 if device == "cpu" else 1e-3, device)


def test_no_final_state_unless_asked_for(device):
    x = make_inputs("gated_delta_net", device=device)
    o, state = vt.gated_delta_net(x["q"], x["k"], x["v"].requires_grad_(), x["g"], x["beta"], recompute=True)
    o.sum().backward()
    assert state is None
    assert x["v"].grad.abs().sum() > 0


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("variant", VARIANTS)
def test_backward_keeps_the_inputs_and_at_most_saved_states(variant, recompute, device):
    x = make_inputs(variant, device=device, batch=1, tokens=150, offsets=[0, 70, 150], raw=True)
    for name in "qkv":
        x[name] = torch.randn(*x[name].shape[:3], 128, device=device, dtype=torch.bfloat16, requires_grad=True)
    for name in {"g", "b", "w", "dt_bias"} & x.keys():
        if x[name].dim() in (2, 4):
            x[name] = torch.randn(*x[name].shape[:-1], 128, device=device)
    x["initial_state"] = torch.randn(2, 4, 128, 128, device=device)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda y: saved.append(y) or y, lambda y: y):
        getattr(vt, variant)(**x, **RAW, recompute=recompute)
    if not recompute and device != "cpu":
        saved = [y for y in saved if y.dtype != torch.uint8]
    assert {y.data_ptr() for y in saved} == {y.data_ptr() for y in x.values() if torch.is_tensor(y)}


def test_a_gradient_through_the_final_state_alone(device):
    x = make_inputs("kimi_delta_attention", device=device)
    x["k"].requires_grad_()
    actual, expected = (torch.autograd.grad(f(**x)[1].sum(), x["k"])[0] for f in (vt.kimi_delta_attention, recurrence))
    assert error(actual, expected) < 1e-3


def test_autocast_casts_qkv_and_keeps_float32_gates(device):
    x = make_inputs("gated_delta_net", device=device)
    with torch.autocast(device, torch.bfloat16):
        actual = gradients(vt.gated_delta_net, x)
    expected = gradients(vt.gated_delta_net, {**x, **{name: x[name].bfloat16() for name in "qkv"}})
    assert (actual["o"].dtype, actual["state"].dtype, actual["q"].dtype) == (torch.bfloat16, *[torch.float32] * 2)
    for name in expected:
        assert error(actual[name], expected[name]) == 0, name


@pytest.mark.parametrize("variant", ["gated_delta_net_v2", "gated_delta_product"])
def test_opcheck(variant, device):
    from torch_checks import opcheck

    from verglas.torch import _delta_operators as operators

    x = make_inputs(variant, device=device, batch=1, offsets=[0, 4, 21], raw=True)
    given = {**x, **RAW, "variant": variant}
    o, state = operators.forward(**given).values()
    opcheck(operators.backward, **given, d_o=o, d_final_state=state)
    opcheck(operators.forward, **given, checkpoints=state.clone(), checkpoint_every_n_tokens=64)
    stateless = {name: a for name, a in given.items() if name != "initial_state"}
    opcheck(operators.summary, **stateless)
    opcheck(operators.summary_backward, **stateless, d_o=o)
    for a in given.values():
        if isinstance(a, torch.Tensor) and a.is_floating_point():
            a.requires_grad_()
    opcheck(operators.forward, **given)


def test_compiles_to_one_graph_for_any_number_of_sequences(device):
    from torch._dynamo.testing import CompileCounterWithBackend

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(vt.kimi_delta_attention, fullgraph=True, dynamic=True, backend=counter)
    for offsets in ([0, 5, 11, 20, 21, 30, 31, 37], [0, 9, 23], [0, 1, 2, 29]):
        x = make_inputs("kimi_delta_attention", device=device, batch=1, tokens=offsets[-1], offsets=offsets, raw=True)
        actual, expected = gradients(compiled, x, **RAW), gradients(vt.kimi_delta_attention, x, **RAW)
        for name in expected:
            assert torch.equal(actual[name], expected[name]), name
    assert counter.frame_count == 1


def test_a_captured_training_step_replays_with_other_lengths(gpu):
    x = make_inputs("gated_delta_net", device=gpu, batch=1, tokens=192, offsets=[0, 64, 128, 192])
    gradients(vt.gated_delta_net, x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = gradients(vt.gated_delta_net, x)
    x["cu_seqlens"].copy_(torch.tensor([0, 1, 1, 192]))
    graph.replay()
    for name, expected in gradients(vt.gated_delta_net, x).items():
        assert torch.equal(captured[name], expected), name


def test_runs_in_order_on_a_side_stream(gpu):
    x = make_inputs("gated_delta_net", device=gpu)
    expected = vt.gated_delta_net(**x)[0]
    v = torch.zeros_like(x["v"])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        assert torch.equal(vt.gated_delta_net(**{**x, "v": v.copy_(x["v"])})[0], expected)


@pytest.mark.parametrize("variant", VARIANTS)
def test_summaries_carry_a_state_and_its_gradient(variant, device):
    x = make_inputs(variant, device=device)
    state = x.pop("initial_state").requires_grad_()
    o, final = getattr(vt, variant)(**x, initial_state=state)
    (d_state,) = torch.autograd.grad((o, final), state, (o, final))
    del x["output_final_state"]
    transition, from_zero = vt.delta_rule_summary(**x)
    assert error(transition @ state + from_zero, final) < 1e-3
    assert error(transition.mT @ final + vt.delta_rule_summary_backward(o, **x), d_state) < 1e-3


@pytest.mark.parametrize("compiled", [False, True])
def test_a_pool_is_updated_in_place(compiled, device):
    x = make_inputs("kimi_delta_attention", device=device, tokens=2)
    o, state = recurrence(**x)
    pool = torch.cat([torch.ones_like(x["initial_state"]), x.pop("initial_state").flip(0)])
    x |= {"output_final_state": False, "state_indices": torch.tensor([3, 2], device=device)}
    function = vt.kimi_delta_attention
    if compiled:
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    result = function(**x, state_pool=pool)
    assert result[1] is None
    assert error(result[0], o) < 1e-5
    assert error(pool[2:].flip(0), state) < 1e-5
    assert pool[:2].eq(1).all()
    assert pool._version > 0


def test_checkpoints_resume_a_sequence(device):
    x = make_inputs("gated_delta_net", device=device, batch=1, tokens=100)
    checkpoints = torch.empty_like(x["initial_state"])
    o, _ = vt.gated_delta_net(**x, checkpoints=checkpoints, checkpoint_every_n_tokens=64)
    rest = {name: x[name][:, 64:] for name in ("q", "k", "v", "g", "beta")}
    assert torch.equal(vt.gated_delta_net(**{**x, **rest, "initial_state": checkpoints})[0], o[:, 64:])
    x["v"].requires_grad_()
    with pytest.raises(ValueError, match="forward only"):
        vt.gated_delta_net(**x, checkpoints=checkpoints, checkpoint_every_n_tokens=64)


def test_errors_name_the_cause():
    x = make_inputs("gated_delta_net")
    with pytest.raises(ValueError, match="gated_delta_net: v has 3 heads, which is not a multiple of k's 2"):
        vt.gated_delta_net(**{**x, "v": x["v"][:, :, :3]})
    with pytest.raises(TypeError, match="k has dtype float16, but it must have q's, float32"):
        vt.gated_delta_net(**{**x, "k": x["k"].half()})
    with pytest.raises(TypeError, match="unexpected keyword argument 'chunk_size'"):
        vt.gated_delta_net(**x, chunk_size=64)


def test_a_second_derivative_is_refused():
    x = make_inputs("gated_delta_net")
    v = x["v"].requires_grad_()
    (gradient,) = torch.autograd.grad(vt.gated_delta_net(**x)[0].square().sum(), v, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        gradient.sum().backward()
