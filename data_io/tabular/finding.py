"""Tells tables to learn from apart from lists of images, and from notes on other data."""

import re
from collections.abc import Sequence

from data_io.base.errors import UserError
from data_io.base.text import normalize_header
from data_io.delimited.header import EXTENSIONS as DELIMITED_EXTENSIONS
from data_io.formats import unread_files
from data_io.formats.image_lists.table import ALL_PATH_HEADERS
from data_io.formats.tree import Tree, all_end_with, has_image_name
from data_io.hints import Hints
from data_io.sources import lines
from data_io.sources.arrays import layout as arrays
from data_io.sources.tfrecord import foreign
from data_io.storage import files
from data_io.storage.text_files import read_start
from data_io.tabular.parts import PARQUET_EXTENSIONS

_TABLE_EXTENSIONS = (*PARQUET_EXTENSIONS, *DELIMITED_EXTENSIONS)
_LOG_FILE = re.compile(r"/_delta_log/|\.metadata\.json$")  # Of Delta Lake and Iceberg.
_MAX_HEADER_CELLS = 1000
_UNSUPPORTED = (".xlsx", ".xls", ".ods", ".feather", ".pkl", ".csv.zip", ".csv.bz2", ".orc")


def is_tabular_data(paths: Sequence[str], root: str, hints: Hints) -> bool:
    """Returns whether `paths`, which lie below `root`, are a table to learn from.

    Raises:
        UserError: If they are tables in a format that Lockstep does not read.
    """
    if all_end_with(paths, *_UNSUPPORTED):
        raise UserError(f"{paths[0]} is not in a form that Lockstep reads. Save it as CSV.")
    if all_end_with(paths, *PARQUET_EXTENSIONS):
        return True
    if hints.layout == "columns" or hints.tabular:
        return all_end_with(paths, *_TABLE_EXTENSIONS, ".txt")
    if _hints_rule_out_tables(hints) or not all_end_with(paths, *_TABLE_EXTENSIONS):
        return False
    return not _lists_images(paths[0], Tree(root, hints))


def find_tabular_data(tree: Tree) -> list[str]:
    """Returns a folder's tables if they are its data, and otherwise an empty list."""
    hints = tree.hints
    tables = tree.files_ending(*PARQUET_EXTENSIONS) or tree.files_ending(*DELIMITED_EXTENSIONS)
    if not tables or hints.layout == "columns":
        return tables
    if _hints_rule_out_tables(hints) or _has_arrays_or_records(tree, tables):
        return []
    if hints.tabular:
        return tables
    if _has_text_or_images(tree) or not is_tabular_data(tables, tree.root, hints):
        return []
    return tables


def _hints_rule_out_tables(hints: Hints) -> bool:
    names_another_layout = hints.layout not in (None, "columns") and not hints.is_other_data
    return hints.tabular is False or names_another_layout


def _has_arrays_or_records(tree: Tree, tables: Sequence[str]) -> bool:
    if tree.files_ending(*arrays.EXTENSIONS):
        return True
    return any(foreign.is_record_file(path) for path in set(tree.non_images) - set(tables))


def _has_text_or_images(tree: Tree) -> bool:
    """Returns whether the tree has text other than documents, or has images or annotations."""
    text_files = tree.files_ending(*lines.PLAIN_EXTENSIONS, *lines.JSON_EXTENSIONS)
    return (
        not all(unread_files.is_document(path) for path in text_files)
        or any(has_image_name(path) for path in tree.paths)
        or not all(_LOG_FILE.search(path) for path in tree.files_ending(".json", ".xml"))
    )


def _lists_images(path: str, tree: Tree) -> bool:
    if path.lower().endswith(PARQUET_EXTENSIONS):
        return False
    cells = re.findall(r"""[^\n\t,;|"']+""", read_start(path))
    if any(map(has_image_name, set(" ".join(cells).split()))):
        return True
    # The images' names may lack extensions. The folder is searched only if a header suggests so.
    path_headers = set(map(normalize_header, cells[:_MAX_HEADER_CELLS])) & set(ALL_PATH_HEADERS)
    if not path_headers or not files.is_local(path):
        return False
    return unread_files.names_images(tree, path) or ("image" in path_headers and bool(tree.images))
