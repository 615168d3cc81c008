"""The pixels, keys and classes of other people's records are understood, or asked about."""

import numpy as np
import pytest
from PIL import Image

from data_io.base.errors import UserError
from data_io.dataset import DataOptions, open_splits
from data_io.hints import Hints, accepting_ambiguity
from data_io.images import image_files
from data_io.schema import Field, Schema
from data_io.sources.tfrecord import schemas
from data_io.sources.tfrecord.schemas import RecordFields
from tasks.segmentation.task import Segmentation
from tests import samples
from tests.layouts import BOX, boxed, build, image, label_map, meaning, of_pixels
from tests.samples import opened

LEVELS = np.random.default_rng(0).integers(0, 256, (8, 8, 3))
SIDES = {"height": [8], "width": [8], "depth": [3]}
ANT = [("ant", *BOX)]
OBJECT = "image/object/"
MASK = np.repeat(np.array([0, 1, 2, 255], np.uint8), 200).reshape(20, 40)


def train_of(root, rows, files=None, **fields):
    build(root, files={"train.tfrecord": rows} | (files or {}))
    return opened(root, fields=RecordFields(**fields))["train"]


def raw(pixels, **keys):
    return [{"image": [pixels.tobytes()], "label": [0], **keys}]


def first(source, name):
    return next(source.examples())[name]


def reopened(root, stored_fields):
    with accepting_ambiguity():
        hints = Hints(stored_schema=Schema(stored_fields))
        return open_splits(str(root), DataOptions(), hints=hints)["train"]


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        *((dtype, LEVELS) for dtype in ("u1", "u2", "i4", "i8", "f2", "f4", "f8")),
        *((dtype, LEVELS / 255) for dtype in ("f2", "f4", "f8")),
        *((dtype, LEVELS / 127.5 - 1) for dtype in ("f2", "f4")),
        *((dtype, LEVELS * 16 - 1024) for dtype in ("i2", "i4", "f4")),
        *(("u2", LEVELS * scale) for scale in (4, 16, 64, 257)),
        ("u2", LEVELS + 29_000),
        ("f4", LEVELS * 0),
    ],
)
def test_raw_pixels_get_the_type_that_their_values_support(tmp_path, dtype, values):
    pixels = values.astype(dtype)
    found = first(train_of(tmp_path, raw(pixels, **SIDES)), "image")
    np.testing.assert_array_equal(found, pixels, strict=True)


@pytest.mark.parametrize("dtype", ["float16", "uint16"])
def test_pixels_that_fit_two_types_are_asked_about(tmp_path, dtype):
    rows = raw((LEVELS / 301).astype("float16"), **SIDES)
    with pytest.raises(UserError, match=r"as uint16, .* as float16.*image_dtype = 'float16'"):
        train_of(tmp_path, rows)
    assert first(train_of(tmp_path, rows, image_dtype=dtype), "image").dtype == dtype
    stored = {"image": Field("uint16", (8, 8, 3), "image", raw=True)}
    assert first(reopened(tmp_path, stored), "image").dtype == "uint16"


@pytest.mark.parametrize("key", ["shape", "image/shape", "img_shape"])
def test_a_stated_shape_may_have_the_channels_first(tmp_path, key):
    pixels = LEVELS.astype("u1").transpose(2, 0, 1)
    found = first(train_of(tmp_path, raw(pixels, **{key: [3, 8, 8]})), "image")
    np.testing.assert_array_equal(found, pixels)


def test_channels_that_are_stored_apart_are_not_scrambled(tmp_path):
    smooth = np.asarray(samples.picture(size=(4, 4)).resize((16, 16), Image.Resampling.BICUBIC))
    sides = {"height": [16], "width": [16], "depth": [3]}
    np.testing.assert_array_equal(first(train_of(tmp_path, raw(smooth, **sides)), "image"), smooth)
    planes = smooth.transpose(2, 0, 1)
    with pytest.raises(UserError, match=r"image_shape = \(3, 16, 16\)"):
        train_of(tmp_path, raw(planes, **sides))
    source = train_of(tmp_path, raw(planes, **sides), image_shape=(3, 16, 16))
    np.testing.assert_array_equal(first(source, "image"), planes)


