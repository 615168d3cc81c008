"""However masks are laid out and drawn, each pixel gets its class."""

import json
import re

import numpy as np
import pytest
from PIL import Image, ImageFilter

from data_io import dataset
from data_io.base.errors import UserError
from data_io.hints import Hints
from data_io.images import image_files
from data_io.sources.protocols import class_counts
from tests import samples
from tests.samples import encode, write

PAIRS = [samples.marked(seed) for seed in range(1, 5)]
INDEXES = [np.asarray(mask) for _, mask in PAIRS]
BINARY = [(mask > 0).astype(np.uint8) for mask in INDEXES]
COLOURS = np.array([[0, 0, 0], [0, 0, 128], [128, 0, 0]], np.uint8)


def opened(path, **hints):
    return dataset.open_splits(str(path), dataset.DataOptions(), hints=Hints(masks=True, **hints))


def masks_of(source):
    """In the order of the numbers in their names."""
    found = {int(re.findall(rb"\d+", x["id"])[-1]): x["mask"] for x in source.examples()}
    return [np.asarray(image_files.load_image(found[nth])) for nth in sorted(found)]


def lay_out(root, image="images/{}.jpg", mask="masks/{}.png", draw=Image.fromarray):
    for nth, (picture, _) in enumerate(PAIRS):
        write(root / image.format(nth), encode(picture))
        write(root / mask.format(nth), encode(draw(INDEXES[nth]), "PNG"))
    return root


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{}.jpg", "masks/{}.png"),
        ("parts/{}.jpg", "parts/{}.png"),
        ("{}.jpg", "{}_mask.png"),
        ("train_images/{}.jpg", "train_masks/{}_gt.png"),
        ("img_dir/train/{}.jpg", "ann_dir/train/{}.png"),
        ("train/crack/{}.jpg", "ground_truth/crack/{}_mask.png"),
        ("JPEGImages/{}.jpg", "SegmentationClass/{}.png"),
        ("all/image_{}.jpg", "all/mask_{}.png"),
    ],
)
def test_masks_are_found_beside_their_images_or_in_a_parallel_folder(image, mask, tmp_path):
    np.testing.assert_array_equal(
        masks_of(opened(lay_out(tmp_path, image, mask))["train"]), INDEXES
    )


def with_palette(indexes):
    (image := Image.fromarray(indexes)).putpalette(COLOURS.tobytes())
    return image


def in_alpha(indexes):
    (image := Image.new("RGBA", indexes.shape[::-1])).putalpha(two_levels(indexes))
    return image


def two_levels(indexes):
    return Image.fromarray((indexes > 0).astype(np.uint8) * 255)


@pytest.mark.parametrize(
    ("draw", "expected"),
    [
        (with_palette, INDEXES),
        (lambda x: Image.fromarray(COLOURS[x]), INDEXES),
        (lambda x: Image.fromarray(x * 100), INDEXES),
        (lambda x: Image.fromarray(x.astype(np.uint16)), INDEXES),
        (
            lambda x: Image.fromarray(np.where(x == 2, 255, x)),
            [np.where(x == 2, 255, x) for x in INDEXES],
        ),
        (two_levels, BINARY),
        (in_alpha, BINARY),
        (lambda x: Image.fromarray(x > 0), BINARY),
        (lambda x: Image.fromarray(np.minimum(x, 1)), BINARY),
        (lambda x: two_levels(x).filter(ImageFilter.SMOOTH), BINARY),
    ],
    ids=[
        "palette",
        "colours",
        "levels",
        "deep",
        "ignored",
        "binary",
        "alpha",
        "bits",
        "ones",
        "soft",
    ],
)
def test_each_way_to_draw_a_mask_gives_its_classes(draw, expected, tmp_path):
    np.testing.assert_array_equal(masks_of(opened(lay_out(tmp_path, draw=draw))["train"]), expected)


