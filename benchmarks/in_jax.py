"""`gdn-4x8k` with backward, in PyTorch and in JAX, by wall time with a full queue: python -m benchmarks.in_jax"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import torch

import verglas.jax
import verglas.torch

from . import delta_rule

_CALLS, _REPEATS = 30, 7


def _step(inputs: dict[str, Any], d_o: jax.Array) -> Any:
    o, pull_back = jax.vjp(lambda x: verglas.jax.gated_delta_net(**x, use_qk_l2norm_in_kernel=True)[0], inputs)
    return o, pull_back(d_o)


def _microseconds(call: Callable[[], object], wait: Callable[[Any], object]) -> float:
    start = time.perf_counter()
    for _ in range(_CALLS):
        result = call()
    wait(result)
    return 1e6 * (time.perf_counter() - start) / _CALLS


def main() -> None:
    tensors = delta_rule.make_inputs(delta_rule.Workload("gdn", "4x8k", (8192,) * 4, 16), torch.device("cuda"), True)
    arrays = {name: jax.numpy.from_dlpack(x) for name, x in tensors.items()}
    step, d_o = jax.jit(_step), arrays.pop("d_o")
    calls: dict[str, tuple[Any, Any]] = {
        "PyTorch": (
            lambda: delta_rule._run(verglas.torch.gated_delta_net, tensors),
            lambda _: torch.cuda.synchronize(),
        ),
        "JAX": (lambda: step(arrays, d_o), jax.block_until_ready),
    }
    rounds = [{name: _microseconds(*pair) for name, pair in calls.items()} for _ in range(_REPEATS)]
    for name in calls:
        print(f"{name:<8} {statistics.median(times[name] for times in rounds):8.0f} us")


if __name__ == "__main__":
    main()
