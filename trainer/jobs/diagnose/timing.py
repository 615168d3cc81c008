"""Measuring examples per second: of a dataset, of a trainer, and of reading from storage."""

import time
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from data_io import pipeline
from trainer.engine.runners import Trainer

# About this many calls make up a measurement, so that Python's overhead does not count.
_CALLS_PER_MEASUREMENT = 8
_MAX_GROWTH_PER_CALL = 4
_WINDOWS_IN_A_SMALL_SET = 4


class Speed(NamedTuple):
    rate: float  # Items per second.
    cpu_seconds: float  # For each item, summed over all cores.


def _measure(advance: Callable[[int], object], seconds: float) -> Speed:
    """Times `advance(n)`, which handles n items. Its first call traces, and is not counted."""
    advance(1)
    done = 0
    per_call = 1
    started_at = time.monotonic()
    cpu_at_start = time.process_time()
    while (elapsed := time.monotonic() - started_at) < seconds or done < 2:
        if done:
            ideal_per_call = int(done / elapsed * seconds / _CALLS_PER_MEASUREMENT)
            per_call = max(1, min(_MAX_GROWTH_PER_CALL * per_call, ideal_per_call))
        advance(per_call)
        done += per_call
    return Speed(done / elapsed, (time.process_time() - cpu_at_start) / done)


def dataset_speed(dataset: tf.data.Dataset, examples_per_element: int, seconds: float) -> Speed:
    """How fast `dataset` gives examples when nothing is done with them."""
    iterator = iter(dataset)

    @tf.function
    def drain(count: tf.Tensor) -> None:
        for _ in tf.range(count):
            next(iterator)

    speed = _measure(lambda count: drain(tf.constant(count)), seconds)
    return Speed(speed.rate * examples_per_element, speed.cpu_seconds / examples_per_element)


def training_rate(trainer: Trainer, global_batch_size: int, seconds: float) -> float:
    """How many examples per second `trainer` trains on."""

    def train(step_count: int) -> None:
        trainer.train(tf.constant(step_count))

    # While the first call traces, the input fills its buffers. Draining them is not its speed.
    _measure(train, seconds / 2)
    return _measure(train, seconds).rate * global_batch_size


def reading_rate(plan: pipeline.Plan, seconds: float) -> float:
    """How many examples per second the plan reads, without preprocessing them.

    Reads arrive a window at a time, so this times whole windows, after the first has come.
    """
    assert plan.source is not None and plan.order is not None
    order = plan.order
    window = plan.examples_per_request()
    if order.run_length > 1:
        # An epoch ends in records that are read one by one. In a small set, that part counts.
        is_small = order.size <= _WINDOWS_IN_A_SMALL_SET * order.window
        window = order.size if is_small else order.window

    counts = iter(pipeline.read(pipeline.ONLY_HOST, plan).map(lambda tags, _: tf.size(tags)))
    next(counts)  # Opening files and filling a cache happen only once in a run.
    done = 0
    started_at = time.monotonic()
    while (elapsed := time.monotonic() - started_at) < seconds or done < window:
        done += int(next(counts))
    return max(window, done // window * window) / elapsed
