"""What `--group` says: a column's name, or a pattern that finds the group in a file's name."""

import re
import unicodedata
from collections.abc import Iterable

from data_io.base.errors import UserError, suggest

EXAMPLE = r"--group='part_(\d+)'"


def is_pattern(rule: str) -> bool:
    return bool(re.search(r"[(\[\\^*+{]", rule))


def require_pattern(rule: str, columns: Iterable[str], origin: str) -> re.Pattern[str]:
    """For a rule that is none of the `columns`."""
    fix = f"a regular expression that finds the group in a file's name, as in {EXAMPLE}"
    if not is_pattern(rule):
        known = f" {suggest(rule, names)}" if (names := list(columns)) else ""
        raise UserError(
            f"--group is '{rule}', and {origin} has no such column.{known} Or give {fix}."
        )
    try:
        return re.compile(rule)
    except re.error as error:
        raise UserError(f"--group is '{rule}' ({error}). Give {fix}.") from error


def found_in(name: str, pattern: re.Pattern[str], must_match: bool) -> str:
    """What the pattern's brackets hold, or all that it matches."""
    if match := pattern.search(name):
        return "/".join(part or "" for part in match.groups() or [match[0]])
    if must_match:
        raise UserError(
            f"--group is '{pattern.pattern}', which finds nothing in '{name}'. Give a pattern that "
            "fits every file's name."
        )
    return name


def spelt(typed: str) -> str:
    """One spelling for a group that people typed. Two would let a part lie in two splits."""
    return unicodedata.normalize("NFKC", typed).casefold()
