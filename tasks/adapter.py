"""The base class of tasks whose training step belongs to another library, such as Keras."""

import abc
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

_NOTHING: Mapping[str, Any] = types.MappingProxyType({})


class Stepped(NamedTuple):
    """What another library's step made of one batch. All but the gradients have a row for each."""

    figures: PerExample  # The loss among them.
    gradients: Sequence[tuple[Any, Any]] = ()  # Of the batch's loss, each with its variable.
    measured: Mapping[str, Sequence[tf.Tensor]] = _NOTHING  # For each of the `keras_metrics`.
    observed: PerExample = _NOTHING


class Adapter(Task, KerasMetrics):
    """A task around another library's steps, which call the model and take its gradient themselves.

    Its `Stepped` stands wherever another task has the model's outputs.
    """

    disabled_features: Sequence[str] = ()  # The trainer sets it, from the run's `Rules`.

    @abc.abstractmethod
    def train_step(self, model: Any, batch: pipeline.Batch) -> Stepped:
        """It is told that there is one replica. The trainer averages over all that there are."""

    @abc.abstractmethod
    def test_step(self, model: Any, batch: pipeline.Batch) -> Stepped: ...

    @abc.abstractmethod
    def infer(self, model: Any, features: Any) -> Any:
        """What `postprocess` gets."""

    @abc.abstractmethod
    def complete(self, model: Any, blank: pipeline.Batch) -> None:
        """Makes any variables that a first step would make."""

    @abc.abstractmethod
    def optimization(self) -> Mapping[str, Any]:
        """Fields of `Optimization`. Each serves unless the user has set it."""

    def settings(self) -> Mapping[str, Any]:
        """The fields of `Settings` that the library's own trainer would have run with."""
        return {}

    def notices(self) -> Iterable[str]:
        """What the user should hear as a run starts."""
        return ()

    def loss_of(self, batch: pipeline.Batch, outputs: Any) -> tf.Tensor | None:
        """For noticing an edit to the loss, given made-up outputs. None if its config shows any."""
        return None

    def as_batches(self, pairs: tf.data.Dataset) -> tf.data.Dataset:
        """A user's dataset of (features, targets), batched if its elements are single examples."""
        return pairs

    def own_data(self) -> tuple[str | None, str | None]:
        """To train and to validate on, if the user names none."""
        return None, None

    def open_splits(self, data: Data, options: DataOptions, hints: Hints) -> dict[str, Source]:
        return dataset.open_splits(data, options, hints=hints)

    def losses(self, targets: Any, outputs: Stepped) -> PerExample:
        return {"loss": outputs.figures["loss"]}

    def metrics(self, targets: Any, outputs: Stepped) -> PerExample:
        return {name: rows for name, rows in outputs.figures.items() if name != "loss"}

    def metric_inputs(self, name: str, targets: Any, outputs: Stepped) -> Sequence[tf.Tensor]:
        return outputs.measured.get(name, ())

    def observe(self, targets: Any, outputs: Stepped) -> PerExample:
        return outputs.observed
