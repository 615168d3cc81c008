"""Finds out what a task's own `input_fn` does, by calling it, so that Lockstep can do the rest.

It may or may not shard by its context, and go by `plan.start`, `plan.source` or `plan.split`.
"""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from data_io.base.errors import UserError
from data_io.base.splits import TRAIN, VALIDATION
from data_io.pipeline import ONLY_HOST, Plan
from trainer.engine.input.feeding import Feed, are_equal, call_input_fn, first_examples

# True shards have only the data's duplicates in common. Taking such data for unsharded is harmless.
_MOST_SHARED_BETWEEN_SHARDS = 0.1


def with_seeking_and_sharding(feed: Feed, global_batch: int, hosts: int) -> Feed:
    """A training feed whose plan has Lockstep do what the task leaves undone.

    Raises:
        UserError: If Lockstep must find its place in an input that does not repeat.
    """
    # Augmentation may make some arrays differ. If none repeats, the order itself does not.
    if feed.plan.dataset is not None and hosts > 1 and not any(feed.is_deterministic):
        raise UserError(
            "The dataset gives its examples in another order each time that it is read, so "
            "workers cannot share them out. Seed whatever orders them."
        )
    if feed.element_spec is None:
        return feed
    skips = feed.reorders or (feed.has_own_dataset and not _seeks(feed, global_batch))
    shards = feed.has_own_dataset and hosts > 1 and hosts_overlap(feed, hosts)
    # A wrapper is at fault only if the `preprocess` within it repeats.
    is_wrapper_of_repeatable = not feed.has_own_dataset and not feed.stateful_ops
    if skips or shards or is_wrapper_of_repeatable:
        require_repeatable(feed)
    feed.plan = dataclasses.replace(feed.plan, skips_to_start=skips, shards_between_hosts=shards)
    return feed


def require_repeatable(feed: Feed) -> None:
    if all(feed.is_deterministic):
        return
    loss = "a resume could not find its place" if feed.plan.training else "no score would repeat"
    raise UserError(
        f"{type(feed.task).__name__}.input_fn gives other {feed.plan.split} examples each time "
        f"that it is called, so {loss}. Draw from tf.random, or from "
        "np.random.default_rng(plan.seed), and keep no state between calls."
    )


def ignores_data(feed: Feed) -> bool:
    """Whether the task gives the same examples without the plan's source or dataset."""
    if feed.plan.source is None and feed.plan.dataset is None:
        return True
    without_data = dataclasses.replace(feed.plan, source=None, dataset=None, order=None)
    try:
        examples = first_examples(feed.task, without_data)
    except Exception:  # It cannot do without.
        return False
    return are_equal(examples, feed.first_examples)


def require_use_of_data(feed: Feed, flag: str) -> None:
    """Refuses data that was given for a task that reads its own in any case."""
    is_given = feed.plan.source is not None or feed.plan.dataset is not None
    if is_given and feed.has_own_dataset and ignores_data(feed):
        raise unused_data(feed.task, flag)


def unused_data(task: object, flag: str) -> UserError:
    return UserError(
        f"{type(task).__name__}.input_fn reads its own data, so {flag} would not be used. Drop "
        "that. To score another split, have `input_fn` go by `plan.split`, and pass --split."
    )


def require_split(feed: Feed) -> None:
    """Refuses a split that the task would answer with the data of another."""
    others = [split for split in (VALIDATION, TRAIN) if split != feed.plan.split]
    for other in others:
        if are_equal(feed.first_examples, examples_if_any(feed, other)):
            raise UserError(
                f"Asked for the split '{feed.plan.split}', {type(feed.task).__name__}.input_fn "
                f"gives its {other} data. Have it choose its files by `plan.split`, or drop "
                "--split."
            )


def examples_if_any(feed: Feed, split: str) -> list[np.ndarray]:
    """The first of another split. There are none if the task cannot read that here."""
    try:
        return first_examples(feed.task, dataclasses.replace(feed.plan, split=split))
    except Exception:
        return []


def _seeks(feed: Feed, global_batch: int) -> bool:
    """Whether the task itself continues from `plan.start`."""
    names_read: set[str] = set()

    class WatchedPlan(Plan):
        def __getattribute__(self, name: str) -> Any:
            names_read.add(name)
            return super().__getattribute__(name)

    call_input_fn(feed.task, ONLY_HOST, WatchedPlan(**vars(feed.plan)))
    if "start" not in names_read:
        return False
    after_one_step = dataclasses.replace(feed.plan, start=global_batch)
    return not are_equal(feed.first_examples, first_examples(feed.task, after_one_step))


def hosts_overlap(feed: Feed, hosts: int) -> bool:
    """Whether two hosts would get the same examples, in any order."""

    def examples_of(host: int) -> set[bytes]:
        context = tf.distribute.InputContext(hosts, host, hosts)
        columns = feed.many_examples(context)
        return {b"".join(x.tobytes() for x in row) for row in zip(*columns, strict=True)}

    first, last = examples_of(0), examples_of(hosts - 1)
    if not last:  # There are fewer files than hosts, say.
        return True
    return len(first & last) > _MOST_SHARED_BETWEEN_SHARDS * len(first)
