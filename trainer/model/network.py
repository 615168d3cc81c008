"""A task's model, built and seen in one way whether it is of tf_keras or of Keras 3."""

import contextlib
import dataclasses
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from data_io.base.errors import UserError
from data_io.pipeline import Batch, blank_batch
from tasks.adapter import Adapter, Stepped
from tasks.base import Task
from tasks.objectives import at_step
from trainer import internals
from trainer.model import variables
from trainer.model.layers import adapted_layers, batch_norm, mixed_keras
from trainer.model.objectives import Aim, Follower
from trainer.model.randomness import dropout, seeded_ops
from trainer.model.randomness.seeded_ops import Draw, Pinning
from trainer.rules import Rules

# Layer settings that leave the learned function alone, so a resume may change them.
_NEUTRAL_SETTINGS = {"name", "dtype", "seed", "synchronized", "use_sync_bn", "trainable"}
# A Lambda's bytecode holds its file's path and its line. The proof shows any change that matters.
_NEUTRAL_SETTINGS |= {"function", "module"}
_LIBRARIES = (tf_keras, keras)
FIRST_LOSS_SCALE = 2.0**15  # Keras's default too.


@dataclasses.dataclass(frozen=True)
class Survey:
    """What one trace, of training or of inference, showed."""

    draws: Sequence[Draw] = ()
    has_losses: bool = False
    by_row: Sequence[int] = ()  # Which of the model's own losses have a row for each example.
    has_batch_losses: bool = False  # Whether any of the others depends on the examples.
    shared_outputs: Sequence[int] = ()  # Which outputs have no row for each example.
    mixes_examples: bool = False  # Whether an output is neither a row for each nor a constant.
    written: Sequence[str] = ()  # The variables that a call changes, apart from BatchNorm's.
    writes_examples: bool = False  # Whether what it writes to those depends on the examples.
    changed: Sequence[tf.Variable] = ()  # All that a call changes, listed by the model or not.
    has_slices: bool = False  # Whether an adapter's step gives any gradient as slices of a table.
    divides_by_examples: bool = False  # Whether the loss is divided by a sum over the batch.


