"""The RMS norms against float64 PyTorch expressions and their autograd."""

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from torch_checks import assert_same_with_gradients, leaves, normal, opcheck  # noqa: E402

from verglas.torch import _norm, add_rms_norm, rms_norm  # noqa: E402


def unit(x, eps=1e-6):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


@pytest.mark.parametrize(("name", "activate"), [("silu", torch.nn.functional.silu), ("sigmoid", torch.sigmoid)])
@pytest.mark.parametrize("width", [32, 21])
def test_gated_norm_matches_pytorch(device, engine, name, activate, width):
    assert_same_with_gradients(
        lambda x, weight, gate: rms_norm(x, weight, eps=0.1, gate=gate, gate_activation=name, engine=engine),
        lambda x, weight, gate: unit(x, 0.1) * weight * activate(gate),
        *normal(device, (2, 5, 3, width), (width,), (2, 5, 3, width)),
    )


def test_norm_without_a_weight_matches_pytorch(device, engine):
    assert_same_with_gradients(lambda x: rms_norm(x, None, engine=engine), unit, *normal(device, (7, 40)))


def test_residual_norm_matches_pytorch(device, engine):
    assert_same_with_gradients(
        lambda *tensors: add_rms_norm(*tensors, zero_centered=True, engine=engine),
        lambda x, residual, weight: (unit(x + residual) * (1 + weight), x + residual),
        *normal(device, (7, 40), (7, 40), (40,)),
    )


@pytest.mark.parametrize("used", [0, 1])
def test_one_result_of_the_residual_norm_may_be_unused(device, used):
    assert_same_with_gradients(
        lambda *tensors: add_rms_norm(*tensors, None)[used],
        lambda x, residual: (unit(x + residual), x + residual)[used],
        *normal(device, (7, 40), (7, 40)),
    )


def test_fusing_the_residual_changes_no_bit(device):
    x, residual, weight = (t.bfloat16() for t in normal(device, (7, 256), (7, 256), (256,)))
    y, total = add_rms_norm(x, residual, weight)
    assert torch.equal(total, x + residual)
    assert torch.equal(y, rms_norm(x + residual, weight))


def test_dtypes_mix_only_under_autocast(device):
    x, residual, weight = normal(device, (7, 40), (7, 40), (40,))
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(add_rms_norm(x.bfloat16(), residual, weight)[1], x.bfloat16() + residual)
    with pytest.raises(TypeError, match="residual has dtype float32, but it must have x's, bfloat16"):
        add_rms_norm(x.bfloat16(), residual, weight)


def test_operator_passes_pytorchs_checks():
    x, weight, gate, residual = leaves(normal("cpu", (3, 8), (8,), (3, 8), (3, 8)))
    opcheck(_norm.norm, x=x, weight=weight, gate=gate, residual=residual, zero_centered=True)
    opcheck(_norm.norm, x=x)


def test_compiles_to_one_graph(device, compile_once):
    compiled = compile_once(lambda x, weight, gate: rms_norm(x, weight, gate=gate, gate_activation="sigmoid"))
    for rows in (2, 3, 7):
        tensors = normal(device, (rows, 16), (16,), (rows, 16))
        assert_same_with_gradients(compiled, lambda x, weight, gate: unit(x) * weight * gate.sigmoid(), *tensors)
