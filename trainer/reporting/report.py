"""Writing a run's report.html: its headline results, its curves, and the task's own sections."""

import itertools
import json
import os
import re
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from matplotlib.ticker import EngFormatter

from data_io.base.splits import TRAIN
from data_io.storage import files
from tasks.exhibits import Exhibit, Table
from trainer.monitor import Monitor
from trainer.reporting import charts, pages
from trainer.reporting.goodput import goodput
from trainer.reporting.notices import HIGH_INPUT_WAIT, describe_straggler
from trainer.store import history, run_folder, time_spent
from trainer.store.history import Period
from trainer.store.metrics import is_validation, read_lines
from trainer.store.record import RunRecord
from trainer.store.time_spent import Activity

_Line = Mapping[str, Any]  # Of metrics.jsonl.
# The page is the only place where the task's sections are kept. In the pages of every release, they
# lie between the curves and the config.
_TASK_SECTIONS = re.compile(r"<h2>Curves</h2>.*?</section>\n(.*)\n<details>", re.DOTALL)


class _Card(NamedTuple):
    """A headline result at the top of the page."""

    title: str
    value: str
    note: str


def write(folder: str, best_step: int | None, exhibits: Sequence[Exhibit]) -> str:
    """Writes a run's report, and returns its path.

    Args:
        folder: The run's folder.
        best_step: The step of the best checkpoint, if there is one.
        exhibits: The task's tables, galleries and plots for that checkpoint.

    Raises:
        UserError: If the folder has a report.html that Lockstep did not write.
    """
    sections_html = "".join(map(pages.render_section, exhibits))
    if sections_html:
        sections_html = _step_marker(best_step) + sections_html
    return _write_page(folder, best_step, sections_html)


def write_without_data(folder: str, best_step: int | None) -> str | None:
    """Rewrites a report when the data is out of reach, keeping the task's sections from the page.

    Returns:
        The report's path. If those sections are of another checkpoint than `best_step`, the page is
        left alone and the result is None.
    """
    path = os.path.join(folder, run_folder.REPORT)
    page = files.read_bytes(path).decode(errors="replace") if files.exists(path) else ""
    match = _TASK_SECTIONS.search(page)
    sections_html = match[1] if match else ""
    # A page without the marker still names its step, on the card of the best validation score.
    is_of_best_step = (
        _step_marker(best_step) in sections_html or f"at step {best_step or 0:,}, on " in page
    )
    if sections_html.strip() and not is_of_best_step:
        return None
    return _write_page(folder, best_step, sections_html)


def _step_marker(step: int | None) -> str:
    return f"<!-- Of step {step} -->"


def _write_page(folder: str, best_step: int | None, task_sections_html: str) -> str:
    if foreign_path := next(run_folder.foreign_report(folder), None):
        raise run_folder.foreign_file_error(foreign_path)
    run = RunRecord.load(folder)
    lines = read_lines(folder)
    seconds = time_spent.load(folder)
    restarts = {step: "restart" for step in sorted(run.starts) if step}
    colours = charts.colours_for([TRAIN, *(x["split"] for x in lines if is_validation(x))])
    curves = charts.points_by_metric(lines, run.monitor.name)
    page = pages.render_page(
        "report",
        title=os.path.basename(folder),
        task=run.identity["task"],
        data=run.data or "data from Python",
        hardware=run.hardware,
        cards=[
            *_best_score_cards(run, lines, best_step),
            *_training_cards(run, lines),
            *_efficiency_cards(lines, seconds),
        ],
        changes_html=_changes_html(run.history),
        time_html=_time_html(seconds),
        workers_html=_workers_html(lines),
        parent=run.parent,
        colours=colours,
        has_restarts=bool(restarts),
        charts=[
            charts.curves(name, by_split, restarts, colours) for name, by_split in curves.items()
        ],
        task_sections_html=task_sections_html,
        config=_config_text(folder, run),
    )
    path = os.path.join(folder, run_folder.REPORT)
    files.write_atomically(path, page)
    return path


