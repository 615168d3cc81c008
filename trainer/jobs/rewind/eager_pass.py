"""Runs a step's `preprocess`, model and losses without a graph, for a debugger to stop in."""

import contextlib
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from data_io.base.console import say
from data_io.schema import Field
from trainer.engine.input.task_input import has_preprocess
from trainer.jobs.rewind.step_parts import StepParts


def run(parts: StepParts, worst_rows: np.ndarray) -> None:
    """Goes through the examples and then through the microbatches, each time the worst first."""
    say(
        "Running the step eagerly. The model gets the step's own batch, weights and Dropout masks. "
        "Any other random op without a seed gives other numbers than it did."
    )
    _preprocess(parts, worst_rows)
    row = worst_rows[0] % parts.assembly.microbatch_size
    say(f"The worst example is row {row} of the first microbatch, counting from 0.")
    numbers = worst_rows // parts.assembly.microbatch_size
    outputs = {}
    for number in dict.fromkeys(numbers.tolist()):
        with _functions_run_eagerly(), parts.keeping_variables():
            outputs[number], _ = parts.forward(parts.microbatches[number])
    if parts.assembly.network.has_whole_batch_loss:
        in_order = [outputs[number] for number in sorted(outputs)]
        with _functions_run_eagerly():
            parts.score_whole_batch(tf.nest.map_structure(lambda *x: tf.concat(x, 0), *in_order))


def _preprocess(parts: StepParts, rows: np.ndarray) -> None:
    """Its results are dropped, since the batch holds those of the real pipeline."""
    assembly = parts.assembly
    task, source = assembly.task, assembly.training_input.source
    if source is None or assembly.order is None or not has_preprocess(task):
        return
    indexes = assembly.order.indexes(tf.gather(parts.batch.tags, rows)).numpy()
    examples = list(source.examples(indexes))
    for values, seed in zip(examples, tf.gather(parts.batch.seeds, rows), strict=True):
        example = {
            name: tf.constant(values[name], field.dtype)
            for name, field in source.schema.fields.items()
        }
        if task.vectorized:
            example = {
                name: _as_batch(example[name], source.schema.fields[name]) for name in example
            }
            seed = seed[None]
        with _functions_run_eagerly():
            task.preprocess(example, seed)


def _as_batch(value: tf.Tensor, field: Field) -> tf.Tensor | tf.RaggedTensor:
    return tf.RaggedTensor.from_tensor(value[None]) if None in field.shape else value[None]


@contextlib.contextmanager
def _functions_run_eagerly() -> Iterator[None]:
    """For any `tf.function` of the task's own."""
    were_eager = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(were_eager)
