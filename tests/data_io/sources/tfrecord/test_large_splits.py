"""Splits that are too large for a graph: their indexes stay on disk, and workers share the work."""

import os
import pathlib

import numpy as np
import pytest
import tensorflow as tf

import trainer
from data_io import pipeline
from data_io.base import internals
from data_io.base.errors import UserError
from data_io.order import Order
from data_io.sources.options import InputOptions
from data_io.sources.tfrecord import index, index_cache, source
from data_io.sources.tfrecord.reading import choosing
from data_io.sources.tfrecord.schemas import RecordFields
from tests import samples, two_workers
from tests.samples import Regress

FIELDS = RecordFields(images=False)


def opened(path):
    return samples.opened(path, fields=FIELDS)


def settings_for(steps, **options):
    data = trainer.DataOptions(fields=FIELDS, **options)
    return trainer.Settings(steps, global_batch_size=8, steps_per_loop=2, data=data)


def rows(numbers):
    return ({"x": [float(n), 0.5, 1.0], "y": [n / 100], "pad": [bytes(n % 7)]} for n in numbers)


def write_shards(folder, count=4, size=300):
    for shard in range(count):
        numbers = range(shard * size, (shard + 1) * size)
        samples.write_records(folder / f"train-{shard}.tfrecord", rows(numbers))
    return folder


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(index, "_MAX_ENTRIES_IN_MEMORY", 100)
    for module in (source, choosing):
        monkeypatch.setattr(module, "MAX_LISTED_RECORDS", 1000)


def numbers_read(train, order, start, count):
    plan = pipeline.Plan.for_training(
        train,
        1,
        seed=0,
        order=order,
        start=start,
        stop=start + count,
        options=InputOptions(2, 1, 0),
    )
    chunks = pipeline.read(pipeline.ONLY_HOST, plan)
    return np.concatenate([chunk["x"][:, 0] for _, chunk in chunks]), chunks


@pytest.mark.parametrize("native", ["1", "0"])
def test_an_index_on_disk_gives_each_position_its_record(
    tmp_path, small_limits, monkeypatch, native
):
    monkeypatch.setenv("LOCKSTEP_NATIVE", native)
    train = opened(write_shards(tmp_path))["train"]
    assert all(shard.index.entries is None for shard in train.shards)
    order = Order(1200, seed=3, lanes=8, run_length=5)
    read, _ = numbers_read(train, order, 1100, 300)
    np.testing.assert_array_equal(read, order.indexes(tf.range(1100, 1400, dtype=tf.int64)))
    assert train.where(729) == f"{tmp_path}/train-2.tfrecord, record 130"


def test_links_to_a_shard_share_its_index_and_the_graph_does_not_grow(tmp_path, small_limits):
    shard = samples.write_records(tmp_path / "shard", rows(range(5000)))
    (tmp_path / "data").mkdir()
    for number in range(200):
        (tmp_path / "data" / f"train-{number}.tfrecord").symlink_to(shard)
    train = opened(tmp_path / "data")["train"]
    assert len({each.index.entries_path for each in train.shards}) == 1
    order = Order(10**6, seed=1, lanes=4, run_length=8)
    read, chunks = numbers_read(train, order, 999_000, 50)
    positions = tf.range(999_000, 999_050, dtype=tf.int64)
    np.testing.assert_array_equal(read, order.indexes(positions) % 5000)
    assert internals.graph_of(chunks).ByteSize() < 1_000_000  # The index takes 12 MB.


def test_the_order_of_ten_billion_records_repeats_none():
    order = Order.for_records(10**10, seed=1, record_bytes=100)
    positions = np.r_[:100_000, 10**10 - 100_000 : 10**10]
    indexes = order.indexes(tf.constant(positions)).numpy()
    assert len(set(indexes)) == len(positions)
    assert 0 <= indexes.min() < 10**8 < 99 * 10**8 < indexes.max() < 10**10


def test_an_unlisted_split_trains_as_a_listed_one_and_no_copy_is_scored(tmp_path, request):
    data = write_shards(tmp_path / "data")
    samples.write_records(data / "validation.tfrecord", rows(range(1190, 1230)))
    settings = settings_for(4)
    trainer.train(Regress(), data, tmp_path / "listed", settings)
    request.getfixturevalue("small_limits")
    outcome = trainer.train(Regress(), data, tmp_path / "unlisted", settings)
    assert samples.losses(tmp_path / "unlisted") == samples.losses(tmp_path / "listed")
    assert not (tmp_path / "unlisted" / "trained_on.npz").exists()
    assert outcome.metrics["examples"] == 30
    assert trainer.evaluate(Regress(), tmp_path / "unlisted")["examples"] == 30


@pytest.mark.parametrize("options", [{}, {"holdout": 0, "group": "y"}])
def test_what_needs_a_value_for_each_record_is_refused(tmp_path, small_limits, options):
    settings = settings_for(4, **options)
    with pytest.raises(UserError, match=r"is the first of 1,200.*--holdout=0"):
        trainer.train(Regress(), write_shards(tmp_path / "data"), tmp_path / "run", settings)


def test_a_damaged_block_of_a_small_cached_index_is_made_again(tmp_path):
    (shard, *_) = opened(write_shards(tmp_path))["train"].shards
    path = pathlib.Path(shard.index.entries_path)
    content = path.read_bytes()
    path.write_bytes(content[:100] + b"?" + content[101:])
    opened(tmp_path)
    assert path.read_bytes() == content


def noting_scans(note):
    scan = index_cache.scan_file

    def scan_and_note(path, *arguments, **options):
        note(os.path.basename(path))
        return scan(path, *arguments, **options)

    return scan_and_note


def test_indexing_carries_on_after_a_kill(tmp_path, monkeypatch):
    data, scanned = write_shards(tmp_path), []

    def note(name):
        scanned.append(name)
        if name == "train-3.tfrecord" and scanned.count(name) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(index_cache, "scan_file", noting_scans(note))
    with pytest.raises(KeyboardInterrupt):
        opened(data)
    assert len(opened(data)["train"]) == 1200
    assert sorted(name[6] for name in scanned) == list("01233")


def index_and_train(worker, folder, data, cache):
    os.environ["LOCKSTEP_CACHE"] = cache
    index_cache.scan_file = noting_scans(lambda name: print("Scans", name, flush=True))
    trainer.train(Regress(), data, folder, settings_for(1))


@pytest.mark.long
def test_two_workers_index_each_shard_once(tmp_path):
    data = write_shards(tmp_path / "data")
    statuses, printed = two_workers.run(
        index_and_train, tmp_path / "run", str(data), str(tmp_path / "cache")
    )
    assert statuses == [0, 0], printed
    scanned = [sorted(part[6] for part in log.split("Scans ")[1:]) for log in printed]
    assert scanned == [["0", "2"], ["1", "3"]]
