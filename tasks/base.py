"""`Task`, the class that you subclass to train a model of your own."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

import tensorflow as tf

from data_io import pipeline
from data_io.base.errors import UserError
from data_io.base.internals import skip_autograph
from data_io.base.optional import inherit_matching, with_defaults
from data_io.schema import Example, Schema
from data_io.sequences.options import Buckets, Packing
from data_io.sources.source import Source
from tasks.objectives import CurrentStep
from tasks.protocols import PROTOCOLS, DataPreferences, Observed, PerExample

# The modules are listed one by one, so that tasks which users add to this package keep AutoGraph.
skip_autograph(
    __name__,
    "tasks.adapter",
    "tasks.adapters",
    "tasks.arrays",
    "tasks.classification",
    "tasks.detection",
    "tasks.garden",
    "tasks.hub",
    "tasks.models",
    "tasks.protocols",
    "tasks.segmentation",
    "tasks.tables",
    "tasks.transforms",
)

Method = TypeVar("Method", bound=Callable[..., Any])
_WITHOUT_THE_MODEL = "is_without_the_model"


class Task(abc.ABC):
    """What to learn: how an example becomes tensors, the model, and a loss for each example.

    Implement `preprocess`, `build_model` and `losses`. Every other member has a default. A task is
    written as if there were one replica: it never scales a loss or touches the optimizer.

    A task may also define any member of the classes in `tasks.protocols`, for reports, exports and
    other kinds of loss. Those are found by name, so there is nothing more to inherit from.

    Attributes:
        monitor: The validation metric that picks the best checkpoint.
        higher_is_better: Whether the best checkpoint has the highest `monitor`, or the lowest.
        vectorized: Whether `preprocess` gets many examples at once, with seeds of shape
            [examples, 2]. That is far faster for small examples, such as the rows of a table.
        step: The number of steps done, as a float32 tensor, for annealing a loss. In evaluation it
            is the checkpoint's step. It can be read only in `losses`, `metrics` and `observe`.
        schema: The data's fields and classes. The trainer sets it before it calls any method other
            than `fields`.
        fitted: What `fit` returned. The trainer sets it before it calls any method other than
            `fields`, `identity` and `fit`.
    """

    monitor = "loss"
    higher_is_better = False
    vectorized = False
    step = CurrentStep()

    schema: Schema
    fitted: Mapping[str, Any]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        inherit_matching(cls, PROTOCOLS)

    def fields(self, schema: Schema) -> Sequence[str]:
        """Chooses the fields to read. It is called first, as the data is opened.

        Args:
            schema: All the fields that the data has.

        Returns:
            The names of the fields that `preprocess` needs. The default is all of them.
        """
        return list(schema.fields)

    def identity(self) -> Mapping[str, Any]:
        """Names the settings that give the weights their meaning, so that a resume keeps them.

        It is called at every start. The data, the shapes and the model's layers are compared
        without being named here.

        Returns:
            JSON values by name. A resume is refused if they differ from the run's.
        """
        return {}

    def fit(self, source: Source) -> Mapping[str, Any]:
        """Computes statistics of the training split, such as a mean or a vocabulary.

        It is called once, when a run begins. The result is stored with the run, and is
        `self.fitted` from then on: in training, at a resume, in evaluation and in an export.

        Args:
            source: The training examples.

        Returns:
            JSON values by name.
        """
        return {}

    def check(self, source: Source) -> None:  # noqa: B027
        """Refuses a split that does not suit the task, before any time is spent on it.

        Args:
            source: A split that is about to be trained on or evaluated.

        Raises:
            UserError: With the cause and the fix, if the task cannot use the split.
        """

    def input_fn(
        self, context: tf.distribute.InputContext, plan: pipeline.Plan
    ) -> tf.data.Dataset | None:
        """Builds one worker's input pipeline, for training or for evaluation.

        The default reads the data and applies `preprocess`. To work on whole batches, override it
        and map over what `super().input_fn` returns. To read data of your own, return batches of
        `(features, targets)` instead.

        Args:
            context: Which worker this is, and how many there are.
            plan: What to read. `plan.split` names the split, `plan.training` says whether it will
                be trained on, and `plan.start` is the number of examples that are already done.

        Returns:
            A dataset of `tasks.Batch` or of `(features, targets)`, or None if there is nothing to
            evaluate on.
        """
        return pipeline.batches(context, plan, self.preprocess, self.vectorized)

    def preprocess(self, example: Example, seed: tf.Tensor | None) -> tuple[Any, Any]:
        """Turns one example into the model's input and the targets of the loss.

        It is traced into the input pipeline, and into an export.

        Args:
            example: A tensor for each field that `fields` named.
            seed: In training, a seed for `tf.random.stateless_*` ops. In evaluation and in an
                export it is None, and there must be no augmentation.

        Returns:
            `(features, targets)`. Each is a tensor or a nest of tensors, of static shape.

        Raises:
            UserError: If the task implements neither this method nor `input_fn`.
        """
        raise UserError(f"{type(self).__name__} must implement `preprocess` or `input_fn`.")

    @abc.abstractmethod
    def build_model(self) -> Any:
        """Builds the model. It may be called more than once, and must make new variables each time.

        Returns:
            A tf_keras or Keras 3 model that takes a batch of features.
        """

    def initialize(self, model: Any) -> None:  # noqa: B027
        """Loads starting weights. It is called only when a new run starts without `init_from`.

        Args:
            model: What `build_model` returned. A layer that is frozen here stays frozen for the
                whole run, resumes included.
        """

    @abc.abstractmethod
    def losses(self, targets: Any, outputs: Any) -> PerExample:
        """Computes the terms of the loss, in training and in evaluation. Their sum is minimised.

        To get the model's input too, as a teacher needs, add a third parameter called `features`.
        `metrics` may do the same.

        Args:
            targets: A batch of the targets from `preprocess`.
            outputs: The model's outputs for that batch.

        Returns:
            Each term by name, as a tensor with one value for each example, or as `tasks.Weighted`.
            Do not average or scale them: the trainer takes the mean over the global batch.
        """

    def metrics(self, targets: Any, outputs: Any) -> PerExample:
        """Computes metrics that are reported as means, in training and in evaluation.

        Args:
            targets: A batch of the targets from `preprocess`.
            outputs: The model's outputs for that batch.

        Returns:
            Each metric by name, as a tensor with one value for each example, or as
            `tasks.Weighted`.
        """
        return {}

    def observe(self, targets: Any, outputs: Any) -> PerExample:
        """Picks the tensors that evaluation brings to the host, for `summarize` and the report.

        Args:
            targets: A batch of the targets from `preprocess`.
            outputs: The model's outputs for that batch.

        Returns:
            Tensors by name, each with a row for each example. Keep them small, since the host holds
            the rows of the whole split.
        """
        return {}

    def summarize(self, observed: Observed, source: Source | None) -> Mapping[str, Any]:
        """Computes metrics that are not means, such as average precision.

        It runs on the host at the end of each evaluation. If it reads no variable, decorate it with
        `tasks.without_the_model`.

        Args:
            observed: What `observe` returned, as arrays with a row for each example of the split.
            source: The examples, in the order of those rows. It is None if they have no indexes, as
                with a `tf.data.Dataset` of your own.

        Returns:
            JSON values by name. They are logged with the other metrics.
        """
        return {}

    def postprocess(self, outputs: Any) -> PerExample:
        """Turns the model's outputs into the predictions that an export returns.

        Args:
            outputs: The model's outputs for a batch.

        Returns:
            Tensors by name, each with a row for each example. The default is the outputs as they
            are, under the name `output` unless they are already a dict.
        """
        if isinstance(outputs, Mapping):
            return outputs
        return {"output": outputs}


def without_the_model(summarize: Method) -> Method:
    """Marks a `summarize` method that reads no variable, so that training goes on while it runs."""
    vars(summarize)[_WITHOUT_THE_MODEL] = True
    return summarize


def is_without_the_model(summarize: Callable[..., Any]) -> bool:
    """Returns whether the method is decorated with `without_the_model`."""
    return hasattr(summarize, _WITHOUT_THE_MODEL)


def row_format_of(task: Task) -> Packing | Buckets | None:
    """Returns what the task's `sequences` does, if it has that method."""
    return with_defaults(task, DataPreferences).sequences()


def schema_for_preprocess(task: Task) -> Schema:
    """Returns the fields that `preprocess` gets: those of the data, or of rows of its sequences."""
    row_format = row_format_of(task)
    return row_format.row_schema(task.schema) if row_format else task.schema


def has_own_input(task: Task) -> bool:
    """Returns whether the task's batches may differ from the standard ones.

    By default, that is whether it overrides `input_fn`. A task can define a `has_own_input`
    property to answer for itself.
    """
    if hasattr(type(task), "has_own_input"):
        return cast(Any, task).has_own_input
    return type(task).input_fn is not Task.input_fn
