"""The cache never changes a result, whatever it holds and however it is damaged."""

import contextlib
import json
import os
import pathlib
import shutil

import numpy as np
import pytest

from data_io import dataset
from data_io.base.errors import UserError
from data_io.images.native import build, loading
from data_io.sources import protocols
from data_io.sources.tfrecord import framing, packed
from data_io.sources.tfrecord.index import Index
from data_io.sources.tfrecord.schemas import RecordFields
from data_io.storage import cache as cache_module
from data_io.storage import cache_folder
from tests import samples
from tests.samples import opened, write


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def data(shapes, tmp_path):
    return shutil.copytree(shapes, tmp_path / "data")


def cached_records(cache):
    return sum(packed.open_shard(str(x)).index.size for x in cache.rglob("*.tfrecord"))


def facts(splits):
    both = dataset.training_source(splits, dataset.DataOptions(["train", "validation"]))
    return [
        {
            "identity": (source.fingerprint(), source.example_bytes, source.digests().tolist()),
            "counts": protocols.class_counts(source),
            "examples": list(source.examples()),
        }
        for source in (*splits.values(), both)
    ]


def test_only_what_changed_is_packed_and_the_result_is_that_of_packing_afresh(
    cache, data, tmp_path, monkeypatch
):
    cutter = packed.ShardCutter
    monkeypatch.setattr(packed, "ShardCutter", lambda most, *_: cutter(most, (9000, 18000)))
    first = facts(opened(data))
    (data / "train/blue/1.jpeg").chmod(0o600)
    data = data.rename(tmp_path / "moved")
    assert (facts(opened(data)), cached_records(cache)) == (first, 60)

    write(data / "train/blue/new.jpg", samples.encode(samples.picture(7)))
    (data / "train/blue/2.jpeg").rename(data / "train/=green/was blue.jpeg")
    (data / "validation/blue/1.jpeg").unlink()
    reused = facts(opened(data))
    assert cached_records(cache) == 62
    shutil.rmtree(cache)
    assert len(opened(data)["train"].shards) > 2
    assert reused == facts(opened(data)) != first


@pytest.mark.parametrize("pattern", ["train-*.tfrecord", "train-*.npz", "train-*.npy"])
@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 99)])
def test_a_missing_or_cut_file_of_the_cache_is_made_again(cache, shapes, pattern, damage):
    before = facts(opened(shapes))
    damage(next(cache.rglob(pattern)))
    assert facts(opened(shapes)) == before


