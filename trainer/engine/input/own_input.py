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
from trainer.engine.input.feeding import call_input_fn
from trainer.engine.input.task_input import TaskInput, are_equal, read_first_examples

# True shards have only the data's duplicates in common. Taking such data for unsharded is harmless.
_MAX_SHARED_BETWEEN_SHARDS = 0.1


def with_seeking_and_sharding(
    task_input: TaskInput, global_batch_size: int, hosts: int
) -> TaskInput:
    """Returns a training input whose plan has Lockstep seek and shard, where the task does not.

    Raises:
        UserError: If Lockstep must find its place in an input that does not repeat, or the tf.data
            service is to run one that cannot start at any position.
    """
    # Augmentation may make some arrays differ. If none repeats, the order itself does not.
    if task_input.plan.dataset is not None and hosts > 1 and not any(task_input.is_deterministic):
        raise UserError(
            "The dataset gives its examples in another order each time that it is read, so "
            "workers cannot share them out. Seed whatever orders them."
        )
    if task_input.element_spec is None:
        return task_input
    must_skip = task_input.reorders or (
        task_input.has_own_dataset and not _seeks(task_input, global_batch_size)
    )
    if task_input.plan.options.service and (task_input.has_own_dataset or task_input.reorders):
        raise UserError(
            f"{type(task_input.task).__name__}.input_fn reads its own data or moves examples, so "
            "the tf.data service could not keep their order. Drop --data_service, or use --data "
            "with `preprocess`, and only `map` over super().input_fn."
        )
    must_shard = task_input.has_own_dataset and hosts > 1 and hosts_overlap(task_input, hosts)
    # A wrapper is at fault only if the `preprocess` within it repeats.
    is_wrapper_of_repeatable = not task_input.has_own_dataset and not task_input.unseeded_ops
    if must_skip or must_shard or is_wrapper_of_repeatable:
        require_repeatable(task_input)
    task_input.plan = dataclasses.replace(
        task_input.plan, skips_to_start=must_skip, shards_between_hosts=must_shard
    )
    return task_input


def require_repeatable(task_input: TaskInput) -> None:
    """Raises UserError unless the input gives the same examples each time that it is made."""
    if all(task_input.is_deterministic):
        return
    consequence = "no score would repeat"
    if task_input.plan.training:
        consequence = "a resume could not find its place"
    raise UserError(
        f"{type(task_input.task).__name__}.input_fn gives other {task_input.plan.split} examples "
        f"each time that it is called, so {consequence}. Draw from tf.random, or from "
        "np.random.default_rng(plan.seed), and keep no state between calls."
    )


def ignores_data(task_input: TaskInput) -> bool:
    """Whether the task gives the same examples without the plan's source or dataset."""
    if task_input.plan.source is None and task_input.plan.dataset is None:
        return True
    without_data = dataclasses.replace(task_input.plan, source=None, dataset=None, order=None)
    try:
        examples = read_first_examples(task_input.task, without_data)
    except Exception:  # It cannot do without.
        return False
    return are_equal(examples, task_input.first_examples)


def require_use_of_data(task_input: TaskInput, flag: str) -> None:
    """Raises UserError if `flag` gave data to a task that reads its own in any case."""
    is_given = task_input.plan.source is not None or task_input.plan.dataset is not None
    if is_given and task_input.has_own_dataset and ignores_data(task_input):
        raise unused_data(task_input.task, flag)


def unused_data(task: object, flag: str) -> UserError:
    return UserError(
        f"{type(task).__name__}.input_fn reads its own data, so {flag} would not be used. Drop "
        "that. To score another split, have `input_fn` go by `plan.split`, and pass --split."
    )


def require_split(task_input: TaskInput) -> None:
    """Raises UserError if the task gives another split's data for the one that is asked for."""
    split = task_input.plan.split
    for other in (VALIDATION, TRAIN):
        if other != split and are_equal(
            task_input.first_examples, examples_if_any(task_input, other)
        ):
            raise UserError(
                f"Asked for the split '{split}', {type(task_input.task).__name__}.input_fn "
                f"gives its {other} data. Have it choose its files by `plan.split`, or drop "
                "--split."
            )


def examples_if_any(task_input: TaskInput, split: str) -> list[np.ndarray]:
    """The first examples of another split, or none if the task cannot read that split here."""
    try:
        return read_first_examples(
            task_input.task, dataclasses.replace(task_input.plan, split=split)
        )
    except Exception:
        return []


def _seeks(task_input: TaskInput, global_batch_size: int) -> bool:
    """Whether the task itself continues from `plan.start`."""
    names_read: set[str] = set()

    class WatchedPlan(Plan):
        def __getattribute__(self, name: str) -> Any:
            names_read.add(name)
            return super().__getattribute__(name)

    call_input_fn(task_input.task, ONLY_HOST, WatchedPlan(**vars(task_input.plan)))
    if "start" not in names_read:
        return False
    after_one_step = dataclasses.replace(task_input.plan, start=global_batch_size)
    return not are_equal(
        task_input.first_examples, read_first_examples(task_input.task, after_one_step)
    )


def hosts_overlap(task_input: TaskInput, hosts: int) -> bool:
    """Whether two hosts would get the same examples, in any order."""

    def examples_of(host: int) -> set[bytes]:
        context = tf.distribute.InputContext(hosts, host, hosts)
        columns = task_input.large_sample(context)
        return {b"".join(value.tobytes() for value in row) for row in zip(*columns, strict=True)}

    first = examples_of(0)
    last = examples_of(hosts - 1)
    if not last:  # There are fewer files than hosts, say.
        return True
    return len(first & last) > _MAX_SHARED_BETWEEN_SHARDS * len(first)
