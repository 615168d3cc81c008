"""One random data set, in every layout, is the same examples. Damaged, it is that or a refusal."""

import json
import random

import pytest

from data_io.base.errors import UserError
from tests import other_layouts, samples
from tests.layouts import SIZE, build, image, label_map, meaning
from tests.samples import opened

CLASSES = ["ant", "bee", "grüne Wanze"]
SPELLINGS = {"train": ["train", "Train", "training"], "validation": ["val", "valid", "Validation"]}


def random_set(rng):
    """(file, split, boxes). As classes, an image has that of its first box."""

    def box(label):
        left, top = rng.randrange(0, 20, 2), rng.randrange(0, 10, 2)
        return label, left, top, left + rng.randrange(4, 20, 2), top + rng.randrange(4, 10, 2)

    return [
        (
            f"{split[0]}{n}.{rng.choice(['png', 'jpg', 'JPG'])}",
            split,
            [box(label), *map(box, rng.sample(CLASSES, rng.randrange(3)))],
        )
        for split in SPELLINGS
        for n, label in enumerate(CLASSES)
    ]


def stem(name):
    return name.rpartition(".")[0]


def as_voc(rows, called, rng):
    lists = {
        f"ImageSets/Main/{called[x]}.txt": "\n".join(stem(n) for n, s, _ in rows if s == x)
        for x in called
    }
    return "JPEGImages/{name}", lists | {
        f"Annotations/{stem(n)}.xml": samples.voc_xml(b, SIZE) for n, _, b in rows
    }


def as_coco(rows, called, rng):
    def document(own):
        ids = dict(zip(CLASSES, rng.sample(range(9), 3), strict=True))
        boxes = [(n, *box) for n, (_, _, boxes) in enumerate(own) for box in boxes]
        return {
            "images": [{"id": n, "file_name": row[0]} for n, row in enumerate(own)],
            "categories": [{"id": ids[name], "name": name} for name in CLASSES],
            "annotations": [
                {"image_id": n, "category_id": ids[x], "bbox": [a, b, c - a, d - b]}
                for n, x, a, b, c, d in boxes
            ],
        }

    return "{split}/{name}", {
        f"annotations/{called[x]}.json": json.dumps(document([r for r in rows if r[1] == x]))
        for x in called
    }


def as_yolo(rows, called, rng):
    def line(name, a, b, c, d):
        return (
            f"{CLASSES.index(name)} {(a + c) / 80} {(b + d) / 40} {(c - a) / 40} {(d - b) / 20}\n"
        )

    place = rng.choice(["{kind}/{split}", "{split}/{kind}"])
    files = {
        f"{place.format(kind='labels', split=called[s])}/{stem(n)}.txt": "".join(
            line(*x) for x in b
        )
        for n, s, b in rows
    }
    train, val = (place.format(kind="images", split=name) for name in called.values())
    described = (
        {"data.yaml": f"train: {train}\nval: {val}\nnames: {CLASSES}"},
        {"classes.txt": "\n".join(CLASSES)},
    )
    return place.replace("{kind}", "images") + "/{name}", files | rng.choice(described)


def as_cvat(rows, called, rng):
    shape = '<box label="{}" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'
    images = (
        f'<image name="{n}" subset="{called[s]}">{"".join(shape.format(*x) for x in b)}</image>'
        for n, s, b in rows
    )
    return "images/{split}/{name}", {
        "annotations.xml": f"<annotations>{''.join(images)}</annotations>"
    }


def as_labelme(rows, called, rng):
    def shapes(boxes):
        return [
            {"label": x, "shape_type": "rectangle", "points": [[c, d], [a, b]]}
            for x, a, b, c, d in boxes
        ]

    return "{split}/{name}", {
        f"{called[s]}/{stem(n)}.json": json.dumps({"shapes": shapes(b), "imagePath": n})
        for n, s, b in rows
    }


def tables(header, lines, called, rng):
    """One with a split column, or one for each split."""
    join = rng.choice(",;\t").join

    def table(header, lines):
        return "\n".join(join(map(str, line)) for line in (header, *lines))

    if rng.random() < 0.5:
        return "images/{name}", {
            "labels.csv": table(["split", *header], [(called[s], *x) for s, *x in lines])
        }
    return "{split}_images/{name}", {
        f"{called[s]}.csv": table(header, [x[1:] for x in lines if x[0] == s]) for s in called
    }


def as_box_table(rows, called, rng):
    lines = [(s, n, x, a, b, c - a, d - b) for n, s, boxes in rows for x, a, b, c, d in boxes]
    return tables(["file", "class", "x", "y", "w", "h"], lines, called, rng)