@dataclasses.dataclass
class Network:
    """`blueprint.draw` completes it with what only a trace can show."""

    model: Any
    layers: list[Any]
    variables: dict[str, tf.Variable]  # By names that are the same in every process.
    trainable: dict[str, tf.Variable]
    step: tf.Variable  # How many steps these weights have had.
    seed: int = 0
    precision: str = "float32"
    recomputed: bool = False
    rules: Rules = dataclasses.field(default_factory=Rules)
    made: Sequence[tf.Variable] = ()  # By `build_model`, whether or not the model lists them.
    used: Sequence[tf.Variable] = ()  # In the order in which a step reads them.
    constraints: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # Keras 3's.
    surveys: dict[bool, Survey] = dataclasses.field(default_factory=dict)  # By `training`.
    aims: Sequence[Aim] = ()
    followers: Sequence[Follower] = ()
    has_weighted_terms: bool = False
    adapter: Adapter | None = None  # The task, if its own steps call the model.
    loss_scale_ratio: float = 1.0  # A compiled LossScaleOptimizer's first scale, over the usual.

    def __call__(self, features: Any, training: bool) -> Any:
        """The outputs, in float32 even under mixed precision, where losses would be too coarse."""
        if self.adapter:
            outputs = self.adapter.infer(self.model, features)
        else:
            outputs = internals.with_autograph(self.model.__call__)(features, training=training)
        halves = (tf.float16, tf.bfloat16)
        return tf.nest.map_structure(
            lambda x: tf.cast(x, tf.float32) if x.dtype in halves else x, outputs
        )

    def outputs_of(self, batch: Batch, training: bool) -> Any:
        """What the task's `losses` get."""
        return self.step_on(batch, training) if self.adapter else self(batch.features, training)

    def step_on(self, batch: Batch, training: bool, scale: tf.Tensor | float = 1.0) -> Stepped:
        """By the adapter. Its gradients come unscaled."""
        assert self.adapter
        step = self.adapter.train_step if training else self.adapter.test_step
        within_step = scale * self.loss_scale_ratio if tf.is_tensor(scale) else None
        with internals.as_the_only_replica(within_step):
            return step(self.model, batch)

    def survey(self, training: bool) -> Survey:
        return self.surveys.get(training, Survey())

    @contextlib.contextmanager
    def pinned(
        self, batch: Batch, training: bool, global_batch: int = 1, salt: int = seeded_ops.MODEL
    ) -> Iterator[Pinning]:
        """Around all that is computed for a batch, so that its randomness follows the examples."""

        def step_seeds() -> tf.Tensor:
            step = batch.tags[0] // global_batch if training else tf.constant(0, tf.int64)
            return tf.stack([tf.cast(step, tf.uint32), tf.constant(self.seed, tf.uint32)])[None]

        draws = self.survey(training).draws if salt == seeded_ops.MODEL else ()
        pinning = Pinning(
            batch.seeds,
            step_seeds,
            draws,
            salt,
            only_dropout=not self.rules.seeds_every_random_op,
            recomputes=training,
        )
        with at_step(self.step), seeded_ops.pinned(pinning):
            yield pinning

    def in_order_of_making(self) -> dict[str, tf.Variable]:
        """Unlike a layer's own lists, this order does not depend on what is frozen."""
        places = {variables.identity(x): nth for nth, x in enumerate(self.made)}
        pairs = self.variables.items()
        return dict(sorted(pairs, key=lambda x: places.get(variables.identity(x[1]), -1)))

    def refresh_constants(self) -> None:
        """Call it after assigning the variables, and before the model is traced."""
        adapted_layers.refresh_constants(self.layers)

    def regularization(self) -> tf.Tensor:
        """The sum of the model's own losses, from its last call."""
        return _total(self.model.losses)

    def own_losses(self, training: bool, global_batch: int) -> tuple[tf.Tensor, tf.Tensor]:
        """From its last call: those with a row for each example, and the sum of the others.

        Keras sums such rows over the batch. Here their mean over the global batch is that sum.
        """
        losses, by_row = self.model.losses, self.survey(training).by_row
        rows = (tf.cast(losses[nth], tf.float32) for nth in by_row)
        summed = [tf.reduce_sum(x, list(range(1, x.shape.rank))) * global_batch for x in rows]
        others = _total([x for nth, x in enumerate(losses) if nth not in by_row])
        return tf.add_n(summed or [tf.zeros([])]), others

    def frozen_parts(self) -> dict[str, list[Any]]:
        """The numbers of the frozen layers, and the names of the variables that are not trained."""
        layers = [nth for nth, layer in enumerate(self.layers) if not layer.trainable]
        frozen = set(map(variables.identity, self.model.non_trainable_variables))
        names = [name for name, x in self.variables.items() if variables.identity(x) in frozen]
        return {"layers": layers, "variables": sorted(names)}

    def freeze(self, parts: Mapping[str, Sequence[Any]]) -> None:
        """To just what `frozen_parts` gave."""
        for nth, layer in enumerate(self.layers):  # Each comes before those within it.
            layer.trainable = nth not in parts["layers"]
        frozen = {variables.identity(self.variables[name]) for name in parts["variables"]}
        for variable in self.model.variables:
            if isinstance(variable, keras.Variable):
                variable.trainable = variables.identity(variable) not in frozen

    @property
    def own_variables(self) -> list[tf.Variable]:
        """Those that `build_model` made, and so the strategy holds."""
        return [x for name, x in self.variables.items() if not name.startswith(variables.OUTSIDE)]

    @property
    def advancing(self) -> list[tf.Variable]:
        """What each call changes whatever the examples are, as spectral normalisation does."""
        found = self.survey(training=True)
        return [] if found.writes_examples else [self.variables[name] for name in found.written]

    @property
    def own_statistics(self) -> Sequence[str]:
        """The variables, other than BatchNorm's, that each call changes by its examples."""
        found = self.survey(training=True)
        return found.written if found.writes_examples else ()

    @property
    def uses_microbatch_statistics(self) -> bool:
        return bool(self.batch_norms())

    @property
    def uses_replica_statistics(self) -> bool:
        return not all(getattr(norm, "synchronized", False) for norm in self.batch_norms())

    def batch_norms(self) -> list[Any]:
        return [x for x in self.layers if "BatchNormalization" in type(x).__name__ and x.trainable]

    def describe_layers(self) -> dict[str, dict[str, Any]]:
        """Each layer's plain settings, such as its activation, for comparing two models."""
        described: dict[str, dict[str, Any]] = {}
        for layer in self.layers:
            if type(layer).__module__.startswith(("keras.", "tf_keras.")) and not hasattr(
                layer, "layers"
            ):
                settings = _config_of(layer).items()
                described[f"{len(described)} ({type(layer).__name__})"] = {
                    name: value
                    for name, value in settings
                    if name not in _NEUTRAL_SETTINGS and _is_plain(value)
                }
        return described


def _config_of(layer: Any) -> dict[str, Any]:
    """Empty if Keras cannot write one, as for an activation that is an object of the user's."""
    try:
        return layer.get_config()
    except Exception:
        return {}


def _total(losses: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.add_n([tf.zeros([]), *(tf.reduce_sum(tf.cast(x, tf.float32)) for x in losses)])


def _has_kept_its_first_batch_size(layer: Any) -> bool:
    """Such a Sequential builds itself again for a second size, which must not happen in a step."""
    inputs = layer.inputs if isinstance(layer, tf_keras.Sequential) else None
    return bool(inputs and inputs[0].shape[0] is not None)


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | int | float)


@contextlib.contextmanager
def sparing_the_caller() -> Iterator[None]:
    """Around a job. `build` seeds every generator and sets Keras's policies, and this undoes it."""
    python, numpy = random.getstate(), np.random.get_state()
    policy = tf_keras.mixed_precision.global_policy()
    try:
        with internals.keeping_global_state():
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        tf_keras.mixed_precision.set_global_policy(policy)


