"""Finding the examples that an evaluation of a stored run scores.

A run knows its own data by content, so it recognises that data wherever it has been moved.
"""

import contextlib
import dataclasses
import shlex
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from data_io import dataset
from data_io.base import json_values, typed
from data_io.base.console import say, silenced
from data_io.base.errors import UserError, suggest
from data_io.base.splits import TEST, VALIDATION, split_named
from data_io.dataset import Data, DataOptions
from data_io.hints import accepting_ambiguity
from data_io.sources import groups, protocols
from data_io.sources.source import Source
from tasks.base import Task
from trainer import validation_sets
from trainer.jobs.setup.bad_examples import naming_bad_examples
from trainer.jobs.setup.sources import (
    Sources,
    data_identity,
    data_path,
    from_splits,
    leaves_out_trained,
    with_eval_sets,
)
from trainer.jobs.setup.splits import open_splits, with_task_fields
from trainer.store import record
from trainer.store.examples import RunExamples
from trainer.store.record import RunRecord

OWN_VALIDATION = "the run's validation data"


class ScoredData(NamedTuple):
    source: Source | None  # None if the examples come from a dataset, or if there are none.
    description: str  # For the user, such as `OWN_VALIDATION`.


def stored_sources(task: Task, run: RunRecord, folder: str, data: Data | None = None) -> Sources:
    """Opens the run's own training data, and any that it holds out. `data` is where it now lies.

    Raises:
        UserError: If that data cannot be found, or has changed.
    """
    if data is None and not run.schema.fields:
        return Sources()
    with accepting_ambiguity():
        return _divide_as_the_run_did(task, run, folder, _open_data(task, run, folder, data))


def find_examples(
    task: Task,
    run: RunRecord,
    folder: str,
    data: Data | None,
    split: str | None,
    encoding: str | None = None,
) -> ScoredData:
    """Finds the examples that `data` and `split` name. The default is the run's validation data.

    The run's own data is read as the run read it, even where a new run would find it ambiguous.
    The run's encoding applies to no other data, and `encoding` takes its place.

    Raises:
        UserError: If the data cannot be read, or if the run's validation data has changed.
    """
    path = data_path(data)
    if encoding:
        run = run.with_encoding(encoding)
    if split in run.named_eval_data and not split_named(split) and data is None:
        raise UserError(
            f"'{split}' is a validation set of {folder}. Pass --split={VALIDATION}/{split}."
        )
    if split and split.startswith(f"{VALIDATION}/"):
        if data is not None:
            raise UserError(
                f"The split '{split}' names data of the run's own. To score the data that you "
                "gave, give no split."
            )
        data = path = _path_of_named_set(run, folder, validation_sets.name_of(split))
        split = None
    own_paths = (run.data, run.eval_data, *run.named_eval_data.values())
    if data is None or (path is not None and path in own_paths):
        with accepting_ambiguity():
            return _find_examples(task, run, folder, data, split)
    try:
        return _find_examples(task, run.with_encoding(encoding), folder, data, split)
    except UserError:
        with contextlib.suppress(UserError), accepting_ambiguity():  # It may be the run's, moved.
            scored = _find_examples(task, run, folder, data, split)
            if scored.description == OWN_VALIDATION:
                return scored
        raise


def _path_of_named_set(run: RunRecord, folder: str, name: str) -> str:
    if path := run.named_eval_data.get(name):
        return path
    if name in run.named_eval_data:
        raise UserError(
            f"The validation set '{name}' of {folder} was given in memory. Pass that one set as "
            "the data, and no split."
        )
    fix = suggest(name, run.named_eval_data) if run.named_eval_data else "Pass --data."
    raise UserError(f"{folder} has no validation set '{name}'. {fix}")


