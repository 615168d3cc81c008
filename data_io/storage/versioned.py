"""Lockstep's own JSON files, each of which states the version of its format."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from data_io.base.errors import UserError
from data_io.storage import files


def write_versioned(path: files.AnyPath, version: int, content: dict[str, Any]) -> None:
    """Writes `content` atomically as JSON, with its format version under the key "version"."""
    text = json.dumps({"version": version, **content}, indent=1)
    files.write_atomically(path, text + "\n")


def read_versioned(path: files.AnyPath, newest_version: int) -> dict[str, Any]:
    """Returns the content that `write_versioned` wrote, without the version.

    Raises:
        UserError: If the file is damaged, or its version is above `newest_version`.
    """
    path = files.as_string(path)
    with reporting_damage(path):
        content = json.loads(files.read_bytes(path))
        version = int(content.pop("version"))
    require_version(path, version, newest_version)
    return content


def require_version(what: str, version: int, newest_version: int) -> None:
    """Raises UserError if `what` was written in a format newer than this Lockstep reads."""
    if version > newest_version:
        raise UserError(
            f"{what} has format version {version}, and this Lockstep reads up to "
            f"{newest_version}. Upgrade Lockstep."
        )


@contextlib.contextmanager
def reporting_damage(path: files.AnyPath) -> Iterator[None]:
    """Wraps code that parses one of Lockstep's own files, and blames its errors on the file.

    Raises:
        UserError: In place of the errors that a missing key or a wrong value causes.
    """
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{path} is damaged ({cause}). Restore it, or make it again.") from error
