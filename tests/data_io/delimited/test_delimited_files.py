"""Delimited files give their cells and lines, as each tool writes them, or are refused."""

import csv
import gzip
import io

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_io.base.errors import Faults, UserError
from data_io.delimited import quotes
from data_io.hints import accepting_ambiguity
from data_io.tabular.parts import open_part
from tests.samples import opened, write


def read(folder, content, name="t.csv"):
    """Returns the names of the columns, the rows, and the line of each row."""
    part = open_part(str(write(folder / name, content)), str(folder))
    rows, lines = [], []
    for block in part.blocks(Faults().add):
        rows += map(list, zip(*(x.to_pylist() for x in block.columns.values()), strict=True))
        lines += block.places.tolist()
    return part.names, rows, lines


@settings(max_examples=60)
@given(
    st.lists(st.text('ab ,;"\\\né', max_size=6), min_size=1, max_size=12),
    st.sampled_from(",;\t"),
    st.sampled_from([1, 20, 1000]),
)
def test_cells_and_lines_do_not_depend_on_the_blocks(tmp_path_factory, cells, delimiter, size):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
    writer.writerows([["A title"], [], ["n", "text"], *[["0", "plain"]] * 13])
    rows, lines = [], []
    for number, cell in enumerate(cells):
        lines.append(text.getvalue().count("\n") + 1)
        rows.append([str(number), cell.replace(delimiter, f"{delimiter} ")])  # Unlike ditto marks.
        writer.writerows([rows[-1], []] if number % 3 else [rows[-1]])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(quotes, "_BLOCK_SIZE", size)
        names, found_rows, found_lines = read(tmp_path_factory.getbasetemp(), text.getvalue())
    assert (names, found_rows[13:], found_lines[13:]) == (["n", "text"], rows, lines)


@settings(max_examples=200)
@given(st.text('a1,;"\\ \n\r\t', max_size=30))
def test_any_text_ends_in_rows_or_an_error_that_names_the_file(tmp_path_factory, text):
    try:
        names, rows, _ = read(tmp_path_factory.getbasetemp(), text)
    except UserError as error:
        assert "t.csv" in str(error)
    else:
        assert all(len(row) == len(names) for row in rows)


@pytest.mark.parametrize(
    ("row", "cells"),
    [
        (r'"13\" matte",C:\x,"17\""', ['13" matte', r"C:\x", '17"']),
        (r'"a\\b, \"c\"",1,2', [r'a\b, "c"', "1", "2"]),
        (r'"C:\x\",1,2', ["C:\\x\\", "1", "2"]),
        ('1, "x, ""y""" ,5" wide', ["1", 'x, "y"', '5" wide']),
        ('1,2,"x, y",,', ["1", "2", "x, y"]),
    ],
)
def test_quotes_are_read_as_spark_and_people_write_them(tmp_path, row, cells):
    assert read(tmp_path, f"a,b,c\n{row}\n")[1] == [cells]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("4,31.5,110.2,flat\n4,36.3,74.8,house\n5,36,156,flat\n", "line 1 holds values"),
        ("4,31.5,110.2\n2,36.3,74.8\n5,26,156\n", "line 1 holds values"),
        ("red,flat\nblue,round\nred,flat\nred,round\n", "line 1 holds values.*Add a first line"),
        ("2024-01-05,a\n2024-01-06,b\n", "line 1 holds values"),
        ("NA,3.5\n1,2.5\n2,4\n", "line 1 holds values"),
        ("id,price\n1,3,5\n2,4,7\n3,4,9\n4,1,1\n", "line 2 holds values"),
        ("n,town,note\n1,York,\n2,Newport, Wales,\n3,Hull,\n", "line 3: it has 4 values"),
        ("n,town,\n1,York,\n2,Newport, Wales,\n3,Hull,\n", "line 3: it has 4 values"),
        ('a,b\n1,"x\ny"\n\n2,3,4\n5,6\n', "line 5: it has 3 values"),
        ('a,b\n1,2\n3,"x\n4,5\n', "line 3: a quote is not closed"),
        ('a,b,c\n1,x,2\n3,",4\n5,",6\n', "line 3: a quote is not closed"),
        ('a\tb\n"Great" film\t1\nx\ty\t2\n', "line 2: a quote is not closed"),
        ("x,x,age\n1,2,unknown\n3,4,30\n5,6,40\n7,8,50\n", "2 columns called 'x'"),
        ("x,x,age\na,b,unknown\nc,d,30\ne,f,40\ng,h,50\n", "2 columns called 'x'"),
        ("ham,See you at six\nspam,Win a prize\nham,On my way\n", "line 1 holds values"),
        ("see you at six,ham\nWin a prize!,spam\nOn my way.,ham\n", "line 1 holds values"),
        ("Details,Values\ntown,price\nYork,2\nHull,3\n", "line 2 seems to name the columns"),
        ("town,price\n,$\nYork,2\n", "line 2: it is a row of units"),
        ("Site,Ulm\nBy,Ann\ntime,heat\n1,2.5\n2,3.5\n", "line 3 seems to name the columns"),
        ("a,b,c\nx,1,2\ny,2,4\nAverage,1.5,3\n", "line 4: it is a row of totals"),
        ("a;b;c\nx;1,5;0,2\ny;2,25;0,4\nSumme;3,75;0,3\n", "line 4: it is a row of totals"),
        ("a,b,c\nx,1,2\ny,2,4\nz,1,1\n,4,7\n", "line 5: it is a row of totals"),
        ("a,b,c\nx,1,2\ny,2,4\nTotal,3,6\nSource: a survey,,\n", "line 4: it is a row of totals"),
        ("a,b,c\nx,1,2\ny,2,4\nSource: a survey,,\n", "line 4: it is a note"),
    ],
)
def test_a_doubtful_file_is_refused_at_its_line(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, content)


