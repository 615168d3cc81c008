"""Builds a task's Keras model, and gives tf_keras and Keras 3 models one interface."""

import contextlib
import dataclasses
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from data_io.base.errors import UserError
from data_io.base.internals import with_autograph
from data_io.pipeline import Batch, blank_batch
from tasks.adapter import Adapter, RecordedStep
from tasks.base import Task
from tasks.objectives import at_step
from trainer.internals import keras_layers, tf_tracing
from trainer.model import variables
from trainer.model.layers import adapted_layers, batch_norm, mixed_keras, precision_policy
from trainer.model.randomness import dropout, seeded_ops
from trainer.model.randomness.seeded_ops import RandomOp, SeedContext
from trainer.rules import Rules

INITIAL_LOSS_SCALE = 2.0**15  # Keras's default too.


@dataclasses.dataclass(frozen=True, kw_only=True)
class BuiltModel:
    """A Keras model that has all of its variables. `Network` adds what only a trace can show."""

    model: Any
    layers: list[Any]  # The model and all layers within it, each before those that it holds.
    listed_variables: dict[str, tf.Variable]  # By names that are the same in every process.
    created_variables: Sequence[tf.Variable]  # By `build_model`, whether or not it lists them.
    step: tf.Variable  # How many training steps these weights have had.
    seed: int
    precision: str
    recomputes: bool  # Whether blocks are recomputed for their gradients, to save memory.
    virtual_batch_size: int | None  # None in a run that began without virtual batches.
    is_bitwise: bool
    rules: Rules
    adapter: Adapter | None  # The task, if another library's steps call the model.

    def __call__(self, features: Any, training: bool) -> Any:
        """The outputs, in float32 even under mixed precision, where losses would be too coarse."""
        if self.adapter:
            outputs = self.adapter.infer(self.model, features)
        else:
            with self._apart_from_other_replicas():
                outputs = with_autograph(self.model.__call__)(features, training=training)
        return tf.nest.map_structure(_half_to_float32, outputs)

    def outputs_for_losses(self, batch: Batch, training: bool) -> Any:
        """What the task's `losses` and `metrics` get as `outputs`."""
        if self.adapter:
            return self.run_adapter_step(batch, training)
        return self(batch.features, training)

    def run_adapter_step(
        self, batch: Batch, training: bool, loss_scale: tf.Tensor | float = 1.0
    ) -> RecordedStep:
        """Runs the other library's step. It applies `loss_scale`, and returns true gradients."""
        assert self.adapter
        step = self.adapter.train_step if training else self.adapter.test_step
        scale = loss_scale * self._loss_scale_ratio() if tf.is_tensor(loss_scale) else None
        with tf_tracing.as_the_only_replica(scale), self._apart_from_other_replicas():
            return step(self.model, batch)

    def _apart_from_other_replicas(self) -> contextlib.AbstractContextManager[None]:
        """A layer that pools over the replicas itself would see other virtual batches."""
        return tf_tracing.isolating_replica(is_isolated=bool(self.virtual_batch_size))

    def _loss_scale_ratio(self) -> float:
        """A compiled LossScaleOptimizer's initial scale, over the usual one.

        Starting at a higher scale than `fit` does would skip updates that `fit` makes.
        """
        if not self.rules.starts_at_compiled_loss_scale:
            return 1.0
        optimizer = getattr(self.model, "optimizer", None)
        return float(getattr(optimizer, "initial_scale", INITIAL_LOSS_SCALE)) / INITIAL_LOSS_SCALE

    def random_ops(self, training: bool) -> Sequence[RandomOp]:
        """The model's random ops, as far as they are known. Before the first trace, none is."""
        return ()

    @contextlib.contextmanager
    def seeding(
        self, batch: Batch, training: bool, global_batch_size: int = 1, salt: int = seeded_ops.MODEL
    ) -> Iterator[SeedContext]:
        """Makes the random ops that are traced within it depend on the batch's examples alone.

        It also makes `Task.step` known. Put all that is computed for a batch within it.
        """

        def step_seeds() -> tf.Tensor:
            step = batch.tags[0] // global_batch_size if training else tf.constant(0, tf.int64)
            if training and self.virtual_batch_size:  # Tags run ahead if `input_fn` drops examples.
                step = self.step.read_value()
            return tf.stack([tf.cast(step, tf.uint32), tf.constant(self.seed, tf.uint32)])[None]

        context = SeedContext(
            batch.seeds,
            step_seeds,
            known_ops=self.random_ops(training) if salt == seeded_ops.MODEL else (),
            salt=salt,
            only_dropout=not self.rules.seeds_every_random_op,
            recomputes=training,
        )
        with (
            at_step(self.step),
            seeded_ops.seeding(context),
            keras_layers.gathering_from_variables(),
        ):
            yield context

    def refresh_constants(self) -> None:
        """Updates what layers derive from their variables. Call it after assigning those."""
        adapted_layers.refresh_constants(self.layers)

    def frozen_parts(self) -> dict[str, list[Any]]:
        """The indexes of the frozen layers, and the names of the variables that are not trained."""
        layers = [index for index, layer in enumerate(self.layers) if not layer.trainable]
        frozen = variables.names_of(self.listed_variables, self.model.non_trainable_variables)
        return {"layers": layers, "variables": sorted(frozen)}

    def freeze(self, frozen_parts: Mapping[str, Sequence[Any]]) -> None:
        """Freezes exactly what `frozen_parts` once returned, and unfreezes the rest."""
        for index, layer in enumerate(self.layers):
            layer.trainable = index not in frozen_parts["layers"]
        frozen = variables.identities(
            self.listed_variables[name] for name in frozen_parts["variables"]
        )
        for variable in self.model.variables:
            if isinstance(variable, keras.Variable):
                variable.trainable = variables.identity(variable) not in frozen

    def batch_norms(self) -> list[Any]:
        """The BatchNorm layers that use the statistics of each batch, as frozen ones do not."""
        return [layer for layer in self.layers if layer.trainable and _is_batch_norm(layer)]


