"""The one place that finds the samples of a packed batch.

`position_ids`, offsets, `seq_idx`, a mask of ids and a 4-D mask each say which tokens start a sample within a row. All
that are given must agree. Each token is compared with the last one before it that is not padding.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from verglas.integrations.transformers._modules import note_call
from verglas.torch._private import assert_async

KEYWORD = "verglas_samples"
"""A decoder hands its layers the samples under this keyword: None if the batch is not packed."""
DESCRIPTIONS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx", KEYWORD)
AWAITED = "awaited"
"""A module holds this under `KEYWORD` while its decoder runs a packed batch, unless it holds the samples."""
_OFFSETS = ("cu_seq_lens_q", "cu_seq_lens_k")
_MASK_OF_IDS = "the ids in attention_mask"
_BLOCKED = -1e3
"""An additive mask hides a key with any value below this."""
_IN_A_SAMPLE = "padding lies within a packed sample; move it to the end of the sample or of the row"
_NOT_BLOCK_DIAGONAL = "attention_mask must be causal and block-diagonal in a packed batch, or be left out"
_ROUNDED_IDS = "attention_mask has ids that are too large for its dtype to tell apart; give it an integer dtype"
_HOLE_IN_GRAPH = "padding lies between tokens of a sample; to compile this model, move it to the end of the row"
_WITH_A_CACHE = "the batch is packed, but a cache holds one sequence for each row; call the model without a cache"


class Samples(NamedTuple):
    """They cover the batch. Padding at a row's start is a sample, and other padding ends the sample before it."""

    offsets: Tensor
    """int32 [N+1], in the rows laid end to end."""
    ids: Tensor
    """[B,T]: the number of each token's sample."""
    positions: Tensor
    """The `position_ids`, with which each sample is as it would be alone."""
    longest: int
    is_real: Tensor | None = None
    """[B,T]: whether each token is not padding. Only a compiled call has it, where padding may lie within a sample."""


def _square_mask(mask: Any, rows: int, tokens: int, cache: Any) -> Tensor | None:
    """A 4-D mask's columns for this call's tokens, [B,heads,T,T]."""
    mask = mask.get("full_attention") if isinstance(mask, dict) else mask
    if mask is None or len(mask.shape) != 4:
        return None
    if not isinstance(mask, Tensor):
        from torch.nn.attention.flex_attention import create_mask

        mask = create_mask(mask.mask_mod, rows, 1, mask.shape[2], mask.shape[3], device=mask.kv_indices.device)
    if mask.shape[3] < tokens:
        raise ValueError(f"attention_mask has shape {list(mask.shape)}, which does not cover {tokens} tokens")
    if mask.shape[3] > tokens:
        columns = torch.arange(tokens, device=mask.device)
        past = 0 if cache is None else cache.get_seq_length()
        mask = mask[..., torch.minimum(columns + past, columns + (mask.shape[3] - tokens))]
    square: Tensor = mask.expand(rows, -1, tokens, tokens)
    return square


def _visible(mask: Tensor) -> Tensor:
    return mask > _BLOCKED if mask.is_floating_point() else mask.bool()


def _is_real(x: Tensor, mask: Any, square: Tensor | None, seq_idx: Tensor | None) -> Tensor:
    """[B,T]: whether each token is not padding."""
    is_real = x.new_ones(x.shape[:2], dtype=torch.bool)
    mask = mask.get("linear_attention", mask.get("conv")) if isinstance(mask, dict) else mask
    if isinstance(mask, Tensor) and mask.dim() == 2:
        is_real = is_real & mask[:, -x.shape[1] :].to(x.device, torch.bool)
    if square is not None:
        is_real = is_real & _visible(square[:, 0].diagonal(0, 1, 2))
    return is_real if seq_idx is None else is_real & (seq_idx >= 0)


def _holds_ids(mask: Any) -> bool:
    """Whether a mask may number the samples from 1 on, with 0 for padding."""
    return isinstance(mask, Tensor) and mask.dim() == 2 and mask.dtype != torch.bool


def _latest(flags: Tensor) -> Tensor:
    """[B,T]: the last column up to each one that has its flag set, or -1."""
    return torch.where(flags, torch.arange(flags.shape[1], device=flags.device), -1).cummax(1).values


def _at(values: Tensor, columns: Tensor) -> Tensor:
    """values[..., b, columns[b, t]]"""
    return values.gather(-1, columns.expand_as(values))


