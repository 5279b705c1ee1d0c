import pytest

torch = pytest.importorskip("torch")

import verglas.torch as vt  # noqa: E402
from verglas.torch import _format_operators  # noqa: E402

FORMATS = {
    "nvfp4": ("float4_e2m1fn", "float8_e4m3fn", 16),
    "mxfp4": ("float4_e2m1fn", "float8_e8m0fnu", 32),
    "mxfp8": ("float8_e4m3fn", "float8_e8m0fnu", 32),
    "mxfp8_e5m2": ("float8_e5m2", "float8_e8m0fnu", 32),
    "fp8_block": ("float8_e4m3fn", None, 128),
}
ALL_FORMATS = [*FORMATS, "nvfp4_e5m3"]


def codes(x):
    return x.cpu().contiguous().view(torch.uint8)


@pytest.mark.parametrize("format", FORMATS)
def test_bytes_match_ml_dtypes(format, device):
    ml_dtypes, np = pytest.importorskip("ml_dtypes"), pytest.importorskip("numpy")
    data_type, scale_type, block = FORMATS[format]
    largest = np.float32(ml_dtypes.finfo(getattr(ml_dtypes, data_type)).max)
    x = (torch.randn(64, 512) * torch.logspace(-2, 2, 64)[:, None]).bfloat16()
    q = vt.quantize(x.to(device), format)

    blocks = x.float().numpy().reshape(64, -1, block)
    norm = np.float32(6 * 448) / np.abs(blocks).max() if format == "nvfp4" else np.float32(1)
    scales = np.abs(blocks).max(2) * norm / largest
    if scale_type == "float8_e8m0fnu":
        scales = np.exp2(np.ceil(np.log2(scales.astype(np.float64))))
    scales = scales.astype(getattr(ml_dtypes, scale_type or "", np.float32))
    data = np.clip(blocks * norm / scales.astype(np.float32)[..., None], -largest, largest).astype(
        getattr(ml_dtypes, data_type)
    )
    expected = data.view(np.uint8).reshape(64, -1)
    if data_type == "float4_e2m1fn":
        expected = expected[:, ::2] | expected[:, 1::2] << 4

    assert np.array_equal(codes(q.data).numpy(), expected)
    assert np.array_equal(codes(q.scales).numpy(), scales.view(np.uint8))
    values = data.astype(np.float64) * scales.astype(np.float64)[..., None] / norm
    np.testing.assert_allclose(vt.dequantize(q, torch.float32).cpu().numpy(), values.reshape(64, -1), rtol=2e-7)


def test_checkpoint_tensors_wrap_as_they_are(device):
    data = torch.tensor([0x21, 0xF7] * 8, dtype=torch.uint8, device=device).expand(2, 3, 16)
    mxfp4 = vt.QuantizedTensor(data, torch.full((2, 3, 1), 128, dtype=torch.uint8, device=device), "mxfp4")
    assert mxfp4.shape == (2, 3, 32)
    assert vt.dequantize(mxfp4, torch.float32)[1, 2, :4].tolist() == [1, 2, 12, -12]

    scales = torch.tensor([[1.0, 2], [3, 4]], device=device)
    fp8 = vt.QuantizedTensor(torch.ones(130, 200, device=device).to(torch.float8_e4m3fn), scales, "fp8_block")
    expected = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:130, :200]
    assert torch.equal(vt.dequantize(fp8, torch.float32), expected)


def test_a_result_keeps_its_norm_when_the_callers_changes(device):
    x, norm = torch.randn(4, 32, device=device), torch.tensor([100.0], device=device)
    q = vt.quantize(x, "nvfp4", norm=norm)
    norm *= 2
    assert torch.equal(vt.dequantize(q, torch.float32), vt.dequantize(vt.quantize(x, "nvfp4", norm=100), torch.float32))


