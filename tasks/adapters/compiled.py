"""`from_keras`: a compiled Keras model as a task. Its own `train_step` and `test_step` are run."""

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
from data_io.schema import Example, Schema
from data_io.sources import statistics
from data_io.sources.source import Source
from tasks import internals
from tasks.adapter import Adapter, Feature, RecordedStep
from tasks.adapters import keras_fields, keras_steps, recording
from tasks.adapters.errors import as_user_error
from tasks.adapters.evaluation import EvaluationStep
from tasks.adapters.keras_fields import SAMPLE_WEIGHT, FitArguments, Names
from tasks.adapters.keras_steps import metrics_by_name
from tasks.protocols import PerExample

_PAIRS_PER_BATCH = 256  # Any size would do: the trainer batches a user's dataset anew.
_INTEGER_COLUMNS = "integer_columns"  # A key of `fitted`.


def from_keras(
    build: Callable[[], Any], x: Names = None, y: Names = None, sample_weight: Names = None
) -> "CompiledModel":
    """Makes a task that trains a compiled Keras model as `fit` would.

    The fields need naming only if the data calls them neither as the model calls its inputs and
    outputs, nor `x`, `y` and `sample_weight`.

    Args:
        build: A function that returns a new, compiled model of tf_keras or Keras 3.
        x: The fields that are the model's inputs, in the structure in which `fit` would get the
            arrays: a name, or a list or a dict of names.
        y: The fields that are its targets, likewise.
        sample_weight: The fields that weigh its examples, likewise.

    Raises:
        UserError: If `build` is a model, or anything else but a function.
    """
    if isinstance(build, keras.Model | tf_keras.Model) or not callable(build):
        raise UserError(
            "from_keras takes a function that builds and compiles the model, and not the model: "
            "Lockstep builds it where it will run."
        )
    return CompiledModel(build, x, y, sample_weight)


