"""Checkpoints in pieces: any region reads back, and a crash or damage loses only the newest."""

import itertools
import pathlib
from unittest import mock

import hypothesis
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies

from data_io.storage import files
from trainer.store import bundles
from trainer.store.bundles import Region
from trainer.store.checkpoints import Checkpoints
from trainer.store.progress import Progress


@pytest.fixture(autouse=True, scope="module")
def small_pieces():
    with mock.patch.object(bundles, "PIECE_BYTES", 64):
        yield


def save(store, step):
    values = {"model/kernel": np.full((5, 7), step, np.float32), "step": np.array(step)}
    store.save(Progress(step), bundles.cut_into_pieces(values, {}), keep=2)


@hypothesis.settings(max_examples=25)
@hypothesis.given(strategies.lists(strategies.integers(1, 20), max_size=3), strategies.data())
def test_any_region_of_a_tensor_is_read_from_pieces_of_a_bounded_size(shape, data):
    shape = [min(length, 20 // len(shape)) for length in shape]
    tensor = np.arange(np.prod(shape), dtype=np.float64).reshape(shape)
    region = Region.whole(shape)
    for axis, length in enumerate(shape):
        start = data.draw(strategies.integers(0, length))
        region = region.narrowed(axis, start, data.draw(strategies.integers(start, length)))
    pieces = bundles.cut_into_pieces({"t": tensor}, {})
    assert all(sum(block.values.nbytes for block in piece) <= 64 for piece in pieces)
    with files.scratch_folder() as folder:
        store = Checkpoints(folder)
        store.save(Progress(1), pieces, keep=1)
        read = store.read(1, lambda name, shape: region).values["t"]
        np.testing.assert_array_equal(tf.train.load_variable(store.path(1), "t"), tensor)
    index = tuple(slice(at, at + size) for at, size in zip(region.start, region.size, strict=True))
    np.testing.assert_array_equal(read, tensor[index])


def test_a_large_array_is_assigned_without_a_copy_and_no_update_changes_it():
    values = bundles._empty_for_tensorflow((5, 40), tf.float32)
    values[:] = 1
    variable = tf.Variable(tf.zeros([5, 40]))
    bundles.assign(variable, values)
    assert np.shares_memory(np.asarray(variable.value()), values)
    variable.assign_add(values)
    assert (variable.numpy() == 2).all() and (values == 1).all()


def test_a_save_that_stops_at_any_file_leaves_the_checkpoint_before(tmp_path):
    store = Checkpoints(str(tmp_path))
    save(store, 1)
    before, publish = sorted(tmp_path.rglob("*")), files.publish
    for files_published in range(4):
        calls = itertools.count()

        def publish_some(*paths, calls=calls, limit=files_published):
            return publish(*paths) if next(calls) < limit else pytest.fail("Killed")

        with (
            mock.patch.object(files, "publish", publish_some),
            pytest.raises(pytest.fail.Exception),
        ):
            save(store, 2)
        assert store.newest().values["step"] == 1
        assert list(store.foreign_files(())) == []
        store.set_aside_after(1)
        assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("harm", ["flip", "remove"])
def test_damage_to_any_piece_is_found_even_if_nothing_of_it_is_kept(tmp_path, harm):
    store = Checkpoints(str(tmp_path))
    save(store, 1)
    pieces = sorted(pathlib.Path(store.folder).glob("*.data-*"))
    assert len(pieces) == 3
    for piece in pieces:
        content = piece.read_bytes()
        piece.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
        if harm == "remove":
            piece.unlink()
        assert not store.is_sound(1)
        piece.write_bytes(content)
    assert store.is_sound(1)
