"""Describe or verify data, or list the examples of a training step.

Examples:
  lockstep inspect --data=photos --verify
  lockstep inspect --data=photos --contact_sheet=sheet.png
  lockstep inspect --model_dir=run --step=120
"""

import contextlib
import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from absl.flags import FlagValues

from data_io.base.errors import Faults, UserError
from trainer.cli import define, from_flags

if TYPE_CHECKING:
    from data_io.dataset import DataOptions
    from data_io.sources.source import Source
    from tasks.base import Task

_UNUSED_WITH_A_RUN = (
    "verify",
    "gin_file",
    "gin_bindings",
    "task",
    "skip_bad",
    "skip_budget",
    "layout",
    "images",
    "column",
    "missing",
    "encoding",
    "group",
)


def define_flags(flags: FlagValues) -> None:
    define.string(flags, "data", define.DATA_HELP)
    define.switch(flags, "verify", "Check every checksum, image and label, and list all faults.")
    define.string(flags, "model_dir", "The folder of a run, to list the examples of its --step.")
    define.integer(flags, "step", "The step whose examples to list. The first is 1.")
    define.string(flags, "contact_sheet", "Draw examples as the model sees them, to this PNG file.")
    define.switch(flags, "json", "Print JSON.")
    define.trust_flag(flags)
    define.config_flags(flags)
    define.skipping_flags(flags)
    define.layout_flags(flags)
    define.group_flag(flags)


def run(flags: FlagValues) -> None:
    if flags.model_dir and flags.step:
        from_flags.refuse_unused(
            flags, _UNUSED_WITH_A_RUN, "with --model_dir, whose own settings hold"
        )
        _inspect_step(flags)
    elif flags.data and not (flags.model_dir or flags.step):
        _inspect_data(flags)
    else:
        raise UserError("Pass --data, or --model_dir with --step.")


def _inspect_step(flags: FlagValues) -> None:
    from trainer.jobs import inspection
    from trainer.store import record

    folder = record.resolve_model_dir(flags.model_dir)
    task = from_flags.stored_config(flags, folder).task()
    names = inspection.step_examples(task, folder, flags.step, flags.data, flags.contact_sheet)
    print(json.dumps({"step": flags.step, "examples": names}) if flags.json else "\n".join(names))


def _inspect_data(flags: FlagValues) -> None:
    from data_io.inspection.summary import format_summary
    from trainer.jobs import inspection

    if flags.contact_sheet:
        inspection.claim_sheet(flags.contact_sheet)
    config = from_flags.parse_config(flags)
    options = from_flags.settings(flags, config).data
    splits, summary = _open_and_summarize(flags, options, config.task_if_any())
    print(json.dumps(summary) if flags.json else format_summary(summary))
    if faults := summary.get("faults"):
        raise UserError(f"Found {len(faults):,} faults. Fix them, or train with --skip_bad.")
    if flags.contact_sheet:
        _write_contact_sheet(flags, options, splits)


def _open_and_summarize(
    flags: FlagValues, options: "DataOptions", task: "Task | None"
) -> tuple[Mapping[str, "Source"], dict[str, Any]]:
    """Opens the data as the task would, if there is one. Returns its splits and their summary."""
    import tensorflow as tf

    from data_io import dataset
    from data_io.base.optional import with_defaults
    from data_io.inspection import describe, near_duplicates
    from data_io.sources import protocols
    from tasks.protocols import DataPreferences

    reads_columns = None
    target_fields: Sequence[str] = ()
    if task:
        preferences = with_defaults(task, DataPreferences)
        reads_columns = preferences.reads_columns
        target_fields = preferences.target_fields()
    hints = dataclasses.replace(options.hints(), tabular=reads_columns, targets=target_fields)
    faults = Faults(skip=True, budget=0) if flags.verify else None
    splits, account = dataset.open_with_account(flags.data, options, faults, hints)

    summary = describe.describe(splits, target_fields) | account.to_json()
    if faults:
        summary["faults"] = [*faults.descriptions, *describe.verify(splits)]
    if not summary.get("faults") and not any(
        with_defaults(split, protocols.Packable).needs_packing for split in splits.values()
    ):
        with contextlib.suppress(UserError, tf.errors.OpError):  # --verify names a bad record.
            summary["near_duplicates"] = near_duplicates.find_near_duplicates(splits)
    return splits, summary


def _write_contact_sheet(
    flags: FlagValues, options: "DataOptions", splits: Mapping[str, "Source"]
) -> None:
    """Draws with the user's task, or else with that of a recipe that suits the data."""
    from tasks.recipes import recipe_that_draws
    from trainer.cli import config
    from trainer.jobs import inspection

    gin_files = flags.gin_file
    if not (gin_files or flags.task):
        gin_files = [recipe_that_draws(source.schema for source in splits.values())]
    parsed = config.parse(gin_files, flags.gin_bindings, flags.task)
    settings = dataclasses.replace(parsed.settings(), data=options)
    inspection.preview(parsed.task(), flags.data, settings, flags.contact_sheet)