def _per_token(name: str, given: Tensor | None, x: Tensor) -> Tensor | None:
    if given is None:
        return None
    rows, tokens = x.shape[:2]
    if given.shape[-1] != tokens or (given.dim() > 1 and given.shape[-2] not in (1, rows)):
        raise ValueError(f"{name} has shape {list(given.shape)}, but the batch has {rows} rows of {tokens} tokens")
    return given.to(x.device).expand(*given.shape[:-2], rows, tokens)


def _restarts_of_positions(positions: Tensor, previous: Tensor) -> Tensor:
    """Where no axis rises. Of four axes the first counts the text. Within an image one of the other three rises."""
    axes = positions[None] if positions.dim() == 2 else positions[:1] if len(positions) == 4 else positions
    return (axes <= _at(axes, previous)).all(0)


def _read_offsets(name: str, offsets: Tensor, is_real: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """The number of each token's sample, from 1 on, and the faults of the offsets."""
    if offsets.dim() != 1 or len(offsets) < 2 or offsets.is_floating_point():
        raise ValueError(f"{name} is {offsets.dtype} {list(offsets.shape)}, but it must be N+1 integers")
    ids = torch.searchsorted(offsets.contiguous(), torch.arange(is_real.numel(), device=offsets.device), right=True)
    ids = ids.view_as(is_real)
    uncovered = (is_real & ((ids == 0) | (ids == len(offsets)))).any() | (offsets[-1] > is_real.numel())
    crosses = (ids[1:, 0] == ids[:-1, -1]) & is_real[1:, 0]
    return ids, {
        f"{name} must not fall": (offsets.diff() < 0).any(),
        f"{name} must run from 0 to the number of tokens in all rows, laid end to end": uncovered,
        f"{name} must start a sample at the start of each row": crosses.any(),
    }


def _is_block_diagonal(square: Tensor, ids: Tensor, is_real: Tensor) -> Tensor:
    """Whether each real token sees just the real tokens of its sample up to itself, and with no bias."""
    expected = ((ids[:, :, None] == ids[:, None]) & is_real[:, None]).tril()[:, None]
    unbiased = square == 0 if square.is_floating_point() else square.bool()
    return (torch.where(expected, unbiased, ~_visible(square)) | ~is_real[:, None, :, None]).all()


class _Reading(NamedTuple):
    """What the descriptions say. It is all on the device."""

    given: Mapping[str, Tensor]
    """The descriptions, but for a 4-D mask."""
    claims: dict[str, Tensor]
    """For each description, [B,T]: whether a real token starts a sample, and is not the first of its row."""
    restarts: Tensor
    """Their union."""
    starts: Tensor
    """[B,T]: the first token of each of `Samples`."""
    is_real: Tensor
    faults: dict[str, Tensor]
    """Whether each error holds. A description's name stands for its disagreeing with the others."""


def _read(x: Tensor, given: Mapping[str, Tensor], mask: Any, square: Tensor | None) -> _Reading:
    is_real = _is_real(x, mask, square, given.get("seq_idx"))
    previous = nn.functional.pad(_latest(is_real), (1, -1), value=-1)
    follows, previous = is_real & (previous >= 0), previous.clamp(min=0)
    claims: dict[str, Tensor] = {}
    faults: dict[str, Tensor] = {}
    for name in _OFFSETS:
        if name in given:
            ids, of_offsets = _read_offsets(name, given[name], is_real)
            claims[name], faults = ids != _at(ids, previous), faults | of_offsets
    for name in ("seq_idx", _MASK_OF_IDS):
        if name in given:
            claims[name] = given[name] != _at(given[name], previous)
    if _MASK_OF_IDS in given and mask.is_floating_point():
        faults[_ROUNDED_IDS] = (given[_MASK_OF_IDS] >= 2 / torch.finfo(mask.dtype).eps).any()
    if "position_ids" in given:
        claims["position_ids"] = _restarts_of_positions(given["position_ids"], previous)
    if square is not None:
        claims["attention_mask"] = ~_visible(square[:, 0].gather(2, previous[..., None])[..., 0])
    claims = {name: claim & follows for name, claim in claims.items()}
    restarts = torch.stack(list(claims.values())).any(0)

    for name, claim in claims.items() if len(claims) > 1 else ():
        # Positions that never start again say nothing: a model makes such ones itself. Nor does a mask of ones.
        faults[name] = (claim != restarts).any() & (claim.any() if name in ("position_ids", _MASK_OF_IDS) else True)
    starts = restarts | (is_real & ~follows)
    starts[:, 0] = True
    return _Reading(given, claims, restarts, starts, is_real, faults | _faults_of_packing(is_real, starts, square))


def _has_holes(is_real: Tensor, starts: Tensor) -> Tensor:
    return (is_real[:, 1:] & ~is_real[:, :-1] & ~starts).any()


def without_holes(samples: Samples) -> Samples:
    """For code that cannot skip padding within a sample."""
    if samples.is_real is not None:
        assert_async(~_has_holes(samples.is_real, samples.ids.diff() != 0), _HOLE_IN_GRAPH)
    return Samples(samples.offsets, samples.ids, samples.positions, samples.longest)


def _faults_of_packing(is_real: Tensor, starts: Tensor, square: Tensor | None) -> dict[str, Tensor]:
    """Those that are none in a batch which is not packed."""
    faults = {_IN_A_SAMPLE: _has_holes(is_real, starts[:, 1:])}
    if square is not None:
        faults[_NOT_BLOCK_DIAGONAL] = ~_is_block_diagonal(square, starts.cumsum(1), is_real)
    return faults


def _disagreement(reading: _Reading, name: str) -> str:
    row, token = (reading.restarts & ~reading.claims[name]).nonzero()[0].tolist()
    other = next(other for other, claim in reading.claims.items() if claim[row, token])
    problem = f"by {other} a sample starts at token {token} of row {row}, but by {name} none does"
    return f"{problem}; make them agree, or leave one out"


def _offsets_on_host(reading: _Reading, first: Tensor, has_cache: bool) -> tuple[Tensor, int] | None:
    """The offsets and the longest sample, or None if the batch is not packed. This is the one synchronisation."""
    last = (torch.arange(first.shape[1], device=first.device) - first).max()
    numbers = [reading.restarts.any(), reading.starts.sum(), last, *reading.faults.values()]
    is_packed, count, last, *faults = torch.stack([x.long() for x in numbers]).tolist()
    for fault, holds in zip(reading.faults, faults, strict=True):
        if holds and (is_packed or fault not in (_IN_A_SAMPLE, _NOT_BLOCK_DIAGONAL)):
            raise ValueError(_disagreement(reading, fault) if fault in reading.claims else fault)
    if not is_packed:
        return None
    if has_cache:
        raise ValueError(_WITH_A_CACHE)
    ends = nn.functional.pad(reading.starts.flatten(), (0, 1), value=True)
    return torch.nonzero_static(ends, size=count + 1)[:, 0], last + 1


def _offsets_in_graph(reading: _Reading, most: int | None, needs_cache: bool) -> tuple[Tensor, int] | None:
    """A compiled or captured call cannot branch on values. It takes the batch as packed if it can, and else asserts.

    Given the `most` samples that there can be, the offsets have a fixed size, and end with empty samples.
    """
    if needs_cache or (most is None and not torch.compiler.is_compiling()):
        advice = "pass use_cache=False" if needs_cache else "pass cu_seq_lens_q and no attention_mask"
        assert_async(~reading.restarts.any(), f"the batch is packed; to compile or capture this call, {advice}")
        return None
    for fault, holds in reading.faults.items():
        holds = holds & reading.restarts.any() if fault == _IN_A_SAMPLE else holds
        assert_async(~holds, f"{fault} disagrees on where samples start" if fault in reading.claims else fault)
    starts, longest = reading.starts.flatten(), reading.starts.shape[1]
    if most is None:
        return nn.functional.pad(starts, (0, 1), value=True).nonzero()[:, 0], longest
    return torch.searchsorted(starts.cumsum(0), torch.arange(1, most + 2, device=starts.device)), longest


def _is_in_graph(x: Tensor) -> bool:
    return torch.compiler.is_compiling() or (x.is_cuda and torch.cuda.is_current_stream_capturing())


def _read_call(x: Tensor, keywords: Mapping[str, Any], cache: Any) -> _Reading | None:
    """None if the call has no description. A decode step is not looked at."""
    (rows, tokens), mask = x.shape[:2], keywords.get("attention_mask")
    if tokens < 2 or rows == 0:
        return None
    found = {name: _per_token(name, keywords.get(name), x) for name in ("position_ids", "seq_idx")}
    found["cu_seq_lens_q"] = keywords.get("cu_seq_lens_q")
    if cache is None or found["cu_seq_lens_q"] is None:  # The keys' offsets count a cache's tokens too.
        found["cu_seq_lens_k"] = keywords.get("cu_seq_lens_k")
    given = {name: value.to(x.device) for name, value in found.items() if value is not None}
    square = _square_mask(mask, rows, tokens, cache)
    if _holds_ids(mask):
        numbers: Any = _per_token("attention_mask", keywords["attention_mask"][:, -tokens:], x)
        if given or not _is_in_graph(x):  # A weight between 0 and 1 starts no sample.
            given[_MASK_OF_IDS] = numbers.ceil() if numbers.is_floating_point() else numbers
        else:
            assert_async((numbers <= 1).all(), "attention_mask has ids; to compile this call, pass position_ids too")
    if not given and square is None:
        return None
    return _read(x, given, mask, None if square is None else square.to(x.device))


def refuse_packing(x: Tensor, keywords: Mapping[str, Any], cache: Any, reason: str) -> None:
    """For a call on the tokens x that would mix the samples, if it had any."""
    if (reading := _read_call(x, keywords, cache)) is None:
        return
    if _is_in_graph(x):
        assert_async(~reading.restarts.any(), f"the batch is packed, but {reason}")
    elif reading.restarts.any():
        raise ValueError(f"the batch is packed, but {reason}")


def find_samples(x: Tensor, keywords: Mapping[str, Any], cache: Any, makes_cache: bool = False) -> Samples | None:
    """The samples of a call on the tokens x, [B,T,...], or None if each row is one."""
    if (reading := _read_call(x, keywords, cache)) is None:
        return None
    (rows, tokens), mask, given = x.shape[:2], keywords.get("attention_mask"), reading.given
    first = _latest(reading.starts)
    is_real = None
    if _is_in_graph(x):
        counts = [len(given[name]) - 1 for name in _OFFSETS if name in given]
        # Padding at a row's start is one more sample.
        most = counts[0] + (rows if "seq_idx" in given else 0) if counts and mask is None else None
        is_declared = bool(counts) or "seq_idx" in given
        result = _offsets_in_graph(reading, most, cache is not None or (makes_cache and not is_declared))
        is_real = reading.is_real if mask is not None or "seq_idx" in given else None
    else:
        result = _offsets_on_host(reading, first, cache is not None)
    if result is None:
        return None

    positions = given.get("position_ids", torch.arange(tokens, device=x.device).expand(rows, tokens))
    restarted = positions - _at(positions, first)
    if "position_ids" in given:  # Those that start again, or have no need to, are kept.
        restarted = torch.where((reading.claims["position_ids"] == reading.restarts).all(), positions, restarted)
    ids = reading.starts.flatten().cumsum(0).view(rows, tokens) - 1
    return Samples(result[0].int(), ids, restarted, result[1], is_real)


def padding_of(x: Tensor, keywords: Mapping[str, Any], cache: Any) -> Tensor | None:
    """For a batch that is not packed, the mask of 0 and 1 that its arguments amount to, if it may not be their own."""
    (rows, tokens), mask, seq_idx = x.shape[:2], keywords.get("attention_mask"), keywords.get("seq_idx")
    if tokens < 2 or rows == 0 or isinstance(mask, dict):
        return None
    square = _square_mask(mask, rows, tokens, cache)
    if seq_idx is None and square is None:
        return keywords["attention_mask"].clamp(max=1) if _holds_ids(mask) else None
    is_real = _is_real(x, mask, None if square is None else square.to(x.device), _per_token("seq_idx", seq_idx, x))
    if square is not None:
        return is_real
    if mask is None:
        return nn.functional.pad(is_real, (0 if cache is None else int(cache.get_seq_length()), 0), value=True)
    return torch.cat([mask[:, :-tokens].to(is_real), is_real], 1)


def without_descriptions(keywords: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if name not in DESCRIPTIONS}


def handed_to(module: nn.Module, keywords: Mapping[str, Any]) -> Samples | None:
    """The samples that a module's decoder found, if it has one."""
    note_call(module)
    samples: Samples | str | None = keywords[KEYWORD] if KEYWORD in keywords else getattr(module, KEYWORD, None)
    if isinstance(samples, str):
        problem = f"the batch is packed, but its samples do not reach {type(module).__name__}"
        raise ValueError(f"{problem}; hand on **kwargs in each forward between the decoder and it, or pad the batch")
    return samples


def samples_for(layer: nn.Module, x: Tensor, keywords: Mapping[str, Any], mask: Any, cache: Any) -> Samples | None:
    """The samples that a layer's decoder found. A layer that is called by other code finds them itself."""
    samples = handed_to(layer, keywords)
    if samples is not None or KEYWORD in keywords:
        return samples
    described = {name: keywords.get(name) for name in (*_OFFSETS, "seq_idx")}
    # A layer's mask is only for padding, so that it costs no synchronisation.
    return find_samples(x, described | {"attention_mask": mask.bool() if _holds_ids(mask) else mask}, cache)
