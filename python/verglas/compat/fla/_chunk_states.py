"""FLA's `return_intermediate_states`: the state that enters each chunk of each sequence."""

from itertools import accumulate, pairwise

import torch
from torch import Tensor

from verglas.compat.fla._arguments import GATES, Arguments, Function, attend

# Checkpoints lie at multiples of this many tokens.
_BLOCK = 64


class _Chunks:
    """Numbers the chunks of all sequences in order, as FLA does. A sequence's last chunk may be short."""

    def __init__(self, offsets: list[int], size: int, device: torch.device) -> None:
        self.size = size
        lengths = [end - begin for begin, end in pairwise(offsets)]
        first_checkpoints = list(accumulate((length // _BLOCK for length in lengths), initial=0))
        rows = [
            (n, token, offsets[n] + token, first_checkpoints[n] + token // _BLOCK - 1)
            for n, length in enumerate(lengths)
            for token in range(0, length, size)
        ]
        table = torch.tensor(rows, dtype=torch.int64, device=device).view(-1, 4)
        # For each chunk: its sequence, its first token there and in the call, and the last checkpoint before it.
        self.sequence, self.token, begins, self.checkpoint = table.unbind(1)
        self.offsets = torch.cat([begins, begins.new_tensor(offsets[-1:])])


def _advance_within_blocks(function: Function, arguments: Arguments, chunks: _Chunks, states: Tensor) -> None:
    """Finds the states of the chunks that start inside a block, by running the chunk before each from its own state."""
    packed = {name: arguments[name].flatten(0, 1)[None] for name in ("q", "k", "v", *GATES) if name in arguments}
    packed |= {"cu_seqlens": chunks.offsets, "state_pool": states}
    for token in range(chunks.size, _BLOCK, chunks.size):
        targets = (chunks.token % _BLOCK == token).nonzero()[:, 0]
        states[targets] = states[targets - 1]
        slots = torch.full_like(chunks.token, -1).index_copy_(0, targets - 1, targets)
        changes = {"initial_state": None, "output_final_state": False, "state_indices": slots}
        attend(function, {**arguments, **packed, **changes})


def attend_with_chunk_states(
    function: Function, arguments: Arguments, chunk_size: int, cu_seqlens_cpu: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor]:
    """o, the final state, and the float32 states [B,chunks,HV,K,V]. The offsets are read on the host, as in FLA."""
    if torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in arguments.values()):
        raise ValueError("an input requires a gradient, but return_intermediate_states is forward only")
    if chunk_size not in (16, 32, 64):
        raise ValueError(f"chunk_size is {chunk_size}, but it must be 16, 32 or 64")
    batch, tokens, heads, value_size = (v := arguments["v"]).shape
    key_size = arguments["k"].shape[-1]
    shape = (heads, value_size, key_size) if arguments.get("state_v_first") else (heads, key_size, value_size)
    # One spare checkpoint gives the chunks that have none something to index.
    checkpoints = v.new_zeros((batch * (tokens // _BLOCK) + 1, *shape), dtype=torch.float32)
    o, final_state = attend(function, {**arguments, "checkpoints": checkpoints, "checkpoint_every_n_tokens": _BLOCK})

    if "cu_seqlens" in arguments:
        offsets = (arguments["cu_seqlens"] if cu_seqlens_cpu is None else cu_seqlens_cpu).tolist()
    else:
        offsets = [n * tokens for n in range(batch + 1)]
    chunks = _Chunks(offsets, chunk_size, v.device)
    states, is_first = checkpoints[chunks.checkpoint], chunks.token == 0
    states[is_first] = arguments["initial_state"][chunks.sequence[is_first]] if "initial_state" in arguments else 0
    _advance_within_blocks(function, arguments, chunks, states)
    return o, final_state, states.view(batch, len(states) // max(batch, 1), *shape)
