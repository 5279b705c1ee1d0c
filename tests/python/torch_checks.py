"""Compares a function, and its gradients, with a float64 PyTorch expression."""

import torch


def normal(device, *shapes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(device) for shape in shapes]


def leaves(tensors):
    return [x.detach().requires_grad_() for x in tensors]


def _with_gradients(function, tensors):
    tensors = leaves(tensors)
    outputs = function(*tensors)
    outputs = [outputs] if torch.is_tensor(outputs) else list(outputs)
    weights = [
        w.to(y.dtype)
        for w, y in zip(normal(tensors[0].device, *(y.shape for y in outputs), seed=1), outputs, strict=True)
    ]
    return [x.detach().cpu().double() for x in (*outputs, *torch.autograd.grad(outputs, tensors, weights))]


def assert_same_with_gradients(function, expression, *tensors, tolerance=1e-5):
    actual = _with_gradients(function, tensors)
    expected = _with_gradients(expression, [x.cpu().double() for x in tensors])
    for number, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        assert got.shape == wanted.shape
        assert (got - wanted).norm() <= tolerance * wanted.norm(), f"result {number}"


def opcheck(operator, **arguments):
    """PyTorch's checks of the schema, the fake, autograd and tracing, for one call of an `Operator`."""
    torch.library.opcheck(*operator.pack(**arguments))


def activate(c, activation="swiglu", glu_layout="halves", limit=7, lower_limit=None, cap=None, value_cap=25):
    """The equations of the `glu` op."""
    if activation == "srelu":
        return (c.relu() if cap is None else cap * (c.relu() / cap).tanh()).square()
    block = {"halves": c.shape[1] // 2, "interleaved32": 32, "interleaved": 1}[glu_layout]
    gate, value = (half.flatten(1) for half in c.unflatten(1, (-1, 2, block)).unbind(2))
    if activation == "clamped_swiglu":
        gate = gate.clamp(max=limit)
        return (
            (value.clamp(-limit if lower_limit is None else lower_limit, limit) + 1) * gate * (1.702 * gate).sigmoid()
        )
    if activation == "situglu":
        cap = cap or 4
        return cap * (gate / cap).tanh() * gate.sigmoid() * value_cap * (value / value_cap).tanh()
    if activation == "swiglu":
        return value * gate * gate.sigmoid()
    return value * torch.nn.functional.gelu(gate, approximate={"geglu": "tanh", "geglu_erf": "none"}[activation])
