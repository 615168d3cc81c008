"""Tells which files in a folder that Spark wrote are the table, and which are left over."""

import os
import re
from collections.abc import Sequence

from data_io.hints import refuse_ambiguity
from data_io.storage import files

# Spark passes over folders such as `_temporary`, unless they are partitions.
_HIDDEN_FOLDER = re.compile(r"/_[^/=]*/")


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
        refuse_ambiguity(
            f"{folder} is a Delta Lake, Hudi or Iceberg table. Its log is not read, and its files "
            "may hold rows that were changed or deleted",
            "Save its present rows as plain Parquet, as with Spark's `write.parquet`",
        )
    return current


def _is_left_over(root: str, path: str) -> bool:
    is_empty_part = os.path.basename(path).startswith("part-") and not files.stamp(path).size
    if is_empty_part and files.exists(f"{os.path.dirname(path)}/_SUCCESS"):
        return True
    return bool(_HIDDEN_FOLDER.search(path.removeprefix(root)))


def _has_log(folder: str) -> bool:
    if files.is_folder(f"{folder}/_delta_log") or files.exists(f"{folder}/.hoodie"):
        return True
    log = f"{folder}/metadata"
    return files.is_folder(log) and any(".metadata.json" in name for name in files.list_names(log))
