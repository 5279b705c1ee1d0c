"""What the delta rule's forward pass keeps so that its backward pass need not scan the state again."""

import torch
from torch import Tensor

from verglas._engines import runs_on_hopper
from verglas.torch._runtime import Engines, engine_names

_runs_on_hopper = torch.compiler.assume_constant_result(runs_on_hopper)


def are_worth_saving(q: Tensor, engine: Engines) -> bool:
    """Only `hopper` reads them."""
    return q.is_cuda and q.dtype != torch.float32 and _runs_on_hopper(str(q.device), engine_names(engine))


def empty_saved_states(
    v: Tensor, cu_seqlens: Tensor | None, variant: str, heads: int, key_size: int, value_size: int
) -> Tensor | None:
    """For a fake: the size that `saved_states_spec` gives in C++. Only the dtype and the first two sizes of v count."""
    if not v.is_cuda:
        return None
    batch, updates = v.shape[:2]
    keys, values = (key_size + 15) // 16 * 16, (value_size + 63) // 64 * 64
    rows, by_row = batch * updates * heads, (keys * values // 32 + 2 * values) * 25 // 24
    if variant in ("kimi_delta_attention", "gated_delta_net_v2"):
        return v.new_empty(rows * (by_row + 600) if key_size <= 128 else 0, dtype=torch.uint8)

    def blocks_of(length: int) -> int:
        if cu_seqlens is None:
            return batch * ((updates + length - 1) // length)
        return updates // length + cu_seqlens.shape[0] - 1

    by_chunk = 2 * values * (keys + (v.dtype == torch.float16))
    usable = heads * (blocks_of(64) * by_chunk + blocks_of(8) * 16 * values) + 512
    return v.new_empty(torch.sym_min(rows * by_row, usable), dtype=torch.uint8)
