"""Draws times as an SVG bar chart. As a program, it draws the table of times in the README that it is given."""

import re
import sys
from collections.abc import Iterator, Mapping
from html import escape
from pathlib import Path

OURS, _FLOOR = "Verglas", "Floor"
Times = Mapping[str, Mapping[str, float]]
"""Microseconds, by workload and then by library."""

_LABELS, _BARS, _NOTES = 340, 300, 260
_PITCH, _GAP, _TOP = 16, 10, 36
_COLOURS = {OURS: "#1f77b4", _FLOOR: "#cfe3f3"}


def _elements(times: Times) -> Iterator[str]:
    y = _TOP
    for workload, by_library in times.items():
        middle = y + _PITCH * len(by_library) // 2
        yield f'<text x="{_LABELS - 10}" y="{middle + 3}" text-anchor="end">{escape(workload)}</text>'
        for library, time in by_library.items():
            width = round(_BARS * time / max(by_library.values()))
            colour = _COLOURS.get(library, "#b8c0c8")
            note = "" if library in _COLOURS else f", {time / by_library[OURS]:.1f}x"
            yield f'<rect x="{_LABELS}" y="{y}" width="{width}" height="{_PITCH - 2}" fill="{colour}"/>'
            label = f"{escape(library)} {time:.{int(time < 100)}f}{note}"
            yield f'<text x="{_LABELS + width + 6}" y="{y + 11}">{label}</text>'
            y += _PITCH
        y += _GAP


def draw(machine: str, times: Times) -> str:
    """Each workload's bars are scaled to its slowest."""
    width, height = _LABELS + _BARS + _NOTES, _TOP + sum(_PITCH * len(x) + _GAP for x in times.values())
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" style="font: 12px sans-serif">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{_LABELS}" y="20" font-weight="bold">{escape(machine)}: microseconds, shorter is better</text>',
        *_elements(times),
        "</svg>",
    ]
    return "\n".join(lines) + "\n"


def draw_readme(text: str) -> str:
    """Its rows are: workload, our time, peer, the peer's time, floor."""
    rows = re.findall(r"^\| ([^|]+) \| ([\d.]+) \| ([^|]+) \| ([\d.]+) \| ([\d.]+) \|$", text, re.MULTILINE)
    times = {name: {OURS: float(x), peer: float(theirs), _FLOOR: float(floor)} for name, x, peer, theirs, floor in rows}
    return draw("H200", times)


if __name__ == "__main__":
    sys.stdout.write(draw_readme(Path(sys.argv[1]).read_text()))
