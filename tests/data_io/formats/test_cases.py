"""Data as labelling tools and public sets lay it out is read rightly, or refused with the cause."""

import gzip

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from data_io.base.errors import UserError
from data_io.images import decode
from data_io.sources.tfrecord import examples, framing
from data_io.sources.tfrecord.schemas import RecordFields
from tests import samples
from tests.layouts import BOX, LINE, boxed, build, coco, image, label_map, meaning, of_pixels, voc
from tests.samples import opened

ANT, BEE, A, B = [("ant", *BOX)], [("bee", *BOX)], LINE.format(0), LINE.format(1)
NAMES = "names: [ant, bee]\n"
SPLITS = "train: images/train\nval: images/val\n"
PAIR, LABELS = (
    "images/train/a.png images/val/b.png",
    {"labels/train/a.txt": A, "labels/val/b.txt": B},
)
APART = {"train": [ANT], "validation": [BEE]}
FRACTIONS = "ImageID,LabelName,XMin,XMax,YMin,YMax\n{},ant,0.1,0.5,0.2,0.8\n"
PIXELS = np.arange(48, dtype=np.uint8).reshape(4, 4, 3)
SHAPE = {"height": [4], "width": [4], "depth": [3]}


def classified(*labels, texts=(), image_key="image", label_key="label"):
    rows = [{image_key: [image()], label_key: x if isinstance(x, list) else [x]} for x in labels]
    return [
        row | {"image/class/text": [text.encode() for text in texts[n:][:1]]}
        for n, row in enumerate(rows)
    ]


def turned_photo():
    exif = Image.Exif()
    exif[0x0112] = 6
    photo = samples.encode(samples.picture(size=(32, 64)), exif=exif)
    frame = {"image/encoded": [photo], "image/width": [32], "image/height": [64]}
    return [boxed(1, "ant", (0.25, 0.5, 0.5, 0.875), **frame), boxed(1, "ant")]


