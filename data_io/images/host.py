"""Image files on the host: checking them, and storing them in a form that TensorFlow decodes."""

import dataclasses
import io
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from data_io.base.errors import BadExample
from data_io.base.limits import MAX_PIXELS, MAX_RECORD_BYTES, MAX_SIDE
from data_io.hints import PixelRange
from data_io.images import depth
from data_io.schema import Field
from data_io.storage import files

EXTENSIONS = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff")
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF")
_JPEG = ("JPEG", "MPO")  # Phones write MPO: a JPEG with further pictures after it.
_JPEG_QUALITY = 92
EXIF_SEARCH_BYTES = 4096  # How far into a JPEG the graph looks for its orientation.
LIGHT_INK = 384  # The sum of red, green and blue.

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # We have MAX_PIXELS.


@dataclasses.dataclass(frozen=True)
class StoredImage:
    content: bytes
    width: int  # Upright, before any shrinking.
    height: int
    orientation: int  # The original's EXIF orientation.
    is_lost: bool = False  # Whether it had a picture, and scaling made it all black.


def read_file(path: str) -> bytes:
    try:
        if files.stamp(path)[1] > MAX_RECORD_BYTES:
            raise BadExample(f"the file is over the limit of {MAX_RECORD_BYTES:,} bytes")
        return files.read_bytes(path)
    except OSError as error:
        raise BadExample(f"it cannot be read ({error.strerror})") from None


def is_image_field(field: Field) -> bool:
    """Whether it can be encoded images, or uint8 [H, W] or [H, W, C] arrays."""
    if field.dtype == "string":
        return not field.shape
    return (
        field.dtype == "uint8" and is_picture_shaped(field) and not has_channels_first(field.shape)
    )


def is_picture_shaped(field: Field) -> bool:
    """Of any numbers, with the channels first or last."""
    has_channels = field.shape[2:] in ((), (1,), (2,), (3,), (4,)) or has_channels_first(
        field.shape
    )
    return field.dtype != "string" and len(field.shape) > 1 and has_channels


def has_channels_first(shape: Sequence[int | None]) -> bool:
    return len(shape) == 3 and shape[0] in (1, 3, 4) and (shape[2] or 0) > 4


def open_header(content: bytes) -> Image.Image:
    """Identifies an image by its content, without decoding its pixels."""
    if not content:
        raise BadExample("the image is empty (0 bytes)")
    too_large = BadExample(f"the image has more than the limit of {MAX_PIXELS:,} pixels")
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
    except Image.DecompressionBombError:
        raise too_large from None
    except Exception:  # Pillow's parsers raise many types on damaged headers.
        start = bytes(content[:12])
        raise BadExample(
            f"not a JPEG, PNG, WebP, BMP, GIF or TIFF image (it starts with {start!r})"
        ) from None
    if image.width * image.height > MAX_PIXELS:
        raise too_large
    if max(image.size) > MAX_SIDE:
        raise BadExample(f"the image has a side longer than the limit of {MAX_SIDE:,} pixels")
    return image


def load(content: bytes) -> Image.Image:
    """Decodes every pixel, to find damage anywhere in the file."""
    image = open_header(content)
    try:
        if image.format == "PNG":  # Loading skips the checksums that TensorFlow insists on.
            open_header(content).verify()
        image.load()
    except Exception as error:
        raise BadExample(f"the image is damaged or cut short ({error})") from None
    if image.mode == "F":
        raise BadExample("the image has floating-point pixels; save it with 8 or 16 bits")
    return image


def upright_rgb(image: Image.Image) -> Image.Image:
    """As the graph sees it: turned by EXIF, 16 bits cut to the high 8, and without alpha."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = _with_ink_shown(image.convert("RGBA"))
    return image.convert("RGB")


def _with_ink_shown(image: Image.Image) -> Image.Image:
    """If all of a picture is in its alpha, it is laid on white, or on black if the ink is light."""
    *colours, alpha = np.array(image.getextrema()).tolist()
    if alpha[0] == alpha[1] or any(low != high for low, high in colours):
        return image
    ground = "white" if sum(low for low, _ in colours) < LIGHT_INK else "black"
    return Image.alpha_composite(Image.new("RGBA", image.size, ground), image)


def turned_box(edges: Sequence[Any], orientation: int) -> tuple[Any, Any, Any, Any]:
    """From (xmin, ymin, xmax, ymax) in fractions of a stored image that lies on its side."""
    ymin, xmin, ymax, xmax = edges
    if orientation in (6, 7):
        xmin, xmax = 1 - xmax, 1 - xmin
    if orientation in (7, 8):
        ymin, ymax = 1 - ymax, 1 - ymin
    return xmin, ymin, xmax, ymax


def orientation_of(image: Image.Image) -> int:
    if "exif" not in image.info and image.format != "TIFF":
        return 1
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    return orientation if orientation in range(1, 9) else 1


def graph_can_decode(image: Image.Image, content: bytes) -> bool:
    """Whether `data_io.images.decode` gives the upright picture from these bytes as they are."""
    if orientation_of(image) == 1:
        return image.format != "TIFF"
    start = content.find(b"Exif\0\0", 0, EXIF_SEARCH_BYTES // 2)
    first_table = content[start + 6 : start + 14]
    return image.format in _JPEG and first_table in (b"MM\0*\0\0\0\x08", b"II*\0\x08\0\0\0")


def store(
    content: bytes,
    max_side: int | None = None,
    decoded: bool = False,
    pixel_range: PixelRange | None = None,
) -> StoredImage:
    """Keeps a sound JPEG or PNG byte for byte, unless told to shrink it or to store it decoded."""
    image = load(content)
    orientation = orientation_of(image)
    width, height = image.size[::-1] if orientation > 4 else image.size
    scale = min(1.0, max_side / max(width, height)) if max_side else 1.0
    is_jpeg, is_lost = image.format in _JPEG, False
    keep = (is_jpeg or image.format == "PNG") and graph_can_decode(image, content)
    if pixel_range and (values := depth.values_of(content)) is not None:
        exif, keep = image.getexif(), False
        image = Image.fromarray(depth.to_8_bits(values, pixel_range))
        image.getexif()[ExifTags.Base.Orientation] = exif.get(ExifTags.Base.Orientation, 1)
        is_lost = not image.getbbox() and values.min() < values.max()
    if decoded or scale < 1 or not keep:
        size = max(1, round(width * scale)), max(1, round(height * scale))
        pixels = upright_rgb(image).resize(size, Image.Resampling.LANCZOS)
        content = encode(pixels, "BMP" if decoded else "JPEG" if is_jpeg and scale < 1 else "PNG")
    return StoredImage(content, width, height, orientation, is_lost)


def encode(image: Image.Image, image_format: str) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, image_format, quality=_JPEG_QUALITY, exif=b"", icc_profile=None)
    return buffer.getvalue()


def from_array(pixels: np.ndarray) -> Image.Image:
    """A uint8 [H, W] or [H, W, C] array, or one with its channels first, as a picture."""
    pixels = pixels.transpose(1, 2, 0) if has_channels_first(pixels.shape) else pixels
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
