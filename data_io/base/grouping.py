"""Interpreting `--group`, which is a column's name or a pattern to find in each file's name."""

import re
import unicodedata
from collections.abc import Iterable

from data_io.base.errors import UserError, suggest

EXAMPLE_FLAG = r"--group='part_(\d+)'"


def is_pattern(rule: str) -> bool:
    """Returns whether the value of `--group` looks like a regular expression."""
    return bool(re.search(r"[(\[\\^*+{]", rule))


def require_pattern(rule: str, columns: Iterable[str], origin: str) -> re.Pattern[str]:
    """Compiles a value of `--group` that names none of the `columns` of the data at `origin`.

    Raises:
        UserError: If `rule` is not a regular expression either.
    """
    fix = f"a regular expression that finds the group in a file's name, as in {EXAMPLE_FLAG}"
    if not is_pattern(rule):
        names = list(columns)
        suggestion = f" {suggest(rule, names)}" if names else ""
        raise UserError(
            f"--group is '{rule}', and {origin} has no such column.{suggestion} Or give {fix}."
        )
    try:
        return re.compile(rule)
    except re.error as error:
        raise UserError(f"--group is '{rule}' ({error}). Give {fix}.") from error


def group_in_name(name: str, pattern: re.Pattern[str], must_match: bool) -> str:
    """Returns what the pattern captures in a file's name, or its whole match if it captures none.

    A name that does not match is a group of its own.

    Raises:
        UserError: If the name does not match, and `must_match` is set.
    """
    if match := pattern.search(name):
        captures = match.groups() or [match[0]]
        return "/".join(capture or "" for capture in captures)
    if must_match:
        raise UserError(
            f"--group is '{pattern.pattern}', which finds nothing in '{name}'. Give a pattern that "
            "fits every file's name."
        )
    return name


def normalize_group(group: str) -> str:
    """Returns one spelling for a group, since two spellings could end up in different splits."""
    return unicodedata.normalize("NFKC", group).casefold()
