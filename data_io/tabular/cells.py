"""A piece of one column, whether it was stored as text or with a type."""

import functools
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from data_io.base.limits import MAX_VALUE
from data_io.schema import GAP_WORDS, family_of
from data_io.tabular import parsers

# Among categories these may be values, as "None" is for a kind of garage.
_GAPS_AMONG_NUMBERS = pa.array([*GAP_WORDS, "none", "nat", "-", "--", "\u2013", "\u2014", "?", "."])
UNREADABLE = "unreadable"


class Texts(NamedTuple):
    codes: np.ndarray  # For each row, its place among the values.
    values: pa.Array


class Cells:
    def __init__(self, array: pa.Array) -> None:
        self.is_declared_category = types.is_dictionary(array.type)
        if self.is_declared_category:
            array = array.dictionary_decode()
        if types.is_struct(array.type) and "bytes" in array.type.names:  # Hugging Face's images.
            array = pc.struct_field(array, "bytes")
        self.array = array
        self.family = _family(array.type)  # None for text, which must be read to tell.

    @functools.cached_property
    def texts(self) -> Texts:
        """As they are written, but for spaces at the ends. A null is empty."""
        array = self.array
        if self.family in ("list", "image", UNREADABLE):
            array = pc.if_else(array.is_valid(), f"({array.type})", "")
        encoded = array.cast(pa.string(), safe=False).fill_null("").dictionary_encode()
        values = encoded.dictionary
        if not pc.all(pc.string_is_ascii(values)).as_py():
            values = pc.replace_substring(pc.utf8_normalize(values, "NFC"), "\xa0", " ")
        return Texts(encoded.indices.to_numpy(), pc.utf8_trim(values, " \t\n\u200b\ufeff\x1a"))

    def text(self, row: int) -> str:
        return self.texts.values[self.texts.codes[row]].as_py()

    @functools.cached_property
    def is_gap(self) -> np.ndarray:
        """In a column that is not of categories."""
        if self.family:
            return self.array.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
        return self._is_gap_word[self.texts.codes]

    @functools.cached_property
    def _is_gap_word(self) -> np.ndarray:
        lower = pc.ascii_lower(self.texts.values)
        return pc.is_in(lower, _GAPS_AMONG_NUMBERS).to_numpy(zero_copy_only=False)

    def read(self, kind: str) -> np.ndarray:
        """A number for each row, or NaN. Of a list it is the length, and of an image 1."""
        if self.family == family_of(kind):
            found = self._typed()
        else:
            found = np.full(len(self.texts.values), np.nan)
            if (is_filled := ~self._is_gap_word).any():
                found[is_filled] = parsers.READINGS[kind](self.texts.values.filter(is_filled))
            found = found[self.texts.codes]
        return np.where(np.abs(found) <= MAX_VALUE, found + 0.0, np.nan)  # One zero, and one NaN.

    def _typed(self) -> np.ndarray:
        array = self.array
        if self.family == "list":
            return parsers.lengths(array)
        if self.family == "image":
            return np.where(self.is_gap, np.nan, 1.0)
        if types.is_date(array.type):
            array = array.cast(pa.timestamp("ms"))
        if types.is_temporal(array.type):
            return parsers.seconds_of(array)
        return array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)

    def lists(self, length: int) -> np.ndarray:
        """[rows, length]. A row of another length is all NaN, as is an item that is no number."""
        lists = self.array
        if self.family != "list":
            lists = parsers.lists(self.texts.values).take(self.texts.codes)
        fits, found = parsers.lengths(lists) == length, np.full((len(lists), length), np.nan)
        found[fits] = Cells(lists.filter(fits).flatten()).read("number").reshape(-1, length)
        return found

    def categories(self, kind: str) -> Texts:
        """A gap is empty. A `code` has no other gaps, and stays as it is written."""
        codes, values = self.texts
        if kind == "category":
            is_gap = pc.is_in(pc.ascii_lower(values), pa.array(GAP_WORDS))
            # pandas writes whole numbers as 12.0, once their column has a gap.
            whole = pc.replace_substring_regex(values, r"^(-?\d+)\.0$", r"\1")
            values = pc.if_else(is_gap, "", whole)
        return Texts(codes, values)


def _family(stored: pa.DataType) -> str | None:
    if types.is_string(stored) or types.is_large_string(stored) or types.is_null(stored):
        return None
    if types.is_boolean(stored):
        return "boolean"
    if types.is_timestamp(stored) or types.is_date(stored):
        return "date"
    counted = types.is_integer, types.is_floating, types.is_decimal, types.is_duration
    if any(is_one(stored) for is_one in (*counted, types.is_time)):
        return "number"
    if types.is_binary(stored) or types.is_large_binary(stored):
        return "image"
    is_list = types.is_list, types.is_large_list, types.is_fixed_size_list
    if any(is_one(stored) for is_one in is_list) and _family(stored.value_type) == "number":
        return "list"
    return UNREADABLE
