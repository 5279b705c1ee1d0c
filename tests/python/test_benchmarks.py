import csv
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

torch = pytest.importorskip("torch")

from benchmarks.__main__ import all_cases, measure  # noqa: E402
from benchmarks.harness import Case, relative_error  # noqa: E402

import verglas  # noqa: E402

CPU = torch.device("cpu")
DOUBLING = Case(
    workload="double",
    pass_name="fwd",
    make_inputs=lambda: {"x": torch.randn(100)},
    call=lambda inputs: inputs["x"] * 2,
    error=lambda inputs, y: relative_error(y, inputs["x"] + inputs["x"]),
    tolerance=1e-6,
)


def test_a_right_result_is_timed_beside_the_installed_peers(capsys):
    peers = {"here": lambda: DOUBLING.call, "missing": lambda: __import__("no_such_peer")}
    assert measure(replace(DOUBLING, peers=peers), CPU, with_peers=True)
    row = capsys.readouterr().out
    assert "here" in row
    assert "missing" not in row


@pytest.mark.parametrize("factor", [2.1, float("nan")])
def test_a_wrong_result_is_not_timed(factor, capsys):
    assert not measure(replace(DOUBLING, call=lambda inputs: inputs["x"] * factor), CPU, with_peers=False)
    assert " us" not in capsys.readouterr().out


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_each_case_has_its_own_name(device):
    names = [(case.workload, case.pass_name) for case in all_cases(torch.device(device), None)]
    assert len(names) == len(set(names)) > 0


def test_the_command_writes_a_table_a_csv_file_and_a_chart(tmp_path):
    command = [sys.executable, "-m", "verglas", "bench", "hadamard 16", "--csv", "times.csv", "--chart", "times.svg"]
    environment = os.environ | {"PYTHONPATH": str(Path(verglas.__file__).parents[1]), "CUDA_VISIBLE_DEVICES": ""}
    table = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True).stdout
    rows = list(csv.DictReader((tmp_path / "times.csv").read_text().splitlines()))
    assert [row["library"] for row in rows] == ["Verglas", "copy"]
    assert f"{float(rows[0]['microseconds']):.1f} us" in table
    assert len(ElementTree.parse(tmp_path / "times.svg").findall("{*}rect[@x]")) == 2
