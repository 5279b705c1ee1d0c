"""Context parallelism on torch.distributed: each rank holds a slice of the tokens, in order of rank."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from verglas.torch._conv import causal_conv1d
from verglas.torch._delta_rule import delta_rule_summary, delta_rule_summary_backward, gated_delta_net_v2
from verglas.torch._mamba2 import mamba2, mamba2_summary, mamba2_summary_backward
from verglas.torch._operator import autocast
from verglas.torch._runtime import Engines


def _all_gather(x: Tensor, group: Any) -> Tensor:
    """Every rank's x, stacked."""
    gathered = x.new_empty(dist.get_world_size(group), *x.shape)
    dist.all_gather_into_tensor(gathered.view(-1), x.contiguous().view(-1), group)
    return gathered


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return _all_gather(x, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.group)
        return total[dist.get_rank(ctx.group)], None


class _JoinLaterRanks(torch.autograd.Function):
    """Passes o on. In backward it gives the final state the gradient that the later ranks' outputs send it."""

    @staticmethod
    def forward(
        ctx: Any, o: Tensor, final_state: Tensor, gradient_of: Callable[..., Tensor], *inputs: Tensor
    ) -> Tensor:
        ctx.gradient_of = gradient_of
        ctx.save_for_backward(*inputs)
        return o.view_as(o)

    @staticmethod
    def backward(ctx: Any, d_o: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        return d_o, ctx.gradient_of(d_o, *inputs), None, *(None for _ in inputs)


_gather_with_gradient: Callable[..., Tensor] = _AllGather.apply
_join_later_ranks: Callable[..., Tensor] = _JoinLaterRanks.apply


def _refuse_states(method: str, keywords: dict[str, Any]) -> None:
    for name in ("initial_state", "output_final_state", "state_v_first", "cu_seqlens", "seq_idx"):
        if name in keywords:
            raise TypeError(f"ContextParallel.{method} does not take {name}")


class ContextParallel:
    """How one batch is split. Every rank of the group makes one, and then calls the same methods in the same order.

    Each rank gets the outputs and input gradients of its own tokens. The gradients of weights cover its tokens alone,
    so sum them over the group. Sequences start from a zero state.

    Args:
        tokens: how many this rank holds. Ranks may differ.
        device: where the tensors are.
        cu_seqlens: [N+1] offsets of packed sequences in the whole row, the same on every rank. They may cross ranks.
        group: the process group, by default the whole world.
    """

    def __init__(
        self, tokens: int, device: torch.device | str, *, cu_seqlens: Tensor | None = None, group: Any = None
    ) -> None:
        self._group, self._rank, self._tokens = group, dist.get_rank(group), tokens
        counts = _all_gather(torch.full((), tokens, device=device), group)
        self._bounds = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
        # At each bound between ranks one sequence is open: the last to start at or before it.
        self._open = torch.zeros_like(self._bounds)
        self._open_since = torch.zeros_like(counts[0])
        self._offsets = None
        if cu_seqlens is not None:
            if cu_seqlens.dim() != 1 or cu_seqlens.shape[0] < 2:
                raise ValueError(
                    f"cu_seqlens has shape {list(cu_seqlens.shape)}, but it must be [N+1] with N at least 1"
                )
            self._open = (torch.searchsorted(cu_seqlens, self._bounds, right=True) - 1).clamp(0, len(cu_seqlens) - 2)
            self._open_since = cu_seqlens[self._open[self._rank, None]]
            self._offsets = (cu_seqlens - self._bounds[self._rank]).clamp(0, tokens)
        self._passes_through = self._open[1:] == self._open[:-1]

    def causal_conv1d(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        activation: str | None = None,
        engine: Engines = None,
    ) -> Tensor:
        """This rank's slice of `causal_conv1d`'s output. Each rank sends its last W-1 tokens."""
        self._check_tokens("x", x)
        length = weight.shape[-1] - 1
        tail = x[:, max(self._tokens - length, 0) :]
        tails = _gather_with_gradient(torch.nn.functional.pad(tail, (0, 0, length - tail.shape[1], 0)), self._group)
        # A rank may hold fewer than W-1 tokens, so each token of the history is looked up in its own rank's tail.
        positions = self._bounds[self._rank] + torch.arange(-length, 0, device=x.device)
        owners = torch.searchsorted(self._bounds[1:], positions, right=True)
        history = tails[owners, :, (positions - self._bounds[owners + 1] + length).clamp(min=0)].permute(1, 2, 0)
        state = self._for_open_sequence(torch.where(positions >= self._open_since, history, 0), self._rank)
        return causal_conv1d(
            x, weight, bias, activation=activation, cu_seqlens=self._offsets, initial_state=state, engine=engine
        )[0]

    def delta_rule(self, function: Callable[..., tuple[Tensor, Any]], *arguments: Any, **keywords: Any) -> Tensor:
        """This rank's slice of the output of `function(*arguments, **keywords)`, which is a delta-rule variant.

        q, k, v and the gates are positional. Each rank sends a K x K and a K x V matrix for each head, and in backward
        one more K x V.
        """
        _refuse_states("delta_rule", keywords)
        self._check_tokens("q", arguments[0])
        names = ("q", "k", "v", "g", *(("b", "w") if function is gated_delta_net_v2 else ("beta", "num_householder")))
        given = dict(zip(names, arguments, strict=False)) | keywords
        # Backward runs outside autocast, so it is given the tensors as they were cast.
        tensors: dict[str, Any] = {
            name: x if name not in ("q", "k", "v") and x.dtype == torch.float32 else autocast(x)
            for name, x in given.items()
            if isinstance(x, Tensor)
        }
        options = {name: x for name, x in given.items() if name not in tensors and name != "recompute"}

        summary = delta_rule_summary(**tensors, **options, cu_seqlens=self._segment_at(self._rank + 1))
        sizes = [part.shape[3] for part in summary]
        transitions, states = _all_gather(torch.cat(summary, 3), self._group).split(sizes, 4)
        entering = self._merge(transitions, states, range(self._rank))
        initial_state = self._for_open_sequence(entering, self._rank)
        o, final_state = function(
            *arguments, **keywords, cu_seqlens=self._offsets, initial_state=initial_state, output_final_state=True
        )

        names_of_tensors = list(tensors)

        def gradient_of(d_o: Tensor, *saved: Tensor) -> Tensor:
            inputs: dict[str, Any] = dict(zip(names_of_tensors, saved, strict=True))
            own = delta_rule_summary_backward(d_o, **inputs, **options, cu_seqlens=self._segment_at(self._rank))
            later = range(len(transitions) - 1, self._rank, -1)
            return self._for_open_sequence(
                self._merge(transitions.mT, _all_gather(own, self._group), later), self._rank + 1
            )

        return _join_later_ranks(o, final_state, gradient_of, *tensors.values())

    def mamba2(self, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, **keywords: Any) -> Tensor:
        """This rank's slice of `mamba2`'s y. Each rank sends a P x N matrix and a decay for each head, in each pass."""
        _refuse_states("mamba2", keywords)
        self._check_tokens("x", x)
        steps = {name: value for name, value in keywords.items() if name not in ("D", "z", "recompute")}
        log_decay, state = mamba2_summary(x, dt, A, B, **steps, cu_seqlens=self._segment_at(self._rank + 1))
        decays = _all_gather(log_decay, self._group).exp()[..., None, None]
        entering = self._merge(decays, _all_gather(state, self._group), range(self._rank), torch.mul)
        initial_state = self._for_open_sequence(entering, self._rank)
        y, final_state = mamba2(
            x, dt, A, B, C, **keywords, cu_seqlens=self._offsets, initial_state=initial_state, output_final_state=True
        )

        def gradient_of(d_y: Tensor, dt: Tensor, A: Tensor, C: Tensor, z: Tensor | None) -> Tensor:
            # Backward runs outside autocast.
            C, z = C.to(d_y.dtype), None if z is None else z.to(d_y.dtype)
            _, own = mamba2_summary_backward(d_y, dt, A, C, z=z, **steps, cu_seqlens=self._segment_at(self._rank))
            later = range(len(decays) - 1, self._rank, -1)
            leaving = self._merge(decays, _all_gather(own, self._group), later, torch.mul)
            return self._for_open_sequence(leaving, self._rank + 1)

        return _join_later_ranks(y, final_state, gradient_of, dt, A, C, keywords.get("z"))

    def _check_tokens(self, name: str, x: Tensor) -> None:
        if x.dim() < 3 or x.shape[1] != self._tokens:
            raise ValueError(f"{name} has shape {list(x.shape)}, but this rank holds {self._tokens} tokens")

    def _segment_at(self, bound: int) -> Tensor | None:
        """The offsets of this rank's share of the sequence that is open at a bound."""
        if self._offsets is None:
            return None
        return self._offsets[self._open[bound] + torch.arange(2, device=self._offsets.device)]

    def _for_open_sequence(self, state: Tensor, bound: int) -> Tensor:
        """A state for each sequence: `state` for the one that is open at a bound, and zero for the others."""
        if self._offsets is None:
            return state
        return state.new_zeros(len(self._offsets) - 1, *state.shape[1:]).index_copy(0, self._open[bound, None], state)

    def _merge(
        self, transitions: Tensor, states: Tensor, ranks: range, product: Callable[..., Tensor] = torch.matmul
    ) -> Tensor:
        """S <- M S + N through the ranks. S starts again at a rank that its sequence does not pass through."""
        state = torch.zeros_like(states[0])
        with torch.autocast(state.device.type, enabled=False):
            for rank in ranks:
                state = torch.where(self._passes_through[rank], product(transitions[rank], state), 0) + states[rank]
        return state
