"""The Python API from end to end, with users' own tasks and models."""

import json
import re
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import trainer
from tests import samples
from tests.samples import Regress, line_data
from trainer import Hardware, Optimization, Settings

DATA = line_data(100)


def settings(steps):
    constant = Optimization(learning_rate=0.05, schedule="constant", warmup=0)
    return Settings(train_steps=steps, global_batch_size=8, eval_every=None, optimization=constant)


def subclassed(library, activation=tf.nn.relu):
    class Model(library.Model):
        def __init__(self):
            super().__init__()
            self.hidden, self.norm = library.layers.Dense(8), library.layers.BatchNormalization()
            self.dropout, self.last = library.layers.Dropout(0.2), library.layers.Dense(1)

        def call(self, inputs, training=False):
            hidden = activation(self.norm(self.hidden(inputs), training=training))
            return self.last(self.dropout(hidden, training=training))

    return Model


@pytest.mark.parametrize("library", [tf_keras, keras], ids=["tf_keras", "keras3"])
@pytest.mark.long
def test_a_model_of_either_keras_trains_resumes_and_exports(tmp_path, library):
    def train(name, steps):
        return trainer.train(
            Regress(subclassed(library)),
            DATA,
            tmp_path / name,
            settings(steps),
            hardware=Hardware(2),
        )

    train("whole", 100)
    train("broken", 50)
    outcome = train("broken", 100)
    samples.assert_same_bits(tmp_path / "whole", tmp_path / "broken")
    assert outcome.metrics["loss"] < DATA["y"].var() / 2

    task = Regress(subclassed(library))
    assert trainer.evaluate(task, tmp_path / "broken", DATA)["examples"] == 100
    trainer.export(task, tmp_path / "broken", tmp_path / "export")
    answer = tf.saved_model.load(str(tmp_path / "export")).signatures["serving_default"](
        x=DATA["x"]
    )
    np.testing.assert_allclose(answer["output"], outcome.model(DATA["x"]), atol=1e-5)
    with pytest.raises(trainer.UserError, match=r"activations: was \['Relu'\], now \['Tanh'\]"):
        trainer.export(
            Regress(subclassed(library, tf.tanh)), tmp_path / "broken", tmp_path / "export"
        )


def test_a_users_preprocess_may_branch_on_a_tensor(tmp_path):
    class Folded(Regress):
        def preprocess(self, example, seed):
            return example["x"], example["y"] if example["y"] > 0 else -example["y"]

    folded = DATA | {"y": abs(DATA["y"])}
    branched = trainer.train(Folded(), DATA, tmp_path / "branched", settings(3), eval_data=DATA)
    plain = trainer.train(Regress(), folded, tmp_path / "plain", settings(3), eval_data=folded)
    assert (DATA["y"] < 0).any()
    assert branched.metrics["loss"] == plain.metrics["loss"]


@pytest.mark.long
def test_keras_3_random_layers_resume_exactly(tmp_path):
    def model():
        return keras.Sequential(
            [keras.Input([3]), keras.layers.GaussianNoise(0.5), keras.layers.Dense(1)]
        )

    for name, steps in (("whole", 6), ("broken", 3), ("broken", 6)):
        trainer.train(Regress(model), DATA, tmp_path / name, settings(steps), hardware=Hardware(2))
    samples.assert_same_bits(tmp_path / "whole", tmp_path / "broken")


def test_randomness_that_cannot_be_resumed_is_mentioned_once(tmp_path, capsys):
    def sampled(targets, outputs):
        picked = tf.random.uniform_candidate_sampler([[0]], 1, 1, True, 9).sampled_candidates
        return {"error": tf.abs(outputs[:, 0] - tf.cast(picked, tf.float32))}

    task = Regress()
    task.losses = sampled
    trainer.train(task, DATA, tmp_path, settings(2))
    assert capsys.readouterr().err.count("(UniformCandidateSampler) that no checkpoint") == 1


def test_a_task_with_its_own_dataset_is_still_evaluated_exactly(tmp_path):
    class OwnInput(Regress):
        def input_fn(self, context, plan):
            dataset = tf.data.Dataset.from_tensor_slices((DATA["x"], DATA["y"]))
            return dataset.batch(7) if plan.training else dataset.take(13).batch(5)

    outcome = trainer.train(OwnInput(), None, tmp_path / "run", settings(30), hardware=Hardware(2))
    errors = outcome.model(DATA["x"][:13])[:, 0] - DATA["y"][:13]
    assert outcome.metrics == {"examples": 13, "loss": pytest.approx(np.mean(errors**2))}
    trainer.export(OwnInput(), tmp_path / "run", tmp_path / "export")
    exported = tf.saved_model.load(str(tmp_path / "export"))
    answer = exported.predict({"input": DATA["x"]})
    np.testing.assert_allclose(answer["output"], outcome.model(DATA["x"]), atol=1e-5)


def test_the_manuals_custom_task_runs_as_written(tmp_path, lockstep, monkeypatch):
    page = (samples.ROOT / "docs" / "custom-task.md").read_text()
    source, script = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[:2]
    assert len(source.splitlines()) <= 40
    samples.write(tmp_path / "my_task.py", source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "my_task", raising=False)  # Another test's.
    namespace = {}
    exec(script, namespace)
    assert namespace["outcome"].metrics["accuracy"] > 0.9

    samples.save_arrays(tmp_path / "data", namespace["data"])
    lockstep(
        "train",
        task="my_task.py",
        data="data",
        model_dir="cli",
        cpu_replicas=2,
        bindings={"TRAIN_STEPS": 20, "Waves.width": 8},
    )
    monkeypatch.chdir("/")
    lockstep("export", model_dir=tmp_path / "cli", output=tmp_path / "export")
    lockstep(
        "predict", model=tmp_path / "export", input=tmp_path / "data", output=tmp_path / "a.jsonl"
    )
    assert json.loads((tmp_path / "a.jsonl").read_text().splitlines()[5]).keys() == {"id", "label"}
    assert "Waves.width = 8" in (tmp_path / "cli" / "config.gin").read_text()
