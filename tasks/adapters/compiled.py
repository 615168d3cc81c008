"""A compiled Keras model as a task. Its own `train_step` and `test_step` are what runs."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from data_io import user_datasets
from data_io.base.errors import UserError, abridged
from data_io.base.internals import with_autograph
from data_io.images import decode
from data_io.pipeline import Batch
from data_io.schema import ID, Schema
from data_io.sources import statistics
from data_io.sources.source import Example, Source
from tasks import internals
from tasks.adapter import Adapter, Stepped
from tasks.adapters import keras_fields, recording, stepping
from tasks.adapters.keras_fields import USUAL_NAMES, WEIGHT, Names
from tasks.protocols import PerExample

_OPTIMIZERS = (keras.Optimizer, tf_keras.optimizers.Optimizer, tf_keras.optimizers.legacy.Optimizer)
_BATCHED_AT_ONCE = 256
_INTEGERS = "integer_columns"  # A key of `fitted`.


def from_keras(
    build: Callable[[], Any], x: Names = None, y: Names = None, sample_weight: Names = None
) -> "CompiledModel":
    """A task from a function that returns a new, compiled model of either Keras.

    The others name the data's fields, if those are not called as the model's inputs and outputs
    are, or `x`, `y` and `sample_weight`.
    """
    if isinstance(build, keras.Model | tf_keras.Model) or not callable(build):
        raise UserError(
            "from_keras takes a function that builds and compiles the model, and not the model: "
            "Lockstep builds it where it will run."
        )
    return CompiledModel(build, x, y, sample_weight)


@dataclasses.dataclass
class CompiledModel(Adapter):
    build: Callable[[], Any]
    x: Names = None
    y: Names = None
    sample_weight: Names = None
    _is_spare_complete = False

    def build_model(self) -> Any:
        if (model := self._built()) is self._spare:
            raise UserError("The function for from_keras must make a new model at each call.")
        if "trainable_check" not in self.disabled_features and (
            changed := internals.trainable_changed_since_compile(model)
        ):
            raise UserError(
                f"`trainable` of {abridged(changed)} was changed after `compile`, and tf_keras's "
                "`fit` would ignore that. Call `compile` after the change."
            )
        return model

    def _built(self) -> Any:
        model = self.build()
        if not isinstance(model, keras.Model | tf_keras.Model):
            raise UserError("The function for from_keras must return a Keras model.")
        if (optimizer := getattr(model, "optimizer", None)) is None:
            raise UserError("The model for from_keras has no optimizer. Call its `compile`.")
        others = [
            n for n, x in vars(model).items() if isinstance(x, _OPTIMIZERS) and x is not optimizer
        ]
        if others:
            raise UserError(
                f"The model has further optimizers ({abridged(others)}). Write a task with an "
                "objective for each: see docs/custom-loop.md."
            )
        return model

    @property
    def _spare(self) -> Any:
        """A copy that no strategy holds. It has the optimizer's settings and the host's metrics."""
        return self._holder_of_spare[0]

    @functools.cached_property
    def _holder_of_spare(self) -> tuple[Any]:
        """An export would save a model that is itself an attribute of the task."""
        with tf.init_scope(), tf.device("CPU:0"), self._numbering:
            return (self._built(),)

    @functools.cached_property
    def _numbering(self) -> internals.Numbering:
        """So that the spare's metrics have the names of the model's, which is built afresh."""
        return internals.Numbering()

    def optimization(self) -> Mapping[str, Any]:
        optimizer = self._spare.optimizer  # Under mixed_float16, `compile` wraps it.
        optimizer = getattr(optimizer, "inner_optimizer", optimizer)
        # `load_model` builds the optimizer, even one that was saved before its first step.
        internals.mark_as_new_if_unused(optimizer)
        return {"optimizer": optimizer}

    def notices(self) -> Iterator[str]:
        if self.schema.fields:
            given = zip(("x", "y", WEIGHT), self._names(self.schema), strict=True)
            yield f"The model gets {', '.join(f'{n} = {x}' for n, x in given if x is not None)}."
        losses = tf.nest.flatten(getattr(self._spare, "loss", None))
        if any(getattr(loss, "reduction", None) == "sum" for loss in losses):
            yield (
                "The loss is a sum over what one replica holds at once, so results depend on the "
                "topology. With its usual reduction, they do not."
            )

    def fields(self, schema: Schema) -> Sequence[str]:
        return list(dict.fromkeys(filter(None, tf.nest.flatten(self._names(schema)))))

    def identity(self) -> Mapping[str, Any]:
        return {"x": self.x, "y": self.y, WEIGHT: self.sample_weight}

    def _note_integer_columns(self, source: Source) -> None:
        """Once for a run, from its training data. A task that has a `fit` takes no dataset."""
        is_due = "input_dtypes" not in self.disabled_features and _INTEGERS not in self.fitted
        if is_due and source.schema.is_table and self.vectorized and not self._declared_inputs:
            columns = keras_fields.integer_columns(self._built, self._names(self.schema)[0], source)
            self.fitted = {**self.fitted, _INTEGERS: columns}

    def check(self, source: Source) -> None:
        rule = "a Keras model cannot take a gap. Fill it in, or use arrays.gin"
        for name, field in source.schema.fields.items():
            if field.kind and field.dtype != "string":
                statistics.require_rows(source, name, np.isfinite, rule)
        self._note_integer_columns(source)
        for name, dtype in self._input_dtypes.items():
            if "int" in dtype and source.schema.fields[name].dtype == "float64":
                rule = f"the model takes it as {dtype}. Use whole numbers below 2**53"
                statistics.require_rows(source, name, keras_fields.is_exact_integer, rule)

    def _names(self, schema: Schema) -> tuple[Names, Names, Names]:
        model, fields = self._spare, [name for name in schema.fields if name != ID]
        x = self.x or keras_fields.matched("x", keras_fields.declared_names(model, "input"), fields)
        left = [name for name in fields if name not in (*tf.nest.flatten(x), WEIGHT)]
        y = self.y
        if y is None and (getattr(model, "loss", None) or set(left) & set(USUAL_NAMES["y"])):
            y = keras_fields.matched("y", keras_fields.declared_names(model, "output"), left)
        return x, y, self.sample_weight or (WEIGHT if WEIGHT in fields else None)

    @property
    def vectorized(self) -> bool:  # type: ignore[override]
        return all(field.dtype != "string" for field in self.schema.fields.values())

    def preprocess(self, example: Example, seed: tf.Tensor | None) -> tuple[Any, Any]:
        def value(name: str) -> tf.Tensor:
            if (found := example[name]).dtype == tf.string:
                return self._pixels(name, found)
            if found.dtype == tf.float64:  # As all of a table's numbers are.
                return tf.cast(found, self._input_dtypes.get(name, tf.float32))
            return found

        x, *others = self._names(self.schema)
        named = {key: own for key, own in zip(("y", WEIGHT), others, strict=True) if own}
        return tf.nest.map_structure(value, keras_fields.without_lists((x, named)))

    @property
    def _declared_inputs(self) -> dict[str, Any]:
        return keras_fields.declared_inputs(self._spare, self._names(self.schema)[0])

    @property
    def _input_dtypes(self) -> dict[str, str]:
        """By field, for those that are not to be float32, which would round a large id."""
        if "input_dtypes" in self.disabled_features:
            return {}
        dtypes = {name: tf.as_dtype(one.dtype).name for name, one in self._declared_inputs.items()}
        dtypes |= dict.fromkeys(self.fitted.get(_INTEGERS, ()), "int64")
        return {name: x for name, x in dtypes.items() if "int" in x or x == "float64"}

    def as_batches(self, pairs: tf.data.Dataset) -> tf.data.Dataset:
        if "batching_of_pairs" in self.disabled_features:
            return pairs
        features = tf.nest.flatten(pairs.element_spec[0])[0].shape
        declared = tf.nest.flatten(keras_fields.declared(self._spare, "input"))[0]
        if features.rank and (features[0] is None or user_datasets.has_batching_step(pairs)):
            return pairs
        if declared is not None and features.rank == len(declared.shape):
            return pairs
        return pairs.batch(_BATCHED_AT_ONCE)

    def _pixels(self, name: str, content: tf.Tensor) -> tf.Tensor:
        """From 0 to 255, at the input's size, as `image_dataset_from_directory` gives."""
        shape: Any = getattr(self._declared_inputs.get(name), "shape", ())
        if len(shape) != 4 or None in tuple(shape)[1:]:
            raise UserError(
                f"'{name}' is text, or an encoded image. For images, give the model an Input of a "
                "fixed height and width. For text, write a task whose `preprocess` makes numbers."
            )
        pixels = decode.decode(content)
        pixels = tf.image.rgb_to_grayscale(pixels) if shape[3] == 1 else pixels
        return tf.image.resize(pixels, tuple(shape)[1:3])

    def _as_for_fit(self, batch: Batch) -> Any:
        if not self.schema.fields:  # A dataset of pairs.
            return batch.features, batch.targets
        if WEIGHT in batch.targets:
            return batch.features, batch.targets.get("y"), batch.targets[WEIGHT]
        if batch.targets:
            return batch.features, batch.targets["y"]
        # A step would take a bare tuple of inputs for (x, y).
        return (batch.features,) if isinstance(batch.features, tuple) else batch.features

    def complete(self, model: Any, blank: Batch) -> None:
        self._blank = blank
        what = "Calling the model on the data"
        if not self.schema.fields:
            what += ", which must yield single examples and not batches,"
        with recording.explaining(what):
            # Outside a replica, a layer could not update a metric of its own.
            with recording.resting(_metrics_of(model)):
                outputs = _outputs_for_blanks(model, blank.features)
            targets = blank.targets.get("y") if self.schema.fields else blank.targets
            if targets is not None and getattr(model, "loss", None):
                internals.build_compiled_parts(model, targets, outputs)
            elif isinstance(model, tf_keras.Model) and _has_the_usual_step(model):
                # With only `add_loss`, the loss's metric would appear between two replicas' steps.
                model.compiled_loss.build(outputs)

    def train_step(self, model: Any, batch: Batch) -> Stepped:
        def step(batch: Batch) -> Any:
            return _logs_with_loss(model, model.train_step, self._as_for_fit(batch))

        with _without_its_optimizer(model):
            return stepping.training("The model's `train_step`", step, batch, _metrics_of(model))

    def test_step(self, model: Any, batch: Batch) -> Stepped:
        def step(batch: Batch) -> Any:
            return _logs_with_loss(model, model.test_step, self._as_for_fit(batch))

        return self._testing.run(step, batch, _metrics_of(model))

    @property
    def _completed_spare(self) -> Any:
        if not self._is_spare_complete:
            spare = self._spare
            with tf.init_scope(), self._numbering:
                self.complete(spare, self._blank)
            self._is_spare_complete = True
        return self._spare

    @functools.cached_property
    def _testing(self) -> stepping.Testing:
        what = "The model's `test_step`, which validation needs unless --holdout is 0,"
        return stepping.Testing(what, _metrics_of(self._completed_spare))

    def loss_of(self, batch: Batch, outputs: Any) -> tf.Tensor:
        spare = self._completed_spare
        if not _has_the_usual_step(spare):
            return self.train_step(spare, batch).figures["loss"]
        _, targets, weights = keras.utils.unpack_x_y_sample_weight(self._as_for_fit(batch))
        return internals.compiled_loss(spare, targets, outputs, weights)

    def keras_metrics(self) -> Mapping[str, Any]:
        return self._testing.meters

    def infer(self, model: Any, features: Any) -> Any:
        # A layer may update a metric, whose variables are in no checkpoint and no export.
        with recording.resting(_metrics_of(model)):
            return with_autograph(model.__call__)(features, training=False)

    def postprocess(self, outputs: Any) -> PerExample:
        if isinstance(outputs, Mapping) or len(flat := tf.nest.flatten(outputs)) == 1:
            return super().postprocess(outputs if isinstance(outputs, Mapping) else flat[0])
        names = keras_fields.declared_names(self._spare, "output") or [
            f"output_{n}" for n in range(len(flat))
        ]
        return dict(zip(tf.nest.flatten(names), flat, strict=True))


