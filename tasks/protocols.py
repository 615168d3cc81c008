"""The optional members of a task, grouped by what they are for.

A task defines any of these members by name, and need not inherit from their class. For each
member that it leaves out, the trainer uses the default that is written here. `super()` reaches the
defaults too. To call any other default yourself, inherit from its class.
"""

import dataclasses
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from data_io.base.errors import UserError
from data_io.schema import Schema
from data_io.sequences.options import Buckets, Packing
from data_io.sources.source import Source
from tasks import weights
from tasks.exhibits import Answers, Exhibit, Table
from tasks.objectives import MovingAverage, Objective

# Tensors by name, whose first axis is the batch.
PerExample = Mapping[str, tf.Tensor]
# What `Task.observe` returned, with a row for each example of a split.
Observed = Mapping[str, np.ndarray]
# Maps the number of times that each example counts to metrics by name.
Resummarize = Callable[[np.ndarray], Mapping[str, float | None]]
# Maps a batch of raw fields to predictions.
Serve = Callable[[Mapping[str, tf.Tensor]], PerExample]
# Runs a TFLite or ONNX file on a batch.
RunPortable = Callable[[np.ndarray], Observed]

# The ops within a `tf.name_scope` of this name stay in floats in an int8 export.
UNQUANTIZED = "unquantized"


@dataclasses.dataclass(frozen=True)
class Variant:
    """A cheaper model for the same problem, which `lockstep diagnose` times and may advise.

    Attributes:
        name: What the advice calls it.
        task: A task that builds the cheaper model.
        binding: The gin line that chooses it.
        note: What the user gives up by choosing it.
    """

    name: str
    task: Any
    binding: str
    note: str = "Another model, which may be less accurate."


class Portable(NamedTuple):
    """An image model in a form that TFLite and ONNX can hold: from pixels to numbers.

    Attributes:
        size: The (height, width) of the uint8 [batch, height, width, 3] pixels that it takes.
        answer: The function to convert. It maps those pixels to tensors by name.
        outputs: Lets the task score the converted file. Its arguments are a function that runs the
            file, and a batch of features. It returns what `metrics` and `observe` should get in
            place of the model's outputs.
        facts: JSON values that the file holds in its `lockstep.json`, beside the classes.
    """

    size: tuple[int, int]
    answer: Callable[[tf.Tensor], PerExample]
    outputs: Callable[[RunPortable, Any], Any]
    facts: Mapping[str, Any] = types.MappingProxyType({})

    @property
    def input_spec(self) -> tf.TensorSpec:
        """The name, shape and type of the file's one input."""
        return tf.TensorSpec([None, *self.size, 3], tf.uint8, "pixels")

    @property
    def metadata(self) -> dict[str, Any]:
        """What the file's `lockstep.json` says about its input."""
        return {"size": self.size, **self.facts}

    def random_input(self) -> np.ndarray:
        """Returns a batch of one random image, for timing the model."""
        return np.random.default_rng(0).integers(256, size=(1, *self.size, 3), dtype="uint8")


class CustomLosses:
    """For losses that look across the batch, or that train different variables.

    Attributes:
        whole_batch: Whether `losses`, `metrics` and `observe` get the targets and outputs of the
            whole global batch, as a contrastive loss needs.
        in_turn: Whether each objective's gradient is taken after the objective before it has been
            updated. Otherwise all gradients are taken at once.
    """

    whole_batch = False
    in_turn = False

    def objectives(self, model: Any) -> Mapping[str, Objective | MovingAverage]:
        """Says which loss terms train which variables. It is called once the model is built.

        Args:
            model: What `build_model` returned.

        Returns:
            Objectives and moving averages by name. With none, all terms train all variables.
        """
        return {}


class KerasMetrics:
    """For Keras metric objects, such as AUC. They are computed in evaluation, on the host."""

    def keras_metrics(self) -> Mapping[str, Any]:
        """Makes the metric objects for one evaluation.

        Returns:
            New tf_keras or Keras 3 metrics, by the names to log them under.
        """
        return {}

    def metric_inputs(self, name: str, targets: Any, outputs: Any) -> Sequence[tf.Tensor]:
        """Chooses what one metric object is updated with. It is traced into the evaluation step.

        Args:
            name: The metric's name in `keras_metrics`.
            targets: A batch of targets.
            outputs: The model's outputs for that batch.

        Returns:
            The arguments of the metric's `update_state`, each with a row for each example. The
            default is the targets and the outputs.
        """
        return targets, outputs


