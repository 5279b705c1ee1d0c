"""`compute_format`: float weights and gradients, with the operands of every GEMM quantised."""

import runpy
from pathlib import Path

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from torch_checks import leaves, normal  # noqa: E402

import verglas.torch as vt  # noqa: E402

FP8 = "fp8_block"


def error(actual, expected):
    return float((actual.detach().cpu().double() - expected.detach().cpu()).norm() / expected.detach().cpu().norm())


def with_gradients(function, d_y, *tensors):
    tensors = leaves(tensors)
    y = function(*tensors)
    return y, *torch.autograd.grad(y, tensors, d_y)


def rounded(x):
    """1 x 128 blocks, or 128 x 128 for expert weights."""
    return vt.dequantize(vt.quantize(x, FP8), torch.float32)


def test_the_three_gemms_have_the_operands_of_the_recipe(device):
    x, w, d_y = (t.bfloat16() for t in normal(device, (340, 272), (3, 144, 272), (340, 144)))
    ends = [0, 200, 200, 340]
    offsets = torch.tensor(ends[1:], device=device)
    results = with_gradients(lambda x, w: vt.grouped_matmul(x, w, offsets, compute_format=FP8), d_y, x, w)
    assert {t.dtype for t in results} == {torch.bfloat16}
    assert not results[2][1].any()
    for e in (0, 2):
        rows = slice(ends[e], ends[e + 1])
        assert error(results[0][rows], rounded(x[rows]) @ rounded(w)[e].T) < 3e-3
        assert error(results[1][rows], rounded(d_y[rows]) @ rounded(w)[e]) < 3e-3
        assert error(results[2][e], rounded(d_y[rows].T) @ rounded(x[rows].T).T) < 3e-3


@pytest.mark.parametrize("intermediate", [128, 96])
def test_the_layer_agrees_with_the_reference_and_is_near_float32(device, intermediate):
    shapes = (150, 144), (150, 144), (150, 2), (3, 2 * intermediate, 144), (3, 144, intermediate), (150, 3)
    *tensors, logits = (t.bfloat16() for t in normal("cpu", *shapes))
    tensors[3:] = [w * w.shape[2] ** -0.5 for w in tensors[3:]]

    def run(tensors, **options):
        indices = logits.topk(2).indices.to(tensors[0].device)
        return with_gradients(lambda x, *others: vt.moe(x, indices, *others, **options), *tensors)

    is_hopper = device == "cuda" and torch.cuda.get_device_capability() == (9, 0)
    results = run([t.to(device) for t in tensors], compute_format=FP8, engine="hopper" if is_hopper else None)
    # A rounding to bfloat16 that differs can change an FP8 code after it.
    assert max(map(error, results, run(tensors, compute_format=FP8, engine="reference"))) < 0.015
    errors = list(map(error, results, run([t.float() for t in tensors])))
    assert 0.03 < min(errors) <= max(errors) < 0.08


def test_the_gated_matmul_takes_it_too(device):
    x, w, d_y = (t.bfloat16() for t in normal(device, (70, 128), (2, 128, 128), (70, 64)))
    offsets = torch.tensor([30, 70], device=device)

    def apart(x, w):
        gate, value = vt.grouped_matmul(x, w, offsets, compute_format=FP8).float().chunk(2, 1)
        return (torch.nn.functional.silu(gate) * value).bfloat16()

    fused = with_gradients(lambda x, w: vt.grouped_matmul_glu(x, w, offsets, compute_format=FP8), d_y, x, w / 11)
    assert max(map(error, fused, with_gradients(apart, d_y, x, w / 11))) < 0.01


def test_stored_weights_and_unknown_formats_are_refused():
    x, w = normal("cpu", (4, 32), (1, 32, 32))
    offsets, choices = torch.tensor([4]), (torch.zeros(4, 1, dtype=torch.int32), torch.ones(4, 1))
    with pytest.raises(ValueError, match="compute_format is for float tensors"):
        vt.grouped_matmul(x, vt.quantize(w, FP8), offsets, compute_format=FP8)
    with pytest.raises(ValueError, match="compute_format is for float weights"):
        vt.moe(x, *choices, w, vt.quantize(w, FP8), activation="srelu", compute_format=FP8)
    with pytest.raises(ValueError, match="fp9"):
        vt.moe(x, *choices, w, w, activation="srelu", compute_format="fp9")


def test_a_small_model_ends_at_its_bfloat16_loss(device):
    train = runpy.run_path(Path(__file__).parents[2] / "examples/fp8_training.py")["train"]
    usual, narrow = (torch.tensor(train(format, device)) for format in (None, FP8))
    assert usual[-20:].mean() < 0.6 * usual[0]
    assert 0 < abs(narrow[-20:].mean() / usual[-20:].mean() - 1) < 0.01
