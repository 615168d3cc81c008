"""Small SVG charts that need no script."""

import html
import math
from collections.abc import Mapping, Sequence

import numpy as np

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 400, 230, 58, 16, 10, 36
_MOST_POINTS = 1000
Points = Sequence[tuple[float, float]]


def curves(title: str, series: Mapping[str, Points], restarts: Sequence[int]) -> str:
    """A line for each split, with a dashed mark at each restart."""
    points = [point for line in series.values() for point in line]
    frame = _Frame(
        (0, max(x for x, _ in points)), (min(y for _, y in points), max(y for _, y in points))
    )
    marks = [
        f'<path class="restart" d="M{frame.x(step):.1f} {_TOP}V{_HEIGHT - _BOTTOM}">'
        f"<title>restart after step {step}</title></path>"
        for step in restarts
        if step <= frame.xs[1]
    ]
    for split, line in series.items():
        thinned = [*line[:: 1 + len(line) // _MOST_POINTS], line[-1]]
        path = " ".join(f"{frame.x(x):.1f},{frame.y(y):.1f}" for x, y in thinned)
        marks.append(f'<polyline class="{split}" points="{path}"/>')
        if len(line) <= 30:
            marks += [frame.dot(x, y, split, 2.5) for x, y in line]
    return frame.figure(title, "step", marks)


def scatter(title: str, true: np.ndarray, predicted: np.ndarray) -> str:
    span = float(min(true.min(), predicted.min())), float(max(true.max(), predicted.max()))
    frame, stride = _Frame(span, span), 1 + len(true) // _MOST_POINTS
    ends = [f"{frame.x(value):.1f} {frame.y(value):.1f}" for value in span]
    dots = [
        frame.dot(x, y, "cloud", 1.8)
        for x, y in zip(true[::stride], predicted[::stride], strict=True)
    ]
    return frame.figure(title, "true", [f'<path class="restart" d="M{ends[0]}L{ends[1]}"/>', *dots])


class _Frame:
    def __init__(self, xs: tuple[float, float], ys: tuple[float, float]) -> None:
        self.xs, self.ys = _widened(xs), _widened(ys)

    def x(self, value: float) -> float:
        return float(np.interp(value, self.xs, (_LEFT, _WIDTH - _RIGHT)))

    def y(self, value: float) -> float:
        return float(np.interp(value, self.ys, (_HEIGHT - _BOTTOM, _TOP)))

    def dot(self, x: float, y: float, kind: str, radius: float) -> str:
        return f'<circle class="{kind}" cx="{self.x(x):.1f}" cy="{self.y(y):.1f}" r="{radius}"/>'

    def figure(self, title: str, x_title: str, marks: Sequence[str]) -> str:
        axes = [_label(x_title, _WIDTH - _RIGHT, _HEIGHT - 3, "end")]
        for tick in _ticks(*self.ys):
            axes.append(f'<path class="grid" d="M{_LEFT} {self.y(tick):.1f}H{_WIDTH - _RIGHT}"/>')
            axes.append(_label(f"{tick:,.8g}", _LEFT - 6, self.y(tick) + 4, "end"))
        for tick in _ticks(*self.xs):
            axes.append(_label(f"{tick:,.8g}", self.x(tick), _HEIGHT - _BOTTOM + 16, "middle"))
        name, drawn = html.escape(title), "".join([*axes, *marks])
        svg = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{name}">{drawn}</svg>'
        return f"<figure><figcaption>{name}</figcaption>{svg}</figure>"


def _label(text: str, x: float, y: float, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{text}</text>'


def _widened(span: tuple[float, float]) -> tuple[float, float]:
    low, high = span
    margin = 0 if high - low > 1e-9 * abs(high) else abs(high) * 0.1 or 1
    return low - margin, high + margin


def _ticks(low: float, high: float) -> list[float]:
    """A few round numbers in the range."""
    magnitude = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(m * magnitude for m in (1, 2, 5, 10) if (high - low) / (m * magnitude) <= 5.5)
    return [n * step for n in range(math.ceil(low / step), math.floor(high / step + 1e-9) + 1)]