def flip_a_bit(path, place=None):
    content = bytearray(path.read_bytes())
    content[len(content) * 3 // 4 if place is None else place] ^= 1
    path.unlink()  # It may be mapped.
    path.write_bytes(content)


def examples_of(path):
    options = {"fields": RecordFields(images=False)} if path.suffix == ".tfrecord" else {}
    return {
        split: (source.fingerprint(), source.digests().tolist(), repr(list(source.examples())))
        for split, source in opened(path, **options).items()
    }


@pytest.mark.parametrize("kind", ["images", "table", "compressed arrays", "tfrecords"])
def test_one_wrong_bit_in_any_file_of_the_cache_changes_no_example(cache, tmp_path, kind):
    if kind == "images":
        data = samples.write_images(tmp_path / "data", "a/1.jpg", "b/1.jpg", "b/2.jpg")
    elif kind == "table":
        samples.orders(12).to_csv(data := tmp_path / "orders.csv", index=False)
    elif kind == "compressed arrays":
        np.savez_compressed(data := tmp_path / "a.npz", x=np.arange(200).reshape(20, 10))
    else:
        rows = [{"x": [nth], "y": [2 * nth]} for nth in range(9)]
        data = samples.write_records(tmp_path / "train.tfrecord", rows)
    expected = examples_of(data)
    paths = [x for x, content in samples.contents(cache).items() if content]
    assert paths
    for path in paths:
        flip_a_bit(path)
        assert examples_of(data) == expected, path


def test_numbers_with_any_wrong_byte_are_worked_out_again(cache):
    cache_module.cached_array("digests", "key", lambda: np.arange(3))
    (path,) = cache.glob("digests/*.npy")
    for place in range(path.stat().st_size):
        flip_a_bit(path, place)
        assert cache_module.cached_array("digests", "key", lambda: np.arange(3)).tolist() == [
            0,
            1,
            2,
        ]
    assert cache_module.cached_array("digests", "key", pytest.fail).tolist() == [0, 1, 2]


def test_an_index_with_any_wrong_byte_is_refused_or_is_the_same(cache, tmp_path):
    opened(samples.write_images(tmp_path / "data", "a/1.jpg", "b/1.jpg"))
    (path,) = cache.rglob("train-*.npz")
    expected = repr(Index.load(str(path)))
    for place in range(path.stat().st_size):
        flip_a_bit(path, place)
        with contextlib.suppress(UserError):
            assert repr(Index.load(str(path))) == expected
        flip_a_bit(path, place)


def test_sound_images_are_not_read_through_at_each_start(cache, shapes, monkeypatch):
    opened(shapes)
    monkeypatch.setattr(framing, "scan", pytest.fail)
    assert len(opened(shapes)["train"]) == 45


def test_a_damaged_kernel_is_built_again_before_it_is_loaded(cache, monkeypatch):
    def compile_kernel(target):
        target.write_text("machine code")

    monkeypatch.setattr(build, "library_name", lambda: "kernel-not-installed.so")
    monkeypatch.setattr(build, "build", compile_kernel)
    flip_a_bit(loading.library_path())
    assert loading.library_path().read_text() == "machine code"


def mode_of(path):
    return path.stat().st_mode & 0o7777


@pytest.mark.parametrize(
    "begin", [cache_folder.spill_folder, lambda: cache_module.entry_path("tables", 1)]
)
def test_a_new_cache_is_its_owners_alone(cache, begin):
    begin()
    assert mode_of(cache) == 0o700


@pytest.mark.parametrize(
    ("mode", "names"), [(0o755, []), (0o755, ["tables", "notes"]), (0o2770, ["tables"])]
)
def test_a_cache_folder_that_the_user_made_keeps_its_permissions(cache, table, mode, names):
    for name in ["", *names]:
        (cache / name).mkdir()
    cache.chmod(mode)
    for _ in range(2):
        opened(table)
    assert mode_of(cache) == mode


def test_an_earlier_releases_cache_is_made_private_once(cache, table, capsys):
    (cache / "tables").mkdir(parents=True)
    cache.chmod(0o755)
    opened(table)
    assert mode_of(cache) == 0o700
    assert f"chmod 755 {cache}" in capsys.readouterr().err
    cache.chmod(0o755)
    opened(table)
    assert mode_of(cache) == 0o755


def test_a_compressed_array_is_unpacked_once_wherever_it_moves(cache, tmp_path):
    np.savez_compressed(first := tmp_path / "a.npz", x=np.arange(9))
    for path in (first, shutil.copy(first, tmp_path / "b.npz")):
        assert len(opened(path)["train"]) == 9
    assert len(list(cache.rglob("array.npy"))) == 1


def test_pruning_deletes_only_its_own_entries_that_have_not_been_used(cache, shapes, voc, lockstep):
    mine = [write(cache / name, "mine") for name in ("notes.txt", "images/mine.jpg")]
    for data in (shapes, voc):
        opened(data)
    for entry in json.loads(lockstep("cache", json=True).out):
        os.utime(entry["path"], (0, 0))
    opened(shapes)
    assert str(voc) in lockstep("cache", prune=True).out
    (left,) = (x for x in json.loads(lockstep("cache", json=True).out) if x["kind"] == "images")
    size = sum(map(len, samples.contents(pathlib.Path(left["path"])).values()))
    assert (left["origin"], left["bytes"]) == (str(shapes), size)
    lockstep("cache", prune=True, days=0)
    assert sorted(samples.contents(cache)) == sorted(mine)
