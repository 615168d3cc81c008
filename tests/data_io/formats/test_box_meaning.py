"""Box annotations that could be read in two ways are read in the right one, or asked about."""

import pytest

from data_io.base.errors import UserError
from tests.layouts import BOX, LINE, build, coco, label_map, meaning, voc
from tests.samples import opened

ANT = [("ant", *BOX)]
A = LINE.format(0)


def yolo(root, *lines, names="ant"):
    files = {f"labels/{n}.txt": line for n, line in enumerate(lines)} | {"classes.txt": names}
    return build(root, " ".join(f"images/{n}.png" for n in range(len(lines))), files)


@pytest.mark.parametrize("points", ["0.2 0.3 0.4 0.3 0.3 0.7", "0.2 0.3", "0 0 0.4 0.7 0.4 0.3"])
def test_keypoints_are_not_taken_for_a_polygon(tmp_path, points):
    shape = f"kpt_shape: [{len(points.split()) // 2}, 2]"
    with pytest.raises(UserError, match="keypoints") as refusal:
        opened(yolo(tmp_path, f"{A.strip()} {points}"))
    assert shape in refusal.value.message
    assert meaning(opened(build(tmp_path, files={"data.yaml": shape}))) == {"train": [ANT]}


@pytest.mark.parametrize(
    ("line", "box"),
    [
        (f"{A.strip()} 0.2 0.3 2 0.4 0.3 1 0 0 0", BOX),
        (f"{A.strip()} 0.2 0.3 1 0.4 0.3 1", BOX),
        ("0 0.4 0.4 0.6 0.4 0.6 0.6 0.4 0.6", (16, 8, 24, 12)),
        ("0 0.1 0.2 0.5 0.2 0.3 0.4 0.5 0.8 0.1 0.8", BOX),
    ],
    ids=["visibility", "visibility of 1", "oriented box in the middle", "concave polygon"],
)
def test_a_long_line_is_read_as_what_its_numbers_support(tmp_path, line, box):
    assert meaning(opened(yolo(tmp_path, line))) == {"train": [[("ant", *box)]]}


@pytest.mark.parametrize("folder", ["labels", "labels/val"])
def test_many_labels_without_images_are_refused(tmp_path, folder):
    build(yolo(tmp_path, A, A), files={f"{folder}/lost{n}.txt": A for n in range(6)})
    with pytest.raises(UserError, match=r"6 label files have no image.*--layout=yolo"):
        opened(tmp_path)
    assert meaning(opened(tmp_path, layout="yolo")) == {"train": [ANT, ANT]}


@pytest.mark.parametrize(
    ("images", "files", "layout"),
    [
        ("a.png b.png", {"train.json": coco("a.png"), "minival.json": coco("b.png")}, "coco"),
        ("train/a.png minival/b.png", {"train/a.xml": voc(), "minival/b.xml": voc()}, "voc"),
        ("train/a.png minival/b.png", {"train/a.txt": A, "minival/b.txt": A}, "yolo"),
    ],
)
def test_annotations_of_no_split_do_not_join_a_named_training_split(
    tmp_path, images, files, layout
):
    with pytest.raises(UserError, match=f"minival.*no name gives the split.*--layout={layout}"):
        opened(build(tmp_path, images, files))
    assert len(opened(tmp_path, layout=layout)["train"]) == 2


def test_annotations_of_no_split_are_for_training_beside_a_validation_split(tmp_path):
    build(tmp_path, "a.png b.png", {"boxes.json": coco("a.png"), "val.json": coco("b.png")})
    assert meaning(opened(tmp_path)) == {"train": [ANT], "validation": [ANT]}


def test_a_comment_in_a_list_of_voc_is_no_image(tmp_path):
    build(tmp_path, "a.png", {"a.xml": voc(), "ImageSets/Main/train.txt": "# first batch\na"})
    assert meaning(opened(tmp_path)) == {"train": [ANT]}


def test_yolo_ids_from_one_are_not_skipped_into_their_neighbours_names(tmp_path):
    yolo(tmp_path, LINE.format(1), LINE.format(2), names="ant\nbee")
    with pytest.raises(UserError, match="off by one"):
        opened(tmp_path, skip_bad=True)
    (tmp_path / "classes.txt").unlink()
    build(tmp_path, files={"data.yaml": "names: {1: ant, 2: bee}"})
    assert meaning(opened(tmp_path)) == {"train": [ANT, [("bee", *BOX)]]}


def test_coco_ids_from_zero_are_not_skipped_into_their_neighbours_names(tmp_path):
    document = coco("a.png", "b.png", classes=["ant", "bee"])
    document["annotations"][0]["category_id"] = 0
    with pytest.raises(UserError, match="from 1 to 2, and the labels run from 0 to 1"):
        opened(build(tmp_path, "a.png b.png", {"a.json": document}), skip_bad=True)


@pytest.mark.parametrize(
    "files",
    [
        {"a.json": coco("a.png", classes=["ant", "bee"])},
        {"a.txt": A, "classes.txt": "ant\nbee"},
    ],
)
def test_a_declared_class_without_boxes_is_named(tmp_path, files, capsys):
    opened(build(tmp_path, "a.png", files))
    assert "training has none of: bee." in capsys.readouterr().err


CVAT = (
    "<annotations><meta><job><labels><label><name>ant</name></label><label><name>bee</name></label>"
    '</labels></job></meta><image name="a.png"><box label="ant" xtl="4" ytl="4" xbr="20" ybr="16"/>'
    "</image></annotations>"
)


