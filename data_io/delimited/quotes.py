"""Checks the quotes of delimited text, and rewrites them in the form that pyarrow expects.

pyarrow itself accepts any quotes, so one that is not closed would silently swallow later rows.
"""

import re
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from data_io.base.errors import UserError
from data_io.delimited.header import Header
from data_io.storage import text_files

_BLOCK_SIZE = 1 << 22
_MAX_ROW_SIZE = 1 << 24
# A file has one of these ways of quoting. Each is the pattern of a quoted cell within one line.
# `_across_lines` needs their classes of characters to begin with the quote and the line break.
_STANDARD = r'"(?:[^"\n]|"")*"'
_PADDED = rf" *{_STANDARD} *"
_WITH_BACKSLASHES = r' *"(?:[^"\n\\]|\\[\s\S])*" *'  # As Spark and MySQL write.
_LITERAL = r'[^\t\n]*"[^\t\n]*'  # Between tabs, a quote may be just text, as in GLUE's files.


def standard_blocks(path: str, header: Header) -> Iterator[tuple[int, str]]:
    """Yields the text below the header in blocks of whole rows, each after its first line's number.

    Raises:
        UserError: If the file is not text, or its quotes are wrong.
    """
    quoting = _STANDARD
    unfinished_row_sizes: list[int] = []
    rest = ""  # The start of a row that a quoted line break carries into the next block.
    for index, (line, block) in enumerate(_blocks_below(path, header)):
        # The first quote costs a scan of the whole file. A file without any is read only once.
        if '"' in block and not unfinished_row_sizes:
            quoting, unfinished_row_sizes = _choose_quoting(path, header)
        line -= rest.count("\n")
        text = rest + block
        end = len(text) - (unfinished_row_sizes[index] if unfinished_row_sizes else 0)
        rows, rest = text[:end], text[end:]
        if rows:
            yield line, _standardize(rows, quoting, header.delimiter)


def _blocks_below(path: str, header: Header) -> Iterator[tuple[int, str]]:
    for line, block in text_files.read_blocks(path, _BLOCK_SIZE):
        if not block.endswith("\n"):
            block += "\n"
        first_line = max(line, header.first_row_line)
        lines_to_skip = first_line - line  # The header, and anything above it.
        yield first_line, block.split("\n", lines_to_skip)[-1]


def _choose_quoting(path: str, header: Header) -> tuple[str, list[int]]:
    """Returns the first quoting that fits all rows, and the size of each block's unfinished row."""
    quotings = [_STANDARD] if header.delimiter == " " else [_STANDARD, _PADDED, _WITH_BACKSLASHES]
    if header.delimiter == "\t":
        quotings.append(_LITERAL)
    bad_line = header.first_row_line
    for quoting in quotings:
        rest = ""
        unfinished_row_sizes = []
        line = header.first_row_line
        for _, block in _blocks_below(path, header):
            rest = _after_whole_rows(rest + block, quoting, header)
            unfinished_row_sizes.append(len(rest))
            line += block.count("\n")
            if len(rest) > _MAX_ROW_SIZE:
                break
        if not rest:
            return quoting, unfinished_row_sizes
        if quoting != _LITERAL:
            bad_line = max(bad_line, line - rest.count("\n"))
    raise UserError(
        f"{path}, line {bad_line}: a quote is not closed, or text follows the one that closes it. "
        'Check its quotes: a value that has one is written like "13"" screen".'
    )


def _after_whole_rows(text: str, quoting: str, header: Header) -> str:
    """Returns what follows the rows at the start of `text` that are quoted in that way."""
    if quoting == _LITERAL:
        return "" if _is_each_line_a_row(text, header) else text
    delimiter = header.delimiter
    spaces = "" if delimiter == " " else " *"

    def after_rows(quoted: str) -> str:
        cell = rf'(?:{quoted}|{spaces}(?:[^ "{delimiter}\n][^{delimiter}\n]*)?)'
        rows = rf"\A(?:(?:{cell}[{delimiter}])*{cell}\n)*"
        # pyarrow's regular expressions take linear time, and are many times as fast as Python's.
        return pc.replace_substring_regex(pa.scalar(text), rows, "").as_py()

    # A quoted cell may span lines. But if every line has the header's number of cells already, the
    # quotes are probably stray, as a lone " for "same as above" is, and would swallow rows. That
    # count proves nothing with one column, or if the delimiter is also punctuation, as in "a, b".
    may_be_prose = f"{delimiter} " in text or len(header.names) == 1
    rest = after_rows(quoting)
    if rest and (may_be_prose or not _is_each_line_a_row(text, header)):
        return after_rows(_across_lines(quoting))
    return rest


def _across_lines(quoting: str) -> str:
    """Returns the pattern with line breaks allowed within the quotes."""
    return quoting.replace(r'[^"\n', '[^"')


def _is_each_line_a_row(text: str, header: Header) -> bool:
    widths = (line.count(header.delimiter) + 1 for line in text.split("\n") if line)
    return all(width == len(header.names) for width in widths)


def _standardize(rows: str, quoting: str, delimiter: str) -> str:
    def standardize_cell(match: re.Match[str]) -> str:
        if quoting == _PADDED:
            return match[0].strip(" ")
        content = match[0]
        if quoting == _WITH_BACKSLASHES:
            content = re.sub(r'\\(["\\])', r"\1", content.strip(" ")[1:-1])
        return '"' + content.replace('"', '""') + '"'

    if quoting == _STANDARD:
        return rows
    cell = rf"(?<![^{delimiter}\n]){_across_lines(quoting)}(?=[{delimiter}\n])"
    return re.sub(cell, standardize_cell, rows)
