"""`predict` loses no finished row to a stop or a bad file, and writes only what is asked for."""

import json
import os
import shutil
import signal

import numpy as np
import pandas
import pytest
import tensorflow as tf

import trainer
from data_io.images.native import loading
from data_io.input_batches import InputBatch
from tasks.exhibits import Answers
from tests import samples, two_workers
from tests.samples import write
from trainer.cli.main import main
from trainer.jobs.predict import prediction_tables, predictor
from trainer.store.outputs import native_preprocessing


@pytest.fixture
def answered(monkeypatch):
    """The contents that reach the model."""
    seen, predict = [], predictor.Predictor.predict

    def noting(self, fields):
        seen.extend(fields["image"].numpy())
        return predict(self, fields)

    monkeypatch.setattr(predictor.Predictor, "predict", noting)
    monkeypatch.setattr(predictor, "_ENCODED_BATCH_SIZE", 4)
    return seen


def test_bad_files_are_listed_and_the_other_rows_are_not_made_again(
    classifier, shapes, tmp_path, lockstep, answered
):
    data = shutil.copytree(shapes, tmp_path / "data")
    flags = {"model": classifier / "export", "input": data}
    lockstep("predict", output=tmp_path / "whole.csv", **flags)
    bad = {
        path: path.read_bytes()
        for path in (data / "train/blue/1.jpeg", data / "validation/blue/4.jpeg")
    }
    for path, content in bad.items():
        write(path, content[:-200])
    message = lockstep("predict", output=tmp_path / "out.csv", status=2, **flags).err
    assert all(f"{path}: the image is damaged" in message for path in bad)
    assert "58 finished rows are kept" in message
    assert not (tmp_path / "out.csv").exists()

    for path, content in bad.items():
        write(path, content)
    with open(tmp_path / "out.csv.unfinished", "ab") as file:
        file.write(b'0123456789abcdef01234567{"id": "cut by a ki')
    answered.clear()
    lockstep("predict", output=tmp_path / "out.csv", **flags)
    assert sorted(answered) == sorted(bad.values())
    whole, carried_on = (
        np.genfromtxt(tmp_path / x, str, delimiter=",") for x in ("whole.csv", "out.csv")
    )
    assert (whole[:, :2] == carried_on[:, :2]).all()
    assert not (tmp_path / "out.csv.unfinished").exists()


def test_after_ctrl_c_only_rows_of_the_same_input_and_model_are_kept(
    classifier, shapes, tmp_path, lockstep, answered, monkeypatch
):
    data, export = shutil.copytree(shapes, tmp_path / "data"), tmp_path / "export"
    shutil.copytree(classifier / "export", export)
    flags = {"model": export, "input": data, "output": tmp_path / "out.jsonl"}

    def interrupt():
        """Returns how many rows were finished."""
        with monkeypatch.context() as patch:
            to_table = prediction_tables.from_outputs
            interrupting = lambda *x: signal.raise_signal(2) or to_table(*x)  # noqa: E731
            patch.setattr(prediction_tables, "from_outputs", interrupting)
            message = lockstep("predict", status=130, **flags).err
        count = len(answered)
        assert 0 < count < 60 and f"{count} finished rows" in message
        answered.clear()
        return count

    count = interrupt()
    write(min(data.rglob("*.jpeg")), samples.encode(samples.picture(5)))
    lockstep("predict", **flags)
    assert len(answered) == 60 - count + 1
    answered.clear()
    interrupt()
    metadata = export / "assets.extra/lockstep.json"
    write(metadata, metadata.read_text().replace('"step": 2', '"step": 3'))
    lockstep("predict", **flags)
    assert len(answered) == 60


def test_the_native_kernel_and_two_replicas_give_the_exports_own_answers(
    classifier, shapes, tmp_path, lockstep
):
    if isinstance(reason := loading.load(), str):
        pytest.skip(reason)
    export = tf.saved_model.load(str(classifier / "export"))
    assert native_preprocessing.fastest_predict(export) is not export.predict
    flags = {"model": classifier / "export", "input": shapes, "probabilities": True}
    lockstep("predict", output=tmp_path / "out.jsonl", cpu_replicas=2, **flags)
    rows = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))[:32]
    expected = export.predict({"image": tf.stack([tf.io.read_file(row["id"]) for row in rows])})
    assert [row["probabilities"] for row in rows] == expected["probabilities"].numpy().tolist()


@pytest.mark.long
def test_two_workers_write_what_one_does(classifier, shapes, tmp_path, lockstep, start):
    data = shutil.copytree(shapes, tmp_path / "data")
    write(bad := max(data.rglob("*.jpeg")), b"no image")
    flags = {"model": classifier / "export", "input": data, "skip_bad": True}
    lockstep("predict", output=tmp_path / "one.csv", **flags)
    line = [
        f"--{name}={value}" for name, value in {**flags, "output": tmp_path / "two.csv"}.items()
    ]
    log = start("launch", "--workers=2", "--", "predict", *line).ends_with(0)
    assert str(bad) in log and log.count("Wrote 59 predictions") == 1
    one, two = (pandas.read_csv(tmp_path / name) for name in ("one.csv", "two.csv"))
    pandas.testing.assert_frame_equal(one, two, rtol=1e-5)
    assert not list(tmp_path.glob("*.unfinished"))


def predict_own_file(index, folder, model, data):
    line = samples.command_line("predict", model=model, input=data, output=f"{folder}{index}.csv")
    os._exit(main(line))


def test_workers_with_different_commands_are_refused(classifier, shapes, tmp_path):
    statuses, logs = two_workers.run(
        predict_own_file, tmp_path / "out", classifier / "export", shapes
    )
    assert statuses == [2, 2] and all("differ in their --output" in log for log in logs), logs


def test_an_answers_class_may_watch_each_input():
    class Counting(Answers):
        def watched(self, inputs):
            for item in inputs:
                seen.append((item.id, item.fields["x"]))
                yield item
            seen.append("end")

    seen, numbers = [], np.arange(3)
    batch = InputBatch(numbers, numbers, {"x": 2 * numbers})
    passed = Counting([]).watched_batches(iter([batch[:2], batch[2:]]))
    assert list(map(len, passed)) == [2, 1] and seen == [(0, 0), (1, 2), (2, 4), "end"]


def test_an_answer_named_id_leaves_the_rows_own(tmp_path, lockstep):
    class Naming(samples.Regress):
        def postprocess(self, outputs):
            return {"id": tf.zeros_like(outputs[:, 0])}

    data = samples.save_arrays(tmp_path / "data", samples.line_data(3))
    trainer.train(Naming(), data, tmp_path / "run", trainer.Settings(1, global_batch_size=1))
    trainer.export(Naming(), tmp_path / "run", tmp_path / "export")
    lockstep("predict", model=tmp_path / "export", input=data, output=tmp_path / "out.jsonl")
    rows = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    assert rows == [{"id": nth, "task/id": 0} for nth in range(3)]
