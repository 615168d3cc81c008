"""Pairs images with mask files, which lie beside them or in a parallel folder of masks."""

import collections
import dataclasses
import os
import random
import re
from collections.abc import Mapping, Sequence

from data_io.base.errors import BadExample, Faults, UserError, abridged
from data_io.base.splits import TEST, TRAIN, distinctive_words, words_of
from data_io.formats import split_lists
from data_io.formats.listing import Item, Listing
from data_io.formats.segmentation import cityscapes, masks
from data_io.formats.tree import Tree, stem_of
from data_io.hints import refuse_ambiguity

UNUSED_MASKS = "are masks"  # Why they are left out, when the task wants none.

_MASK_WORD = (
    r"(masks?|labels?|gt|ground_?truths?|seg(mentations?)?|annotations?|ann|trimaps?"
    r"|(train|val|test)?annot)"
)
_MASK_AFFIX = re.compile(rf"[-_. ]{_MASK_WORD}$|^{_MASK_WORD}[-_ ]", re.I)
_IMAGE_AFFIX = re.compile(r"[-_]im(a?ge?)$|^im(a?ge?)[-_]", re.I)
_GENERIC_FOLDER_WORD = re.compile(rf"{_MASK_WORD}|truth|ground|segmentation|class|dir|img", re.I)
_DEFECT_FREE = re.compile(r"good|ok|free|normal|sound|negative|no.?defects?|non.?defective", re.I)
_PHOTO_EXTENSIONS = (".jpg", ".JPG", ".jpeg", ".bmp", ".tif", ".tiff")
_COPY_NUMBER = re.compile(r"[-_ ]?\(?\d+\)?(?=\.\w+$)")
_LAST_WORD = re.compile(r"[-_. ][^\W\d_]+$")
_COMBINE = "Give each image one mask file, with a different value for each class"
_HOW_TO_PAIR = (
    "Rename them as images/NAME.jpg and masks/NAME.png, or pair them in a table with the columns "
    "image and mask. If an image has a file for each class or object, combine those into one mask"
)
_NAMES_TO_TRY = 200
_MASKS_TO_TRY = 8
_PAIRS_TO_TRY = 3
_PHOTO_ROUGHNESS = 0.2  # Even a scan on a black ground has more, and five times a mask's.


def set_masks_aside(tree: Tree) -> dict[str, str]:
    """Takes masks out of the tree's images, and returns the mask of each image.

    There are none unless files are named like masks and look like them.

    Raises:
        UserError: If masks may be wanted, and an image has two.
    """
    if not any(_is_named_as_mask(tree, path) for path in _sample(tree.images, _NAMES_TO_TRY)):
        return {}
    mask_by_image = cityscapes.pair_images(tree.images) or _pair_by_name(tree)
    if not _look_like_masks(list(mask_by_image.values())):
        return {}
    tree.set_aside(mask_by_image.values())
    second_masks = _find_second_masks(tree, mask_by_image)
    if second_masks and tree.hints.masks is not False:
        second, image = next(iter(second_masks.items()))
        refuse_ambiguity(f"{image} has two masks, {mask_by_image[image]} and {second}", _COMBINE)
    tree.set_aside(second_masks)
    return mask_by_image


def images_without_masks(tree: Tree) -> list[str]:
    """Takes any masks out of the tree's images, and returns the images that remain."""
    tree.hints = dataclasses.replace(tree.hints, masks=False)
    set_masks_aside(tree)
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
    listing.leave_out("are masks of no image, or of another kind", unmatched_masks)

    # Pascal VOC has separate lists for segmentation, beside those for detection.
    voc_lists = [path for path in tree.non_images if "/segmentation/" in path.lower()]
    if split_by_list := split_lists.find_split_lists(tree, voc_lists or tree.non_images):
        split_lists.apply_split_lists(tree, listing, split_by_list, faults)
    _handle_images_without_masks(listing, mask_by_image, faults)
    return listing


def find_unpaired_masks(tree: Tree) -> list[str]:
    """Returns the files that are named like masks, if they look like them too."""
    paths = [path for path in tree.images if _is_named_as_mask(tree, path)]
    return paths if _look_like_masks(paths) else []


