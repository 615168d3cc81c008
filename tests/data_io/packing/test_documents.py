"""Text files are read as documents, as people write them."""

import json
import tracemalloc

import pytest

from data_io import dataset
from data_io.base.errors import UserError
from data_io.formats.image_lists import lists
from data_io.hints import Hints
from data_io.packing import documents
from tests import samples


def read(path, **options):
    options = dataset.DataOptions(**options)
    splits = dataset.open_splits(str(path), options, hints=Hints(documents=True))
    return {
        split: [
            tuple(x[name].decode() for name in ("id", "prompt", "text")) for x in each.examples()
        ]
        for split, each in splits.items()
    }


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-16", "\r\n")])
def test_a_top_level_heading_starts_a_document(tmp_path, encoding, newline):
    text = "\n = Éa = \n\nx\n = P ; G = \n\n = = Part = = \n\n# B\ny\n"
    path = samples.write(tmp_path / "a.txt", text.replace("\n", newline).encode(encoding))
    assert read(path)["train"] == [
        ("a.txt, line 2", "", " = Éa = \n\nx\n = P ; G = \n\n = = Part = ="),
        ("a.txt, line 9", "", "# B\ny"),
    ]


def test_text_without_headings_is_cut_between_paragraphs_or_else_between_lines(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(documents, "_LIMITS_WITHOUT_HEADINGS", (2, 5))
    samples.write(tmp_path / "train.txt", "a\n\nbb\ncc\n\nddd\neee\nf")
    samples.write(tmp_path / "test.txt", "z")
    texts = {split: [each[2] for each in found] for split, found in read(tmp_path).items()}
    assert texts == {"train": ["a\n\nbb\ncc", "ddd\neee", "f"], "test": ["z"]}


def test_a_line_of_json_is_a_text_or_a_prompt_and_its_answer(tmp_path):
    lines = [{"text": "a", "n": 1}, {"Prompt": "b", "completion": "c"}, {"prompt": "d"}]
    path = samples.write(tmp_path / "a.jsonl", "\n".join(map(json.dumps, lines)))
    with pytest.raises(UserError, match=r"a\.jsonl, line 3: it needs a 'text', or a 'prompt' and"):
        read(path)
    expected = [("a.jsonl, line 1", "", "a"), ("a.jsonl, line 2", "b", "c")]
    assert read(path, skip_bad=True)["train"] == expected


def test_a_changed_file_is_read_again(tmp_path):
    for text in ("one", "three"):
        assert read(samples.write(tmp_path / "a.txt", text))["train"][0][2] == text


def test_a_large_text_is_told_from_a_list_of_images_without_reading_it_whole(tmp_path):
    path = samples.write(tmp_path / "large.txt", "Some words on a line.\n" * 2_000_000)
    tracemalloc.start()
    is_list = lists.is_text_list_of_images(str(path))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert not is_list
    assert peak < path.stat().st_size / 2
