"""Measures what it costs to see each step's loss, on a model whose steps are as short as any."""

from collections.abc import Sequence
from unittest import mock

import tensorflow as tf

from benchmarks.harness import compare
from benchmarks.virtual_batches import steps_in_memory
from benchmarks.workspace import Workspace
from trainer.engine.spikes import example_flags
from trainer.engine.step_table import StepTable
from trainer.engine.steps import StepResult
from trainer.model import scores

_STEPS_PER_TURN = 200


def spikes(workspace: Workspace) -> None:
    """Compares `arrays.gin` with a loop that only adds up its metrics, and with one that skips."""
    data = str(workspace.data / "tables" / "diamonds.csv")
    bindings = ["GLOBAL_BATCH_SIZE = 256", "OUTPUTS = ['price']"]
    total = tf.Variable(0.0)

    def add_up(table: StepTable, results: Sequence[StepResult]) -> None:
        total.assign_add(
            tf.reduce_sum(scores.pack((results[0].metrics, results[0].trainer_metrics)))
        )

    def no_flags(positions: tf.Tensor, is_member: tf.Tensor, batch_size: int) -> tf.Tensor:
        return tf.zeros([example_flags.float_count(batch_size)])

    with (
        mock.patch.object(StepTable, "append", add_up),
        mock.patch.object(example_flags, "encode", no_flags),
    ):
        only_sums = steps_in_memory("arrays.gin", data, bindings, _STEPS_PER_TURN)
        only_sums()  # This traces it.
    skipping = [*bindings, "Settings.skip_steps_over = 1e30"]
    contenders = {
        "only sums": only_sums,
        "Lockstep": steps_in_memory("arrays.gin", data, bindings, _STEPS_PER_TURN),
        "skip_steps_over": steps_in_memory("arrays.gin", data, skipping, _STEPS_PER_TURN),
    }
    ratios = [("Lockstep", "only sums"), ("skip_steps_over", "Lockstep")]
    compare("Seeing every step", contenders, ratios, workspace.rounds)
