"""Making a TFLite or ONNX file, which is kept only if it scores as well as the checkpoint."""

import contextlib
import dataclasses
import logging
import math
import statistics
import tempfile
import textwrap
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tabulate import tabulate

from data_io import pipeline
from data_io.base.console import progress, say, silenced
from data_io.base.errors import UserError
from data_io.base.internals import with_autograph
from data_io.base.optional import with_defaults
from data_io.dataset import Data
from data_io.pipeline import ONLY_HOST, Batch, Plan
from data_io.sources import subsets
from data_io.sources.options import InputOptions
from data_io.sources.source import Source
from data_io.storage import files, ownership
from data_io.storage.failures import os_storage_errors, storage_failure_behind
from tasks.base import Task
from tasks.protocols import DataPreferences, Exporting, Observed, Portable, RunPortable
from trainer.engine.input.sequences import open_rows_for
from trainer.jobs.evaluate import scored_data
from trainer.jobs.export.runtimes import METADATA_NAME, Runtime
from trainer.model.network import Network
from trainer.model.randomness.augmentation import IN_EVALUATION
from trainer.store.record import RunRecord

DEFAULT_MAX_DROP = 0.02
PORTABLE_VERSION = 1
_MAX_SCORED_EXAMPLES = 2000
_CALIBRATION_EXAMPLES = 100
_TIMED_CALLS = 15
# A generous guess at a converter's temporary files: copies of the weights, and the graph.
_TEMPORARY_WEIGHT_COPIES = 4
_TEMPORARY_GRAPH_BYTES = 16 << 20

_Metrics = dict[str, float | None]


def claim_file(path: files.AnyPath, runtime: Runtime) -> ownership.OutputFile:
    """Checks before any work that the runtime is installed, and that `path` may be replaced."""
    runtime.require_installed()
    return ownership.reserve_output(path, "--output", _is_ours)


def _is_ours(path: str) -> bool:
    return METADATA_NAME.encode() in files.read_bytes(path)


class _Conversion(NamedTuple):
    portable: Portable  # The task's description of the model.
    run_original: RunPortable  # The tf.function that was converted.
    content: bytes
    run_file: RunPortable

    def outputs(self, features: Any) -> Any:
        """Runs the file, and returns what the task scores in place of the model's outputs."""
        return self.portable.outputs(self.run_file, features)