TFDS = {"label.labels.txt": "round\nsquare\n", "s-train.tfrecord-00000-of-00001": classified(0, 1)}
SLIM = {"image_key": "image/encoded", "label_key": "image/class/label"}
# By name, with any file to pass: the images, the other files, and what they mean.
READ = {
    "coco-fractions": ("a.png", {"a.json": coco("a.png", bbox=(0.1, 0.2, 0.4, 0.6))}, [ANT]),
    "coco-resized": ("a.png", {"a.json": coco("a.png", bbox=(8, 8, 32, 24), size=(80, 40))}, [ANT]),
    "coco-stale-size": ("a.png", {"a.json": coco("a.png", size=(10, 10))}, [ANT]),
    "coco-cvat-rotation": (
        "a.png",
        {"a.json": coco("a.png", bbox=(12, 8, 16, 4), attributes={"rotation": 90})},
        [[("ant", 18, 2, 22, 18)]],
    ),
    "coco-master-and-splits": (
        "a.png b.png c.png",
        {
            "train.json": coco("a.png", "b.png"),
            "val.json": coco("c.png"),
            "trainval.json": coco("a.png", "b.png", "c.png"),
        },
        {"train": [ANT, ANT], "validation": [ANT]},
    ),
    "csv-xywh/t.csv": ("a.png", {"t.csv": "image,x,y,w,h,label\na.png,4,4,16,12,ant"}, [ANT]),
    "csv-centres/t.csv": (
        "a.png",
        {"t.csv": "image,cx,cy,width,height,label\na,.3,.5,.4,.6,ant"},
        [ANT],
    ),
    "csv-one-hot/t.csv": (
        "a.png b.png",
        {"t.csv": "image_id,Rust,scab\na,1,0\nb,0,1"},
        ["Rust", "scab"],
    ),
    "csv-per-split": (
        "train/a.png validation/b.png test/c.png",
        {
            f"sub-{x}-bbox.csv": FRACTIONS.format(y)
            for x, y in zip(("train", "validation", "test"), "abc", strict=True)
        },
        {"train": [ANT], "validation": [ANT], "test": [ANT]},
    ),
    "cvat-xml": (
        "images/a.png",
        {
            "annotations.xml": '<annotations><image name="a.png" width="40" height="20">'
            '<box label="ant" xtl="4" ytl="4" xbr="20" ybr="16"/></image></annotations>'
        },
        [ANT],
    ),
    "folders-training_set": (
        " ".join(
            f"{x}_set/{x}_set/{y}/1.png" for x in ("training", "test") for y in ("ant", "bee")
        ),
        {},
        {"train": ["ant", "bee"], "test": ["ant", "bee"]},
    ),
    "folders-unlabelled-test": (
        "train/ant/1.png train/bee/2.png test/images/3.png",
        {},
        ["ant", "bee"],
    ),
    "folders-with-notes": (
        "ant/1.png bee/2.png",
        {"sizes.csv": "file,width,height\n1.png,40,20\n2.png,40,20", "ant/1.txt": "An ant."},
        ["ant", "bee"],
    ),
    "folders-with-lists": (
        "ant/a.png bee/b.png",
        {"train.txt": "ant/a", "val.txt": "bee/b"},
        {"train": ["ant"], "validation": ["bee"]},
    ),
    "kaggle-folder-images-as-classes": (
        "train_images/a.png train_images/b.png test_images/a.png",
        {
            "train.csv": "image_id,label\na.png,0\nb.png,1",
            "sample_submission.csv": "image_id,label\na.png,0",
        },
        ["0", "1"],
    ),
    "od-empty-first": (
        "",
        {"train.record": [{"image/encoded": [image()]}] * 101 + [boxed(1, "ant")]},
        [[]] * 101 + [ANT],
    ),
    "od-exif-stored-frame": ("", {"train.record": turned_photo()}, [ANT, [("ant", 8, 8, 32, 16)]]),
    "od-map-commented": (
        "",
        {
            "train.record": [boxed(1), boxed(2)],
            "m.pbtxt": label_map("ant", "bee") + "# item { id: 2 name: 'wasp' }",
        },
        [ANT, BEE],
    ),
    "od-zero-based-no-text": (
        "",
        {"train.record": [boxed(0), boxed(1)], "m.pbtxt": label_map("ant", "bee")},
        [ANT, BEE],
    ),
    "slim-last-class-absent": (
        "",
        {
            "train-0-of-1": classified(1, 2, texts=("ant", "bee"), **SLIM),
            "labels.txt": "ant\nbee\ncow",
        },
        ["ant", "bee"],
    ),
    "tfds-parent-folder": (
        "",
        {f"1.0.0/{name}": x for name, x in TFDS.items()},
        ["round", "square"],
    ),
    "tfds-unlabelled-test": (
        "",
        TFDS | {"s-test.tfrecord-00000-of-00001": classified(*[-1] * 12)},
        ["round", "square"],
    ),
    "voc-fractions": ("a.png", {"a.xml": voc((0.1, 0.2, 0.5, 0.8))}, [ANT]),
    "voc-resized-images": ("a.png", {"a.xml": voc((8, 8, 40, 32), (80, 40))}, [ANT]),
    "voc-test-without-xml": (
        "a.png t.png",
        {"a.xml": voc(), "ImageSets/Main/train.txt": "a", "ImageSets/Main/test.txt": "t"},
        [ANT],
    ),
    "voc-vott-lists": (
        "a.png b.png",
        {
            "a.xml": voc(),
            "b.xml": voc(name="bee"),
            "ImageSets/Main/ant_train.txt": "a.png 1",
            "ImageSets/Main/ant_val.txt": "b.png -1",
        },
        APART,
    ),
    "yolo-autosplit/data.yaml": (
        "images/a.png images/b.png",
        {
            "labels/a.txt": A,
            "labels/b.txt": B,
            "one.txt": "./images/a.png",
            "two.txt": "./images/b.png",
            "data.yaml": f"train: one.txt\nval: two.txt\n{NAMES}",
        },
        APART,
    ),
    "yolo-classes-per-folder": (
        "batch1/a.png batch2/b.png",
        {
            "batch1/a.txt": A,
            "batch2/b.txt": A,
            "batch1/classes.txt": "ant\nbee",
            "batch2/classes.txt": "bee\nant",
        },
        [ANT, BEE],
    ),
    "yolo-label-folder": ("image/a.png", {"label/a.txt": B, "data.yaml": NAMES}, [BEE]),
    "yolo-label-studio": (
        "images/a.png",
        {
            "labels/a.txt": B,
            "classes.txt": "ant\nbee",
            "notes.json": {"categories": [{"id": 0, "name": "ant"}]},
        },
        [BEE],
    ),
    "yolo-polygons": (
        "a.png",
        {"a.txt": "1 0.1 0.2 0.5 0.2 0.5 0.7 0.3 0.8", "data.yaml": NAMES},
        [BEE],
    ),
    "yolo-stray-images/data.yaml": (
        f"{PAIR} runs/detect/train/results.png",
        LABELS | {"data.yaml": SPLITS + NAMES},
        APART,
    ),
    "yolo-yaml-booleans": (
        "a.png",
        {"a.txt": A + B + LINE.format(2), "data.yaml": "names: [on, off, 010]"},
        [[(name, *BOX) for name in ("010", "off", "on")]],
    ),
    "yolo-yaml-elsewhere/cfg/data.yaml": (
        "set/images/train/a.png set/images/val/b.png",
        {f"set/{x}": y for x, y in LABELS.items()}
        | {"cfg/data.yaml": f"path: ../set\n{SPLITS}{NAMES}"},
        APART,
    ),
    "yolo-yaml-from-one": (
        "a.png",
        {"a.txt": B + LINE.format(2), "data.yaml": "names: {1: ant, 2: bee}"},
        [ANT + BEE],
    ),
    "yolo-yaml-val-is-test/data.yaml": (
        "images/train/a.png images/test/b.png",
        {
            "labels/train/a.txt": A,
            "labels/test/b.txt": B,
            "data.yaml": f"train: images/train\nval: images/test\n{NAMES}",
        },
        APART,
    ),
}
TWO = "a.png b.png"
REFUSED = {
    "coco-null-name": ("a.png", {"a.json": coco("a.png", classes=[None])}, "whose name is None"),
    "coco-other-shape": (
        "a.png",
        {"a.json": coco("a.png", size=(30, 30))},
        "30x30 image.*40x20.*box_frame",
    ),
    "coco-overlap": (
        f"{TWO} c.png",
        {"train.json": coco("a.png", "b.png"), "val.json": coco("b.png", "c.png")},
        "train.json and .*val.json share 1 images",
    ),
    "coco-and-voc": (
        "a.png",
        {"a.json": coco("a.png"), "a.xml": voc()},
        "--layout=coco.*a.json\n.*--layout=voc",
    ),
    "gbk-names": (
        "a.png",
        {"a.txt": B, "classes.txt": "苹果\n香蕉\n".encode("gbk")},
        "classes.txt, line 1 is not UTF-8.*--encoding",
    ),
    "csv-multi-label/t.csv": (
        TWO,
        {"t.csv": "image,labels\na.png,rust\nb.png,rust scab"},
        "line 3 has several labels",
    ),
    "csv-totals/t.csv": (
        TWO,
        {"t.csv": "image,label\na.png,1\nTotal,1"},
        "line 3 is a row of totals",
    ),
    "csv-units/t.csv": (
        TWO,
        {"t.csv": "image,label,x,y,w,h\n,,px,px,px,px\na,ant,4,4,9,9"},
        "line 2 is a row of units",
    ),
    "csv-thousands/t.csv": (
        TWO,
        {"t.csv": "image;label;x;y;w;h\na;ant;1,024;4;9;9"},
        "'1,024' could have a decimal or a thousands comma",
    ),
    "csv-images-elsewhere/t.csv": ("", {"t.csv": "image,label\na.png,1"}, "--images"),
    "folders-tiny-imagenet": (
        "train/n01/images/1.png train/n02/images/2.png val/images/3.png",
        {"val/val_annotations.txt": "3.png\tn01\t0\t0\t9\t9"},
        "val/val_annotations.txt",
    ),
    "folders-of-no-classes": ("images_1/a.png images_2/b.png", {}, "not named like classes"),
    "folders-against-a-table": (
        "ant/a.png bee/b.png",
        {"t.csv": "path,label\na.png,bee\nb.png,ant"},
        "--layout=folders.*\n.*--layout=table",
    ),
    "coco-emptied": (TWO, {"train.json": "", "val.json": coco("b.png")}, "train.json is empty"),
    "folders-against-boxes": (
        "bee/a.png",
        {"a.json": coco("a.png", classes=["ant", "bee"])},
        "--layout=coco.*\n.*--layout=folders",
    ),
    "folders-wrapped-beside-others": (
        "seg_train/ant/1.png seg_train/bee/2.png seg_test/seg_test/ant/3.png seg_test/pred/4.png",
        {},
        "folder 'seg_test', which is no class",
    ),
    "yolo-renamed-folder": (
        PAIR,
        {"labels/train/a.txt": A, "labels/old/b.txt": B},
        "old/b.txt seems to label images/val/b.png",
    ),
    "od-map-disagrees": (
        "",
        {"train.record": [boxed(1, "ant")], "m.pbtxt": label_map("bee", "ant")},
        "1 is 'bee'.*it is 'ant'",
    ),
    "od-one-id-many-texts": (
        "",
        {"train.record": [boxed(1, "ant"), boxed(1, "bee")]},
        "both 'ant' and 'bee'",
    ),
    "rec-float-list-image": (
        "",
        {"train.record": [{"image": [0.5] * 48, "label": [0]}]},
        r"list of numbers.*image_shape = \(4, 4, 3\)",
    ),
    "rec-missing-shard": (
        "",
        {f"train-0000{n}-of-00004": classified(0) for n in (0, 1, 3)},
        "lacks train-00002-of-00004",
    ),
    "rec-multi-label": ("", {"train.record": classified([0, 1, 1])}, "several labels each"),
    "rec-onehot-bytes-label": ("", {"train.record": classified(b"\1\0\0")}, "one-hot bytes"),
    "rec-sequence-example": (
        "",
        {
            "train.record": framing.frame(
                tf.train.SequenceExample(
                    feature_lists={"feature_list": {"frames": tf.train.FeatureList()}}
                ).SerializeToString()
            )
        },
        "SequenceExample.*frames",
    ),
    "tfds-short-shard": (
        "",
        TFDS | {"dataset_info.json": {"splits": [{"name": "train", "shardLengths": ["3"]}]}},
        "has 2 records.*it has 3",
    ),
    "voc-without-objects": ("a.png", {"a.xml": samples.voc_xml([])}, "no box at all"),
    "yolo-predictions": ("a.png", {"a.txt": "0 .3 .5 .4 .6 .9"}, "sixth number.*read as YOLO"),
}


