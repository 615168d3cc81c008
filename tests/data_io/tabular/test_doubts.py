"""Values that can be read in two ways: none is changed on a guess, and each answer works."""

import dataclasses
import re
import shlex

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from data_io.base.errors import UserError
from data_io.dataset import DataOptions, hints_for_other_data, open_splits
from data_io.hints import Hints
from data_io.schema import Field, Schema
from tasks.tables import text_columns
from tests.data_io.tabular.test_columns import values
from tests.samples import opened, write

MEASURED = np.random.default_rng(0).uniform(0.5, 6, 60).round(2)
DAYS = pd.date_range("2023-05-26", periods=60, freq="5D")
SECONDS = (DAYS - pd.Timestamp(0)).total_seconds().to_numpy()


@pytest.fixture
def read(tmp_path):
    """Saves columns as CSV, and opens them. `flags` are as a refusal prints them."""

    def read(columns, flags="", /, **hints):
        pd.DataFrame({"size": MEASURED, **columns}).to_csv(tmp_path / "t.csv", index=False)
        kinds, missing = {}, {}
        for flag in shlex.split(flags):
            option, name, value = re.fullmatch(r"--(\w+)=(.*?):(.*)", flag).groups()
            if option == "column":
                kinds[name] = value
            else:
                missing.setdefault(name, []).append(value)
        options = DataOptions(columns=kinds, missing_values=missing)
        hints = dataclasses.replace(options.hints(), **hints)
        return open_splits(tmp_path / "t.csv", options, hints=hints)["train"]

    return read


def cycle(*cells):
    return np.resize(np.array(cells, object), len(MEASURED))


def marked(mark, numbers=MEASURED, every=10):
    return [mark if row % every == 0 else number for row, number in enumerate(numbers)]


def answers(source):
    """Returns the two sets of flags that the refusal of a source offers."""
    with pytest.raises(UserError, match=r"t\.csv, line \d+: ") as refusal:
        source.check()
    return re.search(r"Pass (.*?) if .*, or (--.*?) if ", str(refusal.value)).groups()


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"x": cycle("NA", "EU", "APAC")}, "NA"),
        ({"x": cycle("NA", "ZA", "BW", "")}, "NA"),
        ({"x": cycle("NA", "MALE", "FEMALE"), "mass": marked("NA")}, ""),
        ({"x": cycle("NULL", "red", "green"), "mass": marked("NULL")}, ""),
        ({"x": cycle("#N/A", "red", "green")}, ""),
        ({"x": cycle("None", "yes", "no")}, "None"),
        ({"x": ["nan", "NA", "null", *(f"word {n}" for n in range(57))]}, "nan"),
    ],
)
def test_a_word_such_as_na_is_read_as_the_whole_table_supports(read, columns, expected):
    assert values(read(columns, targets=["x"]))["x"][0] == expected


@pytest.mark.parametrize(
    "columns",
    [
        {"x": cycle("NA", "red", "green")},
        {"x": cycle("null", "overflow", "race")},
        {"x": cycle("NA", "ZA", "BW"), "mass": marked("NA")},
        {"x": cycle("Na", "Ca", "Mg"), "mass": marked("NA")},
    ],
)
def test_a_doubted_word_is_kept_in_an_input_and_asked_about_in_a_target(read, columns, capsys):
    word = columns["x"][0]
    assert values(read(columns))["x"][0] == word
    assert f"--missing=x:{word}" in capsys.readouterr().err
    flags = answers(read(columns, targets=["x"]))
    assert [values(read(columns, each, targets=["x"]))["x"][0] for each in flags] == ["", word]


@pytest.mark.parametrize("cells", [("N/A", "Yes", "No"), ("NA", "YES", "NO")])
def test_na_beside_yes_and_no_is_asked_about_in_a_target(read, cells):
    columns = {"x": cycle(*cells)}
    np.testing.assert_equal(values(read(columns))["x"][:3], [np.nan, 1, 0])
    as_missing, as_class = (
        values(read(columns, flags, targets=["x"]))["x"][:3]
        for flags in answers(read(columns, targets=["x"]))
    )
    np.testing.assert_equal((as_missing, as_class), ([np.nan, 1, 0], cells))
    read(columns | {"mass": marked(cells[0])}, targets=["x"]).check()


