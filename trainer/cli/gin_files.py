"""Gin files as gin's own parser sees them, with their includes, before any of them is applied."""

import dataclasses
import io
import os
import re
import tokenize
from collections.abc import Iterator, Sequence
from typing import Any

from gin import config_parser

from data_io.base.errors import UserError
from data_io.base.limits import MAX_NESTING
from data_io.base.text import TOO_DEEP, too_deep
from data_io.storage.text_files import read_text
from trainer.cli import recipes

GINS_OWN_HEADING = "\n# " + "=" * 78 + "\n"


@dataclasses.dataclass(frozen=True)
class Macro:
    """`%NAME` in a value."""

    name: str


@dataclasses.dataclass(frozen=True)
class Reference:
    """`@scope/name` in a value."""

    selector: str


@dataclasses.dataclass(frozen=True)
class Binding:
    """`scope/selector.argument = value`. A macro's definition has no argument."""

    scope: str
    selector: str
    argument: str
    value: Any
    script: "Script"
    line: int

    @property
    def name(self) -> str:
        path = "/".join(filter(None, [self.scope, self.selector]))
        return f"{path}.{self.argument}" if self.argument else path

    @property
    def where(self) -> str:
        return self.script.where(self.line)

    def mentions(self, kind: type) -> list[Any]:
        """Each Macro, or each Reference, within the value."""
        return [part for part in _parts(self.value) if isinstance(part, kind)]


class Script:
    """A gin file, or one of --gin_bindings, which has no `path`."""

    def __init__(
        self, text: str, path: str | None, folders: Sequence[str], above: Sequence[str] = ()
    ) -> None:
        """`folders` are searched for includes. `above` are the files that include this one."""
        self.text, self.path = text, path
        self.imports: list[config_parser.ImportStatement] = []
        self.included: dict[str, Script] = {}
        self.own_bindings: list[Binding] = []
        self.bindings: list[Binding] = []  # With those of included files, as they take effect.
        for statement in self._statements():
            if isinstance(statement, config_parser.ImportStatement):
                self.imports.append(statement)
            elif isinstance(statement, config_parser.IncludeStatement):
                self._include(statement.filename, folders, [*above, *filter(None, [path])])
            elif isinstance(statement, config_parser.BindingStatement):
                binding = Binding(*statement[:4], self, statement.location.line_num)
                if _is_too_deep(binding.value):
                    raise too_deep(binding.where)
                self.own_bindings.append(binding)
                self.bindings.append(binding)

    @classmethod
    def from_file(cls, path: str, folders: Sequence[str], above: Sequence[str] = ()) -> "Script":
        return cls(read_text(path), path, folders, above)

    @property
    def is_shipped(self) -> bool:
        return os.path.dirname(self.path or "") in (recipes.FOLDER, recipes.VERSION_1)

    @property
    def is_written_by_gin(self) -> bool:
        """As a run's config.gin is, or a copy of one."""
        return GINS_OWN_HEADING in self.text

    def where(self, line: int | None) -> str:
        if self.path is None:
            return f"--gin_bindings={self.text!r}"
        return f"{self.path}, line {line}" if line else self.path

    def with_included(self) -> Iterator["Script"]:
        yield self
        for script in self.included.values():
            yield from script.with_included()

    def _statements(self) -> list[Any]:
        try:
            return list(config_parser.ConfigParser(io.StringIO(self.text), _Unresolved()))
        except RecursionError:
            raise too_deep(self.where(None)) from None
        except (SyntaxError, tokenize.TokenError) as error:
            cause = re.sub(r"(on line \d+)?: <ast\..*", "", error.args[0].splitlines()[0]).strip()
            raise UserError(
                f"{self.where(getattr(error, 'lineno', None))}: cannot parse this "
                f"({cause}). Write NAME = value, with quotes around "
                "text."
            ) from error

    def _include(self, name: str, folders: Sequence[str], chain: Sequence[str]) -> None:
        """A user's file comes before a recipe of the same name, unless it would include itself."""
        if len(chain) > MAX_NESTING:
            raise UserError(f"The includes of {chain[0]} are {TOO_DEEP}. Use fewer files.")
        homes = [os.getcwd(), os.path.dirname(self.path or ""), *folders, recipes.FOLDER]
        paths = [os.path.abspath(os.path.join(home, name)) for home in homes]
        found = [path for path in paths if os.path.isfile(path)]
        if others := [path for path in found if path not in chain]:
            self.included[name] = Script.from_file(others[0], folders, chain)
            self.bindings += self.included[name].bindings
        elif found:
            raise UserError(f"{found[0]} includes itself. Remove that include.")
        # Gin may still find any other in an installed package.


class _Unresolved(config_parser.ParserDelegate):
    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> Reference:
        return Reference(scoped_configurable_name.rpartition("/")[2])

    def macro(self, macro_name: str) -> Macro:
        return Macro(macro_name)


def _is_too_deep(value: Any, levels_left: int = MAX_NESTING) -> bool:
    if not isinstance(value, dict | list | tuple):
        return False
    items = [*value, *value.values()] if isinstance(value, dict) else value
    return levels_left == 0 or any(_is_too_deep(item, levels_left - 1) for item in items)


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _parts(item)
    else:
        yield value
