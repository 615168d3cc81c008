"""report.html: one page with no script and no link, so it works offline and is safe to open."""

import base64
import itertools
import json
import os
import pathlib
import statistics
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import Any

import numpy as np

from data_io import images
from data_io.base.splits import TRAIN, VALIDATION
from data_io.storage import files
from tasks.exhibits import Exhibit, Gallery, Scatter, Table
from trainer.monitor import Monitor
from trainer.reporting import charts
from trainer.reporting.log import read_lines
from trainer.store import history, run_folder
from trainer.store.history import Period
from trainer.store.record import RunRecord

Line = Mapping[str, Any]
_PICTURE_SIDE = 512
_CURVES, _PARTS = "<h2>Curves</h2>", "<!-- Of step {} -->"
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def write(folder: str, best_step: int | None, exhibits: Sequence[Exhibit]) -> str:
    parts = "".join(map(as_html, exhibits))
    return _write(folder, best_step, f"{_PARTS.format(best_step)}{parts}" if parts else "")


def write_without_data(folder: str, best_step: int | None) -> str | None:
    """Keeps the task's parts of the earlier page. None if they are of another checkpoint."""
    path = os.path.join(folder, run_folder.REPORT)
    old = files.read_bytes(path).decode(errors="replace") if files.exists(path) else ""
    # They follow the curves, in the pages of every release.
    parts = old.partition(_CURVES)[2].partition("</section>\n")[2].rpartition("\n<details>")[0]
    is_current = _PARTS.format(best_step) in parts or f"at step {best_step or 0:,}, on " in old
    return _write(folder, best_step, parts) if is_current or not parts.strip() else None


def _write(folder: str, best_step: int | None, parts: str) -> str:
    for path in run_folder.foreign_report(folder):
        raise run_folder.not_ours(path)
    run, lines = RunRecord.load(folder), read_lines(folder)
    name = os.path.basename(folder)
    restarts = sorted({step for step in run.starts if step})
    data, hardware = run.data or "data from Python", run.microbatch["reason"]["on"]
    body = f"""<p>{escape(run.identity["task"])} on {escape(data)}, with {escape(hardware)}</p>
<section class="verdict">{"".join(_verdict(run, lines, best_step))}</section>
{"".join(_history(run.history))}
{_CURVES}
<p><span class="train">&#9679; training</span> &nbsp;
<span class="validation">&#9679; validation</span>
{" &nbsp; Dashed lines mark restarts." if restarts else ""}</p>
<section class="charts">{"".join(_curves(lines, restarts, run.monitor.name))}</section>
{parts}
<details><summary>Config</summary><pre>{escape(_config(folder, run))}</pre></details>"""
    path = os.path.join(folder, run_folder.REPORT)
    files.write_atomically(path, page(name, body))
    return path