def _has_the_usual_step(model: Any) -> bool:
    methods = (model.train_step, model.compute_loss)
    return all(method.__module__.startswith(("keras.", "tf_keras.")) for method in methods)


def _outputs_for_blanks(model: Any, features: Any) -> Any:
    """Only their shapes matter. The call makes a subclassed model's variables."""
    try:
        return model(features, training=False)
    except tf.errors.InvalidArgumentError:
        if keras_fields.declared(model, "input") is None:
            raise
    # It rejects zeros, as a lookup with num_oov_indices=0 does. A trace needs no values.
    traced = tf.function(lambda x: model(x, training=False)).get_concrete_function(features)
    return tf.nest.map_structure(
        lambda x: tf.zeros([size or 1 for size in x.shape], x.dtype), traced.structured_outputs
    )


def _logs_with_loss(model: Any, step: Callable[[Any], Any], data: Any) -> Any:
    """tf_keras's steps do not log the result of a `compute_loss` that the user wrote."""
    if isinstance(model, keras.Model) or type(model).compute_loss is tf_keras.Model.compute_loss:
        return with_autograph(step)(data)
    with recording.noting_losses(model) as losses:
        logs = with_autograph(step)(data)
    if len(losses) != 1 or "loss" in _metrics_of(model):
        return logs
    return {"loss": losses[0], **(logs or {})}


def _metrics_of(model: Any) -> dict[str, Any]:
    """By the names that `fit` logs them under."""
    found: dict[str, Any] = {}
    for metric in model.metrics:
        if isinstance(metric, keras.Metric) and metric.name == "compile_metrics":
            found |= internals.metrics_within(metric)
        else:
            found[metric.name] = metric
    return found


@contextlib.contextmanager
def _without_its_optimizer(model: Any) -> Iterator[None]:
    held = [n for n, x in vars(model).items() if isinstance(x, (*_OPTIMIZERS, recording.Recorder))]
    with contextlib.ExitStack() as stack:
        for name in {"optimizer", *held}:
            stack.enter_context(recording.standing_in(model, name, recording.Recorder()))
        yield
