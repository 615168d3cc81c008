"""What `lockstep pack` writes, and how it treats untidy or bad input."""

import io
import json
import os

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from data_io import discover
from data_io.base.errors import Faults, UserError
from data_io.packing import pack
from data_io.sources.tfrecord import packed
from data_io.sources.tfrecord.schemas import RecordFields
from tests import samples
from tests.samples import labels_by_name, opened, write, write_images


@pytest.fixture
def flat(tmp_path):
    names = [f"{label}/{n}.jpg" for label, count in (("a", 40), ("b", 20)) for n in range(count)]
    return write_images(tmp_path / "flat", *names)


def test_shards_are_shuffled_standard_tfrecords_with_a_stratified_validation_split(flat, lockstep):
    output = flat.parent / "packed"
    lockstep("pack", input=flat, output=output)
    texts = {}
    for split in ("train", "validation"):
        records = tf.data.TFRecordDataset([str(path) for path in output.glob(f"{split}-*")])
        found = [
            tf.train.Example.FromString(r).features.feature for r in records.as_numpy_iterator()
        ]
        texts[split] = [f["image/class/text"].bytes_list.value[0] for f in found]
        name, content = (
            found[0][f"image/{key}"].bytes_list.value[0] for key in ("filename", "encoded")
        )
        assert content == (flat / name.decode()).read_bytes()
    assert sorted(texts["validation"]) == [b"a"] * 4 + [b"b"] * 2
    assert len(texts["train"]) == 54
    assert texts["train"] != sorted(texts["train"])


def test_every_shard_is_within_the_size_guide(flat, tmp_path):
    listing = discover.discover(str(flat), RecordFields(), Faults())
    for smallest in (7_000, 11_000, 26_000):
        folder = tmp_path / str(smallest)
        pack.pack(
            listing,
            str(folder),
            pack.PackOptions(holdout=0, shard_bytes=(smallest, 2 * smallest)),
            Faults(),
        )
        sizes = [path.stat().st_size for path in folder.glob("*.tfrecord")]
        assert len(sizes) > 1
        assert all(smallest <= size <= 2 * smallest for size in sizes)
        assert len(labels_by_name(opened(folder)["train"])) == 60


def test_an_interrupted_pack_is_refused_and_can_be_run_again(
    shapes, tmp_path, lockstep, monkeypatch
):
    write_split = packed.write_split

    def interrupted(folder, split, *rest):
        if split == "validation":
            raise KeyboardInterrupt
        return write_split(folder, split, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(packed, "write_split", interrupted)
        lockstep("pack", input=shapes, output=tmp_path, status=130)
    assert "did not finish" in lockstep("inspect", data=tmp_path, status=2).err
    lockstep("pack", input=shapes, output=tmp_path)
    assert len(opened(tmp_path)["validation"]) == 15
    assert "not empty" in lockstep("pack", input=shapes, output=tmp_path, status=2).err


def test_max_side_stores_smaller_images(shapes, tmp_path, lockstep):
    lockstep("pack", input=shapes, output=tmp_path, max_side=20)
    stored = opened(tmp_path)["train"].examples()
    assert {Image.open(io.BytesIO(e["image"])).size for e in stored} == {(20, 15)}


def test_a_newer_format_is_refused(flat, tmp_path, lockstep):
    lockstep("pack", input=flat, output=tmp_path / "p")
    manifest = tmp_path / "p" / "manifest.json"
    assert json.loads(manifest.read_text())["version"] == packed.PACKED_VERSION
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 99}))
    assert "Upgrade Lockstep" in lockstep("inspect", data=tmp_path / "p", status=2).err


def test_a_folder_is_packed_once_and_again_when_it_changes(flat, capsys):
    for changed, packs in ((False, True), (False, False), (True, True)):
        if changed:
            write(flat / "a" / "0.jpg", samples.encode(samples.picture(99)))
        opened(flat)
        assert ("Packing" in capsys.readouterr().err) == packs


