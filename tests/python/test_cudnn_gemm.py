"""cuDNN Frontend's grouped GEMM wrappers, against their equations in float64."""

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from cudnn_layouts import FP4, RECIPES, decode, decode_by_expert, from_view, random_matrix, spans, to_view  # noqa: E402
from torch.nn.functional import silu  # noqa: E402

from verglas.compat import cudnn  # noqa: E402

M, K, N, OFFSETS = 768, 192, 512, torch.tensor([256, 256, 768], dtype=torch.int32)
EXPERT = torch.tensor([0] * 256 + [2] * 512)
HADAMARD = torch.tensor([[(-1) ** (i & j).bit_count() / 4 for j in range(16)] for i in range(16)]).double()
# The rounding of each kind of result.
BF16, FP8, E2M1 = 0.006, 0.035, 0.12


def error(actual, expected):
    return float((actual.cpu().double().reshape(expected.shape) - expected).norm() / expected.norm())


class Problem:
    """The arguments that the wrappers share, and A B' for each row's expert."""

    def __init__(self, name, device, form="dense"):
        torch.manual_seed(0)
        recipe = self.recipe = RECIPES.get(name)
        self.alpha, self.prob = torch.tensor([0.5, 1, 0.75]), torch.rand(M)
        if recipe is None:
            a, b = (0.3 * torch.randn(shape).bfloat16() for shape in ((M, K), (3, N, K)))
            values, x = [a.double(), *b.double()], {"a_tensor": a, "b_tensor": b, "sfa_tensor": None}
        else:
            matrices = [random_matrix(recipe, rows, K) for rows in (M, N, N, N)]
            values = [decode(recipe, *matrix) for matrix in matrices]
            (a, sfa), (b, sfb) = matrices[0], map(torch.stack, zip(*matrices[1:], strict=True))
            x = {"a_tensor": a.view(recipe.data), "b_tensor": b.view(recipe.data), **recipe.arguments()}
            x |= {"sfa_tensor": sfa.view(recipe.scales), "sfb_tensor": sfb.view(recipe.scales)}
        self.product = torch.cat([values[0][i:j] @ w.T for (i, j), w in zip(spans(OFFSETS), values[1:], strict=True)])
        x |= {"padded_offsets": OFFSETS, "alpha_tensor": self.alpha, "prob_tensor": self.prob}
        x = self.owned = {key: t.to(device) if torch.is_tensor(t) else t for key, t in x.items()}
        self.arguments = x | getattr(self, form)(x)

    def dense(self, x):
        return {}

    def legacy(self, x):
        changed = {"a_tensor": x["a_tensor"][..., None], "b_tensor": x["b_tensor"].permute(1, 2, 0)}
        if self.recipe is not None:
            changed |= {"sfa_tensor": to_view(x["sfa_tensor"], 1, M), "sfb_tensor": to_view(x["sfb_tensor"], 3, N)}
        return changed | {"prob_tensor": x["prob_tensor"].view(-1, 1, 1)}

    def n_major(self, x):
        return {"b_tensor": x["b_tensor"].mT.contiguous(), "b_major": "n"}

    def pointers(self, x):
        changed = {"n": N, "b_dtype": x["b_tensor"].dtype}
        for name in ("b", "sfb") if self.recipe else ("b",):
            whole = x[f"{name}_tensor"]
            addresses = [whole.data_ptr() + e * whole.nbytes // 3 for e in range(3)]
            changed |= {f"{name}_tensor": None, f"{name}_ptrs": torch.tensor(addresses, device=whole.device)}
        return changed

    @property
    def c(self):
        return self.alpha[EXPERT, None] * self.product


def halves(c, layout="interleaved_32"):
    return c.chunk(2, 1) if layout == "gate_then_up" else [x.flatten(1) for x in c.view(M, -1, 2, 32).unbind(2)]


def swiglu(gate, up):
    return silu(gate) * up


def geglu(gate, up, limit=7, slope=1.702, offset=1, floor=None):
    gate = gate.clamp(max=limit)
    return (up.clamp(floor or -limit, limit) + offset) * gate * (slope * gate).sigmoid()


def cap(x, bound):
    return x if bound is None else bound * (x / bound).tanh()


def situglu(gate, up):
    return cap(gate, 1.5) * gate.sigmoid() * cap(up, 2)


SITU = {"situ_beta1": 1.5, "situ_beta2": 2}


def amax(x):
    return torch.stack([x[:256].abs().max(), x[256:].abs().max()])


@pytest.mark.parametrize("form", ["dense", "legacy", "pointers"])
@pytest.mark.parametrize("name", RECIPES)
def test_quant_in_each_format_and_form(name, form, device):
    p = Problem(name, device, form)
    d, d_col, largest, *scales = cudnn.grouped_gemm_quant_wrapper_sm100(**p.arguments)
    wanted = p.prob[:, None] * p.c
    assert d.shape == ((M, N, 1) if form == "legacy" else (M, N))
    assert error(d, wanted) < BF16
    assert error(largest[::2], amax(wanted)) < BF16
    assert (d_col, largest[1].item(), scales) == (None, -torch.inf, [None, None])


def test_with_a_bias_prob_scales_only_the_bias(device):
    p, bias, rows = Problem("mxfp8", device, "n_major"), torch.randn(3, N), torch.rand(M)
    out = torch.empty(M, N, dtype=torch.bfloat16, device=device)
    extra = {"bias_tensor": bias.T.to(device), "row_scale_tensor": rows.to(device), "d_tensor": out}
    assert cudnn.grouped_gemm_quant_wrapper_sm100(**p.arguments, **extra)[0] is out
    assert error(out, rows[:, None] * p.c + p.prob[:, None] * bias[EXPERT]) < BF16


@pytest.mark.parametrize("by_expert", [False, True])
def test_fp8_results_along_rows_and_columns(by_expert, device):
    p = Problem("mxfp8", device, "legacy")
    options = {"d_dtype": p.recipe.data, "norm_const_tensor": torch.tensor([3.0], device=device)}
    out = cudnn.grouped_gemm_glu_wrapper_sm100(**p.arguments, **options, discrete_col_sfd=by_expert)
    wanted = 3 * p.prob[:, None] * swiglu(*halves(p.c))
    assert error(decode(p.recipe, out["d_tensor"][..., 0], from_view(out["sfd_row_tensor"])), wanted) < FP8
    columns = p.recipe, out["d_col_tensor"][..., 0].T, from_view(out["sfd_col_tensor"])
    assert error(decode_by_expert(*columns, OFFSETS) if by_expert else decode(*columns), wanted.T) < FP8
    assert out["d_col_tensor"].stride() == (N // 2, 1, M * N // 2)


@pytest.mark.parametrize(("form", "layout"), [("legacy", "interleaved_32"), ("pointers", "gate_then_up")])
def test_glu_of_bfloat16_with_its_own_constants(form, layout, device):
    p = Problem("bf16", device, form)
    constants = {"glu_clamp_max": 1, "glu_clamp_min": -0.5, "geglu_alpha": 1.5, "linear_offset": 0.5}
    out = cudnn.grouped_gemm_glu_wrapper_sm100(**p.arguments, act_func="geglu", glu_layout=layout, **constants)
    assert out["c_tensor"] is None
    assert error(out["d_tensor"], p.prob[:, None] * geglu(*halves(p.c, layout), 1, 1.5, 0.5, -0.5)) < BF16


@pytest.mark.parametrize("with_bias", [False, True])
@pytest.mark.parametrize("form", ["legacy", "pointers"])
def test_the_plain_gemm_writes_the_callers_buffers(form, with_bias, device):
    p, bias = Problem("bf16", device, form), torch.randn(3, N)
    given = {name: x for name, x in p.arguments.items() if name != "sfa_tensor"}
    given["bias_tensor"] = bias.T.to(device) if with_bias else None
    wanted = p.c + p.prob[:, None] * bias[EXPERT] if with_bias else p.prob[:, None] * p.c
    d, c = cudnn.grouped_gemm_wrapper_sm90(**given)
    assert c is None
    assert error(d, wanted) < BF16
    buffers = {"d_tensor": torch.zeros_like(d), "c_tensor": torch.zeros_like(d).float()}
    out = cudnn.grouped_gemm_wrapper_sm100(**given, **buffers, generate_c=True, c_dtype=torch.float32)
    assert all(out[name] is x for name, x in buffers.items())
    assert error(out[0], wanted) < BF16
    assert error(out[1], wanted if with_bias else p.c) < 1e-5


@pytest.mark.parametrize(
    ("wrapper", "form", "options", "activation"),
    [
        ("grouped_gemm_swiglu", "dense", {}, swiglu),
        ("discrete_grouped_gemm_swiglu", "pointers", {"act_func": "geglu"}, geglu),
        ("grouped_gemm_glu", "dense", {"act_func": "situglu", **SITU}, situglu),
        ("grouped_gemm_glu_hadamard", "dense", {"act_func": "situglu", **SITU}, situglu),
    ],
)
def test_each_gated_wrapper(wrapper, form, options, activation, device):
    p = Problem("nvfp4", device, form)
    given = {name: x for name, x in p.arguments.items() if x is not None}
    out = getattr(cudnn, f"{wrapper}_wrapper_sm100")(**given, **options)
    wanted = p.prob[:, None] * activation(*halves(p.c))
    assert max(error(out[0], p.c), error(out[1], wanted), error(out["amax_tensor"][::2], amax(wanted))) < BF16


@pytest.mark.parametrize("bound", [None, 0.5])
def test_srelu_reads_the_product_but_beside_a_transform_reads_c(bound, device):
    p, bias = Problem("mxfp8", device), torch.randn(3, N)
    given = p.arguments | {"bias_tensor": bias.T.to(device), "tanh_clamp_scale": bound}
    c, d, *_ = cudnn.grouped_gemm_srelu_wrapper_sm100(**given)
    assert_rounded_once(c, p.c + bias[EXPERT])
    assert_rounded_once(d, p.prob[:, None] * cap((p.c + bias[EXPERT]).relu(), bound).square())
    c, d, *_ = cudnn.grouped_gemm_glu_hadamard_wrapper_sm100(**given, act_func="srelu")
    assert_rounded_once(d, p.prob[:, None] * cap(c.cpu().double().relu(), bound).square())


def test_a_result_has_no_gradient_for_a_part_of_its_inputs():
    given = {name: x for name, x in Problem("bf16", "cpu").arguments.items() if name != "sfa_tensor"}
    given["prob_tensor"].requires_grad_()
    assert not any(x.requires_grad for x in cudnn.grouped_gemm_wrapper_sm100(**given, generate_c=True))


def test_an_fp8_c_saturates(device):
    p = Problem("mxfp8", device)
    given = p.arguments | {"alpha_tensor": 200 * p.arguments["alpha_tensor"], "c_dtype": torch.float8_e4m3fn}
    assert (200 * p.c).abs().max() > 500
    assert error(cudnn.grouped_gemm_glu_wrapper_sm100(**given)[0], (200 * p.c).clamp(-448, 448)) < FP8


def rotated(x):
    return (x.unflatten(1, (-1, 16)) @ HADAMARD).flatten(1)


def test_glu_hadamard_gives_the_amax_after_a_signed_transform_along_tokens(device):
    p, mask = Problem("nvfp4", device), 0x1234
    c, d, before, after = cudnn.grouped_gemm_glu_hadamard_wrapper_sm100(
        **p.arguments, act_func="geglu", rht_sign_mask=mask
    )
    wanted = p.prob[:, None] * geglu(*halves(p.c))
    signs = torch.tensor([-1 if mask >> row % 16 & 1 else 1 for row in range(M)])
    assert max(error(c, p.c), error(d, wanted), error(before[::2], amax(wanted))) < BF16
    assert error(after[::2], amax(rotated(signs * wanted.T).T)) < BF16
    assert before[1] == after[1] == 0


@pytest.mark.parametrize("name", ["nvfp4", "e5m3"])
def test_glu_hadamard_quant_along_rows(name, device):
    p = Problem(name, device)
    options = {"d_dtype": FP4, "rht_rowwise_dtype": FP4, "norm_const": 64, "rht_norm_const": 100}
    out = cudnn.grouped_gemm_glu_hadamard_quant_wrapper_sm100(**p.arguments, **options, glu_limit=0.5, glu_alpha=2)
    wanted = 2 * p.prob[:, None] * swiglu(*halves(p.c.clamp(-0.5, 0.5)))
    assert error(out["c_tensor"], p.c) < BF16
    assert error(decode(p.recipe, out["d_tensor"], out["sfd_tensor"]), 64 * wanted) < E2M1
    assert error(decode(p.recipe, out["rht_rowwise_tensor"], out["sfrht_rowwise_tensor"]), 100 * rotated(wanted)) < E2M1


def test_glu_hadamard_quant_along_columns(device):
    p = Problem("nvfp4", device, "legacy")
    options = {"act_func": "geglu", "rht_colwise_dtype": FP4, "rht_norm_const": 10}
    *_, data, scales = out = cudnn.grouped_gemm_glu_hadamard_quant_wrapper_sm100(**p.arguments, **options)
    wanted = p.prob[:, None] * geglu(*halves(p.c), limit=torch.inf)
    assert error(out["d_tensor"], wanted) < BF16
    assert error(decode_by_expert(p.recipe, data, scales, OFFSETS), 10 * rotated(wanted.T)) < E2M1


@pytest.mark.parametrize(
    ("name", "act_func", "activation"),
    [
        ("bf16", "dgeglu", geglu),
        ("mxfp8", "dgeglu", geglu),
        ("nvfp4", "dswiglu", swiglu),
        ("mxfp4 by 16", "dsituglu", situglu),
    ],
)
def test_dglu_is_the_gradient(name, act_func, activation, device):
    p, c, beta = Problem(name, device), torch.randn(M, 2 * N).bfloat16(), torch.tensor([0.5, 1, 1.5])
    factor = 1 if p.recipe is not None and act_func == "dgeglu" else beta[EXPERT, None]
    x, prob = (factor * c.double()).requires_grad_(), p.prob.double().requires_grad_()
    (prob[:, None] * activation(*halves(x))).backward(p.alpha[EXPERT, None] * p.c)
    extra = {"c_tensor": c.to(device), "beta_tensor": beta.to(device), "dprob_tensor": torch.ones(M, device=device)}
    out = cudnn.grouped_gemm_dglu_wrapper_sm100(**p.arguments, **extra, **SITU, act_func=act_func, generate_dbias=True)
    assert error(out["d_row_tensor"], x.grad) < BF16
    assert error(extra["dprob_tensor"] - 1, prob.grad) < BF16
    assert error(out["dbias_tensor"], torch.stack([x.grad[i:j].sum(0) for i, j in spans(OFFSETS)])) < BF16
    if p.recipe is not None:
        assert error(out["amax_tensor"][::2], torch.stack([amax(half) for half in halves(x.grad)], 1)) < BF16


def differentiated(activation, x, p, upstream):
    """prob times the activation, and the gradients of x and of prob."""
    x, prob = x.double().requires_grad_(), p.prob.double().requires_grad_()
    y = prob[:, None] * activation(x)
    return y.detach(), *torch.autograd.grad(y, (x, prob), upstream)


def test_dswiglu_overwrites_its_buffers_and_the_discrete_form_adds(device):
    p, c = Problem("nvfp4", device), torch.randn(M, 2 * N).bfloat16()
    _, d_c, d_prob = differentiated(lambda x: swiglu(*halves(x)), c, p, p.alpha[EXPERT, None] * p.c)
    buffers = {"dprob_tensor_buf": torch.ones(M, device=device), "amax_tensor_buf": torch.ones(3, 2, 1, device=device)}
    for given in ({}, buffers):
        out = cudnn.grouped_gemm_dswiglu_wrapper_sm100(**p.arguments, c_tensor=c.to(device), beta_tensor=None, **given)
        d, _, dprob, largest, _, _ = out
        assert max(error(d, d_c), error(dprob, d_prob)) < BF16
        assert error(largest[::2], torch.stack([amax(half) for half in halves(d_c)], 1)) < BF16
    assert all(out[name.removesuffix("_buf")] is x for name, x in buffers.items())

    given = {name: x for name, x in (p.arguments | p.pointers(p.owned)).items() if x is not None}
    given |= {"c_tensor": c.to(device), "beta_tensor": torch.ones(3, device=device), "dprob_tensor": dprob}
    d, _, _, dbias, *_ = cudnn.discrete_grouped_gemm_dswiglu_wrapper_sm100(**given, generate_dbias=True)
    assert max(error(d, d_c), error(dprob, 2 * d_prob), error(dbias[0], d_c[:256].sum(0))) < BF16


@pytest.mark.parametrize("form", ["dense", "legacy"])
def test_dglu_takes_an_fp8_c_and_generates_h(form, device):
    p, c, beta = (
        Problem("mxfp8", device, form),
        torch.randn(M, 2 * N).to(torch.float8_e4m3fn),
        torch.tensor([0.5, 1, 1.5]),
    )
    h, d_c, _ = differentiated(
        lambda x: swiglu(*halves(x)), beta[EXPERT, None] * c.double(), p, p.alpha[EXPERT, None] * p.c
    )
    given = {"c_tensor": c.to(device), "beta_tensor": beta.to(device), "dprob_tensor": None, "generate_h": True}
    given |= {"d_dtype": p.recipe.data, "norm_const_tensor": torch.tensor([3.0], device=device)}
    d, *_, scales, _, data, h_scales = cudnn.grouped_gemm_dglu_backward(**p.arguments, **given)
    assert error(decode(p.recipe, d.view(M, -1), from_view(scales) if form == "legacy" else scales), 3 * d_c) < FP8
    assert h_scales.shape == (M * N // 32,)
    assert error(decode_by_expert(p.recipe, data.view(M, N).T, h_scales, OFFSETS), 3 * h.T) < FP8


@pytest.mark.parametrize("bound", [None, 0.5])
def test_dsrelu_is_the_gradient_and_rebuilds_the_activation(bound, device):
    p, c = Problem("mxfp8", device, "legacy"), torch.randn(M, N, 1).bfloat16()
    y, d_c, d_prob = differentiated(lambda x: cap(x.relu(), bound).square(), c[..., 0], p, p.c)
    given = p.arguments | {"c_tensor": c.to(device), "tanh_clamp_scale": bound}
    d, _, rebuilt, dprob, dbias, largest, *scales = cudnn.grouped_gemm_dsrelu_wrapper_sm100(
        **given, generate_dbias=True
    )
    assert max(error(d, d_c), error(rebuilt, y), error(dprob, d_prob), error(largest[::2], amax(d_c))) < BF16
    assert error(dbias, torch.stack([d_c[i:j].sum(0) for i, j in spans(OFFSETS)])) < BF16
    assert (dprob.shape, scales) == ((M, 1, 1), [None] * 3)

    given |= {"d_dtype": p.recipe.data, "norm_const_tensor": torch.tensor([3.0], device=device), "dprob_tensor": dprob}
    out = cudnn.grouped_gemm_dsrelu_wrapper_sm100(**given, discrete_col_sfd=True)
    assert error(dprob, 2 * d_prob) < BF16
    for data, scales, wanted in (("d_col", "sfd_col", d_c), ("d_srelu", "sfd_col_d_srelu", y)):
        columns = out[f"{data}_tensor"][..., 0].T, from_view(out[f"{scales}_tensor"])
        assert error(decode_by_expert(p.recipe, *columns, OFFSETS), 3 * wanted.T) < FP8


def assert_rounded_once(actual, expected):
    """Half a unit in the last place of the result's dtype, beyond the error of float32 sums."""
    rtol, atol = torch.finfo(actual.dtype).eps / 2, 5e-5 * expected.square().mean().sqrt().item()
    torch.testing.assert_close(actual.cpu().double(), expected.detach(), rtol=rtol + 1e-5, atol=atol)


@pytest.mark.parametrize("name", ["bf16", "mxfp8", "nvfp4"])
@pytest.mark.parametrize("wrapper", ["glu", "glu_hadamard", "glu_hadamard_quant"])
def test_the_glu_reads_the_product_before_it_is_rounded(wrapper, name, device):
    p = Problem(name, device)
    out = getattr(cudnn, f"grouped_gemm_{wrapper}_wrapper_sm100")(**p.arguments)
    assert_rounded_once(out["d_tensor"], p.prob[:, None] * swiglu(*halves(p.c)))


def test_srelu_reads_c_and_the_transform_reads_d_as_they_are_stored(device):
    p = Problem("nvfp4", device)
    options = {"act_func": "srelu", "rht_rowwise_dtype": torch.bfloat16}
    out = cudnn.grouped_gemm_glu_hadamard_quant_wrapper_sm100(**p.arguments, **options)
    assert_rounded_once(out["c_tensor"], p.c)
    assert_rounded_once(out["d_tensor"], p.prob[:, None] * out["c_tensor"].cpu().double().relu().square())
    assert_rounded_once(out["rht_rowwise_tensor"], rotated(out["d_tensor"].cpu().double()))


@pytest.mark.parametrize(("name", "rounds"), [("bf16", False), ("mxfp8", False), ("bf16", True)])
def test_dglu_rounds_its_gemm_only_when_asked(name, rounds, device):
    p, c, beta = Problem(name, device), torch.randn(M, 2 * N).bfloat16(), torch.tensor([0.7, 1, 1.3])
    d_y = p.alpha[EXPERT, None] * p.c
    if rounds:
        plain = p.arguments | {"alpha_tensor": p.arguments["alpha_tensor"].square(), "prob_tensor": None}
        d_y = cudnn.grouped_gemm_quant_wrapper_sm100(**plain)["d_tensor"].cpu().double()
    x, prob = (beta[EXPERT, None] * c.double()).requires_grad_(), p.prob.double().requires_grad_()
    y = prob[:, None] * swiglu(*halves(x))
    y.backward(d_y)
    extra = {"c_tensor": c.to(device), "beta_tensor": beta.to(device), "dprob_tensor": torch.zeros(M, device=device)}
    extra |= {
        "activation_tensor": torch.empty(M, N, dtype=c.dtype, device=device),
        "round_dgrad_to_input_dtype": rounds,
    }
    out = cudnn.grouped_gemm_dglu_wrapper_sm100(**p.arguments, **extra)
    assert_rounded_once(out["d_row_tensor"], x.grad)
    assert_rounded_once(out["dprob_tensor"], prob.grad)
    assert_rounded_once(out["activation_tensor"], y)


def along_tokens(recipe, features, order, device):
    """The [features, tokens] operand of a weight gradient, its scales, and its values."""
    parts = [random_matrix(recipe, features, end - begin) for begin, end in spans(OFFSETS)]
    data, scales = torch.cat([x[0] for x in parts], 1), torch.cat([x[1] for x in parts])
    values = decode_by_expert(recipe, data, scales, OFFSETS)
    if order == "tensor_ragged":
        data = torch.cat([x[0].flatten() for x in parts]).view(data.shape)
    return data.to(device).view(recipe.data), scales.to(device).view(recipe.scales), values


@pytest.mark.parametrize(
    ("name", "order"),
    [("nvfp4", "tensor_ragged"), ("e5m3", "tensor2d"), ("mxfp8", "tensor2d"), ("mxfp4 by 16", "tensor2d")],
)
def test_wgrad_reads_each_experts_own_scales(name, order, device):
    recipe, factors = RECIPES[name], torch.tensor([0.5, 1, 3], device=device)
    (a, sfa, a_values), (b, sfb, b_values) = (along_tokens(recipe, rows, order, device) for rows in (256, 160))
    wanted = torch.stack([a_values[:, i:j] @ b_values[:, i:j].T for i, j in spans(OFFSETS)])
    options = {"input_order": order, **recipe.arguments()}
    if recipe.block == 16:
        options |= {"global_scale_a": factors, "global_scale_b": 2 * factors}
        wanted *= 2 * factors.cpu().view(3, 1, 1) ** 2
    (dw,) = cudnn.grouped_gemm_wgrad_wrapper_sm100(a, b.T, sfa, sfb, OFFSETS.to(device), **options)
    assert error(dw, wanted) < BF16


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_wgrad_of_bfloat16_accumulates(dtype, device):
    dy, x, out = (
        torch.randn(M, 40).bfloat16(),
        torch.randn(M, 24).bfloat16(),
        torch.full((3, 40, 24), 9.0).to(device, dtype),
    )
    operands = dy.T.to(device), x.to(device), None, None, OFFSETS.to(device)
    cudnn.grouped_gemm_wgrad_wrapper_sm100(*operands, wgrad_tensor=out, accumulate_on_output=True)
    assert error(out, torch.stack([9 + dy[i:j].T.double() @ x[i:j].double() for i, j in spans(OFFSETS)])) < BF16


@pytest.mark.parametrize("accumulates", [False, True])
def test_wgrad_goes_to_an_address_for_each_expert(accumulates, device):
    dy, x, memory = (
        torch.randn(M, 40).bfloat16(),
        torch.randn(M, 24).bfloat16(),
        torch.full((5, 40, 24), 9.0).to(device),
    )
    operands, places = (dy.T.to(device), x.to(device), None, None, OFFSETS.to(device), "discrete"), [4, 0, 2]
    table = torch.tensor([memory[place].data_ptr() for place in places], device=device)
    options = {"wgrad_dtype": torch.float32, "accumulate_on_output": accumulates}
    with pytest.raises(ValueError, match=r"wgrad_ptrs\[1\] is 0x0"):
        cudnn.grouped_gemm_wgrad_backward(*operands, wgrad_ptrs=table * table.new_tensor([1, 0, 1]), **options)
    assert (memory == 9).all()
    assert cudnn.grouped_gemm_wgrad_backward(*operands, wgrad_ptrs=table, **options)[0] is None
    wanted = torch.stack([9 * accumulates + dy[i:j].T.double() @ x[i:j].double() for i, j in spans(OFFSETS)])
    assert error(memory[places], wanted) < 1e-5
    assert (memory[1::2] == 9).all()


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"act_func": "srelu"}, NotImplementedError, "act_func='srelu'"),
        ({"act_func": "situglu", "situ_beta1": 0}, ValueError, "cap is 0"),
        ({"streaming_signal_capacity": 4}, NotImplementedError, "streaming_signal_capacity"),
        ({"c_dtype": FP4}, NotImplementedError, "c_dtype"),
        ({"sf_vec_size": 16}, NotImplementedError, "sf_vec_size"),
        ({"sfb_tensor": torch.zeros(5)}, ValueError, "sfb_tensor has 5 elements"),
        ({"b_tensor": None}, ValueError, "b_tensor and b_ptrs"),
        ({"d_dtype": torch.float8_e4m3fn}, ValueError, "norm_const_tensor"),
        ({"norm_const_tensor": torch.ones(1)}, NotImplementedError, "leave out norm_const_tensor"),
    ],
)
def test_bad_arguments_are_named(change, kind, message):
    with pytest.raises(kind, match=message):
        cudnn.grouped_gemm_glu_wrapper_sm100(**Problem("mxfp8", "cpu").arguments | change)


def test_a_layout_by_expert_refuses_offsets_inside_a_tile():
    arguments = Problem("nvfp4", "cpu").arguments | {"padded_offsets": torch.tensor([16, 256, 768])}
    with pytest.raises(RuntimeError, match="multiples of 64"):
        cudnn.grouped_gemm_glu_hadamard_quant_wrapper_sm100(**arguments, rht_colwise_dtype=FP4)
