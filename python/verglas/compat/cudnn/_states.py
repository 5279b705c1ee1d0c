"""What cuDNN Frontend's recurrences do with states: pools, checkpoints and the summaries of preceding ranks."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from verglas.compat._autocast import without_autocast
from verglas.compat.cudnn._arguments import Arguments, check_shape, look_up
from verglas.compat.cudnn._formats import UNSCALED, converted
from verglas.torch._operator import needs_gradient


def locate(counts: Tensor, total: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each sequence in turn owns its count of `total` items. Gives an item's sequence, place, and if it has them."""
    ends, items = counts.cumsum(0), torch.arange(total, device=counts.device)
    sequence = torch.searchsorted(ends[:-1], items, right=True)
    return sequence, items - (ends - counts)[sequence], items < ends[-1:]


class Recurrence(ABC):
    """One call of a recurrence. v has its values, as a batch of one with a head for each state."""

    transition_shape: tuple[int, ...]
    updates_per_token = 1

    def __init__(self, given: Arguments, v: Tensor, key_size: int) -> None:
        self.given, self.v = given, v
        self.state_shape = (*v.shape[2:], key_size)
        self.interval: int = given["checkpoint_every_n_tokens"]
        self.sequences: int = given["cu_seqlens"].shape[0] - 1

    @abstractmethod
    def run(self, **states: Any) -> tuple[Tensor, Tensor | None]:
        """Verglas's function, with these keywords for states."""

    @abstractmethod
    def carry(self, state: Tensor, transition: Tensor) -> Tensor:
        """What is left of a state after a segment that has this transition."""

    def has_own_checkpoints(self) -> bool:
        """Whether `run` takes the call's interval."""
        return True

    def write_checkpoints(self, checkpoints: Tensor, initial_state: Tensor) -> None:
        """The state after each full block, from a pass of its own."""
        self.run(initial_state=initial_state, **self._checkpoint_keywords(checkpoints))

    def results(self) -> tuple[Tensor, ...]:
        given = self.given
        self._check_options()
        with without_autocast(self.v):
            composed = self._composed_state()
            states = self._state_keywords(composed)
            if self.interval > 0:
                o, final_state, checkpoints = self._run_with_checkpoints(states)
            else:
                (o, final_state), checkpoints = self.run(**states), self.v.new_empty(0)
        if "state_pool" in states and (given["output_final_state"] or given["overwrite_initial_state"]):
            final_state = states["state_pool"]
        elif final_state is not None and given["initial_state"] is not None:
            final_state = final_state.to(given["initial_state"].dtype)
        nothing = o.new_empty(0, dtype=torch.float32)
        results = o[0], nothing if final_state is None else final_state, checkpoints
        if given["preceding_state_update"] is not None:
            return *results, nothing if composed is None else composed
        return results if self.interval > 0 else results[:2]

    def _check_options(self) -> None:
        given = self.given
        updates, transitions = given["preceding_state_update"], given["preceding_transition"]
        uses_pool = given["overwrite_initial_state"] or given["state_indices"] is not None
        if uses_pool and given["initial_state"] is None:
            raise ValueError("overwrite_initial_state and state_indices need initial_state")
        if self.interval < 0 or (given["checkpoint_after_block"] and self.interval == 0):
            raise ValueError(f"checkpoint_every_n_tokens is {self.interval}, but checkpoints need a positive one")
        if given["checkpoint_dtype"] is not None:
            look_up("checkpoint_dtype", given["checkpoint_dtype"], UNSCALED)
        if (updates is None) != (transitions is None):
            raise ValueError("preceding_state_update and preceding_transition must be given together")
        if updates is not None and uses_pool:
            raise ValueError("preceding summaries must not be given with overwrite_initial_state or state_indices")

    def _composed_state(self) -> Tensor | None:
        """The state of sequence 0 after the preceding ranks, as a batch of one, if there are any."""
        given = self.given
        updates, transitions = given["preceding_state_update"], given["preceding_transition"]
        if updates is None or updates.shape[0] == transitions.shape[0] == 0:
            return None
        shapes = [(updates.shape[0], *x) for x in (self.state_shape, self.transition_shape)]
        for name, shape in zip(("preceding_state_update", "preceding_transition"), shapes, strict=True):
            if given[name].shape != shape or given[name].dtype != torch.float32:
                raise ValueError(f"{name} must have shape {list(shape)} and dtype float32")
        # In float64 no setting of PyTorch lowers the precision of a matmul.
        state = self._own_states(given["initial_state"])[0].double()
        for update, transition in zip(updates.detach(), transitions.detach(), strict=True):
            state = self.carry(state, transition.double()) + update
        return state.float()[None]

    def _own_states(self, states: Tensor | None) -> Tensor:
        """A state for each sequence, in float32 and outside autograd."""
        shape = (self.sequences, *self.state_shape)
        if states is None:
            return self.v.new_zeros(shape, dtype=torch.float32)
        check_shape("initial_state", states, shape)
        return states.detach().float()

    def _slots(self) -> tuple[Tensor, Tensor]:
        """A copy of each sequence's slot, and whether it is in the pool. One that is not is padding."""
        pool, indices = self.given["initial_state"], self.given["state_indices"]
        inside = (indices >= 0) & (indices < pool.shape[0])
        return pool[indices.where(inside, 0)], inside

    def _state_keywords(self, composed: Tensor | None) -> dict[str, Any]:
        given = self.given
        state, indices = given["initial_state"], given["state_indices"]
        if given["overwrite_initial_state"] or (indices is not None and given["output_final_state"]):
            return {"state_pool": state, "state_indices": indices}
        if indices is not None:  # The pool is only read, so the call updates a copy.
            slots, inside = self._slots()
            places = torch.arange(indices.shape[0], device=indices.device)
            return {"state_pool": slots, "state_indices": places.where(inside, -1)}
        if composed is not None:
            state = torch.cat([composed, self._own_states(state)[1:]])
        return {"initial_state": state, "output_final_state": given["output_final_state"]}

    def _checkpoint_keywords(self, checkpoints: Tensor) -> dict[str, Any]:
        return {"checkpoints": checkpoints, "checkpoint_every_n_tokens": self.interval // self.updates_per_token}

    def _run_with_checkpoints(self, states: dict[str, Any]) -> tuple[Tensor, Tensor | None, Tensor]:
        """The series is a row of zeros, the initial states, and then the state after each full block."""
        given, first = self.given, 1 + self.sequences
        series = self.v.new_zeros((first + self.v.shape[1] // self.interval, *self.state_shape), dtype=torch.float32)
        initial, inside = (
            self._slots()
            if given["state_indices"] is not None
            else (states.get("initial_state", given["initial_state"]), None)
        )
        series[1:first] = self._own_states(initial)
        if self.has_own_checkpoints() and not needs_gradient(*given.values()):
            o, final_state = self.run(**states, **self._checkpoint_keywords(series[first:]))
        else:
            o, final_state = self.run(**states)
            if self.sequences > 0 and series.shape[0] > first:
                with torch.no_grad():
                    self.write_checkpoints(series[first:], series[1:first])
        rows = self._rows_of_series(series.shape[0] - first, inside)
        return o, final_state, converted(series[rows], given["checkpoint_dtype"] or o.dtype)

    def _rows_of_series(self, blocks: int, inside: Tensor | None) -> Tensor:
        """Where each checkpoint is in the series. Those that no sequence has, and those of padding, are zero."""
        lengths: Tensor = self.given["cu_seqlens"].diff().long() * self.updates_per_token
        if self.sequences == 0:
            return lengths.new_zeros(max(blocks, 1))
        full, is_after = lengths // self.interval, self.given["checkpoint_after_block"]
        counts = full if is_after else -(-lengths // self.interval)
        sequence, place, exists = locate(counts, max(blocks if is_after else blocks + self.sequences, 1))
        done = place + 1 if is_after else place
        rows = torch.where(done == 0, 1 + sequence, self.sequences + (full.cumsum(0) - full)[sequence] + done)
        # Offsets that fall or pass the end are reported by the op, and must not index outside the series.
        return rows.clamp(0, self.sequences + blocks).where(exists if inside is None else exists & inside[sequence], 0)
