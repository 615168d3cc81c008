"""Masks get the one palette that their values and their list of classes support, or are refused."""

import json

import numpy as np
import pytest
from PIL import Image, ImageFilter

from data_io import dataset
from data_io.base.errors import UserError
from data_io.hints import Hints, MaskPalette
from data_io.images import image_files
from data_io.schema import Schema
from tests import samples
from tests.samples import encode, write

FORMATS = {"png": "PNG", "tif": "TIFF", "jpg": "JPEG"}
PHOTO = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)


def stripes(*values, dtype=np.uint8):
    """A mask of 40x24 with a stripe of each value but the first, which fills the rest."""
    columns = np.array([values[0]] * 40, dtype)
    for nth, value in enumerate(values[1:]):
        columns[4 * nth : 4 * nth + 4] = value
    return np.repeat(columns[None], 24, axis=0)


def smoothed(mask):
    return np.asarray(Image.fromarray(mask).filter(ImageFilter.SMOOTH))


def lay_out(root, masks, classes=None, extension="png"):
    for nth, mask in enumerate(masks):
        image = mask if isinstance(mask, Image.Image) else Image.fromarray(mask)
        write(root / f"images/{nth}.png", encode(samples.picture(nth, (40, 24)), "PNG"))
        write(root / f"masks/{nth}.{extension}", encode(image, FORMATS[extension]))
    if classes:
        write(root / "classes.txt", classes)
    return root


def opened(path, **hints):
    hints = Hints(**{"masks": True} | hints)
    return dataset.open_splits(str(path), dataset.DataOptions(), hints=hints)


def masks_of(source):
    examples = sorted(source.examples(), key=lambda example: example["id"])
    return [np.asarray(image_files.load_image(example["mask"])) for example in examples]


def with_palette(mask):
    image = Image.fromarray(mask)
    image.putpalette([0, 0, 0, 128, 0, 0, 128, 128, 128])
    return image


ONE_HOT = stripes((1, 0, 0), (0, 1, 0), (0, 0, 1))
OBJECTS = [stripes(*range(count)) for count in (4, 6, 9)]
THREE = stripes(0, 1, 2)
EVEN = stripes(2, 1, 0)


@pytest.mark.parametrize(
    ("mask", "classes", "names", "expected"),
    [
        (EVEN, "soil\ncrop\nweed", "soil crop weed", EVEN),
        (THREE, "normal\ncrack\nrust", "normal crack rust", THREE),
        (THREE, "0 soil\n1 crop\n2 weed", "soil crop weed", THREE),
        (THREE, "background\na\nb\nc", "background a b c", THREE),
        (stripes(0, 1, 3), "a\nb\nc", "background a b c", stripes(0, 1, 3)),
        (stripes(0, 40, 80), "background\na\nb", "background a b", THREE),
        (stripes(0, 128, 255), "a\nb", "background a b", THREE),
        (stripes(0, 1, 255), "background\na\nb", "background a b", stripes(0, 1, 255)),
        (stripes(0, 255), "0 sound\n1 crack", "sound crack", stripes(0, 1)),
        (stripes(2, 1, 3), "pet\nbackground\nedge", "background pet edge", THREE),
        (stripes(2, 1, 3), "1 pet\n2 background\n3 ignore", "background pet", stripes(0, 1, 255)),
        (stripes(1, 2), "1 land\n2 sea", "background land sea", stripes(1, 2)),
        (stripes(0, 1, 2, 9), "1 a\n2 a\n3-9 b", "background a b", stripes(0, 1, 1, 2)),
        (stripes(0, 1, 2), "0 void\n1 a\n2 b", "background a b", stripes(255, 1, 2)),
        (ONE_HOT, "background #010000\na #000100\nb #000001", "background a b", THREE),
        (with_palette(THREE), "x:0,0,0::\na:128,0,0::\nb:128,128,128::", "x a b", THREE),
        (THREE, "name,id,r,g,b\nx,0,0,0,0\na,1,9,0,0\nb,2,0,9,0", "x a b", THREE),
        (smoothed(stripes(0, 255)), "crack", "background crack", stripes(0, 1)),
        (smoothed(stripes(255, 0)), "255 background\n0 a", "background a", stripes(0, 1)),
        (smoothed(stripes(0, 90)), "0-44 background\n45-255 a", "background a", stripes(0, 1)),
        (THREE, "0.png,cat\n1.png,dog", None, THREE),
    ],
)
def test_declared_classes_get_their_values(mask, classes, names, expected, tmp_path):
    source = opened(lay_out(tmp_path, [mask], classes))["train"]
    unnamed = ["background", "class 1", "class 2"]
    assert list(source.schema.legend.names) == (names.split() if names else unnamed)
    np.testing.assert_array_equal(masks_of(source), [expected])
    assert Schema.from_json(json.loads(json.dumps(source.schema.to_json()))) == source.schema


