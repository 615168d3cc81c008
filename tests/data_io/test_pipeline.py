"""Every host reads its own part of the same stream, whatever the storage."""

import numpy as np
import psutil
import pytest
import tensorflow as tf

from data_io import host_requests, pipeline
from data_io.order import Order
from data_io.sources.arrays.source import ArraySource
from data_io.sources.options import InputOptions
from data_io.sources.tfrecord.schemas import RecordFields
from tests import samples

SIZE, BATCH = 5003, 768
UNCACHED = InputOptions(cache_bytes=0)


def numbered_records(folder, files, compression=None):
    for nth, numbers in enumerate(np.array_split(np.arange(SIZE), files)):
        rows = [{"n": [int(n)], "filler": [b"x" * (500 + n % 900)]} for n in numbers]
        samples.write_records(folder / f"part-{nth:03d}", rows, compression)
    return samples.opened(folder, fields=RecordFields(images=False))["train"].select(["n"])


@pytest.fixture(scope="module", params=[1, 37], ids=["one file", "many files"])
def records(request, tmp_path_factory):
    return numbered_records(tmp_path_factory.mktemp("records"), request.param)


def host_share(source, order, hosts, host, start, count, options=UNCACHED):
    """The (positions, examples) that a host reads."""
    plan = pipeline.Plan(source, 1, True, 0, start, order, options)
    dataset = pipeline.read(tf.distribute.InputContext(hosts, host, hosts), plan)
    tags, examples = dataset.rebatch(count).take(1).get_single_element()
    return tags.numpy(), examples["n"].numpy()


def expected(order, positions):
    return order.indexes(tf.constant(positions, tf.int64)).numpy()


@pytest.mark.parametrize("hosts", [1, 2, 3, 8, 256])
def test_the_hosts_slices_join_into_the_same_global_batches(hosts):
    order, start, count = Order(SIZE, 1, 768, 3), 5 * BATCH, 3 * BATCH  # Across an epoch's end.

    @tf.function
    def first_requests(host):
        context = type("Context", (), {"num_input_pipelines": hosts, "input_pipeline_id": host})
        requests = host_requests.training_requests(context, order, start, 50)
        return requests.rebatch(count // hosts).take(1).get_single_element()

    shares = [first_requests(tf.constant(host, tf.int64)) for host in range(hosts)]
    positions, indexes = (np.stack(part, axis=1).ravel() for part in zip(*shares, strict=True))
    assert positions.tolist() == list(range(start, start + count))
    assert np.array_equal(indexes, expected(order, positions))


@pytest.mark.parametrize("hosts", [1, 2, 3, 8, 256])
def test_a_host_reads_its_own_records_and_little_else(records, hosts):
    order, count = Order(SIZE, 1, 768, 3), SIZE // hosts
    plan = pipeline.Plan(records, 1, True, 0, 0, order, UNCACHED)
    context = tf.distribute.InputContext(hosts, hosts - 1, hosts)
    requests = host_requests.training_requests(context, order, 0, 50).take(3)  # One epoch.
    dataset = records.read(requests, plan.options).rebatch(SIZE)
    before = psutil.Process().io_counters().read_chars
    positions, examples = dataset.get_single_element()
    read = psutil.Process().io_counters().read_chars - before
    assert len(positions) in (count, count + 1)
    assert np.array_equal(examples["n"], expected(order, positions))
    assert 0.5 < read / (len(positions) * records.example_bytes) < 1.25


def test_step_ten_million_is_reached_without_reading_what_came_before(records):
    order = Order(SIZE, 1, 768, 3)
    positions, numbers = host_share(records, order, 1, 0, 10**7 * BATCH, BATCH)
    assert positions[0] == 10**7 * BATCH
    assert np.array_equal(numbers, expected(order, positions))


def test_storage_does_not_change_the_stream(records, tmp_path):
    order = Order(SIZE, 2)
    stores = [
        (records, UNCACHED),
        (records, InputOptions(read_parallelism=1)),
        (numbered_records(tmp_path, 3, "GZIP"), UNCACHED),
        (ArraySource.from_memory({"n": np.arange(SIZE)}), UNCACHED),
    ]
    for source, options in stores:
        positions, numbers = host_share(source, order, 2, 1, 4800, 300, options)
        assert np.array_equal(numbers, expected(order, positions))


def test_an_example_gets_the_same_augmentation_on_any_host():
    source = ArraySource.from_memory({"n": np.arange(5)})

    def noise_by_position(hosts, host):
        plan = pipeline.Plan(source, 12 // hosts, True, 4, 0, Order(5, 4))
        context = tf.distribute.InputContext(hosts, host, hosts)
        batches = pipeline.batches(
            context, plan, lambda e, s: (tf.random.stateless_uniform([], s), e), False
        )
        batch = next(iter(batches))
        return dict(zip(batch.tags.numpy(), batch.features.numpy(), strict=True))

    whole = noise_by_position(1, 0)
    assert whole == noise_by_position(2, 0) | noise_by_position(2, 1)
    assert len(set(whole.values())) == 12  # Each epoch augments anew.


def test_prefetching_is_bounded_in_bytes():
    def depth(side):
        plan = pipeline.Plan(None, 4, True, options=InputOptions(prefetch_bytes=1 << 20))
        own = tf.data.Dataset.from_tensors((tf.zeros([4, side, side], tf.uint8), tf.zeros([4])))
        return int(
            pipeline.finish(
                pipeline.as_batches(own, pipeline.ONLY_HOST, plan), plan
            )._input_dataset._buffer_size
        )

    assert [depth(side) for side in (128, 256, 2048)] == [15, 3, 1]
