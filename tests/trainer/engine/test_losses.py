"""Weighted terms, whole-batch losses and several objectives, against plain formulas."""

import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from sklearn import metrics
from tf_keras import layers

import trainer
from tasks import MovingAverage, Objective, Weighted
from tests.samples import Regress, line_data, sequential
from trainer import Hardware, Optimization, testing

DATA = line_data(21)
# Three tokens an example, of which none, some or all are real.
TOKENS = DATA | {"y": np.where(DATA["x"] > 0.2, DATA["x"] * 3, 0)}
TOPOLOGIES = pytest.mark.parametrize(("replicas", "microbatches"), [(1, 1), (2, 1), (2, 2)])


def small(**changes):
    return dataclasses.replace(testing.SMALL, **changes)


def with_losses(losses, model=lambda: sequential(layers.Dense(3)), **members):
    task = Regress(model)
    vars(task).update(losses=losses, **members)
    return task


def by_token(targets, outputs):
    squared = tf.square(outputs - targets)
    return {"tokens": Weighted(squared, targets != 0), "size": tf.square(outputs[:, 0])}


def assert_gradients(step, loss_of):
    """`loss_of(*weights)` is in NumPy, and is differentiated by central differences."""
    weights = [np.array(step.weights[name], float) for name in step.gradients]
    assert step.loss == pytest.approx(loss_of(*weights), rel=1e-5)
    for weight, found in zip(weights, step.gradients.values(), strict=True):
        for place in np.ndindex(weight.shape):
            sides = []
            for move in (1e-5, -2e-5, 1e-5):
                weight[place] += move
                sides.append(loss_of(*weights))
            assert found[place] == pytest.approx((sides[0] - sides[1]) / 2e-5, abs=2e-5, rel=1e-4)


@TOPOLOGIES
def test_a_weighted_term_is_a_mean_over_the_global_batch(replicas, microbatches):
    def learned_weights(targets, outputs):
        return by_token(targets, outputs) | {"own": Weighted(outputs, tf.sigmoid(outputs[:, 1]))}

    def loss_of(kernel, bias):
        out, real = step.features @ kernel + bias, step.targets != 0
        own = np.average(out.mean(1), weights=1 / (1 + np.exp(-out[:, 1])))
        return ((out - step.targets) ** 2)[real].mean() + (out[:, 0] ** 2).mean() + own

    task = with_losses(learned_weights, metrics=lambda y, _: {"mean": Weighted(y, y != 0)})
    step = testing.step(task, TOKENS, replicas=replicas, microbatches=microbatches)
    assert_gradients(step, loss_of)
    assert step.figures["mean"] == pytest.approx(step.targets[step.targets != 0].mean())
    assert step.loss == pytest.approx(sum(step.figures[x] for x in ("tokens", "size", "own")))


def test_a_batch_without_any_weight_changes_nothing(tmp_path):
    task = with_losses(lambda y, out: {"none": Weighted(out + np.nan, tf.zeros_like(y))})
    task.metrics, starts = task.losses, []
    task.initialize = lambda model: starts.extend(model.get_weights())
    outcome = trainer.train(task, TOKENS, tmp_path, small(microbatch_size=4), eval_data=TOKENS)
    assert outcome.metrics == {"loss": 0, "examples": 21, "none": None}
    assert all(map(np.array_equal, outcome.model.get_weights(), starts))


def test_validation_weighs_the_whole_set_and_keras_metrics_count_each_example_once(tmp_path):
    task = with_losses(
        by_token,
        keras_metrics=lambda: {
            "auc": keras.metrics.AUC(5000),
            "iou": tf_keras.metrics.MeanIoU(2),
        },
        metric_inputs=lambda name, y, out: (y != 0, tf.sigmoid(out) if name == "auc" else out > 0),
    )
    settings = small(train_steps=4, eval_every=2, microbatch_size=2, monitor="max:step")
    outcome = trainer.train(
        task, TOKENS, tmp_path, settings, eval_data=TOKENS, hardware=Hardware(2)
    )
    out, real = outcome.model(TOKENS["x"]).numpy(), TOKENS["y"] != 0
    tokens, size = ((out - TOKENS["y"]) ** 2)[real].mean(), (out[:, 0] ** 2).mean()
    assert outcome.metrics == {
        "examples": 21,
        "loss": pytest.approx(tokens + size),
        "tokens": pytest.approx(tokens),
        "size": pytest.approx(size),
        "auc": pytest.approx(metrics.roc_auc_score(real.ravel(), out.ravel()), abs=1e-3),
        "iou": pytest.approx(metrics.jaccard_score(real.ravel(), out.ravel() > 0, average="macro")),
    }


