"""The manual's code blocks, links, import paths and figures."""

import os
import pkgutil
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import verglas

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = [
    (language, code, f"{page.name}-{number}")
    for page in PAGES
    for number, (language, code) in enumerate(re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.S | re.M))
]
SOURCES = [*PAGES, *ROOT.glob("python/**/*.py"), *ROOT.glob("python/binding/*"), *ROOT.glob("src/**/*.c[cu]")]
PATHS = {path for file in SOURCES for path in re.findall(r"(?<![\w/.])verglas(?:\.\w\w+)+", file.read_text())}


def blocks(*languages):
    return [pytest.param(code, id=name) for language, code, name in BLOCKS if language in languages]


def require_packages(text):
    if re.search(r"torch|compat|integrations|_tools|_benchmarks|check|bench", text):
        pytest.importorskip("torch", reason="PyTorch is not installed")
    if "jax" in text:
        pytest.importorskip("jax", reason="JAX is not installed")
    if "numpy" in text:
        pytest.importorskip("numpy", reason="NumPy is not installed")
    if "transformers" in text:
        pytest.importorskip("transformers", reason="Transformers is not installed")


def test_every_block_is_of_a_kind_that_is_tested():
    assert {language for language, _, _ in BLOCKS} <= {"python", "sh", "cpp", "cmake", "text"}


@pytest.mark.parametrize("code", blocks("python"))
def test_python_runs(code):
    require_packages(code)
    exec(code, {"__name__": "example"})


@pytest.mark.parametrize("code", blocks("cpp", "cmake"))
def test_compiled_code_is_quoted_from_what_ctest_builds_and_runs(code):
    files = [*ROOT.glob("examples/*.cc"), ROOT / "tests" / "installed" / "CMakeLists.txt"]
    assert any(" ".join(code.split()) in " ".join(file.read_text().split()) for file in files)


@pytest.mark.parametrize("code", blocks("sh"))
def test_commands_run(code, tmp_path):
    """Those that would build the project again are only parsed."""
    require_packages(code.replace("[torch]", "").replace("PyTorch", ""))
    environment = os.environ | {"PYTHONPATH": str(Path(verglas.__file__).parents[1])}
    for program, *arguments in (shlex.split(line, comments=True) for line in code.splitlines()):
        if program == "pip":
            extra = re.fullmatch(r"install \.\[(\w+)\]", " ".join(arguments))[1]
            assert f"\n{extra} = [" in (ROOT / "pyproject.toml").read_text()
            continue
        start = {"python": [sys.executable], "make": ["make", "--dry-run", "-C", ROOT]}[program]
        subprocess.run([*start, *arguments], cwd=tmp_path, env=environment, check=True)


@pytest.mark.parametrize("path", sorted(PATHS))
def test_import_paths_in_the_manual_and_in_messages_resolve(path):
    require_packages(path)
    pkgutil.resolve_name(path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)# ]+)[)#]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
    assert page == README or f"(docs/{page.name})" in README.read_text()


def test_the_headline_figures_are_the_current_ones():
    figures = set(re.findall(r"\| ([\d.]+) (?=\|)", README.read_text()))
    assert figures
    assert figures <= set(re.findall(r"\d+(?:\.\d+)?", (ROOT / "docs" / "performance.md").read_text()))
    chart = runpy.run_path(str(ROOT / "benchmarks" / "_chart.py"))["draw_readme"](README.read_text())
    assert chart == (ROOT / "docs" / "speed.svg").read_text(), "run `make docs`"
