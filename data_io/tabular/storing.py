"""Writes the texts and the rows of a table, in the form that `TableSource` maps into memory."""

import contextlib
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

import google_crc32c
import numpy as np
import pyarrow as pa
import tensorflow as tf

from data_io.schema import Field, Schema
from data_io.sources import table
from data_io.storage import files
from data_io.tabular.arrow_arrays import offsets_and_bytes
from data_io.tabular.parts import RowBlock

# What a text adds to the size of an example, whatever its length. An image adds its length too.
_BYTES_PER_TEXT = 16


class StoredTexts(NamedTuple):
    """Texts or images that have been written, as parallel arrays.

    Attributes:
        numbers: The index of each in the table's file of texts. Rows store this.
        digests: A hash of each, which goes into the column's checksum.
        sizes: The bytes that each adds to the size of an example.
    """

    numbers: np.ndarray
    digests: np.ndarray
    sizes: np.ndarray

    def take(self, indexes: np.ndarray) -> "StoredTexts":
        """Returns the texts at `indexes`."""
        return StoredTexts(*(array.take(indexes) for array in self))

    @staticmethod
    def concatenate(batches: Sequence["StoredTexts"]) -> "StoredTexts":
        """Returns the texts of all `batches`, in order."""
        return StoredTexts(*(np.concatenate(arrays) for arrays in zip(*batches, strict=True)))


class TextWriter:
    """Writes the two files that all splits share: the texts, and where each ends."""

    def __init__(self, stack: contextlib.ExitStack, folder: str) -> None:
        """Opens the files in `folder`. They appear, each atomically, when `stack` closes."""
        self._texts_file = stack.enter_context(_staged_file(os.path.join(folder, table.TEXTS)))
        self._ends_file = stack.enter_context(_staged_file(os.path.join(folder, table.ENDS)))
        self._ends_file.write(bytes(8))  # The first text starts at offset 0.
        self._count = 0

    def write(self, texts: pa.Array, are_images: bool = False) -> StoredTexts:
        """Appends texts or encoded images, and returns what rows need to refer to them."""
        offsets, content = offsets_and_bytes(texts)
        lengths = np.diff(offsets)
        self._ends_file.write((offsets[1:].astype("<i8") + self._texts_file.tell()).data)
        self._texts_file.write(content.data)
        with tf.device("CPU:0"):
            tensor = tf.strings.substr(
                *map(tf.constant, (content.tobytes(), offsets[:-1], lengths))
            )
            digests = tf.fingerprint(tensor).numpy().view("<u8")[:, 0]
        numbers = np.arange(self._count, self._count + len(texts))
        self._count += len(texts)
        return StoredTexts(numbers, digests, _BYTES_PER_TEXT + lengths * are_images)


class SplitWriter:
    """Writes the rows of one split."""

    def __init__(
        self,
        stack: contextlib.ExitStack,
        prefix: str,
        schema: Schema,
        float32_columns: Collection[str],
    ) -> None:
        """Opens the file.

        Args:
            stack: The file appears, atomically, when it closes.
            prefix: The path of the file, without its extension.
            schema: The columns to store.
            float32_columns: The numeric columns that float32 holds without loss.
        """
        self.schema = schema
        self._rows_file = stack.enter_context(_staged_file(f"{prefix}.{table.ROWS}"))
        self._column_types = {
            name: (_stored_dtype(field, name in float32_columns), field.shape)
            for name, field in schema.fields.items()
        }
        self._row_type = table.row_type(self._column_types)  # type: ignore[arg-type]
        self._checksums = dict.fromkeys(schema.fields, 0)
        self._column_bytes = dict.fromkeys(schema.fields, 0)
        self._origin_numbers: dict[str, int] = {}
        self._rows_offered = 0  # Skipped rows count too.

    def write_rows(
        self,
        block: RowBlock,
        columns: Mapping[str, np.ndarray | StoredTexts],
        split_rows: np.ndarray,
        is_good: np.ndarray,
    ) -> None:
        """Appends those of a block's `split_rows` that are good. `columns` has all its values."""
        is_kept = is_good[split_rows]
        kept = split_rows[is_kept]
        has_all = len(kept) == len(is_good)
        rows = np.empty(len(kept), self._row_type)
        for position, name in enumerate(self.schema.fields):
            column = columns[name]
            if isinstance(column, StoredTexts):
                texts = column if has_all else column.take(kept)
                rows[str(position)] = texts.numbers
                self._count(name, texts.digests, int(texts.sizes.sum()))
            else:
                values = column if has_all else column[kept]
                rows[str(position)] = values
                self._count(name, values, values.nbytes)
        rows[table.NUMBER] = self._rows_offered + np.flatnonzero(is_kept)
        rows[table.PLACE] = block.places[kept]
        rows[table.ORIGIN] = self._origin_numbers.setdefault(
            block.origin, len(self._origin_numbers)
        )
        self._rows_offered += len(split_rows)
        self._rows_file.write(rows.view(np.uint8).data)

    def manifest_entry(self, schema: Schema) -> dict[str, Any]:
        """Returns what `TableSource` needs to know about the files."""
        return {
            "schema": schema.to_json(),
            "stored": self._column_types,
            "origins": list(self._origin_numbers),
            "checksums": self._checksums,
            "bytes": self._column_bytes,
        }

    def _count(self, name: str, content: np.ndarray, size: int) -> None:
        """Adds `content` to a column's checksum, and `size` to its bytes."""
        self._checksums[name] = google_crc32c.extend(self._checksums[name], content.tobytes())
        self._column_bytes[name] += size


@contextlib.contextmanager
def _staged_file(path: str) -> Iterator[IO[bytes]]:
    """Writes a file that appears whole. The cache checks its files, so none is synced."""
    with files.scratch_prefix(os.path.dirname(path)) as scratch:
        with files.open_binary(scratch, "wb") as file:
            yield file
        files.rename(scratch, path)


def _stored_dtype(field: Field, fits_float32: bool) -> str:
    if field.dtype == "string":
        return "<i8"  # The text's number.
    return "<f4" if fits_float32 else "<f8"
