"""Comparing several runs on one page: their scores, their curves, and the settings that differ."""

import collections
import dataclasses
import itertools
from collections.abc import Mapping, Sequence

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
            if history.chooses_best(periods, line)
            and history.period_of_evaluation(periods, line["step"]).best_criterion == criterion
        ]
        return max(comparable_lines, key=self.record.monitor.rank, default={})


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
    colours = charts.colours_for(runs)
    validation_sets = {json_digest(run.record.validation) for run in runs.values()}
    page = pages.render_page(
        "comparison",
        title=_TITLE,
        scores_html=pages.render_section(_scores_table(runs)),
        have_same_validation=len(validation_sets) == 1,
        settings_html=pages.render_section(_differing_settings_table(runs)),
        branches_html=_branches_html(runs),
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
    settings_of_runs = [run.record.flat_settings() for run in runs.values()]
    rows = []
    for name in dict.fromkeys(itertools.chain(*settings_of_runs)):
        values = [str(settings.get(name, "-")) for settings in settings_of_runs]
        if len(set(values)) > 1:
            rows.append([name, *values])
    return Table("Settings that differ", ["setting", *runs], rows)


def _branches_html(runs: Mapping[str, _Run]) -> str:
    """Returns a table of the runs that are branches, or nothing if none is."""
    names_by_id = {run.record.id: name for name, run in runs.items() if run.record.id}
    rows = []
    for name, run in runs.items():
        if parent := run.record.parent:
            rows.append([name, names_by_id.get(parent.id, parent.model_dir), f"{parent.step:,}"])
    if not rows:
        return ""
    return pages.render_section(Table("Branches", ["run", "parent", "parts after step"], rows))


def _overlaid_curves(runs: Mapping[str, _Run], colours: Mapping[str, str]) -> list[charts.Chart]:
    """Returns a chart for each split and metric, validation first, with a curve for each run."""
    curves: dict[tuple[str, str], dict[str, charts.Points]] = collections.defaultdict(dict)
    for run_name, run in runs.items():
        for metric, by_split in charts.points_by_metric(run.lines, run.record.monitor.name).items():
            for split, points in by_split.items():
                curves[split, metric][run_name] = points
    validation_first = sorted(curves, key=lambda key: not key[0].startswith(VALIDATION))
    branchings = {run.record.parent.step: "branch" for run in runs.values() if run.record.parent}
    return [
        charts.curves(f"{metric} ({split})", curves[split, metric], branchings, colours)
        for split, metric in validation_first
    ]
