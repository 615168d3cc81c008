import dataclasses
import io

import numpy as np
import orbit
import pytest
import tensorflow as tf
from PIL import Image

import trainer
from tests import samples
from tests.samples import Regress, line_data
from trainer import After, Hardware, Optimization, ReduceOnPlateau, Settings
from trainer.store.metrics import read_lines

DATA = line_data(16)
SETTINGS = Settings(
    8,
    global_batch_size=16,
    steps_per_loop=2,
    eval_every=4,
    checkpoint_every=4,
    optimization=Optimization("sgd", 0.1, "constant", 0, momentum=0),
)


def train(folder, *hooks, replicas=None, **changes):
    settings, where = dataclasses.replace(SETTINGS, **changes), Hardware(replicas)
    return trainer.train(
        Regress(), DATA, folder, settings, eval_data=DATA, hooks=hooks, hardware=where
    )


def logged(folder, split, name):
    return {
        x["step"]: x[name] for x in read_lines(str(folder)) if x["split"] == split and name in x
    }


def test_hooks_follow_each_loop_evaluation_and_save_and_may_log_and_use_the_model(tmp_path):
    def note(event):
        seen.append((event.kind, event.step))

    def measure(event):
        error = event.model(DATA["x"]).numpy()[:, 0] - DATA["y"]
        event.log("by hand", np.mean(error**2))
        event.log_image("errors", error.reshape(4, 4) * 0 + 0.5)
        event.model.set_weights([0 * x for x in event.model.get_weights()])  # It is only a copy.

    seen, averaging = [], dataclasses.replace(SETTINGS.optimization, ema_decay=0.5)
    train(tmp_path / "run", note, After("evaluation", measure), replicas=2, optimization=averaging)
    half = [("loop", 2), ("loop", 4), ("evaluation", 4), ("save", 4)]
    assert seen == [*half, *((kind, step + 4) for kind, step in half), ("end", 8)]
    by_hand = logged(tmp_path / "run", "hooks", "by hand")
    assert by_hand == pytest.approx(logged(tmp_path / "run", "validation", "loss"))
    (board,) = (tmp_path / "run/tensorboard/hooks").iterdir()
    values = (x for e in tf.compat.v1.train.summary_iterator(str(board)) for x in e.summary.value)
    picture = next(x.image.encoded_image_string for x in values if x.tag == "errors")
    assert np.array_equal(Image.open(io.BytesIO(picture)), np.full((4, 4), 128))
    assert "by hand" in (tmp_path / "run/report.html").read_text()
    train(tmp_path / "plain", replicas=2, optimization=averaging)
    samples.assert_same_bits(tmp_path / "run", tmp_path / "plain")