def _find_examples(
    task: Task, run: RunRecord, folder: str, data: Data | None, split: str | None
) -> ScoredData:
    wants_validation = split is None or split_named(split) == VALIDATION
    if data is None and wants_validation:
        return ScoredData(_own_validation(task, run, folder), OWN_VALIDATION)

    splits = _open_data(task, run, folder, data)
    # A program that hands over arrays or a table means those very rows, unless it names the split.
    if wants_validation and VALIDATION not in splits and (split or data_path(data)):
        with contextlib.suppress(UserError):  # It is not the data that the run held part of.
            _require_as_many_examples(task, run, folder, splits)
            held_out = _divide_as_the_run_did(task, run, folder, splits).validation
            if held_out is not None:
                return ScoredData(_unseen_part(task, run, folder, data, held_out), OWN_VALIDATION)

    split_name = dataset.pick_split({name: name for name in splits}, split)
    source = dataset.conform_to_schema(splits[split_name], run.schema)
    unseen = _unseen_part(task, run, folder, data, source)
    as_validated = unseen if run.eval_data or split_name == VALIDATION else source
    if _is_own_validation(run, as_validated):
        return ScoredData(as_validated, OWN_VALIDATION)
    identity = json_values.json_round_trip(data_identity(unseen))
    for other_split, other_identity in run.history[-1].other_validations.items():
        if identity == other_identity:
            return ScoredData(unseen, f"the run's set {other_split}")
    place = data_path(run.data if data is None else data)
    if not place:
        place = "the arrays given" if isinstance(data, Mapping) else "the table given"
    if len(splits) == 1:
        return ScoredData(source, f"all of {place}")
    description = f"the {split_name} split of {place}"
    if unseen is source or split_name in map(split_named, run.stored_settings().data.train_splits):
        return ScoredData(source, description)
    left_out_count = len(source) - len(unseen)
    return ScoredData(unseen, f"{description}, without {left_out_count:,} that were trained on")


def _unseen_part(
    task: Task, run: RunRecord, folder: str, data: Data | None, source: Source
) -> Source:
    """Leaves out the examples that were trained on, if the run does so and any others are left."""
    if not leaves_out_trained(run.stored_settings().data, run.rules):
        return source
    examples = _run_examples(task, run, folder, data)
    source.check()
    with naming_bad_examples(source):
        return (examples and examples.unseen_part_of(source)) or source


def _run_examples(task: Task, run: RunRecord, folder: str, data: Data | None) -> RunExamples | None:
    examples = RunExamples.load(folder)
    # If the folder has no list of them, the run's data may be at `data`, or where it was.
    for place in (data, None):
        if examples is None:
            with contextlib.suppress(UserError):
                examples = stored_sources(task, run, folder, place).examples(task)
    return examples


def require_no_test(description: str) -> None:
    """Refuses to choose anything, such as a threshold, on data described as a test split."""
    if description.startswith(f"the {TEST} split"):
        raise UserError(
            f"Nothing may be chosen on {description}. Pass --data with validation examples."
        )


def count_trained_on(
    task: Task, run: RunRecord, folder: str, data: Data | None, source: Source | None
) -> int | None:
    """Counts the examples of `source` that the run trained on. Returns None if that is unknown."""
    examples = None if source is None else _run_examples(task, run, folder, data)
    if source is None or examples is None:
        return None
    with naming_bad_examples(source):
        return examples.count_in(source)


def warn_of_trained_groups(task: Task, run: RunRecord, folder: str, source: Source | None) -> None:
    """Warns if `source` has groups that the run trained on, since those are no test of it."""
    group_numbers = None if source is None else protocols.group_numbers(source)
    if source is None or group_numbers is None:
        return
    try:
        with silenced():
            train = stored_sources(task, run, folder).train
    except UserError:
        say("The run's data is not at hand, so it is not known whether it has these groups.")
        return
    trained_groups = np.unique(group_numbers[groups.shares_group_with(source, [train])])
    if len(trained_groups):
        group_count = len(np.unique(group_numbers))
        say(f"{len(trained_groups):,} of these {group_count:,} groups were trained on.")


