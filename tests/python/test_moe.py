"""The mixture-of-experts layer against a float64 loop over its experts."""

import runpy
from pathlib import Path

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from torch_checks import activate, assert_same_with_gradients, leaves, normal  # noqa: E402

import verglas.torch as vt  # noqa: E402

F = torch.nn.functional
GPT_OSS = {"activation": "clamped_swiglu", "glu_layout": "interleaved", "limit": 1.5}


OPTIONS = [
    {},
    GPT_OSS,
    {"activation": "clamped_swiglu", "limit": 1.5, "lower_limit": -0.5},
    {"activation": "geglu"},
    {"activation": "geglu_erf"},
    {"activation": "situglu"},
    {"activation": "situglu", "cap": 1.5, "value_cap": 2},
    {"activation": "srelu"},
    {"activation": "srelu", "cap": 1.5},
]


def loop(indices, x, weights, gate_up, down, gate_up_bias=None, down_bias=None, **options):
    y = torch.zeros_like(x)
    for e in range(len(down)):
        tokens, j = torch.where(indices.to(x.device) == e)
        c = F.linear(x[tokens], gate_up[e], None if gate_up_bias is None else gate_up_bias[e])
        rows = F.linear(activate(c, **options), down[e], None if down_bias is None else down_bias[e])
        y = y.index_add(0, tokens, weights[tokens, j, None] * rows)
    return y


def layer(indices, x, weights, gate_up, down, gate_up_bias=None, down_bias=None, **options):
    return vt.moe(x, indices, weights, gate_up, down, gate_up_bias=gate_up_bias, down_bias=down_bias, **options)


def inputs_for(device, tokens=37, dtype=torch.float32, experts=5, hidden=48, intermediate=24, gated=True):
    """The indices, some out of range and none of expert 1; then x, the routing weights, and the experts' parameters."""
    columns = 2 * intermediate if gated else intermediate
    shapes = (experts, columns, hidden), (experts, hidden, intermediate), (experts, columns), (experts, hidden)
    x, weights, gate_up, down, *biases = normal(device, (tokens, hidden), (tokens, 3), *shapes)
    indices = torch.randint(-1, experts + 1, (tokens, 3), generator=torch.Generator().manual_seed(tokens))
    tensors = x, weights, gate_up * hidden**-0.5, down * intermediate**-0.5, *biases
    return torch.where(indices == 1, 0, indices).to(device), [t.to(dtype) for t in tensors]


def check(indices, tensors, engine=None, tolerance=1e-5, **options):
    assert_same_with_gradients(
        lambda *given: layer(indices, *given, engine=engine, **options),
        lambda *given: loop(indices, *given, **options),
        *tensors,
        tolerance=tolerance,
    )


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_outputs_and_gradients(device, engine, options):
    indices, tensors = inputs_for(device, gated=options.get("activation") != "srelu")
    for count in (4, 5, 6):  # With no bias, one and two.
        check(indices, tensors[:count], engine, **options)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 8e-3), (torch.float16, 1e-3)])
@pytest.mark.parametrize("tokens", [3, 700])
@pytest.mark.parametrize("transposed", [False, True])
def test_sixteen_bits_in_gpt_oss_layout(device, dtype, tolerance, tokens, transposed):
    indices, tensors = inputs_for(device, tokens, dtype, hidden=328, intermediate=136)
    if transposed:
        tensors[2:4] = [w.mT.contiguous().mT for w in tensors[2:4]]
    # Rounding a value across the limit changes its gradient by all of it, so here the limit is out of reach.
    check(indices.int(), tensors, None, tolerance, **GPT_OSS | {"limit": 20})


@pytest.mark.parametrize(("tokens", "index"), [(0, 0), (9, -1), (9, 5), (300, 4)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 8e-3)])
def test_no_tokens_and_one_index(device, tokens, index, dtype, tolerance):
    indices, tensors = inputs_for(device, tokens, dtype)
    check(torch.full_like(indices, index), tensors, None, tolerance)


@pytest.mark.parametrize("activation", ["swiglu", "geglu", "geglu_erf", "situglu", "srelu"])
def test_each_activation_on_the_fastest_engine(gpu, activation):
    engine = "hopper" if torch.cuda.get_device_capability() == (9, 0) else "cuda"
    indices, tensors = inputs_for(gpu, 300, torch.float16, hidden=128, intermediate=64, gated=activation != "srelu")
    check(indices, tensors, engine, 1e-3, activation=activation)


def test_garbage_that_no_choice_reaches_stays_out(device):
    indices, tensors = inputs_for(device, dtype=torch.bfloat16)
    indices[7] = -1
    spoilt = [x.clone() for x in tensors]
    spoilt[0][7] = spoilt[1][indices == 5] = torch.nan
    for x in spoilt[2:]:
        x[1] = torch.nan
    results = []
    for given in map(leaves, (tensors, spoilt)):
        y = layer(indices, *given)
        results.append([y, *torch.autograd.grad(y.sum(), given)])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_views(device):
    indices, tensors = inputs_for(device)
    views = [torch.stack([x, x], -1)[..., 1] for x in (indices, *tensors)]
    torch.testing.assert_close(layer(*views), layer(indices, *tensors))


