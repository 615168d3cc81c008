"""A built model together with all that training needs to know about it. It is made in one go."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from data_io.base.errors import UserError
from data_io.base.optional import with_defaults
from data_io.pipeline import Batch
from tasks.base import Task
from tasks.protocols import CustomLosses, Starting
from trainer.model import variables
from trainer.model.building import BuiltModel
from trainer.model.layers import mixed_keras, recompute
from trainer.model.model_info import ModelInfo, describe_model
from trainer.model.objectives import AveragedVariable, ResolvedObjective, resolve_objectives
from trainer.model.randomness.seeded_ops import RandomOp
from trainer.model.scores import asks_for_features
from trainer.model.trace_facts import Trace, TraceFacts, trace_forward


class ModelLosses(NamedTuple):
    """The model's own losses, from `add_loss` and regularizers."""

    per_example: tf.Tensor  # The sum of those that have a row for each example, or a scalar 0.
    per_batch: tf.Tensor  # The sum of the others.

    def total(self) -> tf.Tensor:
        """The value for each example, or one scalar that holds for all."""
        return self.per_example + self.per_batch


@dataclasses.dataclass(frozen=True, kw_only=True)
class Network(BuiltModel):
    """A model as the trainer sees it. `trace_network` makes one."""

    # All that a step reads, by their names in a checkpoint, whether or not the model lists them.
    variables: dict[str, tf.Variable]
    rebuilt_variables: dict[str, tf.Variable]  # Apart from those: see `rebuilds_frozen_weights`.
    trainable: dict[str, tf.Variable]
    variables_in_order_of_use: Sequence[tf.Variable]
    constraints: Mapping[str, Any]  # Those of Keras 3's trainable variables, by name.

    objectives: Sequence[ResolvedObjective]
    # The objectives whose gradients are taken together. A step updates each group in turn.
    update_groups: Sequence[Sequence[ResolvedObjective]]
    averaged_variables: Sequence[AveragedVariable]  # Of the task's `MovingAverage`s.
    has_whole_batch_loss: bool
    has_weighted_terms: bool

    training_facts: TraceFacts
    inference_facts: TraceFacts
    info: ModelInfo

    @property
    def loss_needs_global_batch(self) -> bool:
        """Whether a microbatch's gradient depends on the rest of the global batch."""
        return self.has_whole_batch_loss or self.has_weighted_terms

    @property
    def reuses_batches(self) -> bool:
        """Whether a step reads its examples twice. A replica is then fed all of them at once."""
        return self.loss_needs_global_batch or len(self.update_groups) > 1

    @property
    def distributed_variables(self) -> list[tf.Variable]:
        """Those that `build_model` made, and that the strategy therefore holds."""
        return [
            variable
            for name, variable in self.variables.items()
            if not name.startswith(variables.OUTSIDE)
        ]

    @property
    def statistics(self) -> Sequence[tf.Variable]:
        """The variables that a step sets to the mean of what its virtual batches leave in them."""
        facts = self.training_facts
        return facts.statistics if self.virtual_batch_size and facts.can_average_statistics else ()

    @property
    def rewound_variables(self) -> Sequence[tf.Variable]:
        """The variables that each microbatch must find as they were when the step began.

        One that each call advances, as in spectral normalisation, then advances once a step.
        """
        facts = self.training_facts
        if self.virtual_batch_size:
            return facts.assigned_variables
        assigned = [self.variables[name] for name in facts.assigned_names]
        has_statistics = variables.identities(assigned) & variables.identities(facts.statistics)
        return [] if has_statistics else assigned

    def _facts(self, training: bool) -> TraceFacts:
        return self.training_facts if training else self.inference_facts

    def random_ops(self, training: bool) -> Sequence[RandomOp]:
        return self._facts(training).random_ops

    def model_losses(self, training: bool, global_batch_size: int) -> ModelLosses:
        """The model's own losses, from its last call.

        Keras sums a loss that has a row for each example over the batch. Those rows are multiplied
        by the global batch size here, so that their mean is that sum.
        """
        per_example = []
        per_batch = [tf.zeros([])]
        for index, loss in enumerate(self.model.losses):
            loss = tf.cast(loss, tf.float32)
            if index in self._facts(training).per_example_losses:
                other_axes = list(range(1, loss.shape.rank))
                per_example.append(tf.reduce_sum(loss, other_axes) * global_batch_size)
            else:
                per_batch.append(tf.reduce_sum(loss))
        return ModelLosses(tf.add_n(per_example or [tf.zeros([])]), tf.add_n(per_batch))

    def outputs_as_rows(self, outputs: Any, batch_size: int) -> Any:
        """Repeats an output such as a temperature for each example, so that all can be gathered."""
        tensors = tf.nest.flatten(outputs)
        for index in self.training_facts.shared_outputs:
            tensors[index] = tf.repeat(tensors[index][None], batch_size, 0)
        return tf.nest.pack_sequence_as(outputs, tensors)

    def outputs_from_rows(self, rows: Any) -> Any:
        """Undoes `outputs_as_rows`."""
        tensors = tf.nest.flatten(rows)
        for index in self.training_facts.shared_outputs:
            tensors[index] = tensors[index][0]
        return tf.nest.pack_sequence_as(rows, tensors)


