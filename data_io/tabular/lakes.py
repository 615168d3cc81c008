"""Tells which files in a folder that Spark wrote are the table, and which are left over."""

import os
import re
import urllib.parse
from collections.abc import Sequence

from data_io.base.errors import UserError
from data_io.base.parsing import parse_json
from data_io.storage import files
from data_io.storage.text_files import read_text

_DELTA_LOG = "_delta_log"
# Spark passes over folders such as `_temporary`, unless they are partitions.
_HIDDEN_FOLDER = re.compile(r"/_[^/=]*/")
_CHANGES_FILES = re.compile(r'"deletionVector": ?\{|columnMapping.mode": ?"(name|id)')


def current_files(root: str, paths: Sequence[str]) -> list[str]:
    """Returns those of `paths`, which lie below `root`, that hold the table's present rows.

    Raises:
        UserError: If only a log that is not read could tell.
    """
    current = [path for path in paths if not _is_left_over(root, path)]
    if len(paths) == 1 or not current:
        return list(paths)
    folders = {re.sub(r"(/[^/]*=[^/]*)+$", "", root)}  # A log lies above the partitions.
    for path in current:
        folder = os.path.dirname(path)
        while folder not in folders:
            folders.add(folder)
            folder = os.path.dirname(folder)
    for folder in sorted(folders):
        if files.exists(f"{folder}/.hoodie") or _has_iceberg_log(folder):
            raise _unread_log_error(folder, "a Hudi or Iceberg table")
        if files.is_folder(f"{folder}/{_DELTA_LOG}"):
            elsewhere = [path for path in current if not path.startswith(f"{folder}/")]
            current = sorted([*elsewhere, *_replay_delta_log(folder).intersection(current)])
    if not current:
        raise UserError(f"{root} has no rows: its {_DELTA_LOG} removes every file.")
    return current


def _is_left_over(root: str, path: str) -> bool:
    is_empty_part = os.path.basename(path).startswith("part-") and not files.stamp(path).size
    if is_empty_part and files.exists(f"{os.path.dirname(path)}/_SUCCESS"):
        return True
    return bool(_HIDDEN_FOLDER.search(path.removeprefix(root)))


def _has_iceberg_log(folder: str) -> bool:
    log = f"{folder}/metadata"
    return files.is_folder(log) and any(".metadata.json" in name for name in files.list_names(log))


def _replay_delta_log(folder: str) -> set[str]:
    """Returns the files that the commits of a Delta Lake table add and do not remove again."""
    log = f"{folder}/{_DELTA_LOG}"
    commits = sorted(name for name in files.list_names(log) if re.fullmatch(r"\d+\.json", name))
    current = set()
    for version, name in enumerate(commits):
        text = read_text(f"{log}/{name}")
        if int(name.removesuffix(".json")) != version or _CHANGES_FILES.search(text):
            raise _unread_log_error(folder, "a Delta table that needs more than its commits")
        try:
            for action in map(parse_json, text.strip().split("\n")):
                if "add" in action:
                    current.add(action["add"]["path"])
                elif "remove" in action:
                    current.discard(action["remove"]["path"])
        except (ValueError, LookupError, TypeError, RecursionError):
            raise UserError(f"{log}/{name} is cut off or damaged. Copy it again.") from None
    paths = {f"{folder}/{urllib.parse.unquote(path)}" for path in current}
    if absent := sorted(path for path in paths if not files.exists(path)):
        raise UserError(f"{absent[0]} is missing, and {log} lists it. Copy the table again.")
    return paths


def _unread_log_error(folder: str, kind: str) -> UserError:
    return UserError(
        f"{folder} is {kind}, and its files may hold rows that were changed or deleted. Save its "
        "present rows as plain Parquet, as with Spark's `write.parquet`."
    )
