"""What a task's `input_fn` yields. This is the one place that tells its two kinds apart.

`Batch`es come from the standard input, perhaps wrapped. Each example in them carries its number,
so all guarantees hold. Batches of (features, targets) are the task's own, and carry none.
"""

import contextlib
import dataclasses
import functools
import os
import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from data_io import pipeline, user_datasets
from data_io.base import internals
from data_io.base.errors import UserError, abridged
from data_io.base.graphs import untuned
from data_io.images import rendering
from data_io.pipeline import ONLY_HOST, Batch, Plan
from data_io.sources.source import Source
from tasks.base import Task, has_own_input
from trainer.cluster.strategy import reads_elsewhere
from trainer.engine.input import input_seeding
from trainer.model import graphs, tracing
from trainer.model.randomness import augmentation
from trainer.store.record import Features

_KEEP_ORDER = {"Map", "ParallelMap", "Batch", "ParallelBatch", "Unbatch", "Rebatch"}
_KEEP_ORDER |= {"Prefetch", "Options"}
_SAMPLE_SIZE, _SAMPLE_BATCH_SIZE = 32, 8
_MOST_FILES = 10_000
_MANY_EXAMPLES, _MANY_BYTES = 2048, 64 << 20
_DECODES_IMAGES = re.compile("Decode(AndCrop)?(Image|Jpeg|Png)")


