"""Model Garden's own task, with the readers and the metrics that it makes."""

import functools
import tempfile
from collections.abc import Mapping
from typing import Any

import tensorflow as tf
import tf_keras

from data_io.base.errors import UserError
from data_io.storage import files
from tasks.adapters.recording import explaining
from tasks.adapters.stepping import Testing
from tasks.garden import experiment, kinds, reading, settings

_AT_ONCE = 256  # Examples for each call of `aggregate_logs`.
TRAIN_DATA, VALIDATION_DATA = "task.train_data", "task.validation_data"


class Parts:
    def __init__(self, name: str | None, overrides: experiment.Read, is_other_data: bool) -> None:
        from official.core import task_factory

        self.config = config = experiment.load(name, overrides)
        self.kind, self.tfds_name = kinds.of(config.task), config.task.train_data.tfds_name
        self.validation_tfds_name = config.task.validation_data.tfds_name
        self._as_given = config.replace()
        self._scratch = tempfile.TemporaryDirectory()  # Some tasks write files while they score.
        self._prepare(dict(x for _, values in overrides for x in experiment.flattened(values)))
        if is_other_data:
            self.kind.for_other_data()
        with explaining(f"Making the task of {name}"):
            self.task = task_factory.get_task(config.task, logging_dir=self._scratch.name)
            self.training_metrics = _by_name(self.task.build_metrics(training=True))
        self.training = reading.take_apart(self.task, config.task.train_data, TRAIN_DATA)
        self.replaced = settings.replaced(self._as_given, bool(self.obstacle))

    def _prepare(self, overridden: Mapping[str, Any]) -> None:
        task = self.config.task
        task.allow_image_summary = False
        for data in (task.train_data, task.validation_data):
            data.tfds_name = data.tfds_split = ""
        task.validation_data.drop_remainder = task.validation_data.is_training = False
        # Unless the user named it, it is COCO's, and the records hold the same boxes.
        if (path := task.get("annotation_file")) and "task.annotation_file" not in overridden:
            task.annotation_file = path if files.exists(path) else None

    @functools.cached_property
    def validation(self) -> reading.Reader:
        """That of training, without its augmentation, if the experiment describes no other."""
        from official.core.config_definitions import DataConfig

        task = self.config.task
        if type(task.validation_data) is DataConfig and type(task.train_data) is not DataConfig:
            task.validation_data = task.train_data.replace(is_training=False, input_path="")
        try:
            with tf.init_scope():
                return reading.take_apart(self.task, task.validation_data, VALIDATION_DATA)
        except UserError as error:
            if task.validation_data.input_path:
                raise
            return reading.Reader(obstacle=f"cannot be built ({error.message})")

    @property
    def obstacle(self) -> str | None:
        """Why the experiment must read its data itself."""
        has_own_validation = self.config.task.validation_data.input_path
        return self.training.obstacle or (self.validation.obstacle if has_own_validation else None)

    @functools.cached_property
    def optimization(self) -> Mapping[str, Any]:
        return settings.of_the_optimizer(self.config, self.task)

    @functools.cached_property
    def testing_metrics(self) -> dict[str, Any]:
        """Those that `validation_step` is given."""
        with tf.init_scope(), explaining("Making the experiment's metrics"):
            return _by_name(self.task.build_metrics(training=False))

    @functools.cached_property
    def all_testing_metrics(self) -> dict[str, Any]:
        """With those that the task keeps for itself."""
        given = self.testing_metrics
        kept = (x for x in vars(self.task).values() if isinstance(x, tf_keras.metrics.Metric))
        return _by_name(dict.fromkeys([*given.values(), *kept]))

    @functools.cached_property
    def testing(self) -> Testing:
        return Testing(
            "The experiment's `validation_step`", self.all_testing_metrics, keeps_logs=True
        )

    def own_dataset(
        self, context: tf.distribute.InputContext, training: bool, size: int
    ) -> tf.data.Dataset | None:
        """Where Lockstep cannot do the reading. `size` is that of one replica's batch."""
        task, steps = self.config.task, self.config.trainer.validation_steps
        params = task.train_data if training else task.validation_data
        if not (training or params.input_path or steps > 0):
            return None
        with explaining("Building the experiment's input"):
            whole = params.replace(global_batch_size=size * context.num_replicas_in_sync)
            dataset = self.task.build_inputs(whole, context)
        if not all(x.shape[1:].is_fully_defined() for x in tf.nest.flatten(dataset.element_spec)):
            raise UserError(
                "The experiment's batches vary in length, as with buckets, and Lockstep needs "
                "examples of one shape. Choose its input that pads them to a fixed length."
            )
        if not training and dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
            if steps <= 0:
                raise UserError("The validation data never ends. Set trainer.validation_steps.")
            dataset = dataset.take(steps)
        return dataset.map(lambda *x: self.kind.split(x if len(x) > 1 else x[0]))

    def summary(self, observed: Mapping[str, Any]) -> Mapping[str, Any]:
        """What the task makes of all that its steps returned."""
        columns, state = [observed[str(nth)] for nth in range(len(observed))], None
        # Some tasks reset a metric when they see their first logs, and by now it is complete.
        fed = [(x.metric, x.metric.get_weights()) for x in self.testing.meters.values() if x.is_fed]
        with explaining("The experiment's scoring"):
            for start in range(0, len(columns[0]) if columns else 1, _AT_ONCE):
                logs = self.testing.logs.of([rows[start : start + _AT_ONCE] for rows in columns])
                state = self.task.aggregate_logs(state, tf.nest.map_structure(lambda x: (x,), logs))
            for metric, weights in fed:
                metric.set_weights(weights)
            return (state and self.task.reduce_aggregated_logs(state)) or {}


def _by_name(metrics: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for metric in metrics:
        found[f"{metric.name}_{len(found)}" if metric.name in found else metric.name] = metric
    return found
