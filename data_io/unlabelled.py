"""Inputs to predict on. Anything that `--data` takes will do, and it need have no labels."""

import dataclasses
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from data_io import dataset, discover, images
from data_io.base.console import say
from data_io.base.errors import BadExample, Faults, UserError
from data_io.base.parallel import ordered_map
from data_io.formats.image_lists.table import PATH_HEADERS, read_table
from data_io.formats.listing import Listing
from data_io.formats.segmentation import mask_files
from data_io.formats.tree import Tree, is_image, readable
from data_io.hints import Hints, PixelRange, accepting_doubts
from data_io.images import depth
from data_io.schema import IMAGE
from data_io.sources import user_file
from data_io.sources.source import UNUSABLE, Source, usable
from data_io.storage import files


class Input(NamedTuple):
    id: str | int
    fields: Mapping[str, Any]
    names: Mapping[str, Any] | None = None  # A table's id columns, in the place of `id`.


def read_inputs(
    path: str,
    split: str | None,
    specs: Mapping[str, tf.TensorSpec],
    options: dataset.DataOptions,
    faults: Faults,
    leave_out: str | None = None,
    pixel_range: PixelRange | None = None,
    masks: str | None = None,
) -> tuple[Iterator[Input], int]:
    """The inputs, with the fields that `specs` asks for, and about how many there are.

    `leave_out` and `masks` are folders for pictures of the answers, which are no input.
    """
    takes_images, hints = (
        _takes_images(specs),
        dataclasses.replace(options.hints(), is_other_data=True, masks=False),
    )
    paths = _loose_images(path, faults, hints) if takes_images and split is None else []
    if paths:
        say(f"Reading {path} as images without labels: {len(paths):,}.")
    # To skip bad records, indexing decodes every image. That is too slow to do unasked.
    indexing_faults = faults if options.skip_bad else Faults()
    with accepting_doubts():
        found = {} if paths else discover.discover(path, options.fields, indexing_faults, hints)
    if isinstance(found, Listing):
        if not takes_images:
            raise UserError(f"{path} holds images, but the model takes {', '.join(specs)}.")
        by_split = {item.split: item for item in found.items + found.unlabelled}
        wanted = dataset.pick(by_split, split).split if split else None
        paths = [
            item.path for item in found.items + found.unlabelled if wanted in (None, item.split)
        ]
    if paths or isinstance(found, Listing):
        for folder in filter(None, (leave_out, masks)):
            drawn = re.compile(re.escape(os.path.realpath(folder)) + r"/\d{5,}-[^/]*\.(jpg|png)")
            paths = [one for one in paths if not drawn.fullmatch(os.path.realpath(one))]
        return _images(paths, next(iter(specs)), faults, pixel_range), len(paths)
    sources = {"": dataset.pick(found, split)} if split else found
    prefixes = {name: f"{name}/" if len(sources) > 1 else "" for name in sources}
    sources = {name: _matching(source, specs) for name, source in sources.items()}
    inputs = (
        one
        for name, source in sources.items()
        for one in _examples(source, specs, prefixes[name], faults, pixel_range)
    )
    return inputs, sum(map(len, sources.values()))


def of_source(
    source: Source,
    specs: Mapping[str, tf.TensorSpec],
    faults: Faults,
    pixel_range: PixelRange | None = None,
) -> Iterator[Input]:
    return _examples(_matching(source, specs), specs, "", faults, pixel_range)


def _takes_images(specs: Mapping[str, tf.TensorSpec]) -> bool:
    return [spec.dtype for spec in specs.values()] == [tf.string]


