"""What each stage of the input costs an example."""

from typing import Any

import tensorflow as tf

from data_io import pipeline
from data_io.base.graphs import untuned
from data_io.images import decode
from data_io.schema import IMAGE
from trainer.jobs.diagnose import timing
from trainer.jobs.diagnose.bench import Bench

_TINY_SIDE = 16


def measure(bench: Bench, read_rate: float) -> list[dict[str, Any]]:
    """Wall time with all cores at work, so that a stage's rate is the most that it would allow."""
    brief, plan = bench.seconds / 2, bench.plan()
    one = tf.nest.map_structure(lambda values: values[0], next(iter(bench.batches(plan))))
    stacked = untuned(tf.data.Dataset.from_tensors(one).repeat().batch(plan.batch_size))
    vectorized = bench.parts.task.vectorized
    batch = 0 if vectorized else 1 / timing.of_dataset(stacked, plan.batch_size, brief / 3).rate
    assert bench.source is not None
    if bench.source.needs_python:
        parse, whole = 0.0, 1 / bench.input_alone(plan, 0.5).rate
    else:
        in_memory = bench.plan(bench.sample())
        parse, whole = (
            1 / timing.of_reading(in_memory, brief / 3),
            1 / bench.input_alone(in_memory, 0.5).rate,
        )
    preprocess, decoding = max(0.0, whole - parse - batch), 0.0
    if bench.has_encoded_images:
        # `preprocess` is opaque and may fuse the two. Decoding is what tiny images save, up to
        # the cost of decoding the real ones in full.
        tiny = 1 / bench.input_alone(bench.plan(bench.sample(_TINY_SIDE)), 0.5).rate
        encoded = pipeline.read(pipeline.ONLY_HOST, bench.plan(bench.sample())).unbatch()
        pixels = encoded.map(
            lambda _, example: tf.size(decode.decode(example[IMAGE])), tf.data.AUTOTUNE
        )
        in_full = 1 / timing.of_dataset(pixels, 1, brief).rate
        decoding = min(max(0.0, whole - tiny), in_full, preprocess)
    costs = {
        "read": 1 / read_rate,
        "parse": parse,
        "decode": decoding,
        "augment": preprocess - decoding,
        "batch": batch,
    }
    return [
        {
            "name": name,
            "milliseconds_per_example": 1000 * cost,
            "bottleneck": cost == max(costs.values()),
        }
        for name, cost in costs.items()
    ]
