"""Runs a function of one output, forward or forward and backward."""

from collections.abc import Callable

import torch
from torch import Tensor

from .harness import Inputs


def with_gradients(function: Callable[..., Tensor], inputs: Inputs) -> dict[str, Tensor]:
    """The output y, and with `d_y` among the inputs also the gradients, under their inputs' names."""
    if "d_y" not in inputs:
        return {"y": function(**inputs)}
    given = {name: x for name, x in inputs.items() if name != "d_y"}
    leaves = {name: x.detach().requires_grad_() for name, x in given.items() if x.is_floating_point()}
    y = function(**given | leaves)
    return {"y": y, **dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), inputs["d_y"]), strict=True))}
