"""Detects what kind of data a path holds, and opens it with the right reader."""

import dataclasses
import glob
import os
import re
import shlex
from collections.abc import Sequence

from data_io.base import grouping
from data_io.base.console import say
from data_io.base.errors import Faults, UserError
from data_io.formats import image_folder, layouts
from data_io.formats.detection import cvat, labelme, yolo_config
from data_io.formats.image_lists import lists
from data_io.formats.layouts import TITLES, FilesByLayout
from data_io.formats.listing import Listing
from data_io.formats.segmentation import mask_files, mask_palettes, run_lengths
from data_io.formats.tree import Tree, all_end_with, has_image_name
from data_io.hints import Hints, Layout
from data_io.inspection.account import Account
from data_io.packing import documents
from data_io.sources import lines, user_file
from data_io.sources.arrays import layout as arrays
from data_io.sources.source import Source
from data_io.sources.tfrecord import foreign, packed
from data_io.sources.tfrecord.classes import class_files
from data_io.sources.tfrecord.schemas import RecordFields
from data_io.storage import files, remote
from data_io.storage.text_files import read_start, using_encoding
from data_io.tabular import finding, lakes, opening

# Images count as the data only if they outnumber the record or array files by this many.
_MIN_IMAGE_SURPLUS = 10
# These are opened as sources. Every other layout is loose images, which must be packed first.
_SOURCE_LAYOUTS = ("tfrecords", "arrays", "text", "columns")
_TEXT_EXTENSIONS = (*lines.PLAIN_EXTENSIONS, *lines.JSON_EXTENSIONS)


def discover(
    path: str | os.PathLike[str],
    record_fields: RecordFields,
    faults: Faults,
    hints: Hints = Hints(),  # noqa: B008
) -> dict[str, Source] | Listing:
    """Returns a source for each split, or a listing of loose images that need packing.

    The arguments and errors are those of `open_path`.
    """
    return open_path(os.fspath(path), record_fields, faults, hints).contents


def open_path(path: str, record_fields: RecordFields, faults: Faults, hints: Hints) -> Account:
    """Detects the layout of some data, and reads it. Prints and returns an account of how.

    `path` is a folder, a file, a glob, or a source in the user's own Python file.

    Raises:
        UserError: If the data is missing, damaged, ambiguous or in no known layout.
    """
    path = files.absolute(path)
    if hints.layout == "masks":  # Tables and COCO files can hold masks too.
        hints = dataclasses.replace(hints, layout=None, masks=hints.masks is not False)

    with using_encoding(hints.encoding):
        if user_file.is_source_file(path):
            account = Account(path, "source", "a source of your own", user_file.open_splits(path))
        elif not files.is_folder(path):
            account = _open_files(path, matching_files(path), record_fields, faults, hints)
        elif packed.is_packed(path):
            account = _open_packed(path)
        else:
            account = _open_folder(Tree(path, hints), record_fields, faults)

    if isinstance(account.contents, Listing) and not account.contents.has_groups:
        _group_by_file_name(account.contents, hints, path)
    say(account.notice())
    return account


def open_dataframe(frame: object, faults: Faults, hints: Hints) -> Account:
    """Does what `open_path` does, for a pandas or Polars DataFrame or an Arrow table."""
    sources = opening.open_frame(frame, faults, hints)
    account = Account("the DataFrame", "columns", TITLES["columns"], sources)
    say(account.notice())
    return account


def matching_files(path: str) -> list[str]:
    """Returns `path` itself if it exists, whatever characters it has, or else a glob's files.

    Raises:
        UserError: If no file matches.
    """
    if files.exists(path):
        return [path]
    matches = _local_glob(path) if files.is_local(path) else remote.client(path).glob(path)
    paths = sorted(match for match in matches if not files.is_folder(match))
    if not paths:
        problem = "matches no file" if re.search(r"[*?]", path) else "does not exist"
        raise UserError(f"{path} {problem}. Check the path.")
    return paths


def _local_glob(pattern: str) -> list[str]:
    """Expands a glob. The longest leading part that exists as a folder is taken literally."""
    literal = os.path.dirname(pattern)
    while not os.path.isdir(literal):
        literal = os.path.dirname(literal)
    return glob.glob(glob.escape(literal) + pattern[len(literal) :], recursive=True)


def common_folder(paths: list[str]) -> str:
    """Returns the deepest folder that holds all of `paths`."""
    # os.path.commonpath would turn ram:// into ram:/.
    folder = os.path.dirname(paths[0])
    while not all(path.startswith(os.path.join(folder, "")) for path in paths):
        folder = os.path.dirname(folder)
    return folder


def _group_by_file_name(listing: Listing, hints: Hints, path: str) -> None:
    """Gives each item the group that the `--group` pattern finds in its name."""
    if not hints.group:
        return
    if hints.is_other_data and not grouping.is_pattern(hints.group):
        return  # It names a column of the training data.
    pattern = grouping.require_pattern(hints.group, [], path)
    must_match = not hints.is_other_data
    listing.items = [
        item._replace(group=grouping.group_in_name(item.name, pattern, must_match))
        for item in listing.items
    ]


