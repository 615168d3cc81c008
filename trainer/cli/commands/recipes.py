"""List the recipes, or print one with the settings that it takes.

Example:
  lockstep recipes classify_small.gin
"""

import pathlib

from absl.flags import FlagValues

from data_io.base.errors import UserError
from trainer.cli import recipes

ARGUMENTS = "[RECIPE]"


def define_flags(flags: FlagValues) -> None:
    pass


def run(flags: FlagValues, *names: str) -> None:
    if len(names) > 1:
        raise UserError("Name one recipe at a time.")
    if names:
        print(_read(names[0]))
        print(f"# {'-' * 20} base.gin, which the lines above override {'-' * 20}\n")
        print(_read(recipes.BASE), end="")
        return
    for name in recipes.names():
        summary = _read(name).splitlines()[0].lstrip("# ")
        print(f"{name:<24}{summary}")


def _read(name: str) -> str:
    return pathlib.Path(recipes.locate(name)).read_text()