def build(
    task: Task,
    spec: Batch,
    strategy: tf.distribute.Strategy,
    *,
    seed: int = 0,
    precision: str = "float32",
    recomputed: bool = False,
    synchronized: bool = False,
    rules: Rules = Rules(),  # noqa: B008
) -> Network:
    # Both libraries number unnamed layers, and draw initial weights, from global state.
    internals.restart_layer_numbering()
    for library in _LIBRARIES:
        library.utils.set_random_seed(seed)
    with _with_precision(precision), strategy.scope(), variables.noting_creations() as made:
        model = _built_model(task, spec, rules)
    with strategy.scope():
        once = tf.VariableAggregation.ONLY_FIRST_REPLICA
        step = tf.Variable(0, trainable=False, dtype=tf.int64, aggregation=once)
    layers = mixed_keras.layers_within(model)
    dropout.pin_dropout(layers)
    if synchronized:
        batch_norm.synchronize_marked(layers, strategy.num_replicas_in_sync)
    unsaved = set(map(variables.identity, adapted_layers.working_variables(layers)))
    listed = variables.named(x for x in model.variables if variables.identity(x) not in unsaved)
    learned = set(map(variables.identity, model.trainable_variables))
    return Network(
        model=model,
        layers=layers,
        variables=listed,
        trainable={name: x for name, x in listed.items() if variables.identity(x) in learned},
        step=step,
        seed=seed,
        precision=_narrowest_precision(layers, precision),
        recomputed=recomputed,
        rules=rules,
        made=made,
        adapter=task if isinstance(task, Adapter) else None,
        loss_scale_ratio=_loss_scale_ratio(model) if rules.starts_at_compiled_loss_scale else 1.0,
    )


def _loss_scale_ratio(model: Any) -> float:
    """From a higher scale than `fit` starts with, updates that it makes would be skipped."""
    optimizer = getattr(model, "optimizer", None)
    return float(getattr(optimizer, "initial_scale", FIRST_LOSS_SCALE)) / FIRST_LOSS_SCALE


def _built_model(task: Task, spec: Batch, rules: Rules) -> Any:
    """With all of its variables."""
    wraps = rules.wraps_keras_3_layers
    with mixed_keras.wrapping_keras_3_layers() if wraps else contextlib.nullcontext():
        model = task.build_model()
    if not isinstance(model, tf_keras.layers.Layer | keras.Layer):
        raise UserError(f"{type(task).__name__}.build_model must return a Keras model.")
    _require_stateless(mixed_keras.layers_within(model))
    if isinstance(task, Adapter):
        task.complete(model, blank_batch(spec, 1))
    elif not getattr(model, "inputs", None):  # A subclassed model builds on its first call.
        model(blank_batch(spec, 1).features, training=False)
    if any(map(_has_kept_its_first_batch_size, internals.layers_within(model))):
        model(blank_batch(spec, 2).features, training=False)
    return model


def _require_stateless(layers: Sequence[Any]) -> None:
    for layer in layers:
        if hasattr(layer, "cell") and getattr(layer, "stateful", False):
            raise UserError(
                f"The layer '{layer.name}' has stateful=True, so it takes each row of a batch to "
                "continue that row of the batch before. Lockstep shuffles the examples and shares "
                "them between replicas, so no row does. Set stateful=False, and make each example "
                "a longer sequence."
            )


@contextlib.contextmanager
def _with_precision(precision: str) -> Iterator[None]:
    """For all layers that are made meanwhile, also those that are loaded from a file."""
    with contextlib.ExitStack() as stack:
        for library in _LIBRARIES:
            stack.callback(library.mixed_precision.set_global_policy, "float32")
            if precision == "float32":
                library.mixed_precision.set_global_policy(precision)
                continue
            library.mixed_precision.set_global_policy(f"mixed_{precision}")
            loader = _loading_with_global_policy(library)
            stack.enter_context(mock.patch.object(library.layers.Layer, "from_config", loader))
        yield


def _loading_with_global_policy(library: Any) -> Any:
    """A file names float32 for every layer that was built with no policy of its own."""
    from_config = library.layers.Layer.from_config.__func__

    def without_float32(kind: type, config: dict[str, Any]) -> Any:
        policy = config.get("dtype")
        name = policy.get("config", {}).get("name") if isinstance(policy, dict) else policy
        if name == "float32" and not issubclass(kind, library.layers.InputLayer):
            config = {key: value for key, value in config.items() if key != "dtype"}
        return from_config(kind, config)

    return classmethod(without_float32)


def _narrowest_precision(layers: Sequence[Any], asked: str) -> str:
    """A model may set a policy itself, and in float16 its loss must then be scaled all the same."""
    used = {asked, *(layer.compute_dtype for layer in layers)}
    return next(name for name in ("float16", "bfloat16", asked) if name in used)
