"""Tries a new run's model on a few rows, to see that packing or buckets do not change its loss."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from data_io.base.errors import UserError
from data_io.order import example_seeds
from data_io.pipeline import Batch
from data_io.schema import Example
from data_io.sequences.options import SEGMENT_IDS, Packing, RowFormat
from data_io.sources.source import Source
from tasks.base import Task, row_format_of
from trainer.cluster.coordination import Cluster
from trainer.cluster.placement import on_devices
from trainer.engine.input import sequences
from trainer.internals import keras_layers
from trainer.model.network import Network
from trainer.model.scores import WeightedSum, score_batch

_ROWS_TRIED = 256
_CPU_TOLERANCE = 2e-5  # Relative to the loss.
_OTHER_TOLERANCE = 2e-2  # Accelerators shorten the products of float32 too.
# From a batch to each row's sum over its tokens, for each loss term or metric by name.
_Score = Callable[[Batch], dict[str, np.ndarray]]


def require_unchanged_loss(task: Task, network: Network, rows: Source, cluster: Cluster) -> None:
    """Raises UserError unless an example's loss ignores its neighbours in a row, and padding."""
    row_format = row_format_of(task)
    assert row_format
    if random_ops := network.inference_facts.random_ops:
        raise UserError(
            f"{type(task).__name__}'s model is random in inference ({random_ops[0].name}), so no "
            "trial can show that it leaves out padding and a row's other examples. Draw random "
            "numbers only if `training` is true."
        )
    is_exact = cluster.device == "CPU" and network.precision == "float32"
    tolerance = _CPU_TOLERANCE if is_exact else _OTHER_TOLERANCE
    is_packed = isinstance(row_format, Packing)
    score = _scorer(task, network, cluster, with_metrics=not is_packed)
    try_rows = _try_packed_rows if is_packed else _try_padded_rows
    try_rows(task, row_format, rows, score, tolerance)


def _try_packed_rows(
    task: Task, row_format: RowFormat, rows: Source, score: _Score, tolerance: float
) -> None:
    """Cuts a row that has a loss into two examples, and scores them in each order and apart."""
    for row in rows.examples(np.unique(np.linspace(0, len(rows) - 1, _ROWS_TRIED, dtype=int))):
        length = np.count_nonzero(row[SEGMENT_IDS])
        first, second = range(length // 2), range(length // 2, length)
        if not first:
            continue
        arrangements = [[first, second], [second, first], [first], [second]]
        batch = _batch_of(task, row_format, row, arrangements)
        together, apart = np.split(sum(score(batch).values(), np.zeros(len(arrangements))), 2)
        for loss in together:
            if abs(loss - apart.sum()) > tolerance * np.abs(apart).sum():
                raise UserError(
                    f"Two examples in one row have the loss {loss:.6g}, and {apart.sum():.6g} "
                    f"apart. {type(task).__name__}'s model must attend only within the same "
                    "`segment_ids`, and take its `positions` from the row. Its losses must be "
                    "tasks.Weighted, with no weight for padding."
                )
        if apart.any():
            return
    raise UserError(
        f"{type(task).__name__}.losses gave 0 for rows from all over the training data, so no "
        "trial can show that the model keeps a row's examples apart. Check the loss's weights, "
        "and leave out the examples that have nothing to learn."
    )


def _try_padded_rows(
    task: Task, row_format: RowFormat, rows: Source, score: _Score, tolerance: float
) -> None:
    """Scores an example of the median length with its padding and without."""
    lengths = sequences.row_lengths(rows)
    index = int(np.argpartition(lengths, len(lengths) // 2)[len(lengths) // 2])
    length = max(2, min(int(lengths[index]), row_format.length - 1))
    (row,) = rows.examples([index])
    batch = _batch_of(task, row_format, row, [[range(length)]] * 2)
    padded = score(batch)
    bare = score(sequences.trimmed(batch, sequences.spec_for_length(task, length)))
    for name in padded:
        if not np.allclose(padded[name], bare[name], tolerance, tolerance, equal_nan=True):
            raise UserError(
                f"An example's '{name}' is {padded[name][0]:.6g} with padding, and "
                f"{bare[name][0]:.6g} without. {type(task).__name__}'s model, losses and metrics "
                "must leave out the tokens whose `segment_ids` are 0."
            )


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


def _scorer(task: Task, network: Network, cluster: Cluster, with_metrics: bool) -> _Score:
    strategy = cluster.strategy

    def on_replica(batch: Batch) -> dict[str, tf.Tensor]:
        with network.seeding(batch, training=False):
            terms, metrics = score_batch(task, batch, network(batch.features, training=False))
        scores = metrics | terms if with_metrics else terms
        return {
            name: score.total if isinstance(score, WeightedSum) else score
            for name, score in scores.items()
        }

    def on_first_replica(batch: Batch) -> dict[str, tf.Tensor]:
        return strategy.experimental_local_results(strategy.run(on_replica, (batch,)))[0]

    score = on_devices(strategy, on_first_replica, autograph=False)
    return lambda batch: {name: values.numpy() for name, values in score(batch).items()}
