import inspect
import math
from itertools import pairwise

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from delta_rule_oracle import error, gradients, make_inputs, recurrence  # noqa: E402

from verglas.compat import fla  # noqa: E402

FUNCTIONS = {
    "chunk_gated_delta_rule": "gated_delta_net",
    "chunk_kda": "kimi_delta_attention",
    "chunk_gdn2": "gated_delta_net_v2",
    "chunk_gated_delta_product": "gated_delta_product",
    "fused_recurrent_gated_delta_rule": "gated_delta_net",
    "fused_recurrent_kda": "kimi_delta_attention",
    "fused_recurrent_gdn2": "gated_delta_net_v2",
}


def assert_close(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        assert error(a, b) < 1e-3


@pytest.mark.parametrize("name", FUNCTIONS)
def test_matches_the_recurrence(name, device):
    raw = name != "chunk_gated_delta_product"
    x = make_inputs(FUNCTIONS[name], device=device, batch=1, offsets=[0, 6, 21], raw=raw, v_first=raw)
    x["scale"] = 0.5
    if raw:
        x |= {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True, "state_v_first": True}
    if name.endswith(("kda", "gdn2")):
        x["lower_bound"] = -2.0
    if name.endswith("gdn2"):
        del x["use_beta_sigmoid_in_kernel"]
        x["b"] = x["b"].sigmoid()
    assert_close(getattr(fla, name)(**x), recurrence(**x))


def test_tuning_arguments_and_unused_gate_parameters_have_no_effect():
    x = make_inputs("kimi_delta_attention", v_first=True)
    unused = {"chunk_size": 32, "safe_gate": True, "lower_bound": -5.0, "A_log": torch.ones(4), "use_cache": True}
    assert_close(fla.chunk_kda(**x, **unused, transpose_state_layout=True), recurrence(**x, state_v_first=True))


def test_gates_that_are_left_out():
    x = make_inputs("gated_delta_product")
    assert_close(fla.chunk_gated_delta_product(**{**x, "g": None}), recurrence(**{**x, "g": 0 * x["g"]}))
    x = make_inputs("kimi_delta_attention")
    gk, ones = x.pop("g"), torch.ones_like(x.pop("beta"))
    assert_close(fla.fused_recurrent_gated_delta_rule(**x), recurrence(**x, g=0 * ones, beta=ones))
    assert_close(fla.fused_recurrent_gated_delta_rule(**x, g=-ones, gk=gk), recurrence(**x, g=gk - 1, beta=ones))
    with pytest.raises(ValueError, match="use_gate_in_kernel is true, but g is missing"):
        fla.fused_recurrent_gated_delta_rule(**x, use_gate_in_kernel=True)


@pytest.mark.parametrize("name", ["cp_context", "head_first", "ssm_state_indices"])
def test_what_is_not_supported_is_named(name):
    with pytest.raises(NotImplementedError, match=name):
        fla.chunk_gated_delta_rule(**make_inputs("gated_delta_net"), **{name: True})


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_keyword_that_nobody_reads_is_an_error(name):
    with pytest.raises(TypeError, match=f"{name}.. got an unexpected keyword argument 'use_qk_l2norm'"):
        getattr(fla, name)(**make_inputs(FUNCTIONS[name]), use_qk_l2norm=True)


@pytest.mark.parametrize("name", ["chunk_gdn2", "fused_recurrent_gdn2"])
def test_gdn2_refuses_the_options_of_beta(name):
    with pytest.raises(TypeError, match="use_beta_sigmoid_in_kernel"):
        getattr(fla, name)(**make_inputs(FUNCTIONS[name]), use_beta_sigmoid_in_kernel=True)


def test_other_ways_to_say_the_packing_need_cu_seqlens():
    x = make_inputs("gated_delta_net", batch=1, offsets=[0, 6, 21])
    assert_close(fla.chunk_gated_delta_rule(**x, cu_seq_lens_q=x["cu_seqlens"]), recurrence(**x))
    offsets = x.pop("cu_seqlens")
    with pytest.raises(TypeError, match="does not read 'cu_seq_lens_q'"):
        fla.chunk_gated_delta_rule(**x, cu_seq_lens_q=offsets)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"])
def test_a_state_that_is_fed_back_is_float32(name, dtype, device):
    x = torch.ones(1, 1, 1, 8, dtype=torch.bfloat16, device=device)
    gates = {"g": torch.full((1, 1, 1), -0.001, device=device), "beta": torch.zeros(1, 1, 1, device=device)}
    state = torch.ones(1, 1, 8, 8, dtype=dtype, device=device)
    for _ in range(500):
        _, state = getattr(fla, name)(x, x, x, **gates, initial_state=state, output_final_state=True)
    torch.testing.assert_close(state, torch.full_like(state, math.exp(-0.5), dtype=torch.float32), rtol=1e-3, atol=0)


BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    ("keys", "values", "gates"), [(FP32, BF16, BF16), (FP32, FP32, FP16), (BF16, FP32, FP32), (FP16, FP16, BF16)]
)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_any_mix_of_dtypes(name, keys, values, gates, autocast, device):
    dtypes = {"q": keys, "k": keys, "v": values, "initial_state": FP16} | dict.fromkeys(("g", "beta", "b", "w"), gates)
    x = {key: t.to(dtypes[key]) if key in dtypes else t for key, t in make_inputs(FUNCTIONS[name], device).items()}
    with torch.autocast(device, BF16, enabled=autocast):
        actual = gradients(getattr(fla, name), x)
    assert (actual["o"].dtype, actual["state"].dtype) == (keys if name.startswith("chunk") else values, FP32)
    wanted = gradients(recurrence, x)
    for key in wanted:
        # Autocast must not cost float32 operands their precision.
        assert error(actual[key], wanted[key]) < (1e-3 if keys == values == FP32 else 0.012), key


