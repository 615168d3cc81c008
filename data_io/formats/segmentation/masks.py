"""An example's mask, from a file or from outlines, as the class index of each pixel."""

import numpy as np
from PIL import Image, ImageOps

from data_io import images
from data_io.base.errors import BadExample, abridged
from data_io.formats.listing import Item, Outline
from data_io.hints import Legend
from data_io.schema import IGNORED

COLOUR = 1 << 24  # Added to 0xRRGGBB, to tell a colour from a level of grey.
_TURNS = dict(enumerate([0, 3, 1, 5, 4, 6, 2], 2))  # Pillow's transposition, by EXIF's orientation.


def load(path: str) -> Image.Image:
    return ImageOps.exif_transpose(images.load(images.read_file(path)))


def values_in(image: Image.Image) -> np.ndarray:
    """A palette's indexes, levels of grey, or colours."""
    if image.mode == "P" or image.mode.startswith("I"):
        values = np.asarray(image).astype(np.int32)
        return np.where(values == 65535, 255, values)
    *colours, alpha = np.asarray(image.convert("RGBA")).astype(np.int32).transpose(2, 0, 1)
    if alpha.min() < 255 and not np.ptp(colours, axis=(1, 2)).any():  # All is in its alpha.
        return alpha
    red, green, blue = np.where(alpha > 0, colours, 0)
    return np.where(
        (red == green) & (green == blue), red, COLOUR + (red << 16) + (green << 8) + blue
    )


def colours_of(image: Image.Image, values: np.ndarray) -> np.ndarray:
    """The 0xRRGGBB that its palette gives each value, or -1."""
    palette = np.reshape(image.getpalette() or [], (-1, 3)).astype(int) @ [1 << 16, 1 << 8, 1]
    return np.append(palette, -1)[np.minimum(values, len(palette))]


def in_words(value: int) -> str:
    return f"#{value - COLOUR:06x}" if value >= COLOUR else str(value)


def of_item(item: Item, image: images.StoredImage, legend: Legend) -> Image.Image:
    """It lies upright, as the image does. Raises BadExample."""
    size = image.width, image.height
    if isinstance(item.mask, str):
        try:
            mask = Image.fromarray(_indexes(values_in(load(item.mask)), legend))
        except BadExample as cause:
            raise BadExample(f"its mask is {item.mask}, and {cause}") from None
    else:
        width, height = map(int, item.declared_size or size)
        mask = Image.fromarray(_drawn(list(item.mask), legend, width or size[0], height or size[1]))
    if (
        mask.size != size and image.orientation > 4
    ):  # It was made for the pixels as they are stored.
        mask = mask.transpose(Image.Transpose(_TURNS[image.orientation]))
    if mask.size != size:
        raise BadExample("it is {}x{}, and its mask is {}x{}".format(*size, *mask.size))
    return mask


def stored(mask: Image.Image, beside: bytes) -> bytes:
    """At the size of the stored image, which may have been shrunk."""
    image = images.open_header(beside)
    size = image.size[::-1] if images.orientation_of(image) > 4 else image.size
    return images.encode(mask.resize(size, Image.Resampling.NEAREST), "PNG")


def _indexes(values: np.ndarray, legend: Legend) -> np.ndarray:
    if legend.is_soft:
        if values.max() >= COLOUR:  # Of a JPEG.
            values = np.where(values >= COLOUR, values >> 8 & 255, values)
        return (values > 127).astype(np.uint8)
    known = {value: nth for nth, value in enumerate(legend.values)} | {legend.ignored: IGNORED}
    found, places = np.unique(values, return_inverse=True)
    for value in (value for value in found.tolist() if value not in known):
        raise BadExample(
            f"it has the value {in_words(value)}, which is of no class (they have "
            f"{abridged(map(in_words, legend.values), 8)})"
        )
    return np.array([known[x] for x in found.tolist()], np.uint8)[places].reshape(values.shape)


def _drawn(outlines: list[Outline], legend: Legend, width: int, height: int) -> np.ndarray:
    """Where two overlap, the smaller is on top."""
    from pycocotools import mask as runs

    shapes, mask = [], np.zeros((height, width), np.uint8)
    for label, shape in outlines:
        if label not in legend.names:
            raise BadExample(f"it has the class '{label}', which training lacks")
        if isinstance(shape, list):
            shape = runs.merge(runs.frPyObjects(shape, height, width))
        elif list(shape["size"]) != [height, width]:
            raise BadExample(f"it is {width}x{height}, and the mask of its '{label}' is not")
        elif isinstance(shape["counts"], list):
            shape = runs.frPyObjects(shape, height, width)
        shapes.append((shape, legend.names.index(label)))
    for shape, index in sorted(shapes, key=lambda pair: -int(runs.area(pair[0]))):
        try:
            mask[runs.decode(shape) > 0] = index
        except ValueError as error:
            raise BadExample(f"a mask of it is damaged ({error})") from None
    return mask
