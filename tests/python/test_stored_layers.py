"""A layer's `state_dict` from release 0.1.0 loads whole, and gives that release's output.

The file has, for each class, its arguments, random parameters, an input, and the output that 0.1.0 gave on a CPU.
"""

import json
from pathlib import Path

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

import verglas.torch as vt  # noqa: E402

STORED = json.loads((Path(__file__).parent / "stored" / "layers_0.1.0.json").read_text())


@pytest.mark.parametrize("name", ["GatedDeltaNet", "KimiDeltaAttention"])
def test_a_state_dict_of_0_1_0_gives_its_output(name, device):
    stored = STORED[name]
    layer = getattr(vt, name)(**stored["arguments"])
    layer.load_state_dict({key: torch.tensor(x) for key, x in stored["state_dict"].items()}, strict=True)
    # An optimizer's state_dict refers to the parameters by their order.
    assert [key for key, _ in layer.named_parameters()] == list(stored["state_dict"])
    y, _ = layer.to(device)(torch.tensor(stored["x"], device=device))
    torch.testing.assert_close(y.cpu(), torch.tensor(stored["y"]), atol=1e-4, rtol=1e-4)
