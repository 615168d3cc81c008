"""Decides how a column of categories is read: which words are missing, and whether case counts."""

import collections
import re
from collections.abc import Collection, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from data_io.base.text import loose_spelling
from data_io.schema import MISSING_VALUE_WORDS, Field
from data_io.tabular.column_statistics import ColumnStatistics
from data_io.tabular.doubts import Doubt, flag, missing_flags

MAX_FEW_CATEGORIES = 200  # Among more names, some are nearly alike by chance.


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


def decide_case(
    name: str, statistics: ColumnStatistics, missing: Sequence[str]
) -> tuple[str, Doubt | None]:
    """Returns "category" or "code", and a doubt if two categories differ only in letter case."""
    words = [word for word in statistics.cell_by_missing_word if word not in missing]
    texts = pa.concat_arrays([pa.array(words, pa.string()), statistics.distinct.texts])
    if len(pc.utf8_lower(texts).unique()) == len(texts):
        return "category", None
    spellings = collections.defaultdict(list)
    for text in texts.to_pylist():
        spellings[text.lower()].append(text)
    alike = [each for each in spellings.values() if len(each) > 1]
    codes = [each for each in alike if not _is_one_word(each)]
    first, second, *_ = (codes or alike)[0]
    cell = statistics.cell_by_missing_word.get(second) or statistics.distinct.locate(second)
    as_codes = f"{flag('column', name, 'code')} {missing_flags(name, missing)}".strip()
    message = (
        f"{cell.quote(name)}, and elsewhere {first!r}. Pass {flag('column', name, 'category')} if "
        f"letter case means nothing here, or {as_codes} if they differ."
    )
    if codes and len(statistics.distinct.texts) > MAX_FEW_CATEGORIES:
        return "code", Doubt(message, blocks_inputs=False)
    return "category", Doubt(message, blocks_inputs=bool(codes))


def misspelling_fault(name: str, statistics: ColumnStatistics) -> str | None:
    """Returns a fault if two categories differ only by what looks like a slip in typing."""
    if len(statistics.distinct.texts) > MAX_FEW_CATEGORIES:
        return None
    first_spellings: dict[str, str] = {}
    for text in statistics.distinct.texts.to_pylist():
        first = first_spellings.setdefault(loose_spelling(text), text)
        if first.lower() != text.lower():
            return (
                f"{statistics.distinct.locate(text).quote(name)}, and elsewhere {first!r}. Spell "
                f"them alike, or pass {flag('column', name, 'category')} if they differ."
            )
    return None


def decide_missing(
    name: str, statistics: ColumnStatistics, missing_elsewhere: Collection[str]
) -> tuple[list[str], Doubt | None]:
    """Returns which of a column's words such as NA are missing values, and any doubt about others.

    Such a word is missing if the table's numbers are missing by the same word. It is a category
    if it looks like the others, as NA does beside EU. If both or neither hold, it is in doubt.
    """
    texts = statistics.distinct.texts[:MAX_FEW_CATEGORIES].to_pylist()
    has_short_codes = any(re.fullmatch("[A-Z]{2}", text) for text in texts)
    has_short_codes &= not statistics.fitting_kinds("boolean")  # NO beside YES is not Norway.
    are_acronyms = len(texts) > 1 and all(re.fullmatch("[A-Z]{3,5}", text) for text in texts)
    are_acronyms &= not statistics.fitting_kinds("boolean")
    missing = []
    doubted = []
    for word, cell in statistics.cell_by_missing_word.items():
        if not word or word.lower() not in MISSING_VALUE_WORDS:
            continue
        is_like_others = word == "NA" and has_short_codes
        if word == "NaN" or not word[0].isalpha():  # Only programs write that, #N/A or <NA>.
            missing.append(word)
        elif (word in missing_elsewhere) == is_like_others or (word == "NA" and are_acronyms):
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
    return missing, Doubt(message, blocks_inputs=False)


def _is_one_word(spellings: Sequence[str]) -> bool:
    """Returns True for Male and MALE, and False for short or mixed codes such as Aa and aa."""
    lower = spellings[0].lower()
    usual_cases = {lower, lower.upper(), lower.title(), lower.capitalize()}
    return len(lower) > 3 and len(set(lower)) > 2 and usual_cases.issuperset(spellings)
