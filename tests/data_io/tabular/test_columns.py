"""Tables to learn from: what each column is read as, however the table was saved."""

import csv
import datetime
import io
import json
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from data_io.base.errors import UserError
from data_io.base.numbers import parse_number
from data_io.dataset import DataOptions, open_splits
from data_io.hints import Hints, accepting_ambiguity
from data_io.tabular import parsers, parts, planning
from data_io.tabular.cells import Cells
from tests import samples
from tests.samples import opened, write

NAN = np.nan
CLEAN = "size,town,ok\n1234.5,Köln,yes\n,Ulm,no\n-0.25,,yes\n"
JANUARY_13 = datetime.datetime(2024, 1, 13, tzinfo=datetime.timezone.utc).timestamp()


def values(source):
    source.check()
    chunks = [chunk for _, chunk in source.scan()]
    found = {name: np.concatenate([x[name] for x in chunks]) for name in source.schema.fields}
    return {n: [x.decode() for x in v] if v.dtype == object else v for n, v in found.items()}


def column(tmp_path, cells, name="x", **options):
    csv.writer(text := io.StringIO()).writerows([["other", name], *(["a", x] for x in cells)])
    return opened(write(tmp_path / "t.csv", text.getvalue()), **options)["train"].select([name])


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace(",", "\t"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        "\ufeff" + CLEAN.replace(",", ", "),
        "size;town;ok\n1.234,5;Köln;yes\nNA;Ulm;no\n-0,25;NA;yes\n",
        'size,town,ok\n"$1,234.50",Köln,yes\n-,Ulm,no\n(0.25),#N/A,yes\n',
        "Sales of 2024,,\n,,\n" + CLEAN + ",,\n\n",
        "sep=,\n" + CLEAN.replace("\n,Ulm", "\nsize,town,ok\n,Ulm"),
        CLEAN.replace("\n", ",,\n"),
    ],
    ids=range(9),
)
def test_a_spreadsheets_saving_reads_as_the_clean_file(tmp_path, content):
    source = opened(write(tmp_path / "t.csv", content))["train"]
    expected = {"size": [1234.5, NAN, -0.25], "town": ["Köln", "Ulm", ""], "ok": [1, 0, 1]}
    np.testing.assert_equal(values(source), expected)
    assert source.fingerprint() == opened(write(tmp_path / "c.csv", CLEAN))["train"].fingerprint()


def test_csv_parquet_parts_and_a_dataframe_are_the_same_data(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "_MAX_BLOCK_ROWS", 16)
    (frame := samples.orders(300)).to_csv(tmp_path / "t.csv", index=False)
    (tmp_path / "parts").mkdir()
    frame[:70].to_parquet(tmp_path / "parts" / "a.parquet", index=False)
    frame[70:].to_parquet(tmp_path / "parts" / "b.parquet", index=False)
    given = [tmp_path / "t.csv", tmp_path / "parts", frame, pa.table(frame)]
    first, *others = (open_splits(data, DataOptions())["train"] for data in given)
    kinds = [field.kind for field in first.schema.fields.values()]
    assert kinds == ["code", "number", "category", "boolean", "date", "list", "number", "category"]
    assert first.schema.ids == ("order_id",)
    np.testing.assert_array_equal(values(first)["box"], frame["box"].tolist())
    for other in others:
        np.testing.assert_equal(values(other), values(first))
        assert (other.fingerprint(), other.order(0)) == (first.fingerprint(), first.order(0))
    assert others[0].where(72).endswith("b.parquet, row 2")


@pytest.mark.parametrize(
    ("cells", "kind", "expected"),
    [
        (["1e3", "None", "2.5-"], "number", [1000, NAN, -2.5]),
        (["12%", "0"], "number", [0.12, 0]),
        (["1,5", "1.234"], "decimal_comma", [1.5, 1234]),
        (["$5", "7", "0%"], "number", [5, 7, 0]),
        (["18:47", "1 days 00:00:01.5"], "time", [67620, 86401.5]),
        (["TRUE", "false", ""], "boolean", [1, 0, NAN]),
        (["yes", "no", "maybe"], "category", ["yes", "no", "maybe"]),
        (["None", "Attached", "#N/A"], "category", ["None", "Attached", ""]),
        (["01234", "99501"], "category", ["01234", "99501"]),
        (["2024-01-13T02:00+02:00", "14 Jan 2024"], "date", [JANUARY_13, JANUARY_13 + 86400]),
        (["12/01/2024", "13/01/2024"], "day_first", [JANUARY_13 - 86400, JANUARY_13]),
        (["01/12/2024", "01/13/2024"], "month_first", [JANUARY_13 - 86400, JANUARY_13]),
        (["[1, 2.5]", "", "[3. -4.]"], "list", [[1, 2.5], [NAN, NAN], [3, -4]]),
    ],
)
def test_a_column_is_told_by_all_of_its_values(tmp_path, cells, kind, expected):
    source = column(tmp_path, cells)
    assert source.schema.fields["x"].kind == kind
    np.testing.assert_equal(values(source)["x"], expected)