class DataPreferences:
    """For choosing how the data is read and sampled.

    Attributes:
        reads_masks: Whether to look for masks beside loose images. Each example then has the field
            `mask`, a PNG of class indexes.
        reads_columns: Whether a CSV file is read as its columns (True) or as a list of images
            (False). With None, what the file holds decides.
        reads_documents: Whether text files are read as documents of any size, with the fields
            `prompt` and `text`, and not as an example for each line.
    """

    reads_masks = False
    reads_columns: bool | None = None
    reads_documents = False

    def sequences(self) -> Packing | Buckets | None:
        """Says how examples of any length become rows of one length, which `preprocess` then gets.

        It may be called before `fit`, but `schema` is set.

        Returns:
            `tasks.Packing`, `tasks.Buckets`, or None if `preprocess` takes examples as they are.
        """
        return None

    def target_fields(self) -> Sequence[str]:
        """Names the fields to be predicted, by which groups, drift and leaks are found."""
        return ()

    def weigh_examples(self, source: Source) -> np.ndarray | None:
        """Says how often to sample each training example. It is called at every start.

        The weights are part of the run's order, so a resume may not change them.

        Args:
            source: The training examples, or their rows if the task has `sequences`.

        Returns:
            A relative weight above 0 for each example, or None to sample all equally often.
        """
        return None


class Starting:
    """For what a new run takes from the task, where its settings leave that open.

    Attributes:
        rebuilds_frozen_weights: Whether `build_model` gives the frozen weights their values, the
            same each time. Checkpoints then leave those out, and the run stores their digest.
    """

    rebuilds_frozen_weights = False

    def examples_to_train_on(self, examples: int) -> int | None:
        """Chooses the length of a run that sets neither `train_steps` nor `epochs`.

        Args:
            examples: The size of the training split.

        Returns:
            How many examples to train on in all, counting repeats, or None for no opinion.
        """
        return None

    def usual_settings(self, train: Source | None, batch_size: int) -> Mapping[str, int]:
        """Says what `'auto'` means for the settings `train_steps` and `eval_every`.

        Args:
            train: The training examples, or None if they have no indexes.
            batch_size: The global batch size.

        Returns:
            A number of steps under each of those two names.
        """
        return {"train_steps": 5000, "eval_every": 1000}

    def initialize_from_run(
        self,
        variables: Mapping[str, tf.Variable],
        stored: Mapping[str, np.ndarray],
        origin: str,
        same_classes: bool,
    ) -> None:
        """Loads another run's weights. A new run with `init_from` calls it, and not `initialize`.

        The default loads each weight whose name and shape match, except that the last layer starts
        afresh for other classes. See `tasks.weights.load_matching`.

        Args:
            variables: This model's variables, by name.
            stored: The other run's weights, by name.
            origin: Where those come from, for messages.
            same_classes: Whether the other run had the same classes as this one.

        Raises:
            UserError: If no weight fits.
        """
        weights.load_matching(variables, stored, origin, same_classes=same_classes)