@pytest.mark.parametrize(
    ("masks", "classes", "message"),
    [
        ([smoothed(stripes(0, 255)), stripes(0, 1)], None, "1.png marks pixels with 1"),
        ([THREE, stripes(0, 255)], None, "with 1, and .*1.png with 255"),
        ([THREE, stripes((0, 0, 0), (128, 0, 0))], None, "with 1, and .* with #800000"),
        ([THREE, stripes(0, 128, 255)], None, "with 1, and .* with 128"),
        ([stripes(2, 1, 3)], None, "what the background is. The masks hold 1, 2, 3"),
        ([stripes(2, 1, 3)], "pet\noutside\nedge", "which values stand for pet"),
        ([ONE_HOT], None, "what the background is"),
        ([ONE_HOT], "background\na\nb", "which values stand for"),
        (OBJECTS, None, "Each object seems to have a value of its own"),
        ([stripes(0, n, n + 1) for n in (1, 3, 5)], None, "Each object seems"),
        (OBJECTS, "cell", "which values stand for cell"),
        ([THREE], "crack\nrust\ndent", "could be 'crack' or an unlisted background"),
        ([stripes(0, 40, 80)], "crack\nrust\ndent", "could be 'crack' or an unlisted"),
        ([THREE], "a\nb\nc\nd", "which values stand for"),
        ([stripes(0, 255)], "background\na\nb", "which values stand for"),
        ([stripes(0, 40, 80)], "1 a\n2 b", "0.png has 40, of no class"),
        ([THREE], "1-5 a\n2 b", "'b' has the value of 'a'"),
        ([THREE], "0-2 background", "There are 1 classes"),
    ],
)
def test_masks_in_doubt_are_refused(masks, classes, message, tmp_path):
    with pytest.raises(UserError, match=message):
        opened(lay_out(tmp_path, masks, classes))


def test_a_range_merges_objects_even_beyond_those_of_training(tmp_path):
    palette = opened(lay_out(tmp_path / "a", OBJECTS, "1-999 cell"))["train"].schema.legend
    other = lay_out(tmp_path / "b", [stripes(0, 1, 77)])
    source = opened(other, is_other_data=True, mask_palette=palette)["train"]
    np.testing.assert_array_equal(masks_of(source), [stripes(0, 1, 1)])


def test_other_binary_masks_may_mark_with_another_value(tmp_path):
    palette = opened(lay_out(tmp_path / "a", [stripes(0, 1)], "crack"))["train"].schema.legend
    other = lay_out(tmp_path / "b", [stripes(0, 255)])
    source = opened(other, is_other_data=True, mask_palette=palette)["train"]
    np.testing.assert_array_equal(masks_of(source), [stripes(0, 1)])


def test_a_class_without_pixels_is_named(tmp_path, capsys):
    opened(lay_out(tmp_path, [stripes(0, 1, 3)], "crack\nrust\ndent"))
    assert "Classes without a pixel: rust." in capsys.readouterr().err


def test_indexes_in_jpegs_are_refused_even_if_they_are_named(tmp_path):
    with pytest.raises(UserError, match="the masks are JPEGs"):
        opened(lay_out(tmp_path, [THREE], "0 background\n1 a\n2 b\n3 c", "jpg"))


def test_floats_are_classes_if_they_are_whole(tmp_path):
    whole = lay_out(tmp_path / "a", [THREE.astype(np.float32)], extension="tif")
    np.testing.assert_array_equal(masks_of(opened(whole, masks=None)["train"]), [THREE])
    with pytest.raises(UserError, match="floating-point pixels that are not whole"):
        opened(lay_out(tmp_path / "b", [THREE.astype(np.float32) / 2], extension="tif"))