@pytest.mark.parametrize(
    ("name", "text", "draw"),
    [
        ("classes.txt", "red\nblue\n", Image.fromarray),
        ("_classes.csv", "Pixel Value, Class\n0, background\n1, red\n2, blue\n", Image.fromarray),
        (
            "classes.csv",
            "My list,\n,\nid;name;note\n0.0;background;a\n;;\n2.0;blue;b\n1.0;red;c",
            Image.fromarray,
        ),
        ("labels.txt", "Wert Klasse\n2 blue\n1 red\n", Image.fromarray),
        (
            "class_dict.csv",
            "sep=,\nB,G,R,Name,Id\n0,0,0,background,7\n128,0,0,red,8\n0,0,128,blue,9\n",
            lambda x: Image.fromarray(COLOURS[x]),
        ),
        (
            "labelmap.txt",
            "# x\nbackground:0,0,0::\nred:0,0,128::\nblue:128,0,0::\n",
            lambda x: Image.fromarray(COLOURS[x]),
        ),
    ],
)
def test_a_list_of_classes_names_them(name, text, draw, tmp_path):
    write(lay_out(tmp_path, draw=draw) / name, text)
    (source,) = opened(tmp_path).values()
    assert source.schema.legend.names == ("background", "red", "blue")
    np.testing.assert_array_equal(masks_of(source), INDEXES)


def test_the_background_is_the_class_of_that_name_whatever_its_colour(tmp_path):
    on_white = np.array([[255, 255, 255], [0, 0, 0], [128, 0, 0]], np.uint8)
    lay_out(tmp_path, draw=lambda x: Image.fromarray(on_white[x]))
    write(tmp_path / "classes.txt", "red 0 0 0\nBackground 255 255 255\nblue 128 0 0\n")
    (source,) = opened(tmp_path).values()
    assert source.schema.legend.names == ("Background", "red", "blue")
    np.testing.assert_array_equal(masks_of(source), INDEXES)


@pytest.mark.parametrize(
    ("changed", "message"), [(1, "Index 0 is #000080"), (4, "not its index 0")]
)
def test_palettes_that_an_editor_made_up_are_refused(changed, message, tmp_path):
    lay_out(tmp_path, draw=with_palette)
    for nth in range(changed):
        (image := Image.fromarray(1 - BINARY[nth])).putpalette(COLOURS[1::-1].tobytes())
        write(tmp_path / f"masks/{nth}.png", encode(image, "PNG"))
    with pytest.raises(UserError, match=message):
        opened(tmp_path)


def test_numbers_that_tell_names_apart_stay_in_them(tmp_path):
    write(lay_out(tmp_path) / "classes.txt", "type 2\ntype 1\n")
    assert opened(tmp_path)["train"].schema.legend.names == ("background", "type 2", "type 1")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "names no class"),
        ("id,name\n1,red\nn/a,blue\n", "line 3: 'n/a' is not a number"),
        ("name,id\nred,1\nblue,2\nTotal,3\n", "line 4 is a row of totals"),
        ("id,name\n1,red\n1,blue\n", "line 3: 'blue' has the value of 'red'"),
        ("name,r,g,b\nred,0,0,128\nblue,300,0,0\n", "line 3: it has 300, 0, 0"),
        ("red,0,0,128\nblue,128,0\ngreen,0,9,0\n", "at 'blue,128,0': give a name and its red"),
    ],
)
def test_a_faulty_list_of_classes_is_refused_at_its_line(text, message, tmp_path):
    write(lay_out(tmp_path) / "classes.csv", text)
    with pytest.raises(UserError, match=message):
        opened(tmp_path)


def test_a_table_names_masks_and_a_classifier_passes_over_them(tmp_path):
    rows = (f"a/{n}.jpg;{f'b/{n}.png' * (n != 2)};{'xy'[n % 2]}\n" for n in range(4))
    table = write(
        lay_out(tmp_path, "a/{}.jpg", "b/{}.png") / "t.csv", "Image;Mask;Label\n" + "".join(rows)
    )
    for path in (table, tmp_path):
        np.testing.assert_array_equal(masks_of(opened(path)["train"]), INDEXES)
    (source,) = dataset.open_splits(
        str(table), dataset.DataOptions(), hints=Hints(masks=False)
    ).values()
    assert (list(source.schema.fields), source.schema.classes) == (
        ["image", "label", "id"],
        ("x", "y"),
    )


