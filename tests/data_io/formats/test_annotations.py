"""Every annotation format gives the same boxes, in the frame of the upright image."""

import json

import numpy as np
import pytest
from PIL import Image

from data_io.base.errors import UserError
from tasks.detection.scoring import true_boxes
from tests import samples
from tests.samples import opened, voc_xml, write

JPEG = samples.encode(samples.picture(size=(100, 50)))
EXPECTED = [("cat", [0.105, 0.2, 0.5, 0.8]), ("dog", [0.6, 0.0, 1.0, 0.5])]  # The dog overhung.
COCO = {
    "images": [{"id": 7, "file_name": "a.jpg"}, {"id": 9, "file_name": "empty.jpg"}],
    "categories": [{"id": 90, "name": "dog"}, {"id": 3, "name": "cat"}],
    "annotations": [
        {"image_id": 7, "category_id": 3, "bbox": [10.5, 10, 39.5, 30]},
        {"image_id": 7, "category_id": 90, "bbox": [60, -5, 50, 30], "iscrowd": 1},
        {"image_id": 7, "category_id": 3, "bbox": [5, 5, 0, 9]},
    ],
}
PIXELS = [("cat", 10.5, 10, 50, 40), ("dog", 60, -5, 110, 25), ("cat", 5, 5, 5, 14)]
YOLO = "0 0.3025 0.5 0.395 0.6\r\n1 0.85 0.2 0.5 0.6\r\n0 0.05 0.2 0 0.1\r\n"
CSV = "".join(f"a.jpg;{';'.join(map(str, box))}\n" for box in PIXELS).replace("10.5", "10,5")
FORMATS = {
    "voc": {
        "xml/a.xml": voc_xml(PIXELS, (100, 50)).encode("utf-16"),
        "xml/empty.xml": voc_xml([], (0, 0)),
    },
    "coco": {"annotations/instances_train.json": json.dumps(COCO).encode("utf-8-sig")},
    "darknet": {
        "images/a.txt": YOLO,
        "obj.names": "cat\ndog\n",
        "train.txt": "data/images/a.jpg\nempty.jpg",
    },
    "yolo": {"labels/a.txt": YOLO, "data.yaml": "names: {0: cat, 1: dog}"},
    "csv": {"boxes.csv": f"filename;kind;xmin;ymin;xmax;ymax\n{CSV}empty.jpg\n"},
}


def build(root, files):
    for name, content in {"images/a.jpg": JPEG, "images/empty.jpg": JPEG, **files}.items():
        write(root / name, content)
    return root


def boxes_of(source):
    return {
        name: [
            (source.schema.classes[label], box.round(4).tolist())
            for label, box in zip(example["box_label"], true_boxes(example), strict=True)
        ]
        for name, example in zip(source.names(range(len(source))), source.examples(), strict=True)
    }


@pytest.mark.parametrize("kind", FORMATS)
def test_every_format_gives_the_same_boxes(tmp_path, kind, capsys):
    source = opened(build(tmp_path, FORMATS[kind]))["train"]
    assert boxes_of(source) == {"images/a.jpg": EXPECTED, "images/empty.jpg": []}
    assert source.schema.classes == ("cat", "dog")
    assert "1 boxes have no area" in capsys.readouterr().err


@pytest.mark.parametrize(("labels", "names"), [([1, 2], "label_map.pbtxt"), ([0, 1], None)])
def test_object_detection_api_records_count_from_one_or_zero(tmp_path, labels, names):
    edges = np.array([box for _, box in EXPECTED]).T.tolist()
    keys = [f"image/object/bbox/{edge}" for edge in ("xmin", "ymin", "xmax", "ymax")]
    row = {"image/encoded": [JPEG], "image/filename": [b"a"], "image/object/class/label": labels}
    if names:
        write(tmp_path / names, "item {\n id: 1\n name: 'cat'\n}\nitem { name: \"dog\" id: 2 }")
    else:
        row["image/object/class/text"] = [b"cat", b"dog"]
    samples.write_records(tmp_path / "train.record", [row | dict(zip(keys, edges, strict=True))])
    assert boxes_of(opened(tmp_path)["train"]) == {"a": EXPECTED}


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("frame", ["stored", "upright"])
def test_boxes_and_pixels_end_in_one_frame(tmp_path, orientation, frame):
    from data_io.images import decode

    image, exif = Image.new("RGB", (100, 50)), Image.Exif()
    image.paste("white", (8, 16, 40, 24))
    exif[0x0112] = orientation
    content = samples.encode(image, exif=exif, quality=95)
    rows, columns = np.nonzero(decode.decode_bytes(content)[..., 0] > 128)
    upright = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    box, size = ([8, 16, 40, 24], (100, 50)) if frame == "stored" else (upright, (50, 100))
    write(tmp_path / "a.jpg", content)
    write(tmp_path / "a.xml", voc_xml([("spot", *box)], size))
    ((_, found),) = boxes_of(opened(tmp_path)["train"])["a.jpg"]
    assert found == pytest.approx(np.array(upright) / [50, 100, 50, 100])


ENTITY = '<!DOCTYPE a [<!ENTITY e "cat">]>' + voc_xml([("&e;", 1, 1, 9, 9)])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.xml": voc_xml([("cat", 50, 1, 10, 9)])}, r"a\.xml, object 1: .* is reversed"),
        ({"gone.xml": voc_xml([("cat", 1, 1, 9, 9)])}, r"gone\.xml: the image 'gone'"),
        ({"a.xml": ENTITY}, r"a\.xml: it declares XML entities"),
        ({"a.xml": "<annotation><object>"}, r"a\.xml: it is not well-formed"),
        (
            {"labels/a.txt": "0 .5 .5 .1 .1\n5 .5 .5 .1 .1", "x.names": "cat"},
            r"a\.txt, line 2: its class 5",
        ),
        ({"labels/a.txt": "0 50 25 10 10"}, r"a\.txt, line 1: .* not fractions"),
        ({"c.json": json.dumps(COCO | {"categories": []})}, r"c\.json, annotation 1: no category"),
    ],
)
def test_a_bad_annotation_is_named(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        opened(build(tmp_path, files))


def test_the_blood_cells_xml_and_csv_give_the_same_boxes(shared_data):
    def all_boxes(path):
        found = (boxes_of(source) for source in opened(path).values())
        return sorted(
            (name[-9:], box) for split in found for name, boxes in split.items() for box in boxes
        )

    from_xml = all_boxes(shared_data / "bccd")
    assert len(from_xml) == 4886
    assert from_xml == all_boxes(shared_data / "bccd-boxes.csv")


@pytest.mark.parametrize("name", ["coco", "yolo-darknet", "yolo-labels", "object-detection-api"])
def test_other_tools_files_load(shared_data, name):
    splits = opened(shared_data / "formats" / name)
    assert all(len(source) == len(list(source.examples())) > 0 for source in splits.values())
    assert any(boxes_of(splits["train"]).values())
