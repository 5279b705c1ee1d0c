"""One token for each sequence of a batch, on V-first states in a pool, with the delta-rule workloads' inputs."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import verglas.torch

from . import delta_rule
from .harness import Case, Inputs, relative_error


def _make_inputs(work: delta_rule.Workload, dtype: torch.dtype, device: torch.device) -> Inputs:
    pool = torch.randn(len(work.lengths), work.v_heads, 128, 128, device=device, dtype=dtype)
    return {**delta_rule.make_inputs(work, device), "state_pool": pool}


def _step(inputs: Inputs, engine: str | None) -> tuple[Tensor, Tensor]:
    function = verglas.torch.gated_delta_net if inputs["g"].dim() == 3 else verglas.torch.kimi_delta_attention
    return function(**inputs, use_qk_l2norm_in_kernel=True, state_v_first=True, engine=engine)[0], inputs["state_pool"]


def _error(inputs: Inputs, results: tuple[Tensor, Tensor]) -> float:
    """On the last two sequences."""
    last = {
        name: (x[-2:] if x.dim() > 1 else x).float().cpu() if isinstance(x, Tensor) else x for name, x in inputs.items()
    }
    return max(relative_error(x[-2:], right) for x, right in zip(results, _step(last, "reference"), strict=True))


def cases(device: torch.device, engine: str | None) -> Iterator[Case]:
    for variant, k_heads in (("gdn", 16), ("kda", 32)):
        for batch, dtype in ((1, torch.float32), (32, torch.float32), (256, torch.float32), (256, torch.bfloat16)):
            work = delta_rule.Workload(variant, f"decode-{batch}", (1,) * batch, k_heads)
            yield Case(
                workload=f"{variant}-{work.name}",
                pass_name="step" if dtype == torch.float32 else "step, bfloat16 state",
                make_inputs=partial(_make_inputs, work, dtype, device),
                call=partial(_step, engine=engine),
                error=_error,
                tolerance=0.005,
            )
