"""A box that is reported as dropped or clipped is so for every task, from every format."""

import numpy as np
import pytest
import tensorflow as tf

from data_io.base.errors import Faults
from data_io.hints import Hints
from data_io.schema import BOX_EDGES
from data_io.sources.options import InputOptions
from data_io.sources.tfrecord import examples, framing, schemas, whole
from tests import samples
from tests.layouts import EDGES, boxed, build, coco, image

# Without width, overrunning, outside, and ordinary. The image is 40 by 20.
BOXES = [(0.5, 0.25, 0.5, 0.75), (0.5, 0.5, 1.25, 1.0), (1.125, 0.25, 1.25, 0.5), (0, 0, 0.5, 0.5)]
NAMES = ["ant", "bee", "ant", "ant"]
KEPT = [("bee", 0.5, 0.5, 1.0, 1.0), ("ant", 0.0, 0.0, 0.5, 0.5)]
PIXELS = (np.array(BOXES) * [40, 20, 40, 20]).tolist()


def record():
    edges = dict(zip(EDGES, np.transpose(BOXES).tolist(), strict=True))
    return edges | {
        "image/encoded": [image()],
        "image/object/class/label": [1, 2, 1, 1],
        "image/object/class/text": [name.encode() for name in NAMES],
        "image/object/is_crowd": [0, 1, 0, 0],
        "image/object/keypoint/x": [float(n) for n in range(8)],
    }


def as_coco():
    annotations = [
        {"image_id": 0, "category_id": 1 + (name == "bee"), "bbox": [x, y, right - x, bottom - y]}
        for name, (x, y, right, bottom) in zip(NAMES, PIXELS, strict=True)
    ]
    return coco("a.png", classes=["ant", "bee"]) | {"annotations": annotations}


def as_yolo():
    return "".join(
        f"{int(name == 'bee')} {(x + right) / 2} {(y + bottom) / 2} {right - x} {bottom - y}\n"
        for name, (x, y, right, bottom) in zip(NAMES, BOXES, strict=True)
    )


ROWS = [(name, *box) for name, box in zip(NAMES, PIXELS, strict=True)]
TABLE = "".join(f"a.png,{','.join(map(str, row))}\n" for row in ROWS)
FORMATS = {
    "records": ("", {"train.record": [record()]}),
    "coco": ("a.png", {"a.json": as_coco()}),
    "voc": ("a.png", {"a.xml": samples.voc_xml(ROWS, (40, 20))}),
    "yolo": ("a.png", {"a.txt": as_yolo(), "classes.txt": "ant\nbee"}),
    "table": ("a.png", {"t.csv": f"image,label,xmin,ymin,xmax,ymax\n{TABLE}"}),
}


def boxes_of(source):
    """As training reads them."""
    requests = tf.data.Dataset.range(1).batch(1).map(lambda indexes: (indexes, indexes))
    ((_, batch),) = source.read(requests, InputOptions())
    names = [source.schema.classes[label] for label in batch["box_label"].to_list()[0]]
    return list(zip(names, *(batch[edge].to_list()[0] for edge in BOX_EDGES), strict=True))


@pytest.mark.parametrize("name", FORMATS)
def test_a_task_gets_boxes_clipped_and_none_without_area(tmp_path, name, capsys):
    assert boxes_of(samples.opened(build(tmp_path, *FORMATS[name]))["train"]) == KEPT
    said = capsys.readouterr().err
    assert "dropped 2 boxes" in said or "2 boxes have no area" in said


def test_every_list_of_a_record_stays_in_step_with_its_boxes(tmp_path):
    background = {"image/encoded": [image("b.png")]}
    rows = [boxed(1, "ant", (0.5, 0.5, 0.5, 0.5)), background, record(), boxed(2, "bee")]
    source = samples.opened(build(tmp_path, files={"train.record": rows}))["train"]
    for field, right in {
        "box_label": [[], [], [1, 0], [1]],
        "box_crowd": [[], [], [1, 0], []],
        "image/object/class/text": [[], [], [b"bee", b"ant"], [b"bee"]],
        "image/object/keypoint/x": [[], [], [2, 3, 6, 7], []],
    }.items():
        assert [x[field].tolist() for x in source.select([field]).examples()] == right


def test_packed_records_do_not_hold_the_dropped_boxes(tmp_path, lockstep):
    build(tmp_path, files={"data/train.record": [record()]})
    lockstep("pack", input=tmp_path / "data", output=tmp_path / "packed", holdout=0)
    source = samples.opened(tmp_path / "packed")["train"]
    assert boxes_of(source) == KEPT
    assert next(source.examples())["image/object/keypoint/x"].tolist() == [2, 3, 6, 7]
    (stored,) = framing.scan(source.shards[0].path, "")
    assert examples.deserialize(stored.payload)[0]["image/object/bbox/xmax"] == [1.0, 0.5]


def test_boxes_of_records_that_stay_whole_are_not_reported_as_dropped(tmp_path, capsys):
    path = build(tmp_path, files={"train.record": [record()]}) / "train.record"
    whole.open_whole({"train": [str(path)]}, schemas.BOX_FIELDS, Faults(), Hints())
    assert "own decoder gets them as they are" in capsys.readouterr().err
