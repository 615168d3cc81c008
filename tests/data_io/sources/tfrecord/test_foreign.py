"""Other people's TFRecords are read in place, and any damage is named by file and record."""

import gzip
import struct
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_io import dataset
from data_io.base.errors import UserError
from data_io.sources.tfrecord import framing
from data_io.sources.tfrecord.schemas import RecordFields
from tests import samples
from tests.samples import image_rows, opened, write, write_records


def labels_of(source):
    return [source.schema.classes[example["label"]] for example in source.examples()]


@pytest.fixture
def three(tmp_path):
    return write_records(tmp_path / "data" / "a.tfrecord", image_rows([0, 1, 2]))


def flip(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 0x40
    path.write_bytes(content)


@pytest.mark.parametrize("compression", [None, "GZIP", "ZLIB"])
@pytest.mark.parametrize("name", ["a.tfrecord", "no-extension"])
def test_compression_is_told_by_content(tmp_path, compression, name):
    write_records(tmp_path / name, image_rows([2, 0, 1]), compression)
    assert labels_of(opened(tmp_path)["train"]) == ["2", "0", "1"]


def test_a_cut_off_file_is_named_with_its_record(three):
    three.write_bytes(three.read_bytes()[:-5])
    with pytest.raises(UserError, match=r"a\.tfrecord, record 3: the file is cut short"):
        opened(three)


@pytest.mark.parametrize(("place", "cause"), [(2, "length field"), (100, "checksum")])
def test_a_flipped_byte_costs_only_its_own_record(three, place, cause, capsys):
    flip(three, list(framing.scan(str(three), ""))[1].offset + place)
    with pytest.raises(UserError, match=f"record 2: its {cause}"):
        opened(three)
    assert labels_of(opened(three, skip_bad=True)["train"]) == ["0", "2"]
    assert "a.tfrecord, record 2" in capsys.readouterr().err
    with pytest.raises(UserError, match="--skip_budget=1"):
        opened(three, skip_bad=True, skip_budget=0)


def test_an_empty_shard_is_mentioned_and_harmless(three, capsys):
    write(three.parent / "0.tfrecord", b"")
    assert labels_of(opened(three.parent)["train"]) == ["0", "1", "2"]
    assert "0.tfrecord holds no records" in capsys.readouterr().err


def test_a_jpeg_is_not_taken_for_a_tfrecord(tmp_path):
    path = write(tmp_path / "x.tfrecord", samples.encode(samples.picture()))
    with pytest.raises(UserError, match=r"x\.tfrecord: not a TFRecord file"):
        opened(path)


@pytest.mark.parametrize("length", [2**29, 2**60])
def test_a_wrong_length_is_not_allocated(tmp_path, length):
    header = struct.pack("<Q", length)
    path = write(tmp_path / "x.tfrecord", header + framing.checksum(header) + b"abc")
    tracemalloc.start()
    records = list(framing.scan(str(path), ""))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [bool(record.fault) for record in records] == [True]
    assert peak < 5e6


def test_imagenet_labels_start_at_one_and_bring_their_names(tmp_path):
    rows = image_rows([2, 1, 3], "image/encoded", "image/class/label")
    for row, text in zip(rows, [b"crane", b"tench", b"crane"], strict=True):
        row["image/class/text"] = [text]
    write_records(tmp_path / "train-00000-of-00001", rows)
    write_records(tmp_path / "validation-00000-of-00001", rows[:1])
    splits = opened(tmp_path)
    assert splits["train"].schema.classes == ("tench", "crane", "crane (3)")
    assert [int(e["label"]) for e in splits["train"].examples()] == [1, 0, 2]
    assert labels_of(splits["validation"]) == ["crane"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("labels.txt", "0:daisy\r\n1:rose\r\n"),
        ("label.labels.txt", "daisy\nrose\n"),
        ("features.json", '{"label": {"names": ["daisy", "rose"]}}'),
    ],
)
def test_class_names_come_from_the_file_beside_the_records(tmp_path, name, text):
    write_records(tmp_path / "flowers-train.tfrecord-00000-of-00001", image_rows([1, 0]))
    write(tmp_path / name, text)
    assert labels_of(opened(tmp_path)["train"]) == ["rose", "daisy"]


def test_a_label_beyond_the_classes_is_named(three):
    mapping = RecordFields(classes=["a", "b"])
    with pytest.raises(UserError, match="record 3: its label is 2"):
        opened(three, fields=mapping)
    assert labels_of(opened(three, fields=mapping, skip_bad=True)["train"]) == ["a", "b"]


