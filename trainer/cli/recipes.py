"""Finds the gin files that ship with Lockstep. This module is quick to import."""

import os

from data_io.base.errors import UserError, suggest

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
# A wheel holds the recipes inside `trainer`, since a top-level `gin` would hide gin-config.
_IN_WHEEL = os.path.join(_PACKAGE, "gin")
_IN_CHECKOUT = os.path.join(os.path.dirname(_PACKAGE), "gin")
FOLDER = _IN_WHEEL if os.path.isdir(_IN_WHEEL) else _IN_CHECKOUT
BASE = os.path.join(FOLDER, "base.gin")  # The defaults, which every run starts from.


def names() -> list[str]:
    """Returns the recipes' file names, without base.gin."""
    return sorted(
        name for name in os.listdir(FOLDER) if name.endswith(".gin") and name != "base.gin"
    )


def is_shipped(path: str) -> bool:
    """Returns whether an absolute path is that of a recipe or of base.gin."""
    return os.path.dirname(path) == FOLDER


def locate(name: str) -> str:
    """Returns the absolute path of a user's gin file, or else of the recipe with this name.

    Raises:
        UserError: If there is neither.
    """
    for path in (name, os.path.join(FOLDER, name), os.path.join(FOLDER, f"{name}.gin")):
        if os.path.isfile(path):
            return os.path.abspath(path)
    raise UserError(f"'{name}' is neither a gin file nor a recipe. {suggest(name, names())}")
