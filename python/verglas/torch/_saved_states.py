"""What the delta rule's forward pass keeps so that its backward pass need not scan the state again."""

import torch
from torch import Tensor

from verglas._engines import runs_on_hopper
from verglas.torch._runtime import Engines, engine_names

_runs_on_hopper = torch.compiler.assume_constant_result(runs_on_hopper)


def are_worth_saving(q: Tensor, engine: Engines) -> bool:
    """Only `hopper` reads them."""
    return q.is_cuda and q.dtype != torch.float32 and _runs_on_hopper(str(q.device), engine_names(engine))


def empty_saved_states(q: Tensor, variant: str, rows: int, key_size: int, value_size: int) -> Tensor | None:
    """For a fake: the size that `saved_states_spec` gives in C++. `rows` counts those of v, over all heads."""
    if not q.is_cuda:
        return None
    keys, values = (key_size + 15) // 16 * 16, (value_size + 63) // 64 * 64
    by_row = (keys * values // 32 + 2 * values) * 25 // 24
    if variant in ("kimi_delta_attention", "gated_delta_net_v2"):
        by_row = by_row + 600 if key_size <= 128 else 0
    return q.new_empty(rows * by_row, dtype=torch.uint8)
