"""Packing and buckets give the loss and the gradients of the same examples one by one."""

import dataclasses
import json

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tf_keras import layers

import tasks
import trainer
from tests import samples, two_workers
from trainer import Optimization
from trainer.cluster.strategy import Hardware

LENGTH = 12
SGD = Optimization("sgd", 0.5, "constant", warmup=0, momentum=0.0)


class Attention(tf_keras.Model):
    def __init__(self, ignored):
        super().__init__()
        self.ignored = ignored
        self.tokens, self.places = (layers.Embedding(LENGTH, 4, "random_normal") for _ in range(2))
        self.attention = layers.MultiHeadAttention(1, 4)
        self.logits = layers.Dense(3)

    def call(self, row):
        segments, positions = row["segment_ids"], row["positions"]
        if self.ignored == "positions":
            positions = tf.range(segments.shape[1])
        states = 20 * (self.tokens(row["x"]) + self.places(positions))
        mask = None if self.ignored == "mask" else segments[:, :, None] == segments[:, None]
        return self.logits(states + self.attention(states, states, attention_mask=mask))


class Tagger(tasks.Task):
    def __init__(self, row_format, ignored=None):
        self.row_format, self.ignored = row_format, ignored

    def sequences(self):
        return self.row_format

    def preprocess(self, example, seed):
        features = {name: example[name] for name in ("x", "segment_ids", "positions")}
        return features, (example["y"], example["segment_ids"] > 0)

    def build_model(self):
        return Attention(self.ignored)

    def losses(self, targets, outputs):
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(targets[0], outputs)
        return {"tags": tasks.Weighted(losses, targets[1])}

    def observe(self, targets, outputs):
        return {"is_real": targets[1]}

    def summarize(self, observed, source):
        return {"tokens": int(observed["is_real"].sum())}


def write_data(folder, lengths):
    rng = np.random.default_rng(0)
    sequences = [rng.integers(1, LENGTH, length) for length in lengths]
    lines = [json.dumps({"x": x.tolist(), "y": (x % 3).tolist()}) for x in sequences]
    return samples.write(folder / "data.jsonl", "\n".join(lines)), sequences


def settings(steps, batch_size, **more):
    data = trainer.DataOptions(holdout=0, score_trained_examples=True)
    return trainer.Settings(
        steps, global_batch_size=batch_size, optimization=SGD, data=data, **more
    )


def one_by_one(model, sequences):
    """The mean loss of a token, and its gradients."""
    with tf.GradientTape() as tape:
        total = 0.0
        for x in sequences:
            row = {"x": x, "segment_ids": np.ones_like(x), "positions": np.arange(len(x))}
            logits = model({name: tf.constant(values[None]) for name, values in row.items()})[0]
            total += tf.reduce_sum(tf.nn.sparse_softmax_cross_entropy_with_logits(x % 3, logits))
        loss = total / sum(map(len, sequences))
    return float(loss), list(map(tf.convert_to_tensor, tape.gradient(loss, model.weights)))


@pytest.mark.parametrize(
    ("row_format", "rows", "computed_tokens"),
    [(tasks.Packing(LENGTH), 2, 24), (tasks.Buckets(LENGTH), 6, 36)],
    ids=["packing", "buckets"],
)
def test_a_step_is_that_of_the_examples_one_by_one(tmp_path, row_format, rows, computed_tokens):
    data, sequences = write_data(tmp_path, [5, 2, 6, 1, 4, 3])
    task = Tagger(row_format)
    outcome = trainer.train(task, data, tmp_path / "run", settings(1, rows), eval_data=data)

    tf_keras.utils.set_random_seed(0)
    model = Attention(None)
    loss, gradients = one_by_one(model, sequences)
    (line,) = samples.logged(tmp_path / "run")
    assert line["loss"] == pytest.approx(loss, rel=1e-5)
    assert line["real_share"] == pytest.approx(21 / computed_tokens)
    for trained, initial, gradient in zip(
        outcome.model.weights, model.weights, gradients, strict=True
    ):
        np.testing.assert_allclose(trained, initial - 0.5 * gradient, atol=1e-5)
    assert outcome.metrics["tokens"] == 21
    assert outcome.metrics["loss"] == pytest.approx(one_by_one(outcome.model, sequences)[0], 1e-5)

    trainer.export(task, tmp_path / "run", tmp_path / "export")
    export = tf.saved_model.load(tmp_path / "export")
    served = export.predict({"x": sequences[0][None]})["output"]
    row = {"x": sequences[0], "segment_ids": np.ones(5), "positions": np.arange(5)}
    expected = outcome.model({name: tf.constant(values[None]) for name, values in row.items()})
    np.testing.assert_allclose(served[:, :5], expected, rtol=1e-4)


def train_in_buckets(index, folder, data, steps, hardware=None):
    slow = dataclasses.replace(SGD, learning_rate=0.001)
    chosen = settings(steps, 4, steps_per_loop=2, microbatch_size=1)
    chosen = dataclasses.replace(chosen, optimization=slow)
    task = Tagger(tasks.Buckets(LENGTH, count=2))
    trainer.train(task, data, folder, chosen, **({"hardware": hardware} if hardware else {}))


@pytest.mark.long
@pytest.mark.parametrize("moved_to", ["replicas", "workers"])
def test_a_run_in_buckets_resumes_on_other_hardware(tmp_path, moved_to):
    data, _ = write_data(tmp_path, [2, 9, 3, 3] * 6)
    train_in_buckets(0, tmp_path / "plain", data, 8)
    train_in_buckets(0, tmp_path / "moved", data, 2)
    if moved_to == "workers":
        statuses, printed = two_workers.run(train_in_buckets, tmp_path / "moved", str(data), 8)
        assert statuses == [0, 0], printed
    else:
        train_in_buckets(0, tmp_path / "moved", data, 8, Hardware(cpu_replicas=2))
    plain, moved = (samples.logged(tmp_path / name) for name in ("plain", "moved"))
    assert [x["loss"] for x in moved] == pytest.approx([x["loss"] for x in plain], rel=1e-4)
    assert np.mean([line["real_share"] for line in moved]) > 0.8


@pytest.mark.parametrize(
    ("row_format", "ignored", "message"),
    [
        (tasks.Packing(LENGTH), "mask", "must attend only within the same `segment_ids`"),
        (tasks.Packing(LENGTH), "positions", "take its `positions` from the row"),
        (tasks.Buckets(LENGTH), "mask", "must leave out the tokens whose `segment_ids` are 0"),
    ],
)
def test_a_model_that_looks_beyond_its_example_is_refused(tmp_path, row_format, ignored, message):
    data, _ = write_data(tmp_path, [5, 2, 6])
    with pytest.raises(trainer.UserError, match=message):
        trainer.train(Tagger(row_format, ignored), data, tmp_path / "run", settings(1, 2))


def test_a_model_that_the_trial_cannot_clear_is_refused(tmp_path):
    class Noisy(Tagger):
        def losses(self, targets, outputs):
            return super().losses(targets, outputs + tf.random.normal(outputs.shape))

    class Weightless(Tagger):
        def losses(self, targets, outputs):
            return super().losses((targets[0], tf.zeros_like(targets[1])), outputs)

    data, _ = write_data(tmp_path, [5, 2, 6, 1])
    for task, cause in ((Noisy, "is random in inference"), (Weightless, "gave 0 for rows")):
        with pytest.raises(trainer.UserError, match=cause):
            trainer.train(task(tasks.Packing(LENGTH)), data, tmp_path / "run", settings(1, 2))