def _loose_images(path: str, faults: Faults, hints: Hints) -> list[str]:
    """The image files that a folder, a glob or a table names. Empty for other kinds of data."""
    if not files.is_local(path) or user_file.names_one(path):
        return []
    if files.is_folder(path):
        return mask_files.without_masks(Tree(path))
    matches = discover.matching(path if files.exists(path) else files.absolute(path))
    if not matches[0].lower().endswith((".csv", ".tsv")):
        return [match for match in matches if is_image(match)]
    table, tree = (
        read_table(matches[0], least_columns=1),
        Tree(os.path.dirname(matches[0]) or ".", hints),
    )
    column, found = table.column(*PATH_HEADERS) or 0, []
    for row in table.rows:
        try:
            found.append(tree.find_image(row.cells[column]))
        except BadExample as cause:
            faults.add(row.where, cause)
    return list(dict.fromkeys(found))


def _images(
    paths: Sequence[str], field: str, faults: Faults, pixel_range: PixelRange | None
) -> Iterator[Input]:
    of_files = pixel_range if pixel_range and pixel_range[1] > 1 else None  # Not that of floats.

    def load(path: str) -> bytes | BadExample:
        try:
            content = images.read_file(path)
            if of_files:
                depth.require_within(content, of_files)
            return images.store(content, pixel_range=of_files).content
        except BadExample as cause:
            return cause

    for path, content in zip(paths, ordered_map(load, paths), strict=True):
        if isinstance(content, BadExample):
            faults.add(path, content)
        else:
            yield Input(readable(path), {field: content})


def _matching(source: Source, specs: Mapping[str, tf.TensorSpec]) -> Source:
    """The source with just the model's fields, in their order."""
    fields = source.schema.fields
    pictures = [name for name, field in fields.items() if images.is_image_field(field)]
    pictures = pictures or [name for name in fields if images.is_picture_shaped(fields[name])]
    names = list(specs)
    if _takes_images(specs) and names[0] not in fields:  # Then it may go by another name.
        if IMAGE in pictures:
            names = [IMAGE]
        elif len(pictures) == 1:
            names = pictures
    source = source.select(names)
    for (name, field), spec in zip(source.schema.fields.items(), specs.values(), strict=True):
        if spec.dtype == tf.string:
            fits = name in pictures or field.dtype == "string"
        else:
            # Any number fits a float, but a fraction or a large value would wrap in an integer.
            castable = field.dtype != "string" and (
                spec.dtype.is_floating or np.can_cast(field.dtype, spec.dtype.name)
            )
            fits = castable and spec.shape[1:].is_compatible_with(field.shape)
        if not fits:
            raise UserError(
                f"'{name}' is {field} an example, but the model takes "
                f"{spec.dtype.name}{spec.shape.as_list()[1:]}. Save it in that form."
            )
    return source


def _examples(
    source: Source,
    specs: Mapping[str, tf.TensorSpec],
    prefix: str,
    faults: Faults,
    pixel_range: PixelRange | None,
) -> Iterator[Input]:
    are_rows = all(field.raw or not field.key for field in source.schema.fields.values())
    for indexes, chunk in source.scan():
        rows = [f"{prefix}{index}" if prefix else index for index in indexes.tolist()]
        numbers = (values for values in chunk.values() if values.dtype.kind == "f")
        fine: list[Any] = [usable(values).reshape(len(rows), -1).all(axis=1) for values in numbers]
        for nth, name in enumerate(rows if are_rows else source.names(indexes.tolist())):
            if not all(mask[nth] for mask in fine):
                faults.add_described(f"{source.where(indexes[nth])} {UNUSABLE}")
                continue
            pairs = zip(
                specs.items(), (chunk[field] for field in source.schema.fields), strict=True
            )
            yield Input(
                name,
                {key: _as_taken(values[nth], spec, pixel_range) for (key, spec), values in pairs},
            )


def _as_taken(value: Any, spec: tf.TensorSpec, pixel_range: PixelRange | None) -> Any:
    if spec.dtype == tf.string and isinstance(value, np.ndarray) and value.dtype != object:
        if value.dtype != np.uint8:
            if pixel_range is None:
                raise UserError(
                    f"The model was trained on 8-bit images, and these are {value.dtype}. Save "
                    "them as uint8."
                )
            value = depth.to_8_bits(value, pixel_range)
        return images.encode(images.from_array(value), "PNG")
    return value
