"""Text files are read as Unicode or in the encoding that the user names, and never by a guess."""

import pytest

from data_io.base.errors import UserError
from data_io.sources.tfrecord.classes import label_map
from data_io.storage import text_files
from tests.samples import encode, opened, picture, voc_xml, write, write_images


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_unicode_needs_no_flag(tmp_path, encoding, newline):
    path = write(tmp_path / "classes.txt", f"é{newline}猫".encode(encoding))
    assert text_files.read_names(str(path)) == ["é", "猫"]


@pytest.mark.parametrize(
    ("encoding", "name", "line"),
    [
        ("cp1250", "pęknięcie", 3),
        ("cp1252", "café", 3),
        ("cp1254", "sağlam", 3),
        ("cp932", "良品", 3),
        ("utf-16-le", "cat", 1),
        ("utf-16-be", "cat", 1),
        ("utf-32", "cat", 1),
    ],
)
@pytest.mark.parametrize("kind", ["table", "list", "lines"])
def test_another_encoding_is_refused_until_it_is_named(tmp_path, kind, encoding, name, line):
    file_name, text = {
        "table": ("t.csv", f"x,label\n1.5,ok\n2.5,{name}\n"),
        "list": ("t.csv", f"path,label\na.png,ok\nb.png,{name}\n"),
        "lines": ("t.jsonl", f'{{"label": "ok"}}\n\n{{"label": "{name}"}}'),
    }[kind]
    write(tmp_path / file_name, text.encode(encoding))
    if kind == "list":
        write_images(tmp_path, "a.png", "b.png")
    with pytest.raises(UserError, match=f"{file_name}, line {line} is not UTF-8.*--encoding"):
        opened(tmp_path)
    source = opened(tmp_path, encoding=encoding)["train"]
    labels = source.schema.classes or [row["label"].decode() for row in source.examples()]
    assert set(labels) == {"ok", name}


def test_a_bad_byte_far_into_a_file_is_found(tmp_path):
    path = write(tmp_path / "long.txt", ("plain\n" * 5000 + "café").encode("cp1252"))
    with pytest.raises(UserError, match=r"line 5001 is not UTF-8 text. Save the file as UTF-8\."):
        list(text_files.read_blocks(str(path), size=1000))


@pytest.mark.parametrize("name", ["klingon", "hex"])
def test_an_unknown_encoding_is_named(tmp_path, name):
    with pytest.raises(UserError, match=f"--encoding is '{name}'"):
        opened(write(tmp_path / "t.txt", "a"), encoding=name)


def test_the_flag_does_not_garble_a_file_in_utf8(tmp_path):
    path = write(tmp_path / "t.txt", "café".encode("utf-8-sig"))
    assert next(opened(path, encoding="cp1252")["train"].examples())["text"] == "café".encode()
    with pytest.raises(UserError, match="is valid UTF-8"):
        opened(write(path, "café"), encoding="cp1252")


def test_a_file_that_is_not_data_may_have_any_encoding(tmp_path):
    write_images(tmp_path, "ant/a.png", "bee/b.png")
    for name in ("README.txt", "notes.txt", "authors.csv", "about.xml", "about.yaml"):
        write(tmp_path / name, "Merci à René".encode("latin-1"))
    assert opened(tmp_path)["train"].schema.classes == ("ant", "bee")


@pytest.mark.parametrize(
    ("declared", "saved", "flag", "name"),
    [
        ("windows-1250", "cp1250", None, "kůň"),
        ("GBK", "gbk", "cp1252", "苹果"),
        ("UTF-8", "utf-16", None, "café"),
        ("UTF-8", "cp1252", "cp1252", "café"),
    ],
)
def test_xml_is_read_as_it_declares_or_else_as_other_text(tmp_path, declared, saved, flag, name):
    document = f'<?xml version="1.0" encoding="{declared}"?>' + voc_xml(
        [(name, 1, 1, 9, 9)], (24, 20)
    )
    write(tmp_path / "a.xml", document.encode(saved))
    write(tmp_path / "a.jpg", encode(picture()))
    assert opened(tmp_path, encoding=flag)["train"].schema.classes == (name,)


def test_a_label_map_is_read_as_protobuf_reads_it(tmp_path):
    items = """item { id: 2 name: '/m/1' display_name: "it\\'s" keypoints { id: 9 label: 'eye' } }
        item: { name: 'ant', id: 1 }  # item { id: 2 name: 'wasp' }"""
    assert label_map.read(str(write(tmp_path / "map.pbtxt", items))) == {1: "ant", 2: "it's"}
    with pytest.raises(UserError, match=r"map\.pbtxt is not a label map \(2:"):
        label_map.read(str(write(tmp_path / "map.pbtxt", "item {\n id: one }")))