def test_an_untidy_folder_gives_just_its_images(tmp_path):
    root = write_images(
        tmp_path / "my [set]*",
        "Train/café/a.JPG",
        "Train/café/day 2/b.jpeg",
        "Train/猫/c.dat",
        "Train/猫/.hidden.jpg",
        "VALID/cafe\u0301/d.jpg",
        "Test/猫/e.jpg",
        "__MACOSX/Train/猫/._c.jpg",
    )
    write(root / "Train/猫/Thumbs.db", b"\0")
    write(root / "Train/猫/f.JPEG", samples.encode(samples.picture(), "PNG"))
    (root / "Train/猫/loop").symlink_to(root)
    (root / "Train/猫/self").symlink_to("self")
    found = {split: sorted(labels_by_name(s).values()) for split, s in opened(root).items()}
    assert found == {"train": ["café", "café", "猫", "猫"], "validation": ["café"], "test": ["猫"]}


@pytest.mark.parametrize(
    ("names", "splits", "classes"),
    [
        (["car/1.jpg", "train/2.jpg"], {"train"}, ("car", "train")),
        (["a/train/1.jpg", "a/val/2.jpg", "b/train/3.jpg"], {"train", "validation"}, ("a", "b")),
        (["wrap/train/10/1.jpg", "wrap/val/9/2.jpg"], {"train", "validation"}, ("9", "10")),
    ],
)
def test_splits_and_classes_are_told_apart(tmp_path, names, splits, classes):
    found = opened(write_images(tmp_path, *names))
    assert (found.keys(), found["train"].schema.classes) == (splits, classes)


def test_a_stray_folder_beside_the_splits_is_not_guessed_at(tmp_path):
    with pytest.raises(UserError, match=r"beside others \(extra\)"):
        opened(write_images(tmp_path, "train/a/1.jpg", "val/a/2.jpg", "extra/a/3.jpg"))


def test_bad_images_stop_the_job_or_are_skipped_and_listed(flat, lockstep):
    write(flat / "a" / "text.jpg", "hello")
    write(flat / "b" / "zero.jpg", b"")
    assert "--skip_bad" in lockstep("inspect", data=flat, status=2).err
    summary = json.loads(lockstep("inspect", data=flat, verify=True, json=True, status=2).out)
    assert sorted(os.path.basename(x.split(":")[0]) for x in summary["faults"]) == [
        "text.jpg",
        "zero.jpg",
    ]
    assert "--skip_bad" in lockstep("inspect", data=flat, status=2).err  # Also when cached.
    skipping = lockstep("inspect", data=flat, skip_bad=True)
    assert "train: 60 examples" in skipping.out
    assert "zero.jpg: the image is empty" in skipping.err


def test_verify_finds_damage_done_after_packing(flat, tmp_path, lockstep):
    lockstep("pack", input=flat, output=tmp_path / "p")
    shard = tmp_path / "p" / "train-00000.tfrecord"
    content = np.fromfile(shard, np.uint8)
    content[[200, -200]] ^= 1
    content.tofile(shard)
    listed = lockstep("inspect", data=tmp_path / "p", verify=True, status=2).out
    assert "train-00000.tfrecord, record 1: its checksum" in listed
    assert "train-00000.tfrecord, record 54: its checksum" in listed


def test_inspect_finds_duplicates_and_leaks(tmp_path, lockstep):
    write_images(tmp_path, "train/a/1.jpg", "train/b/2.jpg", "val/a/3.jpg")
    write(tmp_path / "train/b/copy.jpg", (tmp_path / "train/a/1.jpg").read_bytes())
    write(tmp_path / "val/b/leak.jpg", (tmp_path / "train/b/2.jpg").read_bytes())
    summary = json.loads(lockstep("inspect", data=tmp_path, json=True).out)
    assert (summary["splits"]["train"]["examples"], summary["classes"]) == (3, ["a", "b"])
    for kind, names in (
        ("duplicates", {"train/a/1.jpg", "train/b/copy.jpg"}),
        ("leaks", {"train/b/2.jpg", "val/b/leak.jpg"}),
    ):
        assert [{one["id"] for one in group} for group in summary[kind]] == [names]


def test_the_steel_defects_hold_one_duplicate_pair(shared_data, lockstep):
    summary = json.loads(lockstep("inspect", data=shared_data / "neu", json=True).out)
    assert [len(group) for group in summary["duplicates"] + summary["leaks"]] == [2]
