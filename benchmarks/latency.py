"""The time of a process's first call, and the host time of eager calls: python -m benchmarks.latency

Without a GPU it times only the tiny calls, on one thread of the CPU, where their arithmetic counts too.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import verglas.torch

from . import delta_rule

_CALLS = 50
"""Few enough to fit the GPU's queue, so that no call waits for a kernel."""
_REPEATS = 15

Tiny = tuple[Callable[[], Tensor], Sequence[Tensor]]
"""A call, and the tensors that get gradients."""


def _synchronize() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def _seconds(calls: Sequence[Callable[[], object]], *, wait: bool) -> float:
    _synchronize()
    start = time.perf_counter()
    for call in calls:
        call()
    if wait:
        _synchronize()
    return (time.perf_counter() - start) / len(calls)


def _host_microseconds(*calls: Callable[[], object]) -> list[float]:
    """The calls take turns, since a host's speed drifts."""
    rounds = [[_seconds([call] * _CALLS, wait=False) for call in calls] for _ in range(_REPEATS)]
    return [1e6 * statistics.median(times) for times in zip(*rounds, strict=True)]


def _tiny_calls(device: torch.device, tokens: int) -> dict[str, Tiny]:
    dtype, size = (torch.bfloat16, 128) if device.type == "cuda" else (torch.float32, 8)

    def leaves(*shapes: tuple[int, ...]) -> list[Tensor]:
        return [torch.rand(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]

    heads = leaves(*[(1, tokens, 1, size)] * 3, *[(1, tokens, 1)] * 2)
    q, k, v = leaves(*[(1, 1, tokens, size)] * 3)
    experts = leaves((tokens, size), (tokens, 2), (2, 2 * size, size), (2, size, size))
    indices = torch.arange(2, device=device).repeat(tokens, 1)
    x, taps, weight = leaves((1, tokens, size), (size, 4), (size,))
    mixer = leaves((1, tokens, 4 * size + 2), (3 * size, 4), (1,), (1,), (size,))
    rule = partial(verglas.torch.gated_delta_net, use_qk_l2norm_in_kernel=True, use_gate_in_kernel=True)
    return {
        "scaled_dot_product_attention": (lambda: scaled_dot_product_attention(q, k, v), (q, k, v)),
        "gated_delta_net": (lambda: rule(*heads)[0], heads),
        "moe": (lambda: verglas.torch.moe(experts[0], indices, *experts[1:]), experts),
        "causal_conv1d": (lambda: verglas.torch.causal_conv1d(x, taps)[0], (x, taps)),
        "rms_norm": (lambda: verglas.torch.rms_norm(x, weight), (x, weight)),
        "delta_mixer": (lambda: verglas.torch.delta_mixer(*mixer, k_heads=1, key_size=size)[0], mixer),
    }


def _with_backward(tiny: Tiny) -> Callable[[], object]:
    call, leaves = tiny
    return lambda: torch.autograd.grad(y := call(), leaves, y)


def _forward_only(tiny: Tiny) -> Callable[[], object]:
    return torch.no_grad()(tiny[0])


def _cost_of_new_shape(twins: Sequence[Sequence[Callable[[], object]]]) -> float:
    """In microseconds. Twins have a shape of their own, and each has its own tensors, as each step of a model does."""
    times = [[_seconds([call], wait=False) for call in calls] for calls in twins]
    return 1e6 * statistics.median(first - second for first, second in times)


def _print_tiny_calls(device: torch.device) -> None:
    tokens = 64 if device.type == "cuda" else 1
    others = [[_tiny_calls(device, tokens + more) for _ in range(2)] for more in range(1, 1 + 8 * _REPEATS)]
    print(f"{'host time in us':<28} forward  with backward  ratio  a new shape adds: inference  training")
    calls = _tiny_calls(device, tokens)
    forwards = _host_microseconds(*[call for call, _ in calls.values()])
    steps = _host_microseconds(*map(_with_backward, calls.values()))
    for name, forward, both in zip(calls, forwards, steps, strict=True):
        row = f"{name:<28} {forward:7.1f} {both:14.1f} {both / steps[0]:6.2f}"
        if name != "scaled_dot_product_attention":  # It may compile a kernel for each shape.
            inference = _cost_of_new_shape([[_forward_only(x[name]) for x in twins] for twins in others[::2]])
            training = _cost_of_new_shape([[_with_backward(x[name]) for x in twins] for twins in others[1::2]])
            row += f" {inference:28.1f} {training:9.1f}"
        print(row, flush=True)


def _print_first_and_decode_calls(device: torch.device) -> None:
    function = partial(verglas.torch.gated_delta_net, use_qk_l2norm_in_kernel=True)

    # PyTorch's own first backward pass imports modules and starts threads.
    leaf = torch.ones(2, device=device, requires_grad=True)
    torch.autograd.grad(leaf * 2, leaf, leaf.detach())
    prompt = delta_rule.make_inputs(delta_rule.Workload("gdn", "1x8k", (8192,), 16), device)
    print(f"first call, a prefill {_seconds([lambda: function(**prompt)], wait=True):12.3f} s")
    q = prompt["q"].requires_grad_()
    seconds = _seconds([lambda: torch.autograd.grad(function(**prompt)[0], q, prompt["v"])], wait=True)
    print(f"then with backward {seconds:15.3f} s")

    token = delta_rule.make_inputs(delta_rule.Workload("gdn", "decode", (1,), 16), device)
    state = torch.randn(1, 32, 128, 128, device=device)
    slots = torch.zeros(1, dtype=torch.int32, device=device)
    x, weight, history = (torch.randn(shape, device=device) for shape in ((1, 1, 8192), (8192, 4), (1, 8192, 3)))
    calls: dict[str, Callable[[], object]] = {
        "gated_delta_net, a pool": partial(function, **token, state_pool=state, state_indices=slots),
        "gated_delta_net, a new state": partial(function, **token, initial_state=state, output_final_state=True),
        "causal_conv1d": partial(verglas.torch.causal_conv1d, x, weight, state_pool=history),
        "rms_norm": partial(verglas.torch.rms_norm, x, None),
        "torch.add, for scale": partial(torch.add, x, x),
    }
    for name, call in calls.items():
        first = _seconds([call], wait=True)
        print(f"{name:<28} {first:5.3f} s at first, then {_host_microseconds(call)[0]:5.1f} us of host time")


def main() -> None:
    if torch.cuda.is_available():
        print(torch.cuda.get_device_name())
        _print_first_and_decode_calls(torch.device("cuda"))
        _print_tiny_calls(torch.device("cuda"))
    else:
        torch.set_num_threads(1)
        _print_tiny_calls(torch.device("cpu"))


if __name__ == "__main__":
    main()
