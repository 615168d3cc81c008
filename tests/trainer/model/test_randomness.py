"""Random ops follow the example, keep their distributions, and keep their ties to each other."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from scipy import stats

import trainer
from data_io.order import example_seeds
from data_io.pipeline import Plan
from data_io.sources.arrays.source import ArraySource
from tests.samples import Regress, line_data
from trainer.engine.input.feeding import on_one_host
from trainer.engine.input.task_input import inspect_input
from trainer.model import graphs
from trainer.model.randomness import seeded_ops
from trainer.model.randomness.seeded_ops import SeedContext


def pinned(function, first=0, count=43):
    def run():
        seeds = example_seeds(0, tf.range(first, first + count, dtype=tf.int64))
        with seeded_ops.seeding(
            SeedContext(tf.ensure_shape(seeds, [count, 2]), lambda: tf.constant([[5, 0]]))
        ):
            return function(count)

    traced = tf.function(run).get_concrete_function()
    assert graphs.unseeded_random_ops(traced) == []
    return traced().numpy()


GENERATOR, SEEDS = tf.random.Generator.from_seed(1), keras.random.SeedGenerator(1)
DRAWS = {
    "uniform": (lambda n: tf.random.uniform([n, 500]), stats.uniform),
    "normal": (lambda n: tf.random.normal([n, 500]), stats.norm),
    "truncated": (lambda n: tf.random.truncated_normal([n, 500]), stats.truncnorm(-2, 2)),
    "whole": (lambda n: tf.random.uniform([n, 500], 3, 9999, tf.int32), stats.uniform(3, 9996)),
    "wide": (lambda n: tf.random.uniform([n, 500], 0, 2**40, tf.int64), stats.uniform(0, 2**40)),
    "categories": (lambda n: tf.random.categorical(tf.zeros([n, 999]), 500), stats.uniform(0, 999)),
    "generator": (lambda n: GENERATOR.normal([n, 500]), stats.norm),
    "keras": (lambda n: keras.random.normal([n, 500], seed=SEEDS), stats.norm),
    "by time": (lambda n: tf.transpose(tf.random.uniform([500, n])), stats.uniform),
    "in a loop": (
        lambda n: tf.transpose(tf.map_fn(lambda _: tf.random.uniform([n]), tf.zeros(500))),
        stats.uniform,
    ),
}


@pytest.mark.parametrize("name", DRAWS)
def test_an_example_gets_the_same_numbers_in_any_batch_and_of_the_right_distribution(name):
    function, distribution = DRAWS[name]
    whole, part = pinned(function, 0, 43), pinned(function, 30, 13)
    np.testing.assert_array_equal(whole[30:], part)
    assert stats.kstest(whole.ravel(), distribution.cdf).statistic < 0.015
    assert np.abs(np.corrcoef(whole.astype(float)) - np.eye(43)).max() < 0.25


@pytest.mark.parametrize(
    "function",
    [
        lambda n: tf.random.gamma([n], 2.0),
        lambda n: keras.random.gamma([n], 2.0, seed=SEEDS),
        lambda n: tf.random.poisson([n], 50.0),
        lambda n: tf.random.shuffle(tf.range(n)),
        lambda n: tf.vectorized_map(lambda _: tf.random.uniform([]), tf.zeros(n)),
    ],
)
def test_other_draws_repeat_for_a_microbatch_and_differ_for_the_next(function):
    first = pinned(function)
    assert first.tolist() == pinned(function).tolist() != pinned(function, first=43).tolist()
    assert len(set(first.tolist())) > 9


def preprocessed(preprocess, vectorized, batch, start=0):
    task, source = (
        Regress(),
        ArraySource.from_memory({"x": np.arange(16 * 4, dtype="f").reshape(16, 2, 2, 1)}),
    )
    task.preprocess, task.vectorized, task.schema = preprocess, vectorized, source.schema
    plan = Plan.for_training(source, batch, seed=0, order=source.order(0), start=start)
    batches = on_one_host(task, inspect_input(task, plan).plan).unbatch().take(16 - start)
    return np.array([[one.features, one.targets] for one in batches])


def twin_layers(library):
    image, mask = (library.layers.RandomFlip(seed=42) for _ in range(2))
    return lambda example, seed: (image(example["x"]), mask(example["x"]))


def one_seed_twice(example, seed):
    seed = tf.random.uniform([2], 0, 999, tf.int32)
    return tuple(tf.image.stateless_random_flip_left_right(example["x"], seed) for _ in range(2))


def one_number_for_all(example, seed):
    return (example["x"] + tf.random.uniform([]),) * 2


@pytest.mark.parametrize("vectorized", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: twin_layers(keras),
        lambda: twin_layers(tf_keras),
        lambda: one_seed_twice,
        lambda: one_number_for_all,
    ],
    ids=["keras3", "tf_keras", "one seed", "one number"],
)
def test_augmentation_is_seekable_and_treats_an_image_and_its_mask_alike(make, vectorized):
    whole = preprocessed(make(), vectorized, 8)
    np.testing.assert_array_equal(whole[6:], preprocessed(make(), vectorized, 2, start=6))
    np.testing.assert_array_equal(whole[:, 0], whole[:, 1])
    assert len({(image % 4).tobytes() for image in whole[:, 0]}) > 1


def test_keras_layers_rest_in_evaluation_and_other_randomness_there_is_refused(tmp_path):
    data, settings, task = line_data(), trainer.Settings(1), Regress()
    flip = keras.layers.RandomFlip("horizontal")
    task.preprocess = lambda e, seed: (flip(e["x"][None, :, None])[0, :, 0], e["y"])
    outcome = trainer.train(task, data, tmp_path / "run", settings, eval_data=data)
    trainer.export(task, tmp_path / "run", tmp_path / "export")
    served = tf.saved_model.load(str(tmp_path / "export"))
    for answers in (outcome.model(data["x"]), served.predict({"x": data["x"]})["output"]):
        assert outcome.metrics["loss"] == pytest.approx(np.mean((answers[:, 0] - data["y"]) ** 2))

    task.preprocess = lambda e, seed: (e["x"] + tf.random.normal([3]), e["y"])
    with pytest.raises(trainer.UserError, match="draws random numbers in evaluation too"):
        trainer.train(task, data, tmp_path / "other", settings)
