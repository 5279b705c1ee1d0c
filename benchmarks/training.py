"""Time and memory of a training step on packed batches, with the layers of `model.py`: python -m benchmarks.training"""

import statistics
import time
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from .model import _VOCABULARY, _models

_LENGTHS = [37, 511, 1300, 2048, 96, 3171, 1, 1028]
_REPEATS = 5
_WITH_A_MASK = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_ALL = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, *_WITH_A_MASK]


def _step(model: Any, lengths: list[int]) -> tuple[float, float]:
    """Its milliseconds, and the GiB that the forward pass keeps for the backward one."""
    positions = torch.cat([torch.arange(n) for n in lengths])[None].cuda()
    ids = torch.randint_like(positions, _VOCABULARY)
    torch.cuda.synchronize()
    start, before = time.perf_counter(), torch.cuda.memory_allocated()
    hidden = model(ids, position_ids=positions, use_cache=False).last_hidden_state
    kept = torch.cuda.memory_allocated() - before
    torch.autograd.grad(hidden, list(model.parameters()), hidden.detach())
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start), kept / 2**30


def _print_row(label: str, model: Any, backends: list[SDPBackend], shortening: range) -> None:
    with sdpa_kernel(backends):
        _step(model, _LENGTHS)
        torch.cuda.reset_peak_memory_stats()
        known = [_step(model, _LENGTHS) for _ in range(_REPEATS)]
        peak = torch.cuda.max_memory_allocated() / 2**30
        new = statistics.median(_step(model, [*_LENGTHS[:-1], _LENGTHS[-1] - n])[0] for n in shortening)
    milliseconds, kept = statistics.median(x for x, _ in known), known[0][1]
    print(f"{label:<44} {milliseconds:8.1f} {new:11.1f} {kept:9.2f} {peak:9.2f}", flush=True)


def main() -> None:
    ours, stock = (model.train() for model in _models(torch.device("cuda")))
    weights = sum(x.nbytes for x in ours.parameters()) / 2**30
    print(f"{torch.cuda.get_device_name()}; {sum(_LENGTHS)} tokens; {weights:.2f} GiB of weights")
    print(f"{'':<44} known ms  new length  kept GiB  peak GiB")
    rows = [
        ("enabled", ours, _ALL),
        ("enabled, attention with a mask, by cuDNN", ours, [SDPBackend.CUDNN_ATTENTION, *_WITH_A_MASK]),
        ("enabled, attention with a mask, cuDNN off", ours, _WITH_A_MASK),
        ("stock", stock, _ALL),
        ("enabled, gradient checkpointing", ours, _ALL),
    ]
    for number, (label, model, backends) in enumerate(rows):
        if "checkpointing" in label:
            model.gradient_checkpointing_enable()
        _print_row(label, model, backends, range(1 + number * _REPEATS, 1 + (number + 1) * _REPEATS))


if __name__ == "__main__":
    main()