@dataclasses.dataclass
class Feed:
    task: Task
    plan: Plan
    source: Source | None  # What the examples' numbers refer to. None if they have no numbers.
    element_spec: Any = None  # Only if its batches may not be just those of `preprocess`.
    survey: augmentation.Survey | None = None  # Of `preprocess`, in training.
    reorders: bool = False  # Whether a wrapper of the standard input may drop or move examples.

    @classmethod
    def of(cls, task: Task, plan: Plan) -> "Feed | None":
        """None if the task has no input for this plan."""
        found, plan = None, dataclasses.replace(plan, pinned_batch=augmentation.pinned_batch)
        if not plan.training:
            plan = dataclasses.replace(plan, augmentation=augmentation.IN_EVALUATION)
        elif plan.has_fields and has_preprocess(task):
            found = augmentation.survey(task, training=True)
            plan = dataclasses.replace(plan, augmentation=found.augmentation(task.vectorized))
        if plan.has_fields and not has_own_input(task):  # Building a dataset takes a while.
            return cls(task, plan, plan.source, survey=found)
        is_given = plan.source is not None or plan.dataset is not None
        if not is_given and (task.schema.fields or not has_own_input(task)):
            return None  # It was given data, without this split.
        if (dataset := call_input_fn(task, ONLY_HOST, plan)) is None:
            return None
        spec = getattr(dataset, "element_spec", None)
        if isinstance(spec, Batch):
            return cls(task, plan, plan.source, spec, found, _reorders_batches(dataset))
        if isinstance(spec, tuple) and len(spec) == 2:
            if not plan.training:
                user_datasets.require_an_end(dataset)
            # The task's own shards could overlap, or lose their last batches, unseen.
            plan = dataclasses.replace(plan, shards_between_hosts=not plan.training)
            return cls(task, plan, None, spec, found)
        raise UserError(
            f"{type(task).__name__}.input_fn must give (features, targets) batches, or wrap those "
            "of super().input_fn."
        )

    @functools.cached_property
    def spec(self) -> Batch:
        """Of a batch of any size."""
        if self.element_spec is None and self.survey and not self.task.vectorized:
            return tracing.batch_spec(self.task, self.survey.traced.structured_outputs, False)
        return tracing.input_spec(self.task, self.element_spec)[0]

    @property
    def stateful_ops(self) -> Sequence[str]:
        """The randomness in `preprocess` that follows no seed."""
        return self.survey.unpinned if self.survey else []

    def way_with_images(self, is_remote: bool) -> str | None:
        """What prepares them, and why, in words. None if there are none."""
        if not self.survey or self.has_own_dataset:
            return None
        traced, permit = (
            self.survey.traced,
            dataclasses.replace(self.plan, is_remote=is_remote).permit,
        )
        if rendering.is_used_in(traced.graph):
            return rendering.way(permit)
        if any(_DECODES_IMAGES.match(name) for name in graphs.op_types(traced)):
            return f"{rendering.GRAPH}, since the native kernel cannot do what `preprocess` does"
        return None

    def keeps_order(self) -> bool:
        return self.source is not None and not self.reorders

    @property
    def has_own_dataset(self) -> bool:
        """Whether `input_fn` gives (features, targets), and not the standard input's batches."""
        return not isinstance(self.element_spec, Batch | None)

    @functools.cached_property
    def first_examples(self) -> list[np.ndarray]:
        return first_examples(self.task, self.plan)

    @functools.cached_property
    def file_stamps(self) -> list[tuple[int, int]]:
        """The sizes and times of the files on a disk that the dataset lists, or of some of them."""
        dataset = call_input_fn(self.task, ONLY_HOST, self.plan)
        names = sorted(set(_listed_texts(dataset)))
        stamps = []
        for name in names[:: 1 + len(names) // _MOST_FILES]:
            with contextlib.suppress(OSError, ValueError):  # It is no file's name.
                facts = os.stat(name)
                stamps.append((facts.st_size, facts.st_mtime_ns))
        return stamps

    @functools.cached_property
    def is_deterministic(self) -> list[bool]:
        """For each array of `first_examples`: whether it is the same at a second reading."""
        second = first_examples(self.task, self.plan)
        return list(map(are_equal, self.first_examples, second))

    def features(self) -> Features:
        if not self.plan.has_fields or self.has_own_dataset:
            return Features.OWN
        return Features.PREPROCESSED if self._passes_features_on() else Features.CHANGED

    def many_examples(self, context: tf.distribute.InputContext = ONLY_HOST) -> list[np.ndarray]:
        """As `first_examples`, but as many as are quick to read."""
        example_bytes = sum(values[0].nbytes for values in self.first_examples)
        count = np.clip(_MANY_BYTES // max(1, example_bytes), _SAMPLE_SIZE, _MANY_EXAMPLES)
        return first_examples(self.task, self.plan, context, int(count))

    def _passes_features_on(self) -> bool:
        """Whether any wrapper leaves the features of the first batch as they are."""
        if self.element_spec is None:
            return True
        uncached = dataclasses.replace(self.plan.options, cache_bytes=0, service=None)
        plan = dataclasses.replace(self.plan, options=uncached)
        standard = pipeline.finish(Task.input_fn(self.task, ONLY_HOST, plan), ONLY_HOST, plan)
        wrapped = on_one_host(self.task, plan)
        return are_equal(next(iter(wrapped)).features, next(iter(standard)).features)


def has_preprocess(task: Task) -> bool:
    return getattr(task.preprocess, "__func__", None) is not Task.preprocess


def require_repeatable_evaluation(task: Task) -> None:
    if not (task.schema.fields and has_preprocess(task)):
        return
    found = augmentation.survey(task, training=False)
    if found.is_random:
        names = [*found.unpinned, *(draw.name for draw in found.draws if not draw.is_seed)]
        raise UserError(
            f"{type(task).__name__}.preprocess draws random numbers in evaluation too "
            f"({abridged(names, 3)}), so no score could be repeated. Augment only if `seed is not "
            "None`."
        )


def are_equal(first: Any, second: Any) -> bool:
    """Of two structures of arrays. NaN equals NaN."""

    def contents(structure: Any) -> list[bytes]:
        return [np.asarray(values).tobytes() for values in tf.nest.flatten(structure)]

    return contents(first) == contents(second)


def _reorders_batches(dataset: tf.data.Dataset) -> bool:
    """Whether any step that follows the standard input could drop or move examples."""
    inputs = [one for one in internals.inputs_of(dataset) if _is_made_from_batches(one)]
    if not inputs:
        return False
    step = internals.transformation_of(dataset)
    if step == "Zip":  # With a source of seeds or of counts, say.
        return len(inputs) > 1 or _reorders_batches(inputs[0])
    return step not in _KEEP_ORDER or _reorders_batches(inputs[0])


def _is_made_from_batches(dataset: tf.data.Dataset) -> bool:
    return any(isinstance(one.element_spec, Batch) for one in user_datasets.with_ancestors(dataset))


def _listed_texts(dataset: tf.data.Dataset) -> Iterator[bytes]:
    for one in user_datasets.with_ancestors(dataset):
        for tensor in internals.sliced_tensors_of(one):
            if tensor.dtype == tf.string:
                yield from np.ravel(tensor.numpy())


def call_input_fn(
    task: Task, context: tf.distribute.InputContext, plan: Plan, host: int = 0
) -> tf.data.Dataset | None:
    """Whatever it draws at random follows the plan's seed, and for augmentation the `host`."""
    if not has_own_input(task) or (plan.training and plan.options.service):
        return task.input_fn(context, plan)
    try:
        with input_seeding.seeded(plan, host) as seeding:
            dataset = task.input_fn(context, plan)
        if plan.training or not _drops_its_remainder(dataset):
            return dataset
        with input_seeding.seeded(plan, host, last_batch_call=seeding.batch_calls):
            return task.input_fn(context, plan)
    except (tf.errors.InvalidArgumentError, tf.errors.NotFoundError) as error:
        raise UserError(
            f"{type(task).__name__}.input_fn failed for the split '{plan.split}': "
            f"{textwrap.shorten(error.message, 300)} Check the split's name and its files."
        ) from error


def _drops_its_remainder(dataset: tf.data.Dataset | None) -> bool:
    spec = getattr(dataset, "element_spec", None)
    if not isinstance(spec, tuple) or isinstance(spec, Batch):
        return False
    return any(one.shape.rank and one.shape[0] is not None for one in tf.nest.flatten(spec))


def first_examples(
    task: Task,
    plan: Plan,
    context: tf.distribute.InputContext = ONLY_HOST,
    count: int = _SAMPLE_SIZE,
) -> list[np.ndarray]:
    """An array for each of their features and targets, whatever the run's batch size is."""
    options = dataclasses.replace(plan.options, cache_bytes=0, service=None)
    plan = dataclasses.replace(plan, batch_size=_SAMPLE_BATCH_SIZE, options=options)
    dataset = call_input_fn(task, context, plan)
    if dataset is None:
        return []
    in_order = tf.data.Options()
    in_order.deterministic = True
    sample = untuned(dataset.unbatch().take(count).batch(count).with_options(in_order))
    return [np.asarray(values) for batch in sample for values in tf.nest.flatten(batch[:2])]


def for_host(task: Task, context: tf.distribute.InputContext, plan: Plan) -> tf.data.Dataset:
    """One host's batches, ready for its devices."""
    asked_context = ONLY_HOST if plan.shards_between_hosts else context
    asked_plan = dataclasses.replace(plan, start=0) if plan.skips_to_start else plan
    dataset = call_input_fn(task, asked_context, asked_plan, asked_context.input_pipeline_id)
    return pipeline.finish(dataset, context, plan)


def distribute(strategy: tf.distribute.Strategy, task: Task, plan: Plan) -> Any:
    plan = dataclasses.replace(plan, is_remote=reads_elsewhere(strategy))
    return strategy.distribute_datasets_from_function(lambda context: for_host(task, context, plan))


def on_one_host(task: Task, plan: Plan) -> tf.data.Dataset:
    return for_host(task, ONLY_HOST, plan)
