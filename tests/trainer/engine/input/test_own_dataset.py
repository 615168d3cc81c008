"""An `input_fn` that brings its own dataset: its order, its resume, its shards and its splits."""

import dataclasses
import json
import random
import time

import keras
import numpy as np
import pytest
import tensorflow as tf

import trainer
from data_io.pipeline import Plan
from data_io.schema import Schema
from tests import samples
from tests.samples import Regress, line_data
from trainer.engine.input import own_input, resumable_iterator
from trainer.engine.input.feeding import for_host
from trainer.engine.input.task_input import inspect_input

DATA = line_data(40)
SGD = trainer.Optimization("sgd", 0.01, "constant", warmup=0)
SETTINGS = trainer.Settings(14, global_batch_size=8, steps_per_loop=7, optimization=SGD)
AUTO = tf.data.AUTOTUNE


class Own(Regress):
    def __init__(self, training, evaluation=lambda plan: None):
        super().__init__()
        self._training, self._evaluation = training, evaluation

    def input_fn(self, context, plan):
        return self._training(context, plan) if plan.training else self._evaluation(plan)


def rows(first=0, last=40):
    return tf.data.Dataset.from_tensor_slices((DATA["x"][first:last], DATA["y"][first:last]))


def noisy(x, y):
    return x + tf.random.normal([3], stddev=0.1), y


def unseeded_shuffle_and_noise(context, plan):
    return rows().shuffle(16).map(noisy, AUTO, deterministic=False).batch(5)


def random_within_interleave(context, plan):
    def part(first):
        return rows().skip(first).take(10).shuffle(10).map(noisy)

    firsts = tf.data.Dataset.range(0, 40, 10).shuffle(4)
    kept = firsts.interleave(part, num_parallel_calls=AUTO).filter(
        lambda x, y: tf.random.uniform([]) < 0.9
    )
    return kept.batch(plan.batch_size)


def keras_augmentation(context, plan):
    noise = keras.layers.GaussianNoise(0.1)
    return rows().batch(4).map(lambda x, y: (noise(x, training=True), y), AUTO)


def generator_with_global_randomness(context, plan):
    order = list(range(40))
    random.shuffle(order)

    def examples():
        for index in np.random.permutation(order):
            yield DATA["x"][index], DATA["y"][index]

    return tf.data.Dataset.from_generator(examples, output_signature=rows().element_spec).batch(3)


def parallel_generators(context, plan):
    def examples(first):
        for index in first + np.random.permutation(10):
            time.sleep(0.001)
            yield DATA["x"][index] + np.random.rand(), DATA["y"][index]

    def part(first):
        spec = rows().element_spec
        return tf.data.Dataset.from_generator(examples, output_signature=spec, args=[first])

    return tf.data.Dataset.range(0, 40, 10).interleave(part, 4, num_parallel_calls=4).batch(4)


def numpy_augmentation_after_a_nested_map(context, plan):
    def augment(x, y):
        noisy = tf.numpy_function(lambda x: x + np.float32(np.random.rand()), [x], tf.float32)
        return tf.ensure_shape(noisy, [3]), y

    parts = tf.data.Dataset.range(0, 40, 10)
    plain = parts.interleave(lambda first: rows().skip(first).take(10).map(lambda x, y: (x, y)))
    return plain.map(augment, 4).batch(4)


def train_in_starts(task, folder, *lengths, **more):
    for steps in lengths:
        trainer.train(task, None, folder, dataclasses.replace(SETTINGS, train_steps=steps), **more)


@pytest.mark.parametrize(
    ("dataset", "is_saved"),
    [
        (unseeded_shuffle_and_noise, True),
        pytest.param(random_within_interleave, True, marks=pytest.mark.long),
        (keras_augmentation, True),
        (generator_with_global_randomness, False),
        pytest.param(parallel_generators, False, marks=pytest.mark.long),
        pytest.param(numpy_augmentation_after_a_nested_map, False, marks=pytest.mark.long),
    ],
)
def test_a_resume_ends_as_an_unbroken_run(tmp_path, capsys, dataset, is_saved):
    train_in_starts(Own(dataset), tmp_path / "whole", 14)
    train_in_starts(Own(dataset), tmp_path / "resumed", 7, 14)
    samples.assert_same_bits(tmp_path / "whole", tmp_path / "resumed")
    assert ("read again up to its place: 56 examples" in capsys.readouterr().err) != is_saved


