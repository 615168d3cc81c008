"""Finds out what a task's `input_fn` yields. This is the one place that tells its two kinds apart.

`Batch`es come from the standard input, which the task may have wrapped. Each example in them
carries its tag, so all guarantees hold. Batches of (features, targets) are the task's own, and
carry no tags.
"""

import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from data_io import pipeline, user_datasets
from data_io.base import internals
from data_io.base.errors import UserError, abridged
from data_io.base.graphs import without_autotuning
from data_io.images import rendering
from data_io.pipeline import ONLY_HOST, Augmentation, Batch, Plan
from data_io.sources.source import Source
from tasks.base import Task, has_own_input, row_format_of
from trainer.engine.input.feeding import call_input_fn, on_one_host
from trainer.engine.input.sequences import open_rows_for
from trainer.model import graphs, tracing
from trainer.model.randomness import augmentation
from trainer.store.record import Features

_ORDER_PRESERVING_TRANSFORMATIONS = {
    *("Map", "ParallelMap", "Prefetch", "Options"),
    *("Batch", "ParallelBatch", "Unbatch", "Rebatch"),
}
_BATCHING = {"Batch", "ParallelBatch", "PaddedBatch", "Rebatch"}
_PASSING_ON = {"Prefetch", "Options", "Repeat", "Model"}
_IMAGE_DECODING_OPS = re.compile("Decode(AndCrop)?(Image|Jpeg|Png)")
_INEXACT_OPS = re.compile(
    r"Exp(m1)?|Log(1p|Softmax)?|Pow|R?[sS]qrt|A?(sin|cos|tan|Sin|Cos|Tan)[h2]?|Erf.*|Sigmoid|Soft.*"
    r"|Sum|Mean|Prod|.*MatMul.*|Einsum|.*Conv.*|.*FFT.*"
)
_SAMPLE_EXAMPLES = 32
_SAMPLE_BATCH_SIZE = 8
_LARGE_SAMPLE_EXAMPLES = 2048
_LARGE_SAMPLE_BYTES = 64 << 20
_MAX_FILES_TO_STAT = 10_000