@pytest.mark.long
def test_a_hooks_rate_and_state_survive_a_resume(tmp_path):
    def steer(event):
        event.state[event.kind] = count = event.state.get(event.kind, 0) + 1
        if (event.kind, count) == ("save", 1):
            event.scale_learning_rate(0.5)
        if (event.kind, count) == ("loop", 3):
            event.set_learning_rate(event.learning_rate() - 0.04)

    train(tmp_path / "steered", steer, train_steps=4)
    train(tmp_path / "steered", lambda event: None, steer)
    rates = {2: 0.1, 4: 0.1, 6: 0.05, 8: 0.01}
    assert logged(tmp_path / "steered", "train", "learning_rate") == pytest.approx(rates)
    planned = Optimization("sgd", lambda step: rates[step // 2 * 2 + 2], momentum=0)
    train(tmp_path / "planned", optimization=planned)
    first, second = (
        samples.saved(tmp_path / x)["model/dense/kernel"] for x in ("steered", "planned")
    )
    np.testing.assert_allclose(first, second, atol=1e-6)


@pytest.mark.parametrize("kind", ["loop", "evaluation", "save"])
def test_a_stopped_run_is_scored_and_stays_over_until_it_is_made_longer(tmp_path, kind, capsys):
    every = {"eval_every": 2 if kind == "evaluation" else None, "checkpoint_every": 2}
    stopped = train(tmp_path, After(kind, lambda event: event.stop()), **every)
    assert (stopped.step, stopped.best_step) == (2, 2)
    assert "A hook stopped the run at step 2" in capsys.readouterr().err
    assert train(tmp_path, **every).step == 2
    assert train(tmp_path, train_steps=9, **every).step == 9


@pytest.mark.parametrize("kind", ["loop", "evaluation", "save", "end"])
def test_a_hook_that_raises_loses_no_step_and_no_other_hooks_work(tmp_path, kind):
    def broken(event):
        event.set_learning_rate(0)
        return 1 / 0

    halve = After(kind, lambda event: event.scale_learning_rate(0.5))
    with pytest.raises(ZeroDivisionError):
        train(tmp_path / "broken", After(kind, broken), halve)
    assert samples.saved(tmp_path / "broken")["step"] == {"loop": 2, "end": 8}.get(kind, 4)
    train(tmp_path / "broken", halve)
    train(tmp_path / "whole", halve)
    samples.assert_same_bits(tmp_path / "whole", tmp_path / "broken")


def test_orbits_actions_hear_of_evaluations(tmp_path):
    seen = []
    is_best = orbit.actions.NewBestMetric("loss", higher_is_better=False)
    train(
        tmp_path,
        orbit.actions.ConditionalAction(is_best, lambda output: seen.append(output["loss"])),
    )
    assert seen == list(logged(tmp_path, "validation", "loss").values())


def test_a_plateau_lowers_the_rate_down_to_its_floor(tmp_path):
    plateau = ReduceOnPlateau("max:examples", 0.5, patience=2, min_learning_rate=0.03)
    train(tmp_path, plateau, steps_per_loop=1, eval_every=1)
    rates = list(logged(tmp_path, "train", "learning_rate").values())
    assert rates == pytest.approx([0.1, 0.1, 0.1, 0.05, 0.05, 0.03, 0.03, 0.03])


@pytest.mark.parametrize(
    ("value", "message"),
    [(object(), "is not JSON"), ("x" * 70_000, "Keep the rest in a file")],
    ids=["object", "long"],
)
def test_state_that_a_checkpoint_cannot_hold_is_refused(tmp_path, value, message):
    with pytest.raises(trainer.UserError, match=message):
        train(tmp_path, lambda event: event.state.update(value=value))


def test_load_gives_the_model_of_any_checkpoint(tmp_path):
    outcome = train(tmp_path, replicas=2)
    best, early = (trainer.load(Regress(), tmp_path, checkpoint=x) for x in ("best", 4))
    assert all(map(np.array_equal, best.get_weights(), outcome.model.get_weights()))
    loss = np.mean((early.predict(DATA["x"], verbose=0)[:, 0] - DATA["y"]) ** 2)
    assert loss == pytest.approx(logged(tmp_path, "validation", "loss")[4])


def test_a_resume_says_that_a_hooks_rate_holds_until_it_is_given_back(tmp_path, capsys):
    train(tmp_path, After("loop", lambda event: event.set_learning_rate(0.01)), train_steps=2)
    train(tmp_path, After("loop", lambda event: event.set_learning_rate(None)), train_steps=6)
    assert "A hook has set the learning rate to 0.01" in capsys.readouterr().err
    assert logged(tmp_path, "train", "learning_rate") == pytest.approx({2: 0.1, 4: 0.01, 6: 0.1})


def test_a_hook_that_could_never_work_is_refused_before_training(tmp_path):
    with pytest.raises(trainer.UserError, match=r"Write ReduceOnPlateau\(\)"):
        train(tmp_path, ReduceOnPlateau)
    unscored = dataclasses.replace(SETTINGS, data=trainer.DataOptions(holdout=0))
    with pytest.raises(trainer.UserError, match="ReduceOnPlateau waits for evaluations"):
        trainer.train(Regress(), DATA, tmp_path, unscored, hooks=[ReduceOnPlateau()])
