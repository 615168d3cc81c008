"""Lockstep's exceptions, helpers for their messages, and the policy on bad examples."""

import dataclasses
import difflib
from collections.abc import Iterable, Sequence

from data_io.base.console import printable

_MIN_SKIP_BUDGET = 10


class _ExplainedError(Exception):
    """An error whose message is enough for the user, with no traceback.

    Gin and AutoGraph add their own context to `str(error)` as an error passes through them.
    `message` keeps the original text.
    """

    ag_pass_through = True  # Tells AutoGraph to raise this very error again, and not a copy.

    def __init__(self, *args: object) -> None:
        # Messages quote users' data, and Python prints them if nothing catches the error.
        super().__init__(*(printable(str(arg)) for arg in args))
        self.message = str(self)


class UserError(_ExplainedError):
    """The input or the config is wrong. The message names the cause and the fix."""


class RunFailed(_ExplainedError):
    """A job failed through no mistake in its input. The message says why, and what to do."""


class StorageError(RunFailed):
    """A disk or a bucket failed. This does not mean that a file is missing or damaged.

    Attributes:
        fault: The path and the cause, without the advice.
    """

    def __init__(self, path: str, cause: str, fix: str) -> None:
        """`fix` is a clause that leads up to "run the same command", as "When it works" does."""
        self.fault = f"{path}: {cause}"
        super().__init__(
            f"Storage failed at {self.fault}. What was saved before is intact. {fix}, run the "
            "same command to carry on."
        )


class BadExample(Exception):
    """One example cannot be used. The message is the cause, and the caller adds the file's name."""


def suggest(name: str, known: Iterable[str]) -> str:
    """Returns a sentence that offers the known name nearest to `name`, or else lists them."""
    known_by_lowercase = {option.lower(): option for option in sorted(known)}
    nearest = difflib.get_close_matches(name.lower(), known_by_lowercase, n=1)
    if nearest:
        return f"Did you mean '{known_by_lowercase[nearest[0]]}'?"
    return f"Known names: {abridged(known_by_lowercase.values())}."


def abridged(items: Iterable[object], max_items: int = 20) -> str:
    """Lists the first items for a message, as in "a, b and 7 more", or returns "none"."""
    # A line break or a tab within a name would pass for part of the message.
    texts = [str(item).replace("\n", r"\n").replace("\t", r"\t") for item in items]
    listed = ", ".join(texts[:max_items]) or "none"
    if len(texts) > max_items:
        return f"{listed} and {len(texts) - max_items:,} more"
    return listed


def require_choice(what: str, value: object, choices: Iterable[str]) -> None:
    """Raises UserError unless `value` is one of `choices`. `what` names the setting."""
    known = list(choices)
    if value not in known:
        raise UserError(f"{what} is {value!r}. Use one of: {', '.join(known)}.")


@dataclasses.dataclass
class Faults:
    """Collects bad examples, or stops the job at the first one unless told to skip them.

    Attributes:
        skip: Whether bad examples are left out, as `--skip_bad` asks.
        budget: How many may be left out. None allows 1% of the examples, or 10 if that is more.
        descriptions: The description of each bad example so far, in the form "where: cause".
    """

    skip: bool = False
    budget: int | None = None
    descriptions: list[str] = dataclasses.field(default_factory=list)

    def add(self, where: str, cause: object) -> None:
        """Records a bad example, or raises UserError if bad examples are not being skipped."""
        self.add_described(f"{where}: {cause}")

    def add_described(self, fault: str) -> None:
        """Like `add`, for a description that is already in the form "where: cause"."""
        if not self.skip:
            raise UserError(
                f"{fault}. Fix or remove it, or pass --skip_bad to leave bad examples "
                "out. `lockstep inspect --verify` lists them all."
            )
        self.descriptions.append(fault)

    def add_all(self, faults: Sequence[str], good_examples: int, read_as: str) -> None:
        """Records all of a reader's bad examples, so that an error can name the budget they need.

        `read_as` is the format that the data was taken to have.

        Raises:
            UserError: If there are bad examples, and they are not being skipped or none is good.
        """
        if faults and not good_examples:
            raise no_usable_example_error(faults, read_as)
        if not self.skip and len(faults) > self._budget_for(good_examples + len(faults)):
            raise UserError(
                f"{faults[0]}. {len(faults):,} examples are bad, and {good_examples:,} are not. "
                f"Fix them, or pass --skip_bad --skip_budget={len(faults)} to leave them out. "
                "`lockstep inspect --verify` lists them all."
            )
        for fault in faults:
            self.add_described(fault)

    def add_uncounted(self, where: str, cause: object, good_examples: int) -> None:
        """Records damage that loses an unknown number of examples.

        Raises:
            UserError: Unless the user set a budget. The default one cannot cover an unknown loss.
        """
        if not self.skip or self.budget is None:
            raise UserError(
                f"{where}: {cause}. How many that is cannot be known. Copy the file again, or pass "
                f"--skip_bad --skip_budget={self._budget_for(good_examples)} to do without them."
            )
        self.add(where, cause)

    def check_budget(self, good_examples: int) -> None:
        """Raises UserError if more examples were skipped than the budget allows."""
        bad_examples = len(self.descriptions)
        budget = self._budget_for(good_examples + bad_examples)
        if bad_examples > budget:
            raise UserError(
                f"{bad_examples:,} examples are bad, and --skip_bad may skip {budget:,}. The first "
                f"is {self.descriptions[0]}. Fix the data, or pass --skip_budget={bad_examples}."
            )

    def _budget_for(self, examples: int) -> int:
        if self.budget is not None:
            return self.budget
        return max(_MIN_SKIP_BUDGET, examples // 100)


def no_usable_example_error(faults: Sequence[str], read_as: str) -> UserError:
    """Returns the error for data whose every example is bad, most likely because of its format."""
    tried = f" ({len(faults):,} were tried)" if len(faults) > 1 else ""
    return UserError(
        f"{faults[0]}. No example is usable{tried}. "
        f"The data was read as {read_as}. Fix it, or save it in a format that docs/data.md lists."
    )
