"""A task is one replica's view of a problem. It never scales a loss or touches the optimizer."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from data_io import pipeline
from data_io.base.errors import UserError
from data_io.base.internals import skip_autograph
from data_io.base.optional import inherit_matching
from data_io.schema import Schema
from data_io.sources.source import Example, Source
from tasks.objectives import CurrentStep
from tasks.protocols import PROTOCOLS, Observed, PerExample

# By name, since a user may add tasks of their own to this package.
skip_autograph(__name__, "tasks.protocols", "tasks.adapter")
skip_autograph("tasks.classification", "tasks.detection", "tasks.models")
skip_autograph("tasks.arrays", "tasks.tables")
skip_autograph("tasks.transforms", "tasks.adapters", "tasks.garden", "tasks.segmentation")

F = TypeVar("F", bound=Callable[..., Any])
_WITHOUT_THE_MODEL = "is_without_the_model"


def without_the_model(summarize: F) -> F:
    """Marks a `summarize` that reads no variable. Training then goes on while it runs."""
    vars(summarize)[_WITHOUT_THE_MODEL] = True
    return summarize


def is_without_the_model(summarize: Callable[..., Any]) -> bool:
    return hasattr(summarize, _WITHOUT_THE_MODEL)


class Task(abc.ABC):
    """Implement `preprocess`, `build_model` and `losses`. The rest have defaults."""

    monitor = "loss"  # The validation metric that picks the best checkpoint.
    higher_is_better = False
    vectorized = False  # If true, `preprocess` gets many examples at once, and [n, 2] seeds.
    step = CurrentStep()  # How many steps are done, as a float32 tensor. For annealing a loss.

    # The trainer sets these before it calls anything but `fields`. `identity` has only the first.
    schema: Schema
    fitted: Mapping[str, Any]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        inherit_matching(cls, PROTOCOLS)

    def fields(self, schema: Schema) -> Sequence[str]:
        """The fields to read, of those that the data has."""
        return list(schema.fields)

    def identity(self) -> Mapping[str, Any]:
        """Settings, as JSON, that give the weights their meaning. A resume may not change them.

        The data, the shapes and the model's layers are compared without being named here.
        """
        return {}

    def fit(self, source: Source) -> Mapping[str, Any]:
        """JSON facts about the training split. Worked out once, and kept as `self.fitted`."""
        return {}

    def check(self, source: Source) -> None:  # noqa: B027
        """Raises UserError if a split does not suit the task, before any time is spent on it."""

    def input_fn(
        self, context: tf.distribute.InputContext, plan: pipeline.Plan
    ) -> tf.data.Dataset | None:
        """This worker's batches. An override may wrap these, or give (features, targets)."""
        return pipeline.batches(context, plan, self.preprocess, self.vectorized)

    def preprocess(self, example: Example, seed: tf.Tensor | None) -> tuple[Any, Any]:
        """(features, targets) of static shape. Without a seed, there must be no augmentation."""
        raise UserError(f"{type(self).__name__} must implement `preprocess` or `input_fn`.")

    @abc.abstractmethod
    def build_model(self) -> Any:
        """A new tf_keras or Keras 3 model that takes the features."""

    def initialize(self, model: Any) -> None:  # noqa: B027
        """Loads starting weights. Called for a new run only: not to resume, evaluate or export."""

    @abc.abstractmethod
    def losses(self, targets: Any, outputs: Any) -> PerExample:
        """Named terms with one value an example, or `Weighted` ones. Their sum is minimised."""

    def metrics(self, targets: Any, outputs: Any) -> PerExample:
        """Figures with one value an example, which are reported as means, or `Weighted` ones."""
        return {}

    def observe(self, targets: Any, outputs: Any) -> PerExample:
        """Small tensors to bring to the host in evaluation, for `summarize` and `exhibits`."""
        return {}

    def summarize(self, observed: Observed, source: Source | None) -> Mapping[str, Any]:
        """Figures that are not means, such as average precision."""
        return {}

    def postprocess(self, outputs: Any) -> PerExample:
        """What the export answers."""
        return outputs if isinstance(outputs, Mapping) else {"output": outputs}


def has_own_input(task: Task) -> bool:
    """Whether the task overrides `input_fn`."""
    return type(task).input_fn is not Task.input_fn