@pytest.mark.parametrize(
    ("cells", "message", "kind", "last"),
    [
        (["01/02/2024", "03/01/2024"], "line 2.*x:day_first", "day_first", JANUARY_13 - 864000),
        (["Ideal", "IDEAL", "Ideal", "Ideal."], "line 5.*'Ideal'", "category", "Ideal."),
        (["$5", "7", "€5"], "line 4.*'€5'.*one unit", "number", 5),
        (["5%", "10"], "line 3.*one unit", "number", 10),
        (["1,234", "5,678"], "line 2.*x:decimal_comma", "decimal_comma", 5.678),
        ([*np.arange(900) / 8, "broken"], "line 902.*'broken'.*x:number", "number", NAN),
        ([f"{n}.5 kg" for n in range(40)], "line 2.*with a unit", "category", "39.5 kg"),
    ],
)
def test_an_ambiguous_column_is_refused_with_its_line_until_its_kind_is_given(
    tmp_path, cells, message, kind, last
):
    with pytest.raises(UserError, match=message):
        column(tmp_path, cells).check()
    np.testing.assert_equal(values(column(tmp_path, cells, columns={"x": kind}))["x"][-1], last)


def test_pandas_intervals_and_the_text_of_polars_are_categories():
    views = pa.DictionaryArray.from_arrays([1, 0], pa.array(["a", "b"], pa.string_view()))
    frames = pd.DataFrame({0: pd.cut([1, 3], [0, 2, 4])}), pa.table({"0": views})
    found = [values(open_splits(x, DataOptions())["train"])["0"] for x in frames]
    assert found == [["(0, 2]", "(2, 4]"], ["b", "a"]]


