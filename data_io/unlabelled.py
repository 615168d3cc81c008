"""Inputs to predict on. Anything that `--data` takes will do, and it need have no labels."""

import dataclasses
import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from data_io import dataset, discover
from data_io.base.console import say
from data_io.base.errors import BadExample, Faults, UserError
from data_io.base.parallel import ordered_map
from data_io.formats.image_lists.image_column import with_image_column
from data_io.formats.image_lists.table import read_table
from data_io.formats.listing import Listing
from data_io.formats.segmentation import mask_files
from data_io.formats.tree import Tree, is_image, printable_path
from data_io.hints import Hints, PixelRange, accepting_ambiguity
from data_io.images import depth, image_files, pixel_arrays
from data_io.input_batches import InputBatch, InputPart, numbered_ids
from data_io.schema import IMAGE, Field
from data_io.sources import user_file
from data_io.sources.checks import UNUSABLE, is_usable
from data_io.sources.source import Source
from data_io.storage import files, text_files

_OUTPUT_PICTURE_NAME = r"/\d{5,}-[^/]*\.(jpg|png)"  # As `predict` names those that it writes.
_FILES_PER_BATCH = 32


def open_inputs(
    data: dataset.Data,
    split: str | None,
    specs: Mapping[str, tf.TensorSpec],
    options: dataset.DataOptions,
    faults: Faults,
    leave_out: str | None = None,
    pixel_range: PixelRange | None = None,
    masks: str | None = None,
) -> list[InputPart]:
    """Opens the data that a model is to predict on.

    Args:
        data: Images, or any data that `--data` takes.
        split: The split to read, or None for all.
        specs: The model's inputs, by name.
        options: How to read the data.
        faults: Is told of each bad example.
        leave_out: A folder for pictures of the predictions, which are not taken for inputs.
        pixel_range: The range from which the model's training images were scaled to 8 bits.
        masks: A folder for predicted masks, which are not taken for inputs either.

    Raises:
        UserError: If the data does not have what the model takes.
    """
    takes_images = _takes_images(specs)
    hints = dataclasses.replace(options.hints(), is_other_data=True, masks=False)
    path = dataset.describe(data)
    may_be_loose_images = takes_images and split is None and isinstance(data, str | os.PathLike)
    image_paths = _loose_images(path, faults, hints) if may_be_loose_images else []
    if image_paths:
        say(f"Reading {path} as images without labels: {len(image_paths):,}.")
    else:
        # To skip bad records, indexing decodes every image. That is too slow to do unasked.
        indexing_faults = faults if options.skip_bad else Faults()
        with accepting_ambiguity():
            content = dataset.open_unpacked(data, options, indexing_faults, hints)
        if not isinstance(content, Listing):
            return [
                source_part(source, specs, faults, pixel_range, id_prefix)
                for id_prefix, source in sources_by_id_prefix(content, split).items()
            ]
        if not takes_images:
            raise UserError(f"{path} holds images, but the model takes {', '.join(specs)}.")
        image_paths = _listed_images(content, split)
    for folder in (leave_out, masks):
        if folder:
            image_paths = _without_output_pictures(image_paths, folder)
    (input_name,) = specs
    read = functools.partial(_read_images, image_paths, input_name, faults, pixel_range)
    return [InputPart(len(image_paths), read)]


def source_part(
    source: Source,
    specs: Mapping[str, tf.TensorSpec],
    faults: Faults,
    pixel_range: PixelRange | None = None,
    id_prefix: str = "",
) -> InputPart:
    """Returns a source's examples as inputs. The arguments are as for `open_inputs`."""
    source = _select_model_fields(source, specs)
    read = functools.partial(_read_source, source, specs, id_prefix, faults, pixel_range)
    return InputPart(len(source), read)


def sources_by_id_prefix(splits: Mapping[str, Source], split: str | None) -> dict[str, Source]:
    """Returns the named split, or all, each under the prefix that keeps its rows' ids distinct."""
    if split:
        return {"": dataset.pick_split(splits, split)}
    return {f"{name}/" if len(splits) > 1 else "": source for name, source in splits.items()}


def _takes_images(specs: Mapping[str, tf.TensorSpec]) -> bool:
    return [spec.dtype for spec in specs.values()] == [tf.string]


def _loose_images(path: str, faults: Faults, hints: Hints) -> list[str]:
    """Returns the image files that a folder, a glob or a table names. Other data names none."""
    if not files.is_local(path) or user_file.is_source_file(path):
        return []
    if files.is_folder(path):
        return mask_files.images_without_masks(Tree(path))
    matches = discover.matching_files(path if files.exists(path) else files.absolute(path))
    if matches[0].lower().endswith((".csv", ".tsv")):
        with text_files.using_encoding(hints.encoding):
            return _images_in_table(matches[0], faults, hints)
    return [match for match in matches if is_image(match)]


def _images_in_table(path: str, faults: Faults, hints: Hints) -> list[str]:
    tree = Tree(os.path.dirname(path) or ".", hints)
    table = with_image_column(tree, read_table(path, least_columns=1))
    column = table.path_column() or 0
    image_paths = []
    for row in table.rows:
        try:
            image_paths.append(tree.find_image(row.cells[column]))
        except BadExample as cause:
            faults.add(row.where, cause)
    return list(dict.fromkeys(image_paths))


