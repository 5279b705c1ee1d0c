"""Weights in the layouts of checkpoints."""

from pathlib import Path

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from stored_formats import LAYOUTS, awq, compressed_tensors, fp8, gptq  # noqa: E402

import verglas.torch as vt  # noqa: E402


def random_weights(*shape):
    return 0.1 * torch.randn(shape) * torch.rand(shape[0], 1)


def assert_has_values(q, values, bound=4e-3):
    """By default the values may have been rounded to bfloat16."""
    torch.testing.assert_close(vt.dequantize(q, torch.float32).cpu(), values.float(), rtol=bound, atol=0)


@pytest.mark.parametrize("package", ["autoawq 0.2.9", "auto-gptq 0.7.1", "nvidia-modelopt 0.47.0"])
def test_reads_what_a_package_wrote(package):
    """The file has one small layer from each, and its values by that package."""
    stored = pytest.importorskip("safetensors.torch").load_file(Path(__file__).parent / "stored/weights.safetensors")
    tensors = {name.split("/")[1]: x for name, x in stored.items() if name.startswith(package)}
    assert_has_values(vt.from_checkpoint(tensors), tensors["values"], 1e-6)


@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        ("W4A16", {}),
        ("W4A16_ASYM", {}),
        ("W4A16", {"strategy": "channel", "group_size": None}),
        ("W4A16_ASYM", {"strategy": "tensor", "group_size": None}),
        ("FP8_BLOCK", {}),
    ],
)
def test_reads_compressed_tensors_with_long_blocks(preset, changes):
    torch.manual_seed(0)
    tensors, values = compressed_tensors(random_weights(140, 256), preset, **changes)
    assert_has_values(vt.from_checkpoint(tensors), values, 1e-6)


def test_reads_zero_points_that_are_not_packed():
    tensors, values = compressed_tensors(random_weights(16, 64), "W4A16_ASYM", group_size=32)
    signed = vt.from_checkpoint(tensors).zeros.to(torch.int8) - 8
    assert_has_values(vt.from_checkpoint(tensors | {"weight_zero_point": signed}), values, 1e-6)


def test_reads_the_fp8_blocks_of_modelopt():
    """There are as many scales as blocks of 32 whole rows would have."""
    tensors, values = fp8(random_weights(256, 512))
    scales = tensors.pop("weight_scale_inv")[:, None, :, None]
    assert_has_values(vt.from_checkpoint(tensors | {"weight_scale": scales}), values, 1e-6)
    with pytest.raises(ValueError, match="no layout for weights"):
        vt.from_checkpoint(tensors | {"weight_scale": scales[:, 0]})


def test_no_tensor_that_changes_the_values_is_ignored():
    weights = random_weights(8, 192)
    floats, integers = fp8(weights, 1, 32)[0], compressed_tensors(weights, "W4A16", group_size=32)[0]
    for tensors, message in [
        (compressed_tensors(weights, "FP8_DYNAMIC", symmetric=False)[0], "weight_zero_point is not zero"),
        (integers | {"weight_global_scale": torch.tensor([2.0])}, "weight_global_scale is only for NVFP4"),
        (floats | {"weight_scale_2": torch.tensor(2.0)}, "weight_scale_2 is only for NVFP4"),
        (floats | {"weight_g_idx": torch.arange(192) % 6}, "desc_act"),
        (floats | {"weight_scale": floats["weight_scale_inv"]}, "both weight_scale and weight_scale_inv"),
        (integers | {"weight_scale": torch.ones(8, 2)}, "192 inputs have 2 scales"),
        (integers | {"weight_zero_point": torch.zeros(6, 8, dtype=torch.int8)}, "no layout for weights"),
        (integers | {"weight_zero_point": torch.full((8, 6), 20, dtype=torch.int8)}, "from -8 to 7"),
        (gptq(weights)[0] | {"g_idx": torch.arange(192) // 96}, "not 32, 64 or 128 long"),
    ]:
        with pytest.raises(ValueError, match=message):
            vt.from_checkpoint(tensors)
    assert vt.from_checkpoint(floats | {"weight_zero_point": torch.zeros(8, 6)}).format == "fp8_block"


def test_the_shape_of_stacked_scales_says_what_they_belong_to():
    """Two scales for these 192 rows could be taken for blocks of 128 and 64, and three for blocks of 64."""
    data = torch.randn(4, 192, 256).to(torch.float8_e4m3fn)
    for shape in [(), (4,), (4, 2), (4, 2, 1), (4, 192), (4, 192, 1)]:
        scales = torch.rand(shape)
        each = scales.expand(4) if not shape else scales
        of_rows = each.reshape(4, -1, 1).repeat_interleave(192 * 4 // each.numel(), 1)
        assert_has_values(vt.from_checkpoint({"weight": data, "weight_scale": scales}), data.float() * of_rows, 1e-6)
    for shape in [(12,), (8, 1), (4, 3), (2, 4), (192, 4)]:
        with pytest.raises(ValueError, match="no layout for weights"):
            vt.from_checkpoint({"weight": data, "weight_scale": torch.rand(shape)})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_stacked_experts_give_the_layer_of_their_values(layout, device):
    torch.manual_seed(1)

    def projection(*shape):
        written = [LAYOUTS[layout][1](random_weights(*shape)) for _ in range(3)]
        experts = [vt.from_checkpoint({name: x.to(device) for name, x in tensors.items()}) for tensors, _ in written]
        return experts, torch.stack([values for _, values in written])

    (gates, gate), (ups, up), (downs, down) = projection(160, 192), projection(160, 192), projection(192, 160)
    stored, values = (vt.stack_experts(gates, ups), vt.stack_experts(downs)), (torch.cat([gate, up], 1), down)
    for q, expected in zip(stored, values, strict=True):
        assert_has_values(q, expected)
    for tokens in (1, 300):
        x, (weights, indices) = torch.randn(tokens, 192).bfloat16(), torch.rand(tokens, 3).topk(2)
        y = vt.moe(x.to(device), indices.to(device), weights.to(device), *stored)
        expected = vt.moe(x.float(), indices, weights, *values)
        # DeepSeek-V3's blocks quantise the activations too.
        assert (y.cpu() - expected).norm() < (0.05 if layout == "fp8 blocks" else 0.01) * expected.norm()


def test_what_cannot_be_read_is_refused():
    tensors, _ = gptq(random_weights(8, 64))
    with pytest.raises(ValueError, match="desc_act"):
        vt.from_checkpoint(tensors | {"g_idx": tensors["g_idx"].flip(0)})
    with pytest.raises(ValueError, match="must be symmetric"):
        vt.from_checkpoint(tensors | {"qzeros": tensors["qzeros"] - 1})
    with pytest.raises(ValueError, match="neither GPTQ's nor AWQ's"):
        vt.from_checkpoint(tensors | {"qweight": tensors["qweight"][:, :4]})
    with pytest.raises(ValueError, match="qzeros is missing"):
        vt.from_checkpoint({name: x for name, x in awq(random_weights(8, 64))[0].items() if name != "qzeros"})
    with pytest.raises(ValueError, match=r"no stored layout .* weight \(torch.int8\)"):
        vt.from_checkpoint({"weight": torch.ones(2, 8, dtype=torch.int8), "weight_scale": torch.ones(2, 1)})
    with pytest.raises(ValueError, match="one format and one layout"):
        vt.stack_experts([vt.from_checkpoint(tensors)], [vt.from_checkpoint(fp8(random_weights(8, 64))[0])])
    with pytest.raises(ValueError, match="4 bits for each"):
        vt.from_checkpoint(compressed_tensors(random_weights(8, 128), "W8A16")[0])