def built(root, name, images, files):
    return build(root, images, files) / name.partition("/")[2]


@pytest.mark.parametrize("name", READ)
def test_it_is_read_rightly(tmp_path, name):
    *content, right = READ[name]
    found = meaning(opened(built(tmp_path, name, *content)))
    assert found == (right if isinstance(right, dict) else {"train": right})


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_with_the_cause_and_no_advice_to_skip(tmp_path, name):
    *content, message = REFUSED[name]
    with pytest.raises(UserError, match=message) as refusal:
        opened(built(tmp_path, name, *content))
    assert "--skip_bad" not in refusal.value.message


@pytest.mark.parametrize(
    ("name", "options", "right"),
    [
        ("gbk-names", {"encoding": "gbk"}, [[("香蕉", *BOX)]]),
        ("coco-and-voc", {"layout": "voc"}, [ANT]),
        ("coco-other-shape", {"box_frame": "image"}, [ANT]),
        ("folders-against-a-table", {"layout": "table"}, ["ant", "bee"]),
        ("folders-of-no-classes", {"layout": "folders"}, ["images_1", "images_2"]),
        ("od-map-disagrees", {"fields": RecordFields(classes=["ant"])}, [ANT]),
        (
            "od-one-id-many-texts",
            {"fields": RecordFields(label="image/object/class/text")},
            [ANT, BEE],
        ),
    ],
)
def test_the_advice_works(tmp_path, name, options, right):
    assert meaning(opened(built(tmp_path, name, *REFUSED[name][:2]), **options)) == {"train": right}