def test_an_ambiguous_column_that_is_not_used_stops_nothing(tmp_path):
    source = opened(write(tmp_path / "t.csv", "a,b\n01/02/2024,7\n"))["train"]
    assert values(source.select(["b"]))["b"].tolist() == [7]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b,c\n1,2,3\n4,5,6\n1,2\n", "line 4.*2 values"),
        ("a,b,c\n1,2,3\n4,5,6\n1,2,3,4\n", "line 4.*without quotes"),
        ('a,b,c\n1,"x,3\n2,y,4\n3,"z,5\n', "line 2.*quotes"),
        ("a,b,c\nx,1,2\ny,3,4\nTotal,4,6\n", "line 4.*totals"),
        ("5.1,3.5,x\n4.9,3,y\n", "line 1 holds values"),
        ("a,b\n-,(mm)\nx,2\n", "line 2.*units"),
        ("a,b\nx,12/13/85\ny,12/03/68\n", "line 3.*century"),
        ("a,a\n1,2\n", "2 columns called 'a'"),
        ("a,b\n", "no rows"),
        ('a,b\nx,"[1, 2]"\ny,[1]\n', "line 3.*2 numbers"),
    ],
)
def test_a_broken_table_is_refused_with_its_line(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        opened(write(tmp_path / "t.csv", content))["train"].check()


def test_a_cut_parquet_file_is_named(tmp_path):
    with pytest.raises(UserError, match=r"t\.parquet is cut off"):
        opened(write(tmp_path / "t.parquet", samples.orders(50).to_parquet()[:-20]))


def test_skipped_rows_are_named_and_the_others_keep_their_numbers(tmp_path, capsys):
    cells = [*np.arange(300) / 8]
    cells[5] = "oops"
    source = column(tmp_path, cells, skip_bad=True)
    assert "line 7" in capsys.readouterr().err
    assert (len(source), source.row_numbers(np.array([4, 5])).tolist()) == (299, [4, 6])


@pytest.mark.parametrize(
    ("name", "cells", "is_id"),
    [
        ("PassengerId", range(100, 130), True),
        ("n", range(1, 31), True),
        ("name", [f"person {n}" for n in range(30)], True),
        ("store_id", [1, 2, 3] * 10, False),
        ("humid", range(100, 130), False),
        ("price_index", np.arange(30) + 0.5, False),
    ],
)
def test_ids_are_told_from_measurements_and_categories(tmp_path, name, cells, is_id):
    assert (name in column(tmp_path, cells, name).schema.ids) == is_id


def test_splits_go_by_a_column_or_by_the_files_names_and_partitions_are_columns(tmp_path):
    def sizes(path):
        return {name: len(source) for name, source in opened(path).items()}

    one = write(tmp_path / "t.csv", "a,split\n1,train\n2,val\n3,train\n")
    assert sizes(one) == {"train": 2, "validation": 1}
    write(tmp_path / "contest" / "train.csv", "a,y\n1,2\n3,4\n")
    write(tmp_path / "contest" / "test.csv", "a\n1\n")
    write(tmp_path / "contest" / "sample_submission.csv", "y\n0\n")
    assert sizes(tmp_path / "contest") == {"train": 2, "test": 1}
    frame = pd.DataFrame({"a": [1.5, 2.5], "town": ["Bad Ems", "Ulm"]})
    frame.to_parquet(tmp_path / "lake", partition_cols=["town"])
    np.testing.assert_equal(values(opened(tmp_path / "lake")["train"]), frame.to_dict("list"))


def test_a_changed_file_or_a_damaged_cache_is_read_again(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_CACHE", str(tmp_path / "cache"))
    column(tmp_path, [1.5, 2])
    assert values(column(tmp_path, [1.5, 2, 7]))["x"].tolist() == [1.5, 2, 7]
    for path in (tmp_path / "cache").rglob("*.rows"):
        path.write_bytes(b"")
    assert values(opened(tmp_path / "t.csv")["train"])["x"].tolist() == [1.5, 2, 7]


@given(st.lists(st.integers(-(10**11), 10**11), min_size=1), st.sampled_from([",.", ".,", " ,"]))
def test_formatted_numbers_are_read_back(cents, marks):
    texts = [f"{x / 100:,.2f}".translate(str.maketrans(",.", marks)) for x in cents]
    read = parsers.PARSERS["number" if marks[1] == "." else "decimal_comma"]
    assert read(pa.array(texts)).tolist() == [x / 100 for x in cents]
    assert [parse_number(text) for text in texts] == [x / 100 for x in cents]


@settings(max_examples=60)
@given(
    st.lists(
        st.text("019.-e", max_size=5)
        | st.sampled_from(["NA", "2024-02-29", "2023-02-29", "2024-01-13 02:00:01.5"]),
        min_size=1,
        max_size=4,
    )
)
def test_the_fast_conversion_gives_what_the_parsers_do(texts):
    fast = Cells(pa.array(["skipped", *texts])[1:])
    parsed = Cells(pa.array([f" {text}" for text in texts]))
    for kind in ("number", "decimal_comma", "date"):
        assert fast.as_numbers(kind).tobytes() == parsed.as_numbers(kind).tobytes()


@pytest.mark.parametrize(
    ("early", "late", "kind", "first", "passes"),
    [
        (["1.5", "2"], "", "number", 1.5, 1),
        (["1.234", "2"], "1,5", "decimal_comma", 1234, 2),
        (["12", "13"], "007", "category", "12", 2),
        (["01/12/2024"], "01/13/2024", "month_first", JANUARY_13 - 86400, 2),
        ([""], "red", "category", "", 2),
    ],
)
def test_a_table_is_read_again_only_if_a_late_block_changes_a_kind(
    monkeypatch, early, late, kind, first, passes
):
    monkeypatch.setattr(parts, "_MAX_BLOCK_ROWS", 600)
    blocks = mock.create_autospec(parts.TablePart.blocks, side_effect=parts.TablePart.blocks)
    monkeypatch.setattr(parts.TablePart, "blocks", blocks)
    source = open_splits(pa.table({"x": [*early * 700, late]}), DataOptions())["train"]
    assert (source.schema.fields["x"].kind, values(source)["x"][0]) == (kind, first)
    assert (len(source), blocks.call_count) == (700 * len(early) + 1, passes)


@settings(max_examples=40)
@given(
    st.lists(
        st.datetimes(datetime.datetime(1969, 1, 1), datetime.datetime(2068, 1, 1)), min_size=1
    ),
    st.sampled_from(
        [
            ("date", "%Y/%m/%d"),
            ("date", "%B %d, %Y"),
            ("date", "%d-%b-%y"),
            ("day_first", "%d.%m.%Y"),
            ("month_first", "%m/%d/%y"),
            ("year_first", "%y-%m-%d"),
        ]
    ),
    st.sampled_from(["", " %H:%M", ", %I:%M:%S %p", "T%H:%M:%S%z"]),
)
def test_dates_are_read_as_python_reads_them(times, kind_and_day, clock):
    kind, day = kind_and_day
    zone = datetime.timezone(datetime.timedelta(minutes=-30))
    texts = [time.replace(tzinfo=zone).strftime(day + clock) for time in times]
    expected = [datetime.datetime.strptime(text, day + clock) for text in texts]
    seconds = [x.replace(tzinfo=x.tzinfo or datetime.timezone.utc).timestamp() for x in expected]
    assert parsers.PARSERS[kind](pa.array(texts)).tolist() == seconds


def test_days_and_times_that_do_not_exist_are_no_dates():
    texts = ["29/02/2023", "01/13/2023", "1 Foo 2023", "01/01/2023 24:30", "01/01/2023 13:00 PM"]
    assert np.isnan(parsers.PARSERS["day_first"](pa.array(texts))).all()


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("20240113T020507", 7507),
        ("20240113T020507.25Z", 7507.25),
        ("2024-01-13T0205+0100", 3900),
        ("2024-01-13T02", 7200),
        ("2024-01-12 23:59:60", 0),
    ],
)
def test_basic_iso_times_and_leap_seconds_are_dates(tmp_path, text, seconds):
    found = values(column(tmp_path, [text, "13 Jan 2024"]))["x"]
    assert found.tolist() == [JANUARY_13 + seconds, JANUARY_13]


