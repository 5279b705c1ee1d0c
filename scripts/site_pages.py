"""MkDocs hooks that lay the site out as the repository is, so that the manual's relative links work in both.

The README is the front page, and its table gives the order of the manual. Each source file that a page links to becomes
a page too, as does each public header and each module that mkdocs.yml lists.
"""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from pygments.formatters import HtmlFormatter

_ROOT = Path(__file__).resolve().parents[1]
_LINK = re.compile(r"(?<=\]\()(?!https?:)[\w./-]+(?=[)#])")
_LANGUAGES = {".h": "cpp", ".cc": "cpp", ".cuh": "cuda", ".cu": "cuda", ".py": "python", ".yml": "yaml"}
_STYLE = f"""{HtmlFormatter().get_style_defs(".highlight")}
.wy-nav-content {{ max-width: 1050px; }}
.rst-content pre code {{ border: 0; }}
.rst-content table.docutils td {{ white-space: normal; }}
.rst-content td code {{ white-space: pre-wrap; }}
"""


def _address(path: Path) -> str:
    """In the site, which leaves out hidden folders."""
    address = path.relative_to(_ROOT).as_posix().lstrip(".")
    return address if path.suffix in (".md", ".svg") else f"{address}.md"


def _markdown(path: Path) -> str:
    if path.suffix == ".md":
        return path.read_text()
    if path.is_dir():
        return f"# {path.name}/\n\n" + "".join(f"- [{x.name}]({path.name}/{x.name})\n" for x in sorted(path.iterdir()))
    return f"# {path.name}\n\n````{_LANGUAGES.get(path.suffix, 'text')}\n{path.read_text()}````\n"


def _pages(first: list[Path]) -> dict[Path, str]:
    """Those, and all that their links reach."""
    pages, queue = {}, list(first)
    for path in queue:
        if path in pages:
            continue

        def follow(link: re.Match[str], folder: Path = path.parent) -> str:
            target = (folder / link[0]).resolve()
            if not target.exists() or target.suffix == ".svg":
                return link[0]
            queue.append(target)
            return os.path.relpath(_ROOT / _address(target), folder)

        text = _markdown(path)
        pages[path] = _LINK.sub(follow, text) if path.suffix == ".md" or path.is_dir() else text
    return pages


def on_files(files: Files, config: MkDocsConfig) -> Files:
    readme, include = _ROOT / "README.md", _ROOT / "include" / "verglas"
    headers = [*sorted(include.glob("*.h")), *sorted(include.glob("ops/*.h"))]
    contents = {_address(path): text for path, text in _pages([readme, *headers]).items()}
    modules = {f"reference/{name}.md": f"# {name}\n\n::: {name}\n" for name in config.extra["modules"]}
    config.nav = [
        "README.md",
        {"Manual": re.findall(r"^\| \[.*?\]\((.*?)\)", readme.read_text(), re.M)},
        {"Python reference": list(modules)},
        {"C++ headers": [{str(path.relative_to(include)): _address(path)} for path in headers]},
    ]

    site = [file for file in files if file.src_dir != config.docs_dir]
    site += [File.generated(config, _address(x), abs_src_path=str(x)) for x in _ROOT.glob("docs/*.svg")]
    site.append(File.generated(config, "site.css", content=_STYLE))
    return Files(site + [File.generated(config, name, content=text) for name, text in (contents | modules).items()])
