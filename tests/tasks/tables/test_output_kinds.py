"""An output of whole numbers is classes or a quantity, as its name and the inputs support."""

import re

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets

from data_io.base.errors import UserError
from data_io.schema import Field
from tasks.arrays import Arrays
from tasks.tables.output_kinds import infer_kind
from tests.tasks.tables.test_table_task import prepared

NUMBER = Field("float64", kind="number")
RANDOM = np.random.default_rng(0)
LEVEL = RANDOM.integers(5, size=600)
X = LEVEL + RANDOM.normal(0, 0.3, 600)
SHUFFLED = np.array([3, 0, 4, 1, 2])[LEVEL]


@pytest.mark.parametrize(
    ("name", "values", "kind"),
    [
        ("class", SHUFFLED, "classification"),
        ("outcome", SHUFFLED, "classification"),
        ("response", np.array([404, 200, 500, 301, 403])[LEVEL], "classification"),
        ("Cover_Type", LEVEL + 1, "classification"),
        ("sizeClass", LEVEL, "classification"),
        ("target", LEVEL, "classification"),
        ("class_size", LEVEL + 1, "regression"),
        ("n_species", LEVEL, "regression"),
        ("rooms", LEVEL + 1, "regression"),
        ("price", SHUFFLED * 100 + 99, "regression"),
        ("built", LEVEL + 2019, "regression"),
        ("target", RANDOM.poisson(0.2 + LEVEL / 2), "regression"),
        ("y", (2 * X + 3).round(), "regression"),
        ("class", LEVEL / 4, "regression"),
        ("grade", LEVEL + 1, None),
        ("prognosis", LEVEL, None),
        ("days_in_state", LEVEL, "regression"),
    ],
)
def test_whole_numbers_get_the_kind_that_the_table_supports(name, values, kind):
    assert infer_kind(name, NUMBER, values.astype(float), [X]) == kind


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("iris", "classification"),
        ("wine", "classification"),
        ("digits", "classification"),
        ("diabetes", "regression"),
    ],
)
def test_scikit_learns_tables_get_their_kind(name, kind):
    inputs, target = getattr(datasets, f"load_{name}")(return_X_y=True)
    assert infer_kind("target", NUMBER, target.astype(float), inputs.T) == kind


def test_if_both_kinds_fit_it_asks_with_bindings_that_keep_the_other_outputs():
    frame = pd.DataFrame({"x": X, "grade": LEVEL + 1, "cost": X + RANDOM.normal(size=600)})
    with pytest.raises(UserError, match="from 1 to 5") as refusal:
        prepared(frame, Arrays(outputs=["grade", "cost"]))
    assert re.findall("--gin_bindings='OUTPUTS=(.*?)'", str(refusal.value)) == [
        '{"cost": "auto", "grade": "classification"}',
        '{"cost": "auto", "grade": "regression"}',
    ]
    prepared(frame, task := Arrays(outputs={"cost": "auto", "grade": "classification"}))
    assert task.fitted["outputs"]["grade"]["values"] == [1, 2, 3, 4, 5]
