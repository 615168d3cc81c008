"""List the recipes, or print one with the settings that it takes.

Example:
  lockstep recipes classify_small.gin
"""

import pathlib

from data_io.base.errors import UserError
from trainer.cli import recipes
from trainer.cli.commands import shared

ARGUMENTS = "[RECIPE]"


def define_flags(values: shared.Values) -> None:
    pass


def run(values: shared.Values, *names: str) -> None:
    if len(names) > 1:
        raise UserError("Name one recipe at a time.")
    for name in () if names else recipes.names():
        print(f"{name:<24}{_text(name).splitlines()[0].lstrip('# ')}")
    for name in names:
        print(_text(name))
        print(f"# {'-' * 20} base.gin, which the lines above override {'-' * 20}\n")
        print(_text(recipes.BASE), end="")


def _text(name: str) -> str:
    return pathlib.Path(recipes.locate(name)).read_text()
