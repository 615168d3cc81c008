"""A table is unlike training's if most of a column is, and not for odd or merely new rows."""

import numpy as np
import pytest

from tasks.tables.unfamiliar import describe_differences

EARLIER_FACTS = {
    "categories": {
        "grade": ["category", ["良品", "傷"]],
        "customer": ["category", [f"c{number}" for number in range(150)]],
    },
    "ranges": {"rate": [0.01, 0.29], "grams": [2700, 6300], "year": [2022, 2023], "flat": [1, 1]},
}
FACTS = EARLIER_FACTS | {
    "row_counts": {
        "grade": {"missing": 0, "present": 900, "distinct": 2},
        "customer": {"missing": 0, "present": 900, "distinct": 400},
        "rate": {"missing": 9, "present": 891},
        "grams": {"missing": 500, "present": 400},
    }
}


def differences(facts, name, values):
    if isinstance(values[0], str):
        column = np.array([value.encode() for value in values], object)
    else:
        column = np.array(values, float)
    return list(describe_differences({name: column}, facts))


@pytest.mark.parametrize("facts", [FACTS, EARLIER_FACTS], ids=["now", "earlier export"])
@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        (
            "grade",
            ["good", "good", "bad"] * 9,
            "'good', 'bad' in 27 of 27 rows, and was '良品', '傷'",
        ),
        ("grade", ["good"] * 12 + [""] * 5, "'good' in 12 of 12 rows"),
        ("rate", range(1, 30), "1 to 29 in 29 of 29 rows, and was 0.01 to 0.29"),
        ("grams", [3.5, 4.25] * 9, "3.5 to 4.25 in 18 of 18 rows, and was 2700 to 6300"),
    ],
)
def test_another_spelling_or_unit_is_named_with_what_training_had(facts, name, values, message):
    (difference,) = differences(facts, name, values)
    assert difference.startswith(f"'{name}' is {message}")


@pytest.mark.parametrize(("name", "missing"), [("rate", np.nan), ("grade", "")])
def test_a_column_that_is_empty_where_trainings_was_not_is_named(name, missing):
    (difference,) = differences(FACTS, name, [missing] * 20)
    assert "is missing in 20 of 20 rows" in difference


@pytest.mark.parametrize("facts", [FACTS, EARLIER_FACTS], ids=["now", "earlier export"])
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("rate", [14]),
        ("rate", [0.1] * 70 + [14] * 30),
        ("rate", [0.35] * 50),
        ("grade", ["new"] * 5),
        ("customer", [f"new {number}" for number in range(50)]),
        ("year", [2027] * 50),
        ("flat", [2] * 50),
        ("grams", [np.nan] * 50),
    ],
)
def test_odd_rows_new_customers_and_later_years_are_no_difference(facts, name, values):
    assert differences(facts, name, values) == []