def test_a_run_that_began_without_a_header_keeps_its_columns(tmp_path):
    with accepting_ambiguity():
        assert read(tmp_path, "red,flat\nblue,round\nred,round\n")[0] == ["red", "flat"]


@pytest.mark.parametrize(
    "header", ["0,1,2", "1,2,3", "town,2019,2021", "400.5,401,403", "town,1/22/20,1/23/20", "a,2,1"]
)
def test_positions_years_wavelengths_and_dates_may_name_columns(tmp_path, header):
    first = "Ulm" if header.startswith("town") else "2"
    rows = f"{first},1,3\n{first},2,1\n{first},3,2\n"
    assert read(tmp_path, f"{header}\n{rows}")[0] == header.split(",")


@pytest.mark.parametrize("delimiter", ["\t", " ", ";"])
def test_the_row_names_of_r_need_no_header_cell(tmp_path, delimiter):
    content = '"rooms" "area"\n"1" 3 64.5\n"2" 1 7.5\n"3" 2 NA\n"4" 2 30\n'.replace(" ", delimiter)
    names, rows, _ = read(tmp_path, content)
    assert (names, rows[0], len(rows)) == (["unnamed_1", "rooms", "area"], ["1", "3", "64.5"], 4)


@pytest.mark.parametrize(
    ("start", "names"),
    [(",price\n", ["unnamed_1", "price"]), (",Sales\nn,price\n", ["n", "price"])],
)
def test_a_lone_name_is_a_title_unless_values_follow(tmp_path, start, names):
    assert read(tmp_path, f"{start}0,1.5\n1,2.5\n")[0] == names


def test_unnamed_last_columns_may_hold_values(tmp_path):
    content = "kind,text,,,\nham,hello,,,\nham,at six, or later, if it rains,\nspam,win,,,\n"
    source = opened(write(tmp_path / "t.csv", content))["train"]
    assert len(source) == 3
    assert list(source.schema.fields) == ["kind", "text", "unnamed_3", "unnamed_4"]


