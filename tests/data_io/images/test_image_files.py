"""Every kind of image file is stored and decoded to the same upright RGB pixels."""

import io
import struct
import zlib

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageOps

from data_io.base.errors import BadExample
from data_io.images import decode
from data_io.images.image_files import to_stored_image
from tasks import transforms
from tests.samples import encode

ROWS, COLUMNS = np.mgrid[:48, :64]
RGB = np.stack([ROWS * 5, COLUMNS * 3, ROWS + COLUMNS], axis=2).astype(np.uint8)
SCENE = Image.fromarray(RGB)
GREY = np.repeat(RGB[..., :1], 3, axis=2)
FILES = {
    "jpeg": (encode(SCENE, quality=95), RGB),
    "progressive": (encode(SCENE, quality=95, progressive=True), RGB),
    "grey jpeg": (encode(SCENE.getchannel(0), quality=95), GREY),
    "cmyk": (encode(SCENE.convert("CMYK"), quality=95), RGB),
    "palette": (encode(SCENE.quantize(256), "PNG", transparency=3), RGB),
    "alpha": (encode(SCENE.convert("RGBA"), "PNG"), RGB),
    "grey alpha": (encode(SCENE.getchannel(0).convert("LA"), "PNG"), GREY),
    "16-bit png": (encode(Image.fromarray(RGB[..., 0].astype(np.uint16) * 257), "PNG"), GREY),
    "16-bit tiff": (encode(Image.fromarray(RGB[..., 0].astype(np.uint16) * 257), "TIFF"), GREY),
    "webp": (encode(SCENE, "WEBP", lossless=True), RGB),
    "bmp": (encode(SCENE, "BMP"), RGB),
    "gif": (encode(SCENE, "GIF"), RGB),
    "tiff": (encode(SCENE, "TIFF"), RGB),
}


@tf.function(input_signature=[tf.TensorSpec([], tf.string)])
def through_training_path(content):
    return decode.decode_crop(content, transforms.whole, 40)[0]


def difference(a, b):
    assert np.shape(a) == np.shape(b)
    return np.abs(np.asarray(a, float) - np.asarray(b, float)).mean()


@pytest.mark.parametrize("kind", FILES)
def test_every_kind_of_file_gives_the_same_rgb_pixels(kind):
    content, pixels = FILES[kind]
    for options in ({}, {"decoded": True}):
        assert (
            difference(through_training_path(to_stored_image(content, **options).content), pixels)
            < 4
        )
    if "tiff" not in kind:  # The bare SavedModel gets the bytes as they are.
        assert difference(through_training_path(content), pixels) < 4


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("kind", "endian"), [("JPEG", "<"), ("JPEG", ">"), ("PNG", ">"), ("WEBP", "<")]
)
def test_exif_orientation_is_applied(orientation, kind, endian):
    exif = Image.Exif()
    exif.endian = endian
    exif.update({0x010F: "maker", 0x0112: orientation, 0x0131: "software"})
    content = encode(SCENE, kind, exif=exif, quality=95)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    stored = to_stored_image(content)
    assert (stored.content == content) or kind != "JPEG"
    assert (stored.width, stored.height) == upright.size
    assert difference(through_training_path(stored.content), upright) < 2
    assert (
        difference(through_training_path(to_stored_image(content, 64, True).content), upright) < 2
    )


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_a_large_crop_is_decoded_at_a_smaller_scale(kind):
    content = tf.constant(encode(SCENE.resize((640, 480)), kind))
    crop, size = decode.decode_crop(content, lambda size: tf.constant([80, 160, 320, 400]), 70)
    assert size.numpy().tolist() == [480, 640]
    assert difference(crop, SCENE.resize((100, 80), box=(16, 8, 56, 40))) < 3


def huge_png():
    header = b"IHDR" + struct.pack(">IIBBBBB", 13_000, 13_000, 8, 2, 0, 0, 0)
    return (
        FILES["alpha"][0][:12]
        + header
        + struct.pack(">I", zlib.crc32(header))
        + FILES["alpha"][0][33:]
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"<html>Not found</html>", "not a JPEG"),
        (FILES["jpeg"][0][:-200], "cut short"),
        (FILES["alpha"][0][:-40], "cut short"),
        (huge_png(), "limit of 150,000,000 pixels"),
    ],
    ids=["empty", "text", "cut jpeg", "cut png", "huge"],
)
def test_a_bad_image_gives_its_cause(content, cause):
    with pytest.raises(BadExample, match=cause):
        to_stored_image(content)


def test_the_two_landscapes_decode_alike(shared_data):
    files = [shared_data / "odd-images" / f"Landscape_{n}.jpg" for n in (1, 6)]
    assert difference(*(through_training_path(path.read_bytes()) for path in files)) < 3
