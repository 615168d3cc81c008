"""A run's training and validation sources, and naming the example when reading one fails."""

import contextlib
import dataclasses
import os
import shlex
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import tensorflow as tf

from data_io import dataset, user_datasets
from data_io.base.console import say
from data_io.base.errors import UserError, abridged
from data_io.base.optional import with_defaults
from data_io.base.splits import TRAIN, VALIDATION, split_named
from data_io.dataset import Data, DataOptions
from data_io.hints import Hints
from data_io.order import Order
from data_io.sources import groups, holdout
from data_io.sources.source import Source
from data_io.storage import files, remote, spill
from data_io.storage.failures import naming_failed_files
from tasks.adapter import Adapter
from tasks.base import Task
from tasks.protocols import (
    DataPreferences,
)
from trainer.rules import Rules
from trainer.settings import Settings
from trainer.store.examples import Examples

_READ_AHEAD = 20_000  # More examples than the pipeline's buffers hold, beyond its windows.


@dataclasses.dataclass(frozen=True)
class Sources:
    train: Source | None = None
    validation: Source | None = None
    held: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.int64))
    held_from: str = ""  # As `Examples` has them.
    datasets: Mapping[str, tf.data.Dataset] = dataclasses.field(default_factory=dict)  # By split.

    def examples(self, stored: Examples | None = None) -> Examples | None:
        """`stored` are those of a run with the same training data."""
        if self.train is None:
            return None
        with naming_bad_examples(Sources(None, self.train)):
            trained = stored.trained if stored else spill.distinct(self.train.digests())
        return Examples(trained, self.held, self.held_from)


def or_own(
    task: Task, data: Data | None, eval_data: Data | None
) -> tuple[Data | None, Data | None]:
    """What was given, or else what an adapter's own config names."""
    if data is not None or not isinstance(task, Adapter):
        return data, eval_data
    train, validation = task.own_data()
    return train, validation if eval_data is None else eval_data


def open_splits(task: Task, data: Data, options: DataOptions, hints: Hints) -> dict[str, Source]:
    hints = dataclasses.replace(
        hints,
        masks=with_defaults(task, DataPreferences).reads_masks,
        tabular=with_defaults(task, DataPreferences).reads_columns,
    )
    if isinstance(task, Adapter):
        return task.open_splits(data, options, hints)
    return dataset.open_splits(data, options, hints=hints)


def open_sources(
    task: Task,
    data: Data | None,
    eval_data: Data | None,
    settings: Settings,
    rules: Rules = Rules(),  # noqa: B008
    stored: Examples | None = None,
) -> Sources:
    """`rules` and `stored` are those of a run that is being resumed."""
    data, eval_data = or_own(task, data, eval_data)
    if data is None:
        _require_no_data_options(eval_data, settings.data)
        return Sources()
    if isinstance(data, tf.data.Dataset):
        if settings.data.group or settings.data.mix:
            raise UserError("A tf.data.Dataset cannot be grouped or mixed. Give a path or arrays.")
        return _of_datasets(task, data, eval_data)
    options = settings.data
    hints = rules.applied_to(options.hints())
    splits = open_splits(task, data, options, hints)
    if eval_data is None:
        opened = from_splits(task, splits, options, rules.holds_out_by_content, stored)
    else:
        train = _for_training(task, splits, options)[0]
        hints = dataset.for_other_data(hints, train.schema)
        validation = dataset.pick(open_splits(task, eval_data, options, hints), None)
        groups.require_apart(
            {"--data": dataset.for_training(splits, options), "--eval_data": validation}, hints
        )
        opened = _mixed(task, Sources(train, validation), splits, options)
    if options.mix and settings.input.service:
        raise UserError("The tf.data service cannot keep the shares of --mix. Drop one of the two.")
    if (
        opened.train
        and opened.train.compressed
        and not opened.train.fits_in(settings.input.cache_bytes)
    ):
        say(
            "These TFRecords are compressed, so each shuffled read must unpack a file from its "
            "start. The order and resuming hold, but input is slow: `lockstep pack` fixes that."
        )
    return opened


def _require_no_data_options(eval_data: Data | None, options: DataOptions) -> None:
    asked = {"--eval_data": eval_data is not None, "--mix": options.mix, "--group": options.group}
    for flag, is_given in asked.items():
        if is_given:
            raise UserError(
                f"{flag} goes with --data, and no data was given. Pass it, or drop {flag}."
            )


def as_batches(task: Task, dataset: tf.data.Dataset) -> tf.data.Dataset:
    has_pairs = not user_datasets.schema_of(dataset).fields
    return task.as_batches(dataset) if has_pairs and isinstance(task, Adapter) else dataset


def _of_datasets(task: Task, train: tf.data.Dataset, validation: Data | None) -> Sources:
    if type(task).fit is not Task.fit:
        raise UserError(
            f"{type(task).__name__} first fits itself to the training examples, which it cannot "
            "fetch from a tf.data.Dataset. Give it a path, a DataFrame or a dict of arrays."
        )
    if validation is None:
        return Sources(datasets={TRAIN: as_batches(task, train)})
    if not isinstance(validation, tf.data.Dataset):
        raise UserError("data is a tf.data.Dataset, so eval_data must be one too.")
    user_datasets.require_an_end(validation)
    if (fields := user_datasets.schema_of(train).fields) != (
        own := user_datasets.schema_of(validation).fields
    ):
        raise UserError(
            f"data has the fields {abridged(fields.items())}, and eval_data has "
            f"{abridged(own.items())}. Make both datasets in the same way."
        )
    return Sources(
        datasets={TRAIN: as_batches(task, train), VALIDATION: as_batches(task, validation)}
    )