def find_mask_and_image(tree: Tree) -> tuple[str, str] | None:
    """Returns a mask and its image, if most files pair up by name and the pairs look like those."""
    paths_by_name = collections.defaultdict(list)
    for path in tree.images:
        paths_by_name[_LAST_WORD.sub("", stem_of(path))].append(path)
    names = [name for name, paths in paths_by_name.items() if len(paths) > 1]
    if 2 * len(names) <= len(paths_by_name):
        return None
    pairs = []
    sample = _sample(names, _PAIRS_TO_TRY)
    for name in sample:
        roughness = {path: _roughness(path) for path in _sample(paths_by_name[name], 3)}
        mask, *_, image = sorted(roughness, key=roughness.__getitem__)
        if roughness[image] > max(_PHOTO_ROUGHNESS, roughness[mask] / _PHOTO_ROUGHNESS):
            pairs.append((mask, image))
    return pairs[0] if 2 * len(pairs) > len(sample) else None


def explain_pair(tree: Tree, mask: str, image: str) -> tuple[str, str]:
    """Returns the problem and its fix, for a mask that only looks as if it belongs to an image."""
    return (
        f"In {tree.root}, {tree.relative(mask)} looks like the mask of {tree.relative(image)}, "
        "and their names do not say so",
        _HOW_TO_PAIR,
    )


def no_masks_error(tree: Tree) -> UserError:
    """Returns the error for a folder in which no image has a mask."""
    if pair := find_mask_and_image(tree):
        return UserError(". ".join(explain_pair(tree, *pair)) + ".")
    if unpaired := find_unpaired_masks(tree):
        return UserError(
            f"{tree.root} has masks, such as {abridged(map(tree.relative, _sample(unpaired, 3)))}, "
            f"whose folders and names match those of no image. {_HOW_TO_PAIR}."
        )
    others = f", nor any in {abridged(map(tree.relative, tree.non_images), 3)}"
    return UserError(
        f"{tree.root} has no masks for its images, such as {tree.relative(tree.images[0])}"
        f"{others if tree.non_images else ''}. Put each beside its image as "
        "NAME_mask.png, or in a folder masks/ under the image's name. If the images' alpha "
        "channels are the masks, copy the images there. Or give COCO polygons, or a table with "
        "the columns image and mask, or ImageId and EncodedPixels."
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
    """Returns at most `size` paths. Evenly spaced ones could miss masks that alternate."""
    return random.Random(0).sample(paths, min(size, len(paths)))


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
        if image is not None:
            mask_by_image.setdefault(image, mask)
    return mask_by_image


def _find_second_masks(tree: Tree, mask_by_image: Mapping[str, str]) -> dict[str, str]:
    """Returns the image of each spare file that is named as its mask is, but for a number."""
    image_by_key = {
        (tree.split_of(mask), _pairing_key(tree, mask)): image
        for image, mask in mask_by_image.items()
    }
    image_by_mask = {}
    for path in (path for path in tree.images if path not in mask_by_image):
        for name in (path, _COPY_NUMBER.sub("", path)):
            image = image_by_key.get((tree.split_of(path), _pairing_key(tree, name)))
            if image and _is_named_as_mask(tree, name):
                image_by_mask[path] = image
    return image_by_mask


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
    if _MASK_AFFIX.search(os.path.basename(base)) or cityscapes.ANNOTATION.search(path):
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


def _look_like_masks(paths: Sequence[str]) -> bool:
    sample = _sample(paths, _MASKS_TO_TRY)
    return 2 * sum(_roughness(path) < 0.5 for path in sample) > len(sample)


def _roughness(path: str) -> float:
    """Returns the share of pixels that differ from their neighbours, as most do in a photograph."""
    try:
        is_flat = masks.is_flat(masks.pixel_values(masks.load_mask(path)))
    except BadExample:  # Packing the file reports the fault.
        return 0.0
    return 1 - int(is_flat.sum()) / max(is_flat.size, 1)