@dataclasses.dataclass(frozen=True)
class Converter:
    """Converts a run's model, and scores the result in the file's own runtime.

    Attributes:
        task: The run's task.
        network: The model, with the weights to export.
        run: The run's record.
        folder: The run's folder.
        data: What to score on, or None for the run's validation data.
    """

    task: Task
    network: Network
    run: RunRecord
    folder: str
    data: Data | None

    def convert(
        self, runtime: Runtime, metadata: Mapping[str, Any], *, int8: bool, max_drop: float
    ) -> bytes:
        """Returns the file's content, and prints its scores beside the checkpoint's.

        Raises:
            UserError: If the model cannot be converted, or the file scores over `max_drop` worse.
        """
        label = _label(runtime, int8)
        source, source_name = self._validation_data(_MAX_SCORED_EXAMPLES)
        conversion = self._convert(runtime, metadata, int8=int8)
        with _without_op_fusion():
            original = self._score(source, "Scoring the checkpoint", tf.function(self._call_model))
            original_time = _milliseconds_per_call(conversion.run_original, conversion.portable)
        converted = self._score(source, f"Scoring {label}", conversion.outputs)
        converted_time = _milliseconds_per_call(conversion.run_file, conversion.portable)

        rows = [
            ["checkpoint", *original.values(), self._weight_bytes() / 1e6, original_time],
            [label, *map(converted.get, original), len(conversion.content) / 1e6, converted_time],
        ]
        header = ["", *original, "MB", "ms per image"]
        table = tabulate(rows, header, floatfmt=".4g", missingval="-")
        say(f"On {len(source):,} examples of {source_name}:\n{table}")
        self._require_as_good(original, converted, int8=int8, max_drop=max_drop)
        return conversion.content

    def observe_in_int8(self, runtime: Runtime) -> Observed:
        """Returns what the task observes of an int8 file, on all the validation data.

        A threshold must be chosen on these, since they differ too much from the checkpoint's.
        """
        with silenced():
            source, _ = self._validation_data(max_examples=None)
        conversion = self._convert(runtime, {"classes": []}, int8=True)
        _, observed = self._evaluate(source, "Choosing a threshold", conversion.outputs)
        return observed

    def _require_as_good(
        self, original: _Metrics, converted: _Metrics, *, int8: bool, max_drop: float
    ) -> None:
        metric = self.task.monitor
        expected = original[metric]
        actual = converted.get(metric)
        fix = "Drop --int8. " if int8 else ""
        if _is_finite(expected) and not _is_finite(actual):
            raise UserError(
                f"Its {metric} is not a number, so nothing was written. {fix}A SavedModel answers "
                "as the checkpoint does."
            )
        decrease = (expected or 0) - (actual or 0)
        drop = decrease if self.task.higher_is_better else -decrease
        if drop > max_drop:
            raise UserError(
                f"Its {metric} is {drop:.3g} worse than the checkpoint's, so nothing was written. "
                f"{fix}To keep it as it is, pass --max_drop={drop + 0.001:.3f}."
            )

    def _weight_bytes(self) -> int:
        variables = self.network.variables.values()
        return sum(variable.shape.num_elements() * variable.dtype.size for variable in variables)

    def _call_model(self, features: Any) -> Any:
        return self.network(features, training=False)

    def _convert(self, runtime: Runtime, metadata: Mapping[str, Any], *, int8: bool) -> _Conversion:
        portable = with_defaults(self.task, Exporting).portable_model(self._call_model)
        spec = portable.input_spec
        function = tf.function(lambda batch: dict(portable.answer(batch)), input_signature=[spec])
        metadata = {"version": PORTABLE_VERSION, **metadata, **portable.metadata}
        with _without_op_fusion():
            samples = self._calibration_inputs(portable, function) if int8 else []
        try:
            with _without_warnings():
                content = runtime.convert(function, samples, metadata)
                run_file = runtime.load(content)
            run_file(np.zeros([2, *spec.shape[1:]], spec.dtype.as_numpy_dtype))
        except Exception as error:  # Each converter and runtime has errors of its own.
            # The converters work through temporary files, so a full disk may be the real cause.
            if failure := storage_failure_behind(error, tempfile.gettempdir()):
                raise failure from error
            copies_bytes = _TEMPORARY_WEIGHT_COPIES * self._weight_bytes()
            _require_temporary_room(copies_bytes + _TEMPORARY_GRAPH_BYTES)
            raise UserError(
                f"The model does not run as {_label(runtime, int8)}: "
                f"{textwrap.shorten(str(error), 400)}\nReplace the layer that has that op, or "
                "export a SavedModel."
            ) from error
        return _Conversion(portable, function, content, run_file)

    def _validation_data(self, max_examples: int | None) -> tuple[Source, str]:
        """Returns the examples to score, and what to call them in a message."""
        source, source_name = scored_data.find_examples(
            self.task, self.run, self.folder, self.data, None
        )
        if source is None:
            raise UserError(
                f"The run in {self.folder} has no validation data to try it on. Pass --data."
            )
        if max_examples and len(source) > max_examples:
            source = subsets.sample(source, max_examples)
        self.task.check(source)
        return source, source_name

    def _calibration_inputs(self, portable: Portable, function: RunPortable) -> list[np.ndarray]:
        """Returns what the file would be given for a sample of the training examples."""
        source = self._sample_training_examples()
        inputs: list[np.ndarray] = []

        def record_and_run(batch: np.ndarray) -> Observed:
            inputs.append(batch)
            return function(batch)

        for batch in self._batches_of_one(source):
            if len(inputs) >= 2 * len(source):  # One example may take many calls.
                break
            portable.outputs(record_and_run, batch.features)
        return inputs

    def _sample_training_examples(self) -> Source:
        """Picks examples for calibration, with the probabilities that they had in training."""
        data = None if self.run.data else self.data
        with silenced():  # How the data is read has been said already, for validation.
            train = scored_data.stored_sources(self.task, self.run, self.folder, data).train
        assert train is not None
        self.task.check(train)
        weights = with_defaults(self.task, DataPreferences).weigh_examples(train)
        chances = None if weights is None else weights / weights.sum()
        count = min(_CALIBRATION_EXAMPLES, len(train))
        indexes = np.random.default_rng(0).choice(len(train), count, replace=False, p=chances)
        return subsets.subset(train, indexes)

    def _batches_of_one(self, source: Source) -> Iterator[Batch]:
        rows = open_rows_for(self.task, source)
        plan = Plan.for_evaluation(rows, 1, InputOptions(), augmentation=IN_EVALUATION)
        dataset = pipeline.batches(ONLY_HOST, plan, self.task.preprocess, self.task.vectorized)
        return (tf.nest.map_structure(np.asarray, batch) for batch in dataset)

    def _evaluate(
        self, source: Source, title: str, model: Callable[[Any], Any]
    ) -> tuple[Observed, Observed]:
        """Returns the results of the task's `metrics` and `observe`, with a row per example."""
        task = self.task

        @tf.function
        def evaluate_batch(targets: Any, outputs: Any) -> Any:
            metrics = with_autograph(task.metrics)(targets, outputs)
            observed = with_autograph(task.observe)(targets, outputs)
            return dict(metrics), dict(observed)

        batches = progress(self._batches_of_one(source), title, len(source), "examples")
        results = [evaluate_batch(batch.targets, model(batch.features)) for batch in batches]
        return tf.nest.map_structure(lambda *rows: np.concatenate(rows), *results)

    def _score(self, source: Source, title: str, model: Callable[[Any], Any]) -> _Metrics:
        """Returns the task's scalar metrics, other than `Weighted` ones."""
        per_example, observed = self._evaluate(source, title, model)
        metrics = {
            name: float(values.mean())
            for name, values in per_example.items()
            if isinstance(values, np.ndarray)
        }
        metrics |= self.task.summarize(observed, source)
        return {name: value for name, value in metrics.items() if isinstance(value, float | None)}


