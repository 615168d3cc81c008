"""Takes one step apart, on a single replica: the loss of each example, and each gradient."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from data_io.base.console import say
from data_io.pipeline import Batch
from trainer.cluster import replicas
from trainer.engine import steps
from trainer.engine.input.feeding import on_one_host
from trainer.engine.microbatches import Microbatches
from trainer.jobs.setup.assembly import Assembly
from trainer.model import scores
from trainer.model.network import evaluation_facts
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
        pieces = self._rows_to_run_together()
        forward = tf.function(self.forward, autograph=False)
        results = []
        for piece in pieces:
            with self.keeping_variables():
                results.append(forward(_take_rows(self.batch, piece)))
        joined = tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), *results)
        rows, terms = _take_rows(joined, np.argsort(pieces.ravel()))
        if network.has_whole_batch_loss:
            terms = tf.function(self.score_whole_batch, autograph=False)(rows) | terms
        return {name: _per_example(term) for name, term in terms.items()}

    def _rows_to_run_together(self) -> np.ndarray:
        """Returns [pieces, rows]. An adapter's step gives one loss for all the rows of a piece."""
        assembly = self.assembly
        network = assembly.network
        tags = self.batch.tags.numpy()
        rows = np.arange(len(tags))
        if not network.adapter:
            return rows.reshape(len(self.microbatches), -1)
        spec = assembly.training_input.spec
        facts = evaluation_facts(assembly.task, network, spec, assembly.state.strategy)
        if not facts.has_batch_norm:
            return rows[:, None]
        say(
            "The model's BatchNorm uses the batch's statistics even in inference, so no example "
            "can be run alone. Each is shown with the loss of its virtual batch."
        )
        count = len(tags) // (network.virtual_batch_size or assembly.microbatch_size)
        return np.argsort(tags % count, kind="stable").reshape(count, -1)

    def forward(self, batch: Batch) -> tuple[Any, dict[str, Score]]:
        """Returns the outputs that a whole-batch loss needs, and all other terms of the loss."""
        task, network = self.assembly.task, self.assembly.network
        size = batch.tags.shape[0]
        if network.adapter:
            # BatchNorm can learn nothing from a single example, and must use its statistics.
            training = not network.training_facts.looks_across_examples
            with network.seeding(batch, training, self.method.global_batch_size):
                stepped = network.run_adapter_step(batch, training)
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
        batch, rows = _take_rows((self.batch, output_rows), order)
        with network.seeding(batch, True, self.method.global_batch_size, seeded_ops.WHOLE_BATCH):
            terms = scores.score_batch(
                self.assembly.task, batch, network.outputs_from_rows(rows)
            ).terms
        return _take_rows(terms, tf.argsort(order))

    @contextlib.contextmanager
    def keeping_variables(self) -> Iterator[None]:
        """Undoes what the block does to the state, such as to BatchNorm's statistics."""
        state = self.assembly.state
        before = [(variable, variable.read_value()) for variable in state.variables().values()]
        yield
        for variable, value in before:
            variable.assign(value)


def _take_rows(structure: Any, rows: np.ndarray | tf.Tensor) -> Any:
    return tf.nest.map_structure(lambda values: tf.gather(values, rows), structure)


def _per_example(term: Score) -> np.ndarray:
    """An example with more weight, such as a longer text, has a greater part in a weighted term."""
    if not isinstance(term, WeightedSum):
        return np.asarray(term, float)
    return np.asarray(term.total, float) / (np.mean(term.weight, dtype=float) or np.inf)
