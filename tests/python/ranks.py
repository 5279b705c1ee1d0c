"""Runs a check in groups of Gloo processes, on the loopback device."""

import os
import re
from datetime import timedelta
from pathlib import Path

import pytest
import torch

dist = torch.distributed
needs_distributed = pytest.mark.skipif(not dist.is_available(), reason="PyTorch was built without torch.distributed")


def from_manual(name):
    """A function that the manual defines for the ranks to call."""
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/models.md").read_text(), re.S):
        if f"def {name}(" in code:
            exec(code, names)
    return names[name]


def _run_rank(rank, check, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), 3, rank)
    pair = dist.new_group([1, 2])
    for group in [dist.group.WORLD] if rank == 0 else [pair, dist.group.WORLD]:
        check(group)
    dist.destroy_process_group()


def on_two_and_three_ranks(check, folder):
    """Calls `check(group)`, a module-level function, in each rank of each group."""
    torch.multiprocessing.spawn(_run_rank, (check, folder / "store"), nprocs=3)