@pytest.mark.parametrize(
    "files",
    [
        {"a.xml": voc(), "labelmap.txt": "# label:color_rgb\nbackground:0,0,0::\nant:::\nbee:::"},
        {"a.xml": voc(), "label_map.pbtxt": label_map("ant", "bee")},
        {"annotations.xml": CVAT},
    ],
)
def test_a_class_that_only_a_list_beside_the_boxes_has_is_named(tmp_path, files, capsys):
    opened(build(tmp_path, "a.png", files))
    assert "no annotation has, which are left out: bee." in capsys.readouterr().err


def test_many_kitti_labels_without_images_are_refused(tmp_path):
    labels = {f"label_2/{name}.txt": "Car 0 0 0 4 4 20 16 1 1 1 1 1 1 0" for name in "abcd"}
    with pytest.raises(UserError, match="3 label files have no image"):
        opened(build(tmp_path, "image_2/a.png", labels))


def test_a_coco_region_to_ignore_is_not_an_object(tmp_path):
    with pytest.raises(UserError, match=r"`ignore`.*iscrowd"):
        opened(build(tmp_path, "a.png", {"a.json": coco("a.png", ignore=1)}))
    build(tmp_path, files={"a.json": coco("a.png", ignore=1, iscrowd=1)})
    assert next(opened(tmp_path)["train"].examples())["box_crowd"].tolist() == [1]


def test_the_list_of_images_that_fiftyone_writes_is_read(tmp_path):
    build(tmp_path, "data/a.png", {"data/a.txt": A, "obj.names": "ant", "images.txt": "data/a.png"})
    assert meaning(opened(tmp_path)) == {"train": [ANT]}


def test_cvat_marks_crowds_and_difficult_objects_with_attributes(tmp_path):
    flags = '<attribute name="iscrowd">true</attribute><attribute name="difficult">0</attribute>'
    build(tmp_path, "a.png", {"annotations.xml": CVAT.replace('"16"/>', f'"16">{flags}</box>')})
    (example,) = opened(tmp_path)["train"].examples()
    assert (example["box_crowd"].tolist(), example["box_difficult"].tolist()) == ([1], [0])


def test_coco_files_of_two_splits_need_not_be_named_alike(tmp_path):
    files = {"instances_train.json": coco("a.png"), "val.json": coco("b.png")}
    assert meaning(opened(build(tmp_path, "a.png b.png", files))) == {
        "train": [ANT],
        "validation": [ANT],
    }


@pytest.mark.parametrize("images", ["a.png b.png", "ant/a.png bee/b.png"])
def test_a_list_of_no_split_does_not_join_a_named_training_split(tmp_path, images):
    lists = {"train.csv": "image,label\na.png,ant", "holdout.csv": "image,label\nb.png,bee"}
    with pytest.raises(UserError, match=r"b\.png: no name gives the split.*--layout=table"):
        opened(build(tmp_path, images, lists))
    assert len(opened(tmp_path, layout="table")["train"]) == 2
    (tmp_path / "train.csv").rename(tmp_path / "val.csv")
    assert meaning(opened(tmp_path)) == {"train": ["bee"], "validation": ["ant"]}


def voc_with(tags, box=BOX):
    return voc(box).replace("</object>", f"{tags}</object>")


QUARTER_TURN = "<attribute><name>rotation</name><value>90.0</value></attribute>"


@pytest.mark.parametrize(
    "files",
    [
        {"a.xml": voc_with(f"<attributes>{QUARTER_TURN}</attributes>", (6, 2, 18, 18))},
        {"a.xml": voc_with("<angle>0.0</angle>")},
        {"boxes.json": coco("a.png", bbox=BOX, bbox_mode=0)},
        {"boxes.json": coco("a.png", bbox_mode="BoxMode.XYWH_ABS")},
        {"instances_train.json": coco("a.png"), "captions_train.json": {"images": ["a.png"]}},
        {"label/a.txt": "ant 0 0 0 4 4 20 16" + " 0" * 7, "calib/a.txt": "P0: 7 0 6 0 0 7"},
    ],
    ids=["rotation", "no angle", "corners", "sizes", "captions", "calibration"],
)
def test_boxes_are_read_as_their_annotations_say(tmp_path, files):
    assert meaning(opened(build(tmp_path, "a.png", files))) == {"train": [ANT]}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a.xml": voc_with("<angle>0.5</angle>")}, "rotation of 0.5.*--layout=voc"),
        ({"b.json": coco("a.png", rotation=30)}, "rotation of 30.*--layout=coco"),
        ({"b.csv": "path,x,y,w,h,label,angle\na.png,4,4,9,9,ant,30"}, "line 2 has an angle"),
        ({"b.json": coco("a.png", bbox_mode=2)}, "its bbox_mode is 2"),
    ],
)
def test_facts_about_boxes_that_are_not_read_are_refused(tmp_path, files, cause):
    with pytest.raises(UserError, match=cause):
        opened(build(tmp_path, "a.png", files))


def test_kitti_boxes_are_not_given_to_the_other_camera(tmp_path):
    files = {"label_2/a.txt": "ant 0 0 0 4 4 20 16" + " 0" * 7}
    build(tmp_path, "image_2/a.png image_3/a.png", files)
    assert meaning(opened(tmp_path)) == {"train": [ANT]}
