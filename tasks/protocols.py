"""What a task may add to `Task`. A member is found by its name, so no task need inherit these."""

import copy
import dataclasses
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from data_io.base.errors import UserError
from data_io.schema import Schema
from data_io.sources.source import Source
from tasks import confusion, weights
from tasks.exhibits import Answers, Exhibit, Table
from tasks.objectives import MovingAverage, Objective

PerExample = Mapping[str, tf.Tensor]  # Named tensors whose first axis is the batch.
Observed = Mapping[str, np.ndarray]  # What `observe` gave, a row for each example of a source.
Resummarize = Callable[[np.ndarray], Mapping[str, float | None]]
Serve = Callable[[Mapping[str, tf.Tensor]], PerExample]
UNQUANTIZED = "unquantized"  # A name scope, whose ops stay in floats in an int8 export.
_NOTHING: Mapping[str, Any] = types.MappingProxyType({})


@dataclasses.dataclass(frozen=True)
class Variant:
    """Another model for the same problem, for `diagnose` to time."""

    name: str
    task: Any
    binding: str  # The gin line that chooses it.
    note: str = "Another model, which may be less accurate."


class Portable(NamedTuple):
    """A model of images, as TFLite and ONNX can hold it: from pixels to numbers."""

    size: tuple[int, int]  # Of the uint8 [N, height, width, 3] pixels that it takes.
    answer: Callable[[tf.Tensor], PerExample]
    # From what stands for `answer`, and a batch's features, to what stands for the model's outputs.
    outputs: Callable[[Callable[[np.ndarray], Observed], Any], Any]
    facts: Mapping[str, Any] = _NOTHING  # JSON, which the file holds beside the classes.


class CustomLosses:
    """Losses that look across the batch, or that train different variables."""

    whole_batch = False  # If true, `losses` and `metrics` get the whole global batch.
    in_turn = False  # If true, each objective's gradient is taken after the one before is updated.

    def objectives(self, model: Any) -> Mapping[str, Objective | MovingAverage]:
        """Which terms train which variables, unless all of them train all."""
        return {}


class KerasMetrics:
    """Metric objects, such as AUC, for evaluation."""

    def keras_metrics(self) -> Mapping[str, Any]:
        """New metric objects of either Keras, for one evaluation."""
        return {}

    def metric_inputs(self, name: str, targets: Any, outputs: Any) -> Sequence[tf.Tensor]:
        """The arguments of that metric object's `update_state`, with a row for each example."""
        return targets, outputs


class DataPreferences:
    """How the task wants its data to be read and sampled."""

    reads_masks = False  # Whether to look for them. Loose images then get the field `mask`.
    # Whether a CSV file is its columns, and not a list of images. None goes by what the file holds.
    reads_columns: bool | None = None

    def target_fields(self) -> Sequence[str]:
        """Those that are to be predicted, for `inspect` to see whether another gives one away."""
        return ()

    def weigh_examples(self, source: Source) -> np.ndarray | None:
        """How often to draw each training example, relative to the others. None draws all alike."""
        return None


class Starting:
    """What a new run takes from the task, where the settings leave it open."""

    def examples_to_train_on(self, examples: int) -> int | None:
        """For a run that sets neither steps nor epochs, and has so many `examples`."""
        return None

    def usual_settings(self, train: Source | None, batch_size: int) -> Mapping[str, int]:
        """What 'auto' means for these two."""
        return {"train_steps": 5000, "eval_every": 1000}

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


class Reporting:
    """What the task adds to the report, and to `evaluate`, `inspect` and `diagnose`."""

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

    def preview(self, features: Any, targets: Any) -> tuple[np.ndarray, str] | None:
        """A picture and caption of one preprocessed example, for `inspect --contact_sheet`."""
        return None


class Exporting:
    """What an export takes and holds, and how `predict` writes its results."""

    schema: Schema
    answer_format: type[Answers] = Answers  # How `predict` writes and draws the export's answers.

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


PROTOCOLS = (CustomLosses, KerasMetrics, DataPreferences, Starting, Reporting, Exporting)
