"""Pairs images with mask files, which lie beside them or in a parallel folder of masks."""

import collections
import os
import re
from collections.abc import Mapping, Sequence

from data_io.base.errors import BadExample, Faults, UserError
from data_io.base.splits import TEST, TRAIN, distinctive_words, words_of
from data_io.formats import split_lists
from data_io.formats.listing import Item, Listing
from data_io.formats.segmentation import mask_statistics, masks
from data_io.formats.tree import Tree

UNUSED_MASKS = "are masks"  # Why they are left out, when the task wants none.

_MASK_WORD = r"(masks?|labels?|gt|ground_?truths?|seg(mentations?)?|annotations?|ann|trimaps?)"
_MASK_AFFIX = re.compile(rf"[-_. ]{_MASK_WORD}$|^{_MASK_WORD}[-_ ]", re.I)
_IMAGE_AFFIX = re.compile(r"[-_]im(a?ge?)$|^im(a?ge?)[-_]", re.I)
_GENERIC_FOLDER_WORD = re.compile(rf"{_MASK_WORD}|truth|ground|segmentation|class|dir|img", re.I)
_DEFECT_FREE = re.compile(r"good|ok|free|normal|sound|negative|no.?defects?|non.?defective", re.I)
_PHOTO_EXTENSIONS = (".jpg", ".JPG", ".jpeg", ".bmp", ".tif", ".tiff")
_NAMES_TO_TRY = 200
_MASKS_TO_TRY = 8


def find_masks(tree: Tree) -> dict[str, str]:
    """Returns each image's mask. It is empty unless files are named like masks and look like them.

    Raises:
        UserError: If masks are wanted, and an image has two.
    """
    if not any(_is_named_as_mask(tree, path) for path in _sample(tree.images, _NAMES_TO_TRY)):
        return {}
    mask_by_image = _pair_by_name(tree)
    sample = _sample(list(mask_by_image.values()), _MASKS_TO_TRY)
    most_look_like_masks = 2 * sum(map(_looks_like_mask, sample)) > len(sample)
    return mask_by_image if most_look_like_masks else {}


def images_without_masks(tree: Tree) -> list[str]:
    """Takes any masks out of the tree's images, and returns the images that remain."""
    tree.set_aside(find_masks(tree).values())
    return tree.images


def read(tree: Tree, mask_by_image: Mapping[str, str], faults: Faults) -> Listing:
    """Lists the images with their masks, which must already be set aside from `tree.images`."""
    listing = Listing(has_masks=True, hints=tree.hints)
    unmatched_masks = []
    for path in tree.images:
        mask = mask_by_image.get(path)
        is_voc_instance_mask = "/segmentationobject/" in path.lower()
        if is_voc_instance_mask or (not mask and _is_named_as_mask(tree, path)):
            unmatched_masks.append(path)
            continue
        split = tree.split_of(path) or (mask and tree.split_of(mask)) or TRAIN
        listing.items.append(Item(path, tree.relative(path), split, mask=mask or ()))
    listing.leave_out("are masks of no image", unmatched_masks)

    # Pascal VOC has separate lists for segmentation, beside those for detection.
    voc_lists = [path for path in tree.non_images if "/segmentation/" in path.lower()]
    if split_by_list := split_lists.find_split_lists(tree, voc_lists or tree.non_images):
        split_lists.apply_split_lists(tree, listing, split_by_list, faults)
    _handle_images_without_masks(listing, mask_by_image, faults)
    return listing


def no_masks_error(tree: Tree) -> UserError:
    """Returns the error for a task that needs masks, in a folder that has none."""
    return UserError(
        f"{tree.root} has no masks for its images, such as {tree.relative(tree.images[0])}. Put "
        "each beside its image as NAME_mask.png, or in a folder masks/ under the image's name. "
        "Or give COCO polygons, or a table with the columns image and mask."
    )


