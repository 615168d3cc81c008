"""Examples a second, for a dataset and for a trainer."""

import time
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from data_io import pipeline
from trainer.engine.runners import Trainer

_CALLS = 8  # About this many make up a measurement, so that Python's overhead does not count.
_MANY_WINDOWS = 4


class Speed(NamedTuple):
    rate: float  # A second.
    cpu_seconds: float  # For each, summed over all cores.


def _measure(advance: Callable[[int], object], seconds: float) -> Speed:
    """`advance(n)` does n units of work. The first call, which traces, is not counted."""
    advance(1)
    done, count, started, cpu = 0, 1, time.monotonic(), time.process_time()
    while (elapsed := time.monotonic() - started) < seconds or done < 2:
        if done:
            count = max(1, min(4 * count, int(done / elapsed * seconds / _CALLS)))
        advance(count)
        done += count
    return Speed(done / elapsed, (time.process_time() - cpu) / done)


def of_dataset(dataset: tf.data.Dataset, examples_an_element: int, seconds: float) -> Speed:
    iterator = iter(dataset)

    @tf.function
    def drain(count: tf.Tensor) -> None:
        for _ in tf.range(count):
            next(iterator)

    speed = _measure(lambda count: drain(tf.constant(count)), seconds)
    return Speed(speed.rate * examples_an_element, speed.cpu_seconds / examples_an_element)


def of_trainer(trainer: Trainer, global_batch: int, seconds: float) -> float:
    def train(count: int) -> None:
        trainer.train(tf.constant(count))

    # While the first call traces, the input fills its buffers. Draining them is not its speed.
    _measure(train, seconds / 2)
    return _measure(train, seconds).rate * global_batch


def of_reading(plan: pipeline.Plan, seconds: float) -> float:
    """Reads arrive a window at a time, so this times whole ones, after the first has come."""
    assert plan.source is not None and plan.order is not None
    order, window = plan.order, plan.examples_a_request()
    if order.run_length > 1:
        # An epoch ends in records that are read one by one. In a small set, that part counts.
        window = order.window if order.size > _MANY_WINDOWS * order.window else order.size
    dataset = pipeline.read(pipeline.ONLY_HOST, plan).map(lambda tags, _: tf.size(tags))
    next(iterator := iter(dataset))  # Opening files and filling a cache happen once in a run.
    done, started = 0, time.monotonic()
    while (elapsed := time.monotonic() - started) < seconds or done < window:
        done += int(next(iterator))
    return max(window, done // window * window) / elapsed
