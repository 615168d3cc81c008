"""Small made-up data, and ways to read runs back, for all the tests."""

import io
import json
import pathlib

import numpy as np
import pandas as pd
import pyarrow
import pytest
import tensorflow as tf
import tf_keras
from PIL import Image, ImageDraw

from data_io.dataset import DataOptions, open_splits
from data_io.sources.tfrecord import examples
from tasks import Task
from trainer.store.checkpoints import Checkpoints

ROOT = pathlib.Path(__file__).parent.parent
SHARED = ROOT.parent / "shared" / "data"
CLASSES = ("<b>x", "=green", "blue")  # Names that HTML and spreadsheets would like to run.


def only_quick(cases, *quick):
    """A test's parameters, of which all but these wait for `make test-long`."""
    return [x if x in quick else pytest.param(x, marks=pytest.mark.long) for x in cases]


class Unquoted(str):
    __repr__ = str.__str__


# The shipped recipes, made small and free of batch statistics.
TINY = {
    "arrays.gin": {"mlp.widths": (16,), "mlp.dropout": 0.2},
    "classify_small.gin": {
        "IMAGE_SIZE": 16,
        "small_net.width": 4,
        "small_net.stages": 2,
        "small_net.depth": 1,
        "small_net.norm": "group",
    },
    "detect.gin": {
        "IMAGE_SIZE": 64,
        "small_net.width": 4,
        "small_net.depth": 1,
        "small_net.norm": "group",
        "Detection.head_norm": "group",
        "Detection.head_width": 16,
    },
    "segment.gin": {
        "IMAGE_SIZE": 32,
        "PRETRAINED": None,
        "Segmentation.backbone": Unquoted("@small_net"),
        "Segmentation.decoder_width": 8,
        "small_net.width": 4,
        "small_net.stages": 1,
        "small_net.depth": 1,
        "small_net.norm": "group",
    },
}


def command_line(*arguments, bindings=None, **flags):
    line = [*arguments, *(f"--{k}" if v is True else f"--{k}={v}" for k, v in flags.items())]
    return line + [f"--gin_bindings={name}={value!r}" for name, value in (bindings or {}).items()]


def tiny_run(recipe, data, model_dir, **bindings):
    """The flags of a short training run."""
    short = {"TRAIN_STEPS": 12, "GLOBAL_BATCH_SIZE": 8, "STEPS_PER_LOOP": 2, "CHECKPOINT_EVERY": 4}
    chosen = {**TINY[recipe], **short, **bindings}
    return {"gin_file": recipe, "data": data, "model_dir": model_dir, "bindings": chosen}


