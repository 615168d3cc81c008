"""Parses gin files and their includes without applying them, so that they can be checked."""

import dataclasses
import io
import os
import re
import tokenize
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from gin import config_parser

from data_io.base.errors import UserError
from data_io.base.limits import MAX_NESTING
from data_io.base.parsing import TOO_DEEP, too_deep_error
from data_io.storage.text_files import read_text
from trainer.cli import recipes

# Gin underlines each heading with this when it writes a config.
GIN_HEADING_RULE = "\n# " + "=" * 78 + "\n"


@dataclasses.dataclass(frozen=True)
class Macro:
    """`%NAME` in a value."""

    name: str


@dataclasses.dataclass(frozen=True)
class Reference:
    """`@scope/selector` in a value."""

    selector: str


@dataclasses.dataclass(frozen=True)
class Binding:
    """`scope/selector.argument = value`, or a macro's definition, which has no argument."""

    scope: str
    selector: str
    argument: str
    value: Any
    script: "Script"
    line: int

    @property
    def is_macro(self) -> bool:
        return not self.argument

    @property
    def name(self) -> str:
        """All that stands to the left of the equals sign."""
        scoped = f"{self.scope}/{self.selector}" if self.scope else self.selector
        return scoped if self.is_macro else f"{scoped}.{self.argument}"

    @property
    def where(self) -> str:
        """The file and line, or the flag, for messages."""
        return self.script.where(self.line)

    def macros_used(self) -> list[str]:
        """Returns the names of the macros in the value."""
        return [leaf.name for leaf in _leaves(self.value) if isinstance(leaf, Macro)]

    def references(self) -> list[str]:
        """Returns the selectors of the configurables that the value refers to."""
        return [leaf.selector for leaf in _leaves(self.value) if isinstance(leaf, Reference)]


class IncludeOptions(NamedTuple):
    """How `include` statements are followed."""

    folders: Sequence[str] = ()  # Searched after the current folder and the including file's.
    omits_recipes: bool = False  # If true, an included recipe counts as empty.


_DEFAULT_INCLUDES = IncludeOptions()


class Script:
    """A parsed gin file, or one value of --gin_bindings, which has no `path`.

    Attributes:
        imports: Its own import statements.
        included: The scripts that it includes, by the names that it gives for them.
        own_bindings: The bindings in its own text.
        bindings: Those and the bindings of included files, in the order in which they take effect.
        provides_defaults: Whether it is a shipped recipe, or stands in for those.
    """

    def __init__(
        self,
        text: str,
        path: str | None,
        includes: IncludeOptions = _DEFAULT_INCLUDES,
        included_by: Sequence[str] = (),
    ) -> None:
        self.text = text
        self.path = path
        self.provides_defaults = path is not None and recipes.is_shipped(path)
        self.imports: list[config_parser.ImportStatement] = []
        self.included: dict[str, Script] = {}
        self.own_bindings: list[Binding] = []
        self.bindings: list[Binding] = []
        chain = [*included_by, path] if path else included_by
        for statement in self._parse():
            if isinstance(statement, config_parser.ImportStatement):
                self.imports.append(statement)
            elif isinstance(statement, config_parser.IncludeStatement):
                self._include(statement.filename, includes, chain)
            elif isinstance(statement, config_parser.BindingStatement):
                self._add_binding(statement)

    @classmethod
    def from_file(
        cls,
        path: str,
        includes: IncludeOptions = _DEFAULT_INCLUDES,
        included_by: Sequence[str] = (),
    ) -> "Script":
        is_omitted = includes.omits_recipes and recipes.is_shipped(path)
        return cls("" if is_omitted else read_text(path), path, includes, included_by)

    @property
    def is_written_by_gin(self) -> bool:
        """Whether it is a run's config.gin, or a copy of one."""
        return GIN_HEADING_RULE in self.text

    @property
    def is_written_by_user(self) -> bool:
        return not (self.provides_defaults or self.is_written_by_gin)

    def where(self, line: int | None = None) -> str:
        """Names the file and line, or the flag, for messages."""
        if self.path is None:
            return f"--gin_bindings={self.text!r}"
        return f"{self.path}, line {line}" if line else self.path

    def with_included(self) -> Iterator["Script"]:
        """Yields this script, and all that it includes at any depth."""
        yield self
        for script in self.included.values():
            yield from script.with_included()

    def imported_modules(self) -> list[str]:
        """Returns the modules that it imports, or that any included file does."""
        return [statement.module for script in self.with_included() for statement in script.imports]

    def _parse(self) -> list[Any]:
        try:
            return list(config_parser.ConfigParser(io.StringIO(self.text), _KeepUnresolved()))
        except RecursionError:
            raise too_deep_error(self.where()) from None
        except (SyntaxError, tokenize.TokenError) as error:
            first_line = error.args[0].splitlines()[0]
            cause = re.sub(r"(on line \d+)?: <ast\..*", "", first_line).strip()
            raise UserError(
                f"{self.where(getattr(error, 'lineno', None))}: cannot parse this ({cause}). "
                "Write NAME = value, with quotes around text."
            ) from error

    def _add_binding(self, statement: config_parser.BindingStatement) -> None:
        scope, selector, argument, value, location = statement
        binding = Binding(scope, selector, argument, value, self, location.line_num)
        if _is_too_deep(value):
            raise too_deep_error(binding.where)
        self.own_bindings.append(binding)
        self.bindings.append(binding)

    def _include(self, name: str, includes: IncludeOptions, chain: Sequence[str]) -> None:
        """A user's file comes before a recipe of the same name, unless it would include itself."""
        if len(chain) > MAX_NESTING:
            raise UserError(f"The includes of {chain[0]} are {TOO_DEEP}. Use fewer files.")
        folders = [os.getcwd(), os.path.dirname(self.path or ""), *includes.folders, recipes.FOLDER]
        candidates = [os.path.abspath(os.path.join(folder, name)) for folder in folders]
        existing = [path for path in candidates if os.path.isfile(path)]
        if not existing:  # Gin may still find it in an installed package.
            return
        outside_chain = [path for path in existing if path not in chain]
        if not outside_chain:
            raise UserError(f"{existing[0]} includes itself. Remove that include.")
        self.included[name] = Script.from_file(outside_chain[0], includes, chain)
        self.bindings += self.included[name].bindings


class _KeepUnresolved(config_parser.ParserDelegate):
    """Has gin's parser leave references and macros as plain records, so nothing is imported."""

    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> Reference:
        return Reference(scoped_configurable_name.rpartition("/")[2])

    def macro(self, macro_name: str) -> Macro:
        return Macro(macro_name)


def _is_too_deep(value: Any, levels_left: int = MAX_NESTING) -> bool:
    if not isinstance(value, dict | list | tuple):
        return False
    items = [*value, *value.values()] if isinstance(value, dict) else value
    return levels_left == 0 or any(_is_too_deep(item, levels_left - 1) for item in items)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value
