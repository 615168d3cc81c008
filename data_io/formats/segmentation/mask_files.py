"""Masks as files: beside their images, or at the same places in a folder of masks."""

import collections
import contextlib
import os
import re
from collections.abc import Mapping

from data_io.base.errors import BadExample, Faults, UserError
from data_io.base.splits import TEST, TRAIN, telling_words, words_of
from data_io.formats import split_lists
from data_io.formats.listing import Item, Listing
from data_io.formats.segmentation import mask_palettes, masks
from data_io.formats.tree import Tree

ROLE = "are masks"
_WORD = r"(masks?|labels?|gt|ground_?truths?|seg(mentations?)?|annotations?|ann|trimaps?)"
_SUFFIX = re.compile(rf"[-_. ]{_WORD}$|^{_WORD}[-_ ]", re.I)
_FOLDER = re.compile(rf"{_WORD}|truth|ground|segmentation|class|dir|img", re.I)
_SOUND = re.compile(r"good|ok|free|normal|sound|negative|no.?defects?|non.?defective", re.I)
_FILES_TO_TRY, _MASKS_TO_TRY = 200, 8


def pairs(tree: Tree) -> dict[str, str]:
    """Each image's mask. Empty unless files are named as masks are, and look it."""
    if not any(
        _is_named_as_one(tree, x) for x in tree.images[:: 1 + len(tree.images) // _FILES_TO_TRY]
    ):
        return {}
    named = {path for path in tree.images if _is_named_as_one(tree, path)}
    by_place = collections.defaultdict(list)
    for path in (path for path in tree.images if path not in named):
        by_place[_place(tree, path)].append(path)
    found: dict[str, str] = {}
    for mask in sorted(named):
        split, alike = tree.split_of(mask), by_place.get(_place(tree, mask), [])
        alike = [x for x in alike if split in (None, tree.split_of(x))]
        beside = [x for x in alike if os.path.dirname(x) == os.path.dirname(mask)]
        is_second = len(own := beside or alike) == 1 and found.setdefault(own[0], mask) != mask
        if is_second and tree.hints.masks:
            raise UserError(
                f"{own[0]} has two masks, {found[own[0]]} and {mask}. Keep one, or give a table "
                "with the columns image and mask."
            )
    tried = list(found.values())[:: 1 + len(found) // _MASKS_TO_TRY]
    return found if tried and 2 * sum(map(_looks_like_one, tried)) > len(tried) else {}


def without_masks(tree: Tree) -> list[str]:
    """The images to predict on."""
    tree.set_aside(pairs(tree).values())
    return tree.images


def _is_named_as_one(tree: Tree, path: str) -> bool:
    stem, extension = os.path.splitext(path)
    if _SUFFIX.search(os.path.basename(stem)) or any(
        map(_holds_masks, tree.folder_of(path).split("/"))
    ):
        return True
    photos = (stem + other for other in (".jpg", ".JPG", ".jpeg", ".bmp", ".tif", ".tiff"))
    return extension.lower() == ".png" and any(map(os.path.exists, photos))


def _holds_masks(folder: str) -> bool:
    words = words_of(folder)
    is_named = re.fullmatch(_WORD, "_".join(words)) or any(re.fullmatch(_WORD, x) for x in words)
    return bool(is_named) and all(map(_FOLDER.fullmatch, telling_words(folder)))


def _place(tree: Tree, path: str) -> tuple[str, ...]:
    """The same for `test/crack/7.png` and `ground_truth/crack/7_mask.png`."""
    *folders, name = tree.relative(path).split("/")
    telling = (
        x for x in folders if not words_of(x) or not all(map(_FOLDER.fullmatch, telling_words(x)))
    )
    stem = re.sub(r"[-_]im(a?ge?)$|^im(a?ge?)[-_]", "", os.path.splitext(name)[0], flags=re.I)
    return *telling, _SUFFIX.sub("", stem).lower()


def _looks_like_one(path: str) -> bool:
    with contextlib.suppress(BadExample):
        flat = mask_palettes.is_flat(masks.values_in(masks.load(path)))
        return 2 * flat.sum() > flat.size
    return False


def read(tree: Tree, found: Mapping[str, str], faults: Faults) -> Listing:
    """`tree.images` no longer has the masks."""
    spare = {x for x in tree.images if x not in found and _is_named_as_one(tree, x)}
    objects = {x for x in tree.images if "/segmentationobject/" in x.lower()}  # VOC's instances.
    listing = Listing([], [], has_masks=True, hints=tree.hints)
    listing.leave_out("are masks of no image", spare | objects)
    for path in (path for path in tree.images if path not in spare and path not in objects):
        split = tree.split_of(path) or (path in found and tree.split_of(found[path])) or TRAIN
        listing.items.append(Item(path, tree.relative(path), split, mask=found.get(path, ())))
    texts = [x for x in tree.others if "/segmentation/" in x.lower()] or tree.others
    if lists := split_lists.among(tree, texts):
        split_lists.apply(tree, listing, lists, faults)
    has_test = any(item.mask for item in listing.items if item.split == TEST)
    with_masks, items = set(map(os.path.dirname, found)), listing.items
    listing.items = []
    for item in items:
        is_sound = any(map(_SOUND.fullmatch, re.split(r"[/_]", os.path.dirname(item.name))))
        if item.mask or (is_sound and os.path.dirname(item.path) not in with_masks):
            listing.items.append(item)
        elif item.split == TEST and not has_test:
            listing.unlabelled.append(item)
        else:
            faults.add(item.path, "it has no mask (if it has nothing to mark, give it a blank one)")
    return listing


def none_found(tree: Tree) -> UserError:
    return UserError(
        f"{tree.root} has no masks for its images, such as {tree.relative(tree.images[0])}. Put "
        "each beside its image as NAME_mask.png, or in a folder masks/ under the image's name. "
        "Or give COCO polygons, or a table with the columns image and mask."
    )