def test_images_may_lie_elsewhere_and_inspect_accounts_for_every_file(tmp_path, lockstep):
    build(tmp_path, "photos/a.png", {"notes/a.json": coco("a.png"), "notes/README": "Hello"})
    printed = lockstep("inspect", data=tmp_path / "notes", images=tmp_path / "photos")
    assert printed.err.startswith(f"Reading {tmp_path}/notes as COCO annotations: 1 train;")
    for line in ("hold the examples: a.png", "describe them: a.json", "are not data: README"):
        assert f"Files that {line}" in printed.out


def test_a_crowd_column_makes_crowd_regions(tmp_path):
    table = "ImageID,LabelName,XMin,XMax,YMin,YMax,IsGroupOf\na,/m/ant,0.1,0.5,0.2,0.8,1"
    (example,) = opened(build(tmp_path, "a.jpg", {"t.csv": table}) / "t.csv")["train"].examples()
    assert example["box_crowd"].tolist() == [1]


def test_boxes_that_overrun_are_counted_at_every_opening(tmp_path, capsys):
    build(tmp_path, "a.png", {"a.json": coco("a.png", bbox=(20, 8, 36, 18))})
    for _ in range(2):
        opened(tmp_path)
        assert "1 boxes overrun their image" in capsys.readouterr().err


