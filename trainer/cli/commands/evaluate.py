"""Score a checkpoint, counting every example once.

Example:
  lockstep evaluate --model_dir=run --split=test
"""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from data_io.base.optional import with_defaults
from tasks.protocols import (
    Reporting,
)
from trainer.cli.commands import shared

if TYPE_CHECKING:
    from tasks.base import Task


def define_flags(values: shared.Values) -> None:
    shared.define_run(values)
    shared.text(values, "data", "Other data to score, or the run's own if it has moved.")
    shared.text(values, "split", "By default validation, or else test, or else all there is.")
    shared.switch(values, "continuous", "Score each new checkpoint, until the run ends.")
    shared.number(values, "timeout", "Seconds that --continuous waits for a checkpoint.", 3600)
    shared.switch(values, "json", "Print JSON, a line for each checkpoint.")
    shared.define_hardware(values)


def run(values: shared.Values) -> None:
    if values.continuous:
        shared.refuse_unused(values, ["checkpoint"], "with --continuous")
    else:
        shared.refuse_unused(values, ["timeout"], "without --continuous")

    from trainer.cli import config
    from trainer.cluster import strategy
    from trainer.jobs.evaluate import evaluation
    from trainer.store import record
    from trainer.store.checkpoints import Checkpoints

    hardware, folder = shared.hardware(values), record.run_folder(values.model_dir)
    if values.continuous:
        evaluation.wait_for_run(folder, values.timeout)
    task = config.load(folder, values.trust).task()
    chosen = Checkpoints(folder).choose("latest" if values.continuous else values.checkpoint)
    scorer = evaluation.Scorer(task, folder, values.data, values.split, hardware)
    for checkpoint in evaluation.follow(folder, values.timeout) if values.continuous else [chosen]:
        figures = scorer.figures(checkpoint)
        if strategy.connect(hardware).is_chief:
            print(json.dumps(figures) if values.json else _readable(task, figures), flush=True)


def _readable(task: "Task", figures: Mapping[str, Any]) -> str:
    from tabulate import tabulate

    from trainer.engine.evaluation.intervals import Intervals
    from trainer.reporting.progress import format_figures

    overlap = "It is not known how many of them it was trained on."
    if (count := figures["trained_on"]) is not None:
        overlap = f"It was trained on {f'{count:,}' if count else 'none'} of them."
    if figures["chose_checkpoint"]:
        overlap += " They also chose this checkpoint, so they flatter it."
    parts = [
        f"step {figures['step']:,}, {figures['examples']:,} examples: {format_figures(figures)}\n"
        f"They are {figures['scored']}. {overlap}"
    ]
    spread = Intervals(figures["intervals"], figures["groups"])
    for table in [
        *[spread.table("", figures)] * bool(spread.bounds),
        *with_defaults(task, Reporting).printed_tables(figures),
    ]:
        style = {"floatfmt": ".4f", "missingval": "-", "disable_numparse": [0]}
        parts.append(tabulate(table.rows, table.header, **style))
    return "\n\n".join(parts)
