"""Converting many examples on all cores, in order, with the bad ones reported as faults."""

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
    where: Callable[[], str]  # For messages. It may have to read an index.
    size: int  # About how many bytes it takes.
    argument: Any  # What the converting function is called with.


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

    def attempt(job: Job) -> tuple[int, Result] | str:
        """Returns the job's number and its result, or else the description of its fault."""
        try:
            return job.number, convert(job.argument)
        except BadExample as cause:
            return f"{getattr(cause, 'where', None) or job.where()}: {cause}"

    batch_outcomes = ordered_map(lambda batch: [attempt(job) for job in batch], _in_batches(jobs))
    outcomes = itertools.chain.from_iterable(batch_outcomes)
    for place, outcome in enumerate(outcomes):
        if not isinstance(outcome, str):
            yield outcome
            continue
        if place == 0 and not faults.skip:  # The work stops here either way.
            tried = [outcome, *itertools.islice(outcomes, _FAILURES_THAT_BLAME_THE_FORMAT - 1)]
            failures = [each for each in tried if isinstance(each, str)]
            enough = len(tried) if covers_all_data else _FAILURES_THAT_BLAME_THE_FORMAT
            if len(failures) == enough:
                raise no_usable_example_error(failures, "images")
        faults.add_described(outcome)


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
