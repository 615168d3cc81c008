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
_STANDARD = r'"(?:[^"]|"")*"'
_WITH_BACKSLASHES = r'"(?:[^"\\]|\\[\s\S])*"'  # As Spark and MySQL write.


def standard_blocks(path: str, header: Header) -> Iterator[tuple[int, str]]:
    """Yields the text below the header in blocks of whole rows, each after its first line's number.

    Raises:
        UserError: If the file is not text, or its quotes are wrong.
    """
    line = header.first_row_line
    rest = ""  # The start of a row that a quoted line break carries into the next block.
    for block_line, block in text_files.read_blocks(path, _BLOCK_SIZE):
        if not block.endswith("\n"):
            block += "\n"
        if block_line < header.first_row_line:
            block = block.split("\n", header.first_row_line - block_line)[-1]
        rows, rest = _take_whole_rows(rest + block, header.delimiter)
        if rows:
            yield line, rows
        line += rows.count("\n")
        if len(rest) > _MAX_ROW_SIZE:
            break
    if rest:
        raise UserError(
            f"{path}, line {line}: a quote is not closed, or text follows the one that closes it. "
            'Check its quotes: a value that has one is written like "13"" screen".'
        )


def _take_whole_rows(text: str, delimiter: str) -> tuple[str, str]:
    """Returns the rows at the start of `text` that are quoted in one known way, and the rest."""
    if '"' not in text:
        return text, ""
    rest_by_quoting = {}
    spaces = "" if delimiter == " " else " *"
    padded = f"{spaces}{_STANDARD}{spaces}"
    for quoted in (_STANDARD, padded, f"{spaces}{_WITH_BACKSLASHES}{spaces}"):
        cell = rf'(?:{quoted}|{spaces}(?:[^ "{delimiter}\n][^{delimiter}\n]*)?)'
        rows = rf"\A(?:(?:{cell}[{delimiter}])*{cell}\n)*"
        # pyarrow's regular expressions take linear time, and are many times as fast as Python's.
        rest_by_quoting[quoted] = pc.replace_substring_regex(pa.scalar(text), rows, "").as_py()
        if not rest_by_quoting[quoted]:
            break
    quoted, rest = min(rest_by_quoting.items(), key=lambda item: len(item[1]))
    rows = text.removesuffix(rest)
    if quoted == _STANDARD:
        return rows, rest

    def standardize(match: re.Match[str]) -> str:
        content = match[0].strip(" ")[1:-1]
        if quoted != padded:
            content = re.sub(r'\\(["\\])', r"\1", content).replace('"', '""')
        return f'"{content}"'

    return re.sub(rf"(?<![^{delimiter}\n]){quoted}(?=[{delimiter}\n])", standardize, rows), rest
