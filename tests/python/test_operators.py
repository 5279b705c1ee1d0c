"""What all the PyTorch operators share."""

import gc
import inspect

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

import verglas  # noqa: E402
import verglas.torch as vt  # noqa: E402
from verglas._tools.samples import samples  # noqa: E402
from verglas.torch import causal_conv1d, gated_delta_net, rms_norm  # noqa: E402
from verglas.torch._operator import Operator  # noqa: E402

CALLS = {
    "weight of the norm": lambda x, other: rms_norm(x, other[0, 0]),
    "weight of the convolution": lambda x, other: causal_conv1d(x, other[0].T)[0],
    "beta": lambda x, other: gated_delta_net(*[x[..., None]] * 3, -x.abs(), other)[0],
}


@pytest.mark.parametrize("name", CALLS)
def test_an_operand_on_the_meta_device_is_named(name):
    x = torch.rand(1, 4, 8)
    with pytest.raises(ValueError, match=f"{name.split()[0]} is on meta, but . is on cpu"):
        CALLS[name](x, x.to("meta"))
    assert CALLS[name](x.to("meta"), x.to("meta")).is_meta


@pytest.mark.parametrize("name", CALLS)
def test_a_forward_mode_derivative_is_refused(name):
    x = torch.rand(1, 4, 8)
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(CALLS[name], (x, x), (x, x))


OPERATORS = {x.__name__: x for x in gc.get_objects() if type(x) is Operator}


def layouts(outputs):
    """The stride of an axis of size 1 means nothing."""
    return {
        name: (x.dtype, x.shape, [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1])
        for name, x in outputs.items()
    }


def variations(operator, sample):
    """The sample's arguments, and the same with each flag changed."""
    arguments = {**sample.inputs, **sample.options}
    if "out_dtype" in arguments:
        arguments["out_dtype"] = getattr(torch, arguments["out_dtype"])
    yield arguments
    for name, value in (operator.defaults | arguments).items():
        if isinstance(value, bool) and name != "overwrite":  # That one needs an accumulator.
            yield arguments | {name: not value}


@pytest.fixture(scope="module")
def all_samples():
    return [sample for sample in samples(torch.bfloat16) if not sample.separates_experts]


@pytest.mark.parametrize("name", sorted(OPERATORS))
def test_the_fake_gives_what_the_op_infers(name, all_samples):
    operator, compared = OPERATORS[name], 0
    own = [x for x in all_samples if x.op in (name, operator._op) and x.options.keys() <= operator.defaults.keys()]
    for arguments in (x for sample in own for x in variations(operator, sample)):
        try:
            real = operator(**arguments)
        except ValueError:  # The op does not take this flag with these inputs.
            continue
        on_meta = {key: x.to("meta") if torch.is_tensor(x) else x for key, x in arguments.items()}
        assert layouts(operator(**on_meta)) == layouts(real)
        compared += 1
    assert compared > 0


def test_the_schema_is_the_ops_declaration():
    assert str(torch.ops.verglas.rms_norm.default._schema) == (
        "verglas::rms_norm(Tensor? x, Tensor? weight, Tensor? gate, Tensor? residual, float eps, "
        "str gate_activation, SymInt? group_size, bool norm_before_gate, bool zero_centered, str? engine) "
        "-> (Tensor, Tensor)"
    )
    update = torch.ops.verglas.delta_rule_update.default._schema
    written = [x.name for x in update.arguments if x.alias_info and x.alias_info.is_write]
    assert written == ["state_pool", "checkpoints", "draft_states"]
    assert not torch.ops.verglas.delta_rule.default._schema.is_mutable


def test_an_option_that_may_be_none_is_none_by_default():
    """An eager call leaves out the arguments that are None."""
    optional = [op.options[name] for op in verglas.ops() for name, (_, may) in op.option_types.items() if may]
    assert set(optional) == {None}


def test_an_unknown_argument_is_named():
    with pytest.raises(TypeError, match="rms_norm: there is no argument epsilon"):
        OPERATORS["rms_norm"](x=torch.ones(2, 8), epsilon=1.0)


ENGINE_CALLS = {
    "rms_norm": lambda x, engine: rms_norm(x, None, engine=engine),
    "causal_conv1d": lambda x, engine: causal_conv1d(x[None], x.T, engine=engine)[0],
    "gated_delta_net": lambda x, engine: gated_delta_net(*[x[None, ..., None]] * 3, -x[None], x[None], engine=engine)[
        0
    ],
    "hadamard": lambda x, engine: vt.hadamard(x, engine=engine),
    "grouped_matmul": lambda x, engine: vt.grouped_matmul(x, x[None], torch.tensor([4]), engine=engine),
    "moe": lambda x, engine: vt.moe(x, torch.zeros(4, 1).long(), x[:, :1], x[None], x[None, :2].mT, engine=engine),
}


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("name", ENGINE_CALLS)
def test_engine_may_be_a_list(name, compiles, compile_once):
    def with_gradient(call, engine):
        y = call(x, engine)
        return y, torch.autograd.grad(y.sum(), x)

    x, call = torch.rand(4, 16, requires_grad=True), ENGINE_CALLS[name]
    listed = with_gradient(compile_once(call) if compiles else call, ["hopper", "reference", "cpu"])
    torch.testing.assert_close(listed, with_gradient(call, "reference"), atol=0, rtol=0)
    with pytest.raises(verglas.NotSupported, match=r"(?s)(?=.*\n  hopper)(?=.*\n  cuda)"):
        call(x, ["hopper", "cuda"])
    with pytest.raises(ValueError, match="engine is an empty list"):
        call(x, [])


@pytest.mark.parametrize("name", [name for name in vt.__all__ if "delta" in name])
def test_help_shows_every_keyword(name):
    function = inspect.unwrap(getattr(vt, name))  # As it is written, which is what an editor reads.
    assert function.__kwdefaults__["engine"] is None
    assert not function.__code__.co_flags & inspect.CO_VARKEYWORDS


def test_the_delta_rules_have_the_same_keywords():
    def keywords(function):
        return {k: p for k, p in inspect.signature(function).parameters.items() if p.kind is p.KEYWORD_ONLY}

    for function in (vt.kimi_delta_attention, vt.gated_delta_net_v2, vt.gated_delta_product):
        assert keywords(function) == keywords(gated_delta_net)
    summary = keywords(vt.delta_rule_summary)
    assert summary == keywords(vt.delta_rule_summary_backward)
    assert {k for k, p in summary.items() if p != keywords(gated_delta_net).get(k)} == {"b", "w", "num_householder"}


def test_the_keywords_that_help_shows_are_those_that_a_call_takes():
    x = torch.rand(1, 4, 2, 8)
    tensors = x, x, x, -x[..., 0], x[..., 1]
    for function in (gated_delta_net, vt.delta_rule_summary):
        shown = {k: p.default for k, p in inspect.signature(function).parameters.items() if p.kind is p.KEYWORD_ONLY}
        assert {"scale", "cu_seqlens", "use_gate_in_kernel"} <= shown.keys()
        torch.testing.assert_close(function(*tensors, **shown), function(*tensors), atol=0, rtol=0)
