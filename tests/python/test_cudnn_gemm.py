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


def geglu(gate, up, limit=7, slope=1.702, offset=1):
    gate = gate.clamp(max=limit)
    return (up.clamp(-limit, limit) + offset) * gate * (slope * gate).sigmoid()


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
    constants = {"glu_clamp_max": 1, "glu_clamp_min": -1, "geglu_alpha": 1.5, "linear_offset": 0.5}
    out = cudnn.grouped_gemm_glu_wrapper_sm100(**p.arguments, act_func="geglu", glu_layout=layout, **constants)
    assert out["c_tensor"] is None
    assert error(out["d_tensor"], p.prob[:, None] * geglu(*halves(p.c, layout), 1, 1.5, 0.5)) < BF16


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
    [("bf16", "dgeglu", geglu), ("mxfp8", "dgeglu", geglu), ("nvfp4", "dswiglu", swiglu)],
)
def test_dglu_is_the_gradient(name, act_func, activation, device):
    p, c, beta = Problem(name, device), torch.randn(M, 2 * N).bfloat16(), torch.tensor([0.5, 1, 1.5])
    factor = 1 if p.recipe is not None and act_func == "dgeglu" else beta[EXPERT, None]
    x, prob = (factor * c.double()).requires_grad_(), p.prob.double().requires_grad_()
    (prob[:, None] * activation(*halves(x))).backward(p.alpha[EXPERT, None] * p.c)
    extra = {"c_tensor": c.to(device), "beta_tensor": beta.to(device), "dprob_tensor": torch.ones(M, device=device)}
    out = cudnn.grouped_gemm_dglu_wrapper_sm100(**p.arguments, **extra, act_func=act_func, generate_dbias=True)
    assert error(out["d_row_tensor"], x.grad) < BF16
    assert error(extra["dprob_tensor"] - 1, prob.grad) < BF16
    assert error(out["dbias_tensor"], torch.stack([x.grad[i:j].sum(0) for i, j in spans(OFFSETS)])) < BF16
    if p.recipe is not None:
        assert error(out["amax_tensor"][::2], torch.stack([amax(half) for half in halves(x.grad)], 1)) < BF16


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


@pytest.mark.parametrize(("name", "order"), [("nvfp4", "tensor_ragged"), ("e5m3", "tensor2d"), ("mxfp8", "tensor2d")])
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


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"act_func": "situglu"}, NotImplementedError, "act_func='situglu'"),
        ({"act_func": "geglu", "glu_clamp_min": -1}, NotImplementedError, "glu_clamp_min"),
        ({"streaming_signal_capacity": 4}, NotImplementedError, "streaming_signal_capacity"),
        ({"c_dtype": torch.float8_e4m3fn}, NotImplementedError, "c_dtype"),
        ({"sf_vec_size": 16}, NotImplementedError, "sf_vec_size"),
        ({"sfb_tensor": torch.zeros(5)}, ValueError, "sfb_tensor has 5 elements"),
        ({"b_tensor": None}, ValueError, "b_tensor and b_ptrs"),
        ({"d_dtype": torch.float8_e4m3fn}, ValueError, "norm_const_tensor"),
    ],
)
def test_bad_arguments_are_named(change, kind, message):
    with pytest.raises(kind, match=message):
        cudnn.grouped_gemm_glu_wrapper_sm100(**Problem("mxfp8", "cpu").arguments | change)


def test_a_layout_by_expert_refuses_offsets_inside_a_tile():
    arguments = Problem("nvfp4", "cpu").arguments | {"padded_offsets": torch.tensor([16, 256, 768])}
    with pytest.raises(RuntimeError, match="multiples of 64"):
        cudnn.grouped_gemm_glu_hadamard_quant_wrapper_sm100(**arguments, rht_colwise_dtype=FP4)
