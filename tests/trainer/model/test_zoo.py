"""Models that nobody here has tuned Lockstep for train rightly."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests import zoo
from trainer import Hardware, Optimization, Settings, testing

SGD = Optimization("sgd", 0.02, "constant", 0, momentum=0.0)
SIX_STEPS = Settings(6, global_batch_size=zoo.ROWS, optimization=SGD)
# A model's randomness is checked briefly in one library, and fully in the other.
BRIEFLY_IN_KERAS_3 = {"transformer", "lstm", "vae", "penalties", "augmenting", "large_embedding"}
SLOW = {"lstm", "mobilenet", "garden_residual", "vae", "large_embedding", "garden_transformer"}


def is_brief(name, library):
    return (library is zoo.keras) == (name in BRIEFLY_IN_KERAS_3)


def case(name, library, *, is_quick):
    marks = () if is_quick else pytest.mark.long
    return pytest.param(name, library, id=f"{name}-{library.__name__}", marks=marks)


AGAINST_KERAS = [
    case(name, library, is_quick=is_brief(name, library) and name not in SLOW)
    for name, library in zoo.CASES
]
BRIEF = [
    case(name, library, is_quick=name not in SLOW)
    for name, library in zoo.CASES
    if is_brief(name, library)
]
FULL = [
    case(name, library, is_quick=name == "plain_ops")
    for name, library in zoo.CASES
    if not is_brief(name, library) or name.startswith("garden")
]


def assert_same_weights(first, second, what):
    for one, other in zip(first.get_weights(), second.get_weights(), strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-5, atol=1e-5, err_msg=what)


@pytest.mark.parametrize(("name", "library"), AGAINST_KERAS)
def test_without_randomness_six_steps_equal_those_of_plain_keras(tmp_path, name, library):
    task, start = zoo.Zoo(name, library, 0.0), []
    task.initialize = lambda model: start.extend(model.get_weights())
    as_in_fit = dataclasses.replace(SIX_STEPS, virtual_batch_size=zoo.ROWS)
    outcome = trainer.train(task, zoo.DATA, tmp_path, as_in_fit, eval_data=zoo.DATA)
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


@pytest.mark.parametrize(("name", "library"), BRIEF)
def test_with_randomness_replicas_with_microbatches_give_the_same_weights(name, library):
    task = zoo.Zoo(name, library, 0.3)
    testing.assert_same_on_any_topology(task, zoo.DATA, topologies=[(2, 2)])


@pytest.mark.parametrize(("name", "library"), FULL)
def test_with_randomness_every_way_of_running_gives_the_same_weights(tmp_path, name, library):
    def train(folder, rate=0.3, replicas=None, **changes):
        settings = dataclasses.replace(SIX_STEPS, **changes)
        arguments = zoo.Zoo(name, library, rate), zoo.DATA, tmp_path / folder, settings
        return trainer.train(*arguments, eval_data=zoo.DATA, hardware=Hardware(replicas))

    first = train("first")
    train("resumed", train_steps=3, recompute=True, replicas=2)
    # With this monitor, the last step is the best.
    resumed = train("resumed", monitor="min:examples", microbatch_size=2)
    assert_same_weights(first.model, resumed.model, "resumed")
    assert resumed.metrics["loss"] == pytest.approx(first.metrics["loss"], rel=1e-4)

    task = zoo.Zoo(name, library, 0.3)
    trainer.export(task, tmp_path / "first", tmp_path / "export")
    served = tf.saved_model.load(str(tmp_path / "export"))
    answers = served.predict({task.field: zoo.DATA[task.field]})["output"]
    scored = trainer.evaluate(task, tmp_path / "first", zoo.DATA)
    assert scored["loss"] == pytest.approx(first.metrics["loss"], rel=1e-5)
    squared = np.mean(task.losses(zoo.DATA["y"], answers)["squared"])
    assert squared == pytest.approx(scored["loss"] - scored.get("model_loss", 0), rel=1e-4)
    # And the randomness was really there.
    assert abs(train("calm", rate=0.0).metrics["loss"] - scored["loss"]) > 1e-5