@pytest.mark.long
def test_a_state_that_is_damaged_or_too_large_gives_way_to_a_count(tmp_path, monkeypatch):
    task, two = Own(unseeded_shuffle_and_noise), {"hardware": trainer.Hardware(cpu_replicas=2)}
    train_in_starts(task, tmp_path / "whole", 14, **two)
    train_in_starts(task, tmp_path / "resumed", 3, **two)
    (state,) = (tmp_path / "resumed/checkpoints/iterators").iterdir()
    assert state.stat().st_mode & 0o077 == 0
    state.write_bytes(state.read_bytes()[:-9] + bytes(9))
    train_in_starts(task, tmp_path / "resumed", 7, **two)  # By a count, and it saves a state.
    monkeypatch.setattr(resumable_iterator, "MOST_STATE_BYTES", 10)
    train_in_starts(task, tmp_path / "resumed", 10, 14, **two)
    samples.assert_same_bits(tmp_path / "whole", tmp_path / "resumed")
    assert not list(state.parent.glob("step-1?-*"))


def stream(dataset, count, seed=0, start=0, hosts=1, host=0):
    """The targets that one host trains on."""
    task = Own(dataset)
    task.schema = Schema()
    feed = inspect_input(task, Plan.for_training(None, 4, seed=seed, order=None))
    plan = own_input.with_seeking_and_sharding(feed, 8, hosts).plan
    context = tf.distribute.InputContext(hosts, host, hosts)
    batches = for_host(task, context, dataclasses.replace(plan, start=start))
    return [float(row.targets) for row in batches.unbatch().take(count)]


def test_an_unseeded_shuffle_follows_the_seed_and_differs_between_epochs():
    def shuffled(context, plan):
        return rows().shuffle(40).batch(4)

    first, again, other = (stream(shuffled, 80, seed) for seed in (1, 1, 2))
    assert first == again != other
    assert sorted(first[:40]) == sorted(first[40:]) == sorted(DATA["y"])
    assert first[:40] != first[40:]


def test_ops_with_one_seed_still_draw_alike_in_two_maps():
    def paired(context, plan):
        x, y = (
            tf.data.Dataset.range(8).map(lambda _: tf.random.uniform([], seed=3)) for _ in range(2)
        )
        return tf.data.Dataset.zip((x, y)).map(lambda x, y: (x, tf.where(x == y, x, -1.0))).batch(4)

    assert min(drawn := stream(paired, 16)) >= 0
    assert len(set(drawn)) == 16


@pytest.mark.parametrize(
    "dataset",
    [
        lambda context, plan: rows().shuffle(40).batch(4),
        lambda context, plan: rows().shuffle(40, context.input_pipeline_id).batch(4),
        lambda context, plan: (
            rows()
            .shuffle(40)
            .shard(context.num_input_pipelines, context.input_pipeline_id)
            .batch(4)
        ),
    ],
    ids=["ignores the context", "only seeds by it", "shards after a shuffle"],
)
def test_two_hosts_see_each_example_once_an_epoch(dataset):
    first, second = (stream(dataset, 20, hosts=2, host=host) for host in (0, 1))
    assert sorted(first + second) == sorted(DATA["y"])


@pytest.mark.parametrize("seeks", [True, False], ids=["seeks", "only logs its start"])
def test_a_start_is_skipped_to_once_whoever_does_it(seeks):
    def dataset(context, plan):
        start = plan.start
        return rows().repeat().skip(start if seeks else 0).batch(4)

    assert stream(dataset, 8, start=16) == DATA["y"][16:24].tolist()


def test_an_input_that_cannot_repeat_is_refused_before_training(tmp_path):
    def dataset(context, plan):
        order = np.random.default_rng().permutation(40)
        return tf.data.Dataset.from_tensor_slices((DATA["x"][order], DATA["y"][order])).batch(4)

    with pytest.raises(trainer.UserError, match=r"other train examples each time.*plan\.seed"):
        train_in_starts(Own(dataset), tmp_path, 2)
    assert not (tmp_path / "run.json").exists()


def in_order(context, plan):
    return rows().batch(4)


def test_a_split_is_asked_for_by_name_or_refused(tmp_path):
    def by_split(plan):
        return {"validation": rows(0, 5), "test": rows(5, 12)}[plan.split].batch(4)

    train_in_starts(task := Own(in_order, by_split), tmp_path, 2)
    scored = trainer.evaluate(task, tmp_path, split="test")
    errors = trainer.load(task, tmp_path)(DATA["x"][5:12])[:, 0] - DATA["y"][5:12]
    assert (scored["examples"], scored["loss"]) == (7, pytest.approx(np.mean(errors**2)))
    assert "the test split" in scored["scored"]

    deaf = Own(in_order, lambda plan: rows(0, 5).batch(4))
    with pytest.raises(trainer.UserError, match=r"split 'test'.*gives its validation data"):
        trainer.evaluate(deaf, tmp_path, split="test")
    with pytest.raises(trainer.UserError, match="--data would not be used"):
        trainer.evaluate(deaf, tmp_path, DATA, split="test")
    with pytest.raises(trainer.UserError, match="has no split 'tset'"):
        trainer.evaluate(task, tmp_path, split="tset")
    edited = Own(in_order, lambda plan: by_split(plan).map(lambda x, y: (255 * x, y)))
    for split in None, "test":
        with pytest.raises(trainer.UserError, match="input_fn in validation gave other results"):
            trainer.evaluate(edited, tmp_path, split=split)
    reordered = Own(in_order, lambda plan: rows(0, 5).shuffle(5).batch(2, drop_remainder=True))
    assert trainer.evaluate(reordered, tmp_path)["examples"] == 5


