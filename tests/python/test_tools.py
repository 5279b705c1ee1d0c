"""`python -m verglas check` and `support`."""

import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

import verglas  # noqa: E402
from verglas._tools import check, samples, support  # noqa: E402


def test_there_is_a_sample_of_every_op():
    assert {sample.op for sample in samples.samples(torch.bfloat16)} == {op.name for op in verglas.ops()}


def test_check_passes_on_every_engine_here(capsys):
    assert check.main([]) == 0
    assert capsys.readouterr().out.splitlines()[-1].endswith(" passed, 0 failed")


@pytest.mark.parametrize("factor", [1.05, float("nan")])
def test_check_fails_on_a_wrong_state(factor, monkeypatch, capsys):
    def run_op(op, inputs, options, engine, run=samples.run_op):
        outputs = run(op, inputs, options, engine)
        if engine != "reference" and "state_pool" in inputs:
            inputs["state_pool"].mul_(factor)
        return outputs

    monkeypatch.setattr(samples, "run_op", run_op)
    assert check.main(["delta_rule, decode bfloat16"]) == 1
    assert "FAILED on cpu: state_pool" in capsys.readouterr().out


def test_an_experimental_engine_is_checked_in_a_child(monkeypatch, capsys):
    monkeypatch.setattr(check, "_EXPERIMENTAL", ("cpu",))
    monkeypatch.setenv("PYTHONPATH", str(Path(verglas.__file__).parents[1]))
    assert check.main(["hadamard bfloat16"]) == 0
    before, after = capsys.readouterr().out.split("in a process of its own")
    assert "  cpu " not in before
    assert "  cpu " in after


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("import time; time.sleep(60)", "it did not finish"),
        ("import os; os.kill(os.getpid(), 9)", "ended with status -9"),
        ("import os; os.write(2, b'verglas: blackwell failed its self-check in nvfp4')", "ran in its place"),
    ],
)
def test_a_child_that_hangs_dies_or_falls_back_fails(script, message, monkeypatch, capsys):
    monkeypatch.setattr(check, "_CHILD", (sys.executable, "-c", script))
    monkeypatch.setattr(check, "_CHILD_SECONDS", 0.2 if "sleep" in script else 60)
    assert check._passes_in_child("blackwell", "") is False
    assert message in capsys.readouterr().out


def test_the_manual_has_the_planners_table(capsys):
    if "built without CUDA" in verglas.engines()[0].reason:
        pytest.skip("Verglas was built without CUDA")
    support.main([])
    assert capsys.readouterr().out == (Path(__file__).parents[2] / "docs" / "support.md").read_text(), "run `make docs`"


def test_an_engine_that_takes_no_case_has_not_passed(monkeypatch, capsys):
    monkeypatch.setattr(check, "_targets", lambda sample, only: [])
    status = check.main(["hadamard bfloat16", "--engine", "cpu"])
    assert status != 0
    assert "nothing is checked: none of these cases runs on cpu" in capsys.readouterr().out
    monkeypatch.setattr(check, "_CHILD", (sys.executable, "-c", f"raise SystemExit({status})"))
    assert check._passes_in_child("blackwell", "") is None


def test_check_names_a_bad_pattern(capsys):
    with pytest.raises(SystemExit):
        check.main(["("])
    assert "no regular expression" in capsys.readouterr().err
