"""What Lockstep fetches from a bucket, and several processes that share one."""

import numpy as np
import pytest
import tensorflow as tf

from data_io import host_requests
from data_io.order import Order
from data_io.sources.options import InputOptions
from data_io.sources.tfrecord.schemas import RecordFields
from data_io.storage import files
from tests import samples
from trainer.jobs.predict import prediction_files
from trainer.store.examples import HeldOut, RunExamples


def write_noise(bucket, records, size):
    rng = np.random.default_rng(0)
    rows = [{"noise": [rng.bytes(size)], "nth": [nth]} for nth in range(records)]
    path = samples.write_records(bucket.local(f"{bucket.url}/data/train.tfrecord"), rows)
    return path.stat().st_size


def opened(bucket):
    return samples.opened(f"{bucket.url}/data", fields=RecordFields(images=False))["train"]


@pytest.mark.parametrize("order", ["runs", "full shuffle", "in sequence"])
def test_an_epoch_fetches_the_data_once(bucket, order):
    size = write_noise(bucket, 200, 100_000)
    source = opened(bucket)
    assert size <= bucket.traffic()["bytes read"] < 2 * size  # Recognising it, and its index.
    orders = {"runs": Order(200, 0, lanes=8, run_length=5), "full shuffle": Order(200, 0)}
    positions = np.arange(200)
    indexes = orders[order].indexes(positions) if order in orders else positions
    bucket.reset()
    assert [example["nth"] for example in source.examples(indexes)] == list(indexes)
    assert size <= bucket.traffic()["bytes read"] < 1.01 * size


def test_a_host_fetches_only_its_share(bucket):
    size = write_noise(bucket, 800, 10_000)
    source = opened(bucket)
    order, uncached = Order(800, 0, lanes=8, run_length=10), InputOptions(cache_bytes=0)
    host = tf.distribute.InputContext(4, 1, 4)
    requests = host_requests.training_requests(host, order, 0, request_size=1).take(10)
    bucket.reset()
    assert sum(len(tags) for tags, _ in source.read(requests, uncached)) == 200
    assert bucket.traffic()["bytes read"] == pytest.approx(size / 4, rel=0.01)


def test_a_large_file_takes_few_requests_though_the_client_has_no_buffer(bucket):
    content = np.random.default_rng(0).bytes(20 << 20)
    files.write_atomically(f"{bucket.url}/large", content)
    bucket.reset()
    assert files.read_bytes(f"{bucket.url}/large") == content
    assert files.read_range(f"{bucket.url}/large", 5, 3) == content[5:8]
    assert files.read_range(f"{bucket.url}/large", len(content) + 1, 3) == b""
    assert bucket.traffic()["requests"] < 12


def test_a_missing_bucket_is_the_users_mistake(bucket, arrays, lockstep):
    assert "gs://absent/" in lockstep("pack", input=arrays, output="gs://absent/x", status=2).err


@pytest.mark.long
def test_one_worker_fills_a_cache_in_a_bucket_while_the_other_waits(
    bucket, shapes, start, tmp_path
):
    run = samples.tiny_run("classify_small.gin", shapes, f"{bucket.url}/run", TRAIN_STEPS=2)
    cache = {"LOCKSTEP_CACHE": f"{bucket.url}/cache"}
    printed = start("launch", "--workers=2", "--", "train", environment=cache, **run).ends_with(0)
    assert printed.count("Packing 60 images") == 1


def test_a_table_in_a_bucket_is_the_same_as_on_a_disk(bucket, table):
    frame, expected = samples.orders(300), samples.opened(table)["train"].fingerprint()
    samples.write(bucket.local(f"{bucket.url}/t.csv"), table.read_bytes())
    for name, part in {"a": frame[:100], "b": frame[100:]}.items():
        samples.write(bucket.local(f"{bucket.url}/parts/{name}.parquet"), part.to_parquet())
    for name in ("t.csv", "parts"):
        assert samples.opened(f"{bucket.url}/{name}")["train"].fingerprint() == expected


def test_a_runs_examples_and_earlier_answers_are_known_again_in_a_bucket(bucket):
    RunExamples(np.arange(5, dtype=np.uint64), HeldOut(np.array([2]), "abc")).save(bucket.url)
    found = RunExamples.load(bucket.url)
    assert (found.trained.tolist(), found.held_out.indexes.tolist()) == ([0, 1, 2, 3, 4], [2])
    for name in ("a.csv", "a.parquet"):
        samples.write_predictions(path := f"{bucket.url}/{name}", [{"id": 0, "score": 0.5}])
        assert prediction_files.looks_like_predictions(path, ["score"])
