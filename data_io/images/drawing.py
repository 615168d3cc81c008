"""Pictures for people: boxes and masks drawn on images, and contact sheets."""

import contextlib
import io
import math
import zlib
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFilter, ImageFont

from data_io.schema import IGNORED

DRAWN_SCORE = 0.25  # Average precision needs the faint detections too, and a reader does not.
_COLOURS = ("#e6194b", "#008a3e", "#4363d8", "#c25a00", "#911eb4", "#00808a", "#b0009a", "#6b4f1d")
_TILE, _CAPTION = 160, 18


def draw_boxes(
    pixels: np.ndarray,
    boxes: Sequence[Sequence[float]] | np.ndarray,
    labels: Sequence[str | float],
    classes: Sequence[str],
    scores: Sequence[float] | None = None,
) -> np.ndarray:
    """`boxes` are (xmin, ymin, xmax, ymax) in pixels. `labels` are names or class indexes."""
    image = Image.fromarray(pixels)
    draw, scale = ImageDraw.Draw(image), max(1.0, max(image.size) / 400)
    font = ImageFont.load_default(9 * scale)
    for nth, (box, label) in enumerate(zip(boxes, labels, strict=True)):
        if scores is not None and scores[nth] < DRAWN_SCORE:
            continue
        name, number = _name_and_number(label, classes)
        colour = _COLOURS[number % len(_COLOURS)]
        text = name if scores is None else f"{name} {scores[nth]:.2f}"
        # A model that has learnt little may give corners in any order, and far outside the image.
        corners = np.clip(np.reshape(box, (2, 2)), 0, image.size)
        left, top, right, bottom = np.sort(corners, axis=0).ravel().tolist()
        corner = left + scale, top
        draw.rectangle([left, top, right, bottom], outline=colour, width=round(scale))
        draw.rectangle(draw.textbbox(corner, text, font), fill=colour)
        draw.text(corner, text, "white", font)
    return np.asarray(image)


def _name_and_number(label: str | float, classes: Sequence[str]) -> tuple[str, int]:
    """What to write beside a box, and a number that is the same for all boxes of its class."""
    if isinstance(label, str):
        return label, classes.index(label) if label in classes else zlib.crc32(label.encode())
    index = int(label)
    return classes[index] if 0 <= index < len(classes) else str(index), index


def draw_mask(
    pixels: np.ndarray, mask: np.ndarray, outlined: np.ndarray | None = None
) -> np.ndarray:
    """Tints each class but the background. `mask` is stretched to the image."""
    size = pixels.shape[1::-1]
    mask = np.asarray(Image.fromarray(mask).resize(size, Image.Resampling.NEAREST)).astype(int)
    tints = np.array([ImageColor.getrgb(colour) for colour in _COLOURS])[(mask - 1) % len(_COLOURS)]
    drawn = np.where(_is_marked(mask)[..., None], 0.55 * pixels + 0.45 * tints, pixels).astype(
        np.uint8
    )
    if outlined is not None:
        labels = Image.fromarray((outlined * _is_marked(outlined)).astype(np.uint8))
        grown = labels.filter(ImageFilter.MaxFilter(3 + max(size) // 800 * 2))
        drawn[np.asarray(grown) != np.asarray(labels)] = 255, 230, 0
    return drawn


def _is_marked(mask: np.ndarray) -> np.ndarray:
    return (mask > 0) & (mask != IGNORED)


def contact_sheet(pictures: Sequence[tuple[np.ndarray, str]]) -> Image.Image:
    columns = math.ceil(math.sqrt(len(pictures)))
    tile = max(_TILE, pictures[0][0].shape[1])
    width, height = tile + 4, tile + _CAPTION
    sheet = Image.new(
        "RGB", (columns * width, math.ceil(len(pictures) / columns) * height), "white"
    )
    for nth, (pixels, caption) in enumerate(pictures):
        left, top = nth % columns * width + 2, nth // columns * height
        sheet.paste(
            Image.fromarray(pixels).resize((tile, tile), Image.Resampling.NEAREST), (left, top)
        )
        ImageDraw.Draw(sheet).text(
            (left, top + tile + 1), caption[: tile // 7], "black", font_size=12
        )
    return sheet


def is_contact_sheet(content: bytes) -> bool:
    """By its layout: rows of square tiles with captions, in white columns."""
    with contextlib.suppress(OSError, ValueError, Image.DecompressionBombError):
        sheet = Image.open(io.BytesIO(content), formats=["PNG"])
        for columns in range(1, sheet.width // (_TILE + 4) + 1) if sheet.mode == "RGB" else ():
            width, spare = divmod(sheet.width, columns)
            rows, below = divmod(sheet.height, width - 4 + _CAPTION)
            if not spare and not below and rows in (columns, columns - 1):
                edges = np.asarray(sheet).reshape(sheet.height, columns, width, 3)[:, :, :2]
                return bool((edges[: width - 4] == 255).all())
    return False
