"""Each format keeps every value in its own column, whichever rows have none."""

import csv
import io
import json

import numpy as np
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_io.input_batches import InputBatch
from tasks.exhibits import Answers
from tests import samples
from trainer.jobs.predict import prediction_files, prediction_tables, prediction_text

ROWS = [
    {"id": 1, "tags": [], "score": "", "mixed": 1},
    {"id": None, "tags": ["a"], "score": None, "mixed": "one"},
    {"id": 2.5, "tags": ["b", "c"], "score": 0.5, "mixed": None},
]


@pytest.fixture
def written(tmp_path, monkeypatch):
    monkeypatch.setattr(prediction_files, "_ROW_GROUP_SIZE", 1)

    return lambda name, rows=ROWS: samples.write_predictions(tmp_path / name, rows)


def test_parquet_has_nulls_and_types_that_hold_the_later_rows(written):
    assert pyarrow.parquet.read_table(written("a.parquet")).to_pydict() == {
        "id": [1, None, 2.5],
        "score": [None, None, 0.5],
        "mixed": ["1", "one", None],
        "tags_0": [None, "a", "b"],
        "tags_1": [None, None, "c"],
    }


def test_csv_has_empty_cells_and_the_columns_of_the_later_rows(written):
    assert list(csv.reader(written("a.csv").read_text().splitlines())) == [
        ["id", "score", "mixed", "tags_0", "tags_1"],
        ["1", "", "1", "", ""],
        ["", "", "one", "a", ""],
        ["2.5", "0.5", "", "b", "c"],
    ]


def test_json_lines_has_the_rows_as_they_are(written):
    assert list(map(json.loads, written("a.jsonl").read_text().splitlines())) == ROWS


def test_a_column_without_any_value_is_still_written(written):
    rows = [{"id": "a", "label": None}]
    assert pyarrow.parquet.read_table(written("a.parquet", rows)).to_pylist() == rows


FLOATS = st.floats(allow_nan=False, allow_infinity=False, width=32)
TEXT = st.text("aé😀 ,\"'\\\r\n\t=+-@1\x00\x7f", max_size=4)


@given(st.lists(st.tuples(TEXT, FLOATS, FLOATS, st.booleans(), st.integers(-9, 9)), min_size=1))
def test_columns_give_the_text_that_reads_back_as_their_rows(examples):
    texts, first, second, flags, counts = zip(*examples, strict=True)
    outputs = {
        "text": np.array([text.encode() for text in texts], object),
        "pair": np.float32([first, second]).T[:, None],
        "flag": np.array(flags),
        "count": np.int32(counts),
    }
    numbers = np.arange(len(examples))
    table = prediction_tables.from_outputs(InputBatch(numbers, numbers, {}), outputs)
    rows = [
        {"id": nth, "text": text, "pair": [[x, y]], "flag": flag, "count": count}
        for nth, (text, x, y, flag, count) in enumerate(examples)
    ]
    lines = prediction_text.json_lines(table).to_pybytes().decode("ascii").splitlines()
    assert repr(list(map(json.loads, lines))) == repr(rows)

    flat = prediction_tables.to_lines(table, Answers([]))
    assert flat.to_pylist() == [next(Answers([]).lines(row)) for row in rows]
    content = prediction_text.csv_lines([column.combine_chunks() for column in flat.columns])
    read_back = csv.reader(
        io.StringIO(content.to_pybytes().decode().replace("\0", "0"), newline="")
    )
    for cells, (text, x, y, flag, count) in zip(read_back, examples, strict=True):
        is_formula = text[:1] in tuple("-=+@\t\r") and not (text[0] in "-+" and text[1:].isdigit())
        assert cells[1] == "'" * is_formula + text.replace("\0", "0")
        assert (float(cells[2]), float(cells[3]), *cells[4:]) == (x, y, str(flag), str(count))