def _listed_images(listing: Listing, split: str | None) -> list[str]:
    items = listing.items + listing.unlabelled
    if split:
        wanted = dataset.pick_split({item.split: item.split for item in items}, split)
        items = [item for item in items if item.split == wanted]
    return [item.path for item in items]


def _without_output_pictures(paths: Sequence[str], folder: str) -> list[str]:
    output_picture = re.compile(re.escape(os.path.realpath(folder)) + _OUTPUT_PICTURE_NAME)
    return [path for path in paths if not output_picture.fullmatch(os.path.realpath(path))]


def _read_images(
    paths: Sequence[str],
    input_name: str,
    faults: Faults,
    pixel_range: PixelRange | None,
    wanted: range,
) -> Iterator[InputBatch]:
    # A range that ends at 1 or below is that of arrays of floats, and does not apply to files.
    file_range = pixel_range if pixel_range and pixel_range[1] > 1 else None

    def load(path: str) -> bytes | BadExample:
        try:
            content = image_files.read_image_file(path)
            if image_files.is_whole_plain_jpeg(content) and not file_range:
                return content
            if file_range:
                depth.require_within(content, file_range)
            return image_files.to_stored_image(content, pixel_range=file_range).content
        except BadExample as cause:
            return cause

    def load_batch(start: int) -> dict[int, bytes | BadExample]:
        stop = min(start + _FILES_PER_BATCH, wanted.stop)
        return {index: load(paths[index]) for index in range(start, stop)}

    for loaded in ordered_map(load_batch, wanted[::_FILES_PER_BATCH], ahead_per_core=1):
        for index, content in list(loaded.items()):
            if isinstance(content, BadExample):
                faults.add(paths[index], loaded.pop(index))
        ids = np.array([printable_path(paths[index]) for index in loaded], object)
        contents = np.array(list(loaded.values()), object)
        yield InputBatch(np.array(list(loaded), np.int64), ids, {input_name: contents})


def _select_model_fields(source: Source, specs: Mapping[str, tf.TensorSpec]) -> Source:
    """Returns the source with just the fields that the model takes, in the model's order."""
    fields = source.schema.fields
    image_fields = [name for name, field in fields.items() if pixel_arrays.is_image_field(field)]
    if not image_fields:
        image_fields = [
            name for name, field in fields.items() if pixel_arrays.is_image_shaped(field)
        ]
    names = list(specs)
    if _takes_images(specs) and names[0] not in fields:  # The image may go by another name.
        if IMAGE in image_fields:
            names = [IMAGE]
        elif len(image_fields) == 1:
            names = image_fields
    source = source.select(names)
    for (name, field), spec in zip(source.schema.fields.items(), specs.values(), strict=True):
        if not _fits_input(field, spec, is_image_field=name in image_fields):
            raise UserError(
                f"'{name}' is {field} per example, but the model takes "
                f"{spec.dtype.name}{spec.shape.as_list()[1:]}. Save it in that form."
            )
    return source


def _fits_input(field: Field, spec: tf.TensorSpec, *, is_image_field: bool) -> bool:
    if spec.dtype == tf.string:
        return is_image_field or field.dtype == "string"
    if field.dtype == "string":
        return False
    # Any number fits a float, but a fraction or a large value would wrap in an integer.
    can_cast = spec.dtype.is_floating or np.can_cast(field.dtype, spec.dtype.name)
    return can_cast and spec.shape[1:].is_compatible_with(field.shape)


def _read_source(
    source: Source,
    specs: Mapping[str, tf.TensorSpec],
    id_prefix: str,
    faults: Faults,
    pixel_range: PixelRange | None,
    wanted: range,
) -> Iterator[InputBatch]:
    """Reads a source whose fields are the model's inputs, in the same order."""
    fields = source.schema.fields
    # Rows of arrays, packed or not, have no names of their own, and so go by their numbers.
    are_numbered = all(field.raw or not field.key for field in fields.values())
    for indexes, chunk in source.scan(wanted):
        is_good = np.ones(len(indexes), bool)
        for values in chunk.values():
            if values.dtype.kind == "f":
                is_good &= is_usable(values).reshape(len(indexes), -1).all(axis=1)
        for index in indexes[~is_good]:
            faults.add_described(f"{source.where(index)} {UNUSABLE}")
        if not is_good.all():
            indexes = indexes[is_good]
            chunk = {name: values[is_good] for name, values in chunk.items()}

        if are_numbered:
            ids = numbered_ids(id_prefix, indexes)
        else:
            ids = np.array(source.names(indexes.tolist()), object)
        model_inputs = {}
        for (input_name, spec), (name, field) in zip(specs.items(), fields.items(), strict=True):
            values = chunk[name]
            if spec.dtype == tf.string and field.dtype != "string":
                values = np.array([_encode_png(pixels, pixel_range) for pixels in values], object)
            model_inputs[input_name] = values
        yield InputBatch(indexes, ids, model_inputs)


def _encode_png(value: np.ndarray, pixel_range: PixelRange | None) -> bytes:
    """Encodes an array of pixels, for a model that takes image files."""
    if value.dtype != np.uint8:
        if pixel_range is None:
            raise UserError(
                f"The model was trained on 8-bit images, and these are {value.dtype}. Save "
                "them as uint8."
            )
        value = depth.to_8_bits(value, pixel_range)
    return image_files.encode_image(pixel_arrays.image_from_array(value), "PNG")
