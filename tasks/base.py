"""A task is one replica's view of a problem. It never scales a loss or touches the optimizer."""

import abc
import copy
import dataclasses
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import tensorflow as tf

from data_io import dataset, pipeline
from data_io.dataset import Data, DataOptions
from data_io.errors import UserError
from data_io.hints import Hints
from data_io.internals import skip_autograph
from data_io.schema import Schema
from data_io.sources.source import Example, Source
from tasks import confusion, weights
from tasks.exhibits import Answers, Exhibit, Table
from tasks.objectives import CurrentStep, MovingAverage, Objective

# By name, since a user may add tasks of their own to this package.
skip_autograph(__name__, "tasks.classification", "tasks.detection", "tasks.models")
skip_autograph("tasks.arrays", "tasks.tables")
skip_autograph("tasks.transforms", "tasks.adapters", "tasks.garden", "tasks.segmentation")

PerExample = Mapping[str, tf.Tensor]  # Named tensors whose first axis is the batch.
Observed = Mapping[str, np.ndarray]  # What `observe` gave, a row for each example of a source.
Resummarize = Callable[[np.ndarray], Mapping[str, float | None]]
Serve = Callable[[Mapping[str, tf.Tensor]], PerExample]
F = TypeVar("F", bound=Callable[..., Any])
UNQUANTIZED = "unquantized"  # A name scope, whose ops stay in floats in an int8 export.
_NOTHING: Mapping[str, Any] = types.MappingProxyType({})
_WITHOUT_THE_MODEL = "is_without_the_model"


def without_the_model(summarize: F) -> F:
    """Marks a `summarize` that reads no variable. Training then goes on while it runs."""
    vars(summarize)[_WITHOUT_THE_MODEL] = True
    return summarize


def is_without_the_model(summarize: Callable[..., Any]) -> bool:
    return hasattr(summarize, _WITHOUT_THE_MODEL)


@dataclasses.dataclass(frozen=True)
class Variant:
    """Another model for the same problem, for `diagnose` to time."""

    name: str
    task: "Task"
    binding: str  # The gin line that chooses it.
    note: str = "Another model, which may be less accurate."


class Portable(NamedTuple):
    """A model of images, as TFLite and ONNX can hold it: from pixels to numbers."""

    size: tuple[int, int]  # Of the uint8 [N, height, width, 3] pixels that it takes.
    answer: Callable[[tf.Tensor], PerExample]
    # From what stands for `answer`, and a batch's features, to what stands for the model's outputs.
    outputs: Callable[[Callable[[np.ndarray], Observed], Any], Any]
    facts: Mapping[str, Any] = _NOTHING  # JSON, which the file holds beside the classes.


