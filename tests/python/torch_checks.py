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
