"""Comparing several runs on one page: their scores, their curves, and the settings that differ."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from data_io.base.errors import UserError
from data_io.base.json_values import json_digest
from data_io.base.splits import VALIDATION
from data_io.discover import common_folder
from data_io.storage import files, ownership
from tasks.exhibits import Table
from trainer.reporting import charts, pages
from trainer.store import history, record
from trainer.store.metrics import LogLine, read_lines
from trainer.store.record import RunRecord

_TITLE = "Runs compared"
_COLOURS = ("#2563c9", "#c2500a", "#008a3e", "#911eb4", "#00808a", "#b0009a", "#6b4f1d", "#5b6575")


@dataclasses.dataclass(frozen=True)
class _Run:
    record: RunRecord
    lines: Sequence[LogLine]

    def best_validation(self) -> LogLine:
        """Returns the best line by the run's present criterion, or {} if it has no score."""
        periods = self.record.history
        criterion = periods[-1].best_criterion
        comparable_lines = [
            line
            for line in self.lines
            if line["split"] == VALIDATION
            and history.period_of_evaluation(periods, line["step"]).best_criterion == criterion
        ]
        return max(comparable_lines, key=self.record.monitor.rank, default={})

    def settings(self) -> dict[str, Any]:
        """Returns everything that defines the run, under dotted names."""
        run = self.record
        basics = {
            "task": run.identity["task"],
            "data": run.data,
            "eval_data": run.eval_data,
            "training data": run.identity["data"],
            "steps": run.total_steps,
        }
        return dict(_flatten(basics | run.settings | run.history[-1].task))


def write(model_dirs: Sequence[str], output: str) -> str:
    """Writes a page that compares runs, and returns its path.

    Args:
        model_dirs: The folders of the runs.
        output: Where to write the page.

    Raises:
        UserError: If there are fewer than two runs, or `output` is a file of the user's.
    """
    folders = list(dict.fromkeys(map(record.resolve_model_dir, model_dirs)))
    if len(folders) < 2:
        raise UserError("--output is for comparing runs. Drop it, or give another --model_dir.")
    output_file = ownership.reserve_output(output, "--output", looks_ours=_is_comparison_page)
    parent = common_folder(folders)
    runs = {}
    for folder in folders:
        name = folder.removeprefix(parent).lstrip("/")
        runs[name] = _Run(RunRecord.load(folder), read_lines(folder))
    colours = dict(zip(runs, itertools.cycle(_COLOURS), strict=False))
    validation_sets = {json_digest(run.record.validation) for run in runs.values()}
    page = pages.render_page(
        "comparison",
        title=_TITLE,
        scores_html=pages.render_section(_scores_table(runs)),
        have_same_validation=len(validation_sets) == 1,
        settings_html=pages.render_section(_differing_settings_table(runs)),
        colours=colours,
        charts=_overlaid_curves(runs, colours),
    )
    output_file.write(page)
    return output_file.path


def _is_comparison_page(path: str) -> bool:
    return f"<h1>{_TITLE}".encode() in files.read_bytes(path)


def _scores_table(runs: Mapping[str, _Run]) -> Table:
    best_lines = [run.best_validation() for run in runs.values()]
    metrics: list[str] = []
    for line in best_lines:
        metrics += [name for name, value in line.items() if isinstance(value, int | float)]
    rows = [[name, *(line.get(name) for line in best_lines)] for name in dict.fromkeys(metrics)]
    return Table("Validation at the best step", ["metric", *runs], rows)


def _differing_settings_table(runs: Mapping[str, _Run]) -> Table:
    settings_of_runs = [run.settings() for run in runs.values()]
    rows = []
    for name in dict.fromkeys(itertools.chain(*settings_of_runs)):
        values = [str(settings.get(name, "-")) for settings in settings_of_runs]
        if len(set(values)) > 1:
            rows.append([name, *values])
    return Table("Settings that differ", ["setting", *runs], rows)


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _overlaid_curves(runs: Mapping[str, _Run], colours: Mapping[str, str]) -> list[charts.Chart]:
    """Returns a chart for each split and metric, validation first, with a curve for each run."""
    curves: dict[tuple[str, str], dict[str, charts.Points]] = collections.defaultdict(dict)
    for run_name, run in runs.items():
        for metric, by_split in charts.points_by_metric(run.lines, run.record.monitor.name).items():
            for split, points in by_split.items():
                curves[split, metric][run_name] = points
    validation_first = sorted(curves, key=lambda key: key[0] != VALIDATION)
    return [
        charts.curves(f"{metric} ({split})", curves[split, metric], restarts=(), colours=colours)
        for split, metric in validation_first
    ]
