"""`Garden`: Model Garden's model, parser, steps and optimizer, in Lockstep's order and loop."""

import contextlib
import dataclasses
import functools
import io
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import gin
import tensorflow as tf

from data_io import pipeline
from data_io.base.console import say
from data_io.base.errors import StorageError, UserError, abridged
from data_io.base.internals import with_autograph
from data_io.base.splits import TRAIN
from data_io.dataset import Data, DataOptions, report_skipped
from data_io.hints import Hints, refuse_ambiguity
from data_io.pipeline import Batch
from data_io.schema import IMAGE, Example, Schema
from data_io.sources.source import Source
from data_io.sources.tfrecord.examples import serialize_in_graph
from data_io.sources.tfrecord.whole import RECORD, open_whole
from data_io.storage import files
from tasks.adapter import Adapter, RecordedStep
from tasks.adapters.errors import as_user_error
from tasks.adapters.recording import RecordingOptimizer, record_training_step
from tasks.garden import experiment, reading, settings
from tasks.garden.built_experiment import TRAIN_DATA, VALIDATION_DATA, BuiltExperiment
from tasks.garden.experiment import Overrides, ParsedOverrides
from tasks.protocols import Exporting, Observed, PerExample

# Evaluation and export go by the overrides that a run began with, so only these keys may change.
_MAY_CHANGE = re.compile(r"(trainer|runtime)\.|task\.(train_data|init_)|.*(input_path|batch_size)$")


