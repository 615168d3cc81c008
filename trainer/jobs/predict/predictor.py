"""Running an export over inputs."""

import contextlib
import importlib
import importlib.util
import itertools
import json
import os
import re
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from data_io.base.errors import Faults, StorageError, UserError
from data_io.hints import PixelRange
from data_io.schema import Schema
from data_io.sources import digests
from data_io.storage import files
from data_io.storage.failures import naming_failed_files
from data_io.unlabelled import Input
from tasks.exhibits import Answers, Row
from trainer.jobs.export.exporting import EXPORT_VERSION
from trainer.jobs.predict.prediction_files import draw, write_rows
from trainer.metric_values import plain
from trainer.model import tracing
from trainer.store import trust
from trainer.store.outputs import export_files
from trainer.store.outputs.export_files import GRAPH, INDEX, METADATA
from trainer.store.outputs.export_migrations import migrate_export_metadata

__all__ = ["Exported", "column", "draw", "is_probabilities", "write_rows"]

_IMAGES_A_BATCH, _ROWS_A_BATCH = 16, 1024
# Importing one of these registers its ops with TensorFlow.
_OP_LIBRARIES = ("tensorflow_text", "tensorflow_io", "tensorflow_decision_forests")
_UNKNOWN_OP = re.compile(r"Op type not registered '([^']+)'")


class Exported:
    def __init__(self, folder: files.AnyPath, is_trusted: bool = False) -> None:
        """`is_trusted` stands for --trust."""
        folder = files.absolute(folder)
        path = os.path.join(folder, METADATA)
        if files.exists(folder) and not files.is_folder(folder):
            raise UserError(
                f"{folder} is a file, and `predict` takes a SavedModel's folder. docs/exports.md "
                "shows how to run a TFLite or an ONNX file."
            )
        if not files.exists(path):
            raise UserError(f"{folder} is not an export. Make one with `lockstep export`.")
        # A model may read its assets at any time, and a new export may replace them at any time.
        cleanup = contextlib.ExitStack()
        weakref.finalize(self, cleanup.close)
        local = os.path.join(cleanup.enter_context(files.scratch_folder()), "export")
        export_files.copy(folder, local)
        with files.interpreting(path):
            metadata = json.loads(files.read_bytes(os.path.join(local, METADATA)))
            files.require_version(path, int(metadata["version"]), EXPORT_VERSION)
            self.classes: list[str] = metadata["classes"]
            self.specs: dict[str, tf.TensorSpec] = tracing.spec_from_json(metadata["inputs"])
            self.pixel_range: PixelRange | None = metadata.get("pixel_range")
            self.table = Schema.from_json(metadata["table"]) if "table" in metadata else None
            location = _trusted_location(folder, metadata.get("answers"), is_trusted)
        self._module = _load(local, folder)
        self.outputs = sorted(self._module.signatures["serving_default"].structured_outputs)
        location = location or migrate_export_metadata(metadata, self.outputs)["answers"]
        self.answers = Answers.find(location)(self.classes)
        self.answers.facts = metadata.get("facts", {})
        # The variables' index holds a checksum of each.
        parts = (files.read_bytes(os.path.join(local, name)) for name in (GRAPH, INDEX, METADATA))
        self.digest = digests.of_bytes(b"".join(parts))
        files.remove(os.path.join(local, "variables"))  # They are in memory now.

    def predict(
        self, inputs: Iterable[Input], faults: Faults, probabilities: bool = True
    ) -> Iterator[tuple[Input, Row]]:
        """With many classes, probabilities take far longer to convert than to compute."""
        may_be_used = probabilities or type(self.answers) is not Answers
        names = [name for name in self.outputs if may_be_used or not is_probabilities(name)]
        encoded = any(spec.dtype == tf.string for spec in self.specs.values())
        if self.table:
            encoded = self.table.has_image_columns
        stream = iter(inputs)
        while batch := list(
            itertools.islice(stream, _IMAGES_A_BATCH if encoded else _ROWS_A_BATCH)
        ):
            for alike in of_equal_shapes(batch, self.specs):
                yield from self._answer(alike, names, faults)

    def _answer(
        self, batch: Sequence[Input], names: Sequence[str], faults: Faults
    ) -> Iterator[tuple[Input, Row]]:
        given = {name: column(batch, name, spec) for name, spec in self.specs.items()}
        try:
            answered = self._module.predict(given)
        except tf.errors.InvalidArgumentError:
            if len(batch) == 1:
                faults.add(_where(batch[0]), "TensorFlow cannot decode or preprocess it")
            for one in batch if len(batch) > 1 else ():
                yield from self._answer([one], names, faults)
            return
        outputs = {name: answered[name].numpy() for name in names}
        numbers = (outputs[name] for name in names if answered[name].dtype.is_floating)
        finite = [np.isfinite(values).reshape(len(batch), -1).all(axis=1) for values in numbers]
        columns = {n: x if n == self.answers.png_output else _plain(x) for n, x in outputs.items()}
        for nth, one in enumerate(batch):
            row = self.answers.row({name: column[nth] for name, column in columns.items()})
            if all(mask[nth] for mask in finite) or plain(row) == row:  # `row` may drop padding.
                yield one, row
            else:
                faults.add(_where(one), "the model's answer to it is not a finite number")