@pytest.mark.parametrize("rows_before", [0, 101])
def test_a_group_is_a_crowd_except_in_a_run_that_began_otherwise(tmp_path, rows_before):
    rows = [boxed(1)] * rows_before + [boxed(1, **{OBJECT + "group_of": [1]})]
    *_, last = train_of(tmp_path, rows).examples()
    assert last["box_crowd"].tolist() == [1]
    *_, last = reopened(tmp_path, schemas.BOX_FIELDS).examples()
    assert last["box_crowd"].tolist() == []


def test_the_keys_of_ssd_tensorflow_are_read_and_others_are_named(tmp_path, capsys):
    keys = {"label": [1], "label_text": [b"ant"], "difficult": [1], "truncated": [1]}
    row = boxed(1) | {f"{OBJECT}bbox/{key}": values for key, values in keys.items()}
    del row[OBJECT + "class/label"]
    source = train_of(tmp_path, [row])
    assert meaning({"train": source}) == {"train": [ANT]}
    assert first(source, "box_difficult").tolist() == [1]
    assert "read without image/object/bbox/truncated." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("key", "harmless", "meaningful"),
    [("group_of", 0, 1), ("ignore", 0, 1), ("weight", 1.0, 0.0), ("bbox/label", 1, 2)],
)
def test_an_unread_key_that_changes_a_box_is_refused(tmp_path, key, harmless, meaningful):
    rows = [
        boxed(1, "ant", **{OBJECT + key: [value], OBJECT + "is_crowd": [0]})
        for value in (harmless, meaningful)
    ]
    assert len(train_of(tmp_path, rows[:1])) == 1
    with pytest.raises(UserError, match=f"record 2: '{OBJECT}{key}' is .*--layout=tfrecords"):
        train_of(tmp_path, rows)
    assert meaning(opened(tmp_path, layout="tfrecords")) == {"train": [ANT, ANT]}


def test_imagenet_records_with_some_boxes_are_classified(tmp_path):
    named = {"image/class/label": [1], "image/class/text": [b"ant"]}
    row = boxed(1) | named
    row[OBJECT + "bbox/label"] = row.pop(OBJECT + "class/label")
    source = train_of(tmp_path, [row, {"image/encoded": [image()], **named}])
    assert meaning({"train": source}) == {"train": ["ant", "ant"]}


def test_a_key_of_two_types_is_named(tmp_path, capsys):
    train_of(tmp_path, [{"x": [1.0], "age": [3]}, {"x": [1.0], "age": [3.5]}], images=False)
    assert "'age' is not read, since its type differs" in capsys.readouterr().err


def test_a_record_that_lacks_an_input_is_named(tmp_path, lockstep):
    rows = [{"x": [n / 2], "age": [1.0] * (n != 7), "y": [n / 3]} for n in range(20)]
    build(tmp_path, files={"data/train.tfrecord": rows})
    bindings = {
        "RecordFields.images": False,
        "INPUTS": ["x", "age"],
        "OUTPUTS": {"y": "regression"},
    }
    flags = {"data": tmp_path / "data", "model_dir": tmp_path / "run", "holdout": 0}
    printed = lockstep("train", gin_file="arrays.gin", bindings=bindings, status=2, **flags)
    assert "train.tfrecord, record 8: 'age' has 0 values" in printed.err


@pytest.mark.parametrize(
    ("labels", "names", "cause"),
    [
        ([1, 2], "ant\nbee\ncow", "1 could be 'ant' or 'bee'"),
        ([1, 2], "0:ant\n1:bee", "off by one.*first_label = 1"),
    ],
)
def test_names_that_may_be_off_by_one_are_refused(tmp_path, labels, names, cause):
    rows = samples.image_rows(labels, "image/encoded", "image/class/label")
    with pytest.raises(UserError, match=cause):
        train_of(tmp_path, rows, {"labels.txt": names})
    assert meaning({"train": train_of(tmp_path, rows, first_label=1)}) == {"train": ["ant", "bee"]}


