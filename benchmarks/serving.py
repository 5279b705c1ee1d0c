"""A server's batches: one call on a float32 pool for prompts, decodes and empty rows, or for drafts.

The peer `apart` makes one call for the prompt and another for the decodes.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import verglas.torch

from . import mamba2
from .harness import Call, Case, Inputs, relative_error

_BATCHES = {"mixed": (2048, *(1,) * 128), "mixed-256": (*(1,) * 256, 1792), "padded": (8192, *(0,) * 1023)}
_RAW: Inputs = {"use_qk_l2norm_in_kernel": True, "use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
_BY_TOKEN = ("q", "k", "v", "g", "beta", "x", "dt", "B", "C")
_HEADS, _SIZE, _CHANNELS = 32, 128, 8192


@dataclass(frozen=True)
class Family:
    function: Callable[..., tuple[Tensor, Tensor | None]]
    make_inputs: Callable[[int, int, torch.device], Inputs]
    """For a number of tokens and of slots."""


def _delta_inputs(k_heads: int, gate: tuple[int, ...], tokens: int, slots: int, device: torch.device) -> Inputs:
    normal = partial(torch.randn, 1, tokens, device=device, dtype=torch.bfloat16)
    inputs: Inputs = {"q": normal(k_heads, _SIZE), "k": normal(k_heads, _SIZE), "v": normal(_HEADS, _SIZE)}
    inputs |= {"g": normal(*gate), "beta": normal(_HEADS)}
    inputs |= {"A_log": torch.rand(_HEADS, device=device), "dt_bias": torch.rand(gate, device=device) - 4}
    return inputs | {"state_pool": torch.randn(slots, _HEADS, _SIZE, _SIZE, device=device)}


def _mamba2_inputs(tokens: int, slots: int, device: torch.device) -> Inputs:
    work = mamba2.Workload("", (tokens,))
    pool = torch.randn(slots, work.heads, work.head_size, work.state_size, device=device)
    return mamba2.make_inputs(work, device) | {"state_pool": pool}


def _conv_inputs(tokens: int, slots: int, device: torch.device) -> Inputs:
    normal = partial(torch.randn, device=device, dtype=torch.bfloat16)
    filters = {"weight": normal(_CHANNELS, 4), "bias": normal(_CHANNELS)}
    return {"x": normal(1, tokens, _CHANNELS), "state_pool": normal(slots, 3, _CHANNELS).mT, **filters}


_FAMILIES = {
    "gdn": Family(
        partial(verglas.torch.gated_delta_net, state_v_first=True, **_RAW), partial(_delta_inputs, 16, (_HEADS,))
    ),
    "kda": Family(
        partial(verglas.torch.kimi_delta_attention, state_v_first=True, **_RAW),
        partial(_delta_inputs, _HEADS, (_HEADS, _SIZE)),
    ),
    "mamba2": Family(partial(verglas.torch.mamba2, dt_softplus=True), _mamba2_inputs),
    "conv": Family(partial(verglas.torch.causal_conv1d, activation="silu"), _conv_inputs),
}


def _batch(family: Family, lengths: tuple[int, ...], drafts: int, device: torch.device) -> Inputs:
    slots = len(lengths) * max(drafts, 1)
    inputs = family.make_inputs(sum(lengths), slots, device)
    inputs["cu_seqlens"] = torch.tensor([0, *itertools.accumulate(lengths)], device=device, dtype=torch.int32)
    inputs["state_indices"] = torch.randperm(slots, device=device, dtype=torch.int32)
    if drafts:
        inputs["state_indices"] = inputs["state_indices"].view(-1, drafts)
        inputs["num_accepted_tokens"] = torch.randint(1, drafts + 1, (len(lengths),), device=device, dtype=torch.int32)
    return inputs


def _together(family: Family, engine: str | None, inputs: Inputs) -> tuple[Tensor, Tensor]:
    return family.function(**inputs, engine=engine)[0], inputs["state_pool"]


def _apart(family: Family, lengths: tuple[int, ...]) -> Call:
    def call(inputs: Inputs) -> list[Tensor]:
        results, first, token = [], 0, 0
        for length, equal in itertools.groupby(lengths):
            count = len(list(equal))
            part = {name: x for name, x in inputs.items() if name != "cu_seqlens"}
            for name in part.keys() & _BY_TOKEN:
                part[name] = part[name][0, token : token + count * length].unflatten(0, (count, length))
            part["state_indices"] = part["state_indices"][first : first + count]
            if length > 0:
                results.append(family.function(**part)[0])
            first, token = first + count, token + count * length
        return results

    return call


def _error(family: Family, inputs: Inputs, results: tuple[Tensor, Tensor]) -> float:
    on_cpu = {name: x.float().cpu() if x.is_floating_point() else x.cpu() for name, x in inputs.items()}
    expected = _together(family, "cpu", on_cpu)
    return max(relative_error(x, right.to(x.device)) for x, right in zip(results, expected, strict=True))


def cases(device: torch.device, engine: str | None) -> Iterator[Case]:
    batches = [(*named, *batch, 0) for named in _FAMILIES.items() for batch in _BATCHES.items()]
    batches += [(name, _FAMILIES[name], "verify-32x4", (4,) * 32, 4) for name in ("gdn", "kda", "mamba2")]
    for name, family, batch, lengths, drafts in batches if device.type == "cuda" else ():
        yield Case(
            workload=f"{name}-{batch}",
            pass_name="step",
            make_inputs=partial(_batch, family, lengths, drafts, device),
            call=partial(_together, family, engine),
            error=partial(_error, family),
            tolerance=0.008,
            peers={} if drafts else {"apart": partial(_apart, family, lengths)},
        )
