import csv
import json
import pathlib
import re
import shutil
import subprocess
import sys
import time
import urllib.request

import numpy as np
import pytest
from PIL import Image

from tests import samples
from trainer.cli.main import main
from trainer.cluster import launcher


@pytest.fixture(scope="module")
def run(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    bindings = {
        "TRAIN_STEPS": 80,
        "LEARNING_RATE": 0.01,
        "STEPS_PER_LOOP": 10,
        "CHECKPOINT_EVERY": None,
        "Optimization.ema_decay": 0.9,
    }
    assert (
        main(
            samples.command_line(
                "train",
                profile="11:20",
                **samples.tiny_run("classify_small.gin", shapes, folder, **bindings),
            )
        )
        == 0
    )
    assert main(["export", f"--model_dir={folder}", f"--output={folder / 'export'}"]) == 0
    return folder


def predictions(lockstep, run, source, tmp_path, **flags):
    lockstep("predict", model=run / "export", input=source, output=tmp_path / "a.jsonl", **flags)
    return list(map(json.loads, (tmp_path / "a.jsonl").read_text().splitlines()))


def test_predict_gets_the_same_images_right_as_evaluate(run, shapes, tmp_path, lockstep):
    scored = json.loads(lockstep("evaluate", model_dir=run, json=True).out)
    assert scored["loss"] == pytest.approx(samples.logged(run, "validation")[-1]["loss"])
    matrix = np.zeros((3, 3), int)
    for row in predictions(lockstep, run, shapes / "validation", tmp_path):
        assert row.keys() == {"id", "label", "score"}
        matrix[
            samples.CLASSES.index(pathlib.Path(row["id"]).parent.name),
            samples.CLASSES.index(row["label"]),
        ] += 1
    assert matrix.tolist() == scored["confusion_matrix"] == [[4, 1, 0], [0, 4, 1], [1, 0, 4]]


def test_the_export_loads_with_tensorflow_alone(run, shapes):
    script = f"""
import sys, tensorflow as tf
model = tf.saved_model.load({str(run / "export")!r})
image = tf.io.read_file({str(shapes / "train/blue/1.jpeg")!r})
answer = model.signatures["serving_default"](image[None])
assert not {{"tasks", "trainer", "data_io"}} & set(sys.modules)
print(answer["label"].numpy()[0].decode(), len(model.classes.numpy()))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd="/", capture_output=True, text=True)
    assert done.stdout == "blue 3\n", done.stderr


def test_a_class_name_cannot_become_a_formula(run, shapes, tmp_path, lockstep):
    lockstep(
        "predict", model=run / "export", input=shapes / "train/=green", output=tmp_path / "a.csv"
    )
    header, *rows = csv.reader((tmp_path / "a.csv").read_text().splitlines())
    assert (header, {row[1] for row in rows}) == (["id", "label", "score"], {"'=green"})


def test_unlabelled_records_and_lists_can_be_predicted_on(run, tmp_path, lockstep):
    content = samples.encode(samples.picture(channel=2))
    samples.write_records(tmp_path / "test.tfrec", [{"image": [content], "id": [b"abc"]}])
    samples.write(tmp_path / "abc.jpg", content)
    for source in (
        tmp_path / "test.tfrec",
        samples.write(tmp_path / "list.csv", "id\nabc\n"),
        tmp_path / "*.jpg",
    ):
        (row,) = predictions(lockstep, run, source, tmp_path)
        assert "abc" in row["id"]
        assert row["label"] == "blue"


def test_a_bad_image_leaves_earlier_answers_whole(run, tmp_path, lockstep):
    folder = samples.write_images(tmp_path / "in", "a.jpg", "c.jpg")
    samples.write(folder / "b.jpg", "not an image")
    assert len(predictions(lockstep, run, folder, tmp_path, skip_bad=True)) == 2
    before = (tmp_path / "a.jsonl").read_text()
    assert (
        "b.jpg"
        in lockstep(
            "predict", model=run / "export", input=folder, output=tmp_path / "a.jsonl", status=2
        ).err
    )
    assert (tmp_path / "a.jsonl").read_text() == before


def test_odd_images_pack_train_and_predict(shared_data, run, tmp_path, lockstep):
    for name in "ab":
        shutil.copytree(shared_data / "odd-images", tmp_path / "data" / name)
    lockstep("train", **samples.tiny_run("classify_small.gin", tmp_path / "data", tmp_path / "run"))
    assert len(predictions(lockstep, run, shared_data / "odd-images", tmp_path)) == 8


def test_inspect_shows_a_steps_examples_by_name_and_as_pictures(run, shapes, tmp_path, lockstep):
    names = lockstep(
        "inspect", model_dir=run, step=2, contact_sheet=tmp_path / "sheet.png"
    ).out.splitlines()
    assert len(set(names)) == 8
    assert all((shapes / name).is_file() for name in names)
    tile = np.asarray(Image.open(tmp_path / "sheet.png"))[:150, 4:150]
    assert samples.CLASSES[tile.mean(axis=(0, 1)).argmax()] == pathlib.Path(names[0]).parent.name


@pytest.mark.long
def test_tensorboard_starts_and_serves_the_curves(run):
    assert list(run.glob("tensorboard/plugins/profile/*/*.xplane.pb"))
    port = launcher.free_ports(1)[0]
    command = [
        pathlib.Path(sys.executable).with_name("tensorboard"),
        f"--logdir={run}",
        "--host=127.0.0.1",
        f"--port={port}",
        "--load_fast=false",
    ]
    url = f"http://127.0.0.1:{port}/data/plugin/scalars/scalars?run=tensorboard/train&tag=loss"
    direct, points = urllib.request.build_opener(urllib.request.ProxyHandler({})), []
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as board:
        try:
            for _ in range(240):
                try:
                    points = json.load(direct.open(url, timeout=5))
                    break
                except OSError:
                    time.sleep(0.5)
        finally:
            board.kill()
    assert {step: value for _, step, value in points} == pytest.approx(samples.losses(run))


def test_the_report_shows_names_as_text_and_asks_for_nothing(run, lockstep, tmp_path):
    written = (run / "report.html").read_text()
    lockstep("report", model_dir=run)
    again = (run / "report.html").read_text()
    assert (
        re.sub("<h2>Training examples most likely.*?(?=\n<details>)", "", again, flags=re.S)
        == written
    )
    assert "&lt;b&gt;x" in written and "mislabelled" in again
    assert not re.search(r"<b>|<script|(src|href)=\"(?!data:)", again)
    assert written.count("<img") == 3  # The three images in the wrong folder.
