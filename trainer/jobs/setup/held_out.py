"""Choosing which training examples to validate on, for data that has no validation split."""

from typing import NamedTuple

import numpy as np

from data_io.base import json_values
from data_io.base.optional import with_defaults
from data_io.dataset import DataOptions
from data_io.sources import holdout, protocols
from data_io.sources.source import Source
from trainer.jobs.setup.bad_examples import naming_bad_examples
from trainer.store.examples import RunExamples


class HeldOut(NamedTuple):
    """The examples that were held out by their content. A run stores both fields."""

    indexes: np.ndarray
    digest: str  # Of the data and the options that they were chosen with.


NOTHING_HELD_OUT = HeldOut(np.zeros(0, np.int64), "")


def choose_held_out(
    train: Source, with_all_fields: Source, options: DataOptions, stored: RunExamples | None
) -> HeldOut:
    """Chooses by the examples' content, unless a run has `stored` its choice for the same data."""
    chosen_with = [train.fingerprint(), options.holdout]
    if options.group:
        chosen_with.append(options.group)
    digest = json_values.json_digest(chosen_with)
    if stored is not None and stored.held_from == digest:
        return HeldOut(stored.held, digest)
    return HeldOut(_choose_indexes(train, with_all_fields, options.holdout), digest)


def _choose_indexes(train: Source, with_all_fields: Source, fraction: float) -> np.ndarray:
    """Ranks by unused fields too, so that tasks with other inputs are scored on the same rows."""
    train.check()
    first_field = next(iter(train.schema.fields))
    ranked = with_all_fields.select(
        with_defaults(with_all_fields, protocols.Columnar).fields_in_step_with(first_field)
    )
    with naming_bad_examples(train):
        digests = train.digests()
        group_numbers = protocols.group_numbers(train)
        if group_numbers is not None:
            return holdout.choose_by_group(digests, group_numbers, fraction, train.labels())
        uses_all_fields = ranked.schema.fields.keys() == train.schema.fields.keys()
        ranks = digests if uses_all_fields else ranked.digests()
    return holdout.choose_by_content(digests, fraction, train.labels(), ranks)
