"""The programs of docs/examples.md, as they are written there."""

import dataclasses
import re
import runpy

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.svm import SVC

import trainer
from tests import samples
from trainer import testing

PROGRAMS = re.findall(r"```python\n(.*?)```", (samples.ROOT / "docs/examples.md").read_text(), re.S)
SOURCES = dict(zip(("LanguageModel", "TwoTowers", "Gan", "Student", "Yolo"), PROGRAMS, strict=True))


@pytest.fixture
def program(tmp_path, monkeypatch):
    def run(name, run_name="example"):
        monkeypatch.chdir(tmp_path)
        found = runpy.run_path(
            samples.write(tmp_path / "example.py", SOURCES[name]), None, run_name
        )
        if name == "Student" and run_name != "__main__":
            trainer.train(
                found["Teacher"](), found["make_data"](), "teacher_run", trainer.Settings(2)
            )
        return found

    return run


@pytest.mark.parametrize("name", samples.only_quick(SOURCES, "Gan"))
def test_an_example_is_short_and_the_same_on_any_topology(program, name):
    assert len(SOURCES[name].splitlines()) <= (100 if name == "Yolo" else 80)  # It draws its data.
    found = program(name)
    testing.assert_same_on_any_topology(found[name](), found["make_data"]())


@pytest.mark.long
@pytest.mark.parametrize("name", SOURCES)
def test_an_example_resumes_bit_for_bit_with_its_own_settings(program, tmp_path, caplog, name):
    def halfway(event):
        if event.kind == "save" and event.step == 3:
            raise InterruptedError

    found = program(name)
    short = {"train_steps": 6, "steps_per_loop": 3, "checkpoint_every": 3, "eval_every": None}
    settings, data = dataclasses.replace(found["SETTINGS"], **short), found["make_data"]()
    trainer.train(found[name](), data, "whole", settings)
    with pytest.raises(InterruptedError):
        trainer.train(found[name](), data, "broken", settings, hooks=[halfway])
    trainer.train(found[name](), data, "broken", settings)
    samples.assert_same_bits(tmp_path / "whole", tmp_path / "broken")
    assert "AutoGraph" not in caplog.text


@pytest.mark.long
def test_the_manuals_unit_tests_pass(tmp_path, monkeypatch):
    page = (samples.ROOT / "docs/custom-loop.md").read_text().partition("## Testing a task")[2]
    task = re.search(
        r"```python\n(.*?)```", (samples.ROOT / "docs/custom-task.md").read_text(), re.S
    )
    monkeypatch.syspath_prepend(samples.write(tmp_path / "my_task.py", task[1]).parent)
    written = samples.write(tmp_path / "tests.py", re.search(r"```python\n(.*?)```", page, re.S)[1])
    tests = [test for name, test in runpy.run_path(written).items() if name.startswith("test_")]
    assert [test() for test in tests] == [None, None]


@pytest.mark.long
def test_the_language_model_learns_to_spell(program):
    found = program("LanguageModel", "__main__")
    figures = found["outcome"].metrics
    assert figures["perplexity"] == pytest.approx(np.exp(figures["loss"]), rel=1e-4)
    assert figures["perplexity"] < 6  # The bytes' frequencies alone give over 20.


@pytest.mark.long
def test_the_towers_find_the_other_half(program):
    found = program("TwoTowers", "__main__")
    figures = trainer.evaluate(
        found["TwoTowers"](), "towers_run", found["make_data"](), split="val"
    )
    assert figures["own_half"] > 20 / figures["examples"]


@pytest.mark.long
def test_the_gan_draws_every_digit(program):
    found, digits = program("Gan", "__main__"), load_digits()
    noise = np.random.default_rng(1).normal(size=(1000, found["NOISE"])).astype("f")
    drawn = np.asarray(found["outcome"].model.generator(noise)) * 16
    judged = (
        SVC(probability=True, random_state=0).fit(digits.data, digits.target).predict_proba(drawn)
    )
    assert np.bincount(judged.argmax(1), minlength=10).min() > 30
    assert np.median(judged.max(1)) > 0.8
    assert Image.open("digits.png").size == (720, 360)


def test_a_teacher_gives_its_loss_and_is_in_neither_checkpoint_nor_export(program, tmp_path):
    found = program("Student")
    task, data = found["Student"](), found["make_data"]()
    settings = trainer.Settings(2, microbatch_size=8)
    outcome = trainer.train(task, data, "run", settings, hardware=trainer.Hardware(2))
    trainer.export(task, "run", "export")
    for prefix in ("run/checkpoints/ckpt-2", "export/variables/variables"):
        shapes = [shape for _, shape in tf.train.list_variables(prefix)]
        assert [64, 24] in shapes
        assert [3, 3, 1, 32] not in shapes

    few = {name: values[:9] for name, values in data.items()}
    pixels = (few["pixels"].reshape(9, 8, 8, 1) / 16).astype("f")
    soft_targets = tf.nn.softmax(trainer.load(found["Teacher"](), "teacher_run")(pixels) / 4)
    logits = outcome.model(pixels)
    imitation = -16 * np.sum(soft_targets * tf.nn.log_softmax(logits / 4)) / 9
    assert trainer.evaluate(task, "run", few)["imitation"] == pytest.approx(imitation, rel=1e-5)
    predicted = trainer.predict("export", {"pixels": few["pixels"]})
    np.testing.assert_allclose(predicted.drop(columns="id"), logits, atol=1e-5)


@pytest.mark.long
def test_the_student_learns(program):
    assert program("Student", "__main__")["outcome"].metrics["accuracy"] > 0.93


@pytest.mark.long
def test_the_detector_finds_the_digits(program, tmp_path):
    assert program("Yolo", "__main__")["outcome"].metrics["ap50"] > 0.85
    assert "<h2>Detections</h2>" in (tmp_path / "yolo_run" / "report.html").read_text()
    found = trainer.predict("yolo", "pages/images/0.png").nlargest(2, "score")
    assert sorted(found["label"]) == [0, 1]
