import pytest

torch = pytest.importorskip("torch")

from torch_checks import activate, opcheck  # noqa: E402

import verglas  # noqa: E402
import verglas.torch as vt  # noqa: E402
from verglas.torch import _matmul_operators as operators  # noqa: E402
from verglas.torch._runtime import run_op, runtime  # noqa: E402

ENDS = [0, 37, 37, 90]
ROWS, N, K = 96, 128, 64


def error(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm()).item()


def linear(x, w, prob=1, alpha=None, row_scale=1, bias=None, bias_scale=1):
    def column(factor):
        return factor[:, None] if isinstance(factor, torch.Tensor) else factor

    experts = torch.searchsorted(torch.tensor(ENDS), torch.arange(ROWS), right=True).to(x.device)
    live, experts = experts < len(ENDS), experts % len(ENDS)
    y = torch.einsum("mk,mnk->mn", x, w[experts]) * column(row_scale) * column(1 if alpha is None else alpha[experts])
    return column(live * prob) * (y if bias is None else y + column(bias_scale) * bias[experts])


def make(device, dtype, *factors):
    torch.manual_seed(0)
    shapes = {"x": (ROWS, K), "w": (len(ENDS), N, K), "alpha": (len(ENDS),), "bias": (len(ENDS), N)}
    tensors = {
        name: torch.randn(shapes.get(name, (ROWS,)), device=device, dtype=dtype) for name in ("x", "w", *factors)
    }
    return tensors, torch.tensor(ENDS, device=device, dtype=torch.int32)


def compare_with_float64(ours, theirs, tensors, bound):
    wide = {name: x.double().requires_grad_() for name, x in tensors.items()}
    for name in tensors.keys() - {"w", "alpha", "bias"}:
        tensors[name][ENDS[-1] :] = torch.nan
    y, expected = ours(**{name: x.requires_grad_() for name, x in tensors.items()}), theirs(**wide)
    assert error(y, expected) < bound
    dy = torch.randn_like(y)
    expected.backward(dy.double())
    dy[ENDS[-1] :] = torch.nan
    y.backward(dy)
    for name, x in tensors.items():
        assert error(x.grad, wide[name].grad) < 2 * bound, name


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 2e-6), (torch.bfloat16, 4e-3), (torch.float16, 5e-4)])
@pytest.mark.parametrize("factors", [(), ("prob",), ("prob", "alpha", "row_scale", "bias", "bias_scale")])
def test_product_and_gradients(device, dtype, bound, factors):
    tensors, offsets = make(device, dtype, *factors)
    compare_with_float64(lambda **given: vt.grouped_matmul(**given, offsets=offsets), linear, tensors, bound)


FACTORS = ("prob", "alpha", "row_scale", "bias", "bias_scale")


@pytest.mark.parametrize(
    "asked", [("x", "prob"), ("x", *FACTORS), ("x", "bias_scale"), *((name,) for name in ("x", "w", *FACTORS))]
)
def test_only_the_gradients_that_are_asked_for_are_computed(device, asked, monkeypatch):
    tensors, offsets = make(device, torch.float32, *FACTORS)
    tensors["prob"][::3] = 0
    wide = {name: x.double().requires_grad_() for name, x in tensors.items()}
    inputs = [tensors[name].requires_grad_() for name in asked]
    y = vt.grouped_matmul(**tensors, offsets=offsets)
    dy, calls = torch.randn_like(y), []
    monkeypatch.setattr(operators, "run_op", lambda *given: calls.append(run_op(*given)) or calls[-1])
    expected = torch.autograd.grad(linear(**wide), [wide[name] for name in asked], dy.double())
    for name, actual, wanted in zip(asked, torch.autograd.grad(y, inputs, dy), expected, strict=True):
        assert error(actual, wanted) < 4e-6, name
    assert [set(results) for results in calls] == [{f"d_{name}" for name in asked}]


