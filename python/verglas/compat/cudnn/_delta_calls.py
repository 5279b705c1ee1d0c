"""cuDNN Frontend's linear attention and its summaries, as calls of Verglas's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from verglas.compat._autocast import without_autocast
from verglas.compat.cudnn._arguments import Arguments, check_shape
from verglas.compat.cudnn._delta_operands import GATE_OPTIONS, keywords_of, log_decay
from verglas.compat.cudnn._states import Recurrence, locate
from verglas.torch import delta_rule_summary, delta_rule_summary_backward, gated_delta_net
from verglas.torch._delta_rule import Result

_CHUNK = 64
"""Verglas's checkpoints are a multiple of this many tokens apart."""


class _DeltaRule(Recurrence):
    def __init__(self, function: Callable[..., Result], given: Arguments) -> None:
        self.function, self.keywords = function, keywords_of(given)
        v, key_size = self.keywords["v"], self.keywords["k"].shape[3]
        heads = max(given["q"].shape[-2], given["v"].shape[-2])
        if given["g"].shape[1] != heads:
            raise ValueError(f"g has {given['g'].shape[1]} heads, but it needs {heads}, as the larger of q and v has")
        super().__init__(given, v, key_size)
        self.transition_shape = (v.shape[2], key_size, key_size)
        self.updates_per_token = given.get("num_householder", 1)

    def run(self, **states: Any) -> Result:
        return self.function(**self.keywords, **states)

    def carry(self, state: Tensor, transition: Tensor) -> Tensor:
        return state @ transition

    def has_own_checkpoints(self) -> bool:
        return self.interval % (_CHUNK * self.updates_per_token) == 0

    def write_checkpoints(self, checkpoints: Tensor, initial_state: Tensor) -> None:
        """For any other interval, each full block of updates is padded to whole chunks with zeros, which do nothing."""
        if self.has_own_checkpoints():
            return super().write_checkpoints(checkpoints, initial_state)
        keywords, interval, updates = self._with_a_token_for_each_update(), self.interval, self.updates_per_token
        bounds, padding = keywords["cu_seqlens"].long() * updates, -interval % _CHUNK
        full = bounds.diff() // interval
        sequence, place, _ = locate(full, checkpoints.shape[0])
        rows = (bounds[sequence] + place * interval)[:, None] + torch.arange(interval, device=bounds.device)
        rows = rows.clamp(0, self.v.shape[1] - 1)
        for name in ("k", "v", "g", "beta", "b", "w"):
            if name in keywords:
                blocks = keywords[name][0, rows]
                keywords[name] = pad(blocks, (0, 0) * (blocks.dim() - 2) + (0, padding)).flatten(0, 1)[None]
        keywords |= {"q": keywords["k"], "cu_seqlens": pad(full.cumsum(0), (1, 0)) * (interval + padding)}
        function = gated_delta_net if "num_householder" in self.keywords else self.function
        function(
            **keywords,
            initial_state=initial_state,
            checkpoints=checkpoints,
            checkpoint_every_n_tokens=interval + padding,
        )
        return None

    def _with_a_token_for_each_update(self) -> dict[str, Any]:
        """Its g is activated, and is zero for all of a token's updates but the first."""
        keywords = {name: x for name, x in self.keywords.items() if name not in (*GATE_OPTIONS, "num_householder")}
        g = log_decay(self.keywords)
        keywords["g"] = g.new_zeros(*self.v.shape[:2], *g.shape[2:])
        keywords["g"][:, :: self.updates_per_token] = g
        return keywords


def _with_context(given: Arguments, *results: Tensor) -> tuple[Tensor, ...]:
    """The context is empty, since the backward pass needs only the inputs."""
    return (*results, results[0].new_empty(0, dtype=torch.uint8)) if given.get("output_context") else results


def attend(function: Callable[..., Result], given: Arguments) -> tuple[Tensor, ...]:
    return _with_context(given, *_DeltaRule(function, given).results())


def _folded(name: str, given: Arguments, transition: Tensor, term: Tensor) -> Tensor:
    """What becomes of the state in that argument. In float64 no setting of PyTorch lowers a matmul's precision."""
    state: Tensor | None = given[name]
    if state is None:
        return term
    check_shape(name, state, term.shape)
    return term + (state.double() @ transition.double()).float()


@torch.no_grad()
def summarise(given: Arguments) -> tuple[Tensor, ...]:
    with without_autocast(given["k"]):
        transition, state = delta_rule_summary(**keywords_of(given))
    return _with_context(given, _folded("initial_state", given, transition, state), transition)


@torch.no_grad()
def summarise_backward(given: Arguments) -> Tensor | tuple[Tensor, ...]:
    if given["output_context"] and not given["output_transition"]:
        raise ValueError("output_context needs output_transition")
    with without_autocast(given["k"]):
        keywords = keywords_of(given)
        gradient = delta_rule_summary_backward(given["dO"][None], **keywords)
        if given["d_final_state"] is None and not given["output_transition"]:
            return gradient
        transition = delta_rule_summary(**keywords)[0].mT.contiguous()
    gradient = _folded("d_final_state", given, transition, gradient)
    return _with_context(given, gradient, transition) if given["output_transition"] else gradient
