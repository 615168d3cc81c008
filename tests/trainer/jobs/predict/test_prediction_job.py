"""`predict` loses no finished row to a stop or a bad file, and writes only what is asked for."""

import json
import shutil
import signal

import numpy as np
import pytest
import tensorflow as tf

import trainer
from tasks.exhibits import Answers
from tests import samples
from tests.samples import write
from trainer.jobs.predict import predictor


@pytest.fixture
def answered(monkeypatch):
    """The ids that reach the model."""
    seen, answer = [], predictor.Predictor._predict_batch

    def noting(self, batch, *rest):
        seen.extend(one.id for one in batch)
        return answer(self, batch, *rest)

    monkeypatch.setattr(predictor.Predictor, "_predict_batch", noting)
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
    assert answered == list(map(str, bad))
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
        with monkeypatch.context() as patch:
            row = Answers.row
            patch.setattr(Answers, "row", lambda *x: signal.raise_signal(2) or row(*x))
            assert "16 finished rows" in lockstep("predict", status=130, **flags).err
        first = answered[0]
        answered.clear()
        return first

    write(data / interrupt(), samples.encode(samples.picture(5)))
    lockstep("predict", **flags)
    assert len(answered) == 60 - 15
    interrupt()
    metadata = export / "assets.extra/lockstep.json"
    write(metadata, metadata.read_text().replace('"step": 2', '"step": 3'))
    lockstep("predict", **flags)
    assert len(answered) == 60


def test_probabilities_are_converted_only_if_asked_for(
    classifier, shapes, tmp_path, lockstep, monkeypatch
):
    shapes_seen, plain = set(), predictor._to_python
    monkeypatch.setattr(predictor, "_to_python", lambda x: shapes_seen.add(np.ndim(x)) or plain(x))
    lockstep("predict", model=classifier / "export", input=shapes, output=tmp_path / "out.csv")
    assert max(shapes_seen) == 1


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
