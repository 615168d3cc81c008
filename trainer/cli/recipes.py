"""The shipped recipes. This module is quick to import."""

import inspect
import os
from typing import Any

from data_io.base.errors import UserError, suggest

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
# A wheel holds them inside this package: a top-level `gin` would hide gin-config.
_IN_WHEEL = os.path.join(_PACKAGE, "gin")
FOLDER = _IN_WHEEL if os.path.isdir(_IN_WHEEL) else os.path.join(os.path.dirname(_PACKAGE), "gin")
BASE = os.path.join(FOLDER, "base.gin")  # What every run starts from.
VERSION_1 = os.path.join(FOLDER, "version_1")  # Those that have changed since, as they were.


def names() -> list[str]:
    return sorted(
        name for name in os.listdir(FOLDER) if name.endswith(".gin") and name != "base.gin"
    )


def locate(name: str) -> str:
    """A gin file's path, or else that of the recipe with this name."""
    for path in (name, os.path.join(FOLDER, name), os.path.join(FOLDER, f"{name}.gin")):
        if os.path.isfile(path):
            return os.path.abspath(path)
    raise UserError(f"'{name}' is neither a gin file nor a recipe. {suggest(name, names())}")


def as_released(path: str) -> str:
    """A recipe as it was at format version 1. A run of that time resumes with it."""
    earlier = os.path.join(VERSION_1, os.path.basename(path))
    return earlier if os.path.dirname(path) == FOLDER and os.path.isfile(earlier) else path


def parameters(configurable: Any) -> list[str]:
    return list(inspect.signature(configurable).parameters)