@pytest.mark.parametrize("size", [16, 32, 64, 128])
def test_hadamard_and_its_gradient_are_the_matrix(size, device):
    matrix = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(size)] for i in range(size)], device=device)
    signs = torch.randn(size, device=device).sign()
    x = torch.randn(2, 3, 256, device=device, requires_grad=True)
    y = vt.hadamard(x, size, signs=signs)
    expected = ((x.view(-1, size) * signs).double() @ matrix.double() / size**0.5).view(x.shape).float()
    torch.testing.assert_close(y, expected)
    dy = torch.randn_like(y, requires_grad=True)
    gradients = [torch.autograd.grad(result, x, dy, create_graph=True) for result in (y, expected)]
    torch.testing.assert_close(*gradients)
    torch.testing.assert_close(*[torch.autograd.grad(dx, dy, x) for dx in gradients])


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_rotating_both_operands_along_tokens_keeps_the_weight_gradient(format, device):
    x, offsets = torch.randn(200, 48, device=device).bfloat16(), torch.tensor([70, 70, 190], device=device)
    q, padded = vt.quantize_tokens(x, offsets, format, hadamard=32, signs=torch.randn(32, device=device))
    block = 128 if format == "fp8_block" else 32
    assert padded.tolist() == ([128, 128, 256] if block == 128 else [96, 96, 224])
    assert q.shape == (-(-(200 + 3 * (block - 1)) // block) * block, 48)
    actual, expected = (
        vt.grouped_matmul_wgrad(a, a, ends, out_dtype=torch.float32) for a, ends in ((q, padded), (x, offsets))
    )
    assert (actual - expected).norm() < (0.15 if "fp4" in format else 0.07) * expected.norm()


@pytest.mark.parametrize("format", ["nvfp4", "mxfp8", "fp8_block"])
@pytest.mark.parametrize("layout", ["row_major", "swizzled"])
def test_fake_results_have_the_real_layout(format, layout):
    x, offsets = torch.randn(2, 130, 288), torch.tensor([3, 100])
    for arguments in ({"x": x}, {"x": x[0], "offsets": offsets, "axis": "tokens", "hadamard": 64}):
        arguments |= {"format": format, "scale_layout": layout}
        real = _format_operators.quantize(**arguments)
        fake = _format_operators.quantize(
            **{k: a.to("meta") if torch.is_tensor(a) else a for k, a in arguments.items()}
        )
        layouts = [{name: (a.shape, a.stride(), a.dtype) for name, a in parts.items()} for parts in (fake, real)]
        assert layouts[0] == layouts[1]


X = torch.zeros(4, 32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: vt.quantize(X, "fp4"), ValueError, "must be one of .*nvfp4"),
        (lambda: vt.quantize(X[:, :31], "mxfp4"), ValueError, "31 features, but 4-bit data needs an even number"),
        (lambda: vt.quantize(X[0], "mxfp4"), ValueError, r"must be \[M,K\] or \[E,N,K\]"),
        (lambda: vt.quantize(X.double(), "mxfp4"), TypeError, "x has dtype float64"),
        (lambda: vt.quantize(X, "mxfp4", norm=2), ValueError, "norm must not be given unless"),
        (lambda: vt.quantize(X, "nvfp4", norm=0), ValueError, "norm is 0"),
        (lambda: vt.quantize(X, "nvfp4", norm=1e-50), ValueError, "in float32's range"),
        (lambda: vt.dequantize(X, X.dtype), TypeError, "must be a QuantizedTensor"),
        (lambda: vt.quantize(X, "nvfp4", norm=torch.ones(4)), ValueError, "must have one element"),
        (lambda: vt.hadamard(X, 24), ValueError, "size is 24"),
        (lambda: vt.hadamard(X, 64), ValueError, "32 features, which is not a multiple of size, 64"),
        (lambda: vt.quantize_tokens(X, torch.tensor([5]), "mxfp8"), ValueError, r"offsets\[0\] is 5"),
        (lambda: vt.quantize_tokens(X, torch.tensor([4]), "mxfp8", signs=X[0]), ValueError, "without hadamard"),
        (
            lambda: vt.dequantize(vt.QuantizedTensor(X.byte(), X.byte(), "mxfp8"), X.dtype),
            ValueError,
            "scales has shape",
        ),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