def as_box_records(rows, called, rng):
    def row(name, boxes):
        names, *edges = zip(*boxes, strict=True)
        keys = [f"image/object/bbox/{edge}" for edge in ("xmin", "ymin", "xmax", "ymax")]
        fractions = {key: [x / SIZE[n % 2] for x in edges[n]] for n, key in enumerate(keys)}
        labels = {
            "label": [CLASSES.index(x) + 1 for x in names],
            "text": [x.encode() for x in names],
        }
        return {
            "image/encoded": [image(name)],
            **fractions,
            **{f"image/object/class/{k}": x for k, x in labels.items()},
        }

    shards = {
        f"{called[s]}.record-{n % 3:05}-of-00003": [row(name, b)]
        for n, (name, s, b) in enumerate(rows)
    }
    return None, shards | {"label_map.pbtxt": label_map(*CLASSES)}


def as_folders(rows, called, rng):
    return rng.choice(
        ["{split}/{label}", "{label}/{split}", "set/{split}_set/{label}"]
    ) + "/{name}", {}


def as_lists(rows, called, rng):
    return "{label}/{name}", {
        f"{called[x]}.txt": "\n".join(f"{b[0][0]}/{n}" for n, s, b in rows if s == x)
        for x in called
    }


def as_class_table(rows, called, rng):
    if rng.random() < 0.5:
        return tables(["image", "label"], [(s, n, b[0][0]) for n, s, b in rows], called, rng)
    lines = [(s, n, *(int(x == b[0][0]) for x in CLASSES)) for n, s, b in rows]
    return tables(["image", *CLASSES], lines, called, rng)


OF_BOXES = [as_voc, as_coco, as_yolo, as_cvat, as_labelme, as_box_table, as_box_records]
OF_CLASSES = [as_folders, as_lists, as_class_table]


def files_of(layout, rows, rng):
    called = {split: rng.choice(names) for split, names in SPELLINGS.items()}
    pattern, files = layout(rows, called, rng)
    encoding, newline = rng.choice(["utf-8", "utf-8-sig", "utf-16"]), rng.choice(["\n", "\r\n"])
    for name, text in files.items():
        files[name] = (
            text.replace("\n", newline).encode(encoding) if isinstance(text, str) else text
        )
    for name, split, boxes in rows if pattern else ():
        files[pattern.format(name=name, split=called[split], label=boxes[0][0])] = image(name)
    return files | {"README.md": "About this set.", "Thumbs.db": b"\0"}


def meant(layout, rows):
    of = sorted if layout in OF_BOXES else lambda boxes: boxes[0][0]
    return {x: sorted(of(boxes) for _, split, boxes in rows if split == x) for x in SPELLINGS}


@pytest.mark.parametrize("layout", OF_BOXES + OF_CLASSES)
@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.long) for n in range(2, 20))]
)
def test_every_layout_gives_the_same_examples(tmp_path, layout, seed):
    rows = random_set(rng := random.Random(seed))
    assert meaning(opened(build(tmp_path, files=files_of(layout, rows, rng)))) == meant(
        layout, rows
    )


def without_an_annotated_image(layout, rows, files, rng):
    """Of records, a shard goes. Folders and YOLO have no list that an image must be in."""
    name = rng.choice(rows)[0]
    del files[next(x for x in files if x.endswith(name) or "-00001-" in x)]
    return [row for row in rows if row[0] != name] if layout in (as_folders, as_yolo) else rows


def with_other_annotations(layout, rows, files, rng):
    """Of the same images, in another layout, with the classes exchanged."""
    other = rng.choice([x for x in (as_voc, as_coco, as_cvat, as_class_table) if x is not layout])
    changed = [
        (n, s, [(CLASSES[CLASSES.index(x) - 1], *edges) for x, *edges in b]) for n, s, b in rows
    ]
    added = other(changed, {split: split for split in SPELLINGS}, rng)[1]
    files |= {f"old/{name}": content for name, content in added.items()}
    return rows


def with_another_list_of_classes(layout, rows, files, rng):
    files["old.names"] = "\n".join(CLASSES[::-1])
    return rows


@pytest.mark.parametrize(
    "damage", [without_an_annotated_image, with_other_annotations, with_another_list_of_classes]
)
@pytest.mark.parametrize("layout", OF_BOXES + OF_CLASSES)
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.long) for n in range(1, 8))]
)
def test_with_a_file_removed_added_or_at_odds_it_is_right_or_refused(
    tmp_path, layout, damage, seed
):
    rows = random_set(rng := random.Random(seed))
    files = files_of(layout, rows, rng)
    rows = damage(layout, rows, files, rng)
    try:
        found = meaning(opened(build(tmp_path, files=files)))
    except UserError as refusal:
        assert str(tmp_path) in refusal.message
    else:
        assert found == meant(layout, rows)


@pytest.mark.parametrize("layout", other_layouts.LAYOUTS)
def test_other_tools_and_sets_are_read_rightly(tmp_path, layout):
    path, splits = layout(tmp_path)
    assert meaning(opened(path)) == splits