@pytest.mark.parametrize("trained", range(6))
def test_each_gradient_alone_and_twice(device, trained):
    indices, tensors = inputs_for(device)
    all_leaves = leaves(tensors)
    expected = torch.autograd.grad(layer(indices, *all_leaves).sum(), all_leaves)[trained]
    total = layer(indices, *tensors[:trained], all_leaves[trained], *tensors[trained + 1 :]).sum()
    for retain in (True, False):
        assert torch.equal(torch.autograd.grad(total, all_leaves[trained], retain_graph=retain)[0], expected)


def test_backward_keeps_only_the_inputs_and_the_pre_activation():
    indices, tensors = inputs_for("cpu")
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        layer(indices, *leaves(tensors))
    given = {x.data_ptr() for x in (indices, *tensors)}
    assert [x.shape for x in saved if x.data_ptr() not in given] == [(indices.numel(), tensors[2].shape[1])]


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8", "fp8_block"])
@pytest.mark.parametrize("tokens", [4, 900])
def test_block_scaled_weights(device, format, tokens):
    indices, (x, weights, *experts) = inputs_for(device, tokens, torch.bfloat16, 3, hidden=320, intermediate=192)
    quantized = [vt.quantize(w, format) for w in experts[:2]]
    values = [vt.dequantize(w, torch.float32).cpu().double() for w in quantized]
    assert_same_with_gradients(
        lambda x, weights, *biases: layer(indices, x, weights, *quantized, *biases),
        lambda x, weights, *biases: loop(indices, x, weights, *values, *biases),
        x,
        weights,
        *experts[2:],
        # E4M3 activations err by 0.026, twice over.
        tolerance=0.05 if format == "fp8_block" else 8e-3,
    )


def test_the_nvfp4_example_learns(device):
    losses = runpy.run_path(Path(__file__).parents[2] / "examples/nvfp4_training.py")["train"](device)
    assert losses[-1] < losses[0] / 20


def test_autocast(device):
    indices, tensors = inputs_for(device)
    with torch.autocast(device, torch.bfloat16):
        assert layer(indices, *tensors).dtype == torch.bfloat16
        check(indices, tensors, tolerance=0.01)


def test_compiles_once(device, compile_once):
    compiled = compile_once(layer)
    for tokens in (7, 11, 30):
        indices, tensors = inputs_for(device, tokens)
        assert_same_with_gradients(
            lambda *given, indices=indices: compiled(indices, *given),
            lambda *given, indices=indices: loop(indices, *given),
            *tensors,
        )


@pytest.mark.parametrize(
    ("position", "change", "error", "message"),
    [
        (0, lambda x: x.float(), TypeError, "moe: topk_indices has dtype float32"),
        (1, lambda x: x[None], ValueError, r"moe: x has shape \[1, ?37, ?48\], but it must be \[T,H\]"),
        (1, lambda x: x[1:], ValueError, "topk_indices has 37 tokens, but x has 36"),
        (2, lambda x: x[:, 1:], ValueError, "topk_weights has shape"),
        (3, lambda x: x.half(), TypeError, "gate_up has dtype float16, but it must have x's"),
        (3, lambda x: x[:, 2:], ValueError, "gate_up has 46 rows for each expert"),
        (4, lambda x: x.mT, ValueError, "down has shape .* with x's H = 48"),
        (4, lambda x: x[1:], ValueError, "down has 4 experts, but gate_up has 5"),
        (6, lambda x: x[:, 1:], ValueError, "down_bias has shape"),
    ],
)
def test_bad_input_is_named(position, change, error, message):
    indices, tensors = inputs_for("cpu")
    arguments = [indices, *tensors]
    arguments[position] = change(arguments[position])
    with pytest.raises(error, match=message):
        layer(*arguments)


def test_a_limit_needs_the_activation_that_clamps():
    indices, tensors = inputs_for("cpu")
    with pytest.raises(ValueError, match="limit is given, but it needs the activation clamped_swiglu"):
        layer(indices, *tensors, limit=7)


@pytest.mark.parametrize("tokens", [2, 37])
def test_out_receives_the_result(tokens, device):
    indices, tensors = inputs_for(device, tokens, torch.bfloat16)
    x, expected = tensors[0], layer(indices, *tensors)
    for out in (torch.empty_like(x), torch.empty_like(x), x.new_empty(tokens, 96)[:, ::2]):
        assert layer(indices, *tensors, out=out) is out
        assert torch.equal(out, expected)
    with pytest.raises(ValueError, match=r"shape|out is"):
        layer(indices, *tensors, out=x.new_empty(tokens, 32))
    with pytest.raises(ValueError, match="overlap"):
        layer(indices, *tensors, out=x)
    with pytest.raises(ValueError, match="a call with out has none"):
        layer(indices, *leaves(tensors), out=torch.empty_like(x))