def build_model(
    task: Task,
    spec: Batch,
    strategy: tf.distribute.Strategy,
    *,
    seed: int = 0,
    precision: str = "float32",
    recomputes: bool = False,
    virtual_batch_size: int | None = None,
    is_bitwise: bool = False,
    synchronizes_batch_norm: bool = False,
    rules: Rules = Rules(),  # noqa: B008
) -> BuiltModel:
    """Builds the task's model under `strategy`, with initial weights that depend only on `seed`.

    Raises:
        UserError: If the task gives no Keras model, or one with a stateful RNN.
    """
    # Both libraries number unnamed layers, and draw initial weights, from global state.
    keras_layers.restart_layer_numbering()
    tf_keras.utils.set_random_seed(seed)
    keras.utils.set_random_seed(seed)
    with (
        precision_policy.using(precision),
        strategy.scope(),
        variables.recording_creations() as created_variables,
    ):
        model = _build_with_all_variables(task, spec, rules)
    with strategy.scope():
        aggregation = tf.VariableAggregation.ONLY_FIRST_REPLICA
        step = tf.Variable(0, trainable=False, dtype=tf.int64, aggregation=aggregation)

    layers = mixed_keras.layers_within(model)
    dropout.seed_dropout_layers(layers)
    if virtual_batch_size:
        batch_norm.follow_virtual_batches(layers)
    elif synchronizes_batch_norm:
        batch_norm.synchronize_marked(layers, strategy.num_replicas_in_sync)
    unsaved = variables.identities(adapted_layers.working_variables(layers))
    saved = [weight for weight in model.variables if variables.identity(weight) not in unsaved]
    return BuiltModel(
        model=model,
        layers=layers,
        listed_variables=variables.by_name(saved),
        created_variables=created_variables,
        step=step,
        seed=seed,
        precision=precision_policy.narrowest(layers, precision),
        recomputes=recomputes,
        virtual_batch_size=virtual_batch_size,
        is_bitwise=is_bitwise,
        rules=rules,
        adapter=task if isinstance(task, Adapter) else None,
    )


@contextlib.contextmanager
def preserving_global_state() -> Iterator[None]:
    """Restores the caller's seeds and Keras policies after a job, since `build_model` sets them."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    policy = tf_keras.mixed_precision.global_policy()
    try:
        with keras_layers.keeping_global_state():
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        tf_keras.mixed_precision.set_global_policy(policy)


def _build_with_all_variables(task: Task, spec: Batch, rules: Rules) -> Any:
    wraps = rules.wraps_keras_3_layers
    with mixed_keras.wrapping_keras_3_layers() if wraps else contextlib.nullcontext():
        model = task.build_model()
    if not isinstance(model, tf_keras.layers.Layer | keras.Layer):
        raise UserError(f"{type(task).__name__}.build_model must return a Keras model.")
    _refuse_stateful_rnns(mixed_keras.layers_within(model))

    if isinstance(task, Adapter):
        task.create_variables(model, blank_batch(spec, 1))
    elif not getattr(model, "inputs", None):  # A subclassed model builds on its first call.
        model(blank_batch(spec, 1).features, training=False)
    if any(map(_has_fixed_batch_size, keras_layers.layers_within(model))):
        model(blank_batch(spec, 2).features, training=False)
    return model


def _has_fixed_batch_size(layer: Any) -> bool:
    """Such a Sequential builds itself again for a second size, which must not happen in a step."""
    inputs = layer.inputs if isinstance(layer, tf_keras.Sequential) else None
    return bool(inputs and inputs[0].shape[0] is not None)


def _refuse_stateful_rnns(layers: Sequence[Any]) -> None:
    for layer in layers:
        if hasattr(layer, "cell") and getattr(layer, "stateful", False):
            raise UserError(
                f"The layer '{layer.name}' has stateful=True, so it takes each row of a batch to "
                "continue that row of the batch before. Lockstep shuffles the examples and shares "
                "them between replicas, so no row does. Set stateful=False, and make each example "
                "a longer sequence."
            )


def _is_batch_norm(layer: Any) -> bool:
    """Goes by the names of its classes, since several libraries have a layer of their own."""
    return any("BatchNormalization" in cls.__name__ for cls in type(layer).__mro__)


def _half_to_float32(tensor: tf.Tensor) -> tf.Tensor:
    return tf.cast(tensor, tf.float32) if tensor.dtype in (tf.float16, tf.bfloat16) else tensor
