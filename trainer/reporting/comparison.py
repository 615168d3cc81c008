"""Several runs on one page: their scores, their curves together, and the settings that differ."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import Any

from data_io.base.errors import UserError
from data_io.base.splits import VALIDATION
from data_io.discover import common_folder
from data_io.storage import files, ownership
from tasks.exhibits import Table
from trainer.reporting import charts, report
from trainer.store import history, record
from trainer.store.metrics import Line, read_lines
from trainer.store.record import RunRecord

_TITLE = "Runs compared"
_COLOURS = ("#2563c9", "#c2500a", "#008a3e", "#911eb4", "#00808a", "#b0009a", "#6b4f1d", "#5b6575")


@dataclasses.dataclass(frozen=True)
class _Run:
    record: RunRecord
    lines: Sequence[Line]

    def best(self) -> Line:
        """By what it is judged by now. Empty if it has not been scored."""
        periods = self.record.history
        scored = [
            line
            for line in self.lines
            if line["split"] == VALIDATION
            and history.scoring(periods, line["step"]).yardstick == periods[-1].yardstick
        ]
        return max(scored, key=self.record.monitor.rank, default={})

    def settings(self) -> dict[str, Any]:
        run = self.record
        about = {"task": run.identity["task"], "data": run.data, "eval_data": run.eval_data}
        about |= {"training data": run.identity["data"], "steps": run.total_steps}
        return dict(_flattened(about | run.settings | run.history[-1].task))


def write(model_dirs: Sequence[str], output: str) -> str:
    folders = list(dict.fromkeys(map(record.run_folder, model_dirs)))
    if len(folders) < 2:
        raise UserError("--output is for comparing runs. Drop it, or give another --model_dir.")
    page = ownership.claim(
        output, "--output", lambda x: f"<h1>{_TITLE}".encode() in files.read_bytes(x)
    )
    shared = common_folder(folders)
    runs = {
        x.removeprefix(shared).lstrip("/"): _Run(RunRecord.load(x), read_lines(x)) for x in folders
    }
    colours = dict(zip(runs, itertools.cycle(_COLOURS), strict=False))
    key = (f'<span style="color:{colours[x]}">&#9679; {escape(x)}</span> &nbsp;' for x in runs)
    are_alike = len({files.digest(run.record.validation) for run in runs.values()}) == 1
    caution = "They were validated on different examples, so their scores cannot be compared."
    parts = [
        report.as_html(_scores(runs)),
        f"<p>{'Each run chose its step on these same examples.' if are_alike else caution}</p>",
        report.as_html(_differences(runs)),
        f"<h2>Curves</h2><p>{''.join(key)}</p>",
        f'<section class="charts">{"".join(_curves(runs, colours))}</section>',
    ]
    page.write(report.page(_TITLE, "\n".join(parts)))
    return page.path


def _scores(runs: Mapping[str, _Run]) -> Table:
    best = [run.best() for run in runs.values()]
    names = dict.fromkeys(x for line in best for x in line if isinstance(line[x], int | float))
    rows = [[name, *(line.get(name) for line in best)] for name in names]
    return Table("Validation at the best step", ["figure", *runs], rows)


def _differences(runs: Mapping[str, _Run]) -> Table:
    settings = [run.settings() for run in runs.values()]
    names = dict.fromkeys(name for own in settings for name in own)
    rows = [[name, *(str(own.get(name, "-")) for own in settings)] for name in names]
    return Table(
        "Settings that differ", ["setting", *runs], [x for x in rows if len(set(x[1:])) > 1]
    )


def _flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _curves(runs: Mapping[str, _Run], colours: Mapping[str, str]) -> Iterator[str]:
    together: dict[tuple[str, str], dict[str, charts.Points]] = {}
    for name, run in runs.items():
        for figure, series in report.series_of(run.lines, run.record.monitor.name).items():
            for split, points in series.items():
                together.setdefault((split, figure), {})[name] = points
    for split, figure in sorted(together, key=lambda pair: pair[0] != VALIDATION):
        yield charts.curves(f"{figure} ({split})", together[split, figure], (), colours)
