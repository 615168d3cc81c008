"""Image files on the host: checking them, and storing them in a form that TensorFlow decodes."""

import dataclasses
import io
import itertools
import re
import warnings
from collections.abc import Sequence

import numpy as np
from PIL import ExifTags, Image, ImageOps, ImageSequence
from PIL.JpegImagePlugin import JpegImageFile

from data_io.base.errors import BadExample
from data_io.base.limits import MAX_PIXELS, MAX_RECORD_BYTES, MAX_SIDE
from data_io.hints import PixelRange
from data_io.images import depth
from data_io.images.exif_orientation import EXIF_SEARCH_BYTES, UPRIGHT, orientation_of, upright_size
from data_io.images.perceptual_hash import hash_image
from data_io.storage import files

_JPEG_EXTENSIONS = (".jpg", ".jpeg", ".jpe", ".jfif")
IMAGE_EXTENSIONS = (*_JPEG_EXTENSIONS, ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff")
# Some drawings have one colour, the ink, and their whole shape in the alpha channel. The ink counts
# as light if its red, green and blue add up to this.
LIGHT_INK = 384

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF")
_JPEG_FORMATS = ("JPEG", "MPO")  # Phones write MPO: a JPEG with further pictures after it.
_JPEG_QUALITY = 92
_JPEG_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7]")  # Any but those that belong within a scan.
_JPEG_END = b"\xff\xd9"
_EXIF_MARKER = b"Exif\0\0"
# EXIF headers, big- and little-endian, that are followed directly by their first table of tags.
_USUAL_EXIF_HEADERS = (b"MM\0*\0\0\0\x08", b"II*\0\x08\0\0\0")

# MAX_PIXELS is the limit that applies.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


@dataclasses.dataclass(frozen=True)
class StoredImage:
    """An image file as it goes into a record.

    Attributes:
        content: The encoded image, which the graph can decode.
        width: The width of the upright image, before any shrinking.
        height: Its height.
        orientation: The original file's EXIF orientation.
        became_black: Whether scaling a high-bit-depth image to 8 bits made a picture all black.
        perceptual_hash: The hash by which its near-duplicates are found.
    """

    content: bytes
    width: int
    height: int
    orientation: int
    became_black: bool = False
    perceptual_hash: Sequence[int] = ()


def read_image_file(path: str) -> bytes:
    """Returns a file's bytes, or raises BadExample if it is unreadable or too large."""
    try:
        if files.stamp(path).size > MAX_RECORD_BYTES:
            raise BadExample(f"the file is over the limit of {MAX_RECORD_BYTES:,} bytes")
        return files.read_bytes(path)
    except OSError as error:
        raise BadExample(f"it cannot be read ({error.strerror})") from None


def open_header(content: bytes) -> Image.Image:
    """Identifies an image by its content, without decoding its pixels.

    Raises:
        BadExample: If the content is not an image of a known format, or the image is too large.
    """
    if not content:
        raise BadExample("the image is empty (0 bytes)")
    too_large = BadExample(f"the image has more than the limit of {MAX_PIXELS:,} pixels")
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
    except Image.DecompressionBombError:
        raise too_large from None
    except Exception:  # Pillow's parsers raise many types on damaged headers.
        start = bytes(content[:12])
        if start.startswith(depth.TIFF_SIGNATURES):
            raise BadExample(
                "the TIFF is damaged, or is not grey or RGB with 8 or 16 bits. Save it so, or as "
                "NumPy arrays if it has more channels"
            ) from None
        raise BadExample(
            f"not a JPEG, PNG, WebP, BMP, GIF or TIFF image (it starts with {start!r})"
        ) from None
    if image.width * image.height > MAX_PIXELS:
        raise too_large
    if max(image.size) > MAX_SIDE:
        raise BadExample(f"the image has a side longer than the limit of {MAX_SIDE:,} pixels")
    return image


def load_image(content: bytes, allows_floats: bool = False) -> Image.Image:
    """Decodes every pixel of an image, so as to find damage anywhere in the file.

    Raises:
        BadExample: If the image is damaged, or is not one that Lockstep can use.
    """
    image = open_header(content)
    try:
        if image.format == "PNG":  # Loading skips the checksums that TensorFlow insists on.
            open_header(content).verify()
        image.load()
    except Exception as error:
        raise BadExample(f"the image is damaged or cut short ({error})") from None
    if image.mode == "F" and not allows_floats:
        raise BadExample("the image has floating-point pixels; save it with 8 or 16 bits")
    return image


def require_one_picture(content: bytes) -> None:
    """Checks that a file's first picture, in grey or RGB, is all that it has to show.

    Raises:
        BadExample: If it has further pages or frames, other than previews, or further channels.
    """
    image = open_header(content)
    size = image.size
    channels = getattr(image, "tag_v2", {}).get(ExifTags.Base.SamplesPerPixel, 0)
    if channels > len(image.getbands()) or _has_picture_in_alpha(image):
        raise BadExample(
            f"it has data in {channels or len(image.getbands())} channels, and only grey or RGB "
            "would be read. Save the channels that matter so, or all as NumPy arrays"
        )
    if depth.is_colour_tiff_of_16_bits(image, planar=True):  # OpenCV scrambles these.
        raise BadExample("its 16-bit channels lie in separate planes. Save them interleaved")
    try:
        pages = itertools.islice(ImageSequence.Iterator(image), 1, None)
        has_more = not all(_is_preview(page, size) for page in pages)
    except Exception:  # Editors drop a JPEG's preview and leave the pointer to it.
        has_more = image.format != "MPO"
    if has_more:
        raise BadExample(
            f"the {image.format} has several pages or frames, and only the first would be read. "
            "Save each as a file of its own, or a stack that is one example as NumPy arrays"
        )


