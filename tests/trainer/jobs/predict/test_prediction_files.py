"""Each format keeps every value in its own column, whichever rows have none."""

import csv
import json

import pyarrow.parquet
import pytest

from trainer.jobs.predict import prediction_files

ROWS = [
    {"id": 1, "tags": [], "score": "", "mixed": 1},
    {"id": None, "tags": ["a"], "score": None, "mixed": "one"},
    {"id": 2.5, "tags": ["b", "c"], "score": 0.5, "mixed": None},
]


@pytest.fixture
def written(tmp_path, monkeypatch):
    monkeypatch.setattr(prediction_files, "_ROW_GROUP_SIZE", 1)

    def write(name, rows=ROWS):
        prediction_files.write_rows(tmp_path / name, rows)
        return tmp_path / name

    return write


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
