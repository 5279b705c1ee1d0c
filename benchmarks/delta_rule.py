"""The delta-rule workloads: bfloat16, normal inputs, q and k normalised in the call."""

import importlib
import inspect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import verglas.torch

from .harness import Call, Case, Inputs, relative_error

_RAGGED = (37, 511, 1300, 2048, 96, 3171, 1, 1028)
_DIFFERENTIATED = ("q", "k", "v", "g", "beta", "b", "w", "A_log", "dt_bias")
_Function = Callable[..., tuple[Tensor, Tensor | None]]
_OURS: dict[str, _Function] = {
    "gdn": verglas.torch.gated_delta_net,
    "kda": verglas.torch.kimi_delta_attention,
    "gdn2": verglas.torch.gated_delta_net_v2,
    "gdp": partial(verglas.torch.gated_delta_product, num_householder=2),
}
_FLA = {"gdn": "gated_delta_rule", "kda": "kda", "gdn2": "gdn2"}


@dataclass(frozen=True)
class Workload:
    variant: str
    name: str
    lengths: tuple[int, ...]
    k_heads: int = 32
    v_heads: int = 32
    key_size: int = 128
    value_size: int = 128
    steepness: float = 1
    """Multiplies the log decay."""
    common_key: float = 0
    """Multiplies one normal vector for each head, which is added to all its keys."""
    dtype: torch.dtype = torch.bfloat16

    @property
    def packed(self) -> bool:
        return len(set(self.lengths)) > 1


def _gpu_workloads() -> Iterator[Workload]:
    for variant, k_heads in (("gdn", 16), ("kda", 32), ("gdn2", 32)):
        large = Workload(variant, "4x8k", (8192,) * 4, k_heads)
        yield from (replace(large, name="1x8k", lengths=(8192,)), large, replace(large, name="ragged", lengths=_RAGGED))
        yield from (replace(large, name="no-decay", steepness=1e-30), replace(large, name="steep", steepness=100))
        yield from (replace(large, name=f"{heads}-heads", k_heads=16, v_heads=heads) for heads in (16, 48, 64))
        yield from (
            replace(large, name="d64", key_size=64, value_size=64),
            replace(large, name="short", lengths=(20, 44) * 128),
        )
        yield replace(large, name="4x8k-fp16", dtype=torch.float16)
    yield Workload("gdn", "8x1k", (1024,) * 8, 16)
    yield Workload("gdn", "1x512", (512,), 16)
    yield Workload("gdn", "tp8", (32768,), 2, 8)
    yield Workload("kda", "tp4", (32768,), 8, 8)
    yield Workload("gdn", "1x128k", (131072,), 16)
    yield Workload("kda", "8x4k", (4096,) * 8)
    yield Workload("kda", "1x2k", (2048,), 12, 12)
    yield Workload("gdn", "olmo", (8192,) * 2, 30, 30, key_size=96, value_size=192)
    yield Workload("gdn", "d256", (8192,) * 4, 8, 8, key_size=256, value_size=256)
    yield Workload("gdn", "v256", (8192,) * 4, 16, 16, value_size=256)
    yield Workload("gdp", "4x4k", (4096,) * 4, 16)
    yield Workload("gdn", "4x8k-odd", (8191,) * 4, 16)


def _accuracy_workloads() -> Iterator[Workload]:
    for variant in _FLA:
        usual = Workload(variant, "2k", (2048,))
        slow = replace(usual, name="2k-slow", steepness=0.02)
        yield from (usual, slow, replace(slow, name="2k-similar", common_key=4))