def _open_packed(path: str) -> Account:
    sources = packed.open_packed(path)[0]
    shards = [shard.path for source in sources.values() for shard in source.shards]
    return Account(path, "packed", "packed data", dict(sources), used=shards)


def _open_files(
    path: str, paths: list[str], record_fields: RecordFields, faults: Faults, hints: Hints
) -> Account:
    """Opens files that the user chose. Other files beside them need no explaining."""
    root = common_folder(paths)
    run_lengths.refuse_joined_columns(paths[:1], hints)
    layout = _layout_of_files(paths)
    if hints.documents and all_end_with(paths, *_TEXT_EXTENSIONS):
        layout = "text"
    elif finding.is_tabular_data(paths, root, hints):
        layout = "columns"
    elif hints.layout and not hints.is_other_data and {hints.layout, layout} <= {"table", "text"}:
        layout = hints.layout  # The same file can be read as either.
    hints = _check_layout_hint(path, hints, [layout])
    if layout in _SOURCE_LAYOUTS:
        return _open_sources(path, root, layout, paths, record_fields, faults, hints)

    if os.path.basename(root).lower() == "annotations" and not _has_images(root):
        root = os.path.dirname(root)  # The images are in a folder beside the annotations.
    tree = Tree(root, hints)
    if layout == "voc":
        raise UserError(
            f"{path}: Pascal VOC annotations are read by the folder. Pass {shlex.quote(tree.root)}."
        )
    listing = layouts.read_layout(tree, layout, paths, faults)
    _add_mask_palette(tree, listing)
    return Account(path, layout, TITLES[layout], listing)


def _add_mask_palette(tree: Tree, listing: Listing) -> None:
    if listing.has_masks and not listing.mask_palette:
        mask_palettes.add_palette(tree, listing)


def _has_images(folder: str) -> bool:
    return any(has_image_name(path) for path in Tree(folder).paths)


def _layout_of_files(paths: Sequence[str]) -> Layout:
    first = paths[0]
    if all_end_with(paths, *arrays.EXTENSIONS):
        return "arrays"
    if all_end_with(paths, *lists.EXTENSIONS) or all(map(lists.is_text_list_of_images, paths)):
        return "table"
    if all_end_with(paths, *_TEXT_EXTENSIONS):
        return "text"
    if all_end_with(paths, ".json"):
        if read_start(first).lstrip().startswith("["):
            return "table"
        return "labelme" if labelme.is_labelme(first) else "coco"
    if all_end_with(paths, ".xml"):
        return "cvat" if cvat.is_cvat(first) else "voc"
    if first.lower().endswith(yolo_config.EXTENSIONS):
        return "yolo"
    return "tfrecords"


def _check_layout_hint(path: str, hints: Hints, fitting: Sequence[Layout]) -> Hints:
    """Refuses a `--layout` that does not fit, or drops it if it was meant for the training data."""
    if hints.layout is None or hints.layout in fitting:
        return hints
    if hints.is_other_data:
        return dataclasses.replace(hints, layout=None)
    message = f"--layout is {hints.layout}, and {path} does not hold {TITLES[hints.layout]}."
    if fitting:
        message += f" It fits --layout={' or '.join(fitting)}."
    raise UserError(message)


def _open_folder(tree: Tree, record_fields: RecordFields, faults: Faults) -> Account:
    """Opens a whole folder, in which every file must be used or explained."""
    root = tree.root
    if tree.hints.documents and (texts := tree.files_ending(*_TEXT_EXTENSIONS)):
        account = _open_sources(root, root, "text", texts, record_fields, faults, tree.hints)
        return dataclasses.replace(account, tree=tree)
    if tables := finding.find_tabular_data(tree):
        account = _open_sources(root, root, "columns", tables, record_fields, faults, tree.hints)
        return dataclasses.replace(account, tree=tree)

    run_lengths.refuse_joined_columns(tree.non_images, tree.hints)
    mask_by_image = _set_masks_aside(tree)
    candidates = _find_candidate_layouts(tree)
    wants_masks = tree.hints.masks  # None leaves it to the data.
    if wants_masks is not False and any(map(lists.has_mask_column, candidates.get("table", ()))):
        # The table pairs images with masks itself, so it needs a tree that still has the masks.
        tree = Tree(root, dataclasses.replace(tree.hints, layout="table"))
        mask_by_image = {}
    elif mask_by_image and (wants_masks or (wants_masks is None and not candidates)):
        listing = image_folder.read_with_mask_files(tree, mask_by_image, faults)
        _add_mask_palette(tree, listing)
        return Account(root, "masks", TITLES["masks"], listing, tree)
    elif wants_masks and tree.images and not _may_hold_masks(tree, candidates):
        raise mask_files.no_masks_error(tree)

    fitting = list(candidates)
    if files.is_local(root) and tree.images:
        fitting.append("folders")
    tree.hints = _check_layout_hint(root, tree.hints, fitting)
    if tree.hints.layout is None:
        candidates = _drop_incidental_layouts(tree, candidates)
        if not candidates and "folders" not in fitting:
            raise _no_data_error(tree)

    layout = tree.hints.layout or next(iter(candidates), "folders")
    if layout not in _SOURCE_LAYOUTS:
        layout, listing = image_folder.read_image_folder(tree, candidates, faults)
        listing.leave_out(mask_files.UNUSED_MASKS, mask_by_image.values())
        _add_mask_palette(tree, listing)
        return Account(root, layout, TITLES[layout], listing, tree)
    if len(candidates) > 1 and not tree.hints.is_settled:
        raise layouts.several_layouts_error(tree, candidates)
    paths = candidates[layout]
    account = _open_sources(root, root, layout, paths, record_fields, faults, tree.hints)
    return dataclasses.replace(account, tree=tree)


