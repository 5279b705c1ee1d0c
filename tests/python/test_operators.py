"""What all the PyTorch operators share."""

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from verglas.torch import causal_conv1d, gated_delta_net, rms_norm  # noqa: E402

CALLS = {
    "weight of the norm": lambda x, other: rms_norm(x, other[0, 0]),
    "weight of the convolution": lambda x, other: causal_conv1d(x, other[0].T)[0],
    "beta": lambda x, other: gated_delta_net(*[x[..., None]] * 3, -x.abs(), other)[0],
}


@pytest.mark.parametrize("name", CALLS)
def test_an_operand_on_the_meta_device_is_named(name):
    x = torch.rand(1, 4, 8)
    with pytest.raises(ValueError, match=f"{name.split()[0]} is on meta, but . is on cpu"):
        CALLS[name](x, x.to("meta"))
    assert CALLS[name](x.to("meta"), x.to("meta")).is_meta


@pytest.mark.parametrize("name", CALLS)
def test_a_forward_mode_derivative_is_refused(name):
    x = torch.rand(1, 4, 8)
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(CALLS[name], (x, x), (x, x))
