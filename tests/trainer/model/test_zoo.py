"""Models that nobody here has tuned Lockstep for train rightly."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests import zoo
from trainer import Hardware, Optimization, Settings

SGD = Optimization("sgd", 0.02, "constant", 0, momentum=0.0)
SIX_STEPS = Settings(6, global_batch_size=zoo.ROWS, optimization=SGD)
QUICK = {("plain_ops", zoo.tf_keras)}
CASES = [
    pytest.param(
        *case, id=f"{case[0]}-{case[1].__name__}", marks=() if case in QUICK else pytest.mark.long
    )
    for case in zoo.CASES
]


def assert_same_weights(first, second, what):
    for one, other in zip(first.get_weights(), second.get_weights(), strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-5, atol=1e-5, err_msg=what)


@pytest.mark.parametrize(("name", "library"), CASES)
def test_without_randomness_six_steps_equal_those_of_plain_keras(tmp_path, name, library):
    task, start = zoo.Zoo(name, library, 0.0), []
    task.initialize = lambda model: start.extend(model.get_weights())
    outcome = trainer.train(task, zoo.DATA, tmp_path, SIX_STEPS, eval_data=zoo.DATA)
    plain, pair = task.build_model(), (zoo.DATA[task.field], zoo.DATA["y"][:, None])
    plain.set_weights(start)
    plain.compile(library.optimizers.SGD(0.02), lambda y, out: 0.5 * tf.square(out - y))
    for _ in range(6):
        plain.train_on_batch(*pair)
    assert_same_weights(outcome.model, plain, "fit")
    assert max(np.abs(a - b).max() for a, b in zip(start, plain.get_weights(), strict=True)) > 1e-3
    loss = np.mean(plain.evaluate(*pair, batch_size=zoo.ROWS, verbose=0))
    if name != "penalties":  # Keras reports a loss by row in its own way.
        assert outcome.metrics["loss"] == pytest.approx(loss, rel=1e-4)


@pytest.mark.parametrize(("name", "library"), CASES)
def test_with_randomness_every_way_of_running_gives_the_same_weights(tmp_path, name, library):
    def train(folder, rate=0.3, replicas=None, **changes):
        settings = dataclasses.replace(SIX_STEPS, **changes)
        arguments = zoo.Zoo(name, library, rate), zoo.DATA, tmp_path / folder, settings
        return trainer.train(*arguments, eval_data=zoo.DATA, hardware=Hardware(replicas))

    has_statistics = name in ("mobilenet", "garden_residual")
    base = {"microbatch_size": 8} if has_statistics else {}
    first = train("first", **base)
    train("resumed", train_steps=3, **base)
    ways = {
        "resumed": base | {"monitor": "min:examples"},  # So that the last step is the best.
        "recomputed": base | {"recompute": True},
        "replicas": {"replicas": 2},
        **({} if has_statistics else {"microbatches": {"microbatch_size": 2}}),
    }
    for way, changes in ways.items():
        other = train(way, **changes)
        if way == "replicas" and has_statistics:  # Running statistics move once, and not twice.
            pairs = zip(first.model.trainable_weights, other.model.trainable_weights, strict=True)
            assert all(np.allclose(a.numpy(), b.numpy(), atol=1e-5) for a, b in pairs)
        else:
            assert_same_weights(first.model, other.model, way)
            assert other.metrics["loss"] == pytest.approx(first.metrics["loss"], rel=1e-4)

    task = zoo.Zoo(name, library, 0.3)
    trainer.export(task, tmp_path / "first", tmp_path / "export")
    served = tf.saved_model.load(str(tmp_path / "export"))
    answers = served.predict({task.field: zoo.DATA[task.field]})["output"]
    scored = trainer.evaluate(task, tmp_path / "first", zoo.DATA)
    assert scored["loss"] == pytest.approx(first.metrics["loss"], rel=1e-5)
    squared = np.mean(task.losses(zoo.DATA["y"], answers)["squared"])
    assert squared == pytest.approx(scored["loss"] - scored.get("model_loss", 0), rel=1e-4)
    # And the randomness was really there.
    assert abs(train("calm", rate=0.0, **base).metrics["loss"] - scored["loss"]) > 1e-5