@pytest.mark.parametrize(
    ("keys", "index", "first"),
    [("town", True, ["town"]), (["town", "kind"], True, ["town", "kind"]), ("town", False, [])],
)
def test_the_two_header_rows_of_pandas_are_joined(tmp_path, keys, index, first):
    frame = pd.DataFrame({"town": list("abcdd"), "kind": "x", "price": [1.5, 2, 3, 4, 5]})
    summary = frame.groupby(keys).agg({"price": ["mean", "max"]})
    names, rows, _ = read(tmp_path, summary.to_csv(index=index))
    assert (names, rows[-1][-2:], len(rows)) == (
        [*first, "price_mean", "price_max"],
        ["4.5", "5.0"],
        4,
    )


def test_a_compressed_file_is_read_unless_it_is_cut(tmp_path):
    content = gzip.compress(b"a,b\n1,x\n2,y\n")
    assert len(opened(write(tmp_path / "t.csv.gz", content))["train"]) == 2
    with pytest.raises(UserError, match=r"t\.csv\.gz is cut off"):
        opened(write(tmp_path / "t.csv.gz", content[:-6]))


@pytest.mark.parametrize("body", ["", "Good,100,4\n", "Good,100,3\nPoor,90,4\n" * 9])
@pytest.mark.parametrize("row", ["Average,120,4", "Total,7,5", "New York,,", "Average,,", "M,-,-"])
def test_a_last_row_that_sums_nothing_up_is_an_example(tmp_path, body, row):
    assert read(tmp_path, f"grade,area,rooms\n{body}{row}\n")[1][-1] == row.split(",")


def test_totals_are_those_of_all_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(quotes, "_BLOCK_SIZE", 20)
    with pytest.raises(UserError, match="line 42: it is a row of totals"):
        read(tmp_path, "a,b\n" + "x,3\n" * 40 + "Total,120\n")


def test_a_first_value_that_is_spelled_like_a_unit_is_an_example(tmp_path):
    assert read(tmp_path, "sex\nM\nF\n")[1] == [["M"], ["F"]]


@pytest.mark.parametrize(
    "rows", ["Win a prize,spam\nSee you,ham\n", "red,spam\nblue,ham\n" * 6, "A17,spam\nB2,ham\n"]
)
def test_a_column_may_be_named_for_one_of_its_classes(tmp_path, rows):
    assert read(tmp_path, f"text,spam\n{rows}")[0] == ["text", "spam"]


@pytest.mark.parametrize(
    "start", ["# Made in Ulm, by Ann\n", "# a, b\n# c\n", "Site,Ulm\nYear,2020\n\n", "Site:,Ulm\n"]
)
@pytest.mark.parametrize("rows", ["1,2.5\n2,3.5\n", "Ulm,Very hot\nJena,Quite cold\n"])
def test_comments_and_metadata_are_not_the_header(tmp_path, start, rows):
    names, found, _ = read(tmp_path, f"{start}place,heat\n{rows}")
    assert (names, len(found)) == (["place", "heat"], 2)


@pytest.mark.parametrize("header", ["# x,y", "#,y", "x,y\n"])
def test_a_header_may_start_like_a_comment_or_precede_an_empty_row(tmp_path, header):
    assert len(read(tmp_path, f"{header}\n1,2\n3,1\n2,2\n")[1]) == 3


@pytest.mark.parametrize("size", [1, 1000])
@pytest.mark.parametrize(
    "texts",
    [
        ['"Fine"', '"Great" film', '5" of it'],
        ['"So, it, begins', "and, it, goes", 'and, so, ends"'],
    ],
)
def test_quotes_between_tabs_may_be_just_text(tmp_path, monkeypatch, texts, size):
    monkeypatch.setattr(quotes, "_BLOCK_SIZE", size)
    rows = [[str(number), text] for number, text in enumerate(texts)]
    content = "".join("\t".join(row) + "\n" for row in [["n", "text"], *rows])
    assert read(tmp_path, content, "t.tsv")[:2] == (["n", "text"], rows)


@pytest.mark.parametrize("size", [1, 1000])
def test_one_way_of_quoting_holds_for_a_whole_file(tmp_path, monkeypatch, size):
    monkeypatch.setattr(quotes, "_BLOCK_SIZE", size)
    rows = read(tmp_path, "n,text\n" + r'1,"a\\b"' + "\n" + r'2,"5\" wide"')[1]
    assert rows == [["1", r"a\b"], ["2", '5" wide']]
