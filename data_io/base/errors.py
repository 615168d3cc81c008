"""The user's mistakes, other failures, and what to do on meeting a bad example."""

import dataclasses
import difflib
from collections.abc import Iterable, Sequence

from data_io.base.console import printable


class _Explained(Exception):
    """Gin and AutoGraph add their context to errors that pass through. `message` stays clean."""

    ag_pass_through = True

    def __init__(self, *args: object) -> None:
        # Messages quote users' data, and Python prints them if nothing catches the error.
        super().__init__(*(printable(str(arg)) for arg in args))
        self.message = str(self)


class UserError(_Explained):
    """The input or the config is wrong. The message names the cause and the fix."""


class RunFailed(_Explained):
    """A failure that needs no traceback: its message says what happened and what to do."""


class StorageError(RunFailed):
    """A disk or a bucket failed. It says nothing about whether a file is there, or sound."""

    def __init__(self, path: str, cause: str, fix: str) -> None:
        self.fault = f"{path}: {cause}"
        super().__init__(
            f"Storage failed at {self.fault}. What was saved before is intact. {fix}, run the "
            "same command to carry on."
        )


class BadExample(Exception):
    """The cause of a fault, raised by code that does not know which file it is looking at."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence with the nearest known name, or all of them when none is near."""
    by_lower = {option.lower(): option for option in sorted(known)}
    nearest = difflib.get_close_matches(name.lower(), by_lower, n=1)
    if nearest:
        return f"Did you mean '{by_lower[nearest[0]]}'?"
    return f"Known names: {abridged(by_lower.values())}."


def abridged(items: Iterable[object], most: int = 20) -> str:
    # A line break or a tab within a name would pass for part of the message.
    texts = [str(item).replace("\n", r"\n").replace("\t", r"\t") for item in items]
    rest = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return (", ".join(texts[:most]) or "none") + rest


def require_choice(what: str, value: object, choices: Iterable[str]) -> None:
    known = list(choices)
    if value not in known:
        raise UserError(f"{what} is {value!r}. Use one of: {', '.join(known)}.")


@dataclasses.dataclass
class Faults:
    """The bad examples met so far. Unless told to skip them, the first one stops the job."""

    skip: bool = False
    budget: int | None = None  # None allows 1% of the examples, or 10 if that is more.
    found: list[str] = dataclasses.field(default_factory=list)

    def add(self, where: str, cause: object) -> None:
        self.add_described(f"{where}: {cause}")

    def add_described(self, fault: str) -> None:
        """Adds one as `found` holds it."""
        if not self.skip:
            raise UserError(
                f"{fault}. Fix or remove it, or pass --skip_bad to leave bad examples "
                "out. `lockstep inspect --verify` lists them all."
            )
        self.found.append(fault)

    def add_all(self, found: Sequence[str], good_examples: int, read_as: str) -> None:
        """All that a reader met. Knowing how many there are, it can give advice that works."""
        if found and not good_examples:
            raise none_usable(found, read_as)
        if not self.skip and len(found) > self._allowed(good_examples + len(found)):
            raise UserError(
                f"{found[0]}. {len(found):,} examples are bad, and {good_examples:,} are not. Fix "
                f"them, or pass --skip_bad --skip_budget={len(found)} to leave them out. "
                "`lockstep inspect --verify` lists them all."
            )
        for fault in found:
            self.add_described(fault)

    def add_uncounted(self, where: str, cause: object, good_examples: int) -> None:
        """Damage that loses an unknown number of examples, which no default budget covers."""
        if not self.skip or self.budget is None:
            raise UserError(
                f"{where}: {cause}. How many that is cannot be known. Copy the file again, or pass "
                f"--skip_bad --skip_budget={self._allowed(good_examples)} to do without them."
            )
        self.add(where, cause)

    def _allowed(self, examples: int) -> int:
        return max(10, examples // 100) if self.budget is None else self.budget

    def check_budget(self, good_examples: int) -> None:
        bad = len(self.found)
        if bad > (budget := self._allowed(good_examples + bad)):
            raise UserError(
                f"{bad:,} examples are bad, and --skip_bad may skip {budget:,}. The first is "
                f"{self.found[0]}. Fix the data, or pass --skip_budget={bad}."
            )


def none_usable(found: Sequence[str], read_as: str) -> UserError:
    """Skipping cannot help, and the likeliest cause is the format."""
    return UserError(
        f"{found[0]}. No example is usable{f' ({len(found):,} were tried)' * (len(found) > 1)}. "
        f"The data was read as {read_as}. Fix it, or save it in a format that docs/data.md lists."
    )
