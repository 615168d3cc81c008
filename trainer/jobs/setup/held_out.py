"""Choosing which training examples to validate on, for data that has no validation split."""

from data_io.base import json_values
from data_io.base.errors import UserError, abridged
from data_io.base.optional import with_defaults
from data_io.dataset import DataOptions
from data_io.sources import groups, protocols
from data_io.sources.source import Source
from data_io.splitting import choosing, plan
from data_io.splitting.inputs import HoldoutInputs
from tasks.base import Task
from tasks.protocols import DataPreferences
from trainer.jobs.setup.bad_examples import naming_bad_examples
from trainer.jobs.setup.splits import with_task_fields
from trainer.rules import Rules
from trainer.store.examples import HeldOut, RunExamples


def choose_held_out(
    task: Task, source: Source, options: DataOptions, rules: Rules, stored: RunExamples | None
) -> tuple[Source, HeldOut]:
    """Chooses the examples to hold out, unless a run has `stored` its choice for the same data.

    Args:
        task: Its targets show what ties the examples together.
        source: The training splits, with all of their fields.
        options: How much to hold out, and any groups or time that the user gave.
        rules: Those of the run.
        stored: What the run has recorded, if it has begun.

    Returns:
        `source` with the task's fields and with any groups that were found, and the choice.
    """
    train = with_task_fields(task, source, options)
    if stored is not None and stored.held_out.digest == _digest_of_choice(train, options):
        held_out = stored.held_out
    else:
        train.check()
        with naming_bad_examples(train):
            train, held_out = _choose(task, source, options, rules)
    if len(held_out.groups):
        train = groups.with_group_numbers(train, held_out.groups)
    return train, held_out


def _digest_of_choice(train: Source, options: DataOptions) -> str:
    chosen_with = [train.fingerprint(), options.holdout]
    if options.group:
        chosen_with.append(options.group)
    if options.holdout_by != plan.AUTO:
        chosen_with.append(["by", options.holdout_by])
    return json_values.json_digest(chosen_with)


def _choose(
    task: Task, source: Source, options: DataOptions, rules: Rules
) -> tuple[Source, HeldOut]:
    train = with_task_fields(task, source, options)
    columnar = with_defaults(source, protocols.Columnar)
    readable = source.select(columnar.fields_in_step_with(next(iter(train.schema.fields))))
    inputs = HoldoutInputs(
        digests=train.digests(),
        labels=train.labels(),
        metadata=protocols.metadata(source),
        source=readable,
        target_fields=with_defaults(task, DataPreferences).target_fields(),
        is_named_input=lambda column: _reads_even_as_an_id(task, source, column),
    )
    holdout_by = options.holdout_by
    if holdout_by == plan.AUTO and not rules.searches_for_ties:
        holdout_by = plan.RANDOM
    given_groups = protocols.group_numbers(train)
    planned = plan.plan_holdout(inputs, options.holdout, holdout_by, given_groups)
    indexes = planned.indexes
    if indexes is None:
        # Ranking by unused fields too lets tasks with other inputs be scored on the same rows.
        has_unused_fields = readable.schema.fields.keys() != train.schema.fields.keys()
        ranks = readable.digests() if has_unused_fields else None
        indexes = choosing.choose_by_content(inputs.digests, options.holdout, inputs.labels, ranks)

    description = planned.description
    ids = [name for name in planned.ids if not inputs.is_named_input(name)]
    if former_inputs := [name for name in ids if name in train.schema.fields]:
        description += f". New groups have new names, so {abridged(former_inputs)} is no input"
    source = source.with_schema(groups.with_ids(source.schema, ids))
    train = with_task_fields(task, source, options)
    held_out = HeldOut(indexes, _digest_of_choice(train, options), description)
    if given_groups is None and planned.groups is not None:
        held_out = held_out._replace(groups=planned.groups)
    return train, held_out


def _reads_even_as_an_id(task: Task, source: Source, column: str) -> bool:
    """Returns whether the task would read the column even if it were marked as an id."""
    try:
        return column in task.fields(groups.with_ids(source.schema, [column]))
    except UserError:
        return True