@pytest.mark.parametrize("name", ["chunk_gated_delta_rule", "chunk_kda", "fused_recurrent_kda", "chunk_gdn2"])
def test_parameters_with_unit_axes(name, device):
    x = make_inputs(FUNCTIONS[name], device, raw=True) | {"use_gate_in_kernel": True}
    x |= {key: x[key].sigmoid() for key in ("beta", "b", "w") if key in x}
    x |= {"A_log": x["A_log"].view(1, 1, 4, 1), "dt_bias": x["dt_bias"].view(1, 1, 4, -1)}
    actual = gradients(getattr(fla, name), x)
    wanted = gradients(lambda A_log, **others: recurrence(**others, A_log=A_log.flatten()), x)
    assert_close([actual[key] for key in wanted], wanted.values())


def by_column(x, beta, decays):
    """The recurrence on one column of the state at a time."""
    axis = 2 if x.get("state_v_first") else 3
    results = []
    for j in range(x["v"].shape[3]):
        g = x["g"] + (decays[..., j] if x["g"].dim() == 3 else decays[..., j, None])
        column = {"v": x["v"][..., j, None], "initial_state": x["initial_state"].narrow(axis, j, 1)}
        results.append(recurrence(**x | column | {"g": g, "beta": beta[..., j]}))
    return torch.cat([o for o, _ in results], 3), torch.cat([state for _, state in results], axis)


@pytest.mark.parametrize("most_rows", [1 << 18, 400])
@pytest.mark.parametrize("v_first", [False, True])
@pytest.mark.parametrize("name", ["fused_recurrent_gated_delta_rule", "fused_recurrent_kda"])
def test_a_beta_for_each_value(name, v_first, most_rows, device, monkeypatch):
    monkeypatch.setattr(fla._value_gates, "_MOST_ROWS", most_rows)
    x = make_inputs(FUNCTIONS[name], device, batch=1, offsets=[0, 6, 21], raw=True, v_first=v_first)
    x |= {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True, "state_v_first": v_first}
    x["beta"] = beta = x["v"].roll(1, 1)
    assert_close(getattr(fla, name)(**x), by_column(x, beta, 0 * beta))
    with pytest.raises(ValueError, match="beta has shape"):
        getattr(fla, name)(**x | {"beta": beta.repeat(1, 1, 1, 2)})


@pytest.mark.parametrize("with_gk", [False, True])
def test_decays_for_each_key_and_value_are_added_to_the_activated_gate(with_gk, device):
    x = make_inputs("gated_delta_net", device, raw=True)
    x["beta"], gv = x["beta"].sigmoid(), -0.1 * x["v"].abs()
    gk = -0.1 * x["k"].abs().repeat(1, 1, 2, 1) if with_gk else None
    actual = fla.fused_recurrent_gated_delta_rule(**x, use_gate_in_kernel=True, gk=gk, gv=gv)
    g = -x["A_log"].exp() * torch.nn.functional.softplus(x["g"] + x["dt_bias"])
    x["g"] = g[..., None] + gk if with_gk else g
    assert_close(actual, by_column(x, x["beta"][..., None].expand_as(gv), gv))


