"""Small SVG charts that need no script."""

import html
import io
from collections.abc import Mapping, Sequence
from typing import Any
from xml.etree import ElementTree

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from data_io.base.splits import TRAIN, VALIDATION

Points = Sequence[tuple[float, float]]
_MOST_POINTS, _MOST_DOTS = 1000, 30
_COLOURS = {TRAIN: "#2563c9", VALIDATION: "#c2500a"}  # As in report.css.
_SOFT = "#5b6575"
_STYLE: Any = {
    "svg.fonttype": "none",  # Text stays text, in the page's own font.
    "svg.hashsalt": "lockstep",  # Or the same run would give another page each time.
    "font.size": 8,
    "axes.formatter.useoffset": False,
    **dict.fromkeys(("xtick.bottom", "ytick.left"), False),
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.edgecolor": "#e1e5ec",
    "grid.color": "#e1e5ec",
    **dict.fromkeys(("axes.labelcolor", "xtick.color", "ytick.color"), _SOFT),
}
_DASHED: Any = {"color": _SOFT, "linestyle": "--", "linewidth": 0.8}


@matplotlib.rc_context(_STYLE)
def curves(
    title: str,
    series: Mapping[str, Points],
    restarts: Sequence[int],
    colours: Mapping[str, str] = _COLOURS,
) -> str:
    """A line for each split or run, with a dashed mark at each restart."""
    axes = _new_axes("step")
    for name, line in series.items():
        thinned = [*line[: -1 : 1 + len(line) // _MOST_POINTS], line[-1]]
        marker = "." if len(line) <= _MOST_DOTS else ""
        axes.plot(
            *zip(*thinned, strict=True),
            color=colours.get(name, _SOFT),
            marker=marker,
            linewidth=1.3,
        )
    last_step = max(line[-1][0] for line in series.values())
    for step in restarts:
        if step <= last_step:
            axes.axvline(step, gid=f"restart after step {step}", **_DASHED)
    axes.set_xlim(left=0)
    axes.locator_params("x", integer=True)
    return _as_html(axes, title)


@matplotlib.rc_context(_STYLE)
def scatter(title: str, true: np.ndarray, predicted: np.ndarray) -> str:
    axes, stride = _new_axes("true"), 1 + len(true) // _MOST_POINTS
    span = min(true.min(), predicted.min()), max(true.max(), predicted.max())
    axes.plot(span, span, **_DASHED)
    axes.scatter(true[::stride], predicted[::stride], 8, _COLOURS[TRAIN], alpha=0.4, linewidths=0)
    return _as_html(axes, title)


def _new_axes(x_title: str) -> Axes:
    axes = Figure(figsize=(4, 2.3)).add_axes((0.16, 0.18, 0.8, 0.75), xlabel=x_title)
    axes.locator_params(nbins=5)
    return axes


def _as_html(axes: Axes, title: str) -> str:
    buffer = io.StringIO()
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    axes.figure.canvas.print_figure(buffer, format="svg", metadata=no_metadata)
    svg = ElementTree.fromstring(buffer.getvalue())
    for element in svg.iter():  # Inside HTML, SVG needs no namespaces.
        element.tag = element.tag.rpartition("}")[2]
        element.attrib = {name.rpartition("}")[2]: x for name, x in element.attrib.items()}
        if element.attrib.pop("href", None):  # A dot, drawn by reference. The page has no links.
            element.tag = "circle"
            element.attrib |= {
                "cx": element.attrib.pop("x"),
                "cy": element.attrib.pop("y"),
                "r": "1.6",
            }
    for mark in [element for element in svg.iter() if element.get("id", "").startswith("restart")]:
        mark.set("class", "restart")
        ElementTree.SubElement(mark, "title").text = mark.attrib.pop("id")
    svg.attrib = {"viewBox": svg.attrib["viewBox"], "role": "img", "aria-label": title}
    drawn = ElementTree.tostring(svg, encoding="unicode")
    return f"<figure><figcaption>{html.escape(title)}</figcaption>{drawn}</figure>"
