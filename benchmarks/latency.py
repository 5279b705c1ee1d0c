"""The time of a process's first call, and the host time of an eager decode call: python -m benchmarks.latency"""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

import verglas.torch

from . import delta_rule

_CALLS = 200
"""Few enough to fit the GPU's queue, so that no call waits for a kernel."""


def _seconds(call: Callable[[], object], count: int = 1, *, wait: bool) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        call()
    if wait:
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / count


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")
    device = torch.device("cuda")
    print(torch.cuda.get_device_name())
    function = partial(verglas.torch.gated_delta_net, use_qk_l2norm_in_kernel=True)

    # PyTorch's own first backward pass imports modules and starts threads.
    leaf = torch.ones(2, device=device, requires_grad=True)
    torch.autograd.grad(leaf * 2, leaf, leaf.detach())
    prompt = delta_rule.make_inputs(delta_rule.Workload("gdn", "1x8k", (8192,), 16), device)
    print(f"first call, a prefill {_seconds(lambda: function(**prompt), wait=True):12.3f} s")
    q = prompt["q"].requires_grad_()
    seconds = _seconds(lambda: torch.autograd.grad(function(**prompt)[0], q, prompt["v"]), wait=True)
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
        first = _seconds(call, wait=True)
        host = statistics.median(_seconds(call, _CALLS, wait=False) for _ in range(15))
        print(f"{name:<28} {first:5.3f} s at first, then {1e6 * host:5.1f} us of host time")


if __name__ == "__main__":
    main()
