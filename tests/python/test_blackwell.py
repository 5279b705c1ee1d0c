"""What can be known of the `blackwell` engine's kernels without their GPU."""

import importlib.metadata
import os
import re
import subprocess
from pathlib import Path

import pytest

import verglas
from verglas import _core

B200 = verglas.DeviceInfo("cuda", compute_capability=100, processors=148, shared_memory_per_block=227 << 10)

INSTRUCTIONS = {"nvfp4": "UTCOMMA.4X", "mxfp4": "UTCOMMA", "mxfp8": "UTCQMMA"}
# Only a block-scaled MMA has an operand in tensor memory after its descriptor: the scales.
SCALED_MMA = re.compile(r"(UTC\wMMA\S*) gdesc\S+ gdesc\S+ tmem\S+ tmem\S+ idesc\S+ tmem")


def is_planned(format):
    blocks = 256 // (16 if format == "nvfp4" else 32)
    depth = 256 if format == "mxfp8" else 128
    shapes = {"x": (9, depth), "w": (2, 8, depth), "x_scales": (9, blocks), "w_scales": (2, 8, blocks)}
    graph = verglas.Graph()
    inputs = {name: graph.input(name, verglas.TensorSpec("uint8", x, device="cuda")) for name, x in shapes.items()}
    inputs["offsets"] = graph.input("offsets", verglas.TensorSpec("int32", (2,), device="cuda"))
    graph.output("y", graph.add("grouped_matmul", **inputs, x_format=format, w_format=format)["y"])
    reason = graph.why_unsupported(engine="blackwell", device=B200)
    assert not reason or re.search("it was built for|left out of this build|built without CUDA", reason)
    return not reason


def cuobjdump(*arguments):
    """From NVIDIA's packages, since not every toolkit has it. It runs nvdisasm."""
    try:
        dump, disassembler = (
            next(Path(file.locate()) for file in importlib.metadata.files(f"nvidia-cuda-{name}") if file.name == name)
            for name in ("cuobjdump", "nvdisasm")
        )
    except importlib.metadata.PackageNotFoundError as error:
        pytest.skip(str(error))
    environment = os.environ | {"NVDISASM_PATH": str(disassembler.parent)}
    return subprocess.run([dump, *arguments], env=environment, capture_output=True, text=True, check=True).stdout


def scaled_mmas_in(binary):
    kernels = set(re.findall(r"_ZN7cutlass13device_kernel\w+", cuobjdump("--dump-resource-usage", binary)))
    return set(SCALED_MMA.findall(cuobjdump("--dump-sass", "--function", ",".join(kernels), binary)))


def test_the_binary_has_the_block_scaled_mma_of_each_format_that_is_planned():
    """For a wrong architecture, CUTLASS compiles without complaint to a kernel that traps."""
    expected = {instruction for format, instruction in INSTRUCTIONS.items() if is_planned(format)}
    if not expected:
        pytest.skip("the blackwell engine is not in this build")
    assert scaled_mmas_in(_core.__file__) == expected
