"""Writing one split of a table, in the form that `TableSource` maps."""

import contextlib
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import google_crc32c
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from data_io.schema import Schema
from data_io.sources import table
from data_io.storage import files
from data_io.tabular.parts import Piece

_A_TEXT = 16  # The bytes that a category counts for.


class Kept(NamedTuple):
    """Texts that have been written: for each row its number, a digest, and what it counts for."""

    numbers: np.ndarray
    digests: np.ndarray
    sizes: np.ndarray

    def take(self, rows: np.ndarray) -> "Kept":
        return Kept(*(part[rows] for part in self))


class Writer:
    def __init__(
        self, stack: contextlib.ExitStack, prefix: str, schema: Schema, singles: Collection[str]
    ) -> None:
        """The files appear when `stack` closes. float32 holds the columns in `singles`."""
        self.schema = schema
        self._files = {
            name: stack.enter_context(
                files.open_binary(stack.enter_context(files.staged(f"{prefix}.{name}")), "wb")
            )
            for name in (table.ROWS, table.TEXTS, table.ENDS)
        }
        self._stored = {
            name: ("<i8" if x.dtype == "string" else "<f4" if name in singles else "<f8", x.shape)
            for name, x in schema.fields.items()
        }
        self._type = table.row_type(self._stored)  # type: ignore[arg-type]
        self._checksums, self._bytes = (dict.fromkeys(schema.fields, 0) for _ in range(2))
        self._origins: dict[str, int] = {}
        self._offered = self._texts = 0
        self._files[table.ENDS].write(bytes(8))

    def keep(self, texts: pa.Array, are_images: bool = False) -> Kept:
        texts = texts.cast(pa.large_binary())
        lengths, contents = pc.binary_length(texts).to_numpy(), texts.to_numpy(False)
        ends = self._files[table.TEXTS].tell() + lengths.cumsum()
        self._files[table.TEXTS].writelines(contents)
        self._files[table.ENDS].write(ends.astype("<i8").tobytes())
        with tf.device("CPU:0"):
            digests = tf.fingerprint(tf.constant(contents, tf.string)).numpy()
        self._texts += len(texts)
        numbers = np.arange(self._texts - len(texts), self._texts)
        return Kept(numbers, digests, _A_TEXT + lengths * are_images)

    def add(
        self, piece: Piece, columns: Mapping[str, np.ndarray | Kept], is_good: np.ndarray
    ) -> None:
        wanted = np.flatnonzero(is_good)
        rows = np.empty(len(wanted), self._type)
        for nth, name in enumerate(self.schema.fields):
            if isinstance(column := columns[name], Kept):
                rows[str(nth)], content, sizes = column.take(wanted)
                self._bytes[name] += int(sizes.sum())
            else:
                rows[str(nth)] = content = column[wanted]
                self._bytes[name] += content.nbytes
            self._checksums[name] = google_crc32c.extend(self._checksums[name], content.tobytes())
        rows[table.NUMBER], rows[table.PLACE] = self._offered + wanted, piece.places[wanted]
        rows[table.ORIGIN] = self._origins.setdefault(piece.origin, len(self._origins))
        self._offered += len(is_good)
        self._files[table.ROWS].write(rows.tobytes())

    def entry(self) -> dict[str, Any]:
        return {
            "schema": self.schema.to_json(),
            "stored": self._stored,
            "origins": list(self._origins),
            "checksums": self._checksums,
            "bytes": self._bytes,
        }
