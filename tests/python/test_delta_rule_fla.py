import inspect

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from delta_rule_oracle import error, make_inputs, recurrence  # noqa: E402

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


@pytest.mark.parametrize("name", ["cp_context", "return_intermediate_states", "head_first", "ssm_state_indices"])
def test_what_is_not_supported_is_named(name):
    with pytest.raises(NotImplementedError, match=name):
        fla.chunk_gated_delta_rule(**make_inputs("gated_delta_net"), **{name: True})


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