def page(title: str, body: str) -> bytes:
    style = pathlib.Path(__file__).with_suffix(".css").read_text()
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}"><link rel="icon" href="data:,">
<title>{escape(title)} - Lockstep</title><style>{style}</style></head><body>
<h1>{escape(title)}</h1>
{body}
</body></html>
""".encode(errors="replace")


def _verdict(run: RunRecord, lines: Sequence[Line], best_step: int | None) -> Iterator[str]:
    def card(title: str, value: str, note: str) -> str:
        return f"<div>{escape(title)}<strong>{escape(value)}</strong>{escape(note)}</div>"

    scoring = history.scoring(run.history, best_step or 0)
    name = Monitor.parse(scoring.monitor).name
    overlap = f", {scoring.trained_on:,} of them trained on" if scoring.trained_on else ""
    for line in lines:
        if (line["split"], line["step"]) == (VALIDATION, best_step) and line.get(name) is not None:
            yield card(
                f"Best validation {name}",
                f"{line[name]:,}" if name == "step" else f"{line[name]:.4g}",
                f"at step {best_step:,}, on {line['examples']:,} examples{overlap}",
            )
    if trained := [line for line in lines if line["split"] == TRAIN]:
        last = trained[-1]
        epochs = f", {last['examples'] / run.order.size:,.1f} epochs" if run.order else ""
        yield card(
            "Examples seen",
            f"{last['examples']:,}",
            f"step {last['step']:,} of {run.total_steps:,}{epochs}",
        )
        speed, wait = (
            statistics.median(x[key] for x in trained)
            for key in ("examples_per_second", "input_wait")
        )
        yield card("Speed", f"{speed:,.0f}", "examples a second (median)")
        yield card(
            "Input wait", f"{wait:.1%}", "of the time" if wait < 0.25 else "try lockstep diagnose"
        )


def _history(periods: Sequence[Period]) -> Iterator[str]:
    rows = [
        (f"{now.after:,}", change)
        for before, now in itertools.pairwise(periods)
        for change in now.changes_from(before)
    ]
    if rows:
        yield as_html(Table("Changes during the run", ("after step", "setting"), rows))


def _curves(lines: Sequence[Line], restarts: Sequence[int], monitored: str) -> Iterator[str]:
    for name, series in series_of(lines, monitored).items():
        yield charts.curves(name, series, restarts)


def series_of(
    lines: Sequence[Line], monitored: str
) -> dict[str, dict[str, list[tuple[float, float]]]]:
    """The (step, value) of each figure and split, in the order in which they are shown."""
    series: dict[str, dict[str, list[tuple[float, float]]]] = {}
    for line in lines:
        for name, value in line.items():
            if isinstance(value, float) and np.isfinite(value):
                series.setdefault(name, {}).setdefault(line["split"], []).append(
                    (line["step"], value)
                )
    last = ("gradient_norm", "learning_rate", "examples_per_second", "input_wait")
    names = sorted(series, key=lambda name: (name != monitored, name.partition("/")[0] in last))
    return {name: series[name] for name in names}


def as_html(exhibit: Exhibit) -> str:
    if isinstance(exhibit, Scatter):
        chart = charts.scatter("predicted", exhibit.true, exhibit.predicted)
        body = f'<section class="charts">{chart}</section>'
    elif isinstance(exhibit, Gallery):
        pictures = "".join(_picture(*one) for one in exhibit.pictures)
        body = f'<section class="gallery">{pictures}</section>'
    else:
        body = _table(exhibit)
    return f"<h2>{escape(exhibit.title)}</h2>{body}"


def _table(table: Table) -> str:
    def row(values: Sequence[Any]) -> str:
        total = sum(values[1:]) if table.shaded else 0
        cells = []
        for nth, value in enumerate(values):
            shade = ""
            if total and nth and value:
                shade = f' style="background:rgba(37,99,201,{0.1 + 0.4 * value / total:.2f})"'
            cells.append(f"<td{shade}>{escape(_cell_text(value))}</td>")
        return f"<tr>{''.join(cells)}</tr>"

    header = "".join(f"<th>{escape(name)}</th>" for name in table.header)
    return (
        f'<div class="scroll"><table><tr>{header}</tr>{"".join(map(row, table.rows))}</table></div>'
    )


def _cell_text(value: Any) -> str:
    if value is None:
        return "-"
    return f"{value:.3f}" if isinstance(value, float) else str(value)


def _picture(pixels: np.ndarray, caption: str) -> str:
    image = images.from_array(pixels)
    image.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
    data = base64.b64encode(images.encode(image, "JPEG")).decode()
    tag = f'<img alt="" src="data:image/jpeg;base64,{data}">'
    return f"<figure>{tag}<figcaption>{escape(caption)}</figcaption></figure>"


def _config(folder: str, run: RunRecord) -> str:
    path = os.path.join(folder, "config.gin")
    return (
        files.read_bytes(path).decode(errors="replace")
        if files.exists(path)
        else json.dumps(run.settings, indent=2)
    )