@dataclasses.dataclass
class CompiledModel(Adapter):
    """The task that `from_keras` returns.

    Besides the model that is trained, it builds a host copy that no strategy holds. That copy
    tells the model's inputs and its optimizer's settings, and its metrics add up an evaluation.
    """

    build: Callable[[], Any]
    x: Names = None
    y: Names = None
    sample_weight: Names = None

    _host_copy_has_variables = False

    # The model and its host copy.

    def build_model(self) -> Any:
        model = self._build_and_check()
        if model is self._host_copy:
            raise UserError("The function for from_keras must make a new model at each call.")
        if self.is_enabled(Feature.TRAINABLE_CHECK):
            _refuse_changed_trainable(model)
        return model

    def _build_and_check(self) -> Any:
        model = self.build()
        if not isinstance(model, keras.Model | tf_keras.Model):
            raise UserError("The function for from_keras must return a Keras model.")
        optimizer = getattr(model, "optimizer", None)
        if optimizer is None:
            raise UserError("The model for from_keras has no optimizer. Call its `compile`.")
        other_optimizers = [
            name
            for name, value in vars(model).items()
            if isinstance(value, keras_steps.OPTIMIZER_CLASSES) and value is not optimizer
        ]
        if other_optimizers:
            raise UserError(
                f"The model has further optimizers ({abridged(other_optimizers)}). Write a task "
                "with an objective for each: see docs/custom-loop.md."
            )
        return model

    @property
    def _host_copy(self) -> Any:
        return self._holder_of_spare[0]

    @functools.cached_property
    def _holder_of_spare(self) -> tuple[Any]:
        """Holds the host copy in a tuple, as an export would save a model that is an attribute.

        Do not rename this: runs store the copy's adapted layers under the attribute's name.
        """
        with tf.init_scope(), tf.device("CPU:0"), self._host_numbering:
            return (self._build_and_check(),)

    @functools.cached_property
    def _host_numbering(self) -> internals.SeparateNumbering:
        """Gives the host copy's metrics the names of the model's, which is numbered afresh."""
        return internals.SeparateNumbering()

    def _host_copy_with_variables(self) -> Any:
        host_copy = self._host_copy
        if not self._host_copy_has_variables:
            with tf.init_scope(), self._host_numbering:
                self.create_variables(host_copy, self._blank_batch)
            self._host_copy_has_variables = True
        return host_copy

    def create_variables(self, model: Any, blank: Batch) -> None:
        self._blank_batch = blank
        action = "Calling the model on the data"
        if self._reads_pairs:
            action += ", which must yield single examples and not batches,"
        with as_user_error(action):
            # Outside a replica, a layer could not update a metric of its own.
            with recording.metrics_disabled(metrics_by_name(model)):
                outputs = keras_steps.call_on_zeros(model, blank.features)
            targets = blank.targets if self._reads_pairs else blank.targets.get("y")
            if targets is not None and getattr(model, "loss", None):
                internals.build_compiled_parts(model, targets, outputs)
            elif isinstance(model, tf_keras.Model) and keras_steps.has_stock_step(model):
                # With only `add_loss`, the loss's metric would appear between two replicas' steps.
                model.compiled_loss.build(outputs)

    def optimization(self) -> Mapping[str, Any]:
        optimizer = self._host_copy.optimizer
        # Under mixed_float16, `compile` wraps it in a LossScaleOptimizer.
        optimizer = getattr(optimizer, "inner_optimizer", optimizer)
        # `load_model` builds the optimizer, even one that was saved before its first step.
        internals.mark_as_new_if_unused(optimizer)
        return {"optimizer": optimizer}

    def identity(self) -> Mapping[str, Any]:
        return {"x": self.x, "y": self.y, SAMPLE_WEIGHT: self.sample_weight}

    def notices(self) -> Iterator[str]:
        if not self._reads_pairs:
            arguments = zip(("x", "y", SAMPLE_WEIGHT), self._arguments(self.schema), strict=True)
            choices = [f"{name} = {fields}" for name, fields in arguments if fields is not None]
            yield f"The model gets {', '.join(choices)}."
        losses = tf.nest.flatten(getattr(self._host_copy, "loss", None))
        if any(getattr(loss, "reduction", None) == "sum" for loss in losses):
            yield (
                "The loss is a sum over what one replica holds at once, so results depend on the "
                "topology. With its usual reduction, they do not."
            )

    # The data.

    @property
    def _reads_pairs(self) -> bool:
        """Whether the data is a user's dataset of (features, targets), which has no fields."""
        return not self.schema.fields

    def _arguments(self, schema: Schema) -> FitArguments:
        named = FitArguments(self.x, self.y, self.sample_weight)
        return keras_fields.choose_fields(self._host_copy, schema, named)

    @property
    def _inputs_by_field(self) -> dict[str, Any]:
        return keras_fields.inputs_by_field(self._host_copy, self._arguments(self.schema).x)

    @property
    def _input_dtypes(self) -> dict[str, str]:
        """The dtype of each field that must not become float32, which would round a large id."""
        if not self.is_enabled(Feature.INPUT_DTYPES):
            return {}
        inputs = self._inputs_by_field
        dtypes = {name: tf.as_dtype(tensor.dtype).name for name, tensor in inputs.items()}
        dtypes |= dict.fromkeys(self.fitted.get(_INTEGER_COLUMNS, ()), "int64")
        return {
            name: dtype for name, dtype in dtypes.items() if "int" in dtype or dtype == "float64"
        }

    def fields(self, schema: Schema) -> Sequence[str]:
        names = tf.nest.flatten(self._arguments(schema))
        return [name for name in dict.fromkeys(names) if name]

    def check(self, source: Source) -> None:
        rule = "a Keras model cannot take a gap. Fill it in, or use arrays.gin"
        for name, field in source.schema.fields.items():
            if field.kind and field.dtype != "string":
                statistics.require_rows(source, name, np.isfinite, rule)
        self._fit_integer_columns(source)
        for name, dtype in self._input_dtypes.items():
            if "int" in dtype and source.schema.fields[name].dtype == "float64":
                rule = f"the model takes it as {dtype}. Use whole numbers below 2**53"
                statistics.require_rows(source, name, keras_fields.is_exact_integer, rule)

    def _fit_integer_columns(self, source: Source) -> None:
        """Notes which columns a subclassed model takes as integers, once, from training data.

        This is not `fit`, because a task that overrides that cannot be given a tf.data.Dataset.
        """
        if not self.is_enabled(Feature.INPUT_DTYPES) or _INTEGER_COLUMNS in self.fitted:
            return
        if source.schema.is_table and self.vectorized and not self._inputs_by_field:
            x = self._arguments(self.schema).x
            columns = keras_fields.integer_columns(self._build_and_check, x, source)
            self.fitted = {**self.fitted, _INTEGER_COLUMNS: columns}

    @property
    def vectorized(self) -> bool:  # type: ignore[override]
        """False if there are images, which are decoded one at a time."""
        return all(field.dtype != "string" for field in self.schema.fields.values())

    def preprocess(self, example: Example, seed: tf.Tensor | None) -> tuple[Any, Any]:
        def convert(name: str) -> tf.Tensor:
            value = example[name]
            if value.dtype == tf.string:
                return self._decode_image(name, value)
            if value.dtype == tf.float64:  # As all of a table's numbers are.
                return tf.cast(value, self._input_dtypes.get(name, tf.float32))
            return value

        arguments = self._arguments(self.schema)
        targets = {}
        if arguments.y:
            targets["y"] = arguments.y
        if arguments.sample_weight:
            targets[SAMPLE_WEIGHT] = arguments.sample_weight
        return tf.nest.map_structure(convert, keras_fields.lists_to_tuples((arguments.x, targets)))

    def _decode_image(self, name: str, encoded: tf.Tensor) -> tf.Tensor:
        """Returns pixels from 0 to 255 at the input's size, like `image_dataset_from_directory`."""
        shape: Any = getattr(self._inputs_by_field.get(name), "shape", ())
        if len(shape) != 4 or None in tuple(shape)[1:]:
            raise UserError(
                f"'{name}' is text, or an encoded image. For images, give the model an Input of a "
                "fixed height and width. For text, write a task whose `preprocess` makes numbers."
            )
        _, height, width, channels = shape
        pixels = decode.decode(encoded)
        if channels == 1:
            pixels = tf.image.rgb_to_grayscale(pixels)
        return tf.image.resize(pixels, (height, width))

    def batch_pairs(self, pairs: tf.data.Dataset) -> tf.data.Dataset:
        if self.is_enabled(Feature.BATCHING_OF_PAIRS) and not self._is_batched(pairs):
            return pairs.batch(_PAIRS_PER_BATCH)
        return pairs

    def _is_batched(self, pairs: tf.data.Dataset) -> bool:
        shape = tf.nest.flatten(pairs.element_spec[0])[0].shape
        first_input = tf.nest.flatten(keras_fields.declared_tensors(self._host_copy, "input"))[0]
        if shape.rank and (shape[0] is None or user_datasets.has_batching_step(pairs)):
            return True
        return first_input is not None and shape.rank == len(first_input.shape)

    def _step_data(self, batch: Batch) -> Any:
        """Returns a batch as `fit` would hand it to a step."""
        if self._reads_pairs:
            return batch.features, batch.targets
        if SAMPLE_WEIGHT in batch.targets:
            return batch.features, batch.targets.get("y"), batch.targets[SAMPLE_WEIGHT]
        if batch.targets:
            return batch.features, batch.targets["y"]
        # A step would take a bare tuple of inputs for (x, y).
        return (batch.features,) if isinstance(batch.features, tuple) else batch.features

    # The steps.

    def train_step(self, model: Any, batch: Batch) -> RecordedStep:
        def step(batch: Batch) -> Any:
            return keras_steps.call_step(model, model.train_step, self._step_data(batch))

        with keras_steps.with_recording_optimizer(model):
            return recording.record_training_step(
                "The model's `train_step`", step, batch, metrics_by_name(model)
            )

    def test_step(self, model: Any, batch: Batch) -> RecordedStep:
        def step(batch: Batch) -> Any:
            return keras_steps.call_step(model, model.test_step, self._step_data(batch))

        return self._evaluation.run(step, batch, metrics_by_name(model))

    @functools.cached_property
    def _evaluation(self) -> EvaluationStep:
        step_name = "The model's `test_step`, which validation needs unless --holdout is 0,"
        return EvaluationStep(step_name, metrics_by_name(self._host_copy_with_variables()))

    def keras_metrics(self) -> Mapping[str, Any]:
        return self._evaluation.host_metrics

    def reference_loss(self, batch: Batch, outputs: Any) -> tf.Tensor:
        host_copy = self._host_copy_with_variables()
        if not keras_steps.has_stock_step(host_copy):
            return self.train_step(host_copy, batch).metrics["loss"]
        _, targets, weights = keras.utils.unpack_x_y_sample_weight(self._step_data(batch))
        return internals.compiled_loss(host_copy, targets, outputs, weights)

    def infer(self, model: Any, features: Any) -> Any:
        # A layer may update a metric, whose variables are in no checkpoint and no export.
        with recording.metrics_disabled(metrics_by_name(model)):
            return with_autograph(model.__call__)(features, training=False)

    def postprocess(self, outputs: Any) -> PerExample:
        if isinstance(outputs, Mapping):
            return outputs
        tensors = tf.nest.flatten(outputs)
        if len(tensors) == 1:
            return super().postprocess(tensors[0])
        names = keras_fields.declared_names(self._host_copy, "output")
        if not names:
            names = [f"output_{index}" for index in range(len(tensors))]
        return dict(zip(tf.nest.flatten(names), tensors, strict=True))


def _refuse_changed_trainable(model: Any) -> None:
    if layers := internals.trainable_changed_since_compile(model):
        raise UserError(
            f"`trainable` of {abridged(layers)} was changed after `compile`, and tf_keras's "
            "`fit` would ignore that. Call `compile` after the change."
        )
