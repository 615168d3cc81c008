"""A TFLite or ONNX file, which is kept only if its own runtime scores as the checkpoint does."""

import contextlib
import dataclasses
import itertools
import logging
import math
import statistics
import tempfile
import textwrap
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from tabulate import tabulate

from data_io import pipeline
from data_io.base.console import hushed, progress, say
from data_io.base.errors import UserError
from data_io.base.optional import with_defaults
from data_io.dataset import Data
from data_io.pipeline import ONLY_HOST, Batch, Plan
from data_io.sources import holdout
from data_io.sources.source import InputOptions, Source
from data_io.storage import files, ownership
from data_io.storage.failures import reaching, storage_failure_behind
from tasks.base import Task
from tasks.protocols import (
    DataPreferences,
    Exporting,
    Observed,
    Portable,
)
from trainer import internals
from trainer.jobs.evaluate import scored_data
from trainer.jobs.export.runtimes import FACTS, INPUT, Run, Runtime
from trainer.model.network import Network
from trainer.model.randomness.augmentation import IN_EVALUATION
from trainer.store.record import RunRecord

MAX_DROP = 0.02
PORTABLE_VERSION = 1
_MOST_SCORED, _CALIBRATED, _TIMED = 2000, 100, 15
# A generous guess at a converter's temporary files: copies of the weights, and the graph.
_ROOM_FACTOR, _ROOM_FOR_GRAPH = 4, 16 << 20


def claim(path: files.AnyPath, runtime: Runtime) -> ownership.Output:
    runtime.require_installed()
    return ownership.claim(path, "--output", lambda x: FACTS.encode() in files.read_bytes(x))