def trace_network(
    task: Task, built: BuiltModel, spec: Batch, strategy: tf.distribute.Strategy
) -> Network:
    """Traces a built model, and describes it as it is frozen now. Call it again if that changes.

    Raises:
        UserError: If a variable could not be saved or trained, if the objectives do not fit the
            model, or if the task's losses have the wrong shape.
    """
    losses = with_defaults(task, CustomLosses)
    if losses.whole_batch and any(map(asks_for_features, (task.losses, task.metrics))):
        raise UserError(
            f"{type(task).__name__} has a whole-batch loss, which cannot take `features`. Let the "
            "model return what the loss needs of them."
        )
    trace = _trace_training(task, built, spec, strategy)
    inference_facts = TraceFacts()
    if not built.adapter:  # An adapter evaluates with a step of its own.
        # `spec` has training's targets, which may not fit what the model gives in inference. So
        # the losses are traced only if their random ops must be known.
        inference_facts = trace_forward(
            task, built, spec, strategy, training=False, with_scores=trace.facts.has_random_scores
        ).facts

    accounted = _account_for_variables(built, trace)
    trainable_names = accounted.trainable_names
    if built.adapter:  # Its own optimizer would not even decay a variable that has no gradient.
        with_gradient = [variable for _, variable in trace.outputs.gradients]
        names_with_gradient = set(variables.names_of(accounted.by_name, with_gradient))
        trainable_names = [name for name in trainable_names if name in names_with_gradient]

    objectives, averaged_variables = resolve_objectives(
        task,
        built.model,
        list(trace.scores.terms),
        variables.in_order_of_creation(accounted.by_name, built.created_variables),
        trainable_names,
    )
    averaged_names = {average.name for average in averaged_variables}
    trainable = {
        name: accounted.by_name[name] for name in trainable_names if name not in averaged_names
    }
    _require_trainable(task, trainable, losses.whole_batch and trace.facts.outputs_mix_examples)

    saved, rebuilt = accounted.by_name, {}
    if with_defaults(task, Starting).rebuilds_frozen_weights:
        changing = {*trainable_names, *averaged_names, *trace.facts.assigned_names}
        changing |= set(variables.names_of(saved, trace.facts.assigned_variables))
        rebuilt = {name: saved[name] for name in saved if name not in changing}
        saved = {name: saved[name] for name in saved if name in changing}

    return Network(
        **{field.name: getattr(built, field.name) for field in dataclasses.fields(BuiltModel)},
        variables=saved,
        rebuilt_variables=rebuilt,
        trainable=trainable,
        variables_in_order_of_use=variables.in_order_of_use(
            trace.function, accounted.by_name.values()
        ),
        constraints=_keras_3_constraints(built, trainable, accounted.unlisted_owners),
        objectives=objectives,
        update_groups=[[objective] for objective in objectives] if losses.in_turn else [objectives],
        averaged_variables=averaged_variables,
        has_whole_batch_loss=losses.whole_batch,
        has_weighted_terms=bool(trace.scores.weighted_terms),
        training_facts=trace.facts,
        inference_facts=inference_facts,
        info=describe_model(
            built, spec, trace, trainable.values(), accounted.untracked_names, rebuilt
        ),
    )


def _trace_training(
    task: Task, built: BuiltModel, spec: Batch, strategy: tf.distribute.Strategy
) -> Trace:
    """If the model recomputes, this also sets that up for the blocks where the trace allows it."""
    if not built.recomputes:
        return trace_forward(task, built, spec, strategy, training=True)
    with recompute.recording_calls(built.model) as calls:
        trace = trace_forward(task, built, spec, strategy, training=True)
    unsafe_blocks = recompute.unsafe_blocks(calls, trace.losses, built.rules.seeds_every_random_op)
    recompute.recompute_blocks(built.model, unsafe_blocks)
    return trace


class _AccountedVariables(NamedTuple):
    by_name: dict[str, tf.Variable]
    trainable_names: list[str]
    unlisted_owners: list[Any]  # The Keras objects that hold variables the model does not list.
    untracked_names: list[str]


def _account_for_variables(built: BuiltModel, trace: Trace) -> _AccountedVariables:
    """Finds every variable that the step reads, so that each is saved, and trained or frozen."""
    still_listed = variables.names_of(built.listed_variables, built.model.variables)
    listed = {name: built.listed_variables[name] for name in still_listed}
    unlisted = variables.unlisted_variables(
        trace.function, [*listed.values(), built.step], built.created_variables
    )
    untracked_names = []
    if not built.rules.tracks_unlisted_variables:
        untracked_names = [variable.name for variable in unlisted.values() if variable.trainable]
        unlisted = {}

    variables.require_fixed_shapes(listed | unlisted)
    owners = variables.keras_owners(unlisted.values())
    trainable_names = variables.names_of(listed, built.model.trainable_variables)
    trainable_names += variables.trainable_among_unlisted(unlisted, owners)
    return _AccountedVariables(listed | unlisted, trainable_names, owners, untracked_names)


def _keras_3_constraints(
    built: BuiltModel, trainable: Mapping[str, tf.Variable], unlisted_owners: Sequence[Any]
) -> dict[str, Any]:
    candidates = [*built.model.variables, *unlisted_owners]
    for layer in built.layers:
        if isinstance(layer, mixed_keras.Keras3Layer):
            candidates += layer.inner.weights
    by_identity = {
        variables.identity(candidate): candidate.constraint
        for candidate in candidates
        if isinstance(candidate, keras.Variable) and candidate.constraint
    }
    return {
        name: by_identity[variables.identity(variable)]
        for name, variable in trainable.items()
        if variables.identity(variable) in by_identity
    }


def _require_trainable(
    task: Task, trainable: Mapping[str, tf.Variable], mixes_whole_batch: bool
) -> None:
    name = type(task).__name__
    if not trainable:
        raise UserError(f"The model of {name} has nothing to train. Unfreeze a layer.")
    if mixes_whole_batch:
        raise UserError(
            f"The model of {name} compares or pools the examples of a batch, and sees only a "
            "microbatch. Return a row for each example, and compare them in `losses`."
        )
