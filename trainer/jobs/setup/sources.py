"""Opening a run's training and validation data."""

import dataclasses
import os
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import tensorflow as tf

from data_io import dataset, user_datasets
from data_io.base.console import say
from data_io.base.errors import UserError, abridged
from data_io.base.optional import with_defaults
from data_io.base.splits import TRAIN, VALIDATION, split_named
from data_io.dataset import Data, DataOptions
from data_io.hints import Hints
from data_io.sources import groups, protocols, sizes, subsets
from data_io.sources.source import Source
from data_io.splitting import choosing, overlap, plan
from data_io.storage import files, spill
from tasks.adapter import Adapter
from tasks.base import Task
from tasks.protocols import DataPreferences
from trainer import validation_sets
from trainer.jobs.setup.bad_examples import naming_bad_examples
from trainer.jobs.setup.held_out import choose_held_out
from trainer.jobs.setup.splits import mix_in_other_data, open_splits, with_task_fields
from trainer.rules import Rules
from trainer.settings import Settings
from trainer.store.examples import HeldOut, RunExamples
from trainer.store.record import RunRecord
from trainer.validation_sets import EvalData


@dataclasses.dataclass(frozen=True)
class Sources:
    """A run's data. It is empty for a task that reads its own in `input_fn`."""

    train: Source | None = None
    validation: Source | None = None  # It picks the best checkpoint.
    held_out: HeldOut = dataclasses.field(default_factory=HeldOut)
    # The splits that the data came with and that are not trained on, such as validation and test.
    untrained_splits: Sequence[Source] = ()
    left_out_count: int = 0  # The validation examples that were left out, as they are trained on.
    expects_duplicates: bool = False  # As in `RunExamples`.
    # A user's datasets, by split. They take the place of all the sources.
    datasets: Mapping[str, tf.data.Dataset] = dataclasses.field(default_factory=dict)
    # What the log calls each validation set, with that of `validation` first.
    validation_splits: Sequence[str] = (VALIDATION,)
    other_validations: Mapping[str, Source] = dataclasses.field(default_factory=dict)  # By split.

    @property
    def validations(self) -> dict[str, Source]:
        """Every validation set that is a source, by its split."""
        if self.validation is None:
            return {}
        return {self.validation_splits[0]: self.validation, **self.other_validations}

    def examples(self, task: Task) -> RunExamples | None:
        """Lists what is trained on and held out, as a run stores it. It reads every example."""
        train = self.train
        if train is None:
            return None
        targets = with_defaults(task, DataPreferences).target_fields()
        with naming_bad_examples(train):
            expects_duplicates = overlap.are_duplicates_expected(train, targets)
            if protocols.unlisted_parts(train):
                return RunExamples(np.zeros(0, np.uint64), self.held_out, expects_duplicates, train)
            resaved = [
                overlap.digests_of_resaved_images(train, each) for each in self.untrained_splits
            ]
            trained = spill.distinct(train.digests(), *resaved)
            return RunExamples(trained, self.held_out, expects_duplicates)

    def without_trained(
        self, examples: RunExamples, splits_that_may_overlap: Collection[str]
    ) -> "Sources":
        """Leaves the examples that are trained on out of each validation set.

        Args:
            examples: What the run trains on.
            splits_that_may_overlap: The sets that are scored even if all of them is trained on.

        Raises:
            UserError: If nothing would be left of any other set.
        """
        unseen = {
            split: _unseen_part(source, examples, split, split in splits_that_may_overlap)
            for split, source in self.validations.items()
        }
        left_out_count = sum(map(len, self.validations.values())) - sum(map(len, unseen.values()))
        return dataclasses.replace(
            self,
            validation=unseen.pop(self.validation_splits[0], None),
            other_validations=unseen,
            left_out_count=left_out_count,
            expects_duplicates=examples.expects_duplicates,
        )


def _unseen_part(source: Source, examples: RunExamples, split: str, may_overlap: bool) -> Source:
    source.check()
    with naming_bad_examples(source):
        unseen = examples.unseen_part_of(source)
    if unseen is None and not may_overlap:
        raise UserError(
            f"All {len(source):,} {split} examples are trained on too, such as "
            f"{source.names([0])[0]}, so their score would say nothing of new data. "
            "Validate on other examples, or pass --score_trained_examples."
        )
    return source if unseen is None else unseen