def _require_temporary_room(size: int) -> None:
    """Raises StorageError unless a temporary file of this size can be written.

    TFLite's converter ignores a failed write, and goes on with a model that is cut short.
    """
    block = bytes(1 << 20)
    with os_storage_errors(tempfile.gettempdir()), tempfile.TemporaryFile() as file:
        file.writelines(block for _ in range(0, size, len(block)))


def _label(runtime: Runtime, int8: bool) -> str:
    return f"{runtime.name}, int8" if int8 else runtime.name


def _is_finite(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


@contextlib.contextmanager
def _without_op_fusion() -> Iterator[None]:
    # On one image, oneDNN's convolution can be ten times as slow with BatchNorm fused into it.
    previous = tf.config.optimizer.get_experimental_options().get("remapping")
    tf.config.optimizer.set_experimental_options({"remapping": False})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({"remapping": previous})


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    # The converters advise on how they are called, which the user cannot change.
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)


def _milliseconds_per_call(run: RunPortable, portable: Portable) -> float:
    """Returns the median time that `run` takes for one example."""
    example = portable.random_input()
    seconds = []
    for _ in range(_TIMED_CALLS):
        started = time.perf_counter()
        run(example)
        seconds.append(time.perf_counter() - started)
    return 1000 * statistics.median(seconds)
