"""Converting many examples on all cores, in order, with the bad ones reported as faults."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from data_io.base.errors import BadExample, Faults, no_usable_example_error
from data_io.base.parallel import ordered_map

Result = TypeVar("Result")

_FAILURES_THAT_BLAME_THE_FORMAT = 20  # If so many come before any success.
# Small images go to a thread several at a time.
_BATCH_BYTES = 1 << 20
_MAX_JOBS_PER_BATCH = 64


class Job(NamedTuple):
    """One example to convert."""

    number: int  # The example's index.
    where: str  # For messages.
    size: int  # About how many bytes it takes.
    argument: Any  # What the converting function is called with.


@dataclasses.dataclass(frozen=True)
class _Failure:
    where: str
    cause: BadExample


def convert_all(
    convert: Callable[[Any], Result],
    jobs: Iterable[Job],
    faults: Faults,
    *,
    covers_all_data: bool = False,
) -> Iterator[tuple[int, Result]]:
    """Yields (the example's index, its result) for each job that succeeds.

    `convert` is called with each job's argument, and raises BadExample for a bad one.
    `covers_all_data` says that these jobs are the whole data set.

    Raises:
        UserError: If faults are not skipped, and nothing seems to be usable: the first 20 jobs all
            fail, or all of a smaller data set does. It would be no use to advise skipping them.
    """

    def attempt(job: Job) -> tuple[int, Result] | _Failure:
        try:
            return job.number, convert(job.argument)
        except BadExample as cause:
            return _Failure(getattr(cause, "where", job.where), cause)

    batch_outcomes = ordered_map(lambda batch: [attempt(job) for job in batch], _in_batches(jobs))
    outcomes = itertools.chain.from_iterable(batch_outcomes)

    first_outcomes = []  # Up to the first success.
    for outcome in itertools.islice(outcomes, _FAILURES_THAT_BLAME_THE_FORMAT):
        first_outcomes.append(outcome)
        if not isinstance(outcome, _Failure):
            break
    failures = [outcome for outcome in first_outcomes if isinstance(outcome, _Failure)]
    enough_failures = 1 if covers_all_data else _FAILURES_THAT_BLAME_THE_FORMAT
    all_failed = len(failures) == len(first_outcomes)
    if all_failed and len(failures) >= enough_failures and not faults.skip:
        raise no_usable_example_error(
            [f"{failure.where}: {failure.cause}" for failure in failures], "images"
        )

    for outcome in itertools.chain(first_outcomes, outcomes):
        if isinstance(outcome, _Failure):
            faults.add(outcome.where, outcome.cause)
        else:
            yield outcome


def _in_batches(jobs: Iterable[Job]) -> Iterator[list[Job]]:
    batch = []
    batch_bytes = 0
    for job in jobs:
        batch.append(job)
        batch_bytes += max(job.size, _BATCH_BYTES // _MAX_JOBS_PER_BATCH)
        if batch_bytes >= _BATCH_BYTES:
            yield batch
            batch = []
            batch_bytes = 0
    yield batch
