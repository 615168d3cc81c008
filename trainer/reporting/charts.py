"""Drawing the report's charts with matplotlib, as SVG that needs no script and no link."""

import io
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple
from xml.etree import ElementTree

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from trainer.metric_values import TIMING_NAMES

Points = list[tuple[float, float]]  # The (step, value) pairs of one curve.

_MAX_POINTS = 1000  # More than this are thinned.
_MAX_POINTS_WITH_MARKERS = 30
_METRICS_SHOWN_LAST = (
    "max_loss",
    "gradient_norm",
    "max_gradient_norm",
    "learning_rate",
    *TIMING_NAMES,
)
_METRICS_NOT_SHOWN = ("training_seconds",)

_COLOURS = ("#2563c9", "#c2500a", "#008a3e", "#911eb4", "#00808a", "#b0009a", "#6b4f1d", "#5b6575")
_GREY = "#5b6575"
_LIGHT_GREY = "#e1e5ec"
_STYLE: Any = {
    "svg.fonttype": "none",  # Text stays text, in the page's own font.
    "svg.hashsalt": "lockstep",  # A random salt would give the same run another page each time.
    "font.size": 8,
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.edgecolor": _LIGHT_GREY,
    "axes.labelcolor": _GREY,
    "grid.color": _LIGHT_GREY,
    "xtick.bottom": False,
    "xtick.color": _GREY,
    "ytick.left": False,
    "ytick.color": _GREY,
}
_DASHED: Any = {"color": _GREY, "linestyle": "--", "linewidth": 0.8}


class Chart(NamedTuple):
    """A titled `<svg>` element, ready to go into HTML."""

    title: str
    svg: str


def colours_for(names: Iterable[str]) -> dict[str, str]:
    """Gives each split or run a colour."""
    return dict(zip(dict.fromkeys(names), itertools.cycle(_COLOURS), strict=False))


def points_by_metric(
    lines: Sequence[Mapping[str, Any]], monitored: str
) -> dict[str, dict[str, Points]]:
    """Returns the points of each metric and split in a run's log, in the order of display.

    Args:
        lines: The lines of metrics.jsonl.
        monitored: The metric that picks the best checkpoint, which comes first.
    """
    points: dict[str, dict[str, Points]] = {}
    for line in lines:
        for name, value in line.items():
            if isinstance(value, float) and math.isfinite(value) and name not in _METRICS_NOT_SHOWN:
                points_by_split = points.setdefault(name, {})
                points_by_split.setdefault(line["split"], []).append((line["step"], value))

    def display_order(name: str) -> tuple[bool, bool]:
        return name != monitored, name.partition("/")[0] in _METRICS_SHOWN_LAST

    return {name: points[name] for name in sorted(points, key=display_order)}


@matplotlib.rc_context(_STYLE)
def curves(
    title: str,
    series: Mapping[str, Points],
    marks: Mapping[int, str],
    colours: Mapping[str, str],
) -> Chart:
    """Plots a curve for each split or run in `series`, with a dashed line at each marked step.

    `marks` says what came after each of those steps, such as a "restart".
    """
    axes = _new_axes("step")
    for name, points in series.items():
        stride = 1 + len(points) // _MAX_POINTS
        steps, values = zip(*points[:-1:stride], points[-1], strict=True)
        marker = "." if len(points) <= _MAX_POINTS_WITH_MARKERS else ""
        axes.plot(steps, values, color=colours.get(name, _GREY), marker=marker, linewidth=1.3)
    last_step = max(points[-1][0] for points in series.values())
    for step, what in marks.items():
        if step <= last_step:
            axes.axvline(step, gid=f"{what} after step {step}", **_DASHED)
    axes.set_xlim(left=0)
    axes.locator_params("x", integer=True)
    return Chart(title, _to_svg(axes, title))


@matplotlib.rc_context(_STYLE)
def scatter(title: str, true: np.ndarray, predicted: np.ndarray) -> Chart:
    """Plots predicted against true values, with the diagonal on which they would be equal."""
    axes = _new_axes("true")
    lowest = min(true.min(), predicted.min())
    highest = max(true.max(), predicted.max())
    axes.plot((lowest, highest), (lowest, highest), **_DASHED)
    stride = 1 + len(true) // _MAX_POINTS
    axes.scatter(true[::stride], predicted[::stride], s=8, c=_COLOURS[0], alpha=0.4, linewidths=0)
    return Chart(title, _to_svg(axes, title))


def _new_axes(x_title: str) -> Axes:
    axes = Figure(figsize=(4, 2.3)).add_axes((0.16, 0.18, 0.8, 0.75), xlabel=x_title)
    axes.locator_params(nbins=5)
    return axes


def _to_svg(axes: Axes, title: str) -> str:
    buffer = io.StringIO()
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    axes.figure.canvas.print_figure(buffer, format="svg", metadata=no_metadata)
    svg = ElementTree.fromstring(buffer.getvalue())
    for element in list(svg.iter()):
        _strip_namespaces(element)
        if element.attrib.pop("href", None):
            _make_dot(element)
        if " after step " in element.get("id", ""):
            element.set("class", "restart")
            tooltip = ElementTree.SubElement(element, "title")
            tooltip.text = element.attrib.pop("id")
    svg.attrib = {"viewBox": svg.attrib["viewBox"], "role": "img", "aria-label": title}
    return ElementTree.tostring(svg, encoding="unicode")


def _strip_namespaces(element: ElementTree.Element) -> None:
    """Removes the "{namespace}" before each name, which SVG does not need inside HTML."""
    element.tag = element.tag.rpartition("}")[2]
    element.attrib = {name.rpartition("}")[2]: value for name, value in element.attrib.items()}


def _make_dot(element: ElementTree.Element) -> None:
    """Turns matplotlib's reference to a marker into a circle, since the page has no links."""
    element.tag = "circle"
    element.set("cx", element.attrib.pop("x"))
    element.set("cy", element.attrib.pop("y"))
    element.set("r", "1.6")
