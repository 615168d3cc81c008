"""Writes the texts and the rows of a table, in the form that `TableSource` maps into memory."""

import contextlib
import os
from collections.abc import Collection, Iterator, Mapping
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
    """A block's column of texts or images, once they have been written.

    Attributes:
        first_number: The index of the first of them in the table's file of texts.
        codes: For each row, which of them it has.
        digests: A hash of each of them, which goes into the column's checksum.
        image_sizes: The bytes of each of them, if they are images.
    """

    first_number: int
    codes: np.ndarray
    digests: np.ndarray
    image_sizes: np.ndarray | None = None


class TextWriter:
    """Writes the two files that all splits share: the texts, and where each ends."""

    def __init__(self, stack: contextlib.ExitStack, folder: str) -> None:
        """Opens the files in `folder`. They appear, each atomically, when `stack` closes."""
        self._texts_file = stack.enter_context(_staged_file(os.path.join(folder, table.TEXTS)))
        self._ends_file = stack.enter_context(_staged_file(os.path.join(folder, table.ENDS)))
        self._ends_file.write(bytes(8))  # The first text starts at offset 0.
        self.count = 0

    def write(self, texts: pa.Array) -> np.ndarray:
        """Appends texts or encoded images, and returns a hash of each."""
        offsets, content = offsets_and_bytes(texts)
        lengths = np.diff(offsets)
        self._ends_file.write((offsets[1:].astype("<i8") + self._texts_file.tell()).data)
        self._texts_file.write(content.data)
        self.count += len(texts)
        with tf.device("CPU:0"):
            tensor = tf.strings.substr(
                *map(tf.constant, (content.tobytes(), offsets[:-1], lengths))
            )
            return tf.fingerprint(tensor).numpy().view("<u8")[:, 0]


class SplitWriter:
    """Writes the rows of one split."""

    def __init__(
        self,
        stack: contextlib.ExitStack,
        prefix: str,
        schema: Schema,
        narrow_columns: Collection[str],
    ) -> None:
        """Opens the file at `prefix`. It appears, atomically, when `stack` closes."""
        self.schema = schema
        self._rows_file = stack.enter_context(_staged_file(f"{prefix}.{table.ROWS}"))
        self._column_types = {
            name: (_stored_dtype(field, name in narrow_columns), field.shape)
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
                codes = column.codes if has_all else column.codes[kept]
                rows[str(position)] = column.first_number + codes
                size = _BYTES_PER_TEXT * len(codes)
                if column.image_sizes is not None:
                    size += int(column.image_sizes[codes].sum())
                self._count(name, column.digests.take(codes), size)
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


def _stored_dtype(field: Field, is_narrow: bool) -> str:
    if field.dtype == "string":
        return "<u4" if is_narrow else "<i8"  # The text's number.
    return "<f4" if is_narrow else "<f8"