def leaves_out_trained(options: DataOptions, rules: Rules) -> bool:
    """Returns whether a run scores only the examples that it has not trained on."""
    return rules.leaves_out_trained_examples and not options.score_trained_examples


def open_sources(
    task: Task,
    data: Data | None,
    eval_data: EvalData | None,
    settings: Settings,
    stored_run: RunRecord | None = None,
    stored: RunExamples | None = None,
) -> Sources:
    """Opens the data that a run trains and validates on.

    Args:
        task: It decides which fields are read.
        data: As for `train`.
        eval_data: As for `train`.
        settings: Their `data` options say how to read, split and mix the data.
        stored_run: The run that is being resumed, if any.
        stored: What that run trained on and held out.

    Raises:
        UserError: If the data cannot be read, or does not go with the settings.
    """
    options = settings.data
    data, eval_data = with_default_data(task, data, eval_data)
    eval_sets = validation_sets.by_split(eval_data, settings.monitor)
    if data is None:
        _require_no_data_options(bool(eval_sets), options)
        return Sources()
    if isinstance(data, tf.data.Dataset):
        if options.group or options.mix:
            raise UserError("A tf.data.Dataset cannot be grouped or mixed. Give a path or arrays.")
        return _from_datasets(task, data, eval_sets)

    hints = stored_run.hints(options) if stored_run else options.hints()
    splits = open_splits(task, data, options, hints)
    if eval_sets:
        sources = with_eval_sets(task, splits, eval_sets, options, hints)
    else:
        sources = from_splits(task, splits, options, stored_run, stored)

    if options.holdout_by not in (plan.AUTO, plan.RANDOM) and not len(sources.held_out.indexes):
        raise UserError(
            f"--holdout_by is '{options.holdout_by}', but nothing is held out, since there is "
            "other validation data or --holdout is 0. Drop it."
        )
    train = sources.train
    if (
        train
        and with_defaults(train, protocols.Storage).compressed
        and not sizes.fits_in(train, settings.input.cache_bytes)
    ):
        say(
            "These TFRecords are compressed, so each shuffled read must unpack a file from its "
            "start. The order and resuming hold, but input is slow: `lockstep pack` fixes that."
        )
    return sources


def with_default_data(
    task: Task, data: Data | None, eval_data: EvalData | None
) -> tuple[Data | None, EvalData | None]:
    """Returns `data` and `eval_data`. Without any data, an adapter's own config may name both."""
    if data is not None or not isinstance(task, Adapter):
        return data, eval_data
    default_data, default_eval_data = task.default_data()
    return default_data, default_eval_data if eval_data is None else eval_data


def _require_no_data_options(has_eval_data: bool, options: DataOptions) -> None:
    flags = {"--eval_data": has_eval_data, "--mix": options.mix, "--group": options.group}
    for flag, is_given in flags.items():
        if is_given:
            raise UserError(
                f"{flag} goes with --data, and no data was given. Pass it, or drop {flag}."
            )


# Data with splits.


def from_splits(
    task: Task,
    splits: Mapping[str, Source],
    options: DataOptions,
    stored_run: RunRecord | None,
    stored: RunExamples | None,
) -> Sources:
    """Validates on the data's own split for that, or else on a part held out from training."""
    source = dataset.training_source(splits, options)
    if stored_run:  # It may have found that a column names groups.
        source = source.with_schema(groups.with_ids(source.schema, stored_run.schema.ids))
    rules = stored_run.rules if stored_run else Rules()
    validation = dataset.validation_source(splits, options)
    held_out = HeldOut()
    if validation is not None:
        train = with_task_fields(task, source, options)
        if stored_run is None:
            _mention_shared_groups(source, validation)
    elif not options.holdout:
        train = with_task_fields(task, source, options)
    elif rules.holds_out_by_content:
        train, held_out = choose_held_out(task, source, options, rules, stored)
        train, validation = subsets.split(train, held_out.indexes)
    else:
        train = with_task_fields(task, source, options)
        indexes = choosing.choose_by_position(len(train), options.holdout, train.labels())
        train, validation = subsets.split(train, indexes, by_position=True)

    found_groups = subsets.subset(source, held_out.indexes) if len(held_out.groups) else None
    train = mix_in_other_data(task, train, [validation], splits, options, found_groups)
    if validation is not None:
        validation = dataset.conform_to_schema(validation, train.schema)
    return Sources(train, validation, held_out, _untrained(splits, options))


