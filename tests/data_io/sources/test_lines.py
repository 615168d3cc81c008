"""Text files and JSON Lines, with an example on each line."""

import json

import hypothesis
import pytest
from hypothesis import strategies

from data_io.base.errors import UserError
from data_io.dataset import DataOptions, open_splits
from tests.samples import write

LINES = ["Grüße aus Köln", "  two, words ", "see photo.jpg"]
ROWS = [
    {"text": "café", "label": 1, "score": 2, "tokens": [1, 2], "meta": {"a": 1}},
    {"text": "", "label": True, "score": 0.5, "tokens": [], "meta": {}, "rare": 1},
    {"text": "b", "label": 0, "score": 1, "tokens": [3], "meta": None},
]


def read(path, split="train", **options):
    examples = open_splits(path, DataOptions(**options))[split].examples()
    plain = lambda x: x.decode() if isinstance(x, bytes) else x.tolist()  # noqa: E731
    return [{name: plain(value) for name, value in one.items()} for one in examples]


def as_jsonl(rows):
    return "\n".join(map(json.dumps, rows))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_line_that_is_not_empty_is_an_example(tmp_path, encoding):
    path = write(tmp_path / "Corpus.TXT", "\r\n\r\n".join(LINES).encode(encoding))
    assert read(path) == read(tmp_path) == [{"text": line} for line in LINES]


def test_a_stray_nul_does_not_make_text_pass_for_utf_16(tmp_path):
    path = write(tmp_path / "a.txt", "Grüße aus Köln\ntwo, words\nthe café is open\0\n".encode())
    with pytest.raises(UserError, match=r"a\.txt, line 3 is not UTF-8 text"):
        read(path)


def test_json_lines_have_the_same_fields_before_and_after_packing(tmp_path, lockstep):
    for name in ("train", "dev"):
        write(tmp_path / f"data/{name}.jsonl", as_jsonl(ROWS))
    write(tmp_path / "data/README.txt", "About these.")
    wanted = [{name: row[name] for name in ("text", "label", "score", "tokens")} for row in ROWS]
    assert read(tmp_path / "data", "validation") == wanted
    lockstep("pack", input=tmp_path / "data", output=tmp_path / "packed")
    assert read(tmp_path / "packed", "validation") == wanted
    assert "3 examples" in lockstep("inspect", "--verify", data=tmp_path / "data").out


@hypothesis.settings(max_examples=20)
@hypothesis.given(strategies.lists(strategies.text(), min_size=1, max_size=4))
def test_any_text_survives_json(tmp_path_factory, texts):
    rows = [{"text": text} for text in texts]
    assert read(write(tmp_path_factory.mktemp("text") / "a.jsonl", as_jsonl(rows))) == rows


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"text": "cut', "it is not one JSON object"),
        ("[1]", "it is not one JSON object"),
        ('{"text": "a", "n": null}', "it has no 'n'"),
        ('{"text": 5, "n": 1}', "its 'text' is '5', where most lines have string"),
        ('{"text": "a", "n": NaN}', "its 'n' is not finite"),
    ],
)
def test_a_bad_line_is_named_or_skipped(tmp_path, line, cause):
    rows = [{"text": "a", "n": 0.5}] * 2
    path = write(tmp_path / "a.jsonl", f"{as_jsonl(rows)}\n\n{line}")
    with pytest.raises(UserError, match=f"a.jsonl, line 4: {cause}"):
        read(path)
    assert read(path, skip_bad=True) == rows


def test_a_file_beside_named_splits_is_not_trained_on_unasked(tmp_path):
    for name in ("train.txt", "LICENSE.txt"):
        write(tmp_path / name, "words")
    with pytest.raises(UserError, match=r"LICENSE\.txt is named for no split"):
        read(tmp_path)


def test_a_field_that_is_not_read_may_be_null_or_of_mixed_types(tmp_path, lockstep):
    rows = [{"text": "a", "id": 1, "note": None}, {"text": "b", "id": "2b", "note": "x"}]
    path = write(tmp_path / "a.jsonl", as_jsonl(rows))
    texts = open_splits(path, DataOptions())["train"].select(["text"]).examples()
    assert [one["text"] for one in texts] == [b"a", b"b"]
    refusal = lockstep("pack", input=path, output=tmp_path / "packed", status=2).err
    assert "line 2: its 'id' is '2b'" in refusal
