"""Writes a matrix as checkpoints store it. Each writer gives the tensors, and the values that they stand for."""

from functools import partial

import pytest
import torch

import verglas.torch as vt


def _block_maxima(w, height, length):
    """The largest magnitude of each block, and a function that spreads such a tensor over the matrix."""
    height, length = height or w.shape[0], length or w.shape[1]
    maxima = torch.nn.functional.max_pool2d(w.abs()[None], (height, length), ceil_mode=True)[0]
    return maxima, lambda x: x.repeat_interleave(height, 0).repeat_interleave(length, 1)[: len(w), : w.shape[1]]


def fp8(w, height=128, length=128):
    maxima, spread = _block_maxima(w, height, length)
    data = (w / spread(maxima / 448)).to(torch.float8_e4m3fn)
    return {"weight": data, "weight_scale_inv": maxima / 448}, data.float() * spread(maxima / 448)


def modelopt(w):
    q = vt.quantize(w, "nvfp4")
    tensors = {"weight": q.data.view(torch.uint8), "weight_scale": q.scales, "weight_scale_2": 1 / q.norm.squeeze()}
    return tensors | {"input_scale": torch.tensor(1.0)}, vt.dequantize(q, torch.float32)


def pack(codes, order=range(8)):
    """Eight codes of the last axis to each word, with code `order[i]` in nibble i."""
    return (codes.unflatten(-1, (-1, 8))[..., list(order)] << torch.arange(0, 32, 4)).sum(-1).to(torch.int32)


def _integers(w, zeros):
    maxima, spread = _block_maxima(w, 1, 32)
    scales = (maxima / 7).half()
    codes = ((w / spread(scales)).round().long() + spread(zeros)).clamp(0, 15)
    return codes, scales.T.contiguous(), (codes - spread(zeros)) * spread(scales.float())


def gptq(w):
    zeros = torch.full((len(w), w.shape[1] // 32), 8)
    codes, scales, values = _integers(w, zeros)
    tensors = {"qweight": pack(codes).T.contiguous(), "qzeros": pack(zeros.T - 1), "scales": scales}
    return tensors | {"g_idx": torch.arange(w.shape[1], dtype=torch.int32) // 32}, values


def awq(w):
    zeros, order = torch.randint(6, 11, (len(w), w.shape[1] // 32)), (0, 2, 4, 6, 1, 3, 5, 7)
    codes, scales, values = _integers(w, zeros)
    return {"qweight": pack(codes.T, order), "qzeros": pack(zeros.T, order), "scales": scales}, values


def compressed_tensors(w, preset, **changes):
    """That package chooses the scales, packs, and gives the values."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"])
    how = scheme.weights = scheme.weights.model_copy(update=changes)
    height, length = how.block_structure or (None if how.strategy == "tensor" else 1, how.group_size)
    maxima, _ = _block_maxima(w, height, length)
    maxima = maxima.flatten() if how.strategy == "tensor" else maxima
    state = {"weight_global_scale": generate_gparam(w.min(), w.max())} if how.strategy == "tensor_group" else {}
    minima = -maxima if how.symmetric else -maxima * torch.rand_like(maxima)
    scales, zeros = calculate_qparams(minima, maxima, how, state.get("weight_global_scale"))
    compressor = BaseCompressor.get_value_from_registry(infer_module_format(torch.nn.Linear, scheme).value)
    tensors = compressor.compress(state | {"weight": w, "weight_scale": scales, "weight_zero_point": zeros}, scheme)
    return tensors, compressor.decompress(tensors, scheme)["weight"].float()


def _preset(preset, **changes):
    return "compressed-tensors", partial(compressed_tensors, preset=preset, **changes)


LAYOUTS = {
    "fp8 blocks": ("fp8", fp8),
    "fp8 small blocks": ("fp8", partial(fp8, height=32, length=64)),
    "modelopt": ("modelopt", modelopt),
    "gptq": ("gptq", gptq),
    "awq": ("awq", awq),
    "W4A16": _preset("W4A16", group_size=32),
    "W4A16_ASYM": _preset("W4A16_ASYM", group_size=32),
    **{name: _preset(name) for name in ("FP8", "FP8_DYNAMIC", "NVFP4", "MXFP4", "MXFP8")},
}
"""The `quant_method` and the writer of each."""