def test_a_resume_within_a_file_caches_first_epoch_is_exact(tmp_path):
    def cached(context, plan):
        return rows().repeat(2).map(noisy).cache(str(tmp_path / "cache")).batch(4)

    settings = dataclasses.replace(SETTINGS, input=trainer.InputOptions(prefetch_bytes=1))
    for folder, steps in ("whole", 14), ("resumed", 2), ("resumed", 14):
        shorter = dataclasses.replace(settings, train_steps=steps)
        trainer.train(Own(cached), None, tmp_path / folder, shorter)
    samples.assert_same_bits(tmp_path / "whole", tmp_path / "resumed")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["resumed", "whole"]


def test_a_saved_place_in_a_file_is_not_used_once_the_file_has_changed(tmp_path, capsys):
    def write(padding):
        lines = [f"{n % 7}{padding * (n > 35)}" for n in range(4000)]
        return samples.write(tmp_path / "rows.txt", "\n".join(lines))

    def from_file(context, plan):
        numbers = tf.data.TextLineDataset(str(tmp_path / "rows.txt")).map(tf.strings.to_number)
        return numbers.map(lambda n: (tf.fill([3], n / 7), n)).batch(4)

    write("")
    train_in_starts(Own(from_file), tmp_path / "resumed", 7)
    write(".000")
    train_in_starts(Own(from_file), tmp_path / "resumed", 14)
    printed = capsys.readouterr().err
    assert "input_fn in training: it gives other results" in printed
    assert "read again up to its place" in printed


def test_data_that_the_task_would_not_read_is_refused(tmp_path):
    with pytest.raises(trainer.UserError, match="--data would not be used"):
        trainer.train(Own(in_order), DATA, tmp_path, SETTINGS)
    with pytest.raises(trainer.UserError, match="--eval_data goes with --data"):
        trainer.train(Own(in_order), None, tmp_path, SETTINGS, eval_data=DATA)


def test_a_resume_on_fewer_workers_says_what_is_repeated(tmp_path, capsys):
    def sharded(context, plan):
        return rows().shard(context.num_input_pipelines, context.input_pipeline_id).batch(4)

    for name, dataset, is_told in ("own", sharded, True), ("by position", in_order, False):
        train_in_starts(Own(dataset), tmp_path / name, 2)
        record = json.loads((path := tmp_path / name / "run.json").read_text())
        record["history"][0]["workers"] = 2
        path.write_text(json.dumps(record))
        train_in_starts(Own(dataset), tmp_path / name, 4)
        assert ("some examples may be repeated" in capsys.readouterr().err) == is_told


def test_a_dataset_with_an_unseeded_shuffle_resumes_exactly(tmp_path):
    dataset = tf.data.Dataset.from_tensor_slices(DATA).shuffle(40)
    for folder, lengths in ("whole", [14]), ("resumed", [7, 14]):
        for steps in lengths:
            settings = dataclasses.replace(SETTINGS, train_steps=steps)
            trainer.train(Regress(), dataset, tmp_path / folder, settings)
    samples.assert_same_bits(tmp_path / "whole", tmp_path / "resumed")


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("is_own_input", [True, False], ids=["input_fn", "dataset"])
def test_splits_that_one_shuffle_makes_stay_apart(tmp_path, seed, is_own_input):
    """Each row has a weight of its own, so one that was never trained on has a loss of 1."""

    def shuffled():
        pairs = tf.data.Dataset.from_tensor_slices((np.eye(40, dtype="f"), np.ones(40, "f")))
        return pairs.shuffle(40, seed, reshuffle_each_iteration=False)

    def model():
        return keras.Sequential([keras.Input([40]), keras.layers.Dense(1, None, False, "zeros")])

    settings = dataclasses.replace(SETTINGS, seed=7)
    if is_own_input:
        task = Own(lambda *_: shuffled().skip(10).batch(5), lambda _: shuffled().take(10).batch(5))
        task._make_model = model
        outcome = trainer.train(task, None, tmp_path, settings)
        assert trainer.evaluate(task, tmp_path)["loss"] == 1
    else:
        whole = shuffled()
        train, validation = whole.skip(10).shuffle(9).batch(5), whole.take(10).batch(5)
        outcome = trainer.train(Regress(model), train, tmp_path, settings, eval_data=validation)
    assert outcome.metrics["loss"] == 1
