"""cuDNN Frontend's block-scaled tensors, decoded from the definitions of the formats and layouts alone."""

from itertools import pairwise
from typing import NamedTuple

import torch

FP4 = torch.float4_e2m1fn_x2


class Recipe(NamedTuple):
    data: torch.dtype
    scales: torch.dtype
    block: int
    unit_code: int
    override: str | None = None

    def arguments(self):
        return {"sf_vec_size": self.block} | ({"sf_fp8_dtype_override": self.override} if self.override else {})


RECIPES = {
    "nvfp4": Recipe(FP4, torch.float8_e4m3fn, 16, 56),
    "e5m3": Recipe(FP4, torch.float8_e4m3fn, 16, 120, "e5m3"),
    "mxfp4": Recipe(FP4, torch.float8_e8m0fnu, 32, 127),
    "mxfp4 by 16": Recipe(FP4, torch.float8_e8m0fnu, 16, 127),
    "mxfp8": Recipe(torch.float8_e4m3fn, torch.float8_e8m0fnu, 32, 127),
}


def raw(x):
    return x.view(torch.uint8).cpu()


def random_matrix(recipe, rows, columns):
    """Data and packed scales, as bytes. The values are around 0.3."""
    if recipe.data == FP4:
        data = torch.randint(256, (rows, columns // 2), dtype=torch.uint8)
    else:
        data = raw((3 * torch.randn(rows, columns)).to(recipe.data))
    octave = 1 if recipe.scales == torch.float8_e8m0fnu else 8
    count = -(-rows // 128) * -(-columns // (4 * recipe.block)) * 512
    return data, torch.randint(
        recipe.unit_code - 4 * octave, recipe.unit_code - 2 * octave, (count,), dtype=torch.uint8
    )


def decode(recipe, data, scales):
    """The float64 values of a [rows, bytes] matrix whose scales are packed."""
    data, scales = raw(data), raw(scales).flatten()
    if recipe.data == FP4:
        magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
        values = torch.cat([magnitudes, -magnitudes])[torch.stack([data & 15, data >> 4], -1).flatten(1).long()]
    else:
        values = data.view(recipe.data).double()
    r, c = torch.arange(len(values))[:, None], torch.arange(values.shape[1]) // recipe.block
    codes = scales[(r // 128 * (c[-1] // 4 + 1) + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4]
    if recipe.override is None:
        return values * codes.view(recipe.scales).double()
    exponent, mantissa = (codes >> 3).double(), (codes & 7).double()
    return values * torch.where(exponent > 0, 8 + mantissa, 2 * mantissa) * 2 ** (exponent - 18)


def spans(offsets):
    return list(pairwise([0, *offsets.tolist()]))


def decode_by_expert(recipe, data, scales, offsets):
    """[features, tokens], from data of that shape, or flat with a matrix for each expert, and each expert's scales."""
    data, scales, total = raw(data), raw(scales).flatten(), int(offsets[-1])

    def part(x, begin, end):
        return x[..., x.shape[-1] * begin // total : x.shape[-1] * end // total]

    width = lambda begin, end: (end - begin) // (2 if recipe.data == FP4 else 1)  # noqa: E731
    parts = [(part(data, *s).reshape(-1, width(*s)), part(scales, *s)) for s in spans(offsets) if s[0] < s[1]]
    return torch.cat([decode(recipe, *x) for x in parts], 1)


def to_view(scales, matrices, rows):
    """Packed scales as the six-axis view."""
    return scales.view(matrices, -(-rows // 128), -1, 32, 4, 4).permute(3, 4, 1, 5, 2, 0)


def from_view(scales):
    return raw(scales).permute(5, 2, 4, 0, 1, 3).contiguous()
