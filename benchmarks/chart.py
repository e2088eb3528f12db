"""Charts in SVG of the jobs' and the kernels' times."""

from __future__ import annotations

import math
from collections.abc import Mapping
from html import escape

from .results import OURS, Results

_COLOURS = {"eager": "#aaaaaa", "inductor": "#e69f00", "upstream": "#cc79a7", OURS: "#0060b0"}
_WIDTH, _LEFT, _RIGHT, _TOP, _ROW = 720, 240, 700, 76, 14
_LEAST, _MOST = 0.7, 8


def _x(ratio: float) -> int:
    share = math.log(min(max(ratio, _LEAST), _MOST) / _LEAST, _MOST / _LEAST)
    return round(_LEFT + share * (_RIGHT - _LEFT))


def _text(x: int, y: int, words: str, anchor: str = "start") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'


def _dot(x: int, y: int, engine: str) -> str:
    return f'<circle cx="{x}" cy="{y}" r="{4 if engine == OURS else 3}" fill="{_COLOURS[engine]}"/>'


def _ratios(results: Results) -> dict[str, dict[str, float]]:
    return {engine: found for engine in _COLOURS if (found := results.ratios(engine, "copy"))}


def _picture(height: int, parts: list[str]) -> str:
    size = f'width="{_WIDTH}" height="{height}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11">'
    return "\n".join([opening, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])


def headline(steps: Mapping[str, Mapping[str, float]], setting: str) -> str:
    """Two bars for each job, from its milliseconds under each backend. Inductor's bars are equally long."""
    labels = {"inductor": "Inductor", OURS: "nvfuser"}
    left, top, bar, row = 150, 46, 10, 26
    scale = (_RIGHT - left - 110) / max([1, *(each[OURS] / each["inductor"] for each in steps.values())])
    parts = [_text(8, 16, f"Time for one step on {setting}; shorter is faster")]
    for index, (backend, label) in enumerate(labels.items()):
        parts += [_dot(left + 90 * index + 4, 32, backend), _text(left + 90 * index + 12, 36, label)]
    for index, (job, times) in enumerate(steps.items()):
        parts.append(_text(left - 8, top + row * index + bar + 4, job, "end"))
        for place, backend in enumerate(labels):
            ratio = times[backend] / times["inductor"]
            y, length = top + row * index + (bar + 1) * place, round(scale * ratio)
            words = f"{times[backend]:.3g} ms" + f", {ratio:.2f} of that" * (backend == OURS)
            parts.append(f'<rect x="{left}" y="{y}" width="{length}" height="{bar}" fill="{_COLOURS[backend]}"/>')
            parts.append(_text(left + length + 6, y + bar - 1, words))
    return _picture(top + row * len(steps) + 4, parts)


def chart(results: Results) -> str:
    """A dot for each case and engine."""
    ratios = _ratios(results)
    names = list(results.figures("copy"))
    bottom = _TOP + _ROW * len(names)
    parts = [
        _text(8, 16, "GPU time over that of a copy of as many bytes; further left is faster"),
        _text(8, 31, results.setting),
    ]
    for index, engine in enumerate(ratios):
        parts += [_dot(_LEFT + 90 * index, 46, engine), _text(_LEFT + 90 * index + 8, 50, engine)]
    for tick in (1, 1.5, 2, 3, 4, 6, _MOST):
        parts.append(f'<path d="M{_x(tick)} {_TOP - 4}V{bottom}" stroke="{"#333" if tick == 1 else "#ddd"}"/>')
        parts.append(_text(_x(tick), _TOP - 8, f"{tick}+" if tick == _MOST else str(tick), "middle"))
    for index, name in enumerate(names):
        y = _TOP + _ROW * index + _ROW // 2
        parts += [_text(_LEFT - 8, y + 4, name, "end"), f'<path d="M{_LEFT} {y}H{_RIGHT}" stroke="#eee"/>']
        parts += [_dot(_x(found[name]), y, engine) for engine, found in ratios.items() if name in found]
    return _picture(bottom + 8, parts)
