"""Rendering pages, and the tables, galleries and plots on them, from the files in templates/.

A page has no script and no link, so it works offline and is safe to open. Every value is escaped,
except those that a template marks as safe: SVG from `charts`, and HTML that was rendered here.
"""

import base64
import functools
import pathlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from data_io.images.image_files import encode_image
from data_io.images.pixel_arrays import image_from_array
from tasks.exhibits import Exhibit, Gallery, Scatter, Table
from trainer.reporting import charts

if TYPE_CHECKING:
    import jinja2

_MAX_PICTURE_SIDE = 512


class _Cell(NamedTuple):
    text: str
    opacity: float | None = None  # Of the cell's shading, if it has any.


def render_page(template: str, title: str, **values: Any) -> bytes:
    """Returns the file for a whole page, given a template's name without its extensions."""
    return f"{_render(template, title=title, **values)}\n".encode(errors="replace")


def render_section(section: Exhibit) -> str:
    """Returns the HTML of a table, a gallery or a scatter plot, with its heading."""
    if isinstance(section, Scatter):
        chart = charts.scatter("predicted", section.true, section.predicted)
        return _render("scatter", title=section.title, charts=[chart])
    if isinstance(section, Gallery):
        pictures = [(_jpeg_base64(pixels), caption) for pixels, caption in section.pictures]
        return _render("gallery", title=section.title, pictures=pictures)
    rows = [_cells(section, row) for row in section.rows]
    return _render("table", title=section.title, header=section.header, rows=rows)


def _cells(table: Table, row: Sequence[Any]) -> list[_Cell]:
    """Formats a row. In a shaded table, each count after its label is shaded by its fraction."""
    total = sum(row[1:]) if table.shaded else 0
    cells = []
    for column, value in enumerate(row):
        is_shaded = column > 0 and total and value
        opacity = 0.1 + 0.4 * value / total if is_shaded else None
        cells.append(_Cell(_format_cell(value), opacity))
    return cells


def _format_cell(value: Any) -> str:
    if value is None:
        return "-"
    return f"{value:.3f}" if isinstance(value, float) else str(value)


def _jpeg_base64(pixels: np.ndarray) -> str:
    image = image_from_array(pixels)
    image.thumbnail((_MAX_PICTURE_SIDE, _MAX_PICTURE_SIDE))
    return base64.b64encode(encode_image(image, "JPEG")).decode()


def _render(template: str, **values: Any) -> str:
    return _environment().get_template(f"{template}.html.jinja").render(values)


@functools.cache
def _environment() -> "jinja2.Environment":
    import jinja2  # Imported here, so that only writing a page pays for it.

    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(pathlib.Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
