"""Pictures for people: boxes and masks drawn on images, and contact sheets."""

import contextlib
import io
import math
import zlib
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFilter, ImageFont

from data_io.schema import IGNORED_PIXEL

MIN_DRAWN_SCORE = 0.25  # Average precision needs the faint detections too, and a reader does not.
_COLOURS = ("#e6194b", "#008a3e", "#4363d8", "#c25a00", "#911eb4", "#00808a", "#b0009a", "#6b4f1d")
_OUTLINE_COLOUR = (255, 230, 0)

# The layout of a contact sheet, in pixels.
_MIN_TILE_SIDE = 160
_TILE_MARGIN = 2  # On the left, and again on the right.
_CAPTION_HEIGHT = 18
_CHARACTER_WIDTH = 7


def draw_boxes(
    pixels: np.ndarray,
    boxes: Sequence[Sequence[float]] | np.ndarray,
    labels: Sequence[str | float],
    classes: Sequence[str],
    scores: Sequence[float] | None = None,
) -> np.ndarray:
    """Returns a copy of an image with labelled boxes drawn on it.

    Args:
        pixels: A uint8 RGB image.
        boxes: Each box's (xmin, ymin, xmax, ymax), in pixels.
        labels: Each box's class, as a name or an index.
        classes: The names of the classes.
        scores: Each box's score, for detections. Those below 0.25 are left out.
    """
    image = Image.fromarray(pixels)
    canvas = ImageDraw.Draw(image)
    scale = max(1.0, max(image.size) / 400)
    font = ImageFont.load_default(9 * scale)
    for index, (box, label) in enumerate(zip(boxes, labels, strict=True)):
        if scores is not None and scores[index] < MIN_DRAWN_SCORE:
            continue
        name, colour = _name_and_colour(label, classes)
        text = name if scores is None else f"{name} {scores[index]:.2f}"
        # A model that has learnt little may give corners in any order, and far outside the image.
        corners = np.clip(np.reshape(box, (2, 2)), 0, image.size)
        left, top, right, bottom = np.sort(corners, axis=0).ravel().tolist()
        text_corner = (left + scale, top)
        canvas.rectangle([left, top, right, bottom], outline=colour, width=round(scale))
        canvas.rectangle(canvas.textbbox(text_corner, text, font), fill=colour)
        canvas.text(text_corner, text, "white", font)
    return np.asarray(image)


def _name_and_colour(label: str | float, classes: Sequence[str]) -> tuple[str, str]:
    if isinstance(label, str):
        name = label
        index = classes.index(label) if label in classes else zlib.crc32(label.encode())
    else:
        index = int(label)
        name = classes[index] if 0 <= index < len(classes) else str(index)
    return name, _COLOURS[index % len(_COLOURS)]


def draw_mask(
    pixels: np.ndarray, mask: np.ndarray, outlined: np.ndarray | None = None
) -> np.ndarray:
    """Returns a copy of an image in which each class but the background is tinted.

    Args:
        pixels: A uint8 RGB image.
        mask: Each pixel's class. It is stretched to the size of the image.
        outlined: A second mask, of the image's size, whose regions are outlined in yellow.
    """
    height, width = pixels.shape[:2]
    stretched = Image.fromarray(mask).resize((width, height), Image.Resampling.NEAREST)
    mask = np.asarray(stretched).astype(int)
    palette = np.array([ImageColor.getrgb(colour) for colour in _COLOURS])
    tinted = 0.55 * pixels + 0.45 * palette[(mask - 1) % len(_COLOURS)]
    result = np.where(_is_foreground(mask)[..., None], tinted, pixels).astype(np.uint8)
    if outlined is not None:
        regions = Image.fromarray(np.where(_is_foreground(outlined), outlined, 0).astype(np.uint8))
        line_width = 1 + max(width, height) // 800
        grown = regions.filter(ImageFilter.MaxFilter(2 * line_width + 1))
        result[np.asarray(grown) != np.asarray(regions)] = _OUTLINE_COLOUR
    return result


def _is_foreground(mask: np.ndarray) -> np.ndarray:
    return (mask > 0) & (mask != IGNORED_PIXEL)


def contact_sheet(pictures: Sequence[tuple[np.ndarray, str]]) -> Image.Image:
    """Lays out (pixels, caption) pairs as square tiles, in a grid that is as square as can be."""
    columns = math.ceil(math.sqrt(len(pictures)))
    rows = math.ceil(len(pictures) / columns)
    first_pixels, _ = pictures[0]
    side = max(_MIN_TILE_SIDE, first_pixels.shape[1])
    cell_width = side + 2 * _TILE_MARGIN
    cell_height = side + _CAPTION_HEIGHT
    sheet = Image.new("RGB", (columns * cell_width, rows * cell_height), "white")
    canvas = ImageDraw.Draw(sheet)
    for index, (pixels, caption) in enumerate(pictures):
        row, column = divmod(index, columns)
        left = column * cell_width + _TILE_MARGIN
        top = row * cell_height
        tile = Image.fromarray(pixels).resize((side, side), Image.Resampling.NEAREST)
        sheet.paste(tile, (left, top))
        short_caption = caption[: side // _CHARACTER_WIDTH]
        canvas.text((left, top + side + 1), short_caption, "black", font_size=12)
    return sheet


def is_contact_sheet(content: bytes) -> bool:
    """Returns whether a file is a PNG with the layout that `contact_sheet` gives."""
    with contextlib.suppress(OSError, ValueError, Image.DecompressionBombError):
        sheet = Image.open(io.BytesIO(content), formats=["PNG"])
        return sheet.mode == "RGB" and _has_grid_with_white_margins(sheet)
    return False


def _has_grid_with_white_margins(sheet: Image.Image) -> bool:
    max_columns = sheet.width // (_MIN_TILE_SIDE + 2 * _TILE_MARGIN)
    for columns in range(1, max_columns + 1):
        cell_width, spare_width = divmod(sheet.width, columns)
        side = cell_width - 2 * _TILE_MARGIN
        rows, spare_height = divmod(sheet.height, side + _CAPTION_HEIGHT)
        if not spare_width and not spare_height and rows in (columns, columns - 1):
            cells = np.asarray(sheet).reshape(sheet.height, columns, cell_width, 3)
            margins_of_first_row = cells[:side, :, :_TILE_MARGIN]
            return bool((margins_of_first_row == 255).all())
    return False