def test_texts_that_hardly_repeat_are_stored_as_any_others(monkeypatch):
    texts = [*(f" name {number}" for number in range(3000)), "", "name 7"]
    whole = open_splits(pa.table({"x": texts}), DataOptions())["train"]
    monkeypatch.setattr(parts, "_MAX_BLOCK_ROWS", 600)
    monkeypatch.setattr(planning, "_MAX_NARROW_TEXTS", 1000)
    in_blocks = open_splits(pa.table({"x": texts}), DataOptions())["train"]
    assert values(whole)["x"] == values(in_blocks)["x"] == [text.strip() for text in texts]
    assert whole.fingerprint() == in_blocks.fingerprint()


def test_a_new_run_is_refused_what_a_stored_run_was_allowed(tmp_path):
    headless = write(tmp_path / "t.csv", "5.1,3.5,x\n4.9,3,y\n")
    with accepting_ambiguity():
        opened(headless)
    with pytest.raises(UserError, match="line 1 holds values"):
        opened(headless)

    first, second = (Image.new("L", (8, 8), shade) for shade in (0, 200))
    first.save(tmp_path / "a.tif", save_all=True, append_images=[second])
    path = write(tmp_path / "images.csv", "photo,y\na.tif,1.5\n")
    stored, new = (
        open_splits(path, DataOptions(), hints=Hints(tabular=True, checks_all_pixels=checks))
        for checks in (False, True)
    )
    stored["train"].check()
    with pytest.raises(UserError, match="pages"):
        new["train"].check()


def test_accents_are_composed(tmp_path):
    assert values(column(tmp_path, ["Ko\u0308ln", "Köln", "Ulm"]))["x"] == ["Köln", "Köln", "Ulm"]


@settings(max_examples=40)
@given(st.lists(st.text("01.,-+e%$ ()/:[]T", max_size=9), min_size=1, max_size=30))
def test_no_text_breaks_a_parser_or_depends_on_its_neighbours(texts):
    for read in parsers.PARSERS.values():
        np.testing.assert_equal(read(pa.array(texts))[0], read(pa.array(texts[:1]))[0])


def test_inspect_describes_each_column_and_finds_one_that_gives_the_target_away(tmp_path, lockstep):
    frame = samples.orders(300)
    frame.assign(tax=np.exp(frame["y1"] / 500)).to_csv(tmp_path / "t.csv", index=False)
    flags = {"data": tmp_path / "t.csv", "gin_file": "arrays.gin"}
    train = json.loads(lockstep("inspect", json=True, **flags).out)["splits"]["train"]
    assert train["giveaways"] == {"y1": ["tax"]}
    assert train["columns"]["weight"]["gaps"] == 0.05
    assert train["columns"]["y2"]["commonest"] == frame["y2"].value_counts().to_dict()
    assert "'y1' is all but given away by 'tax'" in lockstep("inspect", **flags).out