def from_splits(
    task: Task,
    splits: Mapping[str, Source],
    options: DataOptions,
    by_content: bool,
    stored: Examples | None,
) -> Sources:
    """To validate on is the data's own split for that, or else a part held out from training."""
    return _mixed(task, _divided(task, splits, options, by_content, stored), splits, options)


def _mixed(
    task: Task, opened: Sources, splits: Mapping[str, Source], options: DataOptions
) -> Sources:
    """With the training splits of any other data. Validation is that of the run's own alone."""
    train = opened.train
    assert train is not None
    if options.mix:
        hints = dataset.for_other_data(
            dataclasses.replace(options.hints(), images=None), train.schema
        )
        trained_on = set(map(split_named, options.train_splits))
        unseen = [opened.validation, *(splits[name] for name in splits.keys() - trained_on)]
        others = {
            path: groups.apart_from(
                dataset.pick(open_splits(task, path, options, hints), TRAIN), unseen, path
            )
            for path in options.mix
        }
        train = dataset.mixed(train, others, options.mix)
    validation = opened.validation
    if validation is not None:
        validation = dataset.conform(validation, train.schema)
    return dataclasses.replace(opened, train=train, validation=validation)


def _divided(
    task: Task,
    splits: Mapping[str, Source],
    options: DataOptions,
    by_content: bool,
    stored: Examples | None,
) -> Sources:
    train, whole = _for_training(task, splits, options)
    if (validation := dataset.own_validation(splits, options)) is not None:
        return Sources(train, validation)
    if not by_content or not options.holdout:
        return Sources(*holdout.split(train, options.holdout))
    held_from = files.digest([train.fingerprint(), options.holdout, *filter(None, [options.group])])
    is_stored = stored is not None and stored.held_from == held_from
    held = stored.held if stored and is_stored else _to_hold_out(train, whole, options.holdout)
    return Sources(*holdout.split(train, options.holdout, held), held, held_from)


def _for_training(
    task: Task, splits: Mapping[str, Source], options: DataOptions
) -> tuple[Source, Source]:
    """With the task's fields, and with all."""
    whole = dataset.for_training(splits, options)
    train = whole.select(task.fields(whole.schema))
    if not len(train):
        raise UserError("The training data has no rows. Give it examples.")
    if options.group and train.group_numbers() is None:
        raise UserError("These records are read whole, so --group cannot look into them. Drop it.")
    return train, whole


def _to_hold_out(used: Source, whole: Source, fraction: float) -> np.ndarray:
    """Ranked by unused fields too, so that tasks with other inputs are scored on the same rows."""
    used.check()
    whole = whole.select(whole.fields_in_step_with(next(iter(used.schema.fields))))
    with naming_bad_examples(Sources(None, used)):
        digests = used.digests()
        if (together := used.group_numbers()) is not None:
            return holdout.by_group(digests, together, fraction, used.labels())
        uses_all = whole.schema.fields.keys() == used.schema.fields.keys()
        ranks = digests if uses_all else whole.digests()
    return holdout.by_content(digests, fraction, used.labels(), ranks)


def location(data: Data | None) -> str | None:
    return files.absolute(os.fspath(data)) if isinstance(data, str | os.PathLike) else None


def identity(source: Source | None) -> dict[str, object]:
    if source is None:
        return {"data": None}
    return {
        "data": {
            "examples": len(source),
            "classes": source.schema.classes,
            "content": source.fingerprint(),
        }
    }


def require_reachable(
    source: Source, settings: Settings, data: Data | None, remote_hosts: bool
) -> None:
    """Refuses data that the machines running the input pipeline could not read."""
    if source.needs_python and (remote_hosts or settings.input.service):
        output = "gs://BUCKET/PACKED" if remote_hosts else "PACKED"
        raise UserError(
            "Arrays and text are read by Python, as tables are, which a TPU pod or the tf.data "
            "service cannot run. Pack them first: "
            f"lockstep pack --input={shlex.quote(location(data) or 'ARRAYS')} --output={output}"
        )
    if remote_hosts and not all(map(remote.is_bucket, [source.where(0), *settings.data.mix])):
        raise UserError(
            f"A pod's hosts cannot read {location(data)} on this machine. Put it in a bucket: "
            f"lockstep pack --input={shlex.quote(str(location(data)))} --output=gs://BUCKET/PACKED"
        )


@contextlib.contextmanager
def naming_bad_examples(
    sources: Sources, order: Order | None = None, positions: Callable[[], range] | None = None
) -> Iterator[None]:
    """TensorFlow's input errors name no file. On one, checks the examples that were in flight."""
    try:
        with naming_failed_files():
            yield
    except tf.errors.OpError as error:
        if "infinite number of elements" in error.message:
            raise UserError(
                "The training input ended. It must not be empty, and an `input_fn` that wraps the "
                "standard one must leave it endless: TRAIN_STEPS ends the run."
            ) from error
        if "Iterator" not in error.message:
            raise
        if sources.train is not None and order and positions:
            due = positions()
            # A small set is read whole into memory, so any of its records may be the cause.
            count = min(len(due) + 3 * order.window + _READ_AHEAD, 2 * order.size)
            indexes = order.indexes(tf.range(due.start, due.start + count, dtype=tf.int64))
            _refuse_faults(sources.train, np.unique(indexes))
        if sources.validation is not None:
            _refuse_faults(sources.validation, None)
        raise


def _refuse_faults(source: Source, indexes: np.ndarray | None) -> None:
    source.check()
    for fault in source.faults(indexes):
        raise UserError(
            f"{fault}. Restore the file and run the same command to carry on, or start a new run "
            "with --skip_bad."
        )
