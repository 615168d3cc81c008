"""Forward, loss and backward for one microbatch on one replica.

A run chooses two things once: its `GradientMethod`, which is a tape or another library's own step,
and its `LossReduction`, which is per example or over the whole batch. Together they give the
microbatch's *contribution*. Summed over all microbatches and replicas, the contributions are the
gradients and metrics of the global batch.
"""

import abc
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from data_io.pipeline import Batch
from tasks.base import Task
from trainer.engine.loss_reduction import (
    GlobalBatchValues,
    LossReduction,
    PerExampleReduction,
    WholeBatchReduction,
)
from trainer.engine.optim.loss_scale import LossScale, scaled
from trainer.model import variables
from trainer.model.network import Network
from trainer.model.objectives import ResolvedObjective
from trainer.model.scores import Score, score_batch


class Contribution(NamedTuple):
    """A microbatch's contribution to the global batch's gradients and metrics."""

    gradients: dict[str, tf.Tensor]  # By the variable's name. Multiplied by the loss scale.
    metrics: dict[str, Score]  # With the structure of `ModelInfo.training_metrics`.


@dataclasses.dataclass
class GradientMethod(abc.ABC):
    """How a run gets the gradients of a microbatch."""

    task: Task
    network: Network
    global_batch_size: int
    loss_scale: LossScale
    reduction: LossReduction

    @abc.abstractmethod
    def compute_gradients(
        self,
        objectives: Sequence[ResolvedObjective],
        batch: Batch,
        global_values: GlobalBatchValues | None = None,
    ) -> Contribution:
        """Returns the contribution of `batch`. Call it within `strategy.run`.

        Args:
            objectives: Those whose variables get a gradient.
            batch: This replica's microbatch.
            global_values: What the loss needs from the rest of the global batch. Leave it out if
                the replicas' microbatches together are the whole global batch.
        """


class TapeGradients(GradientMethod):
    """Calls the model and the task's `losses` under a `tf.GradientTape`."""

    def compute_gradients(
        self,
        objectives: Sequence[ResolvedObjective],
        batch: Batch,
        global_values: GlobalBatchValues | None = None,
    ) -> Contribution:
        network = self.network
        reduction = self.reduction
        loss_scale = self.loss_scale.factor()
        batch_fraction = batch.tags.shape[0] / self.global_batch_size

        with network.seeding(batch, training=True, global_batch_size=self.global_batch_size):
            with tf.GradientTape(persistent=len(objectives) > 1) as tape:
                # Forward.
                outputs = network(batch.features, training=True)

                # Loss.
                per_example = reduction.per_example(self.task, batch, outputs)
                if global_values is None:
                    with tape.stop_recording():
                        exchanged = reduction.values_to_exchange(per_example)
                        global_values = reduction.exchange(batch, exchanged)
                scores = reduction.contribution(per_example, global_values, batch_fraction)
                model_losses = network.model_losses(True, self.global_batch_size)
                model_loss = tf.reduce_mean(model_losses.total()) * batch_fraction
                terms: dict[str, tf.Tensor] = scores.terms
                losses = [
                    sum((terms[name] for name in objective.terms), model_loss) * loss_scale
                    for objective in objectives
                ]

            # Backward.
            gradients: dict[str, tf.Tensor] = {}
            for objective, loss in zip(objectives, losses, strict=True):
                weights = [network.trainable[name] for name in objective.variables]
                computed = tape.gradient(loss, weights, unconnected_gradients="zero")
                gradients.update(zip(objective.variables, computed, strict=True))

        return Contribution(gradients, {**scores.logged(), "loss": sum(terms.values(), model_loss)})


class AdapterGradients(GradientMethod):
    """Takes the gradients from another library's step, whose loss includes the model's own.

    That loss is a plain mean over the microbatch, so it needs no `global_values`.
    """

    def compute_gradients(
        self,
        objectives: Sequence[ResolvedObjective],
        batch: Batch,
        global_values: GlobalBatchValues | None = None,
    ) -> Contribution:
        network = self.network
        loss_scale = self.loss_scale.factor()
        batch_fraction = batch.tags.shape[0] / self.global_batch_size

        with network.seeding(batch, training=True, global_batch_size=self.global_batch_size):
            stepped = network.run_adapter_step(batch, training=True, loss_scale=loss_scale)
            per_example = score_batch(self.task, batch, stepped)
            scores = self.reduction.contribution(per_example, GlobalBatchValues(), batch_fraction)

        by_identity = {variables.identity(weight): value for value, weight in stepped.gradients}
        gradients = {
            name: by_identity[variables.identity(network.trainable[name])]
            for objective in objectives
            for name in objective.variables
        }
        factor = batch_fraction * loss_scale
        if tf.is_tensor(factor) or factor != 1:
            gradients = {name: scaled(gradient, factor) for name, gradient in gradients.items()}
        return Contribution(gradients, scores.logged() | scores.terms)


def choose_gradient_method(
    task: Task, network: Network, global_batch_size: int, loss_scale: LossScale | None = None
) -> GradientMethod:
    """Returns the method that suits the task. Without `loss_scale`, the loss is not scaled."""
    method = AdapterGradients if network.adapter else TapeGradients
    reduction = WholeBatchReduction if network.has_whole_batch_loss else PerExampleReduction
    return method(
        task,
        network,
        global_batch_size,
        loss_scale or LossScale(),
        reduction(task, network, global_batch_size),
    )