def test_kaggle_records_keep_their_extra_fields_and_unlabelled_test_files(tmp_path):
    rows = [
        {**row, "age": [40 + n], "image_name": [b"n%d" % n]}
        for n, row in enumerate(image_rows([0, 1], label="target"))
    ]
    write_records(tmp_path / "train00-2.tfrec", rows)
    write_records(
        tmp_path / "test00-2.tfrec", [{k: v for k, v in r.items() if k != "target"} for r in rows]
    )
    splits = opened(tmp_path)
    assert [int(e["age"]) for e in splits["train"].examples()] == [40, 41]
    assert "label" not in splits["test"].schema.fields
    assert splits["test"].names([1]) == ["n1"]


def test_an_unknown_schema_prints_a_mapping_that_works(tmp_path, lockstep):
    write_records(tmp_path / "a.tfrecord", image_rows([0, 1], "jpeg_bytes", "category_no"))
    message = lockstep("inspect", data=tmp_path, status=2).err
    mapping = [f"--gin_bindings={line.strip()}" for line in message.splitlines()[1:3]]
    assert "'jpeg_bytes' (string)" in message
    assert "classes  2" in lockstep("inspect", *mapping, data=tmp_path).out


def test_evaluation_data_is_renumbered_by_class_name(tmp_path):
    trained = opened(write_records(tmp_path / "a", image_rows([b"cat", b"dog", b"eel"])))["train"]
    fewer = opened(write_records(tmp_path / "b", image_rows([b"eel", b"dog"])))["train"]
    assert [
        int(e["label"]) for e in dataset.conform_to_schema(fewer, trained.schema).examples()
    ] == [2, 1]
    with pytest.raises(UserError, match="classes that training lacks: cat"):
        dataset.conform_to_schema(trained, fewer.schema)


def test_the_folder_is_left_alone_and_a_changed_file_is_noticed(three):
    before = opened(three.parent)["train"].fingerprint()
    assert [path.name for path in three.parent.iterdir()] == ["a.tfrecord"]
    write_records(three, image_rows([1, 1, 2]))
    assert opened(three.parent)["train"].fingerprint() != before


def test_a_glob_selects_files_below_a_folder_with_glob_characters(tmp_path):
    for name, labels in (("a1", [0]), ("a2", [1]), ("b1", [2])):
        write_records(tmp_path / "set[1]" / name, image_rows(labels))
    assert labels_of(opened(tmp_path / "set[1]" / "a*")["train"]) == ["0", "1"]


def test_a_tiff_in_a_record_asks_for_pack_which_converts_it(tmp_path, lockstep):
    rows = [{"image": [samples.encode(samples.picture(), "TIFF")], "label": [1]}]
    path = write_records(tmp_path / "a.tfrecord", rows, "GZIP")
    with pytest.raises(UserError, match="lockstep pack"):
        opened(path)
    lockstep("pack", input=path, output=tmp_path / "packed")
    assert next(opened(tmp_path / "packed")["train"].examples())["image"].startswith(b"\x89PNG")


@settings(max_examples=300)
@given(st.lists(st.binary(min_size=1, max_size=40), min_size=1, max_size=6), st.data())
def test_one_damaged_byte_loses_exactly_one_record(tmp_path_factory, payloads, data):
    frames = [bytearray(framing.frame(payload)) for payload in payloads]
    victim = data.draw(st.integers(0, len(frames) - 1))
    frames[victim][data.draw(st.integers(0, len(frames[victim]) - 1))] ^= data.draw(
        st.integers(1, 255)
    )
    path = write(tmp_path_factory.getbasetemp() / "damaged", b"".join(frames))
    records = list(framing.scan(str(path), ""))
    assert [r.number for r in records if r.fault] == [victim + 1]
    assert [r.payload for r in records if not r.fault] == payloads[:victim] + payloads[victim + 1 :]


GOOD = b"".join(framing.frame(samples.examples.serialize(row)) for row in image_rows([0, 1]))
PIECES = st.one_of(
    st.binary(max_size=30),
    st.binary(max_size=30).map(framing.frame),
    st.integers(0, len(GOOD)).map(lambda size: GOOD[:size]),
    st.just(GOOD),
)


@settings(max_examples=150)
@given(st.lists(PIECES, max_size=4).map(b"".join), st.booleans(), st.integers(0, 20), st.booleans())
def test_any_bytes_end_in_data_or_a_clear_error(tmp_path_factory, content, zipped, cut, skip):
    content = gzip.compress(content, mtime=0) if zipped else content
    path = write(tmp_path_factory.mktemp("fuzz") / "a.tfrecord", content[: len(content) - cut])
    try:
        source = opened(path, skip_bad=skip)["train"]
    except UserError as error:
        assert str(path) in str(error)
    else:
        assert len(source)
        assert not list(source.faults())
