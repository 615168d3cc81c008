"""Describe or verify data, or list the examples of a training step.

Examples:
  lockstep inspect --data=photos --verify
  lockstep inspect --data=photos --contact_sheet=sheet.png
  lockstep inspect --model_dir=run --step=120
"""

import json

from data_io.base.errors import UserError
from data_io.base.optional import with_defaults
from tasks.protocols import (
    DataPreferences,
)
from trainer.cli.commands import shared

_FOR_DATA_ALONE = ["verify", "gin_file", "gin_bindings", "task", "skip_bad", "skip_budget"]
_FOR_DATA_ALONE += ["layout", "images", "column", "group"]


def define_flags(values: shared.Values) -> None:
    shared.text(values, "data", shared.DATA_HELP)
    shared.switch(values, "verify", "Check every checksum, image and label, and list all faults.")
    shared.text(values, "model_dir", "A run whose step to list.")
    shared.number(values, "step", "That step. The first is 1.")
    shared.text(values, "contact_sheet", "A PNG to write, of examples as the model sees them.")
    shared.switch(values, "json", "Print JSON.")
    shared.define_trust(values)
    shared.define_config(values)
    shared.define_skipping(values)
    shared.define_layout(values)
    shared.define_group(values)


def run(values: shared.Values) -> None:
    if bool(values.model_dir) != bool(values.step) or not (values.data or values.model_dir):
        raise UserError("Pass --data, or --model_dir with --step.")
    if values.model_dir:
        shared.refuse_unused(values, _FOR_DATA_ALONE, "with --model_dir, whose own settings hold")
        _inspect_step(values)
    else:
        _inspect_data(values)


def _inspect_step(values: shared.Values) -> None:
    from trainer.cli import config
    from trainer.jobs import inspection
    from trainer.store import record

    folder = record.run_folder(values.model_dir)
    task = config.load(folder, values.trust).task()
    names = inspection.step_examples(task, folder, values.step, values.data, values.contact_sheet)
    print(json.dumps({"step": values.step, "examples": names}) if values.json else "\n".join(names))


def _inspect_data(values: shared.Values) -> None:
    import contextlib
    import dataclasses

    import tensorflow as tf

    from data_io import dataset
    from data_io.base.errors import Faults
    from data_io.inspection import describe, near_duplicates
    from tasks.exhibits import recipe_that_draws
    from trainer.cli import config
    from trainer.jobs import inspection

    if values.contact_sheet:
        inspection.claim_sheet(values.contact_sheet)
    options = shared.settings(values, given := shared.config(values)).data
    task = given.task_if_any()
    hints = dataclasses.replace(
        options.hints(),
        tabular=with_defaults(task, DataPreferences).reads_columns if task else None,
    )
    faults = Faults(skip=True, budget=0) if values.verify else None
    splits, account = dataset.open_with_account(values.data, options, faults, hints)
    summary = (
        describe.describe(
            splits, with_defaults(task, DataPreferences).target_fields() if task else ()
        )
        | account.to_json()
    )
    if faults:
        summary["faults"] = [*faults.found, *describe.verify(splits)]
    if not summary.get("faults") and not any(x.needs_packing for x in splits.values()):
        with contextlib.suppress(UserError, tf.errors.OpError):  # `--verify` names the record.
            summary["near_duplicates"] = near_duplicates.find(splits)
    print(json.dumps(summary) if values.json else inspection.readable(summary))
    if summary.get("faults"):
        raise UserError(
            f"Found {len(summary['faults']):,} faults. Fix them, or train with --skip_bad."
        )
    if values.contact_sheet:
        recipe = (
            [] if values.task else [recipe_that_draws(source.schema for source in splits.values())]
        )
        parsed = config.parse(values.gin_file or recipe, values.gin_bindings, values.task)
        settings = dataclasses.replace(parsed.settings(), data=options)
        inspection.preview(parsed.task(), values.data, settings, values.contact_sheet)
