"""Forward, loss and backward for one microbatch on one replica.

A run chooses two things once: its `GradientMethod`, which is a tape or another library's own step,
and its `LossReduction`, which is per example or over the whole batch. Together they give the
microbatch's *contribution*. Summed over all microbatches and replicas, the contributions are the
gradients and metrics of the global batch.
"""

import abc
import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from data_io.pipeline import Batch
from data_io.virtual_batches import BatchLayout
from tasks.base import Task
from trainer.engine.loss_reduction import (
    GlobalBatchValues,
    LossReduction,
    PerExampleReduction,
    WholeBatchReduction,
)
from trainer.engine.optim.loss_scale import LossScale, scaled
from trainer.engine.spikes import example_flags
from trainer.engine.summation import Contribution, FixedPointSummation, Summands, Summation
from trainer.model import variables
from trainer.model.layers import batch_norm
from trainer.model.network import Network
from trainer.model.objectives import ResolvedObjective
from trainer.model.scores import Score, score_batch


@dataclasses.dataclass
class GradientMethod(abc.ABC):
    """How a run gets the gradients of a microbatch."""

    task: Task
    network: Network
    global_batch_size: int
    loss_scale: LossScale
    reduction: LossReduction
    summation: Summation
    layout: BatchLayout | None

    @abc.abstractmethod
    def compute_gradients(
        self,
        objectives: Sequence[ResolvedObjective],
        batch: Batch,
        global_values: GlobalBatchValues | None = None,
    ) -> Summands:
        """Returns the contribution of `batch`, ready to be added. Call it within `strategy.run`.

        Args:
            objectives: Those whose variables get a gradient.
            batch: This replica's microbatch.
            global_values: What the loss needs from the rest of the global batch. Leave it out if
                the replicas' microbatches together are the whole global batch.
        """

    @contextlib.contextmanager
    def training_on(self, batch: Batch) -> Iterator[None]:
        """Within it, random ops follow the batch's examples, and BatchNorm its virtual batches."""
        with (
            self.network.seeding(batch, training=True, global_batch_size=self.global_batch_size),
            batch_norm.virtual_batch_scope(batch.tags.shape[0], self.layout),
        ):
            yield

    def _contribution(
        self, batch: Batch, per_example: Any, gradients: dict[str, Any], metrics: dict[str, Score]
    ) -> Summands:
        batch_fraction = batch.tags.shape[0] / self.global_batch_size
        is_finite = self.reduction.is_finite(per_example)
        nonfinite = example_flags.encode(batch.tags, ~is_finite, self.global_batch_size)
        statistics = [each.read_value() * batch_fraction for each in self.summation.statistics]
        return self.summation.encode(Contribution(gradients, metrics, nonfinite, statistics))


class TapeGradients(GradientMethod):
    """Calls the model and the task's `losses` under a `tf.GradientTape`."""

    def compute_gradients(
        self,
        objectives: Sequence[ResolvedObjective],
        batch: Batch,
        global_values: GlobalBatchValues | None = None,
    ) -> Summands:
        network = self.network
        reduction = self.reduction
        loss_scale = self.loss_scale.factor()
        batch_fraction = batch.tags.shape[0] / self.global_batch_size

        with self.training_on(batch):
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

        metrics = {**scores.logged(), "loss": sum(terms.values(), model_loss)}
        return self._contribution(batch, per_example, gradients, metrics)


class AdapterGradients(GradientMethod):
    """Takes the gradients from another library's step, whose loss includes the model's own.

    That loss is a mean over the microbatch, or else the microbatch is one virtual batch. So it
    needs no `global_values`.
    """

    def compute_gradients(
        self,
        objectives: Sequence[ResolvedObjective],
        batch: Batch,
        global_values: GlobalBatchValues | None = None,
    ) -> Summands:
        network = self.network
        loss_scale = self.loss_scale.factor()
        batch_fraction = batch.tags.shape[0] / self.global_batch_size

        with self.training_on(batch):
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
        metrics = scores.logged() | scores.terms
        return self._contribution(batch, per_example, gradients, metrics)


def choose_gradient_method(
    task: Task,
    network: Network,
    global_batch_size: int,
    loss_scale: LossScale | None = None,
    layout: BatchLayout | None = None,
    microbatch_count: int = 1,
) -> GradientMethod:
    """Returns the method that suits the task.

    Without `loss_scale` the loss is not scaled, and without `layout` the model sees a microbatch
    as one batch.
    """
    loss_scale = loss_scale or LossScale()
    summation: Summation
    if layout is None:
        summation = Summation(network, global_batch_size, is_single_microbatch=True)
    elif network.is_bitwise:
        summation = FixedPointSummation(network, loss_scale, layout)
    else:
        is_single_microbatch = layout.replicas == microbatch_count == 1
        summation = Summation(network, global_batch_size, layout.copies, is_single_microbatch)

    method = AdapterGradients if network.adapter else TapeGradients
    reduction_class = WholeBatchReduction if network.has_whole_batch_loss else PerExampleReduction
    reduction = reduction_class(task, network, global_batch_size, summation)
    return method(task, network, global_batch_size, loss_scale, reduction, summation, layout)
