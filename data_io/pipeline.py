"""The input pipeline of one host: from positions in the training order to batches for the device.

1. `host_requests` lists which examples this host reads, for training or for one pass of evaluation.
2. `read` hands those requests to the `Source`, which fetches the examples.
3. `batches` gives each example to the task's `preprocess`, with a seed made from its position, and
   batches the results. This is what `Task.input_fn` returns by default.
4. `as_batches` gives what `input_fn` returned a static shape. `finish` declares it infinite, and
   prefetches it.

A *tag* travels with every example: its position in training, and its index in evaluation. Seeds are
made from the tags, and evaluation uses them to prove that it counted each example once.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from data_io import user_datasets
from data_io.base import internals
from data_io.base.errors import UserError
from data_io.base.graphs import without_autotuning
from data_io.base.optional import with_defaults
from data_io.base.parallel import core_count
from data_io.base.splits import TRAIN, VALIDATION
from data_io.host_requests import evaluation_requests, stop_at, training_requests
from data_io.images.native.availability import KernelOptions, use_native_kernel, with_kernel
from data_io.order import FULL_SHUFFLE_BYTES, Order, example_seeds
from data_io.schema import Example
from data_io.sources import sizes
from data_io.sources.options import InputOptions
from data_io.sources.protocols import Storage
from data_io.sources.source import Source
from data_io.virtual_batches import BatchLayout, rearrange

# From an example and its seed, which is None in evaluation, to (features, targets).
Preprocess = Callable[[Example, tf.Tensor | None], tuple[Any, Any]]
# From seeds to a context in which ordinary random ops follow those seeds.
SeedingScope = Callable[[tf.Tensor], contextlib.AbstractContextManager[Any]]

PADDING = -1  # The tag of a row that only fills up a batch.
ONLY_HOST = tf.distribute.InputContext()

_MAX_PREFETCHED_BATCHES = 64
_MAX_REQUEST_BYTES = 1 << 30  # For one host. This is over twice a window of the default order.
_MAX_REQUEST_EXAMPLES = 1 << 18
_MIN_QUEUED_EXAMPLES = 32


class Batch(NamedTuple):
    """One replica's microbatch, as the standard input yields it.

    Attributes:
        features: What the model is called with.
        targets: What the task's losses compare the model's outputs with.
        tags: An int64 for each row: the example's position in training, its index in evaluation,
            or `PADDING`.
        seeds: An int32 [rows, 2] seed for each row, for randomness inside the model.
    """

    features: Any
    targets: Any
    tags: tf.Tensor
    seeds: tf.Tensor


class Augmentation(NamedTuple):
    """How to call a `preprocess` that uses ordinary random ops, so that these follow the seeds."""

    seeding_scope: SeedingScope
    one_at_a_time: bool  # Whether even a vectorized `preprocess` must get batches of one example.


@dataclasses.dataclass(frozen=True)
class Plan:
    """What the trainer asks of `Task.input_fn`.

    An `input_fn` of your own needs only `split`, `training`, `batch_size`, `seed` and `start`.

    Attributes:
        source: The examples, or None if the task or `dataset` brings them.
        batch_size: The rows in each batch. If `input_fn` works on whole batches in training, this
            is the size of a virtual batch.
        training: Whether the batches are to be trained on.
        seed: The run's seed. It is 0 in evaluation, unless the task reads its own data.
        start: How many examples the run has trained on, over all hosts.
        order: The order to train in. It is set only for training on a source.
        options: How fast and in how much memory to read.
        stop: The position at which the run ends. Nothing past it need be read.
        augmentation: How to seed the random ops of `preprocess`, if it has any.
        dataset: The user's own tf.data.Dataset, in place of a source.
        batch_seeding_scope: Seeds the random ops of work on a whole batch, in `map_batches`.
        is_remote: Whether other machines will run the input, as the hosts of a TPU pod do.
        split: 'train', 'validation', or the name that `evaluate --split` asks for.
        layout: Which replica holds which example. None if any replica may hold any.
        skips_to_start: Whether Lockstep must skip to `start`, because `input_fn` does not.
        shards_between_hosts: Whether Lockstep must divide the examples between the hosts, because
            `input_fn` does not.
    """

    source: Source | None
    batch_size: int
    training: bool
    seed: int = 0
    start: int = 0
    order: Order | None = None
    options: InputOptions = dataclasses.field(default_factory=InputOptions)
    stop: int | None = None
    augmentation: Augmentation | None = None
    dataset: tf.data.Dataset | None = None
    batch_seeding_scope: SeedingScope = contextlib.nullcontext
    is_remote: bool = False
    split: str = VALIDATION
    layout: BatchLayout | None = None
    skips_to_start: bool = False
    shards_between_hosts: bool = False

    @classmethod
    def for_training(
        cls, source: Source | None, batch_size: int, *, seed: int, order: Order | None, **rest: Any
    ) -> "Plan":
        """Returns a plan to train by. `rest` are any other attributes."""
        return cls(source, batch_size, training=True, seed=seed, order=order, split=TRAIN, **rest)

    @classmethod
    def for_evaluation(
        cls,
        source: Source | None,
        batch_size: int,
        options: InputOptions,
        run_seed: int = 0,
        **rest: Any,
    ) -> "Plan":
        """Returns a plan for one pass over the data. `rest` are any other attributes."""
        # A task that reads its own data may divide it into splits by the seed, as in training.
        task_reads_data = source is None and rest.get("dataset") is None
        seed = run_seed if task_reads_data else 0
        return cls(source, batch_size, training=False, seed=seed, options=options, **rest)

    @property
    def has_fields(self) -> bool:
        """Whether there are examples for `preprocess`, and not finished (features, targets)."""
        if self.dataset is None:
            return self.source is not None
        return bool(user_datasets.schema_of(self.dataset).fields)

    def examples_per_request(self, hosts: int = 1) -> int:
        """Returns how many examples one host asks for at once, where the order has no strips."""
        source = self.source
        assert source is not None
        usual = sizes.examples_per_request(source, self.options)
        # A full shuffle scatters neighbours. Asked for a whole epoch, a source can merge reads.
        gains_from_whole_epochs = (
            self.training
            and not self.options.service
            and with_defaults(source, Storage).joins_reads
            and sizes.fits_in(source, FULL_SHUFFLE_BYTES)
            and not sizes.fits_in(source, self.options.cache_bytes)
        )
        if not gains_from_whole_epochs:
            return usual
        epoch_per_host = -(-len(source) // hosts)
        return max(usual, min(epoch_per_host, _MAX_REQUEST_EXAMPLES))

    @property
    def parallelism(self) -> int:
        """How many examples are in `preprocess` at once."""
        if self.options.map_parallelism:
            return self.options.map_parallelism
        if self.native_kernel_options is None:
            return tf.data.AUTOTUNE
        # More than the cores, since with none queued a thread would sleep between two examples.
        return max(_MIN_QUEUED_EXAMPLES, 2 * core_count())

    @property
    def native_kernel_options(self) -> KernelOptions | None:
        """How the native image kernel may be used, or None if the input runs in another process."""
        if self.is_remote or (self.training and self.options.service):
            return None
        source = self.source
        cache_bytes = self.options.cache_bytes
        if not self.training or source is None or not sizes.fits_in(source, cache_bytes):
            return KernelOptions()
        # What the cached records leave of the budget may hold decoded images.
        spare_bytes = int(cache_bytes - len(source) * source.example_bytes)
        return KernelOptions(decoded_cache_bytes=max(0, spare_bytes))


def read(context: tf.distribute.InputContext, plan: Plan) -> tf.data.Dataset:
    """Returns this host's (tags, examples), before `preprocess`, in chunks of any size.

    Raises:
        UserError: If the plan has neither a source nor a dataset.
    """
    if plan.dataset is not None:
        return user_datasets.tagged_examples(
            plan.dataset, context, plan.training, plan.start, plan.seed
        )
    if plan.source is None:
        raise UserError("No data was given. Pass --data.")
    requests = _requests(context, plan, plan.source)
    options = plan.options
    # One pass gains nothing from a cache. Nor does a service, where any worker may get a request.
    if not plan.training or options.service:
        options = dataclasses.replace(options, cache_bytes=0)
    with use_native_kernel(plan.native_kernel_options):
        return without_autotuning(plan.source.read(requests, options))


def _requests(context: tf.distribute.InputContext, plan: Plan, source: Source) -> tf.data.Dataset:
    chunk = plan.examples_per_request(context.num_input_pipelines)
    if plan.order is None:
        return evaluation_requests(context, len(source), chunk, plan.batch_size)
    # Requests are capped, unless the storage fetches whole blocks, which pieces would fetch twice.
    max_examples = None
    if not sizes.block_bytes(source, plan.options):
        max_examples = int(_MAX_REQUEST_BYTES // max(1.0, source.example_bytes))
    requests = training_requests(context, plan.order, plan.start, chunk, max_examples)
    return requests if plan.stop is None else stop_at(requests, plan.stop)


def batches(
    context: tf.distribute.InputContext, plan: Plan, preprocess: Preprocess, vectorized: bool
) -> tf.data.Dataset:
    """Reads, preprocesses and batches this host's examples. This is the standard `input_fn`.

    If `vectorized`, `preprocess` takes many examples at once.

    Returns:
        A dataset of `Batch`. In training all batches are full, and go on until `plan.stop`. In
        evaluation they make one pass, and the last may be short.
    """
    layout = plan.layout
    if layout is None or not layout.sorts_standard_input:
        return _in_order_of_position(context, plan, preprocess, vectorized)
    offsets = layout.offsets_of_shard(context)
    whole_steps = dataclasses.replace(plan, batch_size=len(offsets))
    steps = _in_order_of_position(context, whole_steps, preprocess, vectorized)
    return rearrange(steps, offsets, layout.sorted_by_virtual_batch(offsets), plan.batch_size)


def _in_order_of_position(
    context: tf.distribute.InputContext, plan: Plan, preprocess: Preprocess, vectorized: bool
) -> tf.data.Dataset:
    preprocess = with_kernel(internals.with_autograph(preprocess), plan.native_kernel_options)
    augmentation = plan.augmentation

    def prepare(tags: tf.Tensor, seeds: tf.Tensor, example: Example) -> Batch:
        seeding = augmentation.seeding_scope(seeds) if augmentation else contextlib.nullcontext()
        with seeding:
            features, targets = preprocess(example, seeds if plan.training else None)
        return Batch(features, targets, tags, seeds)

    dataset = read(context, plan)
    dataset = dataset.map(lambda tags, chunk: (tags, example_seeds(plan.seed, tags), chunk))
    if not plan.has_fields:  # The user's dataset already yields (features, targets).
        dataset = dataset.map(lambda tags, seeds, pair: Batch(pair[0], pair[1], tags, seeds))
        return dataset.rebatch(plan.batch_size, drop_remainder=plan.training)
    if vectorized:
        if augmentation and augmentation.one_at_a_time:
            dataset = dataset.unbatch().batch(1)
        dataset = dataset.map(prepare).prefetch(1)
        return dataset.rebatch(plan.batch_size, drop_remainder=plan.training)
    dataset = dataset.prefetch(1).unbatch().map(prepare, plan.parallelism, deterministic=True)
    return dataset.batch(plan.batch_size, drop_remainder=plan.training)


def map_batches(
    dataset: tf.data.Dataset, plan: Plan, change: Callable[[Any, Any], tuple[Any, Any]]
) -> tf.data.Dataset:
    """Applies work such as mixup to whole batches, so that it repeats exactly after a resume.

    `change` takes a `Batch`'s features and targets, and returns new ones. Its random ops follow the
    seeds.
    """

    def change_batch(batch: Batch) -> Batch:
        with plan.batch_seeding_scope(batch.seeds):
            features, targets = internals.with_autograph(change)(batch.features, batch.targets)
        return batch._replace(features=features, targets=targets)

    return dataset.map(change_batch, tf.data.AUTOTUNE, deterministic=True)


def as_batches(
    dataset: tf.data.Dataset, context: tf.distribute.InputContext, plan: Plan
) -> tf.data.Dataset:
    """Turns what `input_fn` returned into this host's `Batch`es of `plan.batch_size` rows.

    That is a dataset of `Batch`, or a task's own (features, targets) batches of any size. In
    evaluation, the last batch may be short.
    """
    if not isinstance(dataset.element_spec, Batch):
        dataset = _tag_own_batches(dataset, context, plan)
    elif plan.training and dataset.element_spec.tags.shape != [plan.batch_size]:
        dataset = dataset.rebatch(plan.batch_size, drop_remainder=True)
    if plan.skips_to_start:
        dataset = dataset.skip(plan.start // context.num_input_pipelines // plan.batch_size)
    return dataset


def finish(dataset: tf.data.Dataset, plan: Plan) -> tf.data.Dataset:
    """Makes a dataset of `Batch` fit for the device.

    Returns:
        A prefetched dataset that is declared infinite, though in training it may end at
        `plan.stop`. In evaluation, it is padded for ever.
    """
    if not plan.training:
        dataset = _pad_for_ever(dataset, plan.batch_size)
    return _prefetch(as_endless(dataset), int(plan.options.prefetch_bytes))


def as_endless(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Unless it knows that the data never ends, tf.distribute has workers vote at every step."""
    return dataset.apply(tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY))


