"""Which examples an evaluation of a stored run scores. The run's own are known by content."""

import contextlib
import dataclasses
import shlex
from collections.abc import Mapping

import numpy as np

from data_io import dataset
from data_io.base import text, typed
from data_io.base.console import hushed, say
from data_io.base.errors import UserError
from data_io.base.splits import TEST, VALIDATION, split_named
from data_io.dataset import Data, DataOptions
from data_io.hints import accepting_doubts
from data_io.sources import groups
from data_io.sources.source import Source
from tasks.base import Task
from trainer.jobs.setup import sources
from trainer.store import record
from trainer.store.examples import Examples
from trainer.store.record import RunRecord

OWN = "the run's validation data"


def stored_sources(
    task: Task, run: RunRecord, folder: str, data: Data | None = None
) -> sources.Sources:
    """The run's own training data, as long as it has not changed, and any that it holds out."""
    if data is None and not run.schema.fields:
        return sources.Sources()
    with accepting_doubts():
        return _as_the_run_did(task, run, folder, _open(task, run, folder, data, run.data))


def find(
    task: Task, run: RunRecord, folder: str, data: Data | None, split: str | None
) -> tuple[Source | None, str]:
    """The examples, and what to call them. Doubts about the run's own data are not raised anew."""
    if data is None or sources.location(data) in {run.data, run.eval_data} - {None}:
        with accepting_doubts():
            return _find(task, run, folder, data, split)
    try:
        return _find(task, run, folder, data, split)
    except UserError:
        with contextlib.suppress(UserError), accepting_doubts():  # It may be that data, moved.
            source, called = _find(task, run, folder, data, split)
            if called == OWN:
                return source, called
        raise


def _find(
    task: Task, run: RunRecord, folder: str, data: Data | None, split: str | None
) -> tuple[Source | None, str]:
    wants_validation = split is None or split_named(split) == VALIDATION
    if data is None and wants_validation:
        return _own_validation(task, run, folder), OWN
    splits = _open(task, run, folder, data, run.data)
    # A program that hands over arrays or a table means those very rows, unless it names the split.
    if wants_validation and VALIDATION not in splits and (split or sources.location(data)):
        with contextlib.suppress(UserError):  # Unless it is the data that the run held part of.
            if (held := _as_the_run_did(task, run, folder, splits).validation) is not None:
                return held, OWN
    name = dataset.pick({name: name for name in splits}, split)
    source = dataset.conform(splits[name], run.schema)
    if _is_own(run, source):
        return source, OWN
    where = sources.location(run.data if data is None else data) or (
        "the arrays given" if isinstance(data, Mapping) else "the table given"
    )
    return source, f"the {name} split of {where}" if len(splits) > 1 else f"all of {where}"


def require_no_test(scored: str) -> None:
    """Of what `find` gave, when something is to be chosen by it."""
    if scored.startswith(f"the {TEST} split"):
        raise UserError(f"Nothing may be chosen on {scored}. Pass --data with validation examples.")


def trained_on(
    task: Task, run: RunRecord, folder: str, data: Data | None, source: Source | None
) -> int | None:
    """How many of its examples are in the run's training data. None if that cannot be known."""
    if source is None:
        return None
    examples = Examples.load(folder)
    for place in (data, None):  # A run of version 1 stored none, but its data may be at hand.
        with contextlib.suppress(UserError):
            examples = examples or stored_sources(task, run, folder, place).examples()
    with sources.naming_bad_examples(sources.Sources(None, source)):
        return examples.count_in(source) if examples else None


def warn_of_seen_groups(task: Task, run: RunRecord, folder: str, source: Source | None) -> None:
    """Other photos of the parts that were trained on are no test of it."""
    if source is None or (numbers := source.group_numbers()) is None:
        return
    try:
        with hushed():
            train = stored_sources(task, run, folder).train
    except UserError:
        say("The run's data is not at hand, so it is not known whether it has these groups.")
        return
    if seen := len(np.unique(numbers[groups.among(source, [train])])):
        say(f"{seen:,} of these {len(np.unique(numbers)):,} groups were trained on.")


def _own_validation(task: Task, run: RunRecord, folder: str) -> Source | None:
    if run.eval_data:
        splits = _open(task, run, folder, None, run.eval_data)
        source: Source | None = dataset.conform(dataset.pick(splits, None), run.schema)
    elif run.schema.fields:
        splits = _open(task, run, folder, None, run.data)
        try:
            source = _as_the_run_did(task, run, folder, splits).validation
        except UserError as error:
            fix = f"To score it as it is now, pass --data={shlex.quote(str(run.data))}."
            raise UserError(f"{error.message} {fix}") from error
    else:
        return None
    if not _is_own(run, source):
        place = run.eval_data or run.data
        raise UserError(
            f"The validation data at {place} is not what chose the best checkpoint of {folder}. "
            f"Restore it, or pass --data={shlex.quote(str(place))} to score it as it is now."
        )
    return source


def _is_own(run: RunRecord, source: Source | None) -> bool:
    return text.as_json(sources.identity(source)) == run.validation


def _open(
    task: Task, run: RunRecord, folder: str, data: Data | None, noted: str | None
) -> dict[str, Source]:
    """`data`, or else what the run has `noted`."""
    options = run.stored_settings().data
    hints = run.rules.applied_to(options.hints())
    if data is not None or noted != run.data:
        hints = dataset.for_other_data(hints, run.schema)
    if data is not None:
        # The run's folder of images may have others of the same names.
        is_own = sources.location(data) in (run.data, run.eval_data)
        hints = dataclasses.replace(hints, images=hints.images if is_own else None)
        return sources.open_splits(task, data, options, hints)
    if noted is None:
        raise UserError(f"{folder} was not trained on data with a path. Pass the data.")
    try:
        return sources.open_splits(task, noted, options, hints)
    except UserError as error:
        raise UserError(f"{error.message} If the run's data has moved, pass --data.") from error


def _as_the_run_did(
    task: Task, run: RunRecord, folder: str, splits: Mapping[str, Source]
) -> sources.Sources:
    options = run.stored_settings().data
    whole = dataset.for_training(splits, options)
    # A run that trained on all of it held nothing out, whatever its settings say.
    trained = (run.identity["data"] or {}).get("examples")
    if not options.mix and len(whole.select(task.fields(whole.schema))) == trained:
        options = typed.unchecked(DataOptions, vars(options) | {"holdout": 0})
    opened = sources.from_splits(
        task, splits, options, run.rules.holds_out_by_content, Examples.load(folder)
    )
    record.require_same(folder, run.identity, sources.identity(opened.train))
    return opened
