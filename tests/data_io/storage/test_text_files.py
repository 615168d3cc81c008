"""Text files are read in the encoding in which they were saved."""

import pytest

from data_io.base.errors import UserError
from data_io.sources.tfrecord.classes import label_map
from data_io.storage import text_files
from tests.samples import encode, opened, picture, voc_xml, write

NAMES = [
    ("cp1251", ["кошка", "собака"]),
    ("cp1250", ["żółw", "łoś"]),
    ("gbk", ["苹果", "香蕉"]),
    ("shift_jis", ["りんご", "バナナ"]),
    ("cp1252", ["niño", "árbol"]),
    ("cp1252", ["dog", "café"]),
    ("cp1252", ["crème", "pâté", "bœuf"]),
    ("cp1252", ["Größe", "blå", "€5"]),
    ("utf-8", ["é", "猫"]),
    ("utf-16-be", ["cat", "dog"]),
    ("utf-32", ["cat", "dog"]),
]


@pytest.mark.parametrize(("encoding", "names"), NAMES)
def test_names_are_read_in_the_encoding_that_they_were_saved_in(tmp_path, encoding, names):
    path = write(tmp_path / "classes.txt", "\r\n".join(names).encode(encoding))
    assert text_files.read_names(str(path)) == names


def test_an_accent_far_into_a_file_counts(tmp_path):
    path = write(tmp_path / "long.txt", ("plain\n" * 50_000 + "café").encode("cp1252"))
    assert text_files.read_names(str(path))[-1] == "café"


@pytest.mark.parametrize(
    ("declared", "saved", "name"),
    [
        ("windows-1250", "cp1250", "kůň"),
        ("GBK", "gbk", "苹果"),
        ("UTF-8", "utf-16", "café"),
        ("UTF-8", "cp1252", "café"),
    ],
)
def test_xml_is_read_as_it_declares_or_else_as_it_was_saved(tmp_path, declared, saved, name):
    document = f'<?xml version="1.0" encoding="{declared}"?>' + voc_xml(
        [(name, 1, 1, 9, 9)], (24, 20)
    )
    write(tmp_path / "a.xml", document.encode(saved))
    write(tmp_path / "a.jpg", encode(picture()))
    assert opened(tmp_path)["train"].schema.classes == (name,)


def test_a_label_map_is_read_as_protobuf_reads_it(tmp_path):
    items = """item { id: 2 name: '/m/1' display_name: "it\\'s" keypoints { id: 9 label: 'eye' } }
        item: { name: 'ant', id: 1 }  # item { id: 2 name: 'wasp' }"""
    assert label_map.read(str(write(tmp_path / "map.pbtxt", items))) == {1: "ant", 2: "it's"}
    with pytest.raises(UserError, match=r"map\.pbtxt is not a label map \(2:"):
        label_map.read(str(write(tmp_path / "map.pbtxt", "item {\n id: one }")))
