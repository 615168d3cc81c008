"""Loading a SavedModel export, and running it on a batch of inputs."""

import contextlib
import importlib
import importlib.util
import itertools
import json
import os
import re
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from data_io.base.errors import StorageError, UserError
from data_io.hints import PixelRange
from data_io.schema import Schema
from data_io.sources import digests
from data_io.storage import files, versioned
from data_io.storage.failures import naming_failed_files
from tasks.exhibits import Answers
from trainer.model import tracing
from trainer.store import trust
from trainer.store.outputs import export_files, native_preprocessing
from trainer.store.outputs.export_files import GRAPH, INDEX, METADATA
from trainer.store.outputs.export_migrations import EXPORT_VERSION, migrate_export_metadata

_ENCODED_BATCH_SIZE = 32  # For inputs that the export must decode, such as image files.
_NUMERIC_BATCH_SIZE = 1024
_TABLE_BATCH_SIZE = 8192
# Importing one of these registers its ops with TensorFlow.
_OP_LIBRARIES = ("tensorflow_text", "tensorflow_io", "tensorflow_decision_forests")
_UNKNOWN_OP = re.compile(r"Op type not registered '([^']+)'")


class Predictor:
    """A loaded export.

    Attributes:
        classes: The names of its classes.
        specs: The spec of each of its inputs, by field.
        output_names: The names of its outputs, sorted.
        pixel_range: How its training data was read, for the readers of new inputs.
        table: Likewise, the schema of its input columns if it was trained on a table.
        answers: The task's way of writing and drawing predictions.
        digest: Changes whenever the graph, the weights or the metadata do.
    """

    def __init__(
        self, folder: files.AnyPath, is_trusted: bool = False, devices: Sequence[str] = ("",)
    ) -> None:
        """Loads the export.

        Args:
            folder: What `export` wrote.
            is_trusted: Whether the export may import code of another user's, as with `--trust`.
            devices: Each gets a copy of the model, and they take batches in turn.

        Raises:
            UserError: If the folder is not an export, is damaged, or names untrusted code.
        """
        folder = files.absolute(folder)
        _require_export(folder)
        local_copy = self._copy_locally(folder)

        metadata_path = os.path.join(folder, METADATA)
        with versioned.reporting_damage(metadata_path):
            stored = json.loads(files.read_bytes(os.path.join(local_copy, METADATA)))
            versioned.require_version(metadata_path, int(stored["version"]), EXPORT_VERSION)
            self.classes: list[str] = stored["classes"]
            self.specs: dict[str, tf.TensorSpec] = tracing.spec_from_json(stored["inputs"])
            self.pixel_range: PixelRange | None = stored.get("pixel_range")
            self.table = Schema.from_json(stored["table"]) if "table" in stored else None
            _require_trusted(folder, stored.get("answers"), is_trusted)

        modules = []
        for device in devices:
            with tf.device(device):
                modules.append(_load_saved_model(local_copy, folder))
        functions = map(native_preprocessing.fastest_predict, modules)
        self._modules = modules  # They own the variables.
        self._replicas = itertools.cycle(list(zip(devices, functions, strict=True)))
        self.output_names = sorted(modules[0].signatures["serving_default"].structured_outputs)
        metadata = migrate_export_metadata(stored, self.output_names)
        self.answers = _import_answers(metadata["answers"])(self.classes)
        self.answers.facts = metadata.get("facts", {})

        # The variables need not be read, since their index holds a checksum of each.
        paths = [os.path.join(local_copy, name) for name in (GRAPH, INDEX, METADATA)]
        self.digest = digests.digest_bytes(b"".join(files.read_bytes(path) for path in paths))
        files.remove(os.path.join(local_copy, "variables"))  # They are in memory now.

    def _copy_locally(self, folder: str) -> str:
        """Copies the export to a private folder, which lasts as long as this object.

        A model may read its assets at any time, and a new export may replace them at any time.
        """
        cleanup = contextlib.ExitStack()
        weakref.finalize(self, cleanup.close)
        local_copy = os.path.join(cleanup.enter_context(files.scratch_folder()), "export")
        export_files.copy(folder, local_copy)
        return local_copy

    @property
    def batch_size(self) -> int:
        """The most inputs to give `predict` at once."""
        if self.table:
            return _ENCODED_BATCH_SIZE if self.table.has_image_columns else _TABLE_BATCH_SIZE
        is_encoded = any(spec.dtype == tf.string for spec in self.specs.values())
        return _ENCODED_BATCH_SIZE if is_encoded else _NUMERIC_BATCH_SIZE

    def predict(self, fields: Mapping[str, tf.Tensor]) -> dict[str, np.ndarray] | None:
        """Returns the outputs, or None if any input cannot be decoded. Any thread may call it."""
        device, function = next(self._replicas)
        try:
            with tf.device(device):
                return {name: values.numpy() for name, values in function(dict(fields)).items()}
        except tf.errors.InvalidArgumentError:
            return None


def _require_export(folder: str) -> None:
    if files.exists(folder) and not files.is_folder(folder):
        raise UserError(
            f"{folder} is a file, and `predict` takes a SavedModel's folder. docs/exports.md "
            "shows how to run a TFLite or an ONNX file."
        )
    if not files.exists(os.path.join(folder, METADATA)):
        raise UserError(f"{folder} is not an export. Make one with `lockstep export`.")


def _require_trusted(folder: str, location: Mapping[str, Any] | None, is_trusted: bool) -> None:
    """Refuses an export whose `Answers` class is code that the user has not agreed to run."""
    if location is not None:
        trust.require(
            folder,
            [location["module"]],
            [location["folder"]],
            is_trusted=is_trusted,
            predates_notes=not location.get("is_noted"),
        )


def _import_answers(location: Mapping[str, Any]) -> type[Answers]:
    if trust.user_modules([location["module"]]):
        return Answers.find(location)
    # Lockstep's own classes are importable already, so the stored folder stays off Python's path.
    return Answers.find({**location, "folder": None})


def _load_saved_model(local_copy: str, folder: str) -> Any:
    """Loads the copy of the export `folder`, importing libraries of ops only if it needs them."""
    untried_libraries = filter(importlib.util.find_spec, _OP_LIBRARIES)
    while True:
        try:
            with naming_failed_files():
                return tf.saved_model.load(local_copy)
        except StorageError:
            raise
        except Exception as error:  # Damage to each of its files raises another kind of error.
            unknown_op = _UNKNOWN_OP.search(str(error))
            if not unknown_op:
                cause = str(error).replace(local_copy, folder)
                raise UserError(
                    f"The export {folder} is damaged ({cause}). Export again."
                ) from error
            if not any(_try_import(library) for library in untried_libraries):
                raise UserError(
                    f"The export {folder} uses the op {unknown_op[1]}, which TensorFlow does not "
                    "have. Install the library that the task took it from. Lockstep imports "
                    f"{', '.join(_OP_LIBRARIES)} by itself. For any other, import it in Python "
                    "and call tf.saved_model.load."
                ) from error


def _try_import(library: str) -> bool:
    try:
        importlib.import_module(library)
    except (ImportError, tf.errors.OpError):  # It was built for another TensorFlow.
        return False
    return True
