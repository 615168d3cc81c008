"""`predict` writes and draws the answers of a user's own detector."""

import csv
import json

import numpy as np
import pyarrow.parquet
import pytest
import tensorflow as tf
import tf_keras
from PIL import Image

import tasks
import trainer
from data_io.base.errors import UserError
from data_io.images import decode, drawing
from tasks.detection.answers import Detections
from tests import samples
from tests.layouts import boxed, build
from trainer.jobs.predict import prediction_files
from trainer.store.outputs.export_files import METADATA

BLACK = np.zeros((60, 80, 3), np.uint8)
BOX = [10.0, 20.0, 50.0, 40.0]


def drawn(classes=("ant", "bee"), **outputs):
    answers = Detections(classes)
    row = answers.row({"boxes": [BOX], "labels": ["bee"], "scores": [0.9]} | outputs)
    return answers.draw({"scale": np.float32(1), "image": BLACK}, row)


@pytest.mark.parametrize(
    "outputs",
    [
        {"labels": [1]},
        {"labels": [1.0]},
        {"labels": [[1]], "scores": [[0.9]]},
        {"boxes": BOX, "labels": 1, "scores": 0.9},
        {"boxes": [[50.0, 40.0, 10.0, 20.0]]},
        {"boxes": [(BOX / np.array([80, 60, 80, 60])).tolist()]},
        {"boxes": [BOX, BOX], "labels": [1, -1], "scores": [0.9, 0.9], "count": 1.0, "alarm": 1},
    ],
    ids=["index", "float", "columns", "one box", "reversed", "fractions", "padded"],
)
def test_each_form_of_one_detection_is_drawn_alike(outputs):
    right = drawing.draw_boxes(BLACK, [BOX], ["bee"], ["ant", "bee"], [0.9])
    assert right.any()
    np.testing.assert_array_equal(drawn(**outputs), right)


@pytest.mark.parametrize("classes", [(), ("ant",)])
def test_a_label_that_names_no_class_is_drawn_as_it_is(classes):
    numbered = drawing.draw_boxes(BLACK, [BOX], ["3"], list("0123"), [0.9])
    np.testing.assert_array_equal(drawn(classes, labels=[3]), numbered)
    assert drawn(classes, labels=["wasp"])[40, 10:50].any(axis=1).all()


def test_outputs_that_do_not_match_are_refused_with_their_shapes():
    with pytest.raises(UserError, match=r"boxes \[1, 4\], labels \[2\], scores \[1\]"):
        drawn(labels=[0, 1])


def test_an_image_without_boxes_is_a_blank_line_in_parquet_too(tmp_path, monkeypatch):
    monkeypatch.setattr(prediction_files, "_ROW_GROUP_SIZE", 1)
    blank = {"id": "a", "boxes": [], "labels": [], "scores": []}
    rows = [blank, {"id": "b", "boxes": [BOX], "labels": [1], "scores": [0.5]}, blank]
    samples.write_predictions(tmp_path / "boxes.parquet", rows, Detections([]))
    table = pyarrow.parquet.read_table(tmp_path / "boxes.parquet").to_pydict()
    assert (table["label"], table["xmax"]) == ([None, 1, None], [None, 50.0, None])


class OwnDetector(tasks.Task):
    """Its target is the logarithm of the boxes' width, which a box without area would spoil."""

    def preprocess(self, example, seed):
        image = tf.reduce_mean(tf.cast(decode.decode_bytes(example["image"]), tf.float32), [0, 1])
        width = tf.reduce_sum(tf.math.log(example["box_xmax"] - example["box_xmin"]))
        return tf.ensure_shape(image / 255, [3]), width

    def build_model(self):
        return tf_keras.Sequential([tf_keras.layers.Dense(1)])

    def losses(self, targets, outputs):
        return {"width": (targets - outputs[:, 0]) ** 2}

    def postprocess(self, outputs):
        ones = tf.ones_like(outputs)
        return {"boxes": ones[..., None] * BOX, "labels": tf.cast(ones, tf.int32), "scores": ones}


@pytest.mark.long
def test_a_users_detector_trains_on_records_and_its_numbered_labels_are_written(tmp_path, lockstep):
    rows = [boxed(1, "ant"), boxed(2, "bee"), boxed(1, "ant", (0.5, 0.2, 0.5, 0.8))] * 2
    build(tmp_path, "photos/a.png", {"data/train.record": rows, "data/val.record": rows})
    run, export = tmp_path / "run", tmp_path / "export"
    data_options = trainer.DataOptions(score_trained_examples=True)
    settings = trainer.Settings(train_steps=2, global_batch_size=6, data=data_options)
    trainer.train(OwnDetector(), tmp_path / "data", run, settings)
    assert np.isfinite(samples.losses(run)[2])
    trainer.export(OwnDetector(), run, export)
    given = {"model": export, "input": tmp_path / "photos"}
    lockstep("predict", output=tmp_path / "a.jsonl", draw=tmp_path / "drawn", **given)
    lockstep("predict", output=tmp_path / "a.csv", **given)
    assert json.loads((tmp_path / "a.jsonl").read_text())["labels"] == [1]
    (line,) = csv.DictReader((tmp_path / "a.csv").read_text().splitlines())
    assert list(line.values())[1:] == ["1", "1.0", *map(str, BOX)]
    assert Image.open(tmp_path / "drawn/00000-a.jpg").size == (40, 20)

    # An export of version 1 names no class, and is written in the same way.
    metadata = json.loads((export / METADATA).read_text())
    assert (metadata["version"], metadata.pop("answers")["class"]) == (3, "Detections")
    (export / METADATA).write_text(json.dumps(metadata | {"version": 1}))
    lockstep("predict", output=tmp_path / "b.csv", **given)
    assert (tmp_path / "b.csv").read_text() == (tmp_path / "a.csv").read_text()
