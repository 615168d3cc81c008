"""Tells which files in a folder that Spark wrote are the table, and which are left over."""

import os
import re
from collections.abc import Sequence
from urllib.parse import unquote

from data_io.hints import refuse_ambiguity
from data_io.storage import files

# Spark passes over folders such as `_temporary`, unless they are partitions.
_HIDDEN_FOLDER = re.compile(r"/_[^/=]*/")
_DELTA_CHANGE = re.compile(r'"(remove|deletionVector)": *\{|columnMapping\.mode|checkpoint\.')


def current_files(root: str, paths: Sequence[str]) -> list[str]:
    """Returns those of `paths`, which lie below `root`, that hold the table's present rows.

    Raises:
        UserError: If only the log of a Delta Lake, Hudi or Iceberg table could tell.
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
    for folder in filter(_has_log, sorted(folders)):
        if _only_adds(folder, current):
            continue
        refuse_ambiguity(
            f"{folder} is a Delta Lake, Hudi or Iceberg table. Its log is not followed, and its "
            "files may hold rows that were changed or deleted",
            "Save its present rows as plain Parquet, as with Spark's `write.parquet`",
        )
    return current


def _is_left_over(root: str, path: str) -> bool:
    is_empty_part = os.path.basename(path).startswith("part-") and not files.stamp(path).size
    if is_empty_part and files.exists(f"{os.path.dirname(path)}/_SUCCESS"):
        return True
    return bool(_HIDDEN_FOLDER.search(path.removeprefix(root)))


def _only_adds(folder: str, paths: Sequence[str]) -> bool:
    """Returns whether a Delta Lake log adds all of `paths`, and changes nothing."""
    log = f"{folder}/_delta_log"
    names = files.list_names(log) if files.is_folder(log) else []
    commits = [files.read_bytes(f"{log}/{name}") for name in names if name.endswith(".json")]
    text = b"".join(commits).decode(errors="replace") + " ".join(names)
    added = {f"{folder}/{unquote(path)}" for path in re.findall(r'"path": *"(.*?)"', text)}
    return set(paths) <= added and all(map(files.exists, added)) and not _DELTA_CHANGE.search(text)


def _has_log(folder: str) -> bool:
    if files.is_folder(f"{folder}/_delta_log") or files.exists(f"{folder}/.hoodie"):
        return True
    log = f"{folder}/metadata"
    return files.is_folder(log) and any(".metadata.json" in name for name in files.list_names(log))
