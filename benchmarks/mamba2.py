"""Mamba-2 in bfloat16, with D, dt_bias and the softplus. Unless the name says otherwise, with Nemotron-H's heads."""

import importlib
import inspect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import verglas.torch

from .harness import Call, Case, Inputs, relative_error

_DIFFERENTIATED = ("x", "dt", "A", "B", "C", "D", "dt_bias")


@dataclass(frozen=True)
class Workload:
    name: str
    lengths: tuple[int, ...]
    heads: int = 128
    head_size: int = 64
    state_size: int = 128
    groups: int = 8
    steepness: float = 1
    """Multiplies A."""
    dtype: torch.dtype = torch.bfloat16


def _gpu_workloads() -> Iterator[Workload]:
    one = Workload("1x8k", (8192,))
    yield from (one, Workload("4x8k", (8192,) * 4), Workload("ragged", (37, 511, 1300, 2048, 96, 3171, 1, 1028)))
    yield from (replace(one, name="no-decay", steepness=1e-30), replace(one, name="steep", steepness=100))
    yield from (replace(one, name="fp16", dtype=torch.float16), replace(one, name="size-80", head_size=80))
    yield from (Workload("1x512", (512,)), Workload("tp8", (32768,), 16, groups=1))
    for batch in (1, 4):
        yield Workload(f"granite-{batch}x8k", (8192,) * batch, 48, groups=1)
        yield Workload(f"falcon-{batch}x8k", (8192,) * batch, 24, 128, 256, 1)


def make_inputs(work: Workload, device: torch.device, trains: bool = False) -> Inputs:
    """A and dt_bias are spread as models initialise them."""
    packed = len(set(work.lengths)) > 1
    tokens = (1, sum(work.lengths)) if packed else (len(work.lengths), work.lengths[0])
    uniform = partial(torch.rand, work.heads, device=device)
    inputs: Inputs = {
        name: torch.randn(*tokens, work.groups, work.state_size, device=device, dtype=work.dtype) for name in "BC"
    }
    inputs["x"] = torch.randn(*tokens, work.heads, work.head_size, device=device, dtype=work.dtype)
    inputs["dt"] = torch.randn(*tokens, work.heads, device=device, dtype=work.dtype)
    inputs |= {"A": -work.steepness * (1 + 15 * uniform()), "D": uniform(), "dt_bias": -7 + 4.7 * uniform()}
    if packed:
        inputs["cu_seqlens"] = torch.tensor([0, *itertools.accumulate(work.lengths)], device=device)
    if trains:
        inputs = {name: x.requires_grad_(name in _DIFFERENTIATED) for name, x in inputs.items()}
        inputs["d_y"] = torch.randn_like(inputs["x"])
    return inputs


def _with_gradients(forward: Call, inputs: Inputs) -> list[Tensor]:
    y = forward({name: x for name, x in inputs.items() if name != "d_y"})
    if "d_y" not in inputs:
        return [y]
    return [y, *torch.autograd.grad(y, [inputs[name] for name in _DIFFERENTIATED], inputs["d_y"])]


def _ours(engine: str | None) -> Call:
    return partial(_with_gradients, lambda inputs: verglas.torch.mamba2(**inputs, dt_softplus=True, engine=engine)[0])


def _peer(module: str, name: str) -> Call:
    function: Any = getattr(importlib.import_module(module), name, None)
    if function is None:
        raise ImportError(f"{module} has no {name}")
    function = inspect.unwrap(function)  # Transformers wraps its PyTorch path in a search for kernels.

    def forward(x: Inputs) -> Any:
        tensors = [x[name] for name in ("x", "dt", "A", "B", "C")]
        return function(*tensors, chunk_size=128, D=x["D"], dt_bias=x["dt_bias"], dt_softplus=True).to(x["x"].dtype)

    return partial(_with_gradients, forward)


def _last_heads(inputs: Inputs, count: int) -> Inputs:
    """Of the last sequence or row, in float32 on the CPU."""
    last = {name: inputs[name][-count:] for name in ("A", "D", "dt_bias")}
    last |= {name: inputs[name][-1:, :, -count:] for name in ("x", "dt", "d_y") if name in inputs}
    last |= {name: inputs[name][-1:, :, -1:] for name in "BC"}
    if "state_pool" in inputs:
        last["state_pool"] = inputs["state_pool"][-1:, -count:]
    last = {
        name: x.detach().float().cpu().requires_grad_("d_y" in inputs and name != "d_y") for name, x in last.items()
    }
    return last | {name: inputs[name].cpu() for name in inputs.keys() & {"cu_seqlens"}}


def _error(inputs: Inputs, results: list[Tensor]) -> float:
    """On the last group of heads, against `cpu` in float32: y, and the gradients that have a value for each token."""
    count = inputs["x"].shape[2] // inputs["B"].shape[2] if "d_y" in inputs else 4
    pairs = zip(results, _ours("cpu")(_last_heads(inputs, count)), strict=True)
    return max(relative_error(got[-1:, :, -x.shape[2] :], x) for got, x in pairs if x.dim() > 1)


def _make_step_inputs(batch: int, dtype: torch.dtype, device: torch.device) -> Inputs:
    work = Workload("decode", (1,) * batch)
    pool = torch.randn(batch, work.heads, work.head_size, work.state_size, device=device, dtype=dtype)
    return make_inputs(work, device) | {"state_pool": pool}


def cases(device: torch.device, engine: str | None) -> Iterator[Case]:
    if device.type == "cuda":
        workloads = list(_gpu_workloads())
        peers = {"mamba_ssm": partial(_peer, "mamba_ssm.ops.triton.ssd_combined", "mamba_chunk_scan_combined")}
    else:
        workloads = [Workload("2k", (2048,))]
        peers = {"Transformers": partial(_peer, "transformers.models.mamba2.modeling_mamba2", "mamba2_chunk_scan")}
    for work, trains in itertools.product(workloads, (False, True)):
        yield Case(
            workload=f"mamba2-{work.name}",
            pass_name="fwd+bwd" if trains else "fwd",
            make_inputs=partial(make_inputs, work, device, trains),
            call=_ours(engine),
            error=_error,
            tolerance=0.008 if trains else 0.003,
            peers=peers if len(set(work.lengths)) == 1 else {},
        )
    for batch, dtype in ((1, torch.float32), (32, torch.float32), (256, torch.float32), (256, torch.bfloat16)):
        if device.type == "cuda" or batch <= 32:
            name = "step" if dtype == torch.float32 else "step, bfloat16 state"
            yield Case(
                f"mamba2-decode-{batch}",
                name,
                partial(_make_step_inputs, batch, dtype, device),
                _ours(engine),
                _error,
                0.003,
            )
