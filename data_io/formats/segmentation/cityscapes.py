"""Knows how Cityscapes names its files, and which classes its benchmark scores."""

import os
import re
from collections.abc import Sequence

from data_io.formats.segmentation.mask_names import BACKGROUND, NameByValues, numbered
from data_io.formats.tree import stem_of

ANNOTATION = re.compile(r"_gt(Fine|Coarse)_\w+\.png$")

# An image takes the first of these that it has.
_MASK_SUFFIXES = ("gtFine_labelIds", "gtFine_labelTrainIds", "gtCoarse_labelIds")
_LABEL_IDS = (7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33)
_NAMES = (
    *("road", "sidewalk", "building", "wall", "fence", "pole", "traffic light", "traffic sign"),
    *("vegetation", "terrain", "sky", "person", "rider", "car", "truck", "bus", "train"),
    *("motorcycle", "bicycle"),
)


def pair_images(paths: Sequence[str]) -> dict[str, str]:
    """Returns the mask of each image among `paths` that is named as in Cityscapes."""
    path_by_stem = {stem_of(path): path for path in paths if "_gt" in path}
    mask_by_image: dict[str, str] = {}
    for image in (path for path in paths if "_leftImg8bit." in os.path.basename(path)):
        for suffix in _MASK_SUFFIXES:
            if mask := path_by_stem.get(stem_of(image).replace("leftImg8bit", suffix)):
                mask_by_image.setdefault(image, mask)
    return mask_by_image


def classes_of(mask_paths: Sequence[str]) -> tuple[list[str], NameByValues]:
    """Returns the class names and their values, or none if these are not masks of Cityscapes.

    Class 0 must be the background, so an empty one is added.
    """
    kinds = {path.rpartition("_")[2] for path in mask_paths if ANNOTATION.search(path)}
    names = [BACKGROUND, *_NAMES]
    if kinds == {"labelTrainIds.png"}:
        return names, numbered(names, range(-1, len(_NAMES))) | numbered(["ignore"], [255])
    if kinds == {"labelIds.png"}:
        unscored = [value for value in range(_LABEL_IDS[-1]) if value not in _LABEL_IDS]
        return names, numbered(names + ["ignore"] * len(unscored), [-1, *_LABEL_IDS, *unscored])
    return [], {}
