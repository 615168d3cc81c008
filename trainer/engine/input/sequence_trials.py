"""Tries a new run's model on a few rows, to see that packing or buckets do not change its loss."""

import numpy as np
import tensorflow as tf

from data_io.base.errors import UserError
from data_io.order import example_seeds
from data_io.pipeline import Batch
from data_io.schema import Example
from data_io.sequences.options import Packing, RowFormat
from data_io.sources.source import Source
from tasks.base import Task, row_format_of
from trainer.cluster.coordination import Cluster
from trainer.cluster.placement import on_devices
from trainer.engine.input import sequences
from trainer.internals import keras_layers
from trainer.model.network import Network
from trainer.model.scores import WeightedSum, score_batch

_CPU_TOLERANCE = 2e-5  # Relative to the loss.
_OTHER_TOLERANCE = 2e-2  # Accelerators shorten the products of float32 too.


def require_unchanged_loss(task: Task, network: Network, rows: Source, cluster: Cluster) -> None:
    """Raises UserError if an example's loss depends on its neighbours in a row, or on padding."""
    row_format = row_format_of(task)
    lengths = sequences.row_lengths(rows)
    if row_format is None or lengths.max() < 2:
        return
    (row,) = rows.examples([int(lengths.argmax())])
    length = min(int(lengths.max()), max(2, row_format.length // 2))
    whole = range(length)
    name = type(task).__name__

    if isinstance(row_format, Packing):
        first, second = whole[: length // 2], whole[length // 2 :]
        batch = _batch_of(task, row_format, row, [[first, second], [first], [second]])
        expected, *apart = _losses(task, network, cluster, batch)
        actual = sum(apart)
        problem = (
            f"Two examples in one row have the loss {expected:.6g}, and {actual:.6g} apart. "
            f"{name}'s model must attend only within the same `segment_ids`, and take its "
            "`positions` from the row. Its losses must be tasks.Weighted, with none for padding."
        )
    else:
        batch = _batch_of(task, row_format, row, [[whole], [whole]])
        short_batch = sequences.trimmed(batch, sequences.spec_for_length(task, length))
        expected, actual = (_losses(task, network, cluster, x)[0] for x in (batch, short_batch))
        problem = (
            f"An example has the loss {expected:.6g} with padding, and {actual:.6g} without. "
            f"{name}'s model and its losses must leave out the tokens whose `segment_ids` are 0."
        )

    is_exact = cluster.device == "CPU" and network.precision == "float32"
    if abs(actual - expected) > abs(expected) * (_CPU_TOLERANCE if is_exact else _OTHER_TOLERANCE):
        raise UserError(problem)


def _batch_of(
    task: Task, row_format: RowFormat, row: Example, segments_by_row: list[list[range]]
) -> Batch:
    """Preprocesses rows whose segments are those ranges of one row's tokens."""
    count = len(segments_by_row)
    places = tf.ragged.constant([[n for each in x for n in each] for x in segments_by_row])
    tokens = {name: tf.gather(row[name], places) for name in row_format.token_dtypes(task.schema)}
    segment_lengths = tf.ragged.constant([list(map(len, x)) for x in segments_by_row], tf.int64)
    rows = row_format.pad(task.schema, tokens, segment_lengths)
    for name, field in row_format.other_fields(task.schema).items():
        make = tf.ragged.constant if None in field.shape else tf.constant
        rows[name] = make([np.asarray(row[name], object).tolist()] * count, field.dtype)

    with keras_layers.in_inference():
        if task.vectorized:
            pair = task.preprocess(rows, None)
        else:
            each_row = ({name: values[n] for name, values in rows.items()} for n in range(count))
            pairs = [task.preprocess(each, None) for each in each_row]
            pair = tf.nest.map_structure(lambda *values: tf.stack(values), *pairs)
    tags = tf.range(count, dtype=tf.int64)
    return Batch(pair[0], pair[1], tags, example_seeds(0, tf.zeros_like(tags)))


def _losses(task: Task, network: Network, cluster: Cluster, batch: Batch) -> list[float]:
    """Each row's sum over its loss terms and its tokens, in inference."""

    def on_replica(batch: Batch) -> tf.Tensor:
        with network.seeding(batch, training=False):
            terms = score_batch(task, batch, network(batch.features, training=False)).terms.values()
        return tf.add_n([term.total if isinstance(term, WeightedSum) else term for term in terms])

    def on_first_replica(batch: Batch) -> tf.Tensor:
        strategy = cluster.strategy
        return strategy.experimental_local_results(strategy.run(on_replica, (batch,)))[0]

    if network.inference_facts.random_ops:  # Such a model's loss differs from row to row anyway.
        return [0.0] * len(batch.tags)
    return on_devices(cluster.strategy, on_first_replica, autograph=False)(batch).numpy().tolist()
