"""Computing the gradients and metrics of one global batch as a step would, and applying nothing."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from data_io.pipeline import Batch
from data_io.virtual_batches import rows_of
from trainer.cluster import replicas
from trainer.engine.microbatches import Microbatches
from trainer.engine.summation import Contribution
from trainer.jobs.setup.assembly import Assembly
from trainer.model import scores


class BatchGradients(NamedTuple):
    gradients: dict[str, np.ndarray]  # By the variables' names, before any clipping or decay.
    metrics: dict[str, float]  # The loss, its terms if there are several, and the metrics.


GradientFunction = Callable[[Batch], BatchGradients]


def gradient_function(assembly: Assembly) -> GradientFunction:
    """Returns a function that uses the assembly's replicas and microbatches.

    It takes a global batch, in the order in which a single replica would get it.
    """
    strategy = assembly.cluster.strategy
    state = assembly.state
    method = assembly.gradient_method()
    microbatches = Microbatches(method, strategy, assembly.microbatch_count, xla=False)

    @tf.function
    def summed_output(replica_batches: Batch) -> Contribution:
        call = microbatches.prepare_gradient_call(state.network.objectives, lambda: replica_batches)

        def replica_step(*args: Any) -> Contribution:
            summands = tf.nest.map_structure(tf.convert_to_tensor, call.function(*args))
            total = method.summation.decode(replicas.all_reduce_sum(summands))
            loss_scale = state.loss_scale.factor()
            unscaled = {name: gradient / loss_scale for name, gradient in total.gradients.items()}
            return total._replace(gradients=unscaled)

        return strategy.experimental_local_results(strategy.run(replica_step, call.args))[0]

    def compute(batch: Batch) -> BatchGradients:
        def replica_batch(context: Any) -> Batch:
            replica = context.replica_id_in_sync_group
            layout = assembly.layout
            if layout is None:
                return replicas.nth_piece(batch, replica, assembly.cluster.replicas)
            in_batch = layout.on_one_replica().offsets_of_replica(0)
            rows = rows_of(layout.offsets_of_replica(replica), in_batch)
            return tf.nest.map_structure(lambda values: tf.gather(values, rows), batch)

        output = summed_output(strategy.experimental_distribute_values_from_function(replica_batch))
        gradients = {name: gradient.numpy() for name, gradient in output.gradients.items()}
        metrics = scores.divide_by_weights(tf.nest.map_structure(float, output.metrics))
        return BatchGradients(gradients, metrics)

    return compute
