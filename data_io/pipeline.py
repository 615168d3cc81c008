"""One host's batches: its positions, the examples there, preprocessed and prefetched."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from data_io import user_datasets
from data_io.base import internals
from data_io.base.errors import UserError
from data_io.base.graphs import untuned
from data_io.base.parallel import core_count
from data_io.base.splits import TRAIN, VALIDATION
from data_io.images.native.availability import Permit, granting
from data_io.order import FULL_SHUFFLE_BYTES, Order, example_seeds
from data_io.sources.source import Example, InputOptions, Source

Preprocess = Callable[[Example, tf.Tensor | None], tuple[Any, Any]]
PADDING = -1
ONLY_HOST = tf.distribute.InputContext()
_MOST_PREFETCHED = 64
_REQUEST_BYTES = 1 << 30  # For one host. Over twice a window of the usual order.
_MOST_A_REQUEST = 1 << 18
_QUEUED = 32
_FOREVER = 1 << 62


class Batch(NamedTuple):
    features: Any
    targets: Any
    # The stream position in training and the example's number in evaluation, or PADDING.
    tags: tf.Tensor
    seeds: tf.Tensor  # For randomness inside the model.


class Augmentation(NamedTuple):
    """What surrounds `preprocess`, so that any random numbers of its own follow the seeds."""

    pinned: Callable[[tf.Tensor], contextlib.AbstractContextManager[Any]]
    one_at_a_time: bool  # Even if it is vectorized.


@dataclasses.dataclass(frozen=True)
class Plan:
    """What the trainer asks of `Task.input_fn`."""

    source: Source | None  # None when the task brings its own data.
    batch_size: int  # Of each element: one replica's microbatch.
    training: bool
    seed: int = 0
    start: int = 0  # Examples that the run has trained on, over all hosts.
    order: Order | None = None  # Set when training from a source.
    options: InputOptions = dataclasses.field(default_factory=InputOptions)
    stop: int | None = None  # The position at which the run ends. Nothing past it need be read.
    augmentation: Augmentation | None = None
    dataset: tf.data.Dataset | None = None  # The user's own, in place of a source.
    # Around work on a whole batch, given its seeds, so that its random numbers follow those.
    pinned_batch: Callable[[tf.Tensor], contextlib.AbstractContextManager[Any]] = (
        contextlib.nullcontext
    )
    is_remote: bool = False  # Whether other machines will run the input, as a pod's hosts do.
    split: str = VALIDATION  # 'train' in training. `evaluate --split` may ask for any.
    # What `finish` must do, since the task's `input_fn` does not.
    skips_to_start: bool = False
    shards_between_hosts: bool = False

    @classmethod
    def for_training(
        cls, source: Source | None, batch_size: int, *, seed: int, order: Order | None, **rest: Any
    ) -> "Plan":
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
        # A task that reads its own data may divide it into splits by the seed, as in training.
        seed = run_seed if source is None and rest.get("dataset") is None else 0
        return cls(source, batch_size, training=False, seed=seed, options=options, **rest)

    @property
    def has_fields(self) -> bool:
        """Whether there are examples for `preprocess`."""
        if self.dataset is None:
            return self.source is not None
        return bool(user_datasets.schema_of(self.dataset).fields)

    def examples_a_request(self, hosts: int = 1) -> int:
        """For one host, where the order has no strips."""
        source, options = self.source, self.options
        assert source is not None
        chunk = source.examples_a_request(options)
        # Such a set is shuffled in full, so only a whole epoch has neighbours to read together.
        is_small = source.joins_reads and source.fits_in(FULL_SHUFFLE_BYTES)
        if (
            not self.training
            or options.service
            or not is_small
            or source.fits_in(options.cache_bytes)
        ):
            return chunk
        return max(chunk, min(-(-len(source) // hosts), _MOST_A_REQUEST))

    @property
    def parallelism(self) -> int:
        """Examples in `preprocess` at once. With none queued, threads would sleep between two."""
        usual = tf.data.AUTOTUNE if self.permit is None else max(_QUEUED, 2 * core_count())
        return self.options.map_parallelism or usual

    @property
    def permit(self) -> Permit | None:
        """For the native kernel, which only this process has."""
        if self.is_remote or (self.training and self.options.service):
            return None
        source, budget = self.source, self.options.cache_bytes
        if not self.training or source is None or not source.fits_in(budget):
            return Permit()
        return Permit(memo_bytes=max(0, int(budget - len(source) * source.example_bytes)))


def batches(
    context: tf.distribute.InputContext, plan: Plan, preprocess: Preprocess, vectorized: bool
) -> tf.data.Dataset:
    """Endless full batches in training. In evaluation one pass, whose last batch may be short."""
    preprocess, permit = internals.with_autograph(preprocess), plan.permit

    def prepare(tags: tf.Tensor, seeds: tf.Tensor, example: Example) -> Batch:
        with (
            plan.augmentation.pinned(seeds) if plan.augmentation else contextlib.nullcontext(),
            granting(permit),
        ):
            features, targets = preprocess(example, seeds if plan.training else None)
        return Batch(features, targets, tags, seeds)

    dataset = read(context, plan)
    dataset = dataset.map(lambda tags, chunk: (tags, example_seeds(plan.seed, tags), chunk))
    if not plan.has_fields:
        dataset = dataset.map(lambda tags, seeds, pair: Batch(pair[0], pair[1], tags, seeds))
        return dataset.rebatch(plan.batch_size, drop_remainder=plan.training)
    if vectorized:
        if plan.augmentation and plan.augmentation.one_at_a_time:
            dataset = dataset.unbatch().batch(1)
        dataset = dataset.map(prepare).prefetch(1)
        return dataset.rebatch(plan.batch_size, drop_remainder=plan.training)
    dataset = dataset.prefetch(1).unbatch().map(prepare, plan.parallelism, deterministic=True)
    return dataset.batch(plan.batch_size, drop_remainder=plan.training)


def map_batches(
    dataset: tf.data.Dataset, plan: Plan, change: Callable[[Any, Any], tuple[Any, Any]]
) -> tf.data.Dataset:
    """For work such as mixup, from (features, targets) to the same. It repeats after a resume."""

    def changed(batch: Batch) -> Batch:
        with plan.pinned_batch(batch.seeds):
            features, targets = internals.with_autograph(change)(batch.features, batch.targets)
        return batch._replace(features=features, targets=targets)

    return dataset.map(changed, tf.data.AUTOTUNE, deterministic=True)


def read(context: tf.distribute.InputContext, plan: Plan) -> tf.data.Dataset:
    """This host's (tags, examples), in groups of any size."""
    source, options = plan.source, plan.options
    if plan.dataset is not None:
        return user_datasets.numbered(plan.dataset, context, plan.training, plan.start, plan.seed)
    if source is None:
        raise UserError("No data was given. Pass --data.")
    chunk = plan.examples_a_request(context.num_input_pipelines)
    if plan.order is None:
        requests = evaluation_requests(context, len(source), chunk)
    else:
        # Strips that were made long for a pod are read in pieces where that costs nothing.
        fitting = int(_REQUEST_BYTES // max(1.0, source.example_bytes))
        most = None if source.block_bytes(options) else fitting
        requests = training_requests(context, plan.order, plan.start, chunk, most)
        if plan.stop is not None and not options.service:  # A service may lose some on the way.
            requests = _before(requests, plan.stop)
    # One pass gains nothing from a cache, and a service deals out requests, not caches.
    if not plan.training or options.service:
        options = dataclasses.replace(options, cache_bytes=0)
    with granting(plan.permit):
        return untuned(source.read(requests, options))


def training_requests(
    context: tf.distribute.InputContext,
    order: Order,
    start: int,
    chunk: int,
    most: int | None = None,
) -> tf.data.Dataset:
    """(positions, indexes) for every n-th position from `start`, where n is the host count.

    A request holds `chunk` of them if the order has no strips, and never much more than `most`.
    """
    host, hosts = context.input_pipeline_id, context.num_input_pipelines
    # A request covers one window of the order, so that it holds whole strips.
    span, period = (order.window, order.size) if order.run_length > 1 else (chunk * hosts,) * 2
    if most is not None and order.run_length > 1:
        span = min(span, max(1, most * hosts // order.lanes) * order.lanes)
    spans_a_period = -(-period // span)

    def request(number: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        period_start = number // spans_a_period * period
        low = period_start + number % spans_a_period * span
        high = tf.minimum(low + span, period_start + period)
        low = tf.maximum(low, start)
        positions = tf.range(tf.minimum(low + (host - low) % hosts, high), high, hosts)
        return positions, order.indexes(positions)

    first = start // period * spans_a_period + start % period // span
    requests = tf.data.Dataset.range(first, _FOREVER).map(request)
    return requests.filter(lambda positions, _: tf.size(positions) > 0)


def _before(requests: tf.data.Dataset, stop: int) -> tf.data.Dataset:
    """Or a run would end by reading ahead, for nothing, as much as a small set's whole epoch."""
    due = requests.take_while(lambda positions, _: positions[0] < stop)
    return due.map(lambda *request: tuple(part[request[0] < stop] for part in request))


def evaluation_requests(
    context: tf.distribute.InputContext, size: int, chunk: int
) -> tf.data.Dataset:
    """(indexes, indexes) for this host's contiguous share, which may be empty."""
    host, hosts = context.input_pipeline_id, context.num_input_pipelines
    low, high = size * host // hosts, size * (host + 1) // hosts
    starts = tf.data.Dataset.range(low, high, chunk)
    return starts.map(lambda start: (tf.range(start, tf.minimum(start + chunk, high)),) * 2)


def finish(
    dataset: tf.data.Dataset, context: tf.distribute.InputContext, plan: Plan
) -> tf.data.Dataset:
    """Makes what `input_fn` returned fit for the device: endless, static shapes, prefetched."""
    if not isinstance(dataset.element_spec, Batch):
        dataset = _tagged(dataset, context, plan)
    elif plan.training and dataset.element_spec.tags.shape != [plan.batch_size]:
        dataset = dataset.rebatch(plan.batch_size, drop_remainder=True)  # A wrapper dropped some.
    if not plan.training:
        dataset = _padded(dataset, plan.batch_size)
    elif plan.options.service:
        policy = tf.data.experimental.service.ShardingPolicy.DYNAMIC
        dataset = dataset.apply(
            tf.data.experimental.service.distribute(policy, plan.options.service)
        )
    if plan.skips_to_start:
        dataset = dataset.skip(plan.start // context.num_input_pipelines // plan.batch_size)

    specs = tf.nest.flatten(dataset.element_spec)
    batch_bytes = sum((spec.shape.num_elements() or 0) * spec.dtype.size for spec in specs)
    budget = int(plan.options.prefetch_bytes)
    depth = max(1, min(_MOST_PREFETCHED, budget // max(1, batch_bytes)))
    options = tf.data.Options()
    options.deterministic = True
    options.autotune.ram_budget = 4 * budget
    options.experimental_optimization.inject_prefetch = False
    options.experimental_warm_start = True  # So that it starts while the step is being traced.
    # Unless it knows that the data never ends, tf.distribute has the workers vote at every step.
    endless = tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY)
    return dataset.apply(endless).prefetch(depth).with_options(options)


def _tagged(
    dataset: tf.data.Dataset, context: tf.distribute.InputContext, plan: Plan
) -> tf.data.Dataset:
    """A task's own (features, targets) batches, of any size, as `Batch`es of the planned size."""
    host, hosts = context.input_pipeline_id, context.num_input_pipelines
    first = 0 if plan.skips_to_start else plan.start
    if plan.training:
        dataset = dataset.repeat()
    if plan.shards_between_hosts and hosts > 1:
        dataset = dataset.unbatch().shard(hosts, host).batch(plan.batch_size, plan.training)
    else:
        dataset = dataset.rebatch(plan.batch_size, drop_remainder=plan.training)

    def tag(number: tf.Tensor, pair: tuple[Any, Any]) -> Batch:
        rows = tf.shape(tf.nest.flatten(pair)[0], tf.int64)[0]
        nth = number * plan.batch_size + tf.range(rows)
        tags = tf.ensure_shape(
            first + nth * hosts + host, [plan.batch_size if plan.training else None]
        )
        return Batch(*pair, tags, example_seeds(plan.seed, tags))

    return dataset.enumerate().map(tag)


def _padded(dataset: tf.data.Dataset, size: int) -> tf.data.Dataset:
    """Fills the last batch, then yields padding for ever: replicas must all take the same steps."""

    def fill(batch: Batch) -> Batch:
        count = tf.size(batch.tags)
        rows = tf.minimum(tf.range(size), count - 1)
        full = tf.nest.map_structure(lambda values: tf.gather(values, rows), batch)
        return full._replace(tags=tf.where(tf.range(size) < count, full.tags, PADDING))

    dataset = dataset.map(fill)
    blank = blank_batch(dataset.element_spec, size)
    return dataset.concatenate(tf.data.Dataset.from_tensors(blank).repeat())


def blank_batch(spec: Batch, size: int) -> Batch:
    zeros = tf.nest.map_structure(lambda s: tf.zeros([size, *s.shape[1:]], s.dtype), spec)
    return zeros._replace(tags=zeros.tags + PADDING)
