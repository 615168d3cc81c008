"""A tf.data.Dataset as the data, and ragged features."""

import dataclasses
import json

import numpy as np
import pytest
import tensorflow as tf

import trainer
from data_io import user_datasets
from tasks.arrays import Arrays
from tests import samples
from tests.samples import Regress, line_data
from trainer import Hardware, testing

DATA = line_data(21)
Dataset = tf.data.Dataset
FORMS = {
    "examples": lambda: Dataset.from_tensor_slices(DATA),
    "batches": lambda: Dataset.from_tensor_slices((DATA["x"], DATA["y"])).batch(5),
    "pairs": lambda: Dataset.from_tensor_slices((DATA["x"], DATA["y"])),
}


@pytest.mark.parametrize("form", samples.only_quick(FORMS, "batches"))
def test_a_dataset_trains_resumes_evaluates_and_exports(tmp_path, form, capsys):
    def train(folder, steps, replicas=None):
        data, settings = FORMS[form](), dataclasses.replace(testing.SMALL, train_steps=steps)
        arguments = Regress(), data.shuffle(9, seed=1), tmp_path / folder, settings
        return trainer.train(*arguments, eval_data=data, hardware=Hardware(replicas))

    whole = train("whole", 7)
    assert "will not repeat" not in capsys.readouterr().err
    train("broken", 4, replicas=2)
    assert train("broken", 7).metrics == pytest.approx(whole.metrics, rel=1e-5)
    answers = whole.model(DATA["x"]).numpy()
    loss = np.mean((answers[:, 0] - DATA["y"]) ** 2)
    assert whole.metrics == {"examples": 21, "loss": pytest.approx(loss)}
    assert trainer.evaluate(Regress(), tmp_path / "whole", FORMS[form]())["loss"] == pytest.approx(
        loss
    )
    trainer.export(Regress(), tmp_path / "whole", tmp_path / "export")
    field = "x" if form == "examples" else "input"
    served = tf.saved_model.load(str(tmp_path / "export"))
    np.testing.assert_allclose(served.predict({field: DATA["x"]})["output"], answers, atol=1e-6)


@pytest.mark.parametrize("start", [0, 7, 25])
def test_hosts_share_a_datasets_positions_out(start):
    numbers = Dataset.range(10).map(lambda n: {"n": n})
    for host in range(3):
        context = tf.distribute.InputContext(3, host, 3)
        tags, examples = next(iter(user_datasets.tagged_examples(numbers, context, True, start, 0)))
        wanted = [n for n in range(start, start + 30) if n % 3 == host]
        assert tags[:10].numpy().tolist() == wanted
        assert examples["n"][:10].numpy().tolist() == [n % 10 for n in wanted]


def giving(features):
    task = Regress()
    task.preprocess = lambda example, seed: (features(example["x"]), example["y"])
    return task


@pytest.mark.parametrize(
    ("task", "data", "message"),
    [
        (Regress(), lambda: {"x": [[1.0], [2.0, 3.0]], "y": [1, 2]}, "'x' differ in length. Pad"),
        (Regress(), lambda: {"x": tf.ragged.constant([[1], []]), "y": [1, 2]}, "in length. Pad"),
        (giving(lambda x: tf.RaggedTensor.from_row_lengths(x, [1, 2])), lambda: DATA, "Pad them"),
        (giving(lambda x: x[x > 0]), FORMS["examples"], "Pad them"),
        (
            Regress(),
            lambda: FORMS["pairs"]().map(lambda x, y: (x[x > 0], y)).ragged_batch(2),
            "Pad them",
        ),
        (Regress(), lambda: Dataset.range(5), "as a dict of plain tensors"),
        (Arrays(["x"], {"y": "regression"}), FORMS["examples"], "first fits itself"),
    ],
)
def test_data_that_cannot_be_batched_gets_advice(task, data, message):
    with pytest.raises(trainer.UserError, match=message):
        testing.step(task, data())


def test_an_endless_dataset_is_not_evaluated(tmp_path):
    data = FORMS["examples"]().repeat()
    with pytest.raises(trainer.UserError, match="never ends"):
        trainer.train(Regress(), data, tmp_path, testing.SMALL, eval_data=data)


TAGGER = """
import keras, tensorflow as tf
from tasks import Task

class Count(Task):
    def fields(self, schema):
        return ["tokens", "words"]

    def preprocess(self, example, seed):
        sizes = [tf.size(example["tokens"]), tf.reduce_sum(tf.strings.length(example["words"]))]
        return tf.cast(sizes, tf.float32), 0.0

    def build_model(self):
        return keras.Sequential([keras.layers.Dense(1, kernel_initializer="ones")])

    def losses(self, targets, outputs):
        return {"squared": outputs[:, 0] ** 2}

    def postprocess(self, outputs):
        return {"size": tf.round(outputs[:, 0])}
"""


def test_lists_of_any_length_are_trained_on_exported_and_predicted(tmp_path, lockstep):
    lengths = [3, 3, 1, 0, 5] * 4
    rows = (
        {"tokens": [7 + nth] * n, "words": ["ab"] * n, "note": nth or None}
        for nth, n in enumerate(lengths)
    )
    data = samples.write(tmp_path / "a.jsonl", "\n".join(map(json.dumps, rows)))
    job = {"task": samples.write(tmp_path / "count_task.py", TAGGER), "data": data}
    bindings = {"TRAIN_STEPS": 1, "GLOBAL_BATCH_SIZE": 4, "LEARNING_RATE": 1e-6}
    lockstep("train", **job, model_dir=tmp_path / "run", bindings=bindings)
    lockstep("export", model_dir=tmp_path / "run", output=tmp_path / "model")
    lockstep("predict", model=tmp_path / "model", input=data, output=tmp_path / "answers.jsonl")
    answers = map(json.loads, (tmp_path / "answers.jsonl").read_text().splitlines())
    assert [one["size"] for one in answers] == [3 * n for n in lengths]
