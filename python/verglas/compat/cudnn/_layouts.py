"""cuDNN Frontend's data layouts.

A matrix is [M,N], or in its older convention [M,N,1]. Scales are swizzled: tiles of 512 bytes, each for 128 rows and 4
blocks. They come in that order in a tensor of any rank, or as a view of it with axes (32, 4, rows, 4, blocks, experts).
"""

import torch
from torch import Tensor

from verglas.torch._private import assert_async


def matrix(x: Tensor) -> Tensor:
    return x.squeeze(2) if x.dim() == 3 else x


def vector(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.flatten()


def experts_first(b: Tensor, major: str) -> Tensor:
    """[E,N,K] from [N,K,E], or from a dense [E,N,K] or, if N is the major axis, [E,K,N]."""
    if b.dim() != 3:
        raise ValueError(f"b_tensor has shape {list(b.shape)}, but it must have three axes")
    if b.stride(2) != 1 or 1 in b.stride()[:2]:
        return b.permute(2, 0, 1)
    return b.mT if major == "n" else b


def flat_scales(scales: Tensor) -> Tensor:
    is_view = scales.dim() == 6 and not scales.is_contiguous()
    return (scales.permute(5, 2, 4, 0, 1, 3) if is_view else scales).flatten()


def read_scales(name: str, scales: Tensor | None, shape: tuple[int, ...]) -> Tensor:
    """The bytes of `scales`, in `shape`."""
    if scales is None or scales.numel() != torch.Size(shape).numel():
        found = "is missing" if scales is None else f"has {scales.numel()} elements"
        raise ValueError(f"{name} {found}, but it must hold scales of shape {list(shape)}")
    return flat_scales(scales.view(torch.uint8)).view(shape)


def unswizzled(tiles: Tensor) -> Tensor:
    """[..., rows, blocks], with the padding of the tiles."""
    parts: Tensor = tiles.unflatten(-1, (32, 4, 4)).transpose(-4, -2)
    return parts.flatten(-5, -3).flatten(-2)


def write_scales(tiles: Tensor, dtype: torch.dtype, as_view: bool) -> Tensor:
    scales = tiles.view(dtype).view(1, *tiles.shape[:2], 32, 4, 4)
    return scales.permute(3, 4, 1, 5, 2, 0) if as_view else scales


def _places(rows: int, columns: int, offsets: Tensor, tokens: int) -> Tensor:
    """Where each of rows x columns pieces lies when every expert has its columns as a dense matrix of its own.

    A column spans `tokens`. Those past the last offset form one more matrix.
    """
    assert_async((offsets % tokens == 0).all(), f"this layout needs offsets that are multiples of {tokens}")
    bounds = torch.cat([offsets.new_zeros(1), offsets // tokens, offsets.new_full((1,), columns)]).long()
    row, column = (torch.arange(size, device=offsets.device) for size in (rows, columns))
    expert = torch.searchsorted(bounds[1:-1], column, right=True)
    start, end = bounds[expert], bounds[expert + 1]
    return rows * start + row[:, None] * (end - start) + column - start


def split_by_expert(pieces: Tensor, offsets: Tensor, tokens: int) -> Tensor:
    """[rows, columns, bytes], whose columns run along the tokens, as one matrix after another for each expert."""
    rows, columns, size = pieces.shape
    result = pieces.new_empty(rows * columns, size)
    result[_places(rows, columns, offsets, tokens)] = pieces
    return result.view(pieces.shape)


def join_experts(pieces: Tensor, offsets: Tensor, tokens: int) -> Tensor:
    """The inverse of `split_by_expert`."""
    return pieces.flatten(0, 1)[_places(pieces.shape[0], pieces.shape[1], offsets, tokens)]
