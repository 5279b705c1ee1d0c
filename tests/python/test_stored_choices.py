"""A `choice` from release 0.1.0 still selects its kernels.

For each of that release's samples in bfloat16, the file has the choices of its first plans for an H100 and for a CPU.
"""

import json
from pathlib import Path

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

import verglas  # noqa: E402
from verglas._tools.samples import samples  # noqa: E402
from verglas._tools.support import CPU, H100  # noqa: E402

STORED = json.loads((Path(__file__).parent / "stored" / "choices_0.1.0.json").read_text())


@pytest.fixture(scope="module")
def by_label():
    return {sample.label: sample for sample in samples(torch.bfloat16)}


@pytest.mark.parametrize("label", STORED)
def test_a_choice_of_0_1_0_selects_its_kernels(label, by_label):
    built = {engine.name for engine in verglas.engines() if "without CUDA" not in engine.reason}
    for choice in STORED[label]:
        if {kernel.split("/")[0] for kernel in choice.split(", ")} <= built:
            device = CPU if choice.startswith("cpu/") else H100
            assert by_label[label].graph(device).plan(choice=choice, device=device).choice == choice