def _best_score_cards(run: RunRecord, lines: Sequence[_Line], best_step: int | None) -> list[_Card]:
    period = history.period_of_evaluation(run.history, best_step or 0)
    metric = Monitor.parse(period.monitor).name
    overlap = f", {period.trained_on:,} of them trained on" if period.trained_on else ""
    cards = []
    for line in lines:
        score = line.get(metric)
        if (
            line["split"] == period.validation_split
            and line["step"] == best_step
            and score is not None
        ):
            value = f"{score:,}" if metric == "step" else f"{score:.4g}"
            note = f"at step {best_step:,}, on {line['examples']:,} examples{overlap}"
            cards.append(_Card(f"Best {period.validation_split} {metric}", value, note))
    return cards


def _training_cards(run: RunRecord, lines: Sequence[_Line]) -> list[_Card]:
    train_lines = [line for line in lines if line["split"] == TRAIN]
    if not train_lines:
        return []
    last = train_lines[-1]
    progress = f"step {last['step']:,} of {run.total_steps:,}"
    if run.order:
        progress += f", {last['examples'] / run.order.size:,.1f} epochs"
    speed = statistics.median(line["examples_per_second"] for line in train_lines)
    input_wait = statistics.median(line["input_wait"] for line in train_lines)
    wait_note = "of the time" if input_wait < HIGH_INPUT_WAIT else "try lockstep diagnose"
    return [
        _Card("Examples seen", f"{last['examples']:,}", progress),
        _Card("Speed", f"{speed:,.0f}", "examples per second (median)"),
        _Card("Input wait", f"{input_wait:.1%}", wait_note),
    ]


def _efficiency_cards(lines: Sequence[_Line], seconds: Mapping[Activity, float]) -> list[_Card]:
    cards = []
    if rates := [line["flops_per_second"] for line in lines if "flops_per_second" in line]:
        note = "floating-point operations per second (median)"
        if shares := [line["flops_utilization"] for line in lines if "flops_utilization" in line]:
            note = f"FLOP/s (median), {statistics.median(shares):.0%} of the devices' peak"
        rate = EngFormatter(places=1)(statistics.median(rates))
        cards.append(_Card("Arithmetic", rate, note))
    if any(seconds.values()):
        cards.append(_Card("Goodput", f"{goodput(seconds):.0%}", "of the time went to kept steps"))
    return cards


def _time_html(seconds: Mapping[Activity, float]) -> str:
    """Returns a table of where the time of all starts went, or nothing if that is not known."""
    total = sum(seconds.values())
    if not total:
        return ""
    rows = [
        (each.value, f"{spent:,.1f}", f"{spent / total:.1%}") for each, spent in seconds.items()
    ]
    return pages.render_section(Table("Where the time went", ("", "seconds", "share"), rows))


def _workers_html(lines: Sequence[_Line]) -> str:
    """Returns a table of the workers that the run had last, or nothing if it never had several."""
    loops = [line["workers"] for line in lines if line["split"] == TRAIN and "workers" in line]
    if not loops:
        return ""
    loops = [loop for loop in loops if loop.keys() == loops[-1].keys()]
    step_seconds = {}
    rows = []
    for role in loops[-1]:
        usages = [loop[role] for loop in loops]
        step_seconds[role] = statistics.median(usage["step_seconds"] for usage in usages)
        input_wait = statistics.median(usage["input_wait"] for usage in usages)
        peak_bytes = max(usage["peak_memory_bytes"] or 0 for usage in usages)
        milliseconds = 1000 * step_seconds[role]
        rows.append((role, f"{milliseconds:,.1f}", f"{input_wait:.1%}", f"{peak_bytes / 1e6:,.0f}"))
    title = f"Workers. {describe_straggler(step_seconds) or 'None holds the others up.'}"
    header = ("", "ms a step, without the all-reduce", "input wait", "peak memory, MB")
    return pages.render_section(Table(title, header, rows))


def _changes_html(periods: Sequence[Period]) -> str:
    """Returns a table of the settings that changed during the run, or nothing if none did."""
    rows = []
    for previous, period in itertools.pairwise(periods):
        for change in period.changes_from(previous):
            rows.append((f"{period.after:,}", change))
    if not rows:
        return ""
    return pages.render_section(Table("Changes during the run", ("after step", "setting"), rows))


def _config_text(folder: str, run: RunRecord) -> str:
    path = os.path.join(folder, run_folder.CONFIG)
    if files.exists(path):
        return files.read_bytes(path).decode(errors="replace")
    return json.dumps(run.settings, indent=2)
