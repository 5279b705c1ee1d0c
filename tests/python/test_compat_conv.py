"""What the peers' convolutions accept and return, beyond their signatures."""

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from torch_checks import normal  # noqa: E402

from verglas.compat import causal_conv1d as package  # noqa: E402
from verglas.compat import cudnn, fla  # noqa: E402

# Each takes x [B,T,C] and weight [C,W].
CALLS = {
    "causal_conv1d_fn": lambda x, w: package.causal_conv1d_fn(x.mT, w),
    "causal_conv1d_update": lambda x, w: package.causal_conv1d_update(x.mT, x[:, :3].mT.clone(), w),
    "fla": lambda x, w: fla.causal_conv1d(x, w)[0],
    "fla_update": lambda x, w: fla.causal_conv1d_update(x[:, 0], x[:, :4].mT.clone(), weight=w)[0],
    "cudnn": lambda x, w: cudnn.causal_conv1d(x.mT, w),
    "cudnn_nwh": lambda x, w: cudnn.causal_conv1d_nwh(x, w.T),
    "cudnn_b2b": lambda x, w: cudnn.b2b_causal_conv1d(x.mT, w, w[:2], w[:2, 0]),
}


@pytest.mark.parametrize("name", CALLS)
def test_autocast_changes_nothing(name, device):
    x, weight = normal(device, (2, 12, 6), (6, 4))
    with torch.autocast(device, torch.bfloat16):
        actual = CALLS[name](x, weight)
    torch.testing.assert_close(actual, CALLS[name](x, weight), rtol=0, atol=0)


def test_flas_results_are_contiguous_and_in_the_dtype_of_x(device):
    x, weight, state = normal(device, (2, 6, 12), (6, 4), (2, 6, 4))
    x = x.bfloat16().mT
    y, final = fla.causal_conv1d(x, weight, initial_state=state, output_final_state=True)
    assert y.is_contiguous()
    torch.testing.assert_close(final, x[:, -4:].mT, rtol=0, atol=0)


def test_fla_takes_a_width_of_one(device):
    x, weight = normal(device, (2, 12, 6), (6, 1))
    y, cache = fla.causal_conv1d(x, weight, output_final_state=True)
    torch.testing.assert_close((y, cache), (x * weight.T, x[:, -1:].mT))
    torch.testing.assert_close(fla.causal_conv1d_update(x[:, 0], cache, weight=weight), (y[:, 0], x[:, :1].mT))


def test_flas_update_without_a_cache_starts_from_zero(device):
    x, weight, residual = normal(device, (2, 1, 6), (6, 4), (2, 6))
    y, cache = fla.causal_conv1d_update(x, None, residual, weight)
    assert cache is None
    torch.testing.assert_close(y, x * weight[:, -1] + residual[:, None])


def test_a_keyword_that_fla_does_not_read_is_an_error():
    with pytest.raises(TypeError, match="unexpected keyword argument 'initial_states'"):
        fla.causal_conv1d(*normal("cpu", (2, 12, 6), (6, 4)), initial_states=None)
