"""One token of a Qwen3.5 layer between its projections, on V-first states in a pool: as one op, and op by op."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import verglas.torch

from .harness import Case, Inputs, relative_error

_HEADS = {"q": (0, 16), "k": (16, 16), "v": (32, 32)}
"""The first head of each in the convolved tensor, and their number."""
_CHANNELS = 64 * 128
_OPTIONS = dict.fromkeys(
    ("state_v_first", "use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"), True
)
_OF_DELTA_RULE = ("g", "beta", "A_log", "dt_bias", "state_pool", "state_indices")


def _make_inputs(batch: int, device: torch.device) -> Inputs:
    normal = partial(torch.randn, device=device, dtype=torch.bfloat16)
    x, z, beta, g = normal(batch, 1, _CHANNELS + 4096 + 64).split([_CHANNELS, 4096, 32, 32], 2)
    return {
        "x": x,
        "z": z,
        "gate": z.unflatten(2, (32, 128)),
        "beta": beta,
        "g": g,
        "conv_weight": normal(_CHANNELS, 4),
        "conv_pool": normal(batch, 3, _CHANNELS).mT,
        "A_log": torch.rand(32, device=device),
        "dt_bias": torch.rand(32, device=device) - 4,
        "state_pool": normal(batch, 32, 128, 128, dtype=torch.float32),
        "state_indices": torch.randperm(batch, device=device, dtype=torch.int32),
        "norm_weight": normal(128),
    }


def _fused(x: Inputs, engine: str | None) -> Tensor:
    return verglas.torch.delta_mixer(
        x["x"],
        x["conv_weight"],
        x["A_log"],
        x["dt_bias"],
        x["norm_weight"],
        z=x["z"],
        beta=x["beta"],
        g=x["g"],
        k_heads=16,
        state_v_first=True,
        state_pool=(x["conv_pool"], x["state_pool"]),
        state_indices=x["state_indices"],
        engine=engine,
    )[0]


def _op_by_op(x: Inputs, engine: str | None) -> Tensor:
    pool = {"state_pool": x["conv_pool"], "state_indices": x["state_indices"]}
    y, _ = verglas.torch.causal_conv1d(x["x"], x["conv_weight"], activation="silu", engine=engine, **pool)
    operands = {name: y.unflatten(2, (64, 128)).narrow(2, *heads) for name, heads in _HEADS.items()}
    operands |= {name: x[name] for name in _OF_DELTA_RULE}
    keywords: Inputs = {**operands, **_OPTIONS, "engine": engine}
    o, _ = verglas.torch.gated_delta_net(**keywords)
    return verglas.torch.rms_norm(o, x["norm_weight"], gate=x["gate"], engine=engine)


def _error(inputs: Inputs, y: Tensor) -> float:
    """On the last sequence."""
    slot = int(inputs["state_indices"][-1])
    one = {name: x[slot : slot + 1] if "pool" in name else x[-1:] if x.dim() > 2 else x for name, x in inputs.items()}
    one["state_indices"] = torch.zeros(1, dtype=torch.int32)
    expected = _op_by_op({name: x.cpu() for name, x in one.items()}, "reference")
    return relative_error(y[-1:].view_as(expected), expected)


def cases(device: torch.device, engine: str | None) -> Iterator[Case]:
    for batch in (1, 32, 256):
        for name, call in (("fused step", _fused), ("three ops", _op_by_op)):
            make_inputs = partial(_make_inputs, batch, device)
            yield Case(f"layer-decode-{batch}", name, make_inputs, partial(call, engine=engine), _error, 0.005)
