"""Writes one split of a table, in the form that `TableSource` maps into memory."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from typing import IO, Any, NamedTuple

import google_crc32c
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from data_io.schema import Field, Schema
from data_io.sources import table
from data_io.storage import files
from data_io.tabular.parts import RowBlock

# What a text adds to the size of an example, whatever its length. An image adds its length too.
_BYTES_PER_TEXT = 16


class StoredTexts(NamedTuple):
    """Texts or images that have been written, as parallel arrays.

    Attributes:
        numbers: The index of each in the split's file of texts. Rows store this.
        digests: A hash of each, which goes into the column's checksum.
        sizes: The bytes that each adds to the size of an example.
    """

    numbers: np.ndarray
    digests: np.ndarray
    sizes: np.ndarray

    def take(self, indexes: np.ndarray) -> "StoredTexts":
        """Returns the texts at `indexes`."""
        return StoredTexts(self.numbers[indexes], self.digests[indexes], self.sizes[indexes])

    @staticmethod
    def concatenate(batches: Sequence["StoredTexts"]) -> "StoredTexts":
        """Returns the texts of all `batches`, in order."""
        return StoredTexts(*(np.concatenate(arrays) for arrays in zip(*batches, strict=True)))


class SplitWriter:
    """Writes the three files of one split: its rows, its texts, and where each text ends."""

    def __init__(
        self,
        stack: contextlib.ExitStack,
        prefix: str,
        schema: Schema,
        float32_columns: Collection[str],
    ) -> None:
        """Opens the files.

        Args:
            stack: The files appear, each atomically, when it closes.
            prefix: The path of the files, without their extensions.
            schema: The columns to store.
            float32_columns: The numeric columns that float32 holds without loss.
        """
        self.schema = schema
        self._rows_file = _open_staged(stack, f"{prefix}.{table.ROWS}")
        self._texts_file = _open_staged(stack, f"{prefix}.{table.TEXTS}")
        self._ends_file = _open_staged(stack, f"{prefix}.{table.ENDS}")
        self._ends_file.write(bytes(8))  # The first text starts at offset 0.

        self._column_types = {
            name: (_stored_dtype(field, name in float32_columns), field.shape)
            for name, field in schema.fields.items()
        }
        self._row_type = table.row_type(self._column_types)  # type: ignore[arg-type]
        self._checksums = dict.fromkeys(schema.fields, 0)
        self._column_bytes = dict.fromkeys(schema.fields, 0)
        self._origin_numbers: dict[str, int] = {}
        self._rows_offered = 0  # Skipped rows count too.
        self._text_count = 0

    def write_texts(self, texts: pa.Array, are_images: bool = False) -> StoredTexts:
        """Appends texts or encoded images, and returns what `write_rows` needs to refer to them."""
        texts = texts.cast(pa.large_binary())
        lengths = pc.binary_length(texts).to_numpy()
        contents = texts.to_numpy(zero_copy_only=False)
        ends = self._texts_file.tell() + lengths.cumsum()
        self._texts_file.writelines(contents)
        self._ends_file.write(ends.astype("<i8").tobytes())
        with tf.device("CPU:0"):
            digests = tf.fingerprint(tf.constant(contents, tf.string)).numpy()

        numbers = np.arange(self._text_count, self._text_count + len(texts))
        self._text_count += len(texts)
        sizes = np.full_like(lengths, _BYTES_PER_TEXT)
        if are_images:
            sizes += lengths
        return StoredTexts(numbers, digests, sizes)

    def write_rows(
        self, block: RowBlock, columns: Mapping[str, np.ndarray | StoredTexts], is_good: np.ndarray
    ) -> None:
        """Appends the rows of `block` for which `is_good` is true. `columns` has their values."""
        good_rows = np.flatnonzero(is_good)
        rows = np.empty(len(good_rows), self._row_type)
        for position, name in enumerate(self.schema.fields):
            column = columns[name]
            if isinstance(column, StoredTexts):
                texts = column.take(good_rows)
                rows[str(position)] = texts.numbers
                self._count(name, texts.digests, int(texts.sizes.sum()))
            else:
                values = column[good_rows]
                rows[str(position)] = values
                self._count(name, values, values.nbytes)
        rows[table.NUMBER] = self._rows_offered + good_rows
        rows[table.PLACE] = block.places[good_rows]
        rows[table.ORIGIN] = self._origin_numbers.setdefault(
            block.origin, len(self._origin_numbers)
        )
        self._rows_offered += len(is_good)
        self._rows_file.write(rows.tobytes())

    def manifest_entry(self) -> dict[str, Any]:
        """Returns what `TableSource` needs to know about the files."""
        return {
            "schema": self.schema.to_json(),
            "stored": self._column_types,
            "origins": list(self._origin_numbers),
            "checksums": self._checksums,
            "bytes": self._column_bytes,
        }

    def _count(self, name: str, content: np.ndarray, size: int) -> None:
        """Adds `content` to a column's checksum, and `size` to its bytes."""
        self._checksums[name] = google_crc32c.extend(self._checksums[name], content.tobytes())
        self._column_bytes[name] += size


def _open_staged(stack: contextlib.ExitStack, path: str) -> IO[bytes]:
    staging_path = stack.enter_context(files.staged(path))
    return stack.enter_context(files.open_binary(staging_path, "wb"))


def _stored_dtype(field: Field, fits_float32: bool) -> str:
    if field.dtype == "string":
        return "<i8"  # The text's number.
    return "<f4" if fits_float32 else "<f8"