def bytes_per_element(dataset: tf.data.Dataset) -> int:
    specs = tf.nest.flatten(dataset.element_spec)
    return max(1, sum(spec.dtype.size * (spec.shape.num_elements() or 0) for spec in specs))


def blank_batch(spec: Batch, size: int) -> Batch:
    """Returns a batch of `size` rows of zeros, all tagged as padding."""
    zeros = tf.nest.map_structure(lambda leaf: tf.zeros([size, *leaf.shape[1:]], leaf.dtype), spec)
    return zeros._replace(tags=zeros.tags + PADDING)


def _tag_own_batches(
    dataset: tf.data.Dataset, context: tf.distribute.InputContext, plan: Plan
) -> tf.data.Dataset:
    """Turns a task's own (features, targets) batches into `Batch`es of the planned size."""
    host = context.input_pipeline_id
    hosts = context.num_input_pipelines
    first_position = 0 if plan.skips_to_start else plan.start

    def tag(batch_number: tf.Tensor, pair: tuple[Any, Any]) -> Batch:
        row_count = tf.shape(tf.nest.flatten(pair)[0], tf.int64)[0]
        tags = batch_number * plan.batch_size + tf.range(row_count)
        if plan.training:
            tags = tf.ensure_shape(first_position + tags * hosts + host, [plan.batch_size])
        return Batch(*pair, tags, example_seeds(plan.seed, tags))

    if not plan.training:  # Hosts take whole batches, which are then the same for any number.
        return dataset.rebatch(plan.batch_size).enumerate().shard(hosts, host).map(tag)
    dataset = dataset.repeat()
    if plan.shards_between_hosts and hosts > 1:
        dataset = dataset.unbatch().shard(hosts, host).batch(plan.batch_size, drop_remainder=True)
    else:
        dataset = dataset.rebatch(plan.batch_size, drop_remainder=True)
    return dataset.enumerate().map(tag)