def _handle_images_without_masks(
    listing: Listing, mask_by_image: Mapping[str, str], faults: Faults
) -> None:
    """Allows no mask only in a folder of defect-free images, or in an unlabelled test split."""
    has_labelled_test = any(item.mask for item in listing.items if item.split == TEST)
    folders_with_masks = {os.path.dirname(image) for image in mask_by_image}

    def is_defect_free(item: Item) -> bool:
        if os.path.dirname(item.path) in folders_with_masks:
            return False
        words = re.split(r"[/_]", os.path.dirname(item.name))
        return any(_DEFECT_FREE.fullmatch(word) for word in words)

    labelled = []
    for item in listing.items:
        if item.mask or is_defect_free(item):
            labelled.append(item)
        elif item.split == TEST and not has_labelled_test:
            listing.unlabelled.append(item)
        else:
            faults.add(item.path, "it has no mask (if it has nothing to mark, give it a blank one)")
    listing.items = labelled


def _sample(paths: Sequence[str], size: int) -> Sequence[str]:
    """Returns at most `size` evenly spaced paths."""
    return paths[:: 1 + len(paths) // size]


def _pair_by_name(tree: Tree) -> dict[str, str]:
    mask_paths = []
    images_by_key = collections.defaultdict(list)
    for path in tree.images:
        if _is_named_as_mask(tree, path):
            mask_paths.append(path)
        else:
            images_by_key[_pairing_key(tree, path)].append(path)

    mask_by_image: dict[str, str] = {}
    for mask in sorted(mask_paths):
        image = _choose_image(tree, mask, images_by_key.get(_pairing_key(tree, mask), []))
        if image is None:
            continue
        first_mask = mask_by_image.setdefault(image, mask)
        if first_mask != mask and tree.hints.masks:
            raise UserError(
                f"{image} has two masks, {first_mask} and {mask}. Keep one, or give a table "
                "with the columns image and mask."
            )
    return mask_by_image


def _choose_image(tree: Tree, mask: str, candidates: Sequence[str]) -> str | None:
    """Returns the only candidate in the mask's split. One in the mask's folder is preferred."""
    if split := tree.split_of(mask):
        candidates = [image for image in candidates if tree.split_of(image) == split]
    beside = [image for image in candidates if os.path.dirname(image) == os.path.dirname(mask)]
    candidates = beside or candidates
    return candidates[0] if len(candidates) == 1 else None


def _is_named_as_mask(tree: Tree, path: str) -> bool:
    """Returns whether a file's name or folder says "mask", or it is a PNG beside a photo."""
    base, extension = os.path.splitext(path)
    if _MASK_AFFIX.search(os.path.basename(base)):
        return True
    if any(_is_mask_folder(folder) for folder in tree.folder_of(path).split("/")):
        return True
    if extension.lower() != ".png":
        return False
    return any(os.path.exists(base + photo_extension) for photo_extension in _PHOTO_EXTENSIONS)


def _is_mask_folder(folder: str) -> bool:
    words = words_of(folder)
    says_mask = any(re.fullmatch(_MASK_WORD, word) for word in ["_".join(words), *words])
    return says_mask and _has_only_generic_words(folder)


def _has_only_generic_words(folder: str) -> bool:
    return all(_GENERIC_FOLDER_WORD.fullmatch(word) for word in distinctive_words(folder))


def _pairing_key(tree: Tree, path: str) -> tuple[str, ...]:
    """Returns a key that is equal for `test/crack/7.png` and `ground_truth/crack/7_mask.png`."""
    *folders, name = tree.relative(path).split("/")
    distinctive = [
        folder for folder in folders if not words_of(folder) or not _has_only_generic_words(folder)
    ]
    stem = _IMAGE_AFFIX.sub("", os.path.splitext(name)[0])
    return *distinctive, _MASK_AFFIX.sub("", stem).lower()


def _looks_like_mask(path: str) -> bool:
    """Returns whether most pixels equal their neighbours, which is not so in a photograph."""
    try:
        is_flat = mask_statistics.is_flat(masks.pixel_values(masks.load_mask(path)))
    except BadExample:
        return False
    return 2 * is_flat.sum() > is_flat.size
