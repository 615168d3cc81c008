"""What each stage of the input pipeline costs for each example.

Costs are seconds of wall time with all cores at work, so the inverse of a stage's cost is the
highest rate that it would allow.
"""

from typing import Any

import tensorflow as tf

from data_io import pipeline
from data_io.base.graphs import without_autotuning
from data_io.images import decode
from data_io.schema import IMAGE
from trainer.jobs.diagnose import timing
from trainer.jobs.diagnose.bench import Bench

_TINY_SIDE = 16
# How long measurements take, as fractions of the bench's `seconds`.
_BRIEF = 1 / 2
_VERY_BRIEF = 1 / 6


def measure_stages(bench: Bench, storage_rate: float) -> list[dict[str, Any]]:
    """Returns the `stages` of a diagnosis: each one's name and cost, and whether it is slowest."""
    assert bench.source is not None
    batching = _batching_cost(bench)
    if bench.source.needs_python:
        parsing = 0.0
        total = _pipeline_cost(bench, bench.plan())
    else:
        in_memory = bench.plan(bench.sample())
        parsing = 1 / timing.reading_rate(in_memory, bench.seconds * _VERY_BRIEF)
        total = _pipeline_cost(bench, in_memory)
    preprocessing = max(0.0, total - parsing - batching)
    decoding = min(_decoding_cost(bench, total), preprocessing) if bench.has_encoded_images else 0.0

    costs = {
        "read": 1 / storage_rate,
        "parse": parsing,
        "decode": decoding,
        "augment": preprocessing - decoding,
        "batch": batching,
    }
    highest = max(costs.values())
    return [
        {"name": name, "milliseconds_per_example": 1000 * cost, "bottleneck": cost == highest}
        for name, cost in costs.items()
    ]


def _pipeline_cost(bench: Bench, plan: pipeline.Plan) -> float:
    return 1 / bench.input_speed(plan, _BRIEF).rate


def _batching_cost(bench: Bench) -> float:
    if bench.assembly.task.vectorized:  # Its `preprocess` gets and gives whole batches.
        return 0
    plan = bench.plan()
    example = tf.nest.map_structure(lambda values: values[0], next(iter(bench.batches(plan))))
    batches = without_autotuning(
        tf.data.Dataset.from_tensors(example).repeat().batch(plan.batch_size)
    )
    return 1 / timing.dataset_speed(batches, plan.batch_size, bench.seconds * _VERY_BRIEF).rate


def _decoding_cost(bench: Bench, total_cost: float) -> float:
    """Estimates the cost of decoding, which an opaque `preprocess` may fuse with augmentation.

    It is what tiny images save, up to the cost of decoding the real ones in full.
    """
    cost_with_tiny_images = _pipeline_cost(bench, bench.plan(bench.sample(_TINY_SIDE)))
    encoded = pipeline.read(pipeline.ONLY_HOST, bench.plan(bench.sample())).unbatch()
    decoded = encoded.map(
        lambda _, example: tf.size(decode.decode(example[IMAGE])), tf.data.AUTOTUNE
    )
    full_decoding_cost = 1 / timing.dataset_speed(decoded, 1, bench.seconds * _BRIEF).rate
    return min(max(0.0, total_cost - cost_with_tiny_images), full_decoding_cost)
