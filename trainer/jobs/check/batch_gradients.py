"""Computing the gradients and metrics of one global batch as a step would, and applying nothing."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from data_io.pipeline import Batch
from trainer.cluster import replicas
from trainer.engine.gradients import Contribution, choose_gradient_method
from trainer.engine.microbatches import Microbatches
from trainer.jobs.setup.assembly import Assembly
from trainer.model import scores


class BatchGradients(NamedTuple):
    gradients: dict[str, np.ndarray]  # By the variables' names, before any clipping or decay.
    metrics: dict[str, float]  # The loss, its terms if there are several, and the metrics.


GradientFunction = Callable[[Batch], BatchGradients]


def gradient_function(assembly: Assembly) -> GradientFunction:
    """Returns a function of a global batch that uses the assembly's replicas and microbatches."""
    strategy = assembly.cluster.strategy
    state = assembly.state
    settings = assembly.settings
    method = choose_gradient_method(
        assembly.task, state.network, settings.global_batch_size, state.loss_scale
    )
    microbatches = Microbatches(method, strategy, assembly.microbatch_count, settings.xla)

    @tf.function
    def summed_output(replica_batches: Batch) -> Contribution:
        call = microbatches.prepare_gradient_call(state.network.objectives, lambda: replica_batches)

        def replica_step(*args: Any) -> Contribution:
            output = tf.nest.map_structure(tf.convert_to_tensor, call.function(*args))
            gradients, metrics = replicas.all_reduce_sum(output)
            loss_scale = state.loss_scale.factor()
            unscaled = {name: gradient / loss_scale for name, gradient in gradients.items()}
            return Contribution(unscaled, metrics)

        return strategy.experimental_local_results(strategy.run(replica_step, call.args))[0]

    def compute(batch: Batch) -> BatchGradients:
        def replica_batch(context: Any) -> Batch:
            replica = context.replica_id_in_sync_group
            return replicas.nth_piece(batch, replica, assembly.cluster.replicas)

        output = summed_output(strategy.experimental_distribute_values_from_function(replica_batch))
        gradients = {name: gradient.numpy() for name, gradient in output.gradients.items()}
        metrics = scores.divide_by_weights(tf.nest.map_structure(float, output.metrics))
        return BatchGradients(gradients, metrics)

    return compute