def test_a_negative_value_is_ignored_as_advised(tmp_path):
    lay_out(tmp_path, [stripes(0, -1, 1, 2, dtype=np.int32)], extension="tif")
    with pytest.raises(UserError, match=r"DataOptions\.mask_ignore=-1"):
        opened(tmp_path)
    source = opened(tmp_path, mask_ignore=-1)["train"]
    np.testing.assert_array_equal(masks_of(source), [stripes(0, 255, 1, 2)])


@pytest.mark.parametrize("colours", [PHOTO, stripes((255, 255, 255), (0, 0, 0))])
def test_alpha_is_the_mask_of_a_cut_out_or_of_black_ink(colours, tmp_path):
    lay_out(tmp_path, [np.dstack([colours, stripes(0, 255)])])
    np.testing.assert_array_equal(masks_of(opened(tmp_path)["train"]), [stripes(0, 1)])


def test_a_stored_run_keeps_its_palette(tmp_path):
    palette = MaskPalette(("background", "class 1", "class 2", "class 3"), (0, 1, 2, 3), 255)
    lay_out(tmp_path, [stripes(2, 1, 3)])
    source = opened(tmp_path, stored_schema=Schema(legend=palette))["train"]
    assert source.schema.legend == palette
    np.testing.assert_array_equal(masks_of(source), [stripes(2, 1, 3)])


@pytest.mark.parametrize("wants_masks", [True, None])
@pytest.mark.parametrize(
    ("image", "masks", "message"),
    [
        ("b.png", ["b_mask.png", "b_mask_1.png"], "b.png has two masks"),
        ("images/b.png", ["masks/b.png", "masks/b (2).png"], "b.png has two masks"),
        ("images/b.png", ["masks/crack/b.png", "masks/rust/b.png"], "a file for each class"),
        ("images/b.png", ["masks/b_1.png", "masks/b_2.png"], "a file for each class or object"),
    ],
)
def test_several_masks_of_an_image_are_refused(image, masks, message, wants_masks, tmp_path):
    write(tmp_path / image, encode(Image.fromarray(PHOTO), "PNG"))
    for name in masks:
        write(tmp_path / name, encode(Image.fromarray(stripes(0, 255)), "PNG"))
    with pytest.raises(UserError, match=message):
        opened(tmp_path, masks=wants_masks)


def test_masks_that_alternate_with_many_photos_are_no_examples(tmp_path):
    photo = encode(Image.fromarray(PHOTO))
    mask = encode(Image.fromarray(stripes(0, 255)), "PNG")
    for nth in range(100):
        write(tmp_path / f"{'ab'[nth % 2]}/{nth}.jpg", photo)
        write(tmp_path / f"{'ab'[nth % 2]}/{nth}.png", mask)
    write(tmp_path / "a/0 (1).png", mask)
    assert len(opened(tmp_path, masks=False)["train"]) == 100


@pytest.mark.parametrize(
    "kinds", [("labelIds",), ("labelTrainIds",), ("labelIds", "labelTrainIds")]
)
def test_cityscapes_has_the_classes_of_its_benchmark(kinds, tmp_path):
    masks = {"labelIds": stripes(7, 26, 1, 33), "labelTrainIds": stripes(0, 13, 255, 18)}
    withheld = {"labelIds": stripes(0, 1, 3), "labelTrainIds": stripes(255)}
    for split, city in ("train", "ulm"), ("train", "jena"), ("val", "lindau"), ("test", "bonn"):
        name = f"{split}/{city}/{city}_000000_000019"
        image = tmp_path / f"leftImg8bit_trainvaltest/leftImg8bit/{name}_leftImg8bit.png"
        write(image, encode(Image.fromarray(PHOTO), "PNG"))
        prefix = tmp_path / f"gtFine_trainvaltest/gtFine/{name}_gtFine"
        write(prefix.with_name(f"{prefix.name}_polygons.json"), '{"objects": []}')
        files = {kind: (withheld if split == "test" else masks)[kind] for kind in kinds}
        for kind, mask in (files | {"color": ONE_HOT, "instanceIds": THREE}).items():
            path = prefix.with_name(f"{prefix.name}_{kind}.png")
            write(path, encode(Image.fromarray(mask), "PNG"))
    splits = opened(tmp_path, masks=None)
    assert {name: len(source) for name, source in splits.items()} == {"train": 2, "validation": 1}
    schema = splits["train"].schema
    assert not schema.classes
    assert [schema.legend.names[index] for index in (1, 14, 19)] == ["road", "car", "bicycle"]
    np.testing.assert_array_equal(masks_of(splits["validation"]), [stripes(1, 14, 255, 19)])


