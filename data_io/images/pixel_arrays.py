"""Recognising the fields and arrays that hold images."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from data_io.schema import Field


def is_image_field(field: Field) -> bool:
    """Returns whether a field can hold encoded images, or uint8 [H, W] or [H, W, C] arrays."""
    if field.dtype == "string":
        return not field.shape
    return field.dtype == "uint8" and is_image_shaped(field) and not has_channels_first(field.shape)


def is_image_shaped(field: Field) -> bool:
    """Returns whether a field has numbers of any type, shaped [H, W], [H, W, C] or [C, H, W]."""
    if field.dtype == "string" or len(field.shape) < 2:
        return False
    return field.shape[2:] in ((), (1,), (2,), (3,), (4,)) or has_channels_first(field.shape)


def has_channels_first(shape: Sequence[int | None]) -> bool:
    """Returns whether a shape is [C, H, W], and cannot be [H, W, C]."""
    return len(shape) == 3 and shape[0] in (1, 3, 4) and (shape[2] or 0) > 4


def image_from_array(pixels: np.ndarray) -> Image.Image:
    """Converts a uint8 [H, W], [H, W, C] or [C, H, W] array to a Pillow image."""
    if has_channels_first(pixels.shape):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.shape[2:] == (1,):
        pixels = pixels[..., 0]
    return Image.fromarray(pixels)
