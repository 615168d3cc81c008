"""Whether files are a table to learn from, and not a list of images or a note on other data."""

import re
from collections.abc import Sequence

from data_io.base.errors import UserError
from data_io.formats import unread_files
from data_io.formats.image_lists.sheets import folded
from data_io.formats.image_lists.table import PATH_HEADERS
from data_io.formats.tree import Tree, has_image_name
from data_io.hints import Hints
from data_io.sources import lines
from data_io.sources.arrays import layout as arrays
from data_io.sources.tfrecord import foreign
from data_io.storage import files
from data_io.storage.text_files import read_start
from data_io.tabular.parts import PARQUET, SHEETS

_OTHER_FORMS = (".xlsx", ".xls", ".ods", ".feather", ".pkl", ".csv.gz", ".csv.zip", ".tsv.gz")


def are_columns(paths: Sequence[str], root: str, hints: Hints) -> bool:
    """Of files that the user has named."""

    def all_end(*extensions: str) -> bool:
        return all(path.lower().endswith(extensions) for path in paths)

    if all_end(*_OTHER_FORMS):
        raise UserError(f"{paths[0]} is not in a form that Lockstep reads. Save it as CSV.")
    if all_end(*PARQUET) or hints.layout == "columns" or hints.tabular:
        return all_end(*PARQUET, *SHEETS, ".txt")
    is_open = hints.tabular is None and (hints.layout is None or hints.is_other_data)
    return is_open and all_end(*SHEETS, *PARQUET) and not _lists_images(paths[0], Tree(root, hints))


def in_folder(tree: Tree) -> list[str]:
    """Its tables, if they are its data."""
    tables, hints = tree.ending(*PARQUET) or tree.ending(*SHEETS), tree.hints
    if not tables or hints.layout == "columns":
        return tables
    if hints.tabular is False or (hints.layout and not hints.is_other_data):
        return []
    others = set(tree.others) - set(tables)
    if tree.ending(*arrays.EXTENSIONS) or any(map(foreign.is_record_file, others)):
        return []
    if hints.tabular:
        return tables
    texts = (x for x in tree.ending(*lines.PLAIN, *lines.JSON) if not unread_files.is_document(x))
    has_more = any(texts) or any(map(has_image_name, tree.paths)) or tree.ending(".json", ".xml")
    return tables if not has_more and are_columns(tables, tree.root, hints) else []


def _lists_images(path: str, tree: Tree) -> bool:
    if path.lower().endswith(PARQUET):
        return False
    cells = re.findall(r"""[^\n\t,;|"']+""", read_start(path))
    if any(has_image_name(word) for cell in cells for word in (cell.strip(), *cell.split())):
        return True
    # The images' names may lack extensions. Only then is the folder searched.
    named = {name for names in PATH_HEADERS for name in names} & set(map(folded, cells))
    if not named or not files.is_local(path):
        return False
    return unread_files.names_images(tree, path) or ("image" in named and bool(tree.images))
