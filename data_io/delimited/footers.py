"""Finds the rows of totals and the notes with which a spreadsheet may end."""

import re
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_io.base.numbers import parse_numbers

_SUM_WORD = re.compile(
    r"((grand )?totals?|subtotal|sum(me)?|gesamt\w*|count|итого|合计|合計):?", re.I
)
_MEAN_WORD = re.compile(r"(average|mean):?", re.I)
_NUMBER_START = re.compile(r"\W*\d")
_LIKE_A_NOTE = re.compile(r"^[*#©]|[^\W\d]: |(\S+ ){3}")  # A mark, a label, or a sentence.
_MAX_ROWS = 5
_MIN_COLUMNS_FOR_NOTES = 3  # In a narrower table, a row with one value is not unusual.


def find_footer(
    last_block: pa.Table, read_all_but_last: Callable[[int], Iterable[pa.Table]], has_notes: bool
) -> dict[int, str]:
    """Returns the cause for each row at the very end of a file that is no example.

    Args:
        last_block: The file's last rows, which the result indexes.
        read_all_but_last: Reads the file again, without that many rows at its end.
        has_notes: Whether a row with a single value may be a note.
    """
    has_notes &= last_block.num_columns >= _MIN_COLUMNS_FOR_NOTES
    suspects: dict[int, list[str]] = {}
    for row in reversed(range(len(last_block))[-_MAX_ROWS:]):
        cells = [column[row].as_py().strip() for column in last_block]
        first, *others = list(filter(None, cells)) or [""]
        is_summary = _SUM_WORD.fullmatch(first) or _MEAN_WORD.fullmatch(first)
        lacks_its_word = others and not cells[0] and _NUMBER_START.match(first)
        if not (is_summary or lacks_its_word) and (others or not has_notes):
            break
        suspects = {row: cells} | suspects

    causes: dict[int, str] = {}
    for row, cells in suspects.items():
        body_size = min(causes, default=row)
        first, *others = list(filter(None, cells)) or [""]
        if not others:
            if _is_note(first, last_block[cells.index(first)][:body_size]):
                causes[row] = "it is a note, and no example"
        elif _sums_up(cells, read_all_but_last(len(last_block) - body_size)):
            causes[row] = "it is a row of totals, and no example"
    return causes


def _is_note(text: str, values_above: pa.ChunkedArray) -> bool:
    """Returns whether a lone cell is written like a note, and no value of its column is."""
    alike = pc.match_substring_regex(values_above, _LIKE_A_NOTE.pattern)
    return bool(_LIKE_A_NOTE.search(text) and len(alike) and not pc.any(alike).as_py())


def _sums_up(cells: Sequence[str], blocks_above: Iterable[pa.Table]) -> bool:
    """Returns whether some cell is its column's sum, or all are its means, as the first says.

    In a row without such a word, all cells must be sums.
    """
    columns = [column for column, cell in enumerate(cells) if cell]
    word = "" if _NUMBER_START.match(cells[columns[0]]) else cells[columns.pop(0)]
    sums = np.zeros((len(columns), 2))  # With a decimal point, and with a decimal comma.
    counts = np.zeros_like(sums)
    row_count = 0
    for block in blocks_above:
        numbers = np.array([_numbers(block[column].combine_chunks()) for column in columns])
        sums += np.nansum(numbers, axis=2)
        counts += np.isfinite(numbers).sum(axis=2)
        row_count += len(block)

    texts = [cells[column] for column in columns]
    stated = _numbers(pa.array(texts)).T
    decimals = np.array([len("".join(re.findall(r"[.,](\d+)\D*$", text))) for text in texts])

    def equal(figures: np.ndarray | int) -> np.ndarray:
        return np.isclose(stated, figures, rtol=1e-3, atol=0.5 / 10.0 ** decimals[:, None])

    if not word:
        return row_count > 2 and bool((equal(sums) & (stated != 0)).any(axis=1).all())
    if _MEAN_WORD.fullmatch(word):
        return row_count > 1 and bool(equal(sums / np.maximum(counts, 1)).any(axis=1).all())
    is_total = equal(sums) | equal(sums / 2) | equal(row_count)  # Subtotals double the sums.
    return bool((is_total & (stated != 0)).any())


def _numbers(texts: pa.Array) -> np.ndarray:
    return np.array([parse_numbers(pc.utf8_trim_whitespace(texts), mark) for mark in ".,"])
