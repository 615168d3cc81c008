"""Takes one step apart, on a single replica: the loss of each example, and each gradient."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from data_io.pipeline import Batch
from trainer.cluster import replicas
from trainer.engine import steps
from trainer.engine.input.feeding import on_one_host
from trainer.engine.microbatches import Microbatches
from trainer.jobs.setup.assembly import Assembly
from trainer.model import scores
from trainer.model.randomness import seeded_ops
from trainer.model.scores import Score, WeightedSum

MODEL_LOSS = "model_loss"


class StepTotals(NamedTuple):
    loss: float
    gradient_norms: dict[str, float]  # By the variable's name, before any clipping.


class StepParts:
    """The step that comes next for an assembly. Each method leaves the variables as they were.

    Attributes:
        batch: The step's global batch.
        microbatches: Its parts, which hold whole virtual batches.
    """

    def __init__(self, assembly: Assembly, step: int) -> None:
        self.assembly = assembly
        self.method = assembly.gradient_method()
        batch_size = assembly.settings.global_batch_size
        plan = dataclasses.replace(assembly.plan(step - 1), batch_size=batch_size)
        self.batch: Batch = next(iter(on_one_host(assembly.task, plan)))
        count = assembly.microbatch_count
        self.microbatches = [replicas.nth_piece(self.batch, n, count) for n in range(count)]

    def totals(self) -> StepTotals:
        """Computes the gradients as the real step does. A frozen variable's norm is 0."""
        assembly = self.assembly
        state = assembly.state
        summation = self.method.summation
        microbatches = Microbatches(self.method, state.strategy, len(self.microbatches), xla=False)

        def run_step(batch: Batch) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
            losses = []
            norms = {}
            for objectives in state.network.update_groups:
                call = microbatches.prepare_gradient_call(objectives, lambda: batch)
                summands = call.function(*call.args)
                total = summation.decode(summands)
                losses.append(total.metrics["loss"])
                for objective in objectives:
                    for name in objective.variables:
                        is_frozen = state.updaters[objective.name].is_frozen(name)
                        norms[name] = tf.where(is_frozen, 0.0, self._norm(total.gradients[name]))
                if objectives is not state.network.update_groups[-1]:  # The next needs this update.
                    steps.train_step(state, objectives, lambda: summands, summation)  # noqa: B023
            return losses[0], norms

        with self.keeping_variables():
            loss, norms = tf.function(run_step, autograph=False)(self.batch)
        return StepTotals(
            float(loss), {name: float(norms[name]) for name in state.network.trainable}
        )

    def _norm(self, scaled_gradient: tf.Tensor) -> tf.Tensor:
        dense = tf.cast(tf.convert_to_tensor(scaled_gradient), tf.float32)
        return tf.norm(dense / self.assembly.state.loss_scale.factor())

    def example_losses(self) -> dict[str, np.ndarray]:
        """Returns each term with a value for each row of `batch`, whose mean is the step's term."""
        network = self.assembly.network
        pieces = self.microbatches
        norms_to_freeze = []
        if network.adapter:  # Its step gives one loss for a whole batch.
            size = self.batch.tags.shape[0]
            pieces = [replicas.nth_piece(self.batch, n, size) for n in range(size)]
            # A single example has no statistics. Frozen, BatchNorm uses its moving ones.
            norms_to_freeze = [norm for norm in network.batch_norms() if norm.trainable]
        forward = tf.function(self.forward, autograph=False)
        results = []
        for piece in pieces:
            with self.keeping_variables(), _frozen(norms_to_freeze):
                results.append(forward(piece))
        rows, terms = tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), *results)
        if network.has_whole_batch_loss:
            terms = tf.function(self.score_whole_batch, autograph=False)(rows) | terms
        return {name: _per_example(term) for name, term in terms.items()}

    def forward(self, batch: Batch) -> tuple[Any, dict[str, Score]]:
        """Returns the outputs that a whole-batch loss needs, and all other terms of the loss."""
        task, network = self.assembly.task, self.assembly.network
        size = batch.tags.shape[0]
        if network.adapter:
            with network.seeding(batch, True, self.method.global_batch_size):
                stepped = network.run_adapter_step(batch, training=True)
                return (), scores.score_batch(task, batch, stepped).terms

        with self.method.training_on(batch):
            outputs = network(batch.features, training=True)
            rows: Any = ()
            terms: dict[str, Score] = {}
            if network.has_whole_batch_loss:
                rows = network.outputs_as_rows(outputs, size)
            else:
                terms = scores.score_batch(task, batch, outputs).terms
            if network.training_facts.has_model_losses:
                model_losses = network.model_losses(True, self.method.global_batch_size)
                terms[MODEL_LOSS] = tf.broadcast_to(model_losses.total(), [size])
        return rows, terms

    def score_whole_batch(self, output_rows: Any) -> dict[str, Score]:
        """As in training, the loss gets the examples in the order of their tags."""
        network = self.assembly.network
        order = tf.argsort(self.batch.tags, stable=True)
        batch, rows = tf.nest.map_structure(
            lambda x: tf.gather(x, order), (self.batch, output_rows)
        )
        with network.seeding(batch, True, self.method.global_batch_size, seeded_ops.WHOLE_BATCH):
            terms = scores.score_batch(
                self.assembly.task, batch, network.outputs_from_rows(rows)
            ).terms
        return tf.nest.map_structure(lambda values: tf.gather(values, tf.argsort(order)), terms)

    @contextlib.contextmanager
    def keeping_variables(self) -> Iterator[None]:
        """Undoes what the block does to the state, such as to BatchNorm's statistics."""
        state = self.assembly.state
        before = [(variable, variable.read_value()) for variable in state.variables().values()]
        yield
        for variable, value in before:
            variable.assign(value)


@contextlib.contextmanager
def _frozen(layers: Sequence[Any]) -> Iterator[None]:
    for layer in layers:
        layer.trainable = False
    yield
    for layer in layers:
        layer.trainable = True


def _per_example(term: Score) -> np.ndarray:
    """An example with more weight, such as a longer text, has a greater part in a weighted term."""
    if not isinstance(term, WeightedSum):
        return np.asarray(term, float)
    return np.asarray(term.total, float) / (np.mean(term.weight, dtype=float) or np.inf)
