"""Decides how a column of categories is read: which words are missing, and whether case counts."""

import collections
import re
from collections.abc import Collection, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from data_io.base.text import loose_spelling
from data_io.schema import MISSING_VALUE_WORDS, Field
from data_io.tabular.column_statistics import MAX_LOCATED_TEXTS, ColumnStatistics
from data_io.tabular.doubts import Doubt, flag, missing_flags

_MARKERS = {"#n/a", "<na>", "\\n", "NaN"}  # Programs write these, and no category is called so.


def make_field(kind: str, statistics: ColumnStatistics, missing: Sequence[str]) -> Field:
    """Returns a field in which, of the column's words such as NA, just `missing` are missing."""
    missing = tuple(dict.fromkeys(["", *missing]))
    lower_missing = {word.lower() for word in missing}
    kept = {word.lower() for word in statistics.cell_by_missing_word if word not in missing}
    if kept & lower_missing:
        kind = "code"  # Na is sodium, and NA is missing.
    usual = Field("string", kind=kind)
    if lower_missing.issubset(usual.missing_words) and kept.isdisjoint(usual.missing_words):
        return usual
    return Field("string", kind=kind, missing=missing)


def case_doubt(name: str, statistics: ColumnStatistics, missing: Sequence[str]) -> Doubt | None:
    """Returns a doubt if two of a column's few categories differ only in letter case."""
    cell_by_text = statistics.cell_by_missing_word | statistics.cell_by_text
    texts = pa.array([text for text in cell_by_text if text not in missing], pa.string())
    alike, is_word = texts_alike_but_for_case(texts)
    if not alike:
        return None
    as_codes = f"{flag('column', name, 'code')} {missing_flags(name, missing)}".strip()
    message = (
        f"{cell_by_text[alike[1]].quote(name)}, and elsewhere {alike[0]!r}. Pass "
        f"{flag('column', name, 'category')} if letter case means nothing here, or {as_codes} if "
        "they differ."
    )
    return Doubt(message, spares_inputs=is_word)


def misspelling_fault(name: str, statistics: ColumnStatistics) -> str | None:
    """Returns a fault if two categories differ only by what looks like a slip in typing."""
    if len(statistics.cell_by_text) > MAX_LOCATED_TEXTS:
        return None  # Among very many names, some are nearly alike by chance.
    first_spellings: dict[str, str] = {}
    for text, cell in statistics.cell_by_text.items():
        first = first_spellings.setdefault(loose_spelling(text), text)
        if first.lower() != text.lower():
            return (
                f"{cell.quote(name)}, and elsewhere {first!r}. Spell them alike, or pass "
                f"{flag('column', name, 'category')} if they differ."
            )
    return None


def missing_categories(
    name: str, statistics: ColumnStatistics, missing_elsewhere: Collection[str]
) -> tuple[list[str], Doubt | None]:
    """Returns which of a column's words such as NA are missing values, and any doubt about others.

    Such a word is missing if the table's numbers are missing by the same word. It is a category
    if it looks like the others, as NA does beside EU. If both or neither hold, it is in doubt.
    """
    has_short_codes = any(re.fullmatch("[A-Z]{2}", text) for text in statistics.cell_by_text)
    missing = []
    doubted = []
    for word, cell in statistics.cell_by_missing_word.items():
        if not word or word.lower() not in MISSING_VALUE_WORDS:
            continue
        is_like_others = word == "NA" and has_short_codes
        if _MARKERS.intersection([word, word.lower()]):
            missing.append(word)
        elif (word in missing_elsewhere) == is_like_others:
            doubted.append(cell)
        elif not is_like_others:
            missing.append(word)
    if not doubted:
        return missing, None
    if_missing = missing_flags(name, [*missing, *(cell.text for cell in doubted)])
    if_category = missing_flags(name, missing or [""])
    message = (
        f"{doubted[0].quote(name)}, which could be a category or a missing value. Pass "
        f"{if_missing} if it is missing, or {if_category} if it is a category."
    )
    return missing, Doubt(message, spares_inputs=True)


def texts_alike_but_for_case(texts: pa.Array) -> tuple[list[str], bool]:
    """Returns some texts that differ only in letter case, if any, and whether they are one word.

    Male and MALE are one word. In short or mixed codes, such as Aa and aa, case may count.
    """
    if len(pc.utf8_lower(texts).unique()) == len(texts):
        return [], True
    spellings = collections.defaultdict(list)
    for text in texts.to_pylist():
        spellings[text.lower()].append(text)
    first_word: list[str] = []
    for lower, alike in spellings.items():
        if len(alike) > 1:
            usual_cases = {lower, lower.upper(), lower.title(), lower.capitalize()}
            if len(lower) <= 3 or len(set(lower)) <= 2 or not usual_cases.issuperset(alike):
                return alike, False
            first_word = first_word or alike
    return first_word, True
