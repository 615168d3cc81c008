"""Score a checkpoint, counting every example once.

Example:
  lockstep evaluate --model_dir=run --split=test
"""

import json
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from absl.flags import FlagValues

from trainer.cli import define, from_flags

if TYPE_CHECKING:
    from tasks.base import Task


def define_flags(flags: FlagValues) -> None:
    define.checkpoint_flags(flags)
    define.string(flags, "data", "Other data to score, or the run's own data if it has moved.")
    define.string(
        flags, "split", "The split to score. By default validation, or else test, or else all data."
    )
    define.switch(flags, "continuous", "Score each new checkpoint, until the run ends.")
    define.integer(
        flags, "timeout", "How many seconds --continuous waits for a checkpoint.", default=3600
    )
    define.switch(flags, "json", "Print JSON, with a line for each checkpoint.")
    define.encoding_flag(flags)
    define.hardware_flags(flags)


def run(flags: FlagValues) -> None:
    if flags.continuous:
        from_flags.refuse_unused(flags, ["checkpoint"], "with --continuous")
    else:
        from_flags.refuse_unused(flags, ["timeout"], "without --continuous")

    from trainer.cluster import strategy
    from trainer.jobs.evaluate import evaluation, new_checkpoints
    from trainer.store import record
    from trainer.store.checkpoints import Checkpoints

    cluster = strategy.connect(from_flags.connect_hardware(flags))
    folder = record.resolve_model_dir(flags.model_dir)
    if flags.continuous:
        new_checkpoints.wait_for_first_checkpoint(folder, flags.timeout)
    task = from_flags.stored_config(flags, folder).task()
    # This refuses a run without such a checkpoint, before any time is spent on the model.
    chosen = Checkpoints(folder).choose("latest" if flags.continuous else flags.checkpoint)
    scorer = evaluation.Scorer(task, folder, flags.data, flags.split, cluster, flags.encoding)
    checkpoints: Iterable[Any] = [chosen]
    if flags.continuous:
        checkpoints = new_checkpoints.follow_checkpoints(folder, flags.timeout)
    for checkpoint in checkpoints:
        results = scorer.results(checkpoint)
        if cluster.is_chief:
            print(json.dumps(results) if flags.json else _format_results(task, results), flush=True)


def _format_results(task: "Task", results: Mapping[str, Any]) -> str:
    from tabulate import tabulate

    from data_io.base.optional import with_defaults
    from tasks.protocols import Reporting
    from trainer.engine.evaluation.intervals import Intervals
    from trainer.reporting.progress import format_metrics

    paragraphs = [
        f"step {results['step']:,}, {results['examples']:,} examples: {format_metrics(results)}\n"
        f"They are {results['scored']}. {_describe_overlap(results)}"
    ]
    intervals = Intervals(results["intervals"], results["groups"])
    tables = [intervals.table("", results)] if intervals.bounds else []
    tables += with_defaults(task, Reporting).printed_tables(results)
    for table in tables:
        paragraphs.append(
            tabulate(table.rows, table.header, floatfmt=".4f", missingval="-", disable_numparse=[0])
        )
    return "\n\n".join(paragraphs)


def _describe_overlap(results: Mapping[str, Any]) -> str:
    """Says how far the scored examples have shaped the checkpoint."""
    trained_on = results["trained_on"]
    if trained_on is None:
        overlap = "It is not known how many of them it was trained on."
    elif trained_on == 0:
        overlap = "It was trained on none of them."
    else:
        overlap = f"It was trained on {trained_on:,} of them."
    if results["chose_checkpoint"]:
        overlap += " They also chose this checkpoint, so they flatter it."
    return overlap
