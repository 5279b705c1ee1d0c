"""Checks a call's result, then times it."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

Inputs = dict[str, Any]
Call = Callable[[Inputs], Any]

_BEYOND_CACHE = 256 << 20
_REPLAYS = 15
# A long workload leaves the card slow for a while, which would count against the next.
_REST_SECONDS = 0.3


@dataclass(frozen=True)
class Case:
    """One pass of one workload."""

    workload: str
    pass_name: str
    make_inputs: Callable[[], Inputs]
    """Fresh random inputs, on the device."""
    call: Call
    error: Callable[[Inputs, Any], float]
    """The relative error of `call`'s result, given a copy of the inputs from before the call."""
    tolerance: float
    peers: Mapping[str, Callable[[], Call]] = field(default_factory=dict)
    """Each gives the same call in another library, or raises ImportError."""
    is_eager: bool = False
    """On a GPU too, time calls on one set of inputs as the host makes them, with no CUDA graph."""
    read_bytes: int | None = None
    """About how much of its inputs a call reads, if that is not all of their tensors."""


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """RMS(difference) / RMS(expected). Infinite if it is not a number."""
    expected = expected.detach().double()
    error = float((actual.detach().to(expected) - expected).norm() / expected.norm())
    return math.inf if math.isnan(error) else error


def check(case: Case) -> float:
    """The case's error on fresh inputs."""
    inputs = case.make_inputs()
    before = {name: x.detach().clone() if isinstance(x, Tensor) else x for name, x in inputs.items()}
    return case.error(before, case.call(inputs))


def input_sets(case: Case, device: torch.device) -> list[Inputs]:
    """On a GPU, from 2 to 64 sets that together pass 256 MB, so that none stays in the cache. On a CPU, one."""
    first = case.make_inputs()
    size = case.read_bytes or sum(x.nbytes for x in first.values() if isinstance(x, Tensor))
    count = min(max(_BEYOND_CACHE // max(size, 1) + 1, 2), 64) if device.type == "cuda" else 1
    return [first, *(case.make_inputs() for _ in range(count - 1))]


def peak_bytes(call: Call, inputs: Inputs) -> int:
    """The most GPU memory that a call holds beyond its inputs."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call(inputs)
    return torch.cuda.max_memory_allocated() - before


def microseconds(case: Case, call: Call, sets: list[Inputs], device: torch.device) -> float:
    """The median time of one call. On a GPU all that it launches counts, and unless it is eager no host time."""
    replays = device.type == "cuda" and not case.is_eager
    samples = _replay_times(call, sets) if replays else _wall_times(call, sets[0], device)
    return 1e6 * statistics.median(samples) / len(sets)


def _replay_times(call: Call, sets: list[Inputs]) -> list[float]:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call(sets[0])
        graph.capture_begin()
        # Keeping the results gives each call its own output memory.
        results = [call(inputs) for inputs in sets]
        graph.capture_end()
        stream.synchronize()
        time.sleep(_REST_SECONDS)
        graph.replay()
        events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        samples = []
        for _ in range(_REPLAYS):
            events[0].record()
            graph.replay()
            events[1].record()
            events[1].synchronize()
            samples.append(events[0].elapsed_time(events[1]) / 1e3)
    # Each graph has a memory pool of its own, which only emptying the cache gives back.
    del results, graph
    torch.cuda.empty_cache()
    return samples


def _wall_times(call: Call, inputs: Inputs, device: torch.device, budget_seconds: float = 5) -> list[float]:
    def seconds() -> float:
        start = time.perf_counter()
        call(inputs)
        torch.get_device_module(device).synchronize()
        return time.perf_counter() - start

    seconds()
    samples: list[float] = []
    while len(samples) < _REPLAYS and sum(samples) < budget_seconds:
        samples.append(seconds())
    return samples
