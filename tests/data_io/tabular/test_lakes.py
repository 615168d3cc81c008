"""A folder that Spark wrote gives the rows that Spark would read from it."""

import datetime
import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

from data_io.base.errors import UserError
from tests.samples import opened, write


def write_prices(path, *prices):
    frame = pd.DataFrame({"price": prices})
    write(path, frame.to_parquet() if path.suffix == ".parquet" else frame.to_csv(index=False))


def prices(path):
    return sorted(float(row["price"]) for row in opened(path)["train"].examples())


def commit(folder, version, *actions):
    write(folder / "_delta_log" / f"{version:020}.json", "\n".join(map(json.dumps, actions)))


@pytest.mark.parametrize("extension", ["parquet", "csv"])
def test_failed_attempts_and_markers_are_not_rows(tmp_path, extension):
    write_prices(tmp_path / f"part-0.{extension}", 1.5)
    write_prices(tmp_path / f"part-1.{extension}", 2.5)
    write_prices(tmp_path / f"_temporary/0/attempt_1/part-1.{extension}", 2.5)
    for name in ("_SUCCESS", f".part-0.{extension}.crc", f"part-2.{extension}"):
        write(tmp_path / name, "")
    assert prices(tmp_path) == prices(tmp_path / f"**/*.{extension}") == [1.5, 2.5]


@pytest.fixture
def delta(tmp_path):
    folder = tmp_path / "sales"
    for name, price in (("old", 1.5), ("new", 2.5), ("uncommitted", 3.5)):
        write_prices(folder / f"town=Bad Ems/{name}.parquet", price)
    old, new = ({"path": f"town=Bad%20Ems/{name}.parquet"} for name in ("old", "new"))
    commit(folder, 0, {"protocol": {}}, {"add": old})
    commit(folder, 1, {"remove": old}, {"add": new})
    return folder


@pytest.mark.parametrize("path", ["", "sales", "sales/town=Bad Ems", "sales/*/*.parquet"])
def test_a_delta_table_has_the_files_that_its_log_leaves(delta, path):
    assert prices(delta.parent / path) == [2.5]


@pytest.mark.parametrize(
    ("version", "action", "message"),
    [
        (2, {"add": {"path": "a", "deletionVector": {}}}, "may hold rows that were changed"),
        (5, {}, "may hold rows that were changed"),
        (2, {"add": {"path": "lost.parquet"}}, r"lost\.parquet is missing"),
        (2, {"add": 1}, r"2\.json is cut off or damaged"),
    ],
)
def test_a_delta_log_that_does_not_tell_the_rows_is_refused(delta, version, action, message):
    commit(delta, version, action)
    with pytest.raises(UserError, match=message):
        opened(delta)


@pytest.mark.parametrize("log", [".hoodie/hoodie.properties", "metadata/v1.metadata.json"])
def test_a_table_with_another_log_is_refused(tmp_path, log):
    write_prices(tmp_path / "data/old.parquet", 1.5)
    write_prices(tmp_path / "data/new.parquet", 2.5)
    write(tmp_path / log, "{}")
    with pytest.raises(UserError, match="Hudi or Iceberg"):
        opened(tmp_path)


def test_the_last_day_of_int96_does_not_wrap(tmp_path):
    end = datetime.datetime(9999, 12, 31, tzinfo=datetime.timezone.utc)
    table = pa.table({"end": pa.array([end], pa.timestamp("us"))})
    pyarrow.parquet.write_table(
        table, tmp_path / "t.parquet", use_deprecated_int96_timestamps=True, store_schema=False
    )
    (row,) = opened(tmp_path / "t.parquet")["train"].examples()
    assert row["end"] == end.timestamp()
