"""The options on states and checkpoints that cuDNN Frontend's recurrences share, as keywords of Verglas's."""

from typing import Any

import torch
from torch import Tensor

from verglas.compat.cudnn._arguments import Arguments, unsupported


def state_keywords(given: Arguments) -> dict[str, Any]:
    state, indices = given["initial_state"], given["state_indices"]
    if state is None and (given["overwrite_initial_state"] or indices is not None):
        raise ValueError("overwrite_initial_state and state_indices need initial_state")
    if given["overwrite_initial_state"] or (indices is not None and given["output_final_state"]):
        return {"state_pool": state, "state_indices": indices}
    if indices is None:
        return {"initial_state": state, "output_final_state": given["output_final_state"]}
    # The pool is only read, so the call updates a copy of its slots. An index outside the pool is padding there too.
    inside = (indices >= 0) & (indices < state.shape[0])
    places = torch.arange(indices.shape[0], device=indices.device)
    return {"state_pool": state[indices.where(inside, 0)], "state_indices": places.where(inside, -1)}


def checkpoint_keywords(given: Arguments, v: Tensor, key_size: int) -> dict[str, Any]:
    """v has the values as a batch of one."""
    rows, updates = given["checkpoint_every_n_tokens"], given.get("num_householder", 1)
    if rows == 0:
        return {}
    if not given["checkpoint_after_block"] or rows % (64 * updates) != 0:
        raise unsupported(
            f"checkpoint_every_n_tokens without checkpoint_after_block, or that is no multiple of {64 * updates}"
        )
    shape = (v.shape[1] // rows, *v.shape[2:], key_size)
    return {"checkpoints": v.new_zeros(shape, dtype=torch.float32), "checkpoint_every_n_tokens": rows // updates}


def results_of(given: Arguments, keywords: Arguments, o: Tensor, final_state: Tensor | None) -> list[Tensor]:
    """From those of the call that took these `keywords`."""
    if given["output_final_state"] or given["overwrite_initial_state"]:
        final_state = keywords.get("state_pool", final_state)
    results = [o[0], o.new_empty(0, dtype=torch.float32) if final_state is None else final_state]
    if "checkpoints" in keywords:
        results.append(keywords["checkpoints"].to(given["checkpoint_dtype"] or o.dtype))
    return results
