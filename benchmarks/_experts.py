"""The mixtures of experts that the matmul and layer workloads share."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor


class Mixture(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    tokens: int

    def route(self, device: torch.device, skewed: bool = False) -> tuple[Tensor, Tensor]:
        """The weights and indices of the top-k of normal logits. If `skewed`, half of all choices are of one expert."""
        logits, indices = torch.randn(self.tokens, self.experts, device=device).topk(self.top_k)
        if skewed:
            indices[::2] = 0
        return logits.softmax(1), indices

    def offsets_of(self, indices: Tensor) -> Tensor:
        return indices.flatten().bincount(minlength=self.experts).cumsum(0).int()


MIXTURES = {
    "moe-qwen": Mixture(256, 8, 2048, 512, 8192),
    "moe-kimi": Mixture(256, 8, 2304, 1024, 8192),
    "moe-dsv3": Mixture(8, 2, 7168, 2048, 16384),
    "moe-oss": Mixture(32, 4, 2880, 2880, 8192),
}


def normal(*shape: int, device: torch.device, deviation: float = 1) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(std=deviation)


def swiglu(c: Tensor) -> Tensor:
    gate, value = c.chunk(2, dim=1)
    return torch.nn.functional.silu(gate) * value


@cache
def compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return torch.compile(function, dynamic=False)
