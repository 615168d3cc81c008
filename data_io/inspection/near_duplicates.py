"""Images that show the same thing without being equal, as several photos of one part do."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from data_io import images
from data_io.base.console import progress
from data_io.base.errors import BadExample
from data_io.base.parallel import ordered_map
from data_io.base.splits import TRAIN, VALIDATION
from data_io.schema import IMAGE
from data_io.sources import digests, holdout
from data_io.sources.source import Source

MOST = 10_000  # Of each split, since every pair is compared.
_SIDE, _COARSE = 32, 6
_ALIKE, _BLOCK = 0.9, 1024


def find(splits: Mapping[str, Source]) -> list[dict[str, Any]]:
    """Each image whose like is in training though it is not, or may be held out, with that one.

    Copies are left out, and so are those that a group keeps together.
    """
    if TRAIN not in splits or not digests.has_image(splits[TRAIN].schema.fields):
        return []
    sampled = {name: holdout.sample(source, MOST) for name, source in splits.items()}
    train, found = sampled[TRAIN], []
    trained, contents, groups = _looks(train), train.digests(), train.group_numbers()
    for name, source in sampled.items():
        if (name == TRAIN and VALIDATION in splits) or IMAGE not in source.schema.fields:
            continue
        looks, own = trained if name == TRAIN else _looks(source), source.digests()
        for start in range(0, len(source), _BLOCK):
            block = slice(start, start + _BLOCK)
            likeness = looks[block] @ trained.T * (own[block, None] != contents)
            if name == TRAIN and groups is not None:
                likeness *= groups[block, None] != groups
            if len(rows := np.flatnonzero(likeness.max(axis=1) > _ALIKE)):
                names = source.names(rows + start), train.names(likeness[rows].argmax(axis=1))
                found += [{"split": name, "id": a, "like": b} for a, b in zip(*names, strict=True)]
    return found


def _looks(source: Source) -> np.ndarray:
    contents = (example[IMAGE] for example in source.select([IMAGE]).examples())
    looks = progress(ordered_map(_look, contents), "Comparing images", len(source), "images")
    return np.array(list(looks), np.float32)


def _look(content: bytes) -> np.ndarray:
    """A unit vector of a thumbnail's detail, without the exposure and the shading."""
    with contextlib.suppress(BadExample, OSError):  # `verify` reports it.
        image = images.open_header(content)
        image.draft("L", (2 * _SIDE, 2 * _SIDE))
        small = (
            ImageOps.exif_transpose(image).convert("F").resize((_SIDE, _SIDE), Image.Resampling.BOX)
        )
        shading = small.resize((_COARSE, _COARSE)).resize(small.size)
        detail = np.asarray(small) - np.asarray(shading)
        return detail.ravel() / (np.linalg.norm(detail) + 1)
    return np.zeros(_SIDE * _SIDE)