@pytest.mark.parametrize("factors", [FACTORS, ("bias",), ("prob", "row_scale")])
@pytest.mark.parametrize("weights", [lambda w: w, list], ids=["stacked", "list"])
def test_second_derivatives_through_the_factors(device, factors, weights):
    tensors, offsets = make(device, torch.float32, *factors)

    def penalty_gradients(function, given):
        inputs = [x.requires_grad_() for x in given.values()]
        first = torch.autograd.grad(function(**given).square().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in first), inputs)

    expected = penalty_gradients(linear, {name: x.double() for name, x in tensors.items()})
    actual = penalty_gradients(lambda w, **given: vt.grouped_matmul(**given, w=weights(w), offsets=offsets), tensors)
    for name, got, wanted in zip(tensors, actual, expected, strict=True):
        assert error(got, wanted) < 1e-5, name


@pytest.mark.parametrize("trained", ["x", "w"])
def test_a_second_derivative_through_an_activation_is_refused(trained):
    tensors, offsets = make("cpu", torch.float32)
    leaf = tensors[trained].requires_grad_()
    (first,) = torch.autograd.grad(vt.grouped_matmul_glu(**tensors, offsets=offsets).sum(), leaf, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        (first.square().sum() + leaf.sum()).backward()


def test_a_pinned_engine_computes_every_gradient(gpu):
    if not any(engine.name == "hopper" and engine.available for engine in verglas.engines()):
        pytest.skip("the hopper engine cannot run here")
    tensors, offsets = make(gpu, torch.bfloat16, *FACTORS)
    compare_with_float64(lambda **x: vt.grouped_matmul(**x, offsets=offsets, engine="hopper"), linear, tensors, 4e-3)

    tensors, offsets = make(gpu, torch.float16, "row_scale")
    y = vt.grouped_matmul(**tensors | {"w": tensors["w"].clone().requires_grad_()}, offsets=offsets, engine="hopper")
    with pytest.raises(verglas.NotSupported, match="no float32 operands"):
        y.sum().backward()
    engines = ["hopper", "cuda"]
    compare_with_float64(lambda **x: vt.grouped_matmul(**x, offsets=offsets, engine=engines), linear, tensors, 5e-4)


def test_backward_is_given_the_list_of_engines(monkeypatch):
    tensors, offsets = make("cpu", torch.float32)
    y = vt.grouped_matmul(tensors["x"].requires_grad_(), tensors["w"], offsets, engine=["hopper", "reference"])
    engines = []
    monkeypatch.setattr(operators, "run_op", lambda *given: engines.append(given[3]) or run_op(*given))
    y.sum().backward()
    assert engines == ["hopper, reference"]


@pytest.mark.parametrize("format", ["nvfp4", "mxfp8", "fp8_block"])
def test_dgrad_and_wgrad_multiply_operands_in_their_formats(device, format):
    tensors, offsets = make(device, torch.bfloat16)
    x, w, dy = tensors["x"], tensors["w"], torch.randn(ROWS, N, device=device, dtype=torch.bfloat16)
    dy[ENDS[-1] :] = 0
    results = operators.backward(d_y=dy, x=x, w=w, offsets=offsets, compute_format=format)

    def values(q):
        return vt.dequantize(q, torch.float32).double()

    assert error(results["d_x"], linear(values(vt.quantize(dy, format)), values(vt.quantize(w.mT, format)))) < 2.5e-3
    (a, ends), (b, _) = (vt.quantize_tokens(t, offsets, format) for t in (dy, x))
    pairs = zip(*(values(q).tensor_split(ends.tolist())[:-1] for q in (a, b)), strict=True)
    assert error(results["d_w"], torch.stack([left.T @ right for left, right in pairs])) < 2.5e-3


def test_the_operators_pass_pytorchs_checks(device):
    tensors, offsets = make(device, torch.bfloat16, *FACTORS)
    x, w, dy = tensors["x"], tensors["w"], torch.randn(ROWS, N, device=device, dtype=torch.bfloat16)
    q = vt.quantize(x, "nvfp4")
    quantized = {"x": q.data.view(torch.uint8), "x_scales": q.scales.view(torch.uint8), "x_format": "nvfp4"}
    asked = {f"output_d_{name}": True for name in FACTORS}
    opcheck(operators.backward, d_y=dy.float(), **tensors, offsets=offsets, **asked)
    opcheck(operators.backward, d_y=dy, **quantized, w_list=[expert.clone() for expert in w], offsets=offsets)
    opcheck(operators.chain, x=x, w=w, offsets=offsets, activation="swiglu", output_c=True)
    glu = {"activation": "swiglu", "d_y": dy[:, : N // 2].clone(), "c": dy}
    opcheck(operators.backward, **glu, x=x, w=w, offsets=offsets, prob=tensors["prob"], output_d_prob=True)
    opcheck(operators.wgrad, dy=dy, x=x, offsets=offsets)
    opcheck(operators.wgrad, dy=dy, x=x, offsets=offsets, accumulator=w, overwrite=True)


@pytest.mark.parametrize("activation", ["swiglu", "clamped_swiglu", "geglu", "geglu_erf", "situglu", "srelu"])
@pytest.mark.parametrize("layout", ["halves", "interleaved32", "interleaved"])
@pytest.mark.parametrize("engine", [None, "reference"])
def test_glu_and_gradients(device, activation, layout, engine):
    tensors, offsets = make("cpu" if engine else device, torch.float32, "prob", "alpha", "bias")
    compare_with_float64(
        lambda **given: vt.grouped_matmul_glu(
            **given, offsets=offsets, activation=activation, glu_layout=layout, engine=engine
        ),
        lambda prob, **given: prob[:, None] * activate(linear(**given), activation, layout),
        tensors,
        5e-6,
    )


def test_alpha_scales_the_weight_gradient_before_it_is_rounded(device):
    x = torch.full((14, 16), 100.0, dtype=torch.float16, device=device)
    w = torch.zeros(3, 8, 16, dtype=torch.float16, device=device, requires_grad=True)
    offsets, alpha = torch.tensor([5, 5, 14], device=device), torch.tensor([1e-3, torch.nan, 1e-3], device=device)
    y = vt.grouped_matmul(x, w, offsets, alpha=alpha)
    y.backward(torch.full_like(y, 256))
    torch.testing.assert_close(w.grad, w.new_tensor([128, 0, 230.4])[:, None, None].expand_as(w))


@pytest.mark.parametrize(("prob", "gradient", "value"), [(0.01, 1e-5, 1e3), (30, 3e3, 1e-3)])
def test_prob_times_a_gradient_beyond_float16_reaches_the_weight_gradient(prob, gradient, value, device):
    x = torch.full((4, 16), value, dtype=torch.float16, device=device)
    w = torch.zeros(1, 8, 16, dtype=torch.float16, device=device, requires_grad=True)
    y = vt.grouped_matmul(x, w, torch.tensor([4], device=device), prob=torch.full((4,), float(prob), device=device))
    dy = torch.full_like(y, gradient)
    y.backward(dy)
    expected = prob * dy.double().T @ x.double()
    # A gradient of 1e-5 is itself subnormal, with 8 bits.
    torch.testing.assert_close(w.grad[0].double(), expected, rtol=5e-3, atol=0)


@pytest.mark.parametrize(("scale", "value"), [(2.0**17, 2.0**-10), (2.0**-26, 2.0**10)])
def test_a_row_scale_beyond_float16_reaches_the_weight_gradient(scale, value, device):
    x = torch.full((4, 16), value, dtype=torch.float16, device=device)
    w = torch.zeros(1, 8, 16, dtype=torch.float16, device=device, requires_grad=True)
    offsets, scales = torch.tensor([4], device=device), torch.full((4,), scale, device=device)
    bias = torch.zeros(1, 8, device=device, requires_grad=True)
    y = vt.grouped_matmul(x, w, offsets, row_scale=scales, bias=bias, bias_scale=scales)
    y.backward(torch.ones_like(y))
    assert w.grad.unique().tolist() == [4 * scale * value]
    assert bias.grad.unique().tolist() == [4 * scale]


@pytest.mark.parametrize("format", ["fp8_block", "mxfp8", "nvfp4"])
def test_quantised_weights_held_as_parameters_get_no_gradient(format, device):
    tensors, offsets = make(device, torch.bfloat16)
    q = vt.quantize(tensors.pop("w"), format)
    w = vt.QuantizedTensor(torch.nn.Parameter(q.data), torch.nn.Parameter(q.scales), format, q.norm)
    values = vt.dequantize(w, torch.float32).double()
    compare_with_float64(lambda x: vt.grouped_matmul(x, w, offsets), lambda x: linear(x, values), tensors, 3e-3)
    assert (values.requires_grad, w.data.grad, w.scales.grad) == (False, None, None)


def test_gradients_pass_through_hadamard(device):
    tensors, offsets = make(device, torch.bfloat16)
    signs = torch.randn(32, device=device)
    matrix = vt.hadamard(torch.eye(N // 2, device=device), 32, signs=signs).double()
    compare_with_float64(
        lambda **given: vt.grouped_matmul_glu(**given, offsets=offsets, hadamard=32, signs=signs),
        lambda **given: activate(linear(**given)) @ matrix,
        tensors,
        5e-3,
    )


def test_the_activation_alone_gives_the_gradient_of_prob(device):
    tensors, offsets = make(device, torch.float32, "prob")
    prob = tensors["prob"].requires_grad_()
    (d_prob,) = torch.autograd.grad(vt.grouped_matmul_glu(**tensors, offsets=offsets).sum(), prob)
    assert error(d_prob, activate(linear(tensors["x"].double(), tensors["w"].double())).sum(1)) < 5e-3


def test_a_new_number_of_rows_skips_python_in_both_passes(device):
    tensors, offsets = make(device, torch.bfloat16, "prob")
    signs = torch.randn(32, device=device)

    def step(rows):
        leaves = {name: (x if name == "w" else x[:rows]).clone().requires_grad_() for name, x in tensors.items()}
        y = vt.grouped_matmul_glu(**leaves, offsets=offsets, hadamard=32, signs=signs)
        return y, torch.autograd.grad(y, list(leaves.values()), y.detach())

    step(ROWS), step(ROWS)
    before = runtime.lookups
    results = step(ROWS - 3)
    assert runtime.lookups == before
    with torch.device("cpu"):  # A mode, which takes the dispatcher's path.
        torch.testing.assert_close(results, step(ROWS - 3), atol=0, rtol=0)


def test_second_derivatives_of_the_product(device):
    tensors, offsets = make(device, torch.float32)

    def penalty_gradient(function, x, w):
        (dw,) = torch.autograd.grad(
            function(x.requires_grad_(), w.requires_grad_()).square().sum(), w, create_graph=True
        )
        return torch.autograd.grad(dw.square().sum(), x)[0]

    expected = penalty_gradient(linear, tensors["x"].double(), tensors["w"].double())
    assert error(penalty_gradient(lambda x, w: vt.grouped_matmul(x, w, offsets), **tensors), expected) < 1e-5


@pytest.mark.parametrize("format", [None, "nvfp4", "mxfp8", "fp8_block"])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("copies", [1, 128])
def test_separately_allocated_experts(device, format, transposed, copies):
    tensors, offsets = make(device, torch.bfloat16)
    x, offsets = tensors["x"].repeat_interleave(copies, 0), offsets * copies
    w = tensors["w"].mT.contiguous().mT if transposed else tensors["w"]
    if format is None:
        experts = [expert.clone() for expert in w]
    else:
        x, w = vt.quantize(x, format), vt.quantize(w, format)
        norms = [None] * len(ENDS) if w.norm is None else w.norm
        data = w.data.view(torch.uint8)  # PyTorch 2.8 cannot copy 4-bit tensors.
        experts = [vt.QuantizedTensor(data[e].clone(), w.scales[e].clone(), format, norms[e]) for e in range(len(ENDS))]
    assert torch.equal(vt.grouped_matmul_glu(x, experts, offsets), vt.grouped_matmul_glu(x, w, offsets))


def test_each_separate_expert_gets_its_gradient(device):
    tensors, offsets = make(device, torch.bfloat16)
    x, w = tensors["x"].requires_grad_(), tensors["w"].requires_grad_()
    experts = [expert.detach().clone().requires_grad_() for expert in w]
    dx, *dw = torch.autograd.grad(vt.grouped_matmul(x, experts, offsets).sum(), (x, *experts))
    torch.testing.assert_close(
        (dx, torch.stack(dw)), torch.autograd.grad(vt.grouped_matmul(x, w, offsets).sum(), (x, w))
    )


@pytest.mark.parametrize("format", ["nvfp4", "fp8_block"])
@pytest.mark.parametrize("separate", [False, True])
def test_the_input_has_a_gradient_through_quantised_weights(device, format, separate):
    tensors, offsets = make(device, torch.bfloat16)
    w = vt.quantize(tensors.pop("w"), format)
    values = vt.dequantize(w, torch.float32).double()
    if separate:
        norms = [None] * len(ENDS) if w.norm is None else w.norm
        w = [vt.QuantizedTensor(w.data[e], w.scales[e], format, norms[e]) for e in range(len(ENDS))]
    compare_with_float64(lambda x: vt.grouped_matmul(x, w, offsets), lambda x: linear(x, values), tensors, 3e-3)


@pytest.mark.parametrize(("format", "norm"), [("nvfp4", None), ("nvfp4_e5m3", 30.0), ("fp8_block", None)])
def test_a_quantised_result_is_the_quantised_float_result(device, format, norm):
    tensors, offsets = make(device, torch.bfloat16, "prob")
    tensors["x"].requires_grad_()
    fused = vt.grouped_matmul_glu(**tensors, offsets=offsets, hadamard=16, out_format=format, norm=norm)
    apart = vt.quantize(vt.grouped_matmul_glu(**tensors, offsets=offsets, hadamard=16), format, norm=norm)
    assert torch.equal(vt.dequantize(fused, torch.float32), vt.dequantize(apart, torch.float32))
    assert not fused.scales.requires_grad


def test_wgrad_writes_or_adds_to_out(device):
    tensors, offsets = make(device, torch.bfloat16)
    x, out = tensors["x"], torch.full((len(ENDS), K, K), torch.nan, device=device)
    once = vt.grouped_matmul_wgrad(x, x, offsets, out_dtype=torch.float32)
    assert vt.grouped_matmul_wgrad(x, x, offsets, out=out) is out
    version = out._version
    assert torch.equal(vt.grouped_matmul_wgrad(x, x, offsets, out=out, accumulate=True), 2 * once)
    assert out._version > version


def test_wgrad_has_gradients(device):
    tensors, offsets = make(device, torch.float32)
    x, dy = tensors["x"].requires_grad_(), torch.randn(ROWS, N, device=device, requires_grad=True)
    actual = torch.autograd.grad(vt.grouped_matmul_wgrad(dy, x, offsets), (dy, x), tensors["w"])
    expected = torch.autograd.grad((linear(x.double(), tensors["w"].double()) * dy).sum(), (dy, x))
    assert all(error(got, wanted) < 2e-6 for got, wanted in zip(actual, expected, strict=True))


def test_wgrad_into_out_compiles(device):
    tensors, offsets = make(device, torch.float32)
    x, out = tensors["x"], torch.full((len(ENDS), K, K), torch.nan, device=device)

    def twice(x, out):
        vt.grouped_matmul_wgrad(x, x, offsets, out=out)
        vt.grouped_matmul_wgrad(x, x, offsets, out=out, accumulate=True)

    torch.compile(twice, backend="aot_eager", fullgraph=True)(x, out)
    assert torch.equal(out, 2 * vt.grouped_matmul_wgrad(x, x, offsets))


def test_autocast(device):
    tensors, offsets = make(device, torch.float32, "bias")
    with torch.autocast(device, torch.bfloat16):
        y = vt.grouped_matmul_glu(**{name: x.requires_grad_() for name, x in tensors.items()}, offsets=offsets)
    y.sum().backward()
    assert (y.dtype, tensors["w"].grad.dtype) == (torch.bfloat16, torch.float32)


@torch._dynamo.config.patch(error_on_recompile=True)
def test_compiles_to_one_graph_for_any_sizes(device):
    torch.compiler.reset()

    def layer(x, w, offsets, prob):
        q, padded = vt.quantize_tokens(x, offsets, "mxfp8", hadamard=16)
        fused = vt.grouped_matmul(
            vt.quantize(x, "nvfp4"), vt.quantize(w, "mxfp4"), offsets, out_format="nvfp4", norm=2.0
        )
        return (
            vt.grouped_matmul_glu(x, w, offsets, prob=prob),
            vt.grouped_matmul_wgrad(q, q, padded),
            vt.dequantize(fused, x.dtype),
        )

    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for experts in (2, 3, 7):
        rows = 41 * experts
        x, w, prob = (
            torch.randn(shape, device=device, requires_grad=True) for shape in ((rows, K), (experts, N, K), (rows,))
        )
        offsets = torch.arange(1, experts + 1, device=device) * 40
        results = [function(x, w, offsets, prob) for function in (compiled, layer)]
        torch.testing.assert_close(*results, rtol=0, atol=0)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (x, w, prob)) for y, _, _ in results), rtol=0, atol=0)


def test_a_captured_call_follows_new_offsets(gpu):
    tensors, offsets = make(gpu, torch.bfloat16)
    x, experts = tensors["x"], [expert.clone() for expert in tensors["w"]]
    vt.grouped_matmul_glu(x, experts, offsets)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = vt.grouped_matmul_glu(x, experts, offsets)
    offsets.copy_(torch.tensor([1, 1, 70, 96]))
    graph.replay()
    assert torch.equal(y, vt.grouped_matmul_glu(x, tensors["w"], offsets))


X, W, OFFSETS = torch.zeros(4, 32), torch.zeros(2, 6, 32), torch.tensor([1, 4])


@pytest.mark.parametrize(
    ("call", "exception", "message"),
    [
        (lambda: vt.grouped_matmul(X[:, :16], W, OFFSETS), ValueError, "w has K = 32, but x has K = 16"),
        (lambda: vt.grouped_matmul(X, W[:1], OFFSETS), ValueError, "w has 1 experts, but offsets has 2"),
        (lambda: vt.grouped_matmul(X, W.half(), OFFSETS), TypeError, "w has dtype float16"),
        (lambda: vt.grouped_matmul(X, W, OFFSETS.flip(0)), ValueError, r"offsets\[1\] is 1, but offsets must not fall"),
        (
            lambda: vt.grouped_matmul(X, W, OFFSETS.repeat(513)),
            ValueError,
            "experts is 1026, but it must be from 1 to 1024",
        ),
        (lambda: vt.grouped_matmul(X, W, OFFSETS, bias_scale=X[:, 0]), ValueError, "without a bias"),
        (lambda: vt.grouped_matmul(X, W, OFFSETS, norm=1.0), ValueError, "without out_format"),
        (lambda: vt.grouped_matmul(X, W, OFFSETS, scale_layout="swizzled"), ValueError, "scale_layout must not"),
        (lambda: vt.grouped_matmul(X, [W[0], W[1, :3]], OFFSETS), ValueError, r"w\[1\] differs from w\[0\]"),
        (lambda: vt.grouped_matmul(X, [], OFFSETS), ValueError, "at least one expert"),
        (lambda: vt.grouped_matmul_glu(X, W, OFFSETS, glu_layout="interleaved32"), ValueError, "multiple of 64"),
        (lambda: vt.grouped_matmul_glu(X, W, OFFSETS, activation="relu"), ValueError, "one of swiglu"),
        (lambda: vt.grouped_matmul_glu(X, W, OFFSETS, limit=7), ValueError, "limit is given, but it needs .* clamped"),
        (lambda: vt.grouped_matmul_glu(X, W, OFFSETS, offset=1), ValueError, "offset is given"),
        (lambda: vt.grouped_matmul_glu(X, W, OFFSETS, activation="geglu", slope=1), ValueError, "slope is given"),
        (lambda: vt.grouped_matmul_glu(X, W, OFFSETS, cap=1), ValueError, "cap is given, but it needs"),
        (
            lambda: vt.grouped_matmul_glu(X, W, OFFSETS, activation="srelu", value_cap=1),
            ValueError,
            "value_cap is given",
        ),
        (lambda: vt.grouped_matmul_glu(X, W, OFFSETS, activation="situglu", cap=0), ValueError, "cap is 0, but"),
        (
            lambda: vt.grouped_matmul_glu(X, W, OFFSETS, activation="clamped_swiglu", lower_limit=8),
            ValueError,
            "below limit",
        ),
        (lambda: vt.grouped_matmul_wgrad(vt.quantize(X, "mxfp8"), X, OFFSETS), ValueError, "quantised along features"),
        (lambda: vt.grouped_matmul_wgrad(X, X, OFFSETS, accumulate=True), ValueError, "needs out"),
        (lambda: vt.grouped_matmul_wgrad(X[:, :6], X, OFFSETS, out=W.half(), accumulate=True), TypeError, "float32"),
        (lambda: vt.grouped_matmul_wgrad(X[:, :6], W[0, :4], OFFSETS, out=W), ValueError, "must not overlap"),
    ],
)
def test_bad_input_is_named(call, exception, message):
    with pytest.raises(exception, match=message):
        call()
