"""Where a delta-rule layer's operands lie in its projections.

The projections are tensors [B,T,*] whose channels, one tensor after another, are z, q, k, v, beta and g. They may be
cut between any two of those.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor


class Config(NamedTuple):
    variant: str
    k_heads: int
    v_heads: int
    key_size: int
    value_size: int
    eps: float
    gate_activation: str
    allow_neg_eigval: bool = False
    engine: str | None = None


class Field(NamedTuple):
    """Which projection holds it, from which channel, and its shape for one token."""

    tensor: int
    start: int
    shape: tuple[int, ...]
    size: int


class Run(NamedTuple):
    """Those of q, k and v that share a projection, and so a convolution, and their channels in its weight."""

    field: Field
    names: tuple[str, ...]
    channels: slice


def find_fields(config: Config, widths: Sequence[int]) -> dict[str, Field]:
    keys, values = (config.k_heads, config.key_size), (config.v_heads, config.value_size)
    gate = (config.v_heads,) if config.variant == "gated_delta_net" else (config.v_heads, config.key_size)
    shapes = {"z": values, "q": keys, "k": keys, "v": values, "beta": (config.v_heads,), "g": gate}
    fields, tensor, start = {}, 0, 0
    for name, shape in shapes.items():
        size = shape[0] * shape[-1] if len(shape) == 2 else shape[0]
        fields[name] = Field(tensor, start, shape, size)
        tensor, start = (
            (tensor + 1, 0) if tensor < len(widths) and start + size == widths[tensor] else (tensor, start + size)
        )
    if (tensor, start) != (len(widths), 0):
        sizes = ", ".join(f"{field.size} for {name}" for name, field in fields.items())
        raise ValueError(f"{config.variant}: the projections have {list(widths)} channels, but the layer needs {sizes}")
    return fields


def find_runs(fields: Mapping[str, Field]) -> list[Run]:
    runs, first = [], 0
    for _, group in itertools.groupby("qkv", key=lambda name: fields[name].tensor):
        names = tuple(group)
        size = sum(fields[name].size for name in names)
        runs.append(Run(fields[names[0]]._replace(shape=(size,), size=size), names, slice(first, first + size)))
        first += size
    return runs


def within(run: Run, field: Field) -> Field:
    """Where q, k or v lies in its run's convolved tensor."""
    return field._replace(start=field.start - run.field.start)


def part_of(x: Tensor, field: Field) -> Tensor:
    return x.narrow(2, field.start, field.size).view(*x.shape[:2], *field.shape)