def make_inputs(work: Workload, device: torch.device, backward: bool = False) -> Inputs:
    batch, tokens = (1, sum(work.lengths)) if work.packed else (len(work.lengths), work.lengths[0])
    updates = 2 * tokens if work.variant == "gdp" else tokens

    def normal(*shape: int) -> Tensor:
        return torch.randn(batch, *shape, device=device, dtype=work.dtype)

    inputs: Inputs = {
        "q": normal(tokens, work.k_heads, work.key_size),
        "k": normal(updates, work.k_heads, work.key_size),
        "v": normal(updates, work.v_heads, work.value_size),
    }
    inputs["k"] += work.common_key * torch.randn(work.k_heads, work.key_size, device=device)
    if work.variant in ("gdn", "gdp"):
        inputs["g"] = -0.05 * work.steepness * torch.nn.functional.softplus(normal(tokens, work.v_heads).float())
    else:
        inputs["g"] = normal(tokens, work.v_heads, work.key_size)
        inputs["A_log"] = torch.rand(work.v_heads, device=device) + torch.tensor(work.steepness).log()
        inputs["dt_bias"] = torch.rand(work.v_heads * work.key_size, device=device) - 4
        inputs["use_gate_in_kernel"] = True
    if work.variant == "gdn2":
        inputs["b"] = normal(tokens, work.v_heads, work.key_size).sigmoid()
        inputs["w"] = normal(tokens, work.v_heads, work.value_size).sigmoid()
    else:
        inputs["beta"] = normal(updates, work.v_heads).sigmoid()
    if work.packed:
        inputs["cu_seqlens"] = torch.tensor([0, *itertools.accumulate(work.lengths)], device=device, dtype=torch.int32)
    if backward:
        inputs["d_o"] = normal(tokens, work.v_heads, work.value_size)
    return inputs


def _run(function: _Function, inputs: Inputs) -> dict[str, Tensor]:
    """The output, and with `d_o` among the inputs also the gradients, under their inputs' names."""
    if "d_o" not in inputs:
        return {"o": function(**inputs, use_qk_l2norm_in_kernel=True, output_final_state=True)[0]}
    leaves = {name: inputs[name].detach().requires_grad_() for name in _DIFFERENTIATED if name in inputs}
    others = {name: x for name, x in inputs.items() if name not in leaves and name != "d_o"}
    o, _ = function(**leaves, **others, use_qk_l2norm_in_kernel=True)
    return {"o": o, **dict(zip(leaves, torch.autograd.grad(o, list(leaves.values()), inputs["d_o"]), strict=True))}


def _error(work: Workload, inputs: Inputs, results: dict[str, Tensor]) -> float:
    """The worst error against `reference`, on the last batch row and the last four key heads with their value heads."""
    share = min(4, work.k_heads) / work.k_heads

    def part(name: str, x: Any) -> Any:
        if not isinstance(x, Tensor) or name == "cu_seqlens":
            return x.cpu() if isinstance(x, Tensor) else x
        x = x[-round(share * len(x)) :] if x.dim() == 1 else x[-1:, :, -round(share * x.shape[2]) :]
        return x.detach().float().cpu()

    expected = _run(
        partial(_OURS[work.variant], engine="reference"), {name: part(name, x) for name, x in inputs.items()}
    )
    # The gate's parameters have one gradient for the whole batch.
    return max(relative_error(part(name, results[name]), x) for name, x in expected.items() if x.dim() > 1)


def _fla(variant: str) -> Call:
    return partial(_run, getattr(importlib.import_module(f"fla.ops.{_FLA[variant]}"), f"chunk_{_FLA[variant]}"))


def _transformers() -> Call:
    module = importlib.import_module("transformers.models.qwen3_5.modeling_qwen3_5")
    function = inspect.unwrap(module.torch_chunk_gated_delta_rule)
    return partial(_run, lambda q, k, v, **rest: function(q, k, v, **rest))


def cases(device: torch.device, engine: str | None) -> Iterator[Case]:
    on_gpu = device.type == "cuda"
    for work in itertools.chain(_gpu_workloads() if on_gpu else (), _accuracy_workloads()):
        peers: dict[str, Callable[[], Call]] = {}
        if on_gpu and work.variant in _FLA:
            peers["FLA"] = partial(_fla, work.variant)
        elif work.variant == "gdn":
            peers["Transformers"] = _transformers
        for pass_name, backward, tolerance in (("fwd", False, 0.01), ("fwd+bwd", True, 0.025)):
            yield Case(
                workload=f"{work.variant}-{work.name}",
                pass_name=pass_name,
                make_inputs=partial(make_inputs, work, device, backward),
                call=partial(_run, partial(_OURS[work.variant], engine=engine)),
                error=partial(_error, work),
                tolerance=tolerance,
                peers=peers,
            )