@dataclasses.dataclass
class TaskInput:
    """A task's input for one plan. `inspect_input` makes one."""

    task: Task
    plan: Plan
    source: Source | None  # What the examples' tags refer to. None if they have no tags.
    element_spec: Any = None  # None if the batches are known to be just those of `preprocess`.
    preprocess_trace: augmentation.PreprocessTrace | None = None  # Only in training.
    reorders: bool = False  # Whether a wrapper of the standard input may drop or move examples.
    works_on_batches: bool = False  # Whether `input_fn` changes batches, and so may mix examples.

    @functools.cached_property
    def spec(self) -> Batch:
        """The spec of a batch of any size."""
        if self.element_spec is not None:
            return tracing.batch_spec(self.task, self.element_spec, batched=True)
        if self.preprocess_trace and not self.task.vectorized:
            pair = self.preprocess_trace.function.structured_outputs
            return tracing.batch_spec(self.task, pair, batched=False)
        return tracing.preprocessed_spec(self.task)

    @property
    def has_own_dataset(self) -> bool:
        """Whether `input_fn` gives (features, targets), and not the standard input's batches."""
        return not isinstance(self.element_spec, Batch | None)

    @property
    def keeps_order(self) -> bool:
        """Whether the examples come in the run's own order."""
        return self.source is not None and not self.reorders

    @property
    def unseeded_ops(self) -> Sequence[str]:
        """The types of the random ops in `preprocess` that follow no seed."""
        return self.preprocess_trace.unseeded_ops if self.preprocess_trace else []

    def describe_image_decoding(self, is_remote: bool) -> str | None:
        """Says whether the native kernel prepares the images, or why not. None without images."""
        if not self.preprocess_trace or self.has_own_dataset:
            return None
        function = self.preprocess_trace.function
        if rendering.can_use_kernel(function.graph):
            return rendering.describe_renderer(
                dataclasses.replace(self.plan, is_remote=is_remote).native_kernel_options
            )
        if any(_IMAGE_DECODING_OPS.match(name) for name in graphs.op_types(function)):
            reason = "the native kernel cannot do what `preprocess` does"
            return f"{rendering.GRAPH_RENDERER}, since {reason}"
        return None

    def origin_of_features(self) -> Features:
        """Whether the features are those of `preprocess`, which decides what an export takes."""
        if not self.plan.has_fields or self.has_own_dataset:
            return Features.OWN
        return Features.CHANGED if self._wrapper_changes_features() else Features.PREPROCESSED

    @functools.cached_property
    def first_examples(self) -> list[np.ndarray]:
        """An array for each of the features and targets of the first few examples."""
        return read_first_examples(self.task, self.plan)

    def plan_for_equal_bits(self) -> Plan:
        """The plan, changed so that no example's bits depend on those that are read with it.

        Some kernels round otherwise at the end of a vector, or sum by the shape of their input.
        """
        plan = self.plan
        if not (self.task.vectorized and plan.has_fields and has_preprocess(self.task)):
            return plan
        trace = self.preprocess_trace or augmentation.trace_randomness(self.task, training=False)
        if not any(map(_INEXACT_OPS.fullmatch, graphs.op_types(trace.function))):
            return plan
        scope = plan.augmentation.seeding_scope if plan.augmentation else contextlib.nullcontext
        return dataclasses.replace(plan, augmentation=Augmentation(scope, one_at_a_time=True))

    def count_examples(self) -> int:
        """The examples of an evaluation. A dataset that is not Lockstep's is read for that."""
        if self.source is not None:
            return len(self.source)
        dataset = call_input_fn(self.task, ONLY_HOST, self.plan)
        batches = pipeline.as_batches(dataset, ONLY_HOST, self.plan)
        return int(batches.reduce(0, lambda count, batch: count + tf.size(batch.tags)))

    def large_sample(self, context: tf.distribute.InputContext = ONLY_HOST) -> list[np.ndarray]:
        """Like `first_examples`, but of as many examples as are quick to read."""
        example_bytes = sum(values[0].nbytes for values in self.first_examples)
        affordable = _LARGE_SAMPLE_BYTES // max(1, example_bytes)
        count = int(np.clip(affordable, _SAMPLE_EXAMPLES, _LARGE_SAMPLE_EXAMPLES))
        return read_first_examples(self.task, self.plan, context, count)

    @functools.cached_property
    def is_deterministic(self) -> list[bool]:
        """For each array of `first_examples`, whether it is the same at a second reading."""
        second_reading = read_first_examples(self.task, self.plan)
        return list(map(are_equal, self.first_examples, second_reading))

    @functools.cached_property
    def file_stamps(self) -> list[tuple[int, int]]:
        """The sizes and times of the local files that the dataset lists, or of a sample of them."""
        dataset = call_input_fn(self.task, ONLY_HOST, self.plan)
        names = sorted(set(_listed_strings(dataset)))
        stride = 1 + len(names) // _MAX_FILES_TO_STAT
        stamps = []
        for name in names[::stride]:
            with contextlib.suppress(OSError, ValueError):  # It is not the name of a file.
                status = os.stat(name)
                stamps.append((status.st_size, status.st_mtime_ns))
        return stamps

    def _wrapper_changes_features(self) -> bool:
        """Compares the task's first batch with that of the standard input."""
        if self.element_spec is None:
            return False
        plan = _without_cache_or_service(self.plan)
        standard = pipeline.finish(Task.input_fn(self.task, ONLY_HOST, plan), plan)
        wrapped = on_one_host(self.task, plan)
        return not are_equal(next(iter(wrapped)).features, next(iter(standard)).features)


def inspect_input(task: Task, plan: Plan) -> TaskInput | None:
    """Describes the task's input for `plan`, or returns None if it has none.

    Raises:
        UserError: If `input_fn` gives neither the standard input's batches nor pairs.
    """
    if row_format_of(task) and plan.dataset is not None:
        raise UserError(
            f"{type(task).__name__}.sequences needs examples that can be read by number, which a "
            "tf.data.Dataset lacks. Give a path, a DataFrame or a dict of arrays."
        )
    plan = dataclasses.replace(plan, source=open_rows_for(task, plan.source))
    plan, preprocess_trace = _with_seeded_augmentation(task, plan)
    if plan.has_fields and not has_own_input(task):  # Building a dataset would only take time.
        return TaskInput(task, plan, plan.source, preprocess_trace=preprocess_trace)

    has_data = plan.source is not None or plan.dataset is not None
    reads_its_own_data = has_own_input(task) and not task.schema.fields
    if not has_data and not reads_its_own_data:  # The run was given data, but not this split.
        return None
    dataset = call_input_fn(task, ONLY_HOST, plan)
    if dataset is None:
        return None

    spec = getattr(dataset, "element_spec", None)
    if isinstance(spec, Batch):
        reorders = _may_reorder(dataset)
        is_changed = reorders or _works_on_batches(dataset)
        return TaskInput(task, plan, plan.source, spec, preprocess_trace, reorders, is_changed)
    if not isinstance(spec, tuple) or len(spec) != 2:
        raise UserError(
            f"{type(task).__name__}.input_fn must give (features, targets) batches, or wrap those "
            "of super().input_fn."
        )
    if not plan.training:
        user_datasets.require_an_end(dataset)
    # Lockstep shards evaluation, as the task's own shards could overlap or lose their last batches.
    plan = dataclasses.replace(plan, shards_between_hosts=not plan.training)
    return TaskInput(
        task, plan, None, spec, preprocess_trace, works_on_batches=_works_on_batches(dataset)
    )