class Contrast(Regress):
    """Each example must pick its own target. One temperature is an output, and one the task's."""

    whole_batch = True

    def build_model(self):
        class Model(keras.Model):
            def __init__(self):
                super().__init__()
                self.dense, self.first = keras.layers.Dense(3), self.add_weight([1], "ones")

            def call(self, x):
                return self.dense(x), self.first + 0

        self.second = tf.Variable(0.5, name="second")
        return Model()

    def losses(self, targets, outputs):
        logits = outputs[0] @ tf.transpose(targets) * outputs[1] * self.second
        # The second depends on the order of the examples.
        steps = tf.reduce_mean(tf.square(outputs[0] - tf.roll(outputs[0], 1, 0)))
        return {"own": -tf.linalg.diag_part(tf.nn.log_softmax(logits)), "steps": steps}


def contrast(x, y, first, kernel, bias, second):
    out = x @ kernel + bias
    logits = out @ y.T * first * second
    own = np.log(np.exp(logits).sum(1)) - np.diag(logits)
    return own.mean() + ((out - np.roll(out, 1, 0)) ** 2).mean()


@TOPOLOGIES
def test_a_whole_batch_loss_sees_every_example(replicas, microbatches):
    step = testing.step(Contrast(), TOKENS, replicas=replicas, microbatches=microbatches)
    assert_gradients(step, lambda *weights: contrast(step.features, step.targets, *weights))


def test_a_whole_batch_loss_is_validated_in_global_batches_without_padding(tmp_path):
    task, settings = Contrast(), small(microbatch_size=2, xla=True)
    outcome = trainer.train(
        task, TOKENS, tmp_path, settings, eval_data=TOKENS, hardware=Hardware(2)
    )
    weights = [*outcome.model.get_weights(), task.second.numpy()]
    parts = [contrast(TOKENS["x"][n : n + 8], TOKENS["y"][n : n + 8], *weights) for n in (0, 8, 16)]
    assert outcome.metrics["loss"] == pytest.approx(np.average(parts, weights=[8, 8, 5]), rel=1e-5)


def test_the_first_pass_leaves_running_statistics_alone():
    def after(whole_batch):
        model = lambda: sequential(layers.BatchNormalization(momentum=0.5), layers.Dense(1))  # noqa: E731
        task = Regress(model)
        task.whole_batch = whole_batch
        return testing.weights_after(task, DATA, microbatches=2)

    plain, twice = after(False), after(True)
    for name, values in plain.items():
        np.testing.assert_allclose(twice[name], values, atol=1e-6)


def test_randomness_in_a_whole_batch_loss_is_the_same_on_any_topology():
    def losses(targets, outputs):
        others = tf.random.shuffle(tf.range(tf.shape(outputs)[0]))
        noise = tf.random.normal(tf.shape(outputs))
        return {"near": tf.reduce_sum(tf.square(tf.gather(outputs, others) + noise - targets), 1)}

    task = with_losses(losses, whole_batch=True)
    testing.assert_same_on_any_topology(task, TOKENS, topologies=[(2, 2)])


def pair():
    x = tf_keras.Input([3])
    return tf_keras.Model(x, [layers.Dense(1, use_bias=False, name=name)(x) for name in "ab"])


def rivals(in_turn=False, every=1, **objectives):
    def losses(targets, outputs):
        a, b = (out[:, 0] for out in outputs)
        return {"fit": tf.square(a + b - targets), "copy": tf.square(b - a) * (1 + task.step)}

    def usual(model):
        a, b = model.layers[1:]
        own = {"a": Objective(["fit"], a), "b": Objective(["copy"], b.kernel, every)}
        return {
            name: x for name, x in (own | {n: f(a, b) for n, f in objectives.items()}).items() if x
        }

    task = with_losses(losses, pair, in_turn=in_turn, objectives=usual)
    return task