@pytest.mark.parametrize(("last", "kind"), [("TOWN 7", "category"), ("tOwN 7", "code")])
def test_letter_case_is_asked_about_in_a_target_of_many_classes(tmp_path, last, kind):
    towns = [f"town {number % 300}" for number in range(60_000)]
    path = write(tmp_path / "t.csv", "\n".join(["x", *towns, last]))
    as_input = opened(path)["train"]
    as_input.check()
    assert as_input.schema.fields["x"].kind == kind
    with pytest.raises(UserError, match=f"line 60002: 'x' is '{last}', and elsewhere 'town 7'"):
        open_splits(path, DataOptions(), hints=Hints(targets=["x"]))["train"].check()


def test_typed_text_is_never_missing(tmp_path):
    frame = pd.DataFrame({"x": ["NA", "null", None, "Asia"], "y": ["yes", "no", "NA", None]})
    frame.to_parquet(tmp_path / "t.parquet")
    for data in (frame, tmp_path / "t.parquet"):
        source = open_splits(data, DataOptions())["train"]
        assert values(source) == frame.fillna("").to_dict("list")


@pytest.mark.parametrize(
    ("cells", "targets"),
    [(("AA", "Aa", "aa"), []), (("AABB", "aabb"), []), (("Male", "MALE", "Female"), ["x"])],
)
def test_letter_case_is_asked_about_where_it_may_count(read, cells, targets):
    columns = {"x": cycle(*cells)}
    sources = [read(columns, flags) for flags in answers(read(columns, targets=targets))]
    assert [source.schema.fields["x"].kind for source in sources] == ["category", "code"]
    assert all(set(values(source)["x"]) == set(cells) for source in sources)


def test_a_named_word_is_missing_in_other_data_too(read):
    trained = read({"x": cycle("unknown", "NA", "red")}, "--missing=x:unknown").schema
    hints = vars(hints_for_other_data(DataOptions().hints(), trained))
    assert values(read({"x": cycle("unknown", "NA")}, **hints))["x"][:2] == ["", "NA"]


def test_sloppy_letter_case_in_an_input_stops_nothing(read):
    source = read({"x": cycle("Male", "MALE", "female")})
    source.check()
    assert source.schema.fields["x"] == Field("string", kind="category")


@pytest.mark.parametrize(
    ("cells", "stops_an_input"),
    [
        (marked(-999), True),
        (marked(-99.9, every=100), True),
        (marked(-999, MEASURED - 3), True),
        (marked(-9999, np.arange(60) * 200 - 3000), False),
        (marked(9999), True),
        (marked(99999, np.arange(60) * 700), False),
        (marked(-200), False),
        (marked(-9, cycle(1, 2, 3, 4, 5)), False),
        (marked(-1, MEASURED * 100), False),
        (marked(99, cycle(1, 2, 3, 4, 5)), False),
        (marked(-999, marked(-998, every=7)), True),
    ],
)
def test_a_sentinel_is_asked_about_and_both_answers_work(read, cells, stops_an_input):
    columns = {"x": cells}
    assert any(read(columns).faults()) == stops_an_input
    as_missing, as_number = (
        values(read(columns, flags, targets=["x"]))["x"]
        for flags in answers(read(columns, targets=["x"]))
    )
    np.testing.assert_equal(as_number, cells)
    np.testing.assert_equal(np.isnan(as_missing), np.isin(cells, [cells[0], -998]))


@pytest.mark.parametrize(
    "cells",
    [
        marked(0, MEASURED + 100, every=2),
        np.minimum(MEASURED * 25, 99),
        marked(1e6, every=100),
        cycle(-1, 0, 1),
        marked(-9999, MEASURED * 5000 - 12000),
        np.arange(60) % 20 - 1,
    ],
)
def test_zeros_caps_and_outliers_are_not_doubted(read, cells):
    np.testing.assert_equal(values(read({"x": cells}, targets=["x"]))["x"], np.array(cells, float))


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("date", SECONDS / 86400 + 25569),
        ("OrderDate", DAYS.strftime("%Y%m%d")),
        ("x", DAYS.strftime("%Y%m%d")),
        ("created_at", SECONDS),
        ("timestamp", SECONDS * 1000),
    ],
)
def test_dates_that_are_written_as_numbers_are_dates(read, name, cells):
    frame = pd.DataFrame({name: np.array(cells, float)})
    for source in (read({name: cells}), open_splits(frame, DataOptions())["train"]):
        assert source.schema.fields[name].family == "date"
        np.testing.assert_equal(values(source)[name], SECONDS)


