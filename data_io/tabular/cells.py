"""Gives one view of a block of a column's cells, whether they were stored as text or typed."""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from data_io.base.limits import MAX_VALUE
from data_io.schema import NO_NUMBER_WORDS, Field, family_of
from data_io.tabular import dates, parsers
from data_io.tabular.arrow_arrays import offsets_and_bytes, to_seconds

UNREADABLE = "unreadable"  # The family of Arrow types that a model cannot learn from.
MIN_LONG_INTEGER = 1e15  # A float64 may lose the last digits of a larger one.
_PADDING = " \t\n\u200b\ufeff\x1a"
_CELLS_TO_PEEK = 50
_CELLS_TO_SAMPLE = 1000


class EncodedTexts(NamedTuple):
    """Dictionary-encoded text: the text of row `i` is `values[codes[i]]`. Values may repeat."""

    codes: np.ndarray
    values: pa.Array


class PlainValues(NamedTuple):
    """Numbers or ISO dates that Arrow has converted from text, with NaN for a missing one."""

    values: np.ndarray
    kinds: Sequence[str]  # The kinds of column that read the text as these values.


class Cells:
    """The cells of one column in one block of rows. Each reading of them is computed once.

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
        self.family = _family_of_type(array.type)
        self.array = array if self.family else _as_strings(array)
        self._numbers_by_kind: dict[str, np.ndarray] = {}
        self._texts: EncodedTexts | None = None
        self.plain = None if self.family else _convert_plain_values(self.array)
        if self.plain:
            self.is_missing = np.isnan(self.plain.values)
        elif self.family:
            self.is_missing = array.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
        else:
            is_word = is_any_of(self.texts.values, NO_NUMBER_WORDS)
            self.is_missing = np.zeros(len(array), bool)
            if is_word.any():
                self.is_missing = is_word.take(self.texts.codes)

    def with_missing(self, missing: Sequence[str]) -> "Cells":
        """Returns the cells with nulls for the texts `missing`. -999 also stands for -999.0."""
        if not any(missing):
            return self
        codes, texts = self.texts
        is_named = pc.is_in(texts, pa.array(missing)).to_numpy(zero_copy_only=False)[codes]
        numbers = parsers.PARSERS["number"](pa.array(missing))
        is_named |= np.isin(self.as_numbers("number"), numbers)
        cells = Cells(self.array.take(pa.array(np.arange(len(codes)), mask=is_named)))
        cells.is_declared_category = self.is_declared_category
        return cells

    @property
    def texts(self) -> EncodedTexts:
        """The cells as text, without spaces at the ends. A null is empty."""
        if self._texts is None:
            array = self.array
            if self.family in ("list", "image", UNREADABLE):
                array = pc.if_else(array.is_valid(), f"({array.type})", "")
            codes, values = _encode(_as_strings(array))
            self._texts = EncodedTexts(codes, _clean(values))
        return self._texts

    def text(self, row: int) -> str:
        """Returns the text of one cell."""
        if self.plain:
            return self.array[row].as_py()
        codes, texts = self._texts or Cells(self.array.slice(row, 1)).texts
        return texts[codes[row if self._texts else 0]].as_py()

    def as_numbers(self, kind: str) -> np.ndarray:
        """Reads the cells as a `kind` of column, and returns a number or NaN for each row.

        The number is the length for a list, and 1 for an image.
        """
        if self.plain and kind in self.plain.kinds:
            return self.plain.values
        if kind not in self._numbers_by_kind:
            if self.family == family_of(kind):
                values = self._typed_numbers()
            elif kind == "numeric_date":
                values = dates.from_numbers(self.as_numbers("number"))
            else:
                values = self._parse(kind)
            # Adding 0.0 turns -0.0 into 0.0, and every NaN is replaced, so equal cells hash alike.
            self._numbers_by_kind[kind] = np.where(abs(values) <= MAX_VALUE, values + 0.0, np.nan)
        return self._numbers_by_kind[kind]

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

    def as_categories(self, field: Field) -> EncodedTexts:
        """Returns the texts, with missing values empty. The kind "code" is left as written."""
        codes, values = self.texts
        if field.kind == "code":
            return self.with_missing(field.missing).texts
        is_missing = is_any_of(values, [word.lower() for word in field.missing_words])
        # pandas writes whole numbers as 12.0 once their column has a missing value.
        if pc.any(pc.ends_with(values, ".0")).as_py():
            values = pc.replace_substring_regex(values, r"^(-?\d+)\.0$", r"\1")
        if is_missing.any():
            values = pc.if_else(is_missing, "", values)
        return EncodedTexts(codes, values)

    def _parse(self, kind: str) -> np.ndarray:
        codes, texts = self.texts
        values = np.full(len(texts), np.nan)
        is_filled = ~is_any_of(texts, NO_NUMBER_WORDS)
        if is_filled.any():
            values[is_filled] = parsers.PARSERS[kind](texts.filter(is_filled))
        return values.take(codes)

    def _typed_numbers(self) -> np.ndarray:
        array = self.array
        if self.family == "list":
            return parsers.list_lengths(array)
        if self.family == "image":
            return np.where(self.is_missing, np.nan, 1.0)
        if types.is_date(array.type):
            array = array.cast(pa.timestamp("ms"))
        if types.is_temporal(array.type):
            return to_seconds(array)
        return array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _convert_plain_values(texts: pa.Array) -> PlainValues | None:
    """Converts a block of plain numbers or ISO dates, which is many times faster than parsing it.

    Returns None if any cell needs a closer look, as $5, 007 and 2024-02-30 do.
    """
    first_texts = texts[:_CELLS_TO_PEEK].to_pylist()
    first = next((text for text in first_texts if text.lower() not in NO_NUMBER_WORDS), "0")
    is_date = re.fullmatch(r"\d{4}-\d\d-\d\d[ T\d:.]*", first)
    if not is_date and not re.fullmatch(r"-?[\d.]+([eE][-+]?\d+)?", first):
        return None
    offsets, content = offsets_and_bytes(texts)
    if not len(content):
        return None
    lengths = np.diff(offsets)
    has_point = (content == ord(".")).any()
    if not has_point:
        starts_with_zero = content.take(offsets[:-1], mode="clip") == ord("0")
        if (starts_with_zero & (lengths > 1)).any():
            return None

    last_bytes = content.take(offsets[1:] - 1)
    is_filled = (last_bytes >= ord("0")) & (last_bytes <= ord("9")) & (lengths > 0)
    if not is_filled.all():
        if not is_any_of(texts.filter(~is_filled).unique(), NO_NUMBER_WORDS).all():
            return None
        texts = texts.filter(is_filled)
    try:
        converted = texts.cast(pa.timestamp("us") if is_date else pa.float64())
    except pa.ArrowInvalid:
        return None
    values = (to_seconds(converted) if is_date else converted.to_numpy()) + 0.0
    if len(values) and max(values.max(), -values.min()) >= MIN_LONG_INTEGER:
        return None
    if len(values) < len(is_filled):
        values = parsers.scatter(is_filled, values)
    if is_date:
        return PlainValues(values, ("date", "day_first", "month_first", "year_first"))
    return PlainValues(values, ("number",) if has_point else ("number", "decimal_comma"))


def _as_strings(array: pa.Array) -> pa.Array:
    strings = array.cast(pa.string(), safe=False)
    return strings.fill_null("") if strings.null_count else strings


def _encode(texts: pa.Array) -> EncodedTexts:
    """Lists each text once, unless a sample shows that they hardly repeat, as ids do."""
    if len(texts) > _CELLS_TO_SAMPLE and len(texts[:_CELLS_TO_PEEK].unique()) == _CELLS_TO_PEEK:
        rows = np.random.default_rng(0).choice(len(texts), _CELLS_TO_SAMPLE, replace=False)
        if len(texts.take(rows).unique()) == len(rows):
            return EncodedTexts(np.arange(len(texts)), texts)
    encoded = texts.dictionary_encode()
    return EncodedTexts(encoded.indices.to_numpy().astype(np.intp), encoded.dictionary)


def _clean(texts: pa.Array) -> pa.Array:
    """Composes accents, and removes spaces at the ends. Before version 27, Arrow cannot compose."""
    if offsets_and_bytes(texts)[1].max(initial=0) > 127:
        needs_composing = pc.invert(pc.string_is_ascii(texts))
        composed = [
            unicodedata.normalize("NFC", text).replace("\xa0", " ")
            for text in texts.filter(needs_composing).to_pylist()
        ]
        texts = pc.replace_with_mask(texts, needs_composing, pa.array(composed, pa.string()))
    return pc.utf8_trim(texts, _PADDING)


def is_any_of(texts: pa.Array, lower_case_words: Sequence[str]) -> np.ndarray:
    """Returns whether each text is one of the words, in any letter case."""
    longest = max(len(word.encode()) for word in lower_case_words)
    if np.diff(offsets_and_bytes(texts)[0]).min(initial=longest + 1) > longest:
        return np.zeros(len(texts), bool)
    words = pa.array(lower_case_words, pa.string())
    return pc.is_in(pc.ascii_lower(texts), words).to_numpy(zero_copy_only=False)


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