@gin.configurable
@dataclasses.dataclass
class Garden(Adapter, Exporting):
    """Trains a Model Garden experiment with its own model, parser, steps and optimizer.

    Lockstep reads the experiment's native TFRecords, or converts other images and labels to such
    records. Where it can do neither, the experiment's own `build_inputs` does the reading.

    Args:
        experiment: The name under which it is registered, such as 'resnet_imagenet'.
        overrides: Changes to its config: the path of a YAML file, text of the form
            `key=value,key=value`, a dict, or a list of those.
    """

    experiment: str | None = None
    overrides: Overrides = None

    # The experiment and its settings.

    @functools.cached_property
    def _parsed_overrides(self) -> ParsedOverrides:
        """A stored run has its own copy of the overrides, so its YAML files may move."""
        stored = getattr(self, "fitted", {}).get("overrides")
        return experiment.read_overrides(self.overrides) if stored is None else stored

    @functools.cached_property
    def _native(self) -> BuiltExperiment:
        """The experiment as it reads its native records. It is known before the data is."""
        with tf.init_scope():
            return BuiltExperiment(
                self.experiment, self._parsed_overrides, for_converted_data=False
            )

    @functools.cached_property
    def _for_converted_data(self) -> BuiltExperiment:
        with tf.init_scope():
            return BuiltExperiment(self.experiment, self._parsed_overrides, for_converted_data=True)

    @property
    def _built(self) -> BuiltExperiment:
        """The experiment as it suits this run's data."""
        return self._for_converted_data if IMAGE in self.schema.fields else self._native

    @property
    def monitor(self) -> str:  # type: ignore[override]
        return self._native.kind.monitor

    @property
    def higher_is_better(self) -> bool:  # type: ignore[override]
        return self.monitor != "loss"

    def identity(self) -> Mapping[str, Any]:
        return {"EXPERIMENT": self.experiment}

    def settings(self) -> Mapping[str, Any]:
        """Returns the experiment's settings, for `trainer.Settings(**task.settings())`.

        garden.gin applies the same ones.
        """
        return settings.run_settings(self._native.config)

    def optimization(self) -> Mapping[str, Any]:
        return self._native.optimization

    def notices(self) -> Iterator[str]:
        built = self._built
        lines = [
            f"{replacement}, for {', '.join(keys)}"
            for replacement, keys in built.replaced_settings.items()
        ]
        precision = built.config.runtime.mixed_precision_dtype
        if precision not in (None, "float32") and self.settings()["precision"] == "auto":
            lines.append(f"Settings.precision, for {precision} on a machine without an accelerator")
        if lines:
            heading = "In place of some settings of the experiment, Lockstep has:"
            yield "\n  ".join([heading, *lines])
        if obstacle := built.input_obstacle:
            yield f"The experiment's input {obstacle}, so Lockstep leaves the reading to it."
        if changed := self._keys_changed_since_start():
            yield f"Changed in the experiment since the run began: {abridged(changed)}"

    def _keys_changed_since_start(self) -> list[str]:
        def flat_config(overrides: ParsedOverrides) -> dict[str, Any]:
            return dict(experiment.flatten(experiment.load(self.experiment, overrides).as_dict()))

        at_start = flat_config(self.fitted.get("overrides", self._parsed_overrides))
        now = flat_config(self._parsed_overrides)
        return [key for key, value in now.items() if value != at_start.get(key)]

    # The data.

    def default_data(self) -> tuple[str | None, str | None]:
        native = self._native
        if native.train_tfds_name:
            raise UserError(
                f"{self.experiment} takes '{native.train_tfds_name}' from TFDS, and Lockstep "
                "downloads nothing. Pass --data, or set task.train_data.input_path and clear "
                "tfds_name."
            )
        if native.input_obstacle:
            return None, None
        config = native.config.task
        train_path = reading.existing_input_path(config.train_data, TRAIN_DATA)
        if not train_path:
            raise UserError(
                f"{self.experiment} names no data. Pass --data, or set {TRAIN_DATA}.input_path."
            )
        return train_path, reading.existing_input_path(config.validation_data, VALIDATION_DATA)

    def open_splits(self, data: Data, options: DataOptions, hints: Hints) -> dict[str, Source]:
        native = self._native
        if obstacle := native.input_obstacle:
            raise UserError(
                f"The input of {self.experiment} {obstacle}, so Lockstep cannot feed it. Change "
                "that in OVERRIDES, or give its input_path there and drop --data."
            )
        is_input_path = self._is_input_path(data)
        if is_input_path:
            self._refuse_validation_from_tfds()
        run_converts_its_data = IMAGE in getattr(self, "schema", Schema()).fields
        if run_converts_its_data and hints.is_other_data:
            return super().open_splits(data, options, hints)
        files_by_split = reading.native_record_files(data, hints, is_one_split=is_input_path)
        if not files_by_split:
            return super().open_splits(data, options, hints)

        if len(files_by_split) == 1 and not hints.is_other_data:
            (paths,) = files_by_split.values()
            files_by_split = {TRAIN: paths}
        faults = options.faults()
        sources = open_whole(files_by_split, native.kind.required_record_fields(), faults, hints)
        sizes = [
            f"{len(source):,}" if is_input_path else f"{len(source):,} {split}"
            for split, source in sources.items()
        ]
        say(f"Reading {data} as the experiment's own TFRecords: {abridged(sizes)}.")
        report_skipped(faults)
        return sources

    def _is_input_path(self, data: Data) -> bool:
        """Returns whether `data` is the experiment's own `input_path`, for either split."""
        config = self._native.config.task
        paths = reading.input_path(config.train_data), reading.input_path(config.validation_data)
        return isinstance(data, str | os.PathLike) and os.fspath(data) in paths

    def _refuse_validation_from_tfds(self) -> None:
        tfds_name = self._native.validation_tfds_name
        if tfds_name and not self._native.config.task.validation_data.input_path:
            refuse_ambiguity(
                f"{self.experiment} validates on '{tfds_name}' from TFDS, "
                "which Lockstep does not download",
                f"Set {VALIDATION_DATA}.input_path, or clear its tfds_name to hold out examples",
            )

    def fields(self, schema: Schema) -> Sequence[str]:
        return [RECORD] if RECORD in schema.fields else self._native.kind.fields(schema)

    def fit(self, source: Source) -> Mapping[str, Any]:
        settings.refuse_loss_bound(self._native.config)
        return {"overrides": self._parsed_overrides, **self._built.kind.fit(source)}

    def check(self, source: Source) -> None:
        changed = [key for key in self._keys_changed_since_start() if not _MAY_CHANGE.match(key)]
        if changed:
            raise UserError(
                f"The run began with other values of {abridged(changed, 6)}. Restore them, or "
                "train in a new model_dir."
            )
        self._built.kind.check(source)

    def preprocess(self, example: Example, seed: tf.Tensor | None) -> tuple[Any, Any]:
        built = self._built
        record = example.get(RECORD)
        if record is None:
            record = serialize_in_graph(built.kind.record_values(example, self.fitted))
        functions = built.validation_input if seed is None else built.train_input
        if functions.obstacle:
            raise UserError(
                f"The input of {VALIDATION_DATA} {functions.obstacle}. Complete it in OVERRIDES."
            )
        return built.kind.split(functions.parse_record(record))

    @property
    def has_own_input(self) -> bool:
        """Whether `input_fn` does more than pass the standard batches on."""
        built = self._built
        return bool(
            built.input_obstacle
            or built.train_input.postprocess
            or built.validation_input.postprocess
        )

    def input_fn(self, context: tf.distribute.InputContext, plan: pipeline.Plan) -> Any:
        built = self._built
        functions = built.train_input if plan.training else built.validation_input
        if plan.source is None:
            return built.build_own_dataset(context, plan.batch_size, training=plan.training)
        batches = super().input_fn(context, plan)
        if functions.postprocess is None:
            return batches

        def postprocess_batch(features: Any, targets: Any) -> tuple[Any, Any]:
            batch = built.kind.join(features, targets)
            return built.kind.split(reading.call_as_map_does(functions.postprocess, batch))

        return pipeline.map_batches(batches, plan, postprocess_batch)

    # The model and its steps.

    def build_model(self) -> Any:
        with as_user_error("Building the experiment's model"):
            return self._built.task.build_model()

    def create_variables(self, model: Any, blank: Batch) -> None:
        self.infer(model, blank.features)

    def initialize(self, model: Any) -> None:
        settings.refuse_loss_bound(self._native.config)  # Without a source, there was no `fit`.
        checkpoint = self._built.config.task.init_checkpoint
        if checkpoint:
            _require_checkpoint(checkpoint)
        with as_user_error(f"Loading task.init_checkpoint, {checkpoint},"):
            self._built.task.initialize(model)

    def train_step(self, model: Any, batch: Batch) -> RecordedStep:
        built = self._built

        def step(batch: Batch) -> Any:
            return with_autograph(built.task.train_step)(
                built.kind.join(batch.features, batch.targets),
                model=model,
                optimizer=RecordingOptimizer(),
                metrics=[*built.train_metrics.values(), *model.metrics],
            )

        metrics = {metric.name: metric for metric in model.metrics} | built.train_metrics
        return record_training_step("The experiment's `train_step`", step, batch, metrics)

    def test_step(self, model: Any, batch: Batch) -> RecordedStep:
        built = self._built

        def step(batch: Batch) -> Any:
            logs = with_autograph(built.task.validation_step)(
                built.kind.validation_inputs(batch),
                model=model,
                metrics=list(built.validation_metrics.values()),
            )
            return {"loss": 0.0} | logs  # Not every task has a loss in validation.

        metrics = {metric.name: metric for metric in model.metrics} | built.all_validation_metrics
        return built.evaluation.run(step, batch, metrics)

    def keras_metrics(self) -> Mapping[str, Any]:
        return self._built.evaluation.host_metrics

    def summarize(self, observed: Observed, source: Source | None) -> Mapping[str, Any]:
        with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints its progress.
            return self._built.summarize(observed)

    # The export.

    def infer(self, model: Any, features: Any) -> Any:
        with as_user_error("Calling the experiment's model"):
            return self._built.kind.infer(self._built.task, model, features)

    def postprocess(self, outputs: Any) -> PerExample:
        return self._built.kind.predictions(outputs, self.fitted)

    def serving_specs(self) -> Mapping[str, tf.TensorSpec]:
        name = IMAGE if self._native.kind.takes_images else RECORD
        return {name: tf.TensorSpec([], tf.string)}


def _require_checkpoint(path: str) -> None:
    """Refuses a missing checkpoint. Model Garden would pass over an empty folder in silence."""
    fix = "Copy it here and set task.init_checkpoint in OVERRIDES, or set that to null."
    say(f"Starting from the experiment's checkpoint, {path}")
    try:
        exists = files.exists(f"{path}.index") or files.exists(os.path.join(path, "checkpoint"))
    except StorageError as error:
        raise UserError(f"The checkpoint cannot be reached: {error.fault}. {fix}") from error
    if not exists:
        raise UserError(f"There is no checkpoint at {path}. {fix}")


@gin.configurable(module="lockstep")
def of_experiment() -> Any:
    """Returns the experiment's value for the field of `Settings` that the gin scope names.

    garden.gin uses it as in `SEED = @seed/of_experiment()`.
    """
    setting = gin.current_scope()[-1]
    with gin.config_scope(None):
        task = Garden()
    config = experiment.load(task.experiment, experiment.read_overrides(task.overrides))
    return settings.run_settings(config)[setting]