def runs_of(marked, order="F"):
    edges = np.flatnonzero(np.diff([0, *marked.ravel(order), 0])) + 1
    edges[1::2] -= edges[::2]
    return " ".join(map(str, edges))


def with_runs(root, text):
    for name in ("train_images/a", "train_images/b", "train_images/c", "test_images/d"):
        write(root / f"{name}.jpg", encode(Image.fromarray(PHOTO)))
    write(root / "sample_submission.csv", "ImageId,EncodedPixels\nd.jpg,1 2\n")
    return write(root / "train.csv", text)


@pytest.mark.parametrize("seed", range(3))
def test_run_lengths_give_the_masks_that_they_encode(seed, tmp_path):
    mask = np.random.default_rng(seed).integers(0, 3, (24, 40))
    rows = f"a.jpg,10,{runs_of(mask == 2)}\nb.jpg,2,\na.jpg,2.0,{runs_of(mask == 1)}\n"
    table = with_runs(tmp_path, "ImageId,ClassId,EncodedPixels\n" + rows)
    for path, wants_masks in (table, True), (tmp_path, True), (tmp_path, None):
        (source,) = opened(path, masks=wants_masks).values()
        assert source.schema.legend.names == ("background", "2", "10")
        np.testing.assert_array_equal(masks_of(source), [mask, 0 * mask, 0 * mask])


@pytest.mark.parametrize("header", ["ImageId,EncodedPixels", "img,rle_mask", "image,mask"])
def test_run_lengths_without_classes_are_the_foreground(header, tmp_path):
    with_runs(tmp_path, f"{header}\na.jpg,{runs_of(THREE == 1)}\na.jpg,{runs_of(THREE == 2)}\n")
    np.testing.assert_array_equal(masks_of(opened(tmp_path)["train"])[0], THREE > 0)


def test_images_of_another_table_are_not_taken_for_blank(tmp_path):
    table = with_runs(tmp_path, "ImageId,EncodedPixels\na.jpg,1 5\n")
    write(tmp_path / "val.csv", "ImageId,EncodedPixels\nb.jpg,1 5\n")
    assert len(opened(table)["train"]) == 1


@pytest.mark.parametrize(
    ("runs", "message"),
    [
        ("1 2 3", "line 3 needs"),
        ("0 5", "not within pixels 1 to 960"),
        ("955 7", "not within pixels 1 to 960"),
        ("1 5 3 5", "its runs overlap"),
        (runs_of(THREE == 1, "C"), "go along the rows"),
    ],
)
def test_faulty_run_lengths_are_refused(runs, message, tmp_path):
    with pytest.raises(UserError, match=message):
        opened(with_runs(tmp_path, f"ImageId,EncodedPixels\na.jpg,1 5\nb.jpg,{runs}\n"))


def test_other_columns_beside_run_lengths_are_kept(tmp_path):
    table = with_runs(tmp_path, "ImageId,EncodedPixels,camera\na.jpg,1 5,left\n")
    _, account = dataset.open_with_account(str(table), dataset.DataOptions())
    assert account.contents.unused_columns == {"camera": {"train_images/a.jpg": "left"}}


@pytest.mark.parametrize("order", "FC")
def test_square_images_show_which_way_their_runs_go(order, tmp_path, capsys):
    rows = ["ImageId,EncodedPixels"]
    for nth in range(4):
        marked = np.zeros((24, 24), bool)
        marked[nth : nth + 6, 12:20] = True
        pixels = (PHOTO[:, :24, 0] // 4 + 99 * marked).astype(np.uint8)
        write(tmp_path / f"{nth}.png", encode(Image.fromarray(pixels), "PNG"))
        rows.append(f"{nth}.png,{runs_of(marked, order)}")
    write(tmp_path / "train.csv", "\n".join(rows))
    if order == "C":
        with pytest.raises(UserError, match=r"along the rows.*--layout=table"):
            opened(tmp_path)
    assert len(opened(tmp_path, layout="table" if order == "C" else None)["train"]) == 4
    assert "are read down each column" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["", "train.csv"])
