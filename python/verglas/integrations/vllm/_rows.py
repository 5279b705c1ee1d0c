"""Reads the requests of a step from vLLM's attention metadata, which is None in a profiling run."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from verglas.integrations._servers.mixers import Rows, decodes


def _prompts(offsets: Tensor, slots: Tensor, resumes: Tensor, checkpoint: Any) -> dict[str, Tensor]:
    keywords = {"cu_seqlens": offsets, "state_indices": slots, "has_initial_state": resumes}
    if checkpoint is None:
        return keywords
    return keywords | {
        "checkpoint_offsets": checkpoint.checkpoint_offsets,
        "checkpoint_indices": checkpoint.state_indices,
    }


def _drafts(offsets: Tensor, slots: Tensor, accepted: Tensor) -> dict[str, Tensor]:
    return {"cu_seqlens": offsets, "state_indices": slots, "num_accepted_tokens": accepted}


def _merged(m: Any) -> dict[str, Tensor]:
    """vLLM lists the rows with drafts apart from the plain ones. This puts them back in the order of their tokens."""
    drafts, plain = m.num_spec_decodes, m.num_prefills + m.num_decodes
    draft_starts, plain_starts = m.spec_token_indx[m.spec_query_start_loc[:drafts]], m.non_spec_token_indx
    if m.num_prefills > 0:
        plain_starts = plain_starts[m.non_spec_query_start_loc[:plain]]
    starts, order = torch.cat([draft_starts, plain_starts]).sort()

    slots = m.spec_state_indices_tensor[:drafts]
    slots = torch.cat([slots, pad(m.non_spec_state_indices_tensor[:plain, None], (0, slots.shape[1] - 1))])
    keywords = {
        "state_indices": slots,
        "num_accepted_tokens": pad(m.num_accepted_tokens[:drafts], (0, plain), value=-1),
    }
    if m.has_initial_state is not None:
        keywords["has_initial_state"] = pad(m.has_initial_state[:plain], (drafts, 0), value=True)
    if m.checkpoint is not None:
        keywords["checkpoint_offsets"] = pad(m.checkpoint.checkpoint_offsets[:plain], (drafts, 0))
        keywords["checkpoint_indices"] = pad(m.checkpoint.state_indices[:plain], (drafts, 0))
    end = len(m.spec_token_indx) + len(m.non_spec_token_indx)
    return {name: x[order] for name, x in keywords.items()} | {"cu_seqlens": pad(starts, (0, 1), value=end)}


def delta_rule_rows(m: Any) -> Rows:
    if m is None:
        return Rows({})
    if m.num_spec_decodes == 0 and m.num_prefills == 0:
        return decodes(m.non_spec_state_indices_tensor[: m.num_actual_tokens])
    if m.num_spec_decodes == 0:
        slots = m.non_spec_state_indices_tensor[: len(m.has_initial_state)]
        return Rows(_prompts(m.non_spec_query_start_loc, slots, m.has_initial_state, m.checkpoint))
    if m.num_prefills + m.num_decodes == 0:
        return Rows(_drafts(m.spec_query_start_loc, m.spec_state_indices_tensor, m.num_accepted_tokens))
    # Many layers share the metadata. It is new in each step, and such a step is never captured.
    if not hasattr(m, "verglas_rows"):
        m.verglas_rows = Rows(_merged(m))
    rows: Rows = m.verglas_rows
    return rows


def mamba2_rows(m: Any) -> list[Rows]:
    """The decodes or drafts come first, and then the prompts."""
    if m is None:
        return [Rows({})]
    parts, middle = [], m.num_decode_tokens
    if m.num_decodes > 0 and m.num_accepted_tokens is None:
        parts.append(decodes(m.state_indices_tensor_d[:middle, 0]))
    elif m.num_decodes > 0:
        parts.append(Rows(_drafts(m.query_start_loc_d, m.state_indices_tensor_d, m.num_accepted_tokens), slice(middle)))
    if m.num_prefills > 0:
        prompts = _prompts(m.query_start_loc_p, m.state_indices_tensor_p, m.has_initial_states_p, m.checkpoint_meta)
        parts.append(Rows(prompts, slice(middle, None)))
    return parts