@pytest.mark.parametrize(("in_turn", "every"), [(False, 1), (True, 2)])
def test_each_objective_has_its_own_terms_variables_and_optimizer(in_turn, every):
    task, data = rivals(in_turn, every), line_data(8)
    first, second = (Optimization("sgd", x, "constant", 0, momentum=0) for x in (0.1, 0.03))
    settings = small(optimization=first, objectives={"b": second})
    (a, b), x = testing.step(task, data, settings).weights.values(), data["x"]
    for step in range(4):
        new_a = a - 0.1 * 2 * x.T @ (x @ (a + b) - data["y"][:, None]) / 8
        slope = 2 * (1 + step) * x.T @ x @ (b - (new_a if in_turn else a)) / 8
        a, b = new_a, b - 0.03 * slope * ((step + 1) % every == 0)
    found = testing.weights_after(task, data, settings, steps=4, replicas=2, microbatches=2)
    np.testing.assert_allclose(list(found.values()), [a, b], atol=1e-5)


def test_a_teacher_starts_as_its_student_and_follows_it():
    task = rivals(
        a=lambda a, b: None, b=lambda a, b: MovingAverage(b, a, lambda step: 0.5 + step / 10)
    )
    teacher = testing.step(task, DATA).weights["a/kernel"]
    for step in (1, 2):
        found = testing.weights_after(task, DATA, steps=step, replicas=2)
        kept = 0.4 + step / 10
        teacher = kept * teacher + (1 - kept) * found["a/kernel"]
    np.testing.assert_allclose(found["b/kernel"], teacher, atol=1e-6)


@pytest.mark.long
def test_every_evaluation_reads_the_step_of_its_checkpoint(tmp_path):
    def task():
        made = with_losses(lambda y, out: {"late": tf.square(out[:, 0]) * 1e-9 + made.step})
        return made

    settings = small(train_steps=4, eval_every=2)
    for _ in range(2):  # The second only scores the best again.
        outcome = trainer.train(task(), DATA, tmp_path, settings, eval_data=DATA)
        assert outcome.metrics["loss"] == pytest.approx(2)
    assert trainer.evaluate(task(), tmp_path, DATA, checkpoint=4)["loss"] == pytest.approx(4)


def pooling():
    return sequential(layers.Dense(3), layers.Lambda(lambda x: x @ tf.transpose(x)))


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (rivals(b=lambda a, b: Objective(["coppy"], b)), "no term 'coppy'. Did you mean 'copy'"),
        (rivals(b=lambda a, b: Objective(["fit"], b)), "no objective has the term copy"),
        (
            rivals(a=lambda a, b: None, b=lambda a, b: Objective(["fit", "copy"], b)),
            "none trains a/",
        ),
        (rivals(a=lambda a, b: Objective(["fit"], [a, b])), "several train b/kernel"),
        (rivals(a=lambda a, b: Objective(["fit"], "a")), "Give layers, models or variables"),
        (rivals(c=lambda a, b: MovingAverage(b, [a, b])), "Build both alike"),
        (with_losses(lambda y, out: {"x": Weighted(out, y[:2])}), "by weights of shape"),
        (with_losses(lambda y, out: {"x": out}), "return tasks.Weighted"),
        (
            with_losses(lambda y, out: {"x": out[:, 0]}, pooling, whole_batch=True),
            "compare them in",
        ),
    ],
)
def test_a_mistake_in_a_tasks_losses_is_named(task, message):
    with pytest.raises(trainer.UserError, match=message):
        testing.step(task, DATA)


def test_the_helpers_fail_for_a_task_that_breaks_a_promise():
    by_count = with_losses(lambda y, out: {"x": tf.reduce_sum(out**2, 1) / out.shape[0] ** 0.5})
    with pytest.raises(
        AssertionError, match="On 1 replicas x 4 microbatches, dense/kernel differs"
    ):
        testing.assert_same_on_any_topology(by_count, TOKENS, topologies=[(1, 4)])
    calls = iter(range(1, 100))
    counting = with_losses(lambda y, out: {"x": out[:, 0] * next(calls)})
    with pytest.raises(AssertionError, match="After a resume"):
        testing.assert_resumes_exactly(counting, TOKENS)


@pytest.mark.parametrize("whole_batch", [False, True])
def test_losses_and_metrics_may_branch_in_python(whole_batch):
    class Branching(Regress):
        def losses(self, targets, outputs):
            squared = super().losses(targets, outputs)["squared"]
            return {"squared": 2 * squared if self.step < 1 else squared}

        def metrics(self, targets, outputs):
            return {"early": tf.ones_like(targets) if self.step < 1 else targets}

    task, data = Branching(), line_data(8)
    task.whole_batch = whole_batch
    found = testing.step(task, data, microbatches=2)
    assert found.loss == pytest.approx(2 * testing.step(Regress(), data).loss)
    assert found.figures["early"] == 1
