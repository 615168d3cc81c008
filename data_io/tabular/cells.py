"""Gives one view of a block of a column's cells, whether they were stored as text or typed."""

import functools
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from data_io.base.limits import MAX_VALUE
from data_io.schema import MISSING_VALUE_WORDS, family_of
from data_io.tabular import parsers

UNREADABLE = "unreadable"  # The family of Arrow types that a model cannot learn from.
# Among categories these may be real values, as "None" is for a kind of garage.
_MISSING_UNLESS_CATEGORY = pa.array(
    [*MISSING_VALUE_WORDS, "none", "nat", "-", "--", "\u2013", "\u2014", "?", "."]
)
_PADDING = " \t\n\u200b\ufeff\x1a"


class EncodedTexts(NamedTuple):
    """Dictionary-encoded text: the text of row `i` is `values[codes[i]]`."""

    codes: np.ndarray
    values: pa.Array


class Cells:
    """The cells of one column in one block of rows.

    Attributes:
        array: The cells.
        family: What their Arrow type says that they are, such as "number". It is None for text,
            which must be parsed to tell.
        is_declared_category: Whether the file or DataFrame stored them as categorical.
    """

    def __init__(self, array: pa.Array) -> None:
        self.is_declared_category = types.is_dictionary(array.type)
        if self.is_declared_category:
            array = array.dictionary_decode()
        if types.is_struct(array.type) and "bytes" in array.type.names:  # Hugging Face's images.
            array = pc.struct_field(array, "bytes")
        self.array = array
        self.family = _family_of_type(array.type)

    @functools.cached_property
    def texts(self) -> EncodedTexts:
        """The cells as text, without spaces at the ends. A null is empty."""
        array = self.array
        if self.family in ("list", "image", UNREADABLE):
            array = pc.if_else(array.is_valid(), f"({array.type})", "")
        encoded = array.cast(pa.string(), safe=False).fill_null("").dictionary_encode()
        values = encoded.dictionary
        if not pc.all(pc.string_is_ascii(values)).as_py():
            values = pc.replace_substring(pc.utf8_normalize(values, "NFC"), "\xa0", " ")
        return EncodedTexts(encoded.indices.to_numpy(), pc.utf8_trim(values, _PADDING))

    def text(self, row: int) -> str:
        """Returns the text of one cell."""
        return self.texts.values[self.texts.codes[row]].as_py()

    @functools.cached_property
    def is_missing(self) -> np.ndarray:
        """Whether each cell lacks a value, if the column is not one of categories."""
        if self.family:
            return self.array.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
        return self._text_means_missing[self.texts.codes]

    def as_numbers(self, kind: str) -> np.ndarray:
        """Reads the cells as a `kind` of column, and returns a number or NaN for each row.

        The number is the length for a list, and 1 for an image.
        """
        values = self._typed_numbers() if self.family == family_of(kind) else self._parse(kind)
        # Adding 0.0 turns -0.0 into 0.0, and every NaN is replaced, so equal cells get equal bytes.
        return np.where(np.abs(values) <= MAX_VALUE, values + 0.0, np.nan)

    def as_lists(self, length: int) -> np.ndarray:
        """Returns a [rows, length] array. A row of another length is NaN, as is a non-number."""
        lists = self.array
        if self.family != "list":
            lists = parsers.parse_lists(self.texts.values).take(self.texts.codes)
        has_length = parsers.list_lengths(lists) == length
        elements = Cells(lists.filter(has_length).flatten()).as_numbers("number")
        values = np.full((len(lists), length), np.nan)
        values[has_length] = elements.reshape(-1, length)
        return values

    def as_categories(self, kind: str) -> EncodedTexts:
        """Returns the texts, with missing values empty. The kind "code" is left as written."""
        codes, values = self.texts
        if kind == "category":
            is_missing = pc.is_in(pc.ascii_lower(values), pa.array(MISSING_VALUE_WORDS))
            # pandas writes whole numbers as 12.0 once their column has a missing value.
            values = pc.replace_substring_regex(values, r"^(-?\d+)\.0$", r"\1")
            values = pc.if_else(is_missing, "", values)
        return EncodedTexts(codes, values)

    @functools.cached_property
    def _text_means_missing(self) -> np.ndarray:
        """A boolean for each of `texts.values`."""
        lower_case = pc.ascii_lower(self.texts.values)
        return pc.is_in(lower_case, _MISSING_UNLESS_CATEGORY).to_numpy(zero_copy_only=False)

    def _parse(self, kind: str) -> np.ndarray:
        codes, texts = self.texts
        values = np.full(len(texts), np.nan)
        is_filled = ~self._text_means_missing
        if is_filled.any():
            values[is_filled] = parsers.PARSERS[kind](texts.filter(is_filled))
        return values[codes]

    def _typed_numbers(self) -> np.ndarray:
        array = self.array
        if self.family == "list":
            return parsers.list_lengths(array)
        if self.family == "image":
            return np.where(self.is_missing, np.nan, 1.0)
        if types.is_date(array.type):
            array = array.cast(pa.timestamp("ms"))
        if types.is_temporal(array.type):
            return parsers.to_seconds(array)
        return array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _family_of_type(dtype: pa.DataType) -> str | None:
    if types.is_string(dtype) or types.is_large_string(dtype) or types.is_null(dtype):
        return None
    if types.is_boolean(dtype):
        return "boolean"
    if types.is_timestamp(dtype) or types.is_date(dtype):
        return "date"
    if types.is_integer(dtype) or types.is_floating(dtype) or types.is_decimal(dtype):
        return "number"
    if types.is_duration(dtype) or types.is_time(dtype):
        return "number"  # Of seconds.
    if types.is_binary(dtype) or types.is_large_binary(dtype):
        return "image"
    is_list = types.is_list(dtype) or types.is_large_list(dtype) or types.is_fixed_size_list(dtype)
    if is_list and _family_of_type(dtype.value_type) == "number":
        return "list"
    return UNREADABLE
