"""The one grammar for numbers in users' text: for a single number, and for a column of them."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_io.base.limits import MAX_VALUE

_MINUS_SIGN = "\u2212"
# What may separate thousands, for each decimal mark.
_SEPARATORS = {".": "[, '\u2019\u202f]", ",": "[. '\u2019\u202f]"}
_CURRENCY = r"^([-+(]?) ?\p{Sc} ?| ?\p{Sc}$"
_ACCOUNTING_NEGATIVE = r"^\((.*)\)$|^(.+)-$"


def _grammar(decimal_mark: str) -> str:
    separator = _SEPARATORS[decimal_mark]
    integer = rf"(\d+|[1-9]\d{{0,2}}({separator}\d\d\d?)*{separator}\d\d\d)"
    return rf"[-+]?({integer}([{decimal_mark}]\d*)?|[{decimal_mark}]\d+)([eE][-+]?\d+)?"


def parse_number(text: str) -> float:
    """Parses a number that has a decimal point or a decimal comma.

    Raises:
        ValueError: If the text is not a number, or has a comma that can be read in two ways.
    """
    if text.isascii() and text.replace(".", "", 1).isdigit():
        return float(text)
    signed = text.replace(_MINUS_SIGN, "-")
    values = [
        float(re.sub(separator, "", signed).replace(",", "."))
        for decimal_mark, separator in _SEPARATORS.items()
        if re.fullmatch(_grammar(decimal_mark), signed)
    ]
    if not values or abs(values[0]) > MAX_VALUE:
        raise ValueError(f"'{text}' is not a number")
    if len(values) > 1 and "," in text:
        raise ValueError(f"'{text}' could have a decimal or a thousands comma; use a point or none")
    return values[0]


def parse_numbers(texts: pa.Array, decimal_mark: str) -> np.ndarray:
    """Parses numbers, and amounts such as -$1,200.50, (35), 35- or 12%. Other texts give NaN."""
    texts = pc.replace_substring(texts, _MINUS_SIGN, "-")
    texts = pc.replace_substring_regex(texts, _CURRENCY, r"\1")
    texts = pc.replace_substring_regex(texts, _ACCOUNTING_NEGATIVE, r"-\1\2")
    fits = pc.match_substring_regex(texts, rf"^{_grammar(decimal_mark)}( ?%)?$")
    plain = pc.if_else(fits, texts, None)
    plain = pc.replace_substring_regex(plain, rf"^\+|{_SEPARATORS[decimal_mark]}", "")
    plain = pc.replace_substring(plain, ",", ".")
    plain = pc.replace_substring_regex(plain, "^([^eE]*)%", r"\1e-2")
    return pc.utf8_rtrim(plain, "%").cast(pa.float64()).to_numpy(zero_copy_only=False)