@pytest.mark.parametrize("wants_masks", [True, None])
def test_an_image_and_its_class_in_one_cell_are_refused(name, wants_masks, tmp_path):
    with_runs(tmp_path, "ImageId_ClassId,EncodedPixels\na.jpg_1,1 5\na.jpg_2,\n")
    with pytest.raises(UserError, match=r"line 2 .* 'a\.jpg_1'. Split that column"):
        opened(tmp_path / name, masks=wants_masks)


def discs(*values):
    rows, columns = np.mgrid[:96, :160]
    inside = [np.hypot(rows - 48, columns - 30 - 50 * nth) < 20 for nth in range(len(values))]
    return Image.fromarray(np.select(inside, values).astype(np.uint8))


def shrunk(mask):
    return mask.resize((40, 24), Image.Resampling.BILINEAR)


@pytest.mark.parametrize(
    ("mask", "extension", "classes", "cause"),
    [
        (shrunk(discs(85, 170, 255)), "png", None, "smoothed edges"),
        (shrunk(discs(85, 170, 255)), "png", "85 crack\n170 rust\n255 dent", "smoothed edges"),
        (discs(2).filter(ImageFilter.BoxBlur(1)), "png", None, "1 lies only between"),
        (discs(1, 2, 255).filter(ImageFilter.BoxBlur(1)), "png", None, "smoothed edges"),
        (discs(100, 255), "jpg", None, "are JPEGs"),
    ],
)
def test_soft_masks_of_several_classes_are_refused(mask, extension, classes, cause, tmp_path):
    with pytest.raises(UserError, match=f"{cause}.*nearest neighbour"):
        opened(lay_out(tmp_path, [mask], classes, extension))


@pytest.mark.parametrize("extension", ["png", "jpg"])
@pytest.mark.parametrize("radius", [0, 1, 3, 6])
def test_soft_masks_of_two_plateaus_are_thresholded(radius, extension, tmp_path):
    mask = discs(255, 255).filter(ImageFilter.GaussianBlur(radius))
    lay_out(tmp_path, [mask], extension=extension)
    write(tmp_path / "images/0.png", encode(samples.picture(0, mask.size), "PNG"))
    (read,) = masks_of(opened(tmp_path)["train"])
    assert np.mean(read == (np.asarray(mask) > 127)) > 0.995


def test_a_thin_line_is_a_class(tmp_path):
    lines = stripes(0, 255)
    lines[:, 10:30:4] = 128
    np.testing.assert_array_equal(
        masks_of(opened(lay_out(tmp_path, [lines]))["train"]), [(lines + 1.0) // 128]
    )


def test_ranges_are_advised_only_where_they_work(tmp_path):
    with pytest.raises(UserError) as refusal:
        opened(lay_out(tmp_path / "a", [smoothed(stripes((0, 0, 0), (255, 0, 0), (0, 255, 0)))]))
    assert "classes.txt" not in refusal.value.message
    with pytest.raises(UserError, match="'0-45 background' and '46-255 crack'"):
        opened(lay_out(tmp_path / "b", [smoothed(stripes(0, 90))]))
    write(tmp_path / "b/classes.txt", "0-45 background\n46-255 crack")
    np.testing.assert_array_equal(masks_of(opened(tmp_path / "b")["train"]), [stripes(0, 1)])


def write_pairs(root, image, mask):
    for nth in range(3):
        write(root / image.format(nth), encode(Image.fromarray(PHOTO + nth), "PNG"))
        write(root / mask.format(nth), encode(Image.fromarray(THREE), "PNG"))
    return root


@pytest.mark.parametrize("wants_masks", [True, None])
@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("Task1_Input/{}.png", "Task1_GroundTruth/{}_segmentation.png"),
        ("train/{}.png", "train_labels/{}_L.png"),
        ("train/{}_sat.png", "train/{}_mask.png"),
        ("bilder/{}.png", "masken/{}.png"),
    ],
)
def test_masks_of_other_names_are_no_class(image, mask, wants_masks, tmp_path):
    message = f"{mask.format('.')} looks like the mask of {image.format('.')}"
    with pytest.raises(UserError, match=message):
        opened(write_pairs(tmp_path, image, mask), masks=wants_masks)


def test_camvid_has_masks(tmp_path):
    splits = opened(write_pairs(tmp_path, "train/{}.png", "trainannot/{}.png"), masks=None)
    np.testing.assert_array_equal(masks_of(splits["train"]), [THREE] * 3)