class Task(abc.ABC):
    """Implement `preprocess`, `build_model` and `losses`. The rest have defaults."""

    monitor = "loss"  # The validation metric that picks the best checkpoint.
    higher_is_better = False
    vectorized = False  # If true, `preprocess` gets many examples at once, and [n, 2] seeds.
    whole_batch = False  # If true, `losses` and `metrics` get the whole global batch.
    in_turn = False  # If true, each objective's gradient is taken after the one before is updated.
    step = CurrentStep()  # How many steps are done, as a float32 tensor. For annealing a loss.
    answer_format: type[Answers] = Answers  # How `predict` writes and draws the export's answers.
    reads_masks = False  # Whether to look for them. Loose images then get the field `mask`.
    # Whether a CSV file is its columns, and not a list of images. None goes by what the file holds.
    reads_columns: bool | None = None

    # The trainer sets these before it calls anything but `fields`. `identity` has only the first.
    schema: Schema
    fitted: Mapping[str, Any]
    run_version = 3  # Of run.json when the run began. A run builds its model as it first did.

    def fields(self, schema: Schema) -> Sequence[str]:
        """The fields to read, of those that the data has."""
        return list(schema.fields)

    def target_fields(self) -> Sequence[str]:
        """Those that are to be predicted, for `inspect` to see whether another gives one away."""
        return ()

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

    def weigh_examples(self, source: Source) -> np.ndarray | None:
        """How often to draw each training example, relative to the others. None draws all alike."""
        return None

    def examples_to_train_on(self, examples: int) -> int | None:
        """For a run that sets neither steps nor epochs, and has so many `examples`."""
        return None

    def usual_settings(self, train: Source | None, batch_size: int) -> Mapping[str, int]:
        """What 'auto' means for these two."""
        return {"train_steps": 5000, "eval_every": 1000}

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

    def initialize_from_run(
        self,
        variables: Mapping[str, tf.Variable],
        stored: Mapping[str, np.ndarray],
        origin: str,
        same_classes: bool,
    ) -> None:
        """For `init_from`. Takes each weight that fits, but a `head` only for the same classes."""
        fitting = {
            name: stored[name]
            for name, variable in variables.items()
            if name in stored
            and stored[name].shape == variable.shape
            and (same_classes or not name.startswith("head"))
        }
        if not fitting:
            raise UserError(f"No weight of {origin} fits this model. Use the same backbone.")
        by_name = {name: variables[name] for name in sorted(variables)}
        weights.load_partly(by_name, fitting, origin, stored.keys() - fitting.keys())

    @abc.abstractmethod
    def losses(self, targets: Any, outputs: Any) -> PerExample:
        """Named terms with one value an example, or `Weighted` ones. Their sum is minimised."""

    def objectives(self, model: Any) -> Mapping[str, Objective | MovingAverage]:
        """Which terms train which variables, unless all of them train all."""
        return {}

    def metrics(self, targets: Any, outputs: Any) -> PerExample:
        """Figures with one value an example, which are reported as means, or `Weighted` ones."""
        return {}

    def keras_metrics(self) -> Mapping[str, Any]:
        """New metric objects of either Keras, for one evaluation."""
        return {}

    def metric_inputs(self, name: str, targets: Any, outputs: Any) -> Sequence[tf.Tensor]:
        """The arguments of that metric object's `update_state`, with a row for each example."""
        return targets, outputs

    def observe(self, targets: Any, outputs: Any) -> PerExample:
        """Small tensors to bring to the host in evaluation, for `summarize` and `exhibits`."""
        return {}

    def summarize(self, observed: Observed, source: Source | None) -> Mapping[str, Any]:
        """Figures that are not means, such as average precision."""
        return {}

    def exhibits(self, observed: Observed, source: Source | None) -> Sequence[Exhibit]:
        """This task's parts of the run report."""
        return []

    def resummarizer(self, observed: Observed, source: Source | None) -> Resummarize | None:
        """For intervals: `summarize`'s single numbers, had each example come so many times."""
        return None

    def suspect_exhibits(self, observed: Observed, source: Source) -> Sequence[Exhibit]:
        """The report's parts about training examples that may be mislabelled."""
        return []

    def printed_tables(self, summary: Mapping[str, Any]) -> Sequence[Table]:
        """What `evaluate` prints of `summarize`'s results, below the single numbers."""
        return confusion.printed_tables(summary)

    def cheaper_variants(self) -> Sequence[Variant]:
        """What `diagnose` may advise when the model is the limit."""
        side = (np.array(getattr(self, "image_size", None) or 0) * 3 // 4 // 32 * 32).tolist()
        if not np.all(side):
            return []
        smaller: Any = copy.copy(self)
        smaller.image_size = side
        return [Variant("smaller model input", smaller, f"IMAGE_SIZE = {side}")]

    def postprocess(self, outputs: Any) -> PerExample:
        """What the export answers."""
        return outputs if isinstance(outputs, Mapping) else {"output": outputs}

    def served_answers(self, model: Callable[[Any], Any]) -> Serve | None:
        """From a batch of raw fields to the answers, where `preprocess` cannot lead there."""
        return None

    def portable_model(self, model: Callable[[Any], Any]) -> Portable:
        raise UserError(
            f"{type(self).__name__} has no TFLite or ONNX form. Export a SavedModel, or implement "
            "`portable_model`."
        )

    def choose_threshold(
        self, validate: Callable[[], Observed], recall: float, normal_class: str | None
    ) -> Mapping[str, Any]:
        """For `export --recall`. The export then finds the result as `fitted['threshold']`."""
        raise UserError(f"{type(self).__name__} has no threshold to choose. Drop --recall.")

    def export_facts(self) -> Mapping[str, Any]:
        """JSON that the export keeps, and that its `answer_format` finds as `facts`."""
        return {}

    def serving_specs(self) -> Mapping[str, tf.TensorSpec]:
        """One example's fields as the export takes them. It keeps those that the model needs."""
        return {name: field.spec for name, field in self.schema.fields.items()}

    def preview(self, features: Any, targets: Any) -> tuple[np.ndarray, str] | None:
        """A picture and caption of one preprocessed example, for `inspect --contact_sheet`."""
        return None

    @property
    def has_own_input(self) -> bool:
        """Whether `input_fn` is overridden. What it yields decides what follows from that."""
        return type(self).input_fn is not Task.input_fn


class Stepped(NamedTuple):
    """What another library's step made of one batch. All but the gradients have a row for each."""

    figures: PerExample  # The loss among them.
    gradients: Sequence[tuple[Any, Any]] = ()  # Of the batch's loss, each with its variable.
    measured: Mapping[str, Sequence[tf.Tensor]] = _NOTHING  # For each of the `keras_metrics`.
    observed: PerExample = _NOTHING


class Adapter(Task):
    """A task around another library's steps, which call the model and take its gradient themselves.

    Its `Stepped` stands wherever another task has the model's outputs.
    """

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