def with_eval_sets(
    task: Task,
    splits: Mapping[str, Source],
    eval_sets: Mapping[str, Data],
    options: DataOptions,
    hints: Hints,
) -> Sources:
    """Trains on `splits`, and validates on other data, as `validation_sets.by_split` gives it."""
    with_all_fields = dataset.training_source(splits, options)
    train = with_task_fields(task, with_all_fields, options)
    hints = dataset.hints_for_other_data(hints, train.schema)
    opened = []
    for eval_data in eval_sets.values():
        source = dataset.pick_split(open_splits(task, eval_data, options, hints), None)
        groups.require_apart({"--data": with_all_fields, "--eval_data": source}, hints)
        _mention_shared_groups(with_all_fields, source)
        opened.append(source)

    train = mix_in_other_data(task, train, opened, splits, options)
    first, *others = [dataset.conform_to_schema(source, train.schema) for source in opened]
    return Sources(
        train,
        first,
        untrained_splits=[first, *others, *_untrained(splits, options)],
        validation_splits=list(eval_sets),
        other_validations=dict(zip(list(eval_sets)[1:], others, strict=True)),
    )


def _mention_shared_groups(train: Source, validation: Source) -> None:
    """The user's own splits stay as they are, since they may be meant to score known customers."""
    if protocols.unlisted_parts(train):
        return
    for column, is_shared in overlap.in_named_groups_of(validation, train).items():
        if is_shared.any():
            say(
                f"{is_shared.sum():,} of the {len(validation):,} validation examples share their "
                f"'{column}' with training, so they do not show how the model does on a new one."
            )


def _untrained(splits: Mapping[str, Source], options: DataOptions) -> list[Source]:
    trained_on = set(map(split_named, options.train_splits))
    return [source for name, source in splits.items() if name not in trained_on]


# A user's tf.data.Dataset.


def _from_datasets(task: Task, train: tf.data.Dataset, eval_sets: Mapping[str, Data]) -> Sources:
    if type(task).fit is not Task.fit:
        raise UserError(
            f"{type(task).__name__} first fits itself to the training examples, which it cannot "
            "fetch from a tf.data.Dataset. Give it a path, a DataFrame or a dict of arrays."
        )
    datasets = {TRAIN: adapt_dataset(task, train)}
    for split, validation in eval_sets.items():
        if not isinstance(validation, tf.data.Dataset):
            raise UserError("data is a tf.data.Dataset, so eval_data must be one too.")
        user_datasets.require_an_end(validation)

        train_fields = user_datasets.schema_of(train).fields
        validation_fields = user_datasets.schema_of(validation).fields
        if train_fields != validation_fields:
            raise UserError(
                f"data has the fields {abridged(train_fields.items())}, and eval_data has "
                f"{abridged(validation_fields.items())}. Make both datasets in the same way."
            )
        datasets[split] = adapt_dataset(task, validation)
    return Sources(datasets=datasets, validation_splits=list(eval_sets) or [VALIDATION])


def adapt_dataset(task: Task, user_dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Lets an adapter batch a dataset of (features, targets) pairs. Any other stays as it is."""
    has_pairs = not user_datasets.schema_of(user_dataset).fields
    if has_pairs and isinstance(task, Adapter):
        return task.batch_pairs(user_dataset)
    return user_dataset


# What a run records of its data.


def data_path(data: Data | None) -> str | None:
    """The absolute path of `data`, or None for data in memory."""
    if isinstance(data, str | os.PathLike):
        return files.absolute(os.fspath(data))
    return None


def data_identity(source: Source | None) -> dict[str, object]:
    """The entry of run.json by which a run knows its data, wherever that moves."""
    if source is None:
        return {"data": None}
    return {
        "data": {
            "examples": len(source),
            "classes": source.schema.classes,
            "content": source.fingerprint(),
        }
    }
