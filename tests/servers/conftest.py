"""The real servers on a CPU, with the plug-ins switched on. `make test-servers` installs them."""

import os
import sys
import tempfile
from pathlib import Path

import tomllib

ROOT = Path(__file__).parents[2]


def _install_entry_points():
    """Those of pyproject.toml, as pip would, and one that fits each of SGLang's processes to a CPU."""
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    groups["sglang.srt.plugins"]["on_a_cpu"] = "sglang_on_a_cpu:register"
    folder = tempfile.TemporaryDirectory()
    record = Path(folder.name, "verglas-0.dist-info")
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: verglas\nVersion: 0\n")
    sections = ([f"[{group}]", *map(" = ".join, points.items())] for group, points in groups.items())
    (record / "entry_points.txt").write_text("\n".join(line for section in sections for line in section))
    sys.path += [folder.name, str(ROOT / "tests" / "python")]
    return folder


_FOLDER = _install_entry_points()
os.environ |= {
    "VERGLAS_VLLM": "1",
    "VERGLAS_SGLANG": "1",
    # Nothing leaves this machine.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    # The wheels are built for GPUs.
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_KIMI_K3_GEMM_AR": "0",
    "SGLANG_MAMBA_CONV_DTYPE": "float32",
}
