"""What may arrive in a function's `**kwargs`. FLA drops those that it does not read, misspelt options too."""

from collections.abc import Collection, Mapping
from typing import Any

# These change the result, unless they are None or False. The last three are those of vLLM's copy of FLA.
_UNSUPPORTED = ("cp_context", "head_first", "ssm_state_indices", "num_accepted_tokens", "inplace_final_state")
# FLA's layers pass these to tune its kernels.
_TUNING = (
    "chunk_indices",
    "chunk_size",
    "cu_seqlens_cpu",
    "disable_recompute",
    "max_num_seqs",
    "safe_gate",
    "use_graph",
)
# The models of Transformers hand the keywords of their own call down to FLA.
_OF_MODELS = (
    "cache_position",
    "is_causal",
    "max_length_k",
    "max_length_q",
    "num_items_in_batch",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "position_ids",
    "use_cache",
)
# They pass these too, which can be dropped only if `cu_seqlens` says the same.
_OF_PACKED_MODELS = ("cu_seq_lens_k", "cu_seq_lens_q", "seq_idx")


def check_keywords(function: str, kwargs: Mapping[str, Any], reads: Collection[str], is_packed: bool) -> None:
    """Raise unless each keyword is one that `function` reads, or one that cannot change its result."""
    for name, value in kwargs.items():
        if name in reads or name in _TUNING or name in _OF_MODELS:
            continue
        if name in _UNSUPPORTED:
            if value is not None and value is not False:
                raise NotImplementedError(f"verglas.compat.fla does not support {name}")
        elif name not in _OF_PACKED_MODELS:
            raise TypeError(f"{function}() got an unexpected keyword argument '{name}'")
        elif value is not None and not is_packed:
            raise TypeError(f"{function}() does not read '{name}'; give the sequences' offsets as cu_seqlens")
