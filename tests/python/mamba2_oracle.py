"""Mamba-2 token by token in PyTorch's own operators, and inputs for it."""

import itertools

import torch
from torch.nn.functional import conv1d, pad, silu, softplus
from torch_checks import normal

H, P, G, N, W = 4, 8, 2, 8, 4
CHANNELS = H * P + 2 * G * N


def scan_inputs(device, batch, tokens, sequences=None):
    """A is negative. The other inputs are for the softplus."""
    rows = (batch, tokens)
    shapes = {"x": (*rows, H, P), "dt": (*rows, H), "A": (H,), "B": (*rows, G, N), "C": (*rows, G, N), "D": (H, P)}
    shapes |= {"z": (*rows, H, P), "dt_bias": (H,), "initial_state": (sequences or batch, H, P, N)}
    inputs = dict(zip(shapes, normal(device, *shapes.values()), strict=True))
    return inputs | {"A": -0.1 * inputs["A"].abs()}


def mixer_inputs(device, batch, tokens):
    shapes = {"projection": (batch, tokens, H * P + CHANNELS + H), "conv_weight": (CHANNELS, W), "A": (H,), "D": (H,)}
    shapes |= {"dt_bias": (H,), "conv_bias": (CHANNELS,), "norm_weight": (H * P,)}
    inputs = dict(zip(shapes, normal(device, *shapes.values()), strict=True))
    return inputs | {"A": -0.1 * inputs["A"].abs()}


def recurrence(x, dt, A, B, C, D=None, z=None, dt_bias=0, initial_state=None, limits=(0, None), seq_idx=None):
    """y and the final state, with the softplus."""
    steps = softplus(dt + dt_bias).clamp(*limits)[..., None, None]
    B, C = (keys.repeat_interleave(x.shape[2] // keys.shape[2], 2) for keys in (B, C))
    state, outputs = (
        x.new_zeros(len(x), *x.shape[2:], B.shape[3]) if initial_state is None else initial_state,
        [x[:, :0]],
    )
    for t in range(x.shape[1]):
        if seq_idx is not None and t > 0:
            state = state * (seq_idx[:, t] == seq_idx[:, t - 1]).view(-1, 1, 1, 1).to(x.device)
        state = (A[:, None, None] * steps[:, t]).exp() * state + steps[:, t] * x[:, t, :, :, None] * B[:, t, :, None]
        outputs.append((state * C[:, t, :, None]).sum(3)[:, None])
    y = torch.cat(outputs, 1) + (0 if D is None else D.view(len(D), -1) * x)
    return y if z is None else y * silu(z), state


def packed_recurrence(offsets, initial_state, **inputs):
    results = []
    for n, (begin, end) in enumerate(itertools.pairwise(offsets)):
        own = {name: x[:, begin:end] if name in ("x", "dt", "B", "C", "z") else x for name, x in inputs.items()}
        results.append(recurrence(**own, initial_state=initial_state[n : n + 1]))
    return torch.cat([y for y, _ in results], 1), torch.cat([state for _, state in results])


def gated_norm(x, weight, z, group_size, norm_before_gate, bias=0):
    groups = (x if norm_before_gate else x * silu(z)).unflatten(-1, (-1, group_size))
    y = (groups * (groups.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).flatten(-2) * weight + bias
    return y * silu(z) if norm_before_gate else y


def mixer(projection, conv_weight, A, D, dt_bias, conv_bias, norm_weight=None, norm_before_gate=False, **keywords):
    """y and the scan's final state."""
    z, inputs, dt = projection.split([H * P, CHANNELS, H], 2)
    convolved = silu(conv1d(pad(inputs.mT, (W - 1, 0)), conv_weight[:, None], conv_bias, groups=CHANNELS)).mT
    x, B, C = convolved.split([H * P, G * N, G * N], 2)
    x, B, C = x.unflatten(2, (H, P)), B.unflatten(2, (G, N)), C.unflatten(2, (G, N))
    o, state = recurrence(x, dt, A, B, C, D, None, dt_bias, **keywords)
    if norm_weight is None:
        return o.flatten(2) * silu(z), state
    return gated_norm(o.flatten(2), norm_weight, z, H * P // G, norm_before_gate), state


def by_position(function, inputs):
    """`function(**inputs)` as a function of the tensors in order."""
    return lambda *tensors: function(**dict(zip(inputs, tensors, strict=True)))