def _has_picture_in_alpha(image: Image.Image) -> bool:
    """Returns whether alpha holds a measurement, such as depth or infrared, and not an outline."""
    if image.mode not in ("RGBA", "LA"):
        return False
    *colour_ranges, _ = image.getextrema()
    pixels_by_alpha = np.array(image.getchannel("A").histogram())
    is_mostly_partial = 2 * pixels_by_alpha[1:-1].sum() > pixels_by_alpha.sum()
    is_varied = 2 * pixels_by_alpha.max() < pixels_by_alpha.sum()
    return is_mostly_partial and is_varied and np.ptp(colour_ranges, axis=1).any()


def _is_preview(page: Image.Image, full_size: tuple[int, int]) -> bool:
    """Returns whether a later page is a thumbnail, a level of a pyramid, or a phone's gain map."""
    if page.format == "MPO":
        return page.size != full_size or page.mode == "L"
    # In a TIFF, bit 0 of this tag marks a smaller copy, and bit 2 a map of transparency.
    page_type = getattr(page, "tag_v2", {}).get(ExifTags.Base.NewSubfileType, 0)
    return bool(page_type & 0b101) or 2 * max(page.size) <= max(full_size) + 1


def encode_image(image: Image.Image, image_format: str) -> bytes:
    """Encodes an image in one of Pillow's formats, without any metadata."""
    buffer = io.BytesIO()
    image.save(buffer, image_format, quality=_JPEG_QUALITY, exif=b"", icc_profile=None)
    return buffer.getvalue()


def graph_can_decode(image: Image.Image, content: bytes) -> bool:
    """Returns whether `decode.decode` gives the upright image from these bytes as they are."""
    if orientation_of(image) == UPRIGHT:
        return image.format != "TIFF"
    start = content.find(_EXIF_MARKER, 0, EXIF_SEARCH_BYTES // 2) + len(_EXIF_MARKER)
    return image.format in _JPEG_FORMATS and content[start : start + 8] in _USUAL_EXIF_HEADERS


def is_whole_plain_jpeg(content: bytes) -> bool:
    """Returns whether the graph can take a file as it is, which this tells without decoding it.

    Raises:
        BadExample: If the content is not an image of a known format, or the image is too large.
    """
    image = open_header(content)
    if (
        not isinstance(image, JpegImageFile)
        or image.format != "JPEG"
        or image.mode not in ("L", "RGB")
    ):
        return False
    scan_start = image.fp.tell() if image.fp else 0  # Pillow has read the header, and no more.
    marker_after_scan = _JPEG_MARKER.search(content, scan_start)
    is_whole = bool(marker_after_scan and marker_after_scan[0] == _JPEG_END)
    return is_whole and graph_can_decode(image, content)


def to_stored_image(
    content: bytes,
    max_side: int | None = None,
    decoded: bool = False,
    pixel_range: PixelRange | None = None,
) -> StoredImage:
    """Checks an image file, and converts it if need be. A JPEG or PNG is usually kept as it is.

    Args:
        content: The file's bytes.
        max_side: If given, a larger image is shrunk until its longer side is this long.
        decoded: Whether to store raw pixels, as a BMP.
        pixel_range: The values of a high-bit-depth image that are scaled to 0 to 255.

    Raises:
        BadExample: If the image is damaged, or is not one that Lockstep can use.
    """
    image = load_image(content)
    orientation = orientation_of(image)
    width, height = upright_size(image)
    scale = min(1.0, max_side / max(width, height)) if max_side else 1.0
    is_jpeg = image.format in _JPEG_FORMATS
    can_keep = (is_jpeg or image.format == "PNG") and graph_can_decode(image, content)

    is_lost = False
    values = depth.high_depth_values(content) if pixel_range else None
    if pixel_range and values is not None:
        image = _replace_pixels(image, depth.to_8_bits(values, pixel_range))
        is_lost = not image.getbbox() and values.min() < values.max()
        can_keep = False

    if decoded or scale < 1 or not can_keep:
        size = (max(1, round(width * scale)), max(1, round(height * scale)))
        resized = _upright_rgb(image).resize(size, Image.Resampling.LANCZOS)
        if decoded:
            content = encode_image(resized, "BMP")
        elif is_jpeg and scale < 1:
            content = encode_image(resized, "JPEG")
        else:
            content = encode_image(resized, "PNG")
    return StoredImage(content, width, height, orientation, is_lost, hash_image(image).tolist())


def _replace_pixels(image: Image.Image, pixels: np.ndarray) -> Image.Image:
    """Returns an image of `pixels` that has the EXIF orientation of `image`."""
    replaced = Image.fromarray(pixels)
    tag = ExifTags.Base.Orientation
    replaced.getexif()[tag] = image.getexif().get(tag, UPRIGHT)
    return replaced


def _upright_rgb(image: Image.Image) -> Image.Image:
    """Does what the graph does: applies EXIF, keeps the high 8 of 16 bits, and drops alpha."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):
        high_bytes = np.asarray(image).clip(0, 65535) >> 8
        image = Image.fromarray(high_bytes.astype(np.uint8))
    if image.has_transparency_data:
        image = _ink_on_background(image.convert("RGBA"))
    return image.convert("RGB")


def _ink_on_background(image: Image.Image) -> Image.Image:
    """Lays a picture that is wholly in its alpha on white, or on black if its ink is light."""
    *colour_ranges, (min_alpha, max_alpha) = np.array(image.getextrema()).tolist()
    if min_alpha == max_alpha or any(low != high for low, high in colour_ranges):
        return image
    ink = sum(low for low, _ in colour_ranges)
    background = "white" if ink < LIGHT_INK else "black"
    return Image.alpha_composite(Image.new("RGBA", image.size, background), image)
