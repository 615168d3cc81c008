"""What could give a wrong result is refused with its cause, and never only mentioned."""

import pytest

from data_io import dataset
from data_io.base.errors import UserError
from data_io.hints import accepting_ambiguity
from tests.layouts import BOX, LINE, boxed, build, coco, meaning, voc
from tests.samples import opened

ANT, BEE, A, B = [("ant", *BOX)], [("bee", *BOX)], LINE.format(0), LINE.format(1)
CLIPPED = [("ant", 20, 8, 40, 20)]
YOLO = {"labels/train/a.txt": A, "labels/val/b.txt": B}
PAIR, THREE = "images/train/a.png images/val/b.png", "a.png b.png c.png"


def config(val="images/val", more=""):
    return {"data.yaml": f"train: images/train\nval: {val}\nnames: [ant, bee]\n{more}"}


def labelled(*labels):
    rows = (f"{name},{label}\n" for name, label in zip(THREE.split(), labels, strict=True))
    return {"t.csv": "image,label\n" + "".join(rows)}


def naming(other):
    return voc().replace("<annotation>", f"<annotation><filename>{other}</filename>")


# By name, with any file or glob to pass: the images, the other files, the cause, the layout that
# settles it if one does, and how it is read then, or for a run that has begun.
DOUBTS = {
    "yolo-validation-absent": (
        PAIR,
        YOLO | config(val="images/valid"),
        "names images/valid as the validation split, and those images are not there",
        None,
        {"train": [ANT]},
    ),
    "yolo-validation-empty": (
        PAIR,
        YOLO | config(val="labels/val"),
        "names labels/val as the validation split",
        None,
        {"train": [ANT]},
    ),
    "yolo-names-disagree/data.yaml": (
        PAIR,
        YOLO | config() | {"labels/train/classes.txt": "bee\nant"},
        "names the classes ant, bee, and .*classes.txt names them bee, ant",
        None,
        {"train": [ANT], "validation": [BEE]},
    ),
    "yolo-labels-lost": (
        PAIR,
        {"labels/train/a.txt": A} | config(),
        "1 of the 1 validation images .* have no label file",
        "yolo",
        {"train": [ANT], "validation": [[]]},
    ),
    "voc-other-filename": (
        "a.png b.png",
        {"a.xml": naming("b.png"), "b.xml": naming("a.png")},
        "2 XML files, such as a.xml, have another image",
        "voc",
        {"train": [ANT, ANT]},
    ),
    "coco-corners-as-sizes": (
        THREE,
        {"a.json": coco(*THREE.split(), bbox=(20, 8, 36, 18))},
        "annotation 1: the box overruns its image, as 3 of 3",
        "coco",
        {"train": [CLIPPED] * 3},
    ),
    "table-corners-as-sizes/t.csv": (
        THREE,
        {"t.csv": "image,x,y,w,h,label\n" + "".join(f"{x},20,8,36,18,ant\n" for x in "abc")},
        "line 2: the box overruns its image",
        "table",
        {"train": [CLIPPED] * 3},
    ),
    "table-two-labels/t.csv": (
        THREE,
        labelled("rust", "scab", "rust scab"),
        "line 4: 'rust scab' could be one class, or several",
        "table",
        {"train": ["rust", "rust scab", "scab"]},
    ),
    "table-slip-among-numbers/t.csv": (
        THREE,
        labelled("0", "1", "l"),
        "line 4: the label 'l' is not a plain whole number",
        "table",
        {"train": ["0", "1", "l"]},
    ),
    "folders-with-a-table-of-splits": (
        "ant/a.png bee/b.png",
        {"t.csv": "path,split\nant/a.png,train\nbee/b.png,test"},
        "line 3 puts bee/b.png in test, and its folder puts it in train",
        "folders",
        {"train": ["ant", "bee"]},
    ),
    "records-glob-lacks-a-shard/train-*": (
        "",
        {f"train-{n}-of-3": [boxed(1, "ant")] for n in (0, 2)},
        "lacks train-1-of-3",
        "tfrecords",
        {"train": [ANT, ANT]},
    ),
    "records-emptied-split": (
        "",
        {"train.record": [boxed(1, "ant")], "val.record": b""},
        "val.record holds no records",
        "tfrecords",
        {"train": [ANT]},
    ),
    "records-emptied-shard": (
        "",
        {"train-0-of-2": [boxed(1, "ant")] * 10, "train-1-of-2": b""},
        "train-1-of-2 holds no records",
        "tfrecords",
        {"train": [ANT] * 10},
    ),
}


@pytest.mark.parametrize("name", DOUBTS)
def test_an_ambiguity_is_refused_unless_it_is_settled_or_the_run_has_begun(tmp_path, name):
    images, files, cause, layout, reading = DOUBTS[name]
    path = build(tmp_path, images, files) / name.partition("/")[2]
    with pytest.raises(UserError, match=cause) as refusal:
        opened(path)
    with accepting_ambiguity():
        assert meaning(opened(path)) == reading
    assert ("--layout" in refusal.value.message) == bool(layout)
    if layout:
        assert f"--layout={layout}." in refusal.value.message
        assert meaning(opened(path, layout=layout)) == reading


HARMLESS = {
    "yolo-names-a-test-split-that-was-not-exported": (
        PAIR,
        YOLO | config(more="test: images/test"),
        {"train": [ANT], "validation": [BEE]},
    ),
    "yolo-with-a-background": (
        THREE,
        {"a.txt": A, "b.txt": A, "classes.txt": "ant"},
        {"train": [[], ANT, ANT]},
    ),
    "boxes-fit-the-image-and-not-its-stale-size": (
        THREE,
        {"a.json": coco(*THREE.split(), size=(10, 10))},
        {"train": [ANT] * 3},
    ),
    "folders-confirm-a-label-of-two-words": (
        "rust/a.png scab/b.png rust+scab/c.png",
        labelled("rust", "scab", "rust+scab"),
        {"train": ["rust", "rust+scab", "scab"]},
    ),
    "a-glob-chooses-some-shards/train-[02]-*": (
        "",
        {f"train-{n}-of-3": [boxed(1, "ant")] for n in (0, 2)},
        {"train": [ANT, ANT]},
    ),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_what_is_read_rightly_all_the_same_is_not_refused(tmp_path, name):
    images, files, reading = HARMLESS[name]
    assert meaning(opened(build(tmp_path, images, files) / name.partition("/")[2])) == reading


@pytest.mark.parametrize(
    ("images", "cause"),
    [("Ant/1.png bee/2.png", "'Ant', and --data has 'ant'"), ("0/1.png 1/2.png", "one numbers")],
)
def test_mixed_data_cannot_add_a_class_under_a_second_name(tmp_path, images, cause):
    own = opened(build(tmp_path / "own", "ant/1.png bee/2.png"))["train"]
    other = opened(build(tmp_path / "other", images))["train"]
    with pytest.raises(UserError, match=cause):
        dataset.mix_sources(own, {"other": other}, {"other": 0.5})