def _pad_for_ever(dataset: tf.data.Dataset, size: int) -> tf.data.Dataset:
    """Fills the last batch, then yields padding for ever: replicas must all take the same steps."""

    def fill(batch: Batch) -> Batch:
        count = tf.size(batch.tags)
        rows = tf.minimum(tf.range(size), count - 1)  # The last real row is repeated.
        full = tf.nest.map_structure(lambda values: tf.gather(values, rows), batch)
        return full._replace(tags=tf.where(tf.range(size) < count, full.tags, PADDING))

    def repeat_last_real(last: Batch, batch: Batch) -> tuple[Batch, Batch]:
        """Padding copies real examples, since some ops refuse zeros, as cuDNN does a mask."""
        is_blank = batch.tags[0] == PADDING
        batch = tf.cond(is_blank, lambda: last._replace(tags=batch.tags), lambda: batch)
        return batch, batch

    dataset = dataset.map(fill)
    blank = blank_batch(dataset.element_spec, size)
    padded = dataset.concatenate(tf.data.Dataset.from_tensors(blank).repeat())
    return padded.scan(blank, repeat_last_real)


def _prefetch(dataset: tf.data.Dataset, budget_bytes: int) -> tf.data.Dataset:
    """Prefetches as many batches as the budget holds, and sets the whole pipeline's options."""
    depth = max(1, min(_MAX_PREFETCHED_BATCHES, budget_bytes // bytes_per_element(dataset)))
    options = tf.data.Options()
    options.deterministic = True
    options.autotune.ram_budget = 4 * budget_bytes
    options.experimental_optimization.inject_prefetch = False
    options.experimental_warm_start = True  # The input starts while the step is being traced.
    return dataset.prefetch(depth).with_options(options)
