"""Makes an example's mask, from a file or from outlines, as the class index of each pixel."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageOps

from data_io.base.errors import BadExample, abridged
from data_io.formats.boxes import swaps_sides
from data_io.formats.listing import Item, Outline
from data_io.hints import MaskPalette
from data_io.images import exif_orientation, image_files
from data_io.schema import IGNORED_PIXEL

WHITE = 255
COLOUR_OFFSET = 1 << 24  # Added to 0xRRGGBB, to tell a colour from an index or a level of grey.
_WHITE_IN_16_BITS = 65535
# What turns an image upright, for each EXIF orientation that lays it on its side.
_UPRIGHT_TRANSPOSES = {
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def load_mask(path: str) -> Image.Image:
    """Returns the upright image in a mask file. Raises BadExample."""
    return ImageOps.exif_transpose(image_files.load_image(image_files.read_image_file(path)))


def pixel_values(image: Image.Image) -> np.ndarray:
    """Returns one integer for each pixel: an index, a level of grey, or an offset colour."""
    if image.mode == "P" or image.mode.startswith("I"):
        values = np.asarray(image).astype(np.int32)
        return np.where(values == _WHITE_IN_16_BITS, WHITE, values)
    *channels, alpha = np.asarray(image.convert("RGBA")).astype(np.int32).transpose(2, 0, 1)
    is_drawn_in_alpha = alpha.min() < 255 and not np.ptp(channels, axis=(1, 2)).any()
    if is_drawn_in_alpha:
        return alpha
    red, green, blue = np.where(alpha > 0, channels, 0)
    is_grey = (red == green) & (green == blue)
    return np.where(is_grey, red, COLOUR_OFFSET + (red << 16) + (green << 8) + blue)


def palette_colours(image: Image.Image, values: np.ndarray) -> np.ndarray:
    """Returns the 0xRRGGBB that an indexed image's own palette gives each value, or -1."""
    channels = np.reshape(image.getpalette() or [], (-1, 3)).astype(int)
    colours = channels @ [1 << 16, 1 << 8, 1]
    return np.append(colours, -1)[np.minimum(values, len(colours))]


def format_value(value: int) -> str:
    """Returns a pixel value for a message: a colour as #rrggbb, and anything else as a number."""
    return f"#{value - COLOUR_OFFSET:06x}" if value >= COLOUR_OFFSET else str(value)


def make_class_mask(
    item: Item, image: image_files.StoredImage, palette: MaskPalette
) -> Image.Image:
    """Returns an item's mask of class indexes, upright and of the same size as its image.

    Raises:
        BadExample: If the mask is damaged, has another size, or has a value that is of no class.
    """
    size = (image.width, image.height)
    if isinstance(item.mask, str):
        try:
            indexes = _class_indexes(pixel_values(load_mask(item.mask)), palette)
        except BadExample as cause:
            raise BadExample(f"its mask is {item.mask}, and {cause}") from None
    else:
        width, height = map(int, item.declared_size or size)
        indexes = _draw_outlines(item.mask, palette, width or image.width, height or image.height)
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
    image = image_files.open_header(stored_image)
    size = (
        (image.height, image.width)
        if swaps_sides(exif_orientation.orientation_of(image))
        else image.size
    )
    return image_files.encode_image(mask.resize(size, Image.Resampling.NEAREST), "PNG")


def _class_indexes(values: np.ndarray, palette: MaskPalette) -> np.ndarray:
    if palette.is_soft:
        if values.max() >= COLOUR_OFFSET:  # JPEG tints greys, so green stands in for them.
            values = np.where(values >= COLOUR_OFFSET, (values >> 8) & 0xFF, values)
        return (values > 127).astype(np.uint8)

    index_by_value = {value: index for index, value in enumerate(palette.values)}
    if palette.ignored is not None:
        index_by_value[palette.ignored] = IGNORED_PIXEL
    distinct, inverse = np.unique(values, return_inverse=True)
    indexes = []
    for value in distinct.tolist():
        if value not in index_by_value:
            raise BadExample(
                f"it has the value {format_value(value)}, which is of no class (they have "
                f"{abridged(map(format_value, palette.values), 8)})"
            )
        indexes.append(index_by_value[value])
    return np.array(indexes, np.uint8)[inverse].reshape(values.shape)


def _draw_outlines(
    outlines: Sequence[Outline], palette: MaskPalette, width: int, height: int
) -> np.ndarray:
    """Returns the class index of each pixel. Where two outlines overlap, the smaller is on top."""
    from pycocotools import mask as coco_mask

    regions = []  # Each as compressed run lengths, with its class index.
    for label, shape in outlines:
        if label not in palette.names:
            raise BadExample(f"it has the class '{label}', which training lacks")
        if isinstance(shape, list):  # Polygons.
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
