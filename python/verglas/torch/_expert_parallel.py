"""Expert parallelism on torch.distributed: each rank holds its own tokens, and an equal share of the experts."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from verglas.torch._experts import moe
from verglas.torch._matmul import Operand
from verglas.torch._operator import autocast
from verglas.torch._runtime import Engines, run_op


class _Exchange:
    """Each token goes once to each rank that has any of its experts. `collect` is the transpose of `send`."""

    def __init__(self, topk_indices: Tensor, experts: int, group: Any, engine: Engines) -> None:
        size = dist.get_world_size(group)
        ranks = torch.arange(size, device=topk_indices.device)
        wanted = (topk_indices[..., None] // experts == ranks).any(1)
        routing = run_op("route", {"topk_indices": torch.where(wanted, ranks, -1)}, {"experts": size}, engine)
        announced = torch.stack([wanted.sum(0), torch.full_like(ranks, experts)], 1)
        heard = torch.empty_like(announced)
        dist.all_to_all_single(heard, announced, group=group)
        self._sent, _, self._received, shares = torch.cat([announced, heard], 1).T.tolist()
        if set(shares) != {experts}:
            raise ValueError(f"expert_parallel_moe: the ranks hold {shares} experts, but each must hold as many")
        self._engine = engine
        self._group, self._rows, self._tokens = group, routing["rows"], routing["tokens"][: sum(self._sent)]

    def _all_to_all(self, x: Tensor, incoming: list[int], outgoing: list[int]) -> Tensor:
        received = x.new_empty(sum(incoming), x.shape[1])
        dist.all_to_all_single(received, x.contiguous(), incoming, outgoing, self._group)
        return received

    def send(self, x: Tensor) -> Tensor:
        return self._all_to_all(x.index_select(0, self._tokens), self._received, self._sent)

    def collect(self, x: Tensor) -> Tensor:
        """Sums in order of rank, so the bits repeat."""
        returned = self._all_to_all(x, self._sent, self._received)
        return run_op("combine", {"x": returned, "rows": self._rows}, {}, self._engine)["y"]


class _Linear(torch.autograd.Function):
    """One node for all its tensors, so that every rank's backward exchanges them in the same order."""

    @staticmethod
    def forward(ctx: Any, function: Any, transpose: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.transpose = transpose
        return tuple(map(function, tensors))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *map(ctx.transpose, gradients)


_linear: Callable[..., tuple[Tensor, ...]] = _Linear.apply


def expert_parallel_moe(
    x: Tensor,
    topk_indices: Tensor,
    topk_weights: Tensor,
    gate_up: Operand,
    down: Operand,
    *,
    group: Any = None,
    **options: Any,
) -> Tensor:
    """`moe` on this rank's tokens, where rank r holds the experts from r E up to (r + 1) E.

    Every rank of the group calls it, and its backward, with the same tensors requiring gradients. A rank's experts get
    their whole gradients, from the tokens of all ranks. The host waits once, for the counts of tokens.

    Args:
        topk_indices: `[T,k]`, among the experts of all ranks. T may differ between ranks.
        gate_up: This rank's E experts, as are `down` and the biases.
        group: The process group, by default the whole world.
        options: The other arguments of `moe`.
    """
    if (
        x.dim() != 2
        or topk_indices.dim() != 2
        or len(topk_indices) != len(x)
        or topk_weights.shape != topk_indices.shape
    ):
        shapes = ", ".join(str(list(t.shape)) for t in (x, topk_indices, topk_weights))
        raise ValueError(f"expert_parallel_moe: the shapes are {shapes}, but they must be [T,H], [T,k], [T,k]")
    experts = down.shape[0]
    exchange = _Exchange(topk_indices, experts, group, options.get("engine"))
    own_indices = exchange.send(topk_indices) - dist.get_rank(group) * experts
    own_x, own_weights = _linear(exchange.send, exchange.collect, autocast(x), topk_weights)
    return _linear(exchange.collect, exchange.send, moe(own_x, own_indices, own_weights, gate_up, down, **options))[0]
