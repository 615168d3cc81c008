"""Loading a SavedModel export, and running it over inputs in batches."""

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
from data_io.storage import files, versioned
from data_io.storage.failures import naming_failed_files
from data_io.unlabelled import Input
from tasks.exhibits import Answers, Row
from trainer.metric_values import to_strict_json
from trainer.model import tracing
from trainer.store import trust
from trainer.store.outputs import export_files
from trainer.store.outputs.export_files import GRAPH, INDEX, METADATA
from trainer.store.outputs.export_migrations import EXPORT_VERSION, migrate_export_metadata

_ENCODED_BATCH_SIZE = 16  # For inputs that the export must decode, such as image files.
_NUMERIC_BATCH_SIZE = 1024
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

    def __init__(self, folder: files.AnyPath, is_trusted: bool = False) -> None:
        """Loads the export.

        Args:
            folder: What `export` wrote.
            is_trusted: Whether the export may import code of another user's, as with `--trust`.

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

        self._module = _load_saved_model(local_copy, folder)
        self.output_names = sorted(self._module.signatures["serving_default"].structured_outputs)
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

    def predict(
        self, inputs: Iterable[Input], faults: Faults, all_outputs: bool = True
    ) -> Iterator[tuple[Input, Row]]:
        """Yields each good input with its prediction, in order.

        Args:
            inputs: What to predict.
            faults: Gets each input that cannot be decoded, or whose prediction is not finite.
            all_outputs: If false, outputs that are written only on request may be left out. Large
                ones take far longer to convert to lists than to compute.
        """
        names = self.output_names
        if not all_outputs and type(self.answers) is Answers:  # A subclass may read any output.
            names = [name for name in names if not Answers.is_written_on_request(name)]
        remaining = iter(inputs)
        batch_size = self._batch_size()
        while batch := list(itertools.islice(remaining, batch_size)):
            for group in group_by_shape(batch, self.specs):
                yield from self._predict_batch(group, names, faults)

    def _batch_size(self) -> int:
        if self.table:
            is_encoded = self.table.has_image_columns
        else:
            is_encoded = any(spec.dtype == tf.string for spec in self.specs.values())
        return _ENCODED_BATCH_SIZE if is_encoded else _NUMERIC_BATCH_SIZE

    def _predict_batch(
        self, batch: Sequence[Input], output_names: Sequence[str], faults: Faults
    ) -> Iterator[tuple[Input, Row]]:
        fields = {name: stack_field(batch, name, spec) for name, spec in self.specs.items()}
        try:
            outputs = self._module.predict(fields)
        except tf.errors.InvalidArgumentError:
            if len(batch) == 1:
                faults.add(_describe(batch[0]), "TensorFlow cannot decode or preprocess it")
                return
            for item in batch:  # Finds the bad ones.
                yield from self._predict_batch([item], output_names, faults)
            return

        columns = {}
        is_finite = np.ones(len(batch), bool)
        for name in output_names:
            values = outputs[name].numpy()
            if outputs[name].dtype.is_floating:
                is_finite &= np.isfinite(values).reshape(len(batch), -1).all(axis=1)
            columns[name] = values if name == self.answers.png_output else _to_python(values)
        for index, item in enumerate(batch):
            row = self.answers.row({name: column[index] for name, column in columns.items()})
            # What was not finite may have been padding that `row` dropped.
            if is_finite[index] or to_strict_json(row) == row:
                yield item, row
            else:
                faults.add(_describe(item), "the model's answer to it is not a finite number")


def group_by_shape(
    inputs: Sequence[Input], specs: Mapping[str, tf.TensorSpec]
) -> list[Sequence[Input]]:
    """Splits inputs into consecutive groups of equal shapes. Padding could change a prediction."""
    variable_length = [name for name, spec in specs.items() if None in spec.shape[1:]]
    if not variable_length:
        return [inputs]

    def shapes(item: Input) -> list[tuple[int, ...]]:
        return [np.shape(item.fields[name]) for name in variable_length]

    return [list(group) for _, group in itertools.groupby(inputs, shapes)]


@np.errstate(over="ignore")  # The prediction is then not finite, and that is reported.
def stack_field(batch: Sequence[Input], name: str, spec: tf.TensorSpec) -> tf.Tensor:
    """Returns one field of all the inputs, as a tensor of the spec's type."""
    dtype = object if spec.dtype == tf.string else spec.dtype.as_numpy_dtype
    return tf.constant(np.array([item.fields[name] for item in batch], dtype), spec.dtype)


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


def _describe(item: Input) -> str:
    return f"row {item.id}" if isinstance(item.id, int) else item.id


def _to_python(value: Any) -> Any:
    """Converts an array to nested lists, and bytes to text."""
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.tolist()
    if isinstance(value, np.ndarray):
        return [_to_python(item) for item in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value
