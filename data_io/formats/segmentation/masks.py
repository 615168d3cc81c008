"""Makes an example's mask, from a file or from outlines, as the class index of each pixel."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageOps

from data_io.base.errors import BadExample, abridged
from data_io.formats.listing import Item, Outline
from data_io.hints import MaskPalette
from data_io.images import image_files
from data_io.images.exif_orientation import swaps_sides, upright_size
from data_io.schema import IGNORED_PIXEL

WHITE = 255
SOFT_THRESHOLD = 127  # In masks with blended edges, brighter pixels are marks.
COLOUR_OFFSET = 1 << 24  # Added to 0xRRGGBB, to tell a colour from an index or a level of grey.
_WHITE_IN_16_BITS = 65535
_MIN_RUNS_TO_JUDGE = 4
# What turns an image upright, for each EXIF orientation that lays it on its side.
_UPRIGHT_TRANSPOSES = {
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def load_mask(path: str) -> Image.Image:
    """Returns the upright image in a mask file. Raises BadExample."""
    image = image_files.load_image(image_files.read_image_file(path), allows_floats=True)
    if image.mode == "F" and np.any(np.asarray(image) % 1 != 0):
        raise BadExample("it has floating-point pixels that are not whole numbers; round them")
    return ImageOps.exif_transpose(image)


def pixel_values(image: Image.Image) -> np.ndarray:
    """Returns one integer for each pixel: an index, a level of grey, or an offset colour."""
    is_opaque_grey = image.mode == "L" and not image.has_transparency_data
    if is_opaque_grey or image.mode in ("P", "F") or image.mode.startswith("I"):
        values = np.asarray(image).astype(np.int32)
        return np.where(values == _WHITE_IN_16_BITS, WHITE, values)
    *channels, alpha = np.asarray(image.convert("RGBA")).astype(np.int32).transpose(2, 0, 1)
    red, green, blue = np.where(alpha > 0, channels, 0)
    is_grey = (red == green) & (green == blue)
    values = np.where(is_grey, red, COLOUR_OFFSET + (red << 16) + (green << 8) + blue)
    if alpha.min() == 255:
        return values
    # The mask is in the alpha channel if the colours say nothing, or are a cut-out photograph.
    is_plain = not values.any() or not np.ptp(channels, axis=(1, 2)).any()
    is_flat_inside = is_flat(values)[is_flat(alpha) & (alpha[1:, 1:] > 0)]
    is_photograph = 2 * is_flat_inside.sum() < is_flat_inside.size
    return alpha if is_plain or is_photograph else values


def is_flat(values: np.ndarray) -> np.ndarray:
    """Returns, for `values[1:, 1:]`, whether each pixel equals those above it and to its left."""
    inner = values[1:, 1:]
    return (inner == values[:-1, 1:]) & (inner == values[1:, :-1])


def runs_of(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the value and the length of each run of equal pixels. A mask has few, and long."""
    pixels = values.ravel()
    starts = np.flatnonzero(np.append(len(pixels) > 0, pixels[1:] != pixels[:-1]))
    return pixels[starts], np.diff(starts, append=len(pixels))


def palette_colours(image: Image.Image, values: np.ndarray) -> np.ndarray:
    """Returns the 0xRRGGBB that an indexed image's own palette gives each value, or -1."""
    channels = np.reshape(image.getpalette() or [], (-1, 3)).astype(int)
    colours = channels @ [1 << 16, 1 << 8, 1]
    return np.append(colours, -1)[np.minimum(values, len(colours))]


def format_value(value: int) -> str:
    """Returns a pixel value for a message: a colour as #rrggbb, and anything else as a number."""
    return f"#{value - COLOUR_OFFSET:06x}" if value >= COLOUR_OFFSET else str(value)


def class_of(value: int, palette: MaskPalette) -> int | None:
    """Returns the class index of a pixel value, IGNORED_PIXEL, or None if it is of no class."""
    if value == palette.ignored:
        return IGNORED_PIXEL
    if palette.is_soft:  # JPEG tints greys, so green stands in for them.
        grey = (value >> 8) & 0xFF if value >= COLOUR_OFFSET else value
        value = WHITE if grey > SOFT_THRESHOLD else 0
    for first, last, index in palette.ranges:
        if first <= value <= last:
            return index
    return palette.values.index(value) if value in palette.values else None


