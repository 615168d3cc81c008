"""Which sequences share a row, and which lengths the buckets have. Both go by lengths alone."""

import bisect
from collections.abc import Sequence

import numpy as np

_MAX_CANDIDATE_LENGTHS = 128


def best_fit(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Returns each row's indexes into `lengths`. The longest goes first, where it fits best.

    Stored runs depend on the result, as they do on the order.
    """
    rows: list[list[int]] = []
    free_space: list[tuple[int, int]] = []  # (tokens, the row's number), sorted.
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        tightest = bisect.bisect_left(free_space, (lengths[index], 0))
        if tightest < len(free_space):
            space, row = free_space.pop(tightest)
        else:
            space, row = capacity, len(rows)
            rows.append([])
        rows[row].append(index)
        bisect.insort(free_space, (space - lengths[index], row))
    return rows


def choose_bucket_lengths(lengths: np.ndarray, count: int) -> tuple[int, ...]:
    """Returns at most `count` rising lengths, which pad these examples the least in all."""
    examples_by_length = np.bincount(lengths, minlength=3)
    longest = len(examples_by_length) - 1
    step = -(-longest // _MAX_CANDIDATE_LENGTHS)
    candidates = np.arange(longest, 1, -step)[::-1]
    examples_up_to = examples_by_length.cumsum()[candidates]

    # For each candidate: the fewest tokens for the examples up to it, and the buckets that give it.
    tokens = examples_up_to * candidates
    buckets = [[length] for length in candidates.tolist()]
    for _ in range(count - 1):
        for last in reversed(range(1, len(candidates))):
            in_last = examples_up_to[last] - examples_up_to[:last]
            with_one_more = tokens[:last] + in_last * candidates[last]
            before = int(with_one_more.argmin())
            if with_one_more[before] < tokens[last]:
                tokens[last] = with_one_more[before]
                buckets[last] = [*buckets[before], int(candidates[last])]
    return tuple(buckets[-1])