class Reporting:
    """For what a task adds to the report, and to `evaluate`, `inspect` and `diagnose`."""

    def exhibits(self, observed: Observed, source: Source | None) -> Sequence[Exhibit]:
        """Makes the task's sections of the run's report.

        Args:
            observed: What `observe` returned, with a row for each evaluated example.
            source: Those examples, or None if they have no indexes.

        Returns:
            Tables, galleries and scatter plots from `tasks.exhibits`, in the order to show them.
        """
        return []

    def resummarizer(self, observed: Observed, source: Source | None) -> Resummarize | None:
        """Lets the metrics of `summarize` have confidence intervals, which come from a bootstrap.

        Args:
            observed: What `observe` returned, with a row for each evaluated example.
            source: Those examples, or None if they have no indexes.

        Returns:
            A function that is called for each resampling, or None for no intervals. It takes the
            number of times that each example was picked, and returns the scalar metrics that
            `summarize` would give for that sample.
        """
        return None

    def suspect_exhibits(self, observed: Observed, source: Source) -> Sequence[Exhibit]:
        """Makes the report's sections about training examples that may be mislabelled.

        Args:
            observed: What `observe` returned, with a row for each example of `source`.
            source: The training examples that were scored.

        Returns:
            Tables and galleries from `tasks.exhibits`.
        """
        return []

    def printed_tables(self, summary: Mapping[str, Any]) -> Sequence[Table]:
        """Makes the tables that `lockstep evaluate` prints below the scalar metrics.

        Args:
            summary: The evaluation's results by name, which include those of `summarize`.

        Returns:
            Tables that are narrow enough for a terminal.
        """
        return []

    def cheaper_variants(self) -> Sequence[Variant]:
        """Lists cheaper models, which `lockstep diagnose` times when the model is the limit."""
        return []

    def preview(self, features: Any, targets: Any) -> tuple[np.ndarray, str] | None:
        """Draws one preprocessed training example, for `lockstep inspect --contact_sheet`.

        Args:
            features: The example's features, as NumPy arrays without a batch axis.
            targets: Its targets, likewise.

        Returns:
            uint8 RGB pixels and a caption, or None if the task draws nothing.
        """
        return None


class Exporting:
    """For what an export takes, returns and holds, and for how `lockstep predict` writes it out.

    Attributes:
        answer_format: The subclass of `tasks.exhibits.Answers` that writes and draws predictions.
            The export stores where the class is, and `lockstep predict` imports it.
    """

    schema: Schema  # As on `Task`.
    answer_format: type[Answers] = Answers

    def serving_specs(self) -> Mapping[str, tf.TensorSpec]:
        """Describes one example's fields as a SavedModel takes them.

        Returns:
            A spec for each field, without a batch axis. The default is the fields as the data has
            them. The export takes only those that the model's input depends on.
        """
        return {name: field.spec for name, field in self.schema.fields.items()}

    def served_answers(self, model: Callable[[Any], Any]) -> Serve | None:
        """Replaces a SavedModel's usual path of `preprocess`, the model and `postprocess`.

        Use it where predicting differs from evaluating one batch, as in tiling a large image.

        Args:
            model: Runs the trained model in inference mode on a batch of features.

        Returns:
            A function from a batch of raw fields to predictions, or None for the usual path.
        """
        return None

    def export_facts(self) -> Mapping[str, Any]:
        """Returns JSON values for a SavedModel to store. `answer_format` gets them as `facts`."""
        return {}

    def portable_model(self, model: Callable[[Any], Any]) -> Portable:
        """Describes the model for an export to TFLite or ONNX.

        Args:
            model: Runs the trained model in inference mode on a batch of features.

        Returns:
            The function to convert, and how to score the converted file.

        Raises:
            UserError: If the task has no such form, which is the default.
        """
        raise UserError(
            f"{type(self).__name__} has no TFLite or ONNX form. Export a SavedModel, or implement "
            "`portable_model`."
        )

    def write_export(self, model: Any, folder: str) -> None:
        """Writes a format of the task's own, which `export` then gives in place of a SavedModel.

        Args:
            model: What `build_model` returned, with the weights to export.
            folder: A local path that does not exist yet.
        """
        raise NotImplementedError

    def choose_threshold(
        self, validate: Callable[[], Observed], recall: float, normal_class: str | None
    ) -> Mapping[str, Any]:
        """Chooses a decision threshold, before `lockstep export --recall` traces the model.

        Args:
            validate: Evaluates the model on the validation data, and returns what was observed.
            recall: The value of `--recall`.
            normal_class: The value of `--normal_class`, if that was given.

        Returns:
            JSON values by name. The export stores them, and `postprocess` finds them as
            `self.fitted["threshold"]`.

        Raises:
            UserError: If the task has no threshold, which is the default.
        """
        raise UserError(f"{type(self).__name__} has no threshold to choose. Drop --recall.")


PROTOCOLS = (CustomLosses, KerasMetrics, DataPreferences, Starting, Reporting, Exporting)