def _own_validation(task: Task, run: RunRecord, folder: str) -> Source | None:
    source: Source | None
    if run.eval_data:
        splits = _open_recorded_path(task, run, folder, run.eval_data)
        source = dataset.conform_to_schema(dataset.pick_split(splits, None), run.schema)
    elif run.schema.fields:
        splits = _open_recorded_path(task, run, folder, run.data)
        try:
            source = _divide_as_the_run_did(task, run, folder, splits).validation
        except UserError as error:
            fix = f"To score it as it is now, pass --data={shlex.quote(str(run.data))}."
            raise UserError(f"{error.message} {fix}") from error
    else:
        return None

    if source is not None:
        source = _unseen_part(task, run, folder, None, source)
    if not _is_own_validation(run, source):
        path = run.eval_data or run.data
        raise UserError(
            f"The validation data at {path} is not what chose the best checkpoint of {folder}. "
            f"Restore it, or pass --data={shlex.quote(str(path))} to score it as it is now."
        )
    return source


def _is_own_validation(run: RunRecord, source: Source | None) -> bool:
    return json_values.json_round_trip(data_identity(source)) == run.validation


def _open_data(task: Task, run: RunRecord, folder: str, data: Data | None) -> dict[str, Source]:
    """Opens the splits of `data`, or else of the run's own, with the run's options."""
    if data is None:
        return _open_recorded_path(task, run, folder, run.data)
    options = run.stored_settings().data
    hints = dataset.hints_for_other_data(run.hints(options), run.schema)
    if data_path(data) not in (run.data, run.eval_data, *run.named_eval_data.values()):
        # The run's folder of images may have others of the same names.
        hints = dataclasses.replace(hints, images=None)
    return open_splits(task, data, options, hints)


def _open_recorded_path(
    task: Task, run: RunRecord, folder: str, path: str | None
) -> dict[str, Source]:
    """`path` is the record's `data` or `eval_data`."""
    if path is None:
        raise UserError(f"{folder} was not trained on data with a path. Pass the data.")
    options = run.stored_settings().data
    hints = run.hints(options)
    if path != run.data:
        hints = dataset.hints_for_other_data(hints, run.schema)
    try:
        return open_splits(task, path, options, hints)
    except UserError as error:
        raise UserError(f"{error.message} If the run's data has moved, pass --data.") from error


def _require_as_many_examples(
    task: Task, run: RunRecord, folder: str, splits: Mapping[str, Source]
) -> None:
    """Spares other data the search for groups, which may have to decode every image."""
    options = run.stored_settings().data
    examples = RunExamples.load(folder)
    if examples and len(examples.held_out.indexes) and not options.mix:
        source = with_task_fields(task, dataset.training_source(splits, options), options)
        if len(source) != run.identity["data"]["examples"] + len(examples.held_out.indexes):
            raise UserError("This is not the data that the run divided.")


def _divide_as_the_run_did(
    task: Task, run: RunRecord, folder: str, splits: Mapping[str, Source]
) -> Sources:
    """Divides `splits` into training and validation data, and refuses any but the run's own."""
    options = run.stored_settings().data
    if options.mix and run.eval_data:  # The groups of those sets were left out of the mixed data.
        eval_sets = validation_sets.by_split(run.recorded_eval_data(), None)
        sources = with_eval_sets(task, splits, eval_sets, options, run.hints(options))
        record.require_same(folder, run.identity, data_identity(sources.train))
        return dataclasses.replace(sources, validation=None, other_validations={})
    candidates = dataset.training_source(splits, options)
    # A run that trained on all of it held nothing out, whatever its settings say.
    trained_count = (run.identity["data"] or {}).get("examples")
    if not options.mix and len(candidates.select(task.fields(candidates.schema))) == trained_count:
        options = typed.build_unchecked(DataOptions, vars(options) | {"holdout": 0})
    sources = from_splits(task, splits, options, run, RunExamples.load(folder))
    record.require_same(folder, run.identity, data_identity(sources.train))
    return sources