def make_class_mask(
    item: Item, image: image_files.StoredImage, palette: MaskPalette, checks_all_pixels: bool
) -> Image.Image:
    """Returns an item's mask of class indexes, upright and of the same size as its image.

    Raises:
        BadExample: If the mask is damaged, has another size, or has a value that is of no class.
    """
    size = (image.width, image.height)
    if isinstance(item.mask, str):
        try:
            indexes = _class_indexes(pixel_values(load_mask(item.mask)), palette)
            if checks_all_pixels:
                image_files.require_one_picture(image_files.read_image_file(item.mask))
        except BadExample as cause:
            raise BadExample(f"its mask is {item.mask}, and {cause}") from None
    else:
        width, height = map(int, item.declared_size or size)
        indexes = draw_outlines(item.mask, palette, width or image.width, height or image.height)
    mask = Image.fromarray(indexes)
    if mask.size != size and swaps_sides(image.orientation):
        # The mask was made for the pixels as they are stored, and not as they are shown.
        mask = mask.transpose(_UPRIGHT_TRANSPOSES[image.orientation])
    if mask.size != size:
        raise BadExample(
            f"it is {image.width}x{image.height}, and its mask is {mask.width}x{mask.height}"
        )
    return mask


def encode_mask(mask: Image.Image, stored_image: bytes) -> bytes:
    """Returns the mask as a PNG of the size of `stored_image`, which may have been shrunk."""
    size = upright_size(image_files.open_header(stored_image))
    return image_files.encode_image(mask.resize(size, Image.Resampling.NEAREST), "PNG")


def _class_indexes(values: np.ndarray, palette: MaskPalette) -> np.ndarray:
    run_values, run_lengths = runs_of(values)
    distinct, places = np.unique(run_values, return_inverse=True)
    indexes = [class_of(value, palette) for value in distinct.tolist()]
    if None in indexes:
        raise BadExample(
            f"it has the value {format_value(distinct[indexes.index(None)])}, which is of no class "
            f"(they have {abridged(map(format_value, palette.values), 8)})"
        )
    return np.repeat(np.array(indexes, np.uint8)[places], run_lengths).reshape(values.shape)


def draw_outlines(
    outlines: Sequence[Outline], palette: MaskPalette, width: int, height: int
) -> np.ndarray:
    """Returns the class index of each pixel. Where two outlines overlap, the smaller is on top."""
    from pycocotools import mask as coco_mask

    regions = []  # Each as compressed run lengths, with its class index.
    for label, shape in outlines:
        if label not in palette.names:
            raise BadExample(f"it has the class '{label}', which training lacks")
        if isinstance(shape, str):
            shape = coco_mask.frPyObjects(
                _from_starts_and_lengths(shape, width, height), height, width
            )
        elif isinstance(shape, list):  # Polygons.
            shape = coco_mask.merge(coco_mask.frPyObjects(shape, height, width))
        elif list(shape["size"]) != [height, width]:
            raise BadExample(f"it is {width}x{height}, and the mask of its '{label}' is not")
        elif isinstance(shape["counts"], list):  # Uncompressed run lengths.
            shape = coco_mask.frPyObjects(shape, height, width)
        regions.append((shape, palette.names.index(label)))

    mask = np.zeros((height, width), np.uint8)
    largest_first = sorted(regions, key=lambda region: -int(coco_mask.area(region[0])))
    for run_lengths, class_index in largest_first:
        try:
            mask[coco_mask.decode(run_lengths) > 0] = class_index
        except ValueError as error:
            raise BadExample(f"a mask of it is damaged ({error})") from None
    return mask


def _from_starts_and_lengths(text: str, width: int, height: int) -> dict[str, list[int]]:
    """Turns Kaggle's runs, which count pixels from 1 down each column, into COCO's run lengths."""
    starts, lengths = np.array(text.split(), np.int64).reshape(-1, 2).T
    edges = np.column_stack([starts - 1, starts - 1 + lengths])[np.argsort(starts)]
    counts = np.diff([0, *edges.flat, width * height])
    if counts.min() < 0:
        raise BadExample(f"its runs overlap, or are not within pixels 1 to {width * height:,}")
    # The runs of an object lie in neighbouring columns, and so about one height apart.
    is_marked = np.repeat(np.arange(len(counts)) % 2 == 1, counts)
    by_column, by_row = ((is_marked[side:] & is_marked[:-side]).sum() for side in (height, width))
    if 10 * by_column < lengths.sum() < 2 * by_row and len(starts) >= _MIN_RUNS_TO_JUDGE:
        raise BadExample("its runs go along the rows; encode them down the columns (order='F')")
    return {"size": [height, width], "counts": counts.tolist()}
