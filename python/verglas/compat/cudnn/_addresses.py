"""Tensors over memory that the caller gives only by address."""

import ctypes
import math
from collections.abc import Sequence
from types import SimpleNamespace

import torch
from torch import Tensor


def _bytes_at(address: int, count: int, device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.frombuffer((ctypes.c_uint8 * count).from_address(address), dtype=torch.uint8)
    array = {"shape": (count,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=array), device=device)


def tensors_at(
    name: str, table: Tensor | None, offsets: Tensor, shape: Sequence[int], dtype: torch.dtype
) -> list[Tensor]:
    """A dense tensor at each expert's address. The host reads the table, and so waits for the stream."""
    if table is None or (table.shape, table.dtype, table.device) != (offsets.shape, torch.int64, offsets.device):
        raise ValueError(f"{name} must hold one int64 address for each expert, on {offsets.device}")
    addresses = table.tolist()
    for e, address in enumerate(addresses):
        if address <= 0 or address % dtype.itemsize != 0:
            raise ValueError(f"{name}[{e}] is {address:#x}, but it must be the address of a {dtype} tensor")
    return [_bytes_at(x, math.prod(shape) * dtype.itemsize, table.device).view(dtype).view(*shape) for x in addresses]
