"""The task: Model Garden's model, parser, steps and optimizer, in Lockstep's order and loop."""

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
from data_io.hints import Hints, refuse_doubt
from data_io.pipeline import Batch
from data_io.schema import IMAGE, Example, Schema
from data_io.sources.source import Source
from data_io.sources.tfrecord.examples import serialize_in_graph
from data_io.sources.tfrecord.whole import RECORD, open_whole
from data_io.storage import files
from tasks.adapter import Adapter, Stepped
from tasks.adapters import stepping
from tasks.adapters.recording import Recorder, explaining
from tasks.garden import experiment, reading, settings
from tasks.garden.experiment import Overrides
from tasks.garden.parts import TRAIN_DATA, VALIDATION_DATA, Parts
from tasks.protocols import Observed, PerExample

# Evaluation and export go by the overrides that a run began with, so only these may change.
_MAY_CHANGE = re.compile(r"(trainer|runtime)\.|task\.(train_data|init_)|.*(input_path|batch_size)$")


@gin.configurable
@dataclasses.dataclass
class Garden(Adapter):
    experiment: str | None = None
    overrides: Overrides = None

    @functools.cached_property
    def _overrides(self) -> Any:
        """A stored run has its own copy, so its YAML files may move."""
        stored = getattr(self, "fitted", {}).get("overrides")
        return experiment.read(self.overrides) if stored is None else stored

    @functools.cached_property
    def _own(self) -> Parts:
        with tf.init_scope():
            return Parts(self.experiment, self._overrides, is_other_data=False)

    @functools.cached_property
    def _for_other_data(self) -> Parts:
        with tf.init_scope():
            return Parts(self.experiment, self._overrides, is_other_data=True)

    @property
    def _parts(self) -> Parts:
        return self._for_other_data if IMAGE in self.schema.fields else self._own

    @property
    def monitor(self) -> str:  # type: ignore[override]
        return self._own.kind.monitor

    @property
    def higher_is_better(self) -> bool:  # type: ignore[override]
        return self.monitor != "loss"

    def identity(self) -> Mapping[str, Any]:
        return {"EXPERIMENT": self.experiment}

    def settings(self) -> Mapping[str, Any]:
        """For `Settings(**task.settings())`. garden.gin does that."""
        return settings.of_the_run(self._own.config)

    def optimization(self) -> Mapping[str, Any]:
        return self._own.optimization

    def notices(self) -> Iterator[str]:
        parts = self._parts
        lines = [f"{by}, for {', '.join(keys)}" for by, keys in parts.replaced.items()]
        asked = parts.config.runtime.mixed_precision_dtype
        if asked not in (None, "float32") and self.settings()["precision"] == "auto":
            lines.append(f"Settings.precision, for {asked} on a machine without an accelerator")
        if lines:
            yield "\n  ".join(
                ["In place of some settings of the experiment, Lockstep has:", *lines]
            )
        if obstacle := parts.obstacle:
            yield f"The experiment's input {obstacle}, so Lockstep leaves the reading to it."
        if changed := self._changes():
            yield f"Changed in the experiment since the run began: {abridged(changed)}"

    def _changes(self) -> list[str]:
        stored = self.fitted.get("overrides", self._overrides)
        then, now = (
            dict(experiment.flattened(experiment.load(self.experiment, x).as_dict()))
            for x in (stored, self._overrides)
        )
        return [key for key in now if now[key] != then.get(key)]

    def own_data(self) -> tuple[str | None, str | None]:
        own = self._own
        if own.tfds_name:
            raise UserError(
                f"{self.experiment} takes '{own.tfds_name}' from TFDS, and Lockstep downloads "
                "nothing. Pass --data, or set task.train_data.input_path and clear tfds_name."
            )
        if own.obstacle:
            return None, None
        if not (train := reading.path_of(own.config.task.train_data, TRAIN_DATA)):
            raise UserError(
                f"{self.experiment} names no data. Pass --data, or set {TRAIN_DATA}.input_path."
            )
        return train, reading.path_of(own.config.task.validation_data, VALIDATION_DATA)

    def open_splits(self, data: Data, options: DataOptions, hints: Hints) -> dict[str, Source]:
        if obstacle := self._own.obstacle:
            raise UserError(
                f"The input of {self.experiment} {obstacle}, so Lockstep cannot feed it. Change "
                "that in OVERRIDES, or give its input_path there and drop --data."
            )
        task, is_fed = self._own.config.task, IMAGE in getattr(self, "schema", Schema()).fields
        named = [reading.joined(params) for params in (task.train_data, task.validation_data)]
        is_own = isinstance(data, str | os.PathLike) and os.fspath(data) in named
        if is_own and self._own.validation_tfds_name and not task.validation_data.input_path:
            refuse_doubt(
                f"{self.experiment} validates on '{self._own.validation_tfds_name}' from TFDS, "
                "which Lockstep does not download",
                f"Set {VALIDATION_DATA}.input_path, or clear its tfds_name to hold out examples",
            )
        if is_fed and hints.is_other_data:
            return super().open_splits(data, options, hints)
        if not (by_split := reading.record_files(data, is_own, hints)):
            return super().open_splits(data, options, hints)
        if len(by_split) == 1 and not hints.is_other_data:
            by_split = {TRAIN: next(iter(by_split.values()))}
        faults = options.faults()
        sources = open_whole(by_split, self._own.kind.checked_fields(), faults, hints)
        sizes = (f"{len(one):,}" + f" {name}" * (not is_own) for name, one in sources.items())
        say(f"Reading {data} as the experiment's own TFRecords: {abridged(sizes)}.")
        report_skipped(faults)
        return sources

    def fields(self, schema: Schema) -> Sequence[str]:
        return [RECORD] if RECORD in schema.fields else self._own.kind.fields(schema)

    def fit(self, source: Source) -> Mapping[str, Any]:
        settings.refuse_loss_bound(self._own.config)
        return {"overrides": self._overrides, **self._parts.kind.fit(source)}

    def check(self, source: Source) -> None:
        if fixed := [key for key in self._changes() if not _MAY_CHANGE.match(key)]:
            raise UserError(
                f"The run began with other values of {abridged(fixed, 6)}. Restore them, or train "
                "in a new model_dir."
            )
        self._parts.kind.check(source)

    def preprocess(self, example: Example, seed: tf.Tensor | None) -> tuple[Any, Any]:
        parts = self._parts
        if (record := example.get(RECORD)) is None:
            record = serialize_in_graph(parts.kind.values(example, self.fitted))
        reader = parts.validation if seed is None else parts.training
        if reader.obstacle:
            raise UserError(
                f"The input of {VALIDATION_DATA} {reader.obstacle}. Complete it in OVERRIDES."
            )
        return parts.kind.split(reader.example(record))

    @property
    def has_own_input(self) -> bool:
        parts = self._parts
        return bool(parts.obstacle or parts.training.on_batches or parts.validation.on_batches)

    def input_fn(self, context: tf.distribute.InputContext, plan: pipeline.Plan) -> Any:
        parts = self._parts
        reader, kind = parts.training if plan.training else parts.validation, parts.kind
        if plan.source is None:
            return parts.own_dataset(context, plan.training, plan.batch_size)
        batches = super().input_fn(context, plan)
        if reader.on_batches is None:
            return batches
        return pipeline.map_batches(
            batches,
            plan,
            lambda *pair: kind.split(reading.mapped(reader.on_batches, kind.join(*pair))),
        )

    def build_model(self) -> Any:
        with explaining("Building the experiment's model"):
            return self._parts.task.build_model()

    def complete(self, model: Any, blank: Batch) -> None:
        self.infer(model, blank.features)

    def initialize(self, model: Any) -> None:
        settings.refuse_loss_bound(self._own.config)  # Without a source, there was no `fit`.
        if origin := self._parts.config.task.init_checkpoint:
            _require_checkpoint(origin)
        with explaining(f"Loading task.init_checkpoint, {origin},"):
            self._parts.task.initialize(model)

    def train_step(self, model: Any, batch: Batch) -> Stepped:
        parts, metrics = self._parts, self._parts.training_metrics

        def step(batch: Batch) -> Any:
            inputs = parts.kind.join(batch.features, batch.targets)
            return with_autograph(parts.task.train_step)(
                inputs,
                model=model,
                optimizer=Recorder(),
                metrics=[*metrics.values(), *model.metrics],
            )

        watched = {metric.name: metric for metric in model.metrics} | metrics
        return stepping.training("The experiment's `train_step`", step, batch, watched)

    def test_step(self, model: Any, batch: Batch) -> Stepped:
        parts = self._parts

        def step(batch: Batch) -> Any:
            metrics = list(parts.testing_metrics.values())
            validate = with_autograph(parts.task.validation_step)
            return {"loss": 0.0} | validate(parts.kind.to_test(batch), model=model, metrics=metrics)

        watched = {metric.name: metric for metric in model.metrics} | parts.all_testing_metrics
        return parts.testing.run(step, batch, watched)

    def keras_metrics(self) -> Mapping[str, Any]:
        return self._parts.testing.meters

    def summarize(self, observed: Observed, source: Source | None) -> Mapping[str, Any]:
        with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints its progress.
            return self._parts.summary(observed)

    def infer(self, model: Any, features: Any) -> Any:
        with explaining("Calling the experiment's model"):
            return self._parts.kind.infer(self._parts.task, model, features)

    def postprocess(self, outputs: Any) -> PerExample:
        return self._parts.kind.answers(outputs, self.fitted)

    def serving_specs(self) -> Mapping[str, tf.TensorSpec]:
        return {IMAGE if self._own.kind.takes_images else RECORD: tf.TensorSpec([], tf.string)}


def _require_checkpoint(origin: str) -> None:
    """Model Garden would pass over an empty folder, and start from nothing."""
    fix = "Copy it here and set task.init_checkpoint in OVERRIDES, or set that to null."
    say(f"Starting from the experiment's checkpoint, {origin}")
    try:
        is_there = any(map(files.exists, (f"{origin}.index", os.path.join(origin, "checkpoint"))))
    except StorageError as error:
        raise UserError(f"The checkpoint cannot be reached: {error.fault}. {fix}") from error
    if not is_there:
        raise UserError(f"There is no checkpoint at {origin}. {fix}")


@gin.configurable(module="lockstep")
def of_experiment() -> Any:
    """The experiment's value for the field of `Settings` that names this call's scope."""
    name = gin.current_scope()[-1]
    with gin.config_scope(None):
        task = Garden()
    return settings.of_the_run(experiment.load(task.experiment, experiment.read(task.overrides)))[
        name
    ]
