"""An input that gives an output away stops a run, and an honest, strong predictor does not."""

import shlex

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets

from data_io import dataset
from data_io.base.errors import UserError
from data_io.hints import accepting_ambiguity
from tasks.tables import giveaways
from tests import samples

ROWS = 400
RANDOM = np.random.default_rng(0)
X, Z, NOISE = RANDOM.normal(size=(3, ROWS))
DIGIT = RANDOM.integers(6, size=ROWS)
CHURN = X + NOISE > 0
PRICE = (200 + 20 * X + 20 * NOISE).round(2)
DAYS = pd.date_range("2024-01-01", periods=ROWS)
IS_FRAUD = np.arange(ROWS) % 60 == 0


def check(data, *, are_named=False, **options):
    """Checks the data with `y` as its output, and all other fields as its inputs."""
    source = dataset.open_splits(data, dataset.DataOptions(**options))["train"]
    inputs = sorted(source.schema.fields.keys() - {"y", *source.schema.ids})
    return giveaways.check(source, inputs, ["y"], are_named=are_named)


def table(**columns):
    return pd.DataFrame({"x": X, "z": Z, **columns})


LEAKS = {
    "other words": table(y=CHURN, leak=np.where(CHURN, "paid", "none due")),
    "a few rows differ": table(y=CHURN, leak=CHURN ^ (np.arange(ROWS) < 3)),
    "few rows": table(y=CHURN, leak=CHURN * 7)[:40],
    "missing or not": table(y=CHURN, leak=np.where(CHURN, Z**2, np.nan)),
    "zero or not": table(y=CHURN, leak=np.where(CHURN, Z**2, 0)),
    "rare target": table(y=IS_FRAUD, leak=np.where(IS_FRAUD, Z**2, np.nan)),
    "finer code": table(y=CHURN, leak=DIGIT * 7 + CHURN * 3),
    "coarser code": table(y=DIGIT, leak=np.array(["p", "q", "r"])[DIGIT // 2]),
    "cut from it": table(y=PRICE > 200, leak=PRICE),
    "other currency": table(y=PRICE, leak=(PRICE * 0.91).round(2)),
    "logarithm": table(y=PRICE, leak=np.log(PRICE)),
    "bands": table(y=PRICE, leak=pd.qcut(PRICE, 10).astype(str)),
    "partly filled": table(y=PRICE, leak=np.where(DIGIT, -PRICE, np.nan)),
    "date of leaving": table(y=CHURN, leak=pd.Series(DAYS).where(CHURN)),
    "classes in turn": table(y=np.arange(ROWS) < 150, leak=DAYS, w=Z + (np.arange(ROWS) < 150)),
    "array": {"x": X, "leak": np.stack([Z, PRICE / 3], axis=1), "y": PRICE},
}


@pytest.mark.parametrize("name", LEAKS)
def test_a_record_of_the_output_is_refused(name):
    with pytest.raises(UserError, match=r"'y' is all but given away by 'leak'\. "):
        check(LEAKS[name])


def honest_tables():
    iris = datasets.load_iris(as_frame=True).frame.rename(columns={"target": "y"})
    time = np.arange(ROWS)
    return {
        "a line with noise": table(y=2 * X + 0.02 * NOISE),
        "one input": pd.DataFrame({"x": X, "y": 2 * X}),
        "a sign": table(y=X > 0),
        "a sum": table(y=10 * X + Z),
        "a rule": table(flag=CHURN, y=np.where(CHURN, "a", np.where(Z > 0, "b", "c"))),
        "two trends": table(a=time + X.cumsum(), b=time + 99 * Z, y=time + NOISE.cumsum()),
        "iris": iris,
        "a state that lasts": table(when=DAYS, y=time // 100 % 2 == 0, light=X + time // 100 % 2),
        "setosa": iris.assign(y=iris["y"] == 0),
    }


@pytest.mark.parametrize("name", honest_tables())
def test_an_honest_predictor_is_trained_on(name):
    check(honest_tables()[name])


def test_a_value_that_only_names_a_group_is_no_code_of_its_class():
    person = np.arange(ROWS) // 10
    names = [f"name {number}" for number in person]
    assert check(table(person=person, name=names, y=CHURN[person]), group="person") == {}


def test_a_named_input_and_a_stored_runs_input_are_kept(capsys):
    assert check(LEAKS["other words"], are_named=True) == {"y": ["leak"]}
    assert "your choice" in capsys.readouterr().err
    with accepting_ambiguity():
        assert check(LEAKS["other words"]) == {"y": ["leak"]}


@pytest.mark.long
def test_both_bindings_of_the_refusal_train_and_the_report_names_the_choice(
    tmp_path, lockstep, request
):
    frame = LEAKS["other words"].rename(columns={"leak": "it's paid"})
    frame.to_csv(data := tmp_path / "t.csv", index=False)

    def train(run, *flags, status=0):
        line = samples.tiny_run("arrays.gin", data, tmp_path / run, OUTPUTS=["y"], TRAIN_STEPS=2)
        return lockstep("train", *flags, status=status, **line).err

    advice = train("refused", status=2).partition("To train without it")[2]
    without, with_it = (word for word in shlex.split(advice) if word.startswith("--"))
    assert "Inputs: x, z (number)." in train("without", without)
    assert "given away" not in (tmp_path / "without/report.html").read_text()
    train("with", with_it)
    report = (tmp_path / "with/report.html").read_text()
    assert "given away" in report and "you named it in INPUTS" in report
