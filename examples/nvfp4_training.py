"""Trains the first GEMM of a mixture of experts with NVFP4 operands, forward and in the weight gradient."""

import torch
from torch import Tensor

import verglas.torch as vt


def weight_gradient(dy: Tensor, x: Tensor, offsets: Tensor) -> Tensor:
    """The sum runs along tokens, so that is where blocks lie. A shared rotation spreads outliers and cancels in it."""
    signs = torch.randn(16, device=x.device)
    quantized_dy, padded_offsets = vt.quantize_tokens(dy, offsets, "nvfp4", hadamard=16, signs=signs)
    quantized_x, _ = vt.quantize_tokens(x, offsets, "nvfp4", hadamard=16, signs=signs)
    return vt.grouped_matmul_wgrad(quantized_dy, quantized_x, padded_offsets, out_dtype=torch.float32)


def train(device: str, steps: int = 10) -> list[float]:
    """Fit float32 master weights to a random teacher's outputs. Returns the mean squared error before each step."""
    torch.manual_seed(0)
    offsets = torch.tensor([200, 200, 471, 700], device=device)
    x = torch.randn(700, 64, dtype=torch.bfloat16, device=device)
    teacher, w = torch.randn(2, 4, 96, 64, device=device) / 8
    target = vt.grouped_matmul(x, teacher.bfloat16(), offsets)
    assert isinstance(target, Tensor)
    losses = []
    for _ in range(steps):
        y = vt.grouped_matmul(vt.quantize(x, "nvfp4"), vt.quantize(w, "nvfp4"), offsets)
        assert isinstance(y, Tensor)
        losses.append(float((y - target).float().square().mean()))
        w -= 2e-3 * weight_gradient(y - target, x, offsets)
    return losses


if __name__ == "__main__":
    for step, loss in enumerate(train("cuda" if torch.cuda.is_available() else "cpu")):
        print(f"step {step}: loss {loss:.3f}")