def test_masks_in_class_folders_are_no_examples_of_the_class(tmp_path):
    for name in ("crack", "dent"):
        lay_out(tmp_path, name + "/{}.jpg", name + "/{}.png")
    splits = dataset.open_splits(str(tmp_path), dataset.DataOptions(), hints=Hints(masks=False))
    assert class_counts(splits["train"]) == {"crack": 4, "dent": 4}


def test_polygons_and_run_lengths_are_drawn_with_the_smaller_on_top(tmp_path):
    shapes = [
        (2, [[4, 4, 8, 4, 8, 6, 4, 6]]),
        (1, [[2, 2, 12, 2, 12, 10, 2, 10]]),
        (2, {"size": [20, 24], "counts": [477, 3]}),
    ]
    document = {
        "images": [{"id": 1, "file_name": "0.jpg", "width": 24, "height": 20}],
        "categories": [{"id": n, "name": x} for n, x in enumerate(["all", "dent", "chip"])],
        "annotations": [
            {"image_id": 1, "category_id": n, "bbox": [2, 2, 5, 5], "segmentation": x}
            for n, x in shapes
        ],
    }
    write(samples.write_images(tmp_path, "0.jpg") / "a.json", json.dumps(document))
    expected = np.zeros((20, 24))
    expected[2:10, 2:12], expected[4:6, 4:8], expected[17:, 23] = 1, 2, 2
    (source,) = opened(tmp_path).values()
    assert source.schema.legend.names == ("background", "dent", "chip")
    np.testing.assert_array_equal(masks_of(source), [expected])
    assert "mask" not in samples.opened(tmp_path)["train"].schema.fields


def test_packing_shrinks_a_mask_with_its_image_and_an_edited_mask_is_read_again(tmp_path, lockstep):
    root = lay_out(tmp_path / "loose")
    lockstep("pack", input=root, output=tmp_path / "small", max_side=25, holdout=0)
    small = masks_of(opened(tmp_path / "small")["train"])
    np.testing.assert_array_equal(small, [mask[1::2, 1::2] for mask in INDEXES])
    opened(root)
    write(root / "masks/0.png", encode(PAIRS[1][1], "PNG"))
    np.testing.assert_array_equal(masks_of(opened(root)["train"])[0], INDEXES[1])


def test_other_data_is_read_by_the_palette_of_training(tmp_path):
    legend = opened(lay_out(tmp_path / "a", draw=lambda x: Image.fromarray(x * 100)))[
        "train"
    ].schema.legend
    other = lay_out(tmp_path / "b", draw=lambda x: Image.fromarray(x // 2 * 200))
    found = masks_of(opened(other, is_other_data=True, mask_palette=legend)["train"])
    np.testing.assert_array_equal(found, [mask // 2 * 2 for mask in INDEXES])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("masks/1.png", None, "1.jpg: it has no mask"),
        ("masks/1.png", encode(Image.new("L", (9, 9)), "PNG"), "it is 50x40, and its mask is 9x9"),
        ("masks/1.png", b"junk", "its mask is .*1.png, and not a JPEG"),
        ("masks/1.png", encode(two_levels(INDEXES[1]), "PNG"), "with 1, and .* with 255"),
    ],
    ids=["missing", "small", "damaged", "spelt otherwise"],
)
def test_a_bad_mask_is_named(name, content, message, tmp_path):
    lay_out(tmp_path, draw=lambda x: Image.fromarray(np.minimum(x, 1)))
    write(tmp_path / name, content) if content else (tmp_path / name).unlink()
    with pytest.raises(UserError, match=message):
        opened(tmp_path)