def _trusted_location(
    export: str, location: dict[str, Any] | None, is_trusted: bool
) -> dict[str, Any] | None:
    """Of the class that writes its answers. Lockstep's own need no folder on Python's path."""
    if location is None:
        return None
    modules, predates_notes = [location["module"]], not location.get("is_noted")
    trust.require(
        export, modules, [location["folder"]], is_trusted=is_trusted, predates_notes=predates_notes
    )
    return location if trust.user_modules(modules) else location | {"folder": None}


def _load(local: str, folder: str) -> Any:
    """Loads the copy of `folder`, and imports libraries of ops only if it needs more."""
    libraries = filter(importlib.util.find_spec, _OP_LIBRARIES)
    while True:
        try:
            with naming_failed_files():
                return tf.saved_model.load(local)
        except StorageError:
            raise
        except Exception as error:  # Each of its files fails in another way.
            unknown_op = _UNKNOWN_OP.search(str(error))
            if not unknown_op:
                cause = str(error).replace(local, folder)
                raise UserError(
                    f"The export {folder} is damaged ({cause}). Export again."
                ) from error
            if not any(map(_imports, libraries)):
                raise UserError(
                    f"The export {folder} uses the op {unknown_op[1]}, which TensorFlow does not "
                    "have. Install the library that the task took it from. Lockstep imports "
                    f"{', '.join(_OP_LIBRARIES)} by itself. For any other, import it in Python "
                    "and call tf.saved_model.load."
                ) from error


def _imports(library: str) -> bool:
    try:
        importlib.import_module(library)
    except (ImportError, tf.errors.OpError):  # It was built for another TensorFlow.
        return False
    return True


def of_equal_shapes(
    inputs: Sequence[Input], specs: Mapping[str, tf.TensorSpec]
) -> list[Sequence[Input]]:
    """Neighbours that fit in one batch. Padding a list could change its answer."""
    if not (lists := [name for name, spec in specs.items() if None in spec.shape[1:]]):
        return [inputs]
    groups = itertools.groupby(inputs, lambda one: [np.shape(one.fields[x]) for x in lists])
    return [list(group) for _, group in groups]


def is_probabilities(name: str) -> bool:
    return name.endswith("probabilities")


def _where(one: Input) -> str:
    return f"row {one.id}" if isinstance(one.id, int) else one.id


@np.errstate(over="ignore")  # The answer is then not finite, and is reported.
def column(batch: Sequence[Input], name: str, spec: tf.TensorSpec) -> tf.Tensor:
    values = [one.fields[name] for one in batch]
    is_text = spec.dtype == tf.string
    return tf.constant(
        np.array(values, object if is_text else spec.dtype.as_numpy_dtype), spec.dtype
    )


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.tolist()
    if isinstance(value, np.ndarray):
        return [_plain(item) for item in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value