@pytest.mark.parametrize(
    ("offsets", "chunk_size"), [(None, 64), (None, 32), ([0, 128, 128, 131, 210], 64), ([0, 75, 210], 16)]
)
@pytest.mark.parametrize("name", ["chunk_gated_delta_rule", "chunk_kda", "chunk_gdn2"])
def test_intermediate_states_enter_each_chunk(name, offsets, chunk_size, device):
    v_first, batch = chunk_size == 32, 1 if offsets else 2
    x = make_inputs(FUNCTIONS[name], device, batch=batch, tokens=210, offsets=offsets, v_first=v_first)
    x |= {"state_v_first": v_first, "g": x["g"] / 8}
    *results, states = getattr(fla, name)(**x, return_intermediate_states=True, chunk_size=chunk_size)
    assert_close(results, recurrence(**x))

    wanted = []
    for n, (begin, end) in enumerate(pairwise(offsets) if offsets else [(0, 210)] * batch):
        row, state = 0 if offsets else n, x["initial_state"][n, None]
        for token in range(begin, end, chunk_size):
            wanted.append(state)
            part = slice(token, min(token + chunk_size, end))
            chunk = {key: x[key][row, None, part] for key in ("q", "k", "v", "g", "beta", "b", "w") if key in x}
            state = recurrence(**x | chunk | {"initial_state": state, "cu_seqlens": None})[1]
    assert_close([states], [torch.cat(wanted).unflatten(0, (batch, -1))])


def test_intermediate_states_have_the_dtype_of_k_and_no_gradient():
    x = make_inputs("gated_delta_net") | {"initial_state": None, "return_intermediate_states": True}
    x |= {key: x[key].bfloat16() for key in "qkv"}
    assert torch.equal(fla.chunk_gated_delta_rule(**x)[2], torch.zeros(2, 1, 4, 10, 6, dtype=BF16))
    assert fla.chunk_gated_delta_rule(**x)[2].dtype == BF16
    x["g"].requires_grad_()
    with pytest.raises(ValueError, match="return_intermediate_states is forward only"):
        fla.chunk_gated_delta_rule(**x)


@pytest.mark.parametrize("name", ["chunk_gated_delta_rule", "fused_recurrent_kda"])
def test_compiles_to_one_graph(name, compile_once):
    x = make_inputs(FUNCTIONS[name])
    x["v"] = x["v"].bfloat16()
    with torch.autocast("cpu", BF16):
        torch.testing.assert_close(compile_once(getattr(fla, name))(**x), getattr(fla, name)(**x))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_signature_has_the_parameters_of_an_installed_fla(name):
    pytest.importorskip("fla.ops", reason="FLA is not installed")
    package = pytest.importorskip("fla.ops." + name.removeprefix("chunk_").removeprefix("fused_recurrent_"))
    theirs, ours = (inspect.signature(getattr(module, name)).parameters for module in (package, fla))
    assert [(p.name, p.default) for p in ours.values() if p.name in theirs] == [
        (p.name, p.default) for p in theirs.values()
    ]


@pytest.mark.parametrize("name", ["chunk_gated_delta_rule", "chunk_kda"])
def test_register_routes_an_installed_fla_here(name):
    ops = pytest.importorskip("fla.ops", reason="FLA is not installed")
    fla.register()
    x = make_inputs(FUNCTIONS[name])
    expected = getattr(fla, name)(**x)[0]
    positional = [x.pop(key) for key in ("q", "k", "v", "g", "beta")]
    assert torch.equal(getattr(ops, name)(*positional, **x)[0], expected)


def verify(name, **arguments):
    """What the backend answers FLA, which need not be installed."""
    backend = fla._backend._backend(object, getattr(fla, name), FUNCTIONS[name])()
    return getattr(backend, f"{name}_verifier")(*(arguments.pop(key) for key in "qkv"), **arguments)


def sized(key_size, value_size, device="cpu"):
    q, v = torch.ones(1, 3, 4, key_size, device=device), torch.ones(1, 3, 4, value_size, device=device)
    return {"q": q, "k": q, "v": v, "g": -v[..., 0], "beta": v[..., 0], "initial_state": None}


def test_the_backend_takes_the_sizes_of_flas_default_layer(device):
    gate = {"use_gate_in_kernel": True, "A_log": torch.zeros(1, 1, 4, 1, device=device), "chunk_size": 32}
    assert verify("chunk_gated_delta_rule", **sized(256, 512, device), **gate) == (True, None)


def test_the_backend_plans_a_kind_of_call_once():
    verify("chunk_gated_delta_rule", **sized(8, 8))
    plans = fla._backend._why_unsupported.cache_info().misses
    assert verify("chunk_gated_delta_rule", **sized(8, 8)) == (True, None)
    assert fla._backend._why_unsupported.cache_info().misses == plans
    assert not verify("chunk_gated_delta_rule", **sized(257, 8))[0]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (sized(256, 513), "V is 513"),
        (sized(8, 8, "meta"), "meta"),
        ({"q": torch.ones(2, 21, 2, 10, dtype=torch.float64)}, "float64"),
        ({"cp_context": object()}, "cp_context"),
        ({"an_option_of_a_later_release": 1}, "an_option_of_a_later_release"),
    ],
)
def test_the_backend_declines_what_verglas_cannot_run(change, reason):
    accepted, said = verify("chunk_gated_delta_rule", **make_inputs("gated_delta_net") | change)
    assert not accepted
    assert reason in said