def test_a_cut_compressed_file_is_not_skipped_as_one_example(tmp_path):
    whole = gzip.compress(
        b"".join(
            framing.frame(examples.serialize({"image": [image(f"{n}.png")], "label": [n % 2]}))
            for n in range(200)
        )
    )
    build(tmp_path, files={"a.tfrecord": whole[: len(whole) // 2]})
    with pytest.raises(UserError, match=r"all from here on is lost\. How many"):
        opened(tmp_path, skip_bad=True)


def brightest(source):
    return sorted(int(decode.decode_bytes(x["image"]).numpy().max()) for x in source.examples())


def ramp(low, high, dtype):
    return np.linspace(low, high, 800).reshape(20, 40).astype(dtype)


@pytest.mark.parametrize(
    ("files", "right"),
    [
        (
            {
                "a/10.tif": ramp(0, 1023, "u2"),
                "a/12.png": ramp(0, 4095, "u2"),
                "b/8.tif": ramp(0, 255, "i4"),
            },
            [15, 63, 255],
        ),
        ({"a/signed.tif": ramp(-1000, 1000, "i4"), "b/8.png": ramp(0, 200, "u1")}, [200, 253]),
        ({"a/1.png": ramp(0, 65535, "u2"), "b/2.png": ramp(0, 4095, "u2")}, [15, 255]),
    ],
)
def test_deep_images_are_scaled_by_one_rule(tmp_path, files, right):
    saved = {
        name: of_pixels(x, "TIFF" if name.endswith("tif") else "PNG") for name, x in files.items()
    }
    assert brightest(opened(build(tmp_path, files=saved))["train"]) == right


def test_an_image_that_the_rule_makes_black_is_a_fault(tmp_path):
    files = {"a/1.png": of_pixels(ramp(0, 4095, "u2")), "b/2.png": of_pixels(ramp(0, 9, "u2"))}
    with pytest.raises(UserError, match=r"2\.png: it becomes all black"):
        opened(build(tmp_path, files=files))


@pytest.mark.parametrize(("ink", "ground"), [(0, 255), (255, 0)])
@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_ink_on_a_transparent_ground_shows(tmp_path, ink, ground, kind):
    pixels = np.full((8, 8, 4), [ink, ink, ink, 0], np.uint8)
    pixels[2, :, 3] = 255
    files = {f"{name}/1.png": of_pixels(pixels, kind) for name in "ab"}
    example = next(opened(build(tmp_path, files=files))["train"].examples())
    assert decode.decode_bytes(example["image"])[1:3, 0, 0].numpy().tolist() == [ground, ink]


@pytest.mark.parametrize(
    ("row", "shape"),
    [
        ({"image_raw": [PIXELS.tobytes()], **SHAPE}, None),
        ({"image": [PIXELS.astype("f4").tobytes()], **SHAPE}, None),
        ({"image": [tf.make_tensor_proto(PIXELS).SerializeToString()]}, None),
        ({"image": PIXELS.astype(float).ravel().tolist()}, (4, 4, 3)),
    ],
    ids=["bytes", "raw floats", "serialised", "list"],
)
def test_pixels_in_records_are_read_and_can_be_packed(tmp_path, row, shape, lockstep):
    build(tmp_path, files={"data/train.record": [row | {"label": [1]}]})
    flags = {"bindings": {"RecordFields.image_shape": shape}, "holdout": 0}
    lockstep("pack", input=tmp_path / "data", output=tmp_path / "packed", **flags)
    for name in ("data", "packed"):
        (example,) = opened(tmp_path / name, fields=RecordFields(image_shape=shape))[
            "train"
        ].examples()
        np.testing.assert_array_equal(example["image"], PIXELS)


def test_turned_boxes_are_the_same_after_pack(tmp_path, lockstep):
    build(tmp_path, files={"data/train.record": turned_photo()})
    lockstep("pack", input=tmp_path / "data", output=tmp_path / "packed", holdout=0)
    assert meaning(opened(tmp_path / "packed")) == {"train": READ["od-exif-stored-frame"][2]}


@pytest.mark.parametrize(
    ("names", "fields"),
    [
        ("trainX trainY testX testY", ["X", "Y"]),
        ("x_train y_train_binary x_val y_val_binary", ["x", "y_binary"]),
    ],
)
def test_a_split_may_be_any_word_of_an_arrays_name(tmp_path, names, fields):
    files = {f"{name}.npy": np.zeros(5 if "train" in name else 3) for name in names.split()}
    splits = opened(build(tmp_path, files=files))
    assert sorted((len(x), list(x.schema.fields)) for x in splits.values()) == [
        (3, fields),
        (5, fields),
    ]


def test_a_label_file_without_its_image_is_named_and_is_a_fault_beside_a_bare_image(
    tmp_path, lockstep
):
    root = build(tmp_path, "images/a.png", {"labels/a.txt": A, "labels/b.txt": B})
    assert "labels without an image: labels/b.txt" in lockstep("inspect", data=root).out
    build(tmp_path, "images/b(1).png", {})
    assert (
        "b.txt: it has no image" in lockstep("pack", input=root, output=root / "out", status=2).err
    )