def test_a_declared_class_without_boxes_is_named(tmp_path, capsys):
    train_of(tmp_path, [boxed(1)], {"label_map.pbtxt": label_map("ant", "bee", "cow")})
    assert "training has none of: bee, cow." in capsys.readouterr().err


def masked(mask, key=schemas.MASK_KEY):
    return [{"image/encoded": [image(f"{n}.png")], key: [mask]} for n in range(4)]


@pytest.mark.parametrize(
    ("key", "files", "classes"),
    [
        (schemas.MASK_KEY, {}, ["background", "class 1", "class 2"]),
        ("label", {"labels.txt": "soil\ncrop\nweed"}, ["soil", "crop", "weed"]),
        ("mask", {"m.pbtxt": label_map("crop", "weed")}, ["background", "crop", "weed"]),
    ],
)
def test_masks_in_records_are_class_indexes(tmp_path, key, files, classes):
    source = train_of(tmp_path, masked(of_pixels(MASK), key), files)
    np.testing.assert_array_equal(image_files.load_image(first(source, "mask")), MASK)
    assert Segmentation().fit(source)["classes"] == classes


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        (samples.encode(Image.fromarray(MASK).convert("P"), "PNG"), "PNG of mode P"),
        (of_pixels(MASK, "JPEG"), "JPEG of mode L"),
        (of_pixels(MASK[:10]), "40x10, and its image is 40x20"),
        (of_pixels(MASK % 2 * 128), "only the values 0, 128"),
    ],
    ids=["palette", "jpeg", "size", "grey"],
)
def test_masks_in_records_that_are_not_class_indexes_are_refused(tmp_path, mask, cause):
    with pytest.raises(UserError, match=cause):
        Segmentation().fit(train_of(tmp_path, masked(mask)))


def test_pack_shrinks_the_masks_of_records_with_their_images(tmp_path, lockstep):
    build(tmp_path, files={"data/train.tfrecord": masked(of_pixels(MASK))})
    lockstep("pack", input=tmp_path / "data", output=tmp_path / "packed", max_side=20, holdout=0)
    mask = first(opened(tmp_path / "packed")["train"], "mask")
    np.testing.assert_array_equal(image_files.load_image(mask), MASK[1::2, 1::2])


@pytest.mark.parametrize(
    ("files", "label"),
    [
        ({"features.json": {"label": {}, "species": {"names": ["cat", "dog"]}}}, None),
        ({"label.labels.txt": "beagle\npug"}, "species"),
    ],
)
def test_a_label_does_not_get_the_names_of_another_key(tmp_path, files, label):
    rows = [row | {"species": row["label"]} for row in samples.image_rows([0, 1])]
    assert train_of(tmp_path, rows, files, label=label).schema.classes == ("0", "1")


def test_another_value_to_ignore_is_refused_for_masks_in_records(tmp_path):
    build(tmp_path, files={"train.tfrecord": masked(of_pixels(MASK))})
    assert len(opened(tmp_path, mask_ignore=255)["train"]) == 4
    with pytest.raises(UserError, match="255 in place of 2"):
        opened(tmp_path, mask_ignore=2)


def test_further_frames_in_records_are_refused_where_images_are_decoded(tmp_path, lockstep):
    frames = samples.encode(
        samples.picture(0), "GIF", save_all=True, append_images=[samples.picture(1)]
    )
    data = build(tmp_path / "data", files={"train.tfrecord": [{"image": [frames], "label": [0]}]})
    cause = "record 1: the GIF has several pages or frames"
    assert cause in next(opened(data)["train"].faults())
    assert cause in lockstep("pack", input=data, output=tmp_path / "out", holdout=0, status=2).err


def test_bare_names_of_masks_are_not_shifted_by_an_unlisted_background(tmp_path):
    rows = masked(of_pixels(np.pad(MASK[:15, :10], ((0, 5), (0, 30)))))

    def names(text):
        return train_of(tmp_path, rows, {"labels.txt": text}).schema.legend.names

    assert names("crack\nrust") == ("background", "crack", "rust")
    with pytest.raises(UserError, match="could be 'soil' or a background"):
        names("soil\ncrop\nweed")
    assert names("0:soil\n1:crop\n2:weed") == ("soil", "crop", "weed")
