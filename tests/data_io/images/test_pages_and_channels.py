"""An image file is read whole or refused. Previews and transparency are no further pictures."""

import cv2
import numpy as np
import pytest
from PIL import Image

from data_io import dataset
from data_io.base.errors import BadExample, UserError
from data_io.hints import Hints
from data_io.images import image_files
from data_io.schema import Schema
from tests.samples import encode, write

NOISE = np.random.default_rng(0).integers(0, 256, (24, 32, 4), np.uint8)
FIRST = Image.fromarray(NOISE[..., :3])
SECOND = Image.fromarray(NOISE[..., 1:])
CUT_OUT = Image.fromarray(np.dstack([FIRST, np.where(NOISE[..., 3] > 99, 255, 0).astype(np.uint8)]))


def pages(kind, later):
    return encode(FIRST.copy(), kind, save_all=True, append_images=[later.copy()])


def opened(root, **hints):
    return dataset.open_splits(str(root), dataset.DataOptions(), hints=Hints(**hints))["train"]


def pixels_of(source):
    examples = sorted(source.examples(), key=lambda example: example["id"])
    return [np.asarray(image_files.load_image(example["image"])) for example in examples]


@pytest.mark.parametrize("kind", ["TIFF", "GIF", "WEBP", "PNG", "MPO"])
def test_further_pages_are_refused_unless_a_run_began_with_them(kind, tmp_path):
    write(tmp_path / "a/1.png", encode(FIRST, "PNG"))
    write(tmp_path / "b/2.png", pages(kind, SECOND))
    assert len(opened(tmp_path, checks_all_pixels=False)) == 2
    with pytest.raises(UserError, match=rf"2\.png: the {kind} has several pages"):
        opened(tmp_path)


def test_further_pages_of_a_mask_are_refused(tmp_path):
    write(tmp_path / "1.png", encode(FIRST, "PNG"))
    marks = Image.new("L", FIRST.size)
    marks.paste(255, (0, 0, 9, 9))
    write(tmp_path / "1_mask.tif", encode(marks, "TIFF", save_all=True, append_images=[marks]))
    with pytest.raises(UserError, match=r"1_mask\.tif, and the TIFF has several pages"):
        opened(tmp_path, masks=True)


@pytest.mark.parametrize(
    "content",
    [
        pages("MPO", FIRST.resize((24, 18))),
        pages("MPO", FIRST.convert("L")),
        pages("MPO", FIRST)[: len(encode(FIRST)) + 110],
        pages("TIFF", FIRST.resize((16, 12))),
        encode(CUT_OUT, "PNG"),
        encode(FIRST.convert("RGBA"), "TIFF"),
        encode(FIRST.convert("CMYK"), "TIFF"),
    ],
    ids=["preview", "gain map", "lost preview", "thumbnail", "cut-out", "opaque", "cmyk"],
)
def test_previews_and_transparency_are_accepted(content):
    image_files.require_one_picture(content)


@pytest.mark.parametrize("kind", ["TIFF", "PNG"])
def test_a_measurement_in_the_fourth_channel_is_refused(kind):
    with pytest.raises(BadExample, match="data in 4 channels"):
        image_files.require_one_picture(encode(Image.fromarray(NOISE), kind))


def test_colour_tiffs_of_10_bits_are_scaled_unless_a_run_began_without(tmp_path):
    values = NOISE[..., :3].astype(np.uint16) * 4
    for name in "ab":
        write(tmp_path / f"{name}/1.tif", cv2.imencode(".tif", values[..., ::-1])[1].tobytes())
    np.testing.assert_array_equal(pixels_of(opened(tmp_path))[0], FIRST)
    earlier = opened(tmp_path, checks_all_pixels=False, stored_schema=Schema())
    np.testing.assert_array_equal(pixels_of(earlier)[0], values >> 8)


def test_further_pages_in_a_column_of_a_table_are_refused(tmp_path):
    write(tmp_path / "1.png", encode(FIRST, "PNG"))
    write(tmp_path / "2.tif", pages("TIFF", SECOND))
    table = write(tmp_path / "t.csv", "photo,size\n1.png,1.5\n2.tif,2.5\n")
    with pytest.raises(UserError, match="the TIFF has several pages"):
        opened(table, tabular=True).check()
