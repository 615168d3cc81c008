"""A folder that Spark wrote gives the rows that Spark would read from it."""

import datetime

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


@pytest.mark.parametrize("extension", ["parquet", "csv"])
def test_failed_attempts_and_markers_are_not_rows(tmp_path, extension):
    write_prices(tmp_path / f"part-0.{extension}", 1.5)
    write_prices(tmp_path / f"part-1.{extension}", 2.5)
    write_prices(tmp_path / f"_temporary/0/attempt_1/part-1.{extension}", 2.5)
    for name in ("_SUCCESS", f".part-0.{extension}.crc", f"part-2.{extension}"):
        write(tmp_path / name, "")
    assert prices(tmp_path) == prices(tmp_path / f"**/*.{extension}") == [1.5, 2.5]


@pytest.mark.parametrize("path", ["", "sales", "sales/town=Ulm", "sales/*/*.parquet"])
@pytest.mark.parametrize(
    "log", ["_delta_log/0.json", ".hoodie/hoodie.properties", "metadata/v1.metadata.json"]
)
def test_a_table_whose_log_tells_its_rows_is_refused(tmp_path, log, path):
    write_prices(tmp_path / "sales/town=Ulm/old.parquet", 1.5)
    write_prices(tmp_path / "sales/town=Ulm/new.parquet", 2.5)
    write(tmp_path / "sales" / log, "{}")
    with pytest.raises(UserError, match="sales is a Delta Lake, Hudi or Iceberg table"):
        opened(tmp_path / path)


def test_the_last_day_of_int96_does_not_wrap(tmp_path):
    end = datetime.datetime(9999, 12, 31, tzinfo=datetime.timezone.utc)
    table = pa.table({"end": pa.array([end], pa.timestamp("us"))})
    pyarrow.parquet.write_table(
        table, tmp_path / "t.parquet", use_deprecated_int96_timestamps=True, store_schema=False
    )
    (row,) = opened(tmp_path / "t.parquet")["train"].examples()
    assert row["end"] == end.timestamp()


@pytest.mark.parametrize(
    "files",
    [
        {},
        {"_delta_log/2.json": '{"remove":{"path":"a%20b.parquet"}}'},
        {"_delta_log/2.json": '{"add":{"path":"lost.parquet"}}'},
        {"_delta_log/1.json": '{"add":{"path":"c.parquet","deletionVector":{}}}'},
        {"_delta_log/1.json": "{}"},
        {"_delta_log/1.checkpoint.parquet": ""},
    ],
)
def test_a_delta_table_is_read_only_if_its_log_just_adds_its_files(tmp_path, files):
    write_prices(tmp_path / "a b.parquet", 1.5)
    write_prices(tmp_path / "c.parquet", 2.5)
    write(tmp_path / "_delta_log/0.json", '{"add":{"path":"a%20b.parquet"}}')
    write(tmp_path / "_delta_log/1.json", '{"add":{"path":"c.parquet","deletionVector":null}}')
    for name, text in files.items():
        write(tmp_path / name, text)
    if files:
        with pytest.raises(UserError, match="is a Delta Lake"):
            prices(tmp_path)
    else:
        assert prices(tmp_path) == [1.5, 2.5]