@dataclasses.dataclass(frozen=True)
class Job:
    task: Task
    network: Network
    run: RunRecord
    folder: str
    data: Data | None

    def convert(
        self, runtime: Runtime, int8: bool, max_drop: float, facts: Mapping[str, Any]
    ) -> bytes:
        task, name = self.task, _label(runtime, int8)
        source, called = self._validation(_MOST_SCORED)
        form, function, content, run = self._converted(runtime, int8, facts)
        with _unfused():
            own = self._figures(source, "Scoring the checkpoint", tf.function(self._model))
            own_time = _milliseconds(function, form)
        new = self._figures(source, f"Scoring {name}", lambda features: form.outputs(run, features))
        rows = [
            ["checkpoint", *own.values(), self._weight_bytes() / 1e6, own_time],
            [name, *map(new.get, own), len(content) / 1e6, _milliseconds(run, form)],
        ]
        table = tabulate(rows, ["", *own, "MB", "ms an image"], floatfmt=".4g", missingval="-")
        say(f"On {len(source):,} examples of {called}:\n{table}")

        figure, fix = task.monitor, "Drop --int8. " if int8 else ""
        expected, scored = own[figure], new.get(figure)
        if _is_number(expected) and not _is_number(scored):
            raise UserError(
                f"Its {figure} is not a number, so nothing was written. {fix}A SavedModel answers "
                "as the checkpoint does."
            )
        drop = ((expected or 0) - (scored or 0)) * (1 if task.higher_is_better else -1)
        if drop > max_drop:
            raise UserError(
                f"Its {figure} is {drop:.3g} worse than the checkpoint's, so nothing was written. "
                f"{fix}To keep it as it is, pass --max_drop={drop + 0.001:.3f}."
            )
        return content

    def observed_in_int8(self, runtime: Runtime) -> Observed:
        """Its scores differ from the checkpoint's by more than a threshold can bear."""
        with hushed():
            source, _ = self._validation(None)
        form, _, _, run = self._converted(runtime, True, {"classes": []})
        return self._rows(source, "Choosing a threshold", lambda x: form.outputs(run, x))[1]

    def _weight_bytes(self) -> int:
        return sum(x.shape.num_elements() * x.dtype.size for x in self.network.variables.values())

    def _model(self, features: Any) -> Any:
        return self.network(features, training=False)

    def _converted(
        self, runtime: Runtime, int8: bool, facts: Mapping[str, Any]
    ) -> tuple[Portable, Run, bytes, Run]:
        """What is converted and its function; the file and its own."""
        form = with_defaults(self.task, Exporting).portable_model(self._model)
        spec = tf.TensorSpec([None, *form.size, 3], tf.uint8, INPUT)
        function = tf.function(lambda pixels: dict(form.answer(pixels)), input_signature=[spec])
        facts = {"version": PORTABLE_VERSION, **facts, "size": form.size, **form.facts}
        with _unfused():
            samples = self._samples(form, function) if int8 else []
        try:
            with _without_warnings():
                run = runtime.load(content := runtime.convert(function, samples, facts))
            run(np.zeros((2, *form.size, 3), np.uint8))
        except Exception as error:  # Each converter and runtime has errors of its own.
            # The converters work through temporary files.
            if failure := storage_failure_behind(error, tempfile.gettempdir()):
                raise failure from error
            _require_temporary_room(_ROOM_FACTOR * self._weight_bytes() + _ROOM_FOR_GRAPH)
            raise UserError(
                f"The model does not run as {_label(runtime, int8)}: "
                f"{textwrap.shorten(str(error), 400)}\nReplace the layer that has that op, or "
                "export a SavedModel."
            ) from error
        return form, function, content, run

    def _validation(self, most: int | None) -> tuple[Source, str]:
        source, called = scored_data.find(self.task, self.run, self.folder, self.data, None)
        if source is None:
            raise UserError(
                f"The run in {self.folder} has no validation data to try it on. Pass --data."
            )
        if most and len(source) > most:
            source = holdout.sample(source, most)
        self.task.check(source)
        return source, called

    def _samples(self, form: Portable, function: Run) -> list[np.ndarray]:
        """What the file would be given of some training examples, as often as they were drawn."""
        given = None if self.run.data else self.data
        with hushed():  # How the data is read was said for validation.
            train = scored_data.stored_sources(self.task, self.run, self.folder, given).train
        assert train is not None
        self.task.check(train)
        weights, seen = (
            with_defaults(self.task, DataPreferences).weigh_examples(train),
            list[np.ndarray](),
        )
        chances = None if weights is None else weights / weights.sum()
        count = min(_CALIBRATED, len(train))
        chosen = np.random.default_rng(0).choice(len(train), count, replace=False, p=chances)

        def note(pixels: np.ndarray) -> Any:
            seen.append(pixels)
            return function(pixels)

        for batch in itertools.takewhile(
            lambda _: len(seen) < 2 * count, self._each(holdout.picked(train, chosen))
        ):
            form.outputs(note, batch.features)
        return seen

    def _each(self, source: Source) -> Iterator[Batch]:
        plan = Plan.for_evaluation(source, 1, InputOptions(), augmentation=IN_EVALUATION)
        dataset = pipeline.batches(ONLY_HOST, plan, self.task.preprocess, self.task.vectorized)
        return (tf.nest.map_structure(np.asarray, batch) for batch in dataset)

    def _rows(self, source: Source, title: str, outputs_of: Callable[[Any], Any]) -> list[Observed]:
        """The task's metrics, and what it observes."""
        task = self.task

        @tf.function
        def row(targets: Any, outputs: Any) -> Any:
            methods = map(internals.with_autograph, (task.metrics, task.observe))
            return [dict(method(targets, outputs)) for method in methods]

        batches = progress(self._each(source), title, len(source), "examples")
        rows = [row(batch.targets, outputs_of(batch.features)) for batch in batches]
        return tf.nest.map_structure(lambda *parts: np.concatenate(parts), *rows)

    def _figures(
        self, source: Source, title: str, outputs_of: Callable[[Any], Any]
    ) -> dict[str, float | None]:
        metrics, observed = self._rows(source, title, outputs_of)
        means = {name: float(x.mean()) for name, x in metrics.items() if isinstance(x, np.ndarray)}
        figures = means | dict(self.task.summarize(observed, source))
        return {name: x for name, x in figures.items() if isinstance(x, float | None)}


def _require_temporary_room(size: int) -> None:
    """TFLite's converter ignores a failed write, and goes on with a model that is cut short."""
    block = bytes(1 << 20)
    with reaching(tempfile.gettempdir()), tempfile.TemporaryFile() as file:
        file.writelines(block for _ in range(0, size, len(block)))


def _label(runtime: Runtime, int8: bool) -> str:
    return f"{runtime.name}, int8" if int8 else runtime.name


def _is_number(figure: float | None) -> bool:
    return figure is not None and math.isfinite(figure)


@contextlib.contextmanager
def _unfused() -> Iterator[None]:
    """On one image, oneDNN's convolution can be ten times as slow with BatchNorm fused into it."""
    before = tf.config.optimizer.get_experimental_options().get("remapping")
    tf.config.optimizer.set_experimental_options({"remapping": False})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({"remapping": before})


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    """The converters advise on how they are called, which is not the user's to change."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)


def _milliseconds(run: Run, form: Portable) -> float:
    pixels = np.random.default_rng(0).integers(256, size=(1, *form.size, 3), dtype="uint8")
    times = []
    for _ in range(_TIMED):
        started = time.perf_counter()
        run(pixels)
        times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times)
