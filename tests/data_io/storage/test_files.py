"""Disks that fail, have no locks, or are read in blocks. tests/isolated has the bucket."""

import errno
import fcntl
import os
import pathlib
import socket

import hypothesis
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies

from data_io import host_requests
from data_io.base.errors import StorageError
from data_io.order import Order
from data_io.sources.options import InputOptions
from data_io.sources.tfrecord import packed
from data_io.sources.tfrecord.schemas import RecordFields
from data_io.storage import failures, files, heartbeat, locks, versioned
from tests import samples

FAILING_FILE = "/proc/self/mem"  # Reading its start gives a real input/output error.


def raising(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize("ask", [files.exists, files.is_folder, files.list_names, files.stamp])
def test_a_lost_mount_is_not_an_absent_file(ask, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(StorageError, match="Stale") as raised:
        patch.setattr(os, "stat", raising(errno.ESTALE))
        patch.setattr(os, "listdir", raising(errno.ESTALE))
        ask(str(tmp_path))
    assert str(tmp_path) in str(raised.value)


def test_a_failed_read_names_its_file_in_python_and_in_a_graph():
    with pytest.raises(StorageError, match=f"at {FAILING_FILE}: Input/output error"):
        files.read_bytes(FAILING_FILE)
    dataset = tf.data.TFRecordDataset(FAILING_FILE)
    with (
        pytest.raises(StorageError, match=f"at {FAILING_FILE}: Input/output error"),
        failures.naming_failed_files(),
    ):
        tf.function(lambda: next(iter(dataset)))()


def test_skip_bad_does_not_take_a_failing_disk_for_a_bad_image(tmp_path, lockstep):
    photos = samples.write_images(tmp_path / "photos", "a/1.jpg", "b/1.jpg")
    (photos / "b" / "2.jpg").symlink_to(FAILING_FILE)
    printed = lockstep("pack", input=photos, output=tmp_path / "p", skip_bad=True, status=1)
    assert "b/2.jpg: Input/output error" in printed.err


@pytest.mark.long
def test_a_file_system_without_flock_trains_and_keeps_a_second_trainer_out(
    shapes, tmp_path, lockstep, monkeypatch
):
    monkeypatch.setattr(fcntl, "flock", raising(errno.ENOSYS))
    monkeypatch.setattr(heartbeat, "BEAT_SECONDS", 0.02)
    monkeypatch.setenv("LOCKSTEP_CACHE", str(tmp_path / "cache"))
    run = samples.tiny_run("classify_small.gin", shapes, tmp_path / "run", TRAIN_STEPS=2)
    with locks.locked(tmp_path / "run", "Taken."):
        assert "Another trainer" in lockstep("train", status=2, **run).err
    lockstep("train", **run)
    assert not list(tmp_path.glob("run/.lock-*"))


def test_without_flock_the_lock_of_a_dead_process_on_another_machine_is_taken_over(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(fcntl, "flock", raising(errno.ENOSYS))
    monkeypatch.setattr(heartbeat, "DEAD_AFTER_SECONDS", 0.1)
    marker = samples.write(tmp_path / ".lock-00000000-1-00000000", "")
    with locks.locked(tmp_path, "Taken.") as is_held:
        assert is_held
        assert not marker.exists()


@pytest.mark.parametrize("has_flock", [True, False])
def test_a_scratch_folder_is_private_and_is_cleared_only_once_it_is_abandoned(
    tmp_path, monkeypatch, has_flock
):
    if not has_flock:
        monkeypatch.setattr(fcntl, "flock", raising(errno.ENOSYS))
        monkeypatch.setattr(heartbeat, "BEAT_SECONDS", 0.02)
    with files.scratch_folder(tmp_path) as name:
        pass
    abandoned = samples.write(pathlib.Path(name) / "new", "half")
    with files.scratch_folder(tmp_path) as first, files.scratch_folder(tmp_path):
        assert os.stat(first).st_mode & 0o777 == 0o700
        assert not abandoned.parent.exists()
    assert not list(tmp_path.iterdir())


def test_another_machines_scratch_folder_is_cleared_only_after_a_day(tmp_path, monkeypatch):
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(socket, "gethostname", lambda: "another machine")
        with files.scratch_folder(tmp_path) as name:
            pass
    theirs = samples.write(pathlib.Path(name) / "new", "half").parent
    with files.scratch_folder(tmp_path):
        assert theirs.exists()
    os.utime(theirs, (0, 0))
    with files.scratch_folder(tmp_path):
        assert not theirs.exists()


def test_a_file_on_its_way_to_a_bucket_is_private():
    with files.staged("ram://private/file") as scratch:
        assert os.stat(os.path.dirname(scratch)).st_mode & 0o777 == 0o700
        pathlib.Path(scratch).write_text("secret")
    assert not os.path.exists(os.path.dirname(scratch))


def test_a_path_object_serves_as_a_string_does(tmp_path):
    versioned.write_versioned(tmp_path / "a/b.json", 1, {"x": 2})
    assert versioned.read_versioned(tmp_path / "a/b.json", 1) == {"x": 2}
    assert files.list_names(tmp_path / "a") == ["b.json"]
    assert files.absolute(pathlib.Path("gs://bucket/run")) == "gs://bucket/run"


def test_packers_without_a_lock_leave_each_others_shards_alone(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", raising(errno.ENOSYS))
    monkeypatch.setenv("LOCKSTEP_CACHE", str(tmp_path))
    write_split, others = packed.write_split, []

    def overtaken(*arguments, **options):
        entry = write_split(*arguments, **options)
        monkeypatch.setattr(packed, "write_split", write_split)
        others.append(samples.opened(shapes))
        return entry

    monkeypatch.setattr(packed, "write_split", overtaken)
    for splits in (samples.opened(shapes), *others):
        assert [len(samples.labels_by_name(source)) for source in splits.values()] == [45, 15]


@pytest.fixture(scope="module")
def numbered(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("numbered"), np.random.default_rng(0)
    for shard in range(2):
        numbers = range(100 * shard, 100 * shard + 100)
        rows = [{"nth": [n], "noise": [rng.bytes(rng.integers(1, 400))]} for n in numbers]
        samples.write_records(folder / f"train-{shard}.tfrecord", rows)
    return samples.opened(folder, fields=RecordFields(images=False))["train"]


@hypothesis.settings(max_examples=8)
@hypothesis.given(
    block=strategies.sampled_from([1, 300, 2000, 1 << 26]),
    wanted=strategies.lists(strategies.integers(0, 199), min_size=1, max_size=60),
)
def test_reads_that_pass_over_gaps_give_the_examples_asked_for(numbered, block, wanted):
    requests = tf.data.Dataset.from_tensors((tf.constant(wanted, tf.int64),) * 2)
    read = numbered.read(requests, InputOptions(cache_bytes=0, block_bytes=block))
    assert np.concatenate([examples["nth"] for _, examples in read]).tolist() == wanted


def test_long_runs_are_requested_in_pieces_without_changing_the_stream():
    order, host = Order(1000, 0, lanes=8, run_length=60), tf.distribute.InputContext(2, 1, 2)
    requests = list(
        host_requests.training_requests(host, order, 37, 1, max_request_size=30).take(40)
    )
    positions, indexes = (np.concatenate(column) for column in zip(*requests, strict=True))
    assert max(len(piece) for piece, _ in requests) == 28
    assert positions.tolist() == list(range(37, positions[-1] + 1, 2))
    assert positions[-1] > 2 * order.size
    np.testing.assert_array_equal(indexes, order.indexes(positions))