def logged(model_dir, split="train"):
    lines = map(json.loads, (pathlib.Path(model_dir) / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["split"] == split]


def losses(model_dir):
    return {line["step"]: line["loss"] for line in logged(model_dir)}


def saved(model_dir):
    return Checkpoints(str(model_dir)).newest().values


def assert_same_bits(model_dir, other):
    first, second = saved(model_dir), saved(other)
    assert first.keys() == second.keys()
    for name, value in first.items():
        np.testing.assert_array_equal(value, second[name], err_msg=name)


def contents(folder):
    """Of every file but an empty lock."""
    found = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    return {path: content for path, content in found.items() if content or path.name != ".lock"}


def opened(path, **options):
    return open_splits(str(path), DataOptions(**options))


def labels_by_name(source):
    return {e["id"].decode(): source.schema.classes[e["label"]] for e in source.examples()}


def encode(image, image_format="JPEG", **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def picture(seed=0, size=(24, 20), channel=None):
    pixels = np.random.default_rng(seed).integers(0, 120, (size[1], size[0], 3), np.uint8)
    if channel is not None:
        pixels[..., channel] += 100
    return Image.fromarray(pixels)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_images(root, *names):
    for seed, name in enumerate(names):
        write(root / name, encode(picture(seed)))
    return root


def write_shapes(root):
    """Three classes told by colour. One validation image of each is in the wrong folder."""
    for offset, split, count in ((0, "train", 15), (100, "validation", 5)):
        for label, name in enumerate(CLASSES):
            for nth in range(count):
                channel = (label + (split == "validation" and nth == 0)) % 3
                image = picture(1000 * label + offset + nth, (40, 30), channel)
                kind = "png" if nth % 3 == 0 else "jpeg"
                write(root / split / name / f"{nth}.{kind}", encode(image, kind))
    return root


def write_records(path, rows, compression=None):
    """With TensorFlow's own writer."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for row in rows:
            writer.write(examples.serialize(row))
    return path


def image_rows(labels, image="image", label="label"):
    return [{image: [encode(picture(n))], label: [value]} for n, value in enumerate(labels)]


def planted(rows, seed=0):
    rng = np.random.default_rng(seed)
    x1, x2 = rng.normal(size=(rows, 4)), rng.normal(50, 10, size=(rows, 2, 3))
    return {
        "x1": x1.astype(np.float32),
        "x2": x2,
        "y1": 1000 + 30 * x1[:, 0] - 2 * x2[:, 1, 2],
        "y2": x1[:, 1:].argmax(axis=1),
    }


def save_arrays(folder, arrays):
    folder.mkdir(parents=True, exist_ok=True)
    for name, values in arrays.items():
        np.save(folder / f"{name}.npy", values)
    return folder


def voc_xml(boxes, size=(96, 64)):
    objects = "".join(
        f"<object><name>{name}</name><bndbox><xmin>{a}</xmin><ymin>{b}</ymin>"
        f"<xmax>{c}</xmax><ymax>{d}</ymax></bndbox></object>\n"
        for name, a, b, c, d in boxes
    )
    declared = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation>{declared}\n{objects}</annotation>"


def write_voc(root):
    """A red rectangle on the left and a blue one on the right. The first image has neither."""
    rng = np.random.default_rng(0)
    for nth in range(32):
        image, boxes = picture(nth, (96, 64)), []
        for name, left in (("red", 2), ("blue", 50)) if nth else ():
            x, y, w, h = (int(v) for v in rng.integers([0, 2, 16, 16], [12, 28, 30, 30]))
            ImageDraw.Draw(image).rectangle([left + x, y, left + x + w - 1, y + h - 1], fill=name)
            boxes.append((name, left + x, y, left + x + w, y + h))
        write(root / "JPEGImages" / f"{nth}.jpg", encode(image))
        write(root / "Annotations" / f"{nth}.xml", voc_xml(boxes))
    for name, numbers in (("train", range(25)), ("val", range(25, 32))):
        write(root / "ImageSets" / "Main" / f"{name}.txt", "\n".join(map(str, numbers)))
    return root


def orders(rows, seed=0):
    """A table with each kind of column, and gaps. Every input has a part in y1 or y2."""
    random = np.random.default_rng(seed)
    weight, town = random.lognormal(0, 1, rows).round(3), random.integers(3, size=rows)
    is_urgent, box = random.random(rows) < 0.5, random.normal(size=(rows, 2)).round(2)
    day = pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(366, size=rows), "D")
    columns = {
        "order_id": [f"{n:05d}" for n in range(rows)],
        "weight": np.where(np.arange(rows) % 20 == 7, np.nan, weight),
        "town": np.where(np.arange(rows) % 25 == 3, None, np.array(["Köln", "=Ulm", "<b>"])[town]),
        "urgent": is_urgent,
        "day": day,
        "box": box.tolist(),
        "y1": (5000 + 300 * np.log(weight) + 400 * town + 200 * box[:, 0]).round(1),
        "y2": np.where(day.dayofweek > 3, "weekend", np.where(is_urgent, "express", "post")),
    }
    return pd.DataFrame(columns)


def marked(seed, size=(50, 40)):
    """An image and its mask: a red and a blue rectangle, unless the seed is a multiple of three."""
    image, mask = picture(seed, size), Image.new("L", size)
    for index, colour in ((1, "red"), (2, "blue")) if seed % 3 else ():
        x, y = np.random.default_rng([seed, index]).integers(0, np.array(size) - 12).tolist()
        for target, fill in ((image, colour), (mask, index)):
            ImageDraw.Draw(target).rectangle([x, y, x + 11, y + 9], fill=fill)
    return image, mask


def write_marked(root):
    """Some are smaller than a tile of 32, and some need several."""
    for nth in range(28):
        split = "train" if nth < 21 else "val"
        pair = marked(nth, [(50, 40), (24, 30), (70, 33)][nth // 3 % 3])
        for folder, image in zip(("images", "masks"), pair, strict=True):
            write(root / folder / split / f"{nth}.png", encode(image, "PNG"))
    write(root / "classes.txt", "background\nred\nblue\n")
    return root


class Regress(Task):
    """y from x, with any model."""

    def __init__(self, make_model=None):
        self._make_model = make_model or (lambda: sequential(tf_keras.layers.Dense(1)))

    def preprocess(self, example, seed):
        return example["x"], example["y"]

    def build_model(self):
        return self._make_model()

    def losses(self, targets, outputs):
        return {"squared": tf.square(outputs[:, 0] - targets)}


def sequential(*layers):
    return tf_keras.Sequential([tf_keras.Input([3]), *layers])


def line_data(rows=16):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(rows, 3)).astype(np.float32)
    return {"x": x, "y": (x @ [1.0, -2.0, 0.5] + 3).astype(np.float32)}


def write_predictions(path, rows, answers=None, rows_per_table=1):
    """Writes the rows as `predict` does those of an `Answers.row`."""
    from data_io.storage.ownership import OutputFile
    from tasks.exhibits import Answers
    from trainer.jobs.predict import prediction_files, prediction_tables

    texts = pyarrow.table({prediction_tables.JSON_COLUMN: list(map(json.dumps, rows))})
    tables = [texts.slice(start, rows_per_table) for start in range(0, len(rows), rows_per_table)]
    prediction_files.write(OutputFile(str(path)), tables, answers or Answers([]))
    return path
