"""An experiment made into objects: Model Garden's task, with its input functions and metrics."""

import functools
import tempfile
from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf
import tf_keras

from data_io.base.errors import UserError
from data_io.storage import files
from tasks.adapters.errors import as_user_error
from tasks.adapters.evaluation import EvaluationStep
from tasks.garden import experiment, kinds, reading, settings
from tasks.garden.reading import InputFunctions

TRAIN_DATA = "task.train_data"
VALIDATION_DATA = "task.validation_data"
_EXAMPLES_PER_AGGREGATION = 256  # For each call of the task's `aggregate_logs`.


class BuiltExperiment:
    """Model Garden's task for an experiment, and what Lockstep takes from it.

    Args:
        name: The experiment's registered name.
        overrides: The user's changes to its config.
        for_converted_data: Whether it is to be fed other data than its native TFRecords.

    Attributes:
        config: The ExperimentConfig, with Lockstep's own changes.
        task: Model Garden's task.
        kind: What Lockstep knows of that kind of task.
        train_tfds_name: The TFDS data set that the experiment asked to train on, if any.
        validation_tfds_name: The same for validation.
        train_input: The functions that make training examples from records.
        train_metrics: The metric objects for `train_step`, by name.
        replaced_settings: The keys of the config that are not used, by what takes their place.
    """

    def __init__(
        self, name: str | None, overrides: experiment.ParsedOverrides, *, for_converted_data: bool
    ) -> None:
        from official.core import task_factory

        self.config = experiment.load(name, overrides)
        task_config = self.config.task
        self.kind = kinds.kind_of_task(task_config)
        self.train_tfds_name = task_config.train_data.tfds_name
        self.validation_tfds_name = task_config.validation_data.tfds_name

        users_config = self.config.replace()
        _adjust_for_lockstep(task_config, overrides)
        if for_converted_data:
            self.kind.configure_for_converted_data()

        self._scratch = tempfile.TemporaryDirectory()  # Some tasks write files while they score.
        with as_user_error(f"Making the task of {name}"):
            self.task = task_factory.get_task(task_config, logging_dir=self._scratch.name)
            self.train_metrics = _by_unique_name(self.task.build_metrics(training=True))
        self.train_input = reading.capture_input(self.task, task_config.train_data, TRAIN_DATA)
        self.replaced_settings = settings.replaced_settings(
            users_config, reads_own_data=bool(self.input_obstacle)
        )

    @functools.cached_property
    def validation_input(self) -> InputFunctions:
        """If the experiment describes no validation data, training's, without the augmentation."""
        from official.core.config_definitions import DataConfig

        config = self.config.task
        if type(config.validation_data) is DataConfig and type(config.train_data) is not DataConfig:
            config.validation_data = config.train_data.replace(is_training=False, input_path="")
        try:
            with tf.init_scope():
                return reading.capture_input(self.task, config.validation_data, VALIDATION_DATA)
        except UserError as error:
            if config.validation_data.input_path:
                raise
            return InputFunctions(obstacle=f"cannot be built ({error.message})")

    @property
    def input_obstacle(self) -> str | None:
        """Why the experiment must read its data itself, or None if Lockstep can read it."""
        if self.train_input.obstacle:
            return self.train_input.obstacle
        if self.config.task.validation_data.input_path:
            return self.validation_input.obstacle
        return None

    def build_own_dataset(
        self, context: tf.distribute.InputContext, replica_batch_size: int, *, training: bool
    ) -> tf.data.Dataset | None:
        """Returns the experiment's own batches, for when it has an `input_obstacle`.

        Returns None for validation if the experiment has no data for it.
        """
        params = self.config.task.train_data if training else self.config.task.validation_data
        validation_steps = self.config.trainer.validation_steps
        if not (training or params.input_path or validation_steps > 0):
            return None
        with as_user_error("Building the experiment's input"):
            batch_size = replica_batch_size * context.num_replicas_in_sync
            dataset = self.task.build_inputs(params.replace(global_batch_size=batch_size), context)
        specs = tf.nest.flatten(dataset.element_spec)
        if not all(spec.shape[1:].is_fully_defined() for spec in specs):
            raise UserError(
                "The experiment's batches vary in length, as with buckets, and Lockstep needs "
                "examples of one shape. Choose its input that pads them to a fixed length."
            )
        if not training and dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
            if validation_steps <= 0:
                raise UserError("The validation data never ends. Set trainer.validation_steps.")
            dataset = dataset.take(validation_steps)
        # `map` unpacks an element that is a tuple.
        return dataset.map(lambda *items: self.kind.split(items if len(items) > 1 else items[0]))

    @functools.cached_property
    def optimization(self) -> Mapping[str, Any]:
        """The experiment's values for fields of `Optimization`."""
        return settings.optimization_settings(self.config, self.task)

    @functools.cached_property
    def validation_metrics(self) -> dict[str, Any]:
        """The metric objects that `validation_step` is given, by name."""
        with tf.init_scope(), as_user_error("Making the experiment's metrics"):
            return _by_unique_name(self.task.build_metrics(training=False))

    @functools.cached_property
    def all_validation_metrics(self) -> dict[str, Any]:
        """The `validation_metrics`, and those that the task keeps as its attributes."""
        metrics = list(self.validation_metrics.values())
        attributes = vars(self.task).values()
        metrics += [value for value in attributes if isinstance(value, tf_keras.metrics.Metric)]
        return _by_unique_name(dict.fromkeys(metrics))

    @functools.cached_property
    def evaluation(self) -> EvaluationStep:
        """Runs `validation_step`, and brings its logs to the host for `summarize`."""
        step_name = "The experiment's `validation_step`"
        return EvaluationStep(step_name, self.all_validation_metrics, keeps_logs=True)

    def summarize(self, observed: Mapping[str, Any]) -> Mapping[str, Any]:
        """Has the task aggregate the logs of all its validation steps, and returns its metrics."""
        columns = [observed[str(index)] for index in range(len(observed))]
        examples = len(columns[0]) if columns else 1  # Empty logs are still aggregated once.
        # Some tasks reset a metric when they see their first logs, and by now it is complete.
        saved_states = [
            (replayed.metric, replayed.metric.get_weights())
            for replayed in self.evaluation.host_metrics.values()
            if replayed.was_updated
        ]
        with as_user_error("The experiment's scoring"):
            state = None
            for start in range(0, examples, _EXAMPLES_PER_AGGREGATION):
                rows = [column[start : start + _EXAMPLES_PER_AGGREGATION] for column in columns]
                logs = self.evaluation.log_layout.rebuild(rows)
                # The task expects a tuple with each replica's value.
                per_replica = tf.nest.map_structure(lambda value: (value,), logs)
                state = self.task.aggregate_logs(state, per_replica)
            for metric, weights in saved_states:
                metric.set_weights(weights)
            if not state:
                return {}
            return self.task.reduce_aggregated_logs(state) or {}


def _adjust_for_lockstep(task_config: Any, overrides: experiment.ParsedOverrides) -> None:
    """Turns off downloads and summaries, and makes validation plain and complete."""
    task_config.allow_image_summary = False
    for data in (task_config.train_data, task_config.validation_data):
        data.tfds_name = ""
        data.tfds_split = ""
    task_config.validation_data.drop_remainder = False
    task_config.validation_data.is_training = False

    # Unless the user named it, the annotation file is COCO's, and the records hold the same boxes.
    overridden = {key for _, values in overrides for key, _ in experiment.flatten(values)}
    annotations = task_config.get("annotation_file")
    if annotations and "task.annotation_file" not in overridden and not files.exists(annotations):
        task_config.annotation_file = None


def _by_unique_name(metrics: Iterable[Any]) -> dict[str, Any]:
    by_name: dict[str, Any] = {}
    for metric in metrics:
        name = f"{metric.name}_{len(by_name)}" if metric.name in by_name else metric.name
        by_name[name] = metric
    return by_name