@pytest.mark.parametrize("spelling", ["%Y-%m", "%m/%Y", "%B %Y", "%Y%m"])
def test_months_are_dates(read, spelling):
    months = pd.date_range("2019-01", periods=60, freq="MS")
    expected = (months - pd.Timestamp(0)).total_seconds()
    np.testing.assert_equal(values(read({"month": months.strftime(spelling)}))["month"], expected)


def test_days_of_an_unknown_origin_are_asked_about(read):
    columns = {"date": (SECONDS / 86400).astype(int)}
    kinds = [read(columns, flags).schema.fields["date"].kind for flags in answers(read(columns))]
    assert kinds == ["numeric_date", "number"]


@pytest.mark.parametrize(
    ("name", "cells", "kind"),
    [
        ("zip", cycle(10115, 80331, 20095), "category"),
        ("RegionCode", cycle(1, 2, 3), "category"),
        ("lines_of_code", cycle(10, 25, 31), "number"),
        ("salary", SECONDS / 86400 + 25569, "number"),
        ("sales_to_date", SECONDS / 86400 + 25569, "number"),
        ("season", cycle("2010-11", "2011-12", "2012-13"), "category"),
        ("Unnamed: 0", np.arange(60) % 30, "id"),
        ("__index_level_0__", np.arange(60) % 30, "id"),
        ("index", np.arange(60) % 30, "id"),
        ("...1", np.arange(60) * 37 % 101, "id"),
        ("X", np.arange(60) * 37 % 101, "id"),
        ("nr", np.arange(60) * 8 // 7, "id"),
        ("hour", np.arange(60) % 24, "number"),
        ("year", np.arange(1950, 2010), "number"),
    ],
)
def test_codes_and_row_numbers_are_told_from_amounts(read, name, cells, kind):
    source = read({name: cells})
    source.check()
    assert ("id" if name in source.schema.ids else source.schema.fields[name].kind) == kind


def test_other_data_is_read_as_the_stored_fields_say(read):
    columns = {"x": marked(-999), "region": cycle("NA", "EU")}
    trained = Schema.from_json(read(columns, "--missing=x:-999").schema.to_json())
    hints = vars(hints_for_other_data(DataOptions().hints(), trained))
    other = values(read({"x": cycle("-999.0", 2), "region": cycle("NA")}, **hints))
    np.testing.assert_equal((other["x"][:2], other["region"][0]), ([np.nan, 2], "NA"))


def test_a_stored_run_keeps_its_reading(read):
    columns = {
        "x": marked(-999),
        "zip": cycle(10115, 80331),
        "date": DAYS.strftime("%Y%m%d"),
        "X": np.arange(60) * 37 % 101,
        "region": cycle("NA", "EU", "eu"),
        "month": DAYS.strftime("%Y-%m"),
    }
    fields = dict.fromkeys(["size", "x", "zip", "date", "X"], Field("float64", kind="number"))
    stored = Schema(fields | {"region": Field("string", kind="category")}, ids=("month",))
    source = read(columns, stored_schema=stored, targets=["x"]).select(stored.fields)
    assert source.schema == stored
    first_row = [column[0] for column in values(source).values()]
    assert first_row == [MEASURED[0], -999, 10115, 20230526, 0, ""]


def test_an_export_reads_text_and_numbers_as_its_fields_say():
    number = Field("float64", kind="decimal_comma", missing=("", "-99,9"))
    numbers = text_columns.as_numbers(tf.constant([-99.9, 2], tf.float64), "x", number)
    np.testing.assert_equal(numbers.numpy(), [np.nan, 2])
    month = Field("float64", kind="year_month", missing=("", "Never"))
    months = text_columns.as_numbers(tf.constant(["1970-02", "Never"]), "x", month)
    np.testing.assert_equal(months.numpy(), [31 * 86400, np.nan])
    region = Field("string", kind="category", missing=("",))
    assert text_columns.vocabulary(["NA", "EU"], region) == ["", "na", "eu"]


def test_na_beside_acronyms_is_asked_about_even_if_numbers_are_missing_by_it(read):
    columns = {"x": marked("NA"), "region": cycle("NA", "EMEA", "APAC")}
    _, as_category = answers(read(columns, targets=["region"]))
    assert values(read(columns, as_category))["region"][0] == "NA"


def test_one_letter_codes_are_no_booleans_and_a_saved_index_of_dates_is_a_date(read):
    schema = read({"odor": cycle("n", "y", "f"), "Unnamed: 0": DAYS}).schema
    families = [schema.fields[name].family for name in ("odor", "Unnamed: 0")]
    assert (families, schema.ids) == (["category", "date"], ())
