"""Evaluates in virtual batches, where the scores would otherwise depend on the hardware.

In evaluation a virtual batch is consecutive examples, as in Keras's `evaluate`. The last is short.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from data_io.pipeline import PADDING, Batch, Plan
from trainer.engine.evaluation.eval_step import EvalOutput
from trainer.engine.input.task_input import TaskInput
from trainer.model.network import Network
from trainer.model.trace_facts import trace_forward

EvalStep = Callable[[Batch], EvalOutput]


class Batching(NamedTuple):
    plan: Plan
    short_size: int | None = None  # That of the last batch, if its padding would change its scores.


def choose_batching(
    feed: TaskInput, network: Network, strategy: tf.distribute.Strategy
) -> Batching:
    size = network.virtual_batch_size
    if size is None:
        return Batching(feed.plan)
    plan = feed.plan_for_equal_bits() if network.is_bitwise else feed.plan
    in_virtual_batches = dataclasses.replace(plan, batch_size=size)
    if _scores_depend_on_the_batch(feed, network, strategy):
        return Batching(in_virtual_batches, feed.count_examples() % size or None)
    # A trace cannot show every path that a model with BatchNorm may take on other shapes.
    if network.is_bitwise or network.training_facts.has_batch_norm:
        return Batching(in_virtual_batches)
    return Batching(feed.plan)


def _scores_depend_on_the_batch(
    feed: TaskInput, network: Network, strategy: tf.distribute.Strategy
) -> bool:
    if network.training_facts.mixing_op:  # It may be in the losses, which evaluation has too.
        return True
    facts = network.inference_facts
    if network.adapter:
        facts = trace_forward(feed.task, network, feed.spec, strategy, training=False).facts
    return facts.looks_across_examples  # As in pix2pix, whose BatchNorm always uses the batch.


def with_short_batch(step: EvalStep, short_size: int | None) -> EvalStep:
    """Makes a step leave out the padding of the batch that has only `short_size` examples."""
    if short_size is None:
        return step

    def step_without_padding(batch: Batch) -> EvalOutput:
        output = step(tf.nest.map_structure(lambda rows: rows[:short_size], batch))
        # Repeats the last row, since both branches of the `cond` must have one shape.
        row_indexes = tf.minimum(tf.range(batch.tags.shape[0]), short_size - 1)
        padded = tf.nest.map_structure(lambda rows: tf.gather(rows, row_indexes), output)
        return padded._replace(tags=batch.tags)

    def step_on_any_batch(batch: Batch) -> EvalOutput:
        is_short = tf.math.count_nonzero(batch.tags != PADDING) == short_size
        return tf.cond(is_short, lambda: step_without_padding(batch), lambda: step(batch))

    return step_on_any_batch
