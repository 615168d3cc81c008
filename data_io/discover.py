"""Telling what kind of data a path holds."""

import dataclasses
import glob
import os
import re
import shlex
from collections.abc import Sequence

from data_io.base import grouping
from data_io.base.console import say
from data_io.base.errors import Faults, UserError
from data_io.formats import layouts
from data_io.formats.detection import cvat, labelme, yolo_config
from data_io.formats.image_lists import lists
from data_io.formats.layouts import TITLES, Claims
from data_io.formats.listing import Listing
from data_io.formats.segmentation import mask_files, mask_palettes
from data_io.formats.tree import Tree, has_image_name
from data_io.hints import Hints, Layout
from data_io.inspection.account import Account
from data_io.sources import lines, user_file
from data_io.sources.arrays import layout as arrays
from data_io.sources.source import Source
from data_io.sources.tfrecord import foreign, packed
from data_io.sources.tfrecord.classes import class_files
from data_io.sources.tfrecord.schemas import RecordFields
from data_io.storage import files, remote
from data_io.storage.text_files import read_start
from data_io.tabular import finding, opening

_STRAYS = 10  # So few images beside records or arrays, or the reverse, are not the data.
_IN_PLACE = ("tfrecords", "arrays", "text", "columns")


def discover(
    path: str | os.PathLike[str],
    mapping: RecordFields,
    faults: Faults,
    hints: Hints = Hints(),  # noqa: B008
) -> dict[str, Source] | Listing:
    """Sources for data that can be read in place, or a listing of images that need packing."""
    return understand(os.fspath(path), mapping, faults, hints).found


def understand(path: str, mapping: RecordFields, faults: Faults, hints: Hints) -> Account:
    """It says how, in one line."""
    path = files.absolute(path)
    if hints.layout == "masks":  # Tables and COCO's files have them too.
        hints = dataclasses.replace(hints, layout=None, masks=hints.masks is not False)
    if user_file.names_one(path):
        account = Account(path, "source", "a source of your own", user_file.open_splits(path))
    elif not files.is_folder(path):
        account = _of_files(path, matching(path), mapping, faults, hints)
    elif packed.is_packed(path):
        sources = packed.open_packed(path)[0]
        shards = [shard.path for source in sources.values() for shard in source.shards]
        account = Account(path, "packed", "packed data", dict(sources), used=shards)
    else:
        account = _of_folder(Tree(path, hints), mapping, faults)
    if isinstance(account.found, Listing) and hints.group and not account.found.has_groups:
        _group_by_name(account.found, hints, path)
    say(account.line())
    return account


def understand_frame(frame: object, faults: Faults, hints: Hints) -> Account:
    sources = opening.open_frame(frame, faults, hints)
    say((account := Account("the DataFrame", "columns", TITLES["columns"], sources)).line())
    return account


def _group_by_name(listing: Listing, hints: Hints, path: str) -> None:
    if (rule := hints.group) and (grouping.is_pattern(rule) or not hints.is_other_data):
        pattern = grouping.require_pattern(rule, [], path)
        listing.items = [
            item._replace(group=grouping.found_in(item.name, pattern, not hints.is_other_data))
            for item in listing.items
        ]


def matching(path: str) -> list[str]:
    """The file itself if it exists, whatever characters it has; else the files of a glob."""
    if files.exists(path):
        return [path]
    # The longest leading part that exists is taken literally.
    literal = os.path.dirname(path)
    while files.is_local(path) and not os.path.isdir(literal):
        literal = os.path.dirname(literal)
    if files.is_local(path):
        found = glob.glob(glob.escape(literal) + path[len(literal) :], recursive=True)
    else:
        found = remote.glob(path)
    if found := sorted(match for match in found if not files.is_folder(match)):
        return found
    problem = "matches no file" if re.search(r"[*?]", path) else "does not exist"
    raise UserError(f"{path} {problem}. Check the path.")


def common_folder(paths: list[str]) -> str:
    # Not os.path.commonpath, which would turn ram:// into ram:/.
    folder = os.path.dirname(paths[0])
    while not all(path.startswith(os.path.join(folder, "")) for path in paths):
        folder = os.path.dirname(folder)
    return folder


def _of_files(
    path: str, paths: list[str], mapping: RecordFields, faults: Faults, hints: Hints
) -> Account:
    """The user has chosen these, so whatever else lies beside them needs no explaining."""
    root, layout = common_folder(paths), _layout_of_files(paths)
    if finding.are_columns(paths, root, hints):
        layout = "columns"
    elif hints.layout and not hints.is_other_data and {hints.layout, layout} <= {"table", "text"}:
        layout = hints.layout
    hints = _hints_for(path, hints, [layout])
    if layout in _IN_PLACE:
        return _in_place(path, root, layout, paths, mapping, faults, hints)
    is_apart = os.path.basename(root).lower() == "annotations"  # Then the images are beside it.
    tree = Tree(os.path.dirname(root) if is_apart and not _has_images(root) else root, hints)
    if layout == "voc":
        raise UserError(
            f"{path}: Pascal VOC annotations are read by the folder. Pass {shlex.quote(tree.root)}."
        )
    listing = layouts.read(tree, layout, paths, faults)
    return Account(path, layout, TITLES[layout], _with_legend(tree, listing))


def _with_legend(tree: Tree, listing: Listing) -> Listing:
    if listing.has_masks and not listing.legend:
        mask_palettes.complete(tree, listing)
    return listing


def _has_images(folder: str) -> bool:
    return any(map(has_image_name, Tree(folder).paths))


