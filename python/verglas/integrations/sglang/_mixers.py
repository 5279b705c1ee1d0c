"""Runs GDN, KDA and Mamba-2 layers for one of SGLang's linear-attention backends."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from verglas.integrations._servers.mixers import Pools, Rows, decodes, run_delta_rule, run_mamba2


def parents_of(first_children: Tensor, next_siblings: Tensor) -> Tensor:
    """Each draft's parent, or -1. Only links to later drafts count, since rows of padding hold any."""
    count = first_children.shape[1]
    own = torch.arange(count, device=first_children.device).expand_as(first_children)

    def source_of(links: Tensor, default: Tensor) -> Tensor:
        targets = torch.where((links > own) & (links < count), links, count).long()
        return torch.cat([default, default[:, :1]], 1).scatter(1, targets, own)[:, :count]

    eldest = source_of(next_siblings, own)
    for _ in range((count - 1).bit_length()):  # Each round doubles the siblings that a link skips.
        eldest = eldest.gather(1, eldest)
    return source_of(first_children, torch.full_like(own, -1)).gather(1, eldest)


def _prompts(batch: Any, metadata: Any, offsets: Tensor, slots: Tensor) -> dict[str, Tensor]:
    count = len(slots)
    keywords = {
        "cu_seqlens": offsets,
        "state_indices": slots,
        "has_initial_state": batch.extend_prefix_lens[:count] > 0,
    }
    if metadata.has_mamba_track_mask:
        is_tracked = batch.mamba_track_mask[:count]
        keywords["checkpoint_offsets"] = batch.mamba_track_aligned_lens()[:count] * is_tracked
        keywords["checkpoint_indices"] = metadata.mamba_track_indices[:count] * is_tracked
    return keywords


class Mixers:
    """Reads each step's requests from the backend, and runs its layers.

    Args:
        draft_rows: gives each request's row in the backend's pools of drafts, from the batch and the slots.
    """

    def __init__(self, backend: Any, draft_rows: Callable[[Any, Tensor], Tensor], *, batch_invariant: bool) -> None:
        self._backend, self._draft_rows, self._batch_invariant = backend, draft_rows, batch_invariant
        self._last_step: tuple[Any, int, Rows] | None = None

    def _read_rows(self, batch: Any) -> Rows:
        metadata = self._backend.forward_metadata
        slots = metadata.mamba_cache_indices
        if batch.logical_forward_mode.is_decode_or_idle():
            return decodes(slots)
        slots = slots[: len(metadata.query_start_loc) - 1]
        offsets = metadata.query_start_loc[: len(slots) + 1]
        if not batch.forward_mode.is_target_verify():
            return Rows(_prompts(batch, metadata, offsets, slots))
        keywords = {"cu_seqlens": offsets, "state_indices": slots}
        keywords["draft_indices"] = self._draft_rows(batch, slots)[: len(slots)]
        if metadata.retrieve_next_token is not None:
            parents = parents_of(metadata.retrieve_next_token, metadata.retrieve_next_sibling)
            keywords["draft_parents"] = torch.nn.functional.pad(parents, (0, 0, 0, len(slots) - len(parents)), value=-1)
        return Rows(keywords)

    def _step(self, layer_id: int, batch: Any, *, channels_first: bool) -> tuple[Rows, Pools, Any]:
        """The first layer of each pass reads the rows, so a capture holds that work even after a warm-up."""
        metadata, last = self._backend.forward_metadata, self._last_step
        rows = last[2] if last and last[0] is metadata and last[1] < layer_id else self._read_rows(batch)
        self._last_step = metadata, layer_id, rows

        cache = self._backend.state_layer_cache(layer_id)
        if "draft_indices" in rows.keywords:
            drafts = slice(None), slice(batch.spec_info.draft_token_num)
            windows, states = cache.intermediate_conv_window[0][drafts], cache.intermediate_ssm[drafts]
            rows = Rows({**rows.keywords, "draft_states": (windows if channels_first else windows.mT, states)})
        return rows, (cache.conv[0] if channels_first else cache.conv[0].mT, cache.temporal), cache

    def _track_decodes(self, rows: Rows, layer_id: int | None, batch: Any, cache: Any) -> None:
        """SGLang copies the states that have reached a boundary of its prefix cache, with an id at the last layer."""
        if "cu_seqlens" not in rows.keywords:
            slots = rows.keywords["state_indices"]
            self._backend._track_mamba_state_decode(batch, cache.conv[0], cache.temporal, slots, layer_id)

    def delta_rule(
        self, layer: Any, batch: Any, qkv: Tensor, a: Tensor, b: Tensor, out: Tensor | None, *, is_kda: bool
    ) -> Tensor:
        """Gives `[1,T,HV,V]`. The gates are `[T,*]` or `[1,T,...]`."""
        out = qkv.new_empty(1, len(qkv), layer.num_v_heads, layer.head_v_dim) if out is None else out
        if len(qkv) == 0:
            return out
        rows, pools, cache = self._step(layer.layer_id, batch, channels_first=not is_kda)
        g, beta = (x if x.dim() == 2 else x[0] for x in (a, b))
        options = {"k_heads": layer.num_k_heads, "key_size": layer.head_k_dim, "batch_invariant": self._batch_invariant}
        options |= {"variant": "kimi_delta_attention", "lower_bound": layer.lower_bound} if is_kda else {}
        options |= {"conv_weight": layer.conv_weights, "conv_bias": layer.bias}
        run_delta_rule(
            rows, pools, qkv=qkv, beta=beta, g=g, out=out[0], A_log=layer.A_log, dt_bias=layer.dt_bias, **options
        )
        self._track_decodes(rows, layer.layer_id, batch, cache)
        return out

    def packed_gated_delta_net(self, layer: Any, batch: Any, qkvz: Tensor, ba: Tensor) -> tuple[Tensor, Tensor]:
        """For the projections as Qwen3.5 passes them in a decode step. Also gives z, as `[T,HV,V]`."""
        (qkv, z), (b, a) = qkvz.split([len(layer.conv_weights), layer.v_dim], 1), ba.chunk(2, 1)
        y = self.delta_rule(layer, batch, qkv, a, b, None, is_kda=False)
        return y, z.unflatten(1, (layer.num_v_heads, layer.head_v_dim))

    def mamba2(self, mixer: Any, layer_id: int, batch: Any, projected: Tensor) -> Tensor:
        """Gives `[T,H P]`, the input of the gated norm."""
        rows, pools, cache = self._step(layer_id, batch, channels_first=True)
        y = run_mamba2(mixer, rows, pools, projected, batch_invariant=self._batch_invariant)
        self._track_decodes(rows, None, batch, cache)
        return y if len(y) == len(projected) else torch.nn.functional.pad(y, (0, 0, 0, len(projected) - len(y)))
