"""The base class of tasks whose training step belongs to another library, such as Keras."""

import abc
import enum
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from data_io import dataset, pipeline
from data_io.dataset import Data, DataOptions
from data_io.hints import Hints
from data_io.sources.source import Source
from tasks.base import Task
from tasks.protocols import KerasMetrics, PerExample

_EMPTY: Mapping[str, Any] = types.MappingProxyType({})


class RecordedStep(NamedTuple):
    """The results of another library's step on one batch.

    Every tensor but the gradients has a row for each example.
    """

    metrics: PerExample  # The metrics that are means, and the loss.
    gradients: Sequence[tuple[Any, Any]] = ()  # (gradient, variable) pairs, of the batch's loss.
    metric_inputs: Mapping[str, Sequence[tf.Tensor]] = (
        _EMPTY  # What to feed each of `keras_metrics`.
    )
    observed: PerExample = _EMPTY  # What to bring to the host for `summarize`.


class Feature(enum.Enum):
    """A behaviour of `from_keras` that a stored run can have turned off, to keep its results.

    The values are what run.json stores.
    """

    # A float64 field is cast to the dtype that the model takes, so that an id stays whole.
    # Without this, all such fields become float32.
    INPUT_DTYPES = "input_dtypes"
    # A dataset of single (features, targets) examples is told from one of batches by the model's
    # input shape. Without this, pairs whose first axes are equal are taken for batches.
    BATCHING_OF_PAIRS = "batching_of_pairs"
    # A tf_keras model is refused if a layer's `trainable` was changed after `compile`.
    TRAINABLE_CHECK = "trainable_check"


class Adapter(Task, KerasMetrics):
    """A task that wraps another library's steps, which call the model and take its gradients.

    The `RecordedStep` that a step returns stands wherever another task has the model's outputs.
    These methods are not on `Task`, so that they clash with no name in users' tasks.
    """

    disabled_features: Sequence[str] = ()  # Values of `Feature`. The trainer sets them for a run.

    def is_enabled(self, feature: Feature) -> bool:
        """Returns whether the current run has this feature. A new run has them all."""
        return feature.value not in self.disabled_features

    @abc.abstractmethod
    def train_step(self, model: Any, batch: pipeline.Batch) -> RecordedStep:
        """Runs the library's training step, and returns its gradients without applying them.

        The step is told that there is one replica. The trainer averages over the real ones.
        """

    @abc.abstractmethod
    def test_step(self, model: Any, batch: pipeline.Batch) -> RecordedStep:
        """Runs the library's evaluation step on a batch, which may be padded."""

    @abc.abstractmethod
    def infer(self, model: Any, features: Any) -> Any:
        """Calls the model for inference, and returns the outputs that `postprocess` takes."""

    @abc.abstractmethod
    def create_variables(self, model: Any, blank: pipeline.Batch) -> None:
        """Creates the variables that a first step would create, given a batch of zeros."""

    @abc.abstractmethod
    def optimization(self) -> Mapping[str, Any]:
        """Returns the library's values for fields of `Optimization`. The user's override them."""

    def settings(self) -> Mapping[str, Any]:
        """Returns the fields of `Settings` that the library's own trainer would have run with."""
        return {}

    def notices(self) -> Iterable[str]:
        """Returns messages to print as a run starts."""
        return ()

    def reference_loss(self, batch: pipeline.Batch, outputs: Any) -> tf.Tensor | None:
        """Returns the loss of synthetic outputs, by which the trainer notices an edited loss.

        Returns None if any such edit would show in the task's config.
        """
        return None

    def batch_pairs(self, pairs: tf.data.Dataset) -> tf.data.Dataset:
        """Batches a user's dataset of (features, targets), if its elements are single examples."""
        return pairs

    def default_data(self) -> tuple[str | None, str | None]:
        """Returns the paths to train and to validate on, for when the user names none."""
        return None, None

    def open_splits(self, data: Data, options: DataOptions, hints: Hints) -> dict[str, Source]:
        """Opens the data as a source for each split. Override it to read a library's format."""
        return dataset.open_splits(data, options, hints=hints)

    def losses(self, targets: Any, outputs: RecordedStep) -> PerExample:
        return {"loss": outputs.metrics["loss"]}

    def metrics(self, targets: Any, outputs: RecordedStep) -> PerExample:
        return {name: rows for name, rows in outputs.metrics.items() if name != "loss"}

    def metric_inputs(self, name: str, targets: Any, outputs: RecordedStep) -> Sequence[tf.Tensor]:
        return outputs.metric_inputs.get(name, ())

    def observe(self, targets: Any, outputs: RecordedStep) -> PerExample:
        return outputs.observed