def has_preprocess(task: Task) -> bool:
    """Whether the task implements `preprocess`."""
    return getattr(task.preprocess, "__func__", None) is not Task.preprocess


def require_repeatable_evaluation(task: Task) -> None:
    """Raises UserError if `preprocess` is random even when it is given no seed."""
    if not (task.schema.fields and has_preprocess(task)):
        return
    trace = augmentation.trace_randomness(task, training=False)
    if trace.is_random:
        names = [*trace.unseeded_ops, *(op.name for op in trace.random_ops if not op.is_seed)]
        raise UserError(
            f"{type(task).__name__}.preprocess draws random numbers in evaluation too "
            f"({abridged(names, 3)}), so no score could be repeated. Augment only if `seed is not "
            "None`."
        )


def read_first_examples(
    task: Task,
    plan: Plan,
    context: tf.distribute.InputContext = ONLY_HOST,
    count: int = _SAMPLE_EXAMPLES,
) -> list[np.ndarray]:
    """An array for each of the features and targets. The run's batch size makes no difference."""
    plan = dataclasses.replace(_without_cache_or_service(plan), batch_size=_SAMPLE_BATCH_SIZE)
    dataset = call_input_fn(task, context, plan)
    if dataset is None:
        return []
    in_order = tf.data.Options()
    in_order.deterministic = True
    sample = without_autotuning(dataset.unbatch().take(count).batch(count).with_options(in_order))
    return [np.asarray(values) for batch in sample for values in tf.nest.flatten(batch[:2])]


def are_equal(first: Any, second: Any) -> bool:
    """Whether two structures of arrays have the same bytes, so that NaN equals NaN."""

    def contents(structure: Any) -> list[bytes]:
        return [np.asarray(values).tobytes() for values in tf.nest.flatten(structure)]

    return contents(first) == contents(second)


def _with_seeded_augmentation(
    task: Task, plan: Plan
) -> tuple[Plan, augmentation.PreprocessTrace | None]:
    plan = dataclasses.replace(plan, batch_seeding_scope=augmentation.seeding_whole_batch)
    if not plan.training:
        return dataclasses.replace(plan, augmentation=augmentation.IN_EVALUATION), None
    if not (plan.has_fields and has_preprocess(task)):
        return plan, None
    trace = augmentation.trace_randomness(task, training=True)
    return dataclasses.replace(plan, augmentation=trace.augmentation(task.vectorized)), trace


def _without_cache_or_service(plan: Plan) -> Plan:
    options = dataclasses.replace(plan.options, cache_bytes=0, service=None)
    return dataclasses.replace(plan, options=options)


def _may_reorder(dataset: tf.data.Dataset) -> bool:
    """Whether any transformation after the standard input is more than a function of each batch."""
    inputs = list(filter(_comes_from_standard_input, internals.inputs_of(dataset)))
    if not inputs:
        return False
    transformation = internals.transformation_of(dataset)
    return transformation not in _ORDER_PRESERVING_TRANSFORMATIONS or _may_reorder(inputs[0])


def _works_on_batches(dataset: tf.data.Dataset) -> bool:
    """Whether more happens after the examples are first batched than to pass the batches on."""
    is_wrapper = isinstance(dataset.element_spec, Batch)
    transformations = [
        internals.transformation_of(ancestor)
        for ancestor in user_datasets.with_ancestors(dataset)
        if isinstance(ancestor.element_spec, Batch) or not is_wrapper
    ]
    last, *earlier = (name for name in transformations if name not in _PASSING_ON)
    return last not in _BATCHING or not _BATCHING.isdisjoint(earlier)


def _comes_from_standard_input(dataset: tf.data.Dataset) -> bool:
    ancestors = user_datasets.with_ancestors(dataset)
    return any(isinstance(ancestor.element_spec, Batch) for ancestor in ancestors)


def _listed_strings(dataset: tf.data.Dataset) -> Iterator[bytes]:
    """The strings that it was made from by `from_tensor_slices`, as `list_files` does."""
    for ancestor in user_datasets.with_ancestors(dataset):
        for tensor in internals.sliced_tensors_of(ancestor):
            if tensor.dtype == tf.string:
                yield from np.ravel(tensor.numpy())