def _may_hold_masks(tree: Tree, candidates: FilesByLayout) -> bool:
    has_run_lengths = run_lengths.find_tables(tree, candidates.get("table", ()))
    return bool(has_run_lengths or candidates.keys() & {"coco", *_SOURCE_LAYOUTS})


def _set_masks_aside(tree: Tree) -> dict[str, str]:
    """Takes mask files out of the tree's images, and returns each image's mask."""
    # Class folders fit any images, so the search for a first layout never gets as far as masks.
    if tree.hints.takes_first_layout or not files.is_local(tree.root):
        return {}
    return mask_files.set_masks_aside(tree)


def _find_candidate_layouts(tree: Tree) -> FilesByLayout:
    """Returns every layout that fits some files in the tree, in order of precedence."""
    text_files = set(tree.files_ending(".xml", ".txt", ".json", *lists.EXTENSIONS))
    records = [
        path for path in tree.non_images if path not in text_files and foreign.is_record_file(path)
    ]
    candidates: FilesByLayout = {"tfrecords": records}
    candidates["arrays"] = tree.files_ending(*arrays.EXTENSIONS)
    if files.is_local(tree.root):
        candidates |= layouts.find_image_layouts(tree)
    if not tree.images or tree.hints.layout == "text":
        candidates["text"] = tree.files_ending(*lines.JSON_EXTENSIONS) or tree.files_ending(
            *lines.PLAIN_EXTENSIONS
        )
    return {layout: paths for layout, paths in candidates.items() if paths}


def _drop_incidental_layouts(tree: Tree, candidates: FilesByLayout) -> FilesByLayout:
    """Drops layouts that fit only by accident, such as a few arrays or notes among images."""
    candidates = dict(candidates)
    image_count = len(tree.paths) - len(tree.non_images)
    records = candidates.get("tfrecords", [])

    def is_outnumbered(paths: Sequence[str]) -> bool:
        return image_count >= _MIN_IMAGE_SURPLUS + len(paths)

    if len(candidates) > 1:
        candidates.pop("text", None)
    if records or is_outnumbered(candidates.get("arrays", ())):
        candidates.pop("arrays", None)
    if records and is_outnumbered(records):
        if tree.hints.takes_first_layout:
            del candidates["tfrecords"]  # The images come first.
        elif len(candidates) == 1:
            candidates["folders"] = tree.images  # The user must choose between the two.
    elif records and not tree.images:
        return {"tfrecords": records}  # Any annotations are what the records were made from.
    return candidates


def _no_data_error(tree: Tree) -> UserError:
    if not files.is_local(tree.root):
        return UserError(
            f"{tree.root} holds no TFRecords, arrays, tables or text. For loose images, run "
            "`lockstep pack` on a local copy first."
        )
    message = (
        f"{tree.root} holds no images, TFRecords, arrays, tables or text. Point at a folder with a "
        "subfolder of images for each class, or at other data that docs/data.md lists."
    )
    if tree.files_ending(*lists.EXTENSIONS):
        message += " If a table here names images elsewhere, give their folder with --images."
    return UserError(message)


def _open_sources(
    path: str,
    root: str,
    layout: Layout,
    paths: list[str],
    record_fields: RecordFields,
    faults: Faults,
    hints: Hints,
) -> Account:
    """Opens `paths`, which lie below `root`, in one of the layouts that need no packing."""
    sources: dict[str, Source]
    title = TITLES[layout]
    class_lists = []
    if layout == "tfrecords":
        pattern = None if path == root else path
        sources = dict(foreign.open_records(root, paths, record_fields, faults, hints, pattern))
        class_lists = class_files.find_metadata_files(root, paths)
    elif layout == "arrays":
        sources = dict(arrays.open_arrays(root, paths, hints.infers_splits))
        class_list = os.path.join(root, arrays.CLASSES_FILE)
        if files.exists(class_list):
            class_lists = [class_list]
    elif layout == "columns":
        sources, paths = opening.open_files(root, lakes.current_files(root, paths), faults, hints)
    elif hints.documents:
        title = "documents of text"
        sources = documents.open_documents(root, paths, faults, hints.encoding)
    else:
        sources = lines.open_lines(root, paths, faults)
    return Account(path, layout, title, sources, used=paths, described_by=class_lists)
