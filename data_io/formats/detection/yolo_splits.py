"""Works out the split of each image in YOLO data, from its config or from its folders and lists."""

import os
import re
from collections.abc import Sequence

from data_io.base.console import say
from data_io.base.errors import Faults, UserError, abridged
from data_io.base.splits import TEST, TRAIN, VALIDATION
from data_io.formats import split_lists
from data_io.formats.detection.yolo_config import YoloConfig
from data_io.formats.listing import Listing
from data_io.formats.tree import Tree, is_image
from data_io.hints import refuse_ambiguity


def splits_from_tree(tree: Tree, listing: Listing, faults: Faults) -> dict[str, str]:
    """Returns each image's split, by lists at the top of the tree or else by its folders.

    It is empty if neither gives one. Any lists are added to `listing.described_by`.
    """
    top_level = [path for path in tree.files_ending(".txt") if not tree.folder_of(path)]
    split_by_list = split_lists.find_split_lists(tree, top_level)
    if not split_by_list:  # FiftyOne lists all of the images.
        split_by_list = {path: "" for path in top_level if path.endswith("/images.txt")}
    listing.described_by.extend(split_by_list)
    if split_by_image := split_lists.read_split_lists(tree, split_by_list, faults):
        return split_by_image
    return {image: tree.split_of(image) or "" for image in tree.images}


def splits_from_config(
    tree: Tree, config: YoloConfig, listing: Listing, faults: Faults
) -> tuple[Tree, dict[str, str]]:
    """Returns the tree that holds the data, which may lie outside `tree`, and each image's split.

    Any lists that the config names are added to `listing.described_by`.

    Raises:
        UserError: If the training or validation images are missing, or two splits overlap.
    """
    paths_by_split = _resolve_split_paths(config)
    tree = _tree_holding(tree, [path for paths in paths_by_split.values() for path in paths])
    split_by_image: dict[str, str] = {}
    for split, paths in paths_by_split.items():
        images = []
        for path in paths:
            images += _images_at(tree, path, split, listing, faults)
        if not images:
            _report_missing_split(config, split)
            continue
        repeated = [image for image in images if image in split_by_image]
        if not repeated:
            split_by_image |= dict.fromkeys(images, split)
            continue
        earlier = split_by_image[repeated[0]]
        if set(images) != {image for image in split_by_image if split_by_image[image] == earlier}:
            raise UserError(
                f"{config.path} puts {len(repeated):,} images in both {earlier} and {split}, "
                f"such as {tree.relative(repeated[0])}. Keep each in one."
            )
        say(f"{config.path} gives {split} the images of {earlier}, so it is left out.")
    return tree, split_by_image


def _resolve_split_paths(config: YoloConfig) -> dict[str, list[str]]:
    paths_by_split = {}
    for split in (TRAIN, VALIDATION, TEST):
        if split not in config.split_paths:
            continue
        try:
            paths_by_split[split] = [config.resolve(path) for path in config.split_paths[split]]
        except UserError:
            if split == TRAIN:
                raise
            _report_missing_split(config, split)
    if not any(paths_by_split.values()):
        raise UserError(
            f"None of the splits that {config.path} names is there. Correct its `path`."
        )
    return paths_by_split


def _tree_holding(tree: Tree, paths: Sequence[str]) -> Tree:
    """Returns `tree` if it holds all of `paths`, or else one that holds them and their labels."""
    if os.path.commonpath([tree.root, *paths]) == tree.root:
        return tree
    folders = [path if os.path.isdir(path) else os.path.dirname(path) for path in paths]
    above_images = [re.sub(r"/images(/.*)?$", "", folder) for folder in folders]
    return Tree(os.path.commonpath(above_images), tree.hints)


def _images_at(tree: Tree, path: str, split: str, listing: Listing, faults: Faults) -> list[str]:
    """Returns the images that `path` stands for. It is a folder, one image, or a list."""
    if os.path.isdir(path):
        prefix = os.path.join(path, "")
        return [image for image in tree.images if image.startswith(prefix)]
    if is_image(path):
        return [path]
    listing.described_by.append(path)
    return split_lists.read_split_list(tree, path, split, faults)


def _report_missing_split(config: YoloConfig, split: str) -> None:
    problem = (
        f"{config.path} names {abridged(config.split_paths[split], 3)} as the {split} split, and "
        "those images are not there"
    )
    if split == TEST:
        # Exporters name a test split whether there is one or not, and nothing stands in for it.
        say(f"{problem}. So the data has no test split.")
    elif split == VALIDATION:
        fix = "Correct that line, or remove it to hold out some training images"
        refuse_ambiguity(problem, fix)
    else:
        refuse_ambiguity(problem, "Correct that line, or its `path`")