def _layout_of_files(paths: Sequence[str]) -> Layout:
    def all_end(*extensions: str) -> bool:
        return all(path.lower().endswith(extensions) for path in paths)

    if all_end(*arrays.EXTENSIONS):
        return "arrays"
    if all_end(*lists.EXTENSIONS) or all(map(lists.names_images, paths)):
        return "table"
    if all_end(*lines.PLAIN, *lines.JSON):
        return "text"
    if all_end(".json"):
        if read_start(paths[0]).lstrip().startswith("["):
            return "table"
        return "labelme" if labelme.is_labelme(paths[0]) else "coco"
    if all_end(".xml"):
        return "cvat" if cvat.is_cvat(paths[0]) else "voc"
    return "yolo" if paths[0].lower().endswith(yolo_config.EXTENSIONS) else "tfrecords"


def _hints_for(path: str, hints: Hints, fitting: Sequence[Layout]) -> Hints:
    if hints.layout is None or hints.layout in fitting:
        return hints
    if hints.is_other_data:
        return dataclasses.replace(hints, layout=None)
    others = f" It fits --layout={' or '.join(fitting)}." if fitting else ""
    raise UserError(
        f"--layout is {hints.layout}, and {path} does not hold {TITLES[hints.layout]}.{others}"
    )


def _of_folder(tree: Tree, mapping: RecordFields, faults: Faults) -> Account:
    root = tree.root
    if tables := finding.in_folder(tree):
        account = _in_place(root, root, "columns", tables, mapping, faults, tree.hints)
        return dataclasses.replace(account, tree=tree)
    masks = (
        mask_files.pairs(tree) if files.is_local(root) and not tree.hints.takes_first_layout else {}
    )
    tree.set_aside(masks.values())
    found = _claims(tree)
    if tree.hints.masks is not False and any(map(lists.has_masks, found.get("table", ()))):
        tree, masks = Tree(root, dataclasses.replace(tree.hints, layout="table")), {}
    elif masks and (tree.hints.masks or (tree.hints.masks is None and not found)):
        listing = _with_legend(tree, layouts.read_masks(tree, masks, faults))
        return Account(root, "masks", TITLES["masks"], listing, tree)
    elif tree.hints.masks and tree.images and not found.keys() & {"coco", *_IN_PLACE}:
        raise mask_files.none_found(tree)
    spare: list[Layout] = ["folders"] if files.is_local(root) and tree.images else []
    tree.hints = hints = _hints_for(root, tree.hints, list(dict.fromkeys([*found, *spare])))
    if hints.layout is None:
        found = _without_strays(tree, found)
        if not found and not spare:
            _refuse_as_empty(tree)
    layout = hints.layout or next(iter(found), "folders")
    if layout not in _IN_PLACE:
        layout, listing = layouts.read_folder(tree, found, faults)
        listing.leave_out(mask_files.ROLE, masks.values())
        return Account(root, layout, TITLES[layout], _with_legend(tree, listing), tree)
    if len(found) > 1 and not hints.is_settled:
        raise layouts.two_fit(tree, found)
    account = _in_place(root, root, layout, found[layout], mapping, faults, hints)
    return dataclasses.replace(account, tree=tree)


def _claims(tree: Tree) -> Claims:
    texts = set(tree.ending(".xml", ".txt", ".json", *lists.EXTENSIONS))
    found: Claims = {
        "tfrecords": [x for x in tree.others if x not in texts and foreign.is_record_file(x)]
    }
    if files.is_local(tree.root):
        found["arrays"] = tree.ending(*arrays.EXTENSIONS)
        found |= layouts.claims(tree)
        if not tree.images or tree.hints.layout == "text":
            found["text"] = tree.ending(*lines.JSON) or tree.ending(*lines.PLAIN)
    return {layout: paths for layout, paths in found.items() if paths}


def _without_strays(tree: Tree, found: Claims) -> Claims:
    """A stray array or text among other data does not make it array or text data."""
    images, found = len(tree.paths) - len(tree.others), dict(found)
    if len(found) > 1:
        found.pop("text", None)
    if "tfrecords" in found or images >= _STRAYS + len(found.get("arrays", ())):
        found.pop("arrays", None)
    if (records := found.get("tfrecords")) and images >= _STRAYS + len(records):
        if tree.hints.takes_first_layout:
            del found["tfrecords"]
        elif len(found) == 1:
            found["folders"] = tree.images
    elif (
        records and not tree.images
    ):  # Annotations that were made into records, without their images.
        return {"tfrecords": records}
    return found


def _refuse_as_empty(tree: Tree) -> None:
    if not files.is_local(tree.root):
        raise UserError(
            f"{tree.root} holds no TFRecords. Run `lockstep pack` on a local copy first."
        )
    elsewhere = " If a table here names images elsewhere, give their folder with --images."
    raise UserError(
        f"{tree.root} holds no images, TFRecords, arrays, tables or text. Point at a folder with a "
        "subfolder of images for each class, or at other data that docs/data.md lists."
        + elsewhere
        * bool(tree.ending(*lists.EXTENSIONS))
    )


def _in_place(
    path: str,
    root: str,
    layout: Layout,
    paths: list[str],
    mapping: RecordFields,
    faults: Faults,
    hints: Hints,
) -> Account:
    sources: dict[str, Source]
    beside = []
    if layout == "tfrecords":
        pattern = None if path == root else path
        sources = dict(foreign.open_records(root, paths, mapping, faults, hints, pattern))
        beside = class_files.beside(root, paths)
    elif layout == "arrays":
        sources = dict(arrays.open_arrays(root, paths, hints.infers_splits))
        beside = [x for x in [os.path.join(root, arrays.CLASSES)] if files.exists(x)]
    elif layout == "columns":
        sources, paths = opening.open_files(root, paths, faults, hints)
    else:
        sources = lines.open_lines(root, paths, faults)
    return Account(path, layout, TITLES[layout], sources, None, paths, beside)
