"""The manual's source and task, as written, in files outside the project."""

import json
import re
import shlex
import sqlite3

import numpy as np
import pytest
from PIL import Image

from data_io import dataset
from tests import samples

PAGE = (samples.ROOT / "docs" / "extending.md").read_text()
SHORT = {
    "train": ["--gin_bindings=TRAIN_STEPS=2"],
    "diagnose": ["--seconds=1", "--gin_bindings=GLOBAL_BATCH_SIZE=4"],
}


@pytest.fixture
def database(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, source in re.findall(r"as `(\w+\.py)`:\n\n```python\n(.*?)```", PAGE, re.DOTALL):
        samples.write(tmp_path / name, source)
    rows = [("train", kind) for kind in "abc" * 4] + [("validation", kind) for kind in "cb"]
    connection = sqlite3.connect(tmp_path / "photos.db", isolation_level=None)
    connection.execute("CREATE TABLE photos (split, kind, jpeg, x, y)")
    for nth, row in enumerate(rows):
        values = *row, samples.encode(samples.picture(nth)), nth / 20, 0.5
        connection.execute("INSERT INTO photos VALUES (?, ?, ?, ?, ?)", values)
    yield connection
    connection.close()


@pytest.mark.long
def test_they_work_with_every_command(database, tmp_path, lockstep):
    printed = {}
    for line in re.search(r"```sh\n(.*?)```", PAGE, re.DOTALL)[1].splitlines():
        _, command, *flags = shlex.split(line.replace("/data", str(tmp_path)))
        printed.setdefault(command, lockstep(command, *flags, *SHORT.get(command, ())).out)
    assert "classes  3: a (4), b (4), c (4)" in printed["inspect"]
    assert "across" in printed["evaluate"]
    assert "Worst miss" in (tmp_path / "run" / "report.html").read_text()
    assert "Verdict" in printed["diagnose"]
    assert (tmp_path / "spots.csv").read_text().startswith("id,spot_0,spot_1")
    pictures = [np.asarray(Image.open(path), int) for path in (tmp_path / "drawn").iterdir()]
    assert len(pictures) == 14
    assert all((picture[..., 0] - picture[..., 1]).max() > 120 for picture in pictures)

    own = json.loads(lockstep("evaluate", model_dir="run", json=True).out)
    packed = json.loads(lockstep("evaluate", model_dir="run", data="packed", json=True).out)
    # A source names its own fingerprint, so its packed copy is not known for the same data.
    assert own["chose_checkpoint"]
    assert packed == own | {"scored": packed["scored"], "chose_checkpoint": False}


def test_a_new_source_is_renumbered_and_verified_without_saying_how(database, tmp_path, lockstep):
    data = f"photo_table.py:{tmp_path}/photos.db"
    splits = samples.opened(data)
    renumbered = dataset.conform_to_schema(splits["validation"], splits["train"].schema)
    assert [int(example["label"]) for example in renumbered.examples()] == [2, 1]

    database.execute("UPDATE photos SET jpeg = substr(jpeg, 1, 300) WHERE rowid = 3")
    database.execute("UPDATE photos SET x = 9e999 WHERE rowid = 5")
    printed = lockstep("inspect", data=data, verify=True, json=True, status=2)
    cut, infinite = json.loads(printed.out)["faults"]
    assert cut.startswith("PhotoTable, example 2: ")
    assert infinite.startswith("PhotoTable, example 4: its 'spot' holds NaN or infinity")


ROWS = """
import tensorflow as tf
from data_io.schema import Field, Schema
from data_io.sources.source import Source

class Rows(Source):
    schema = Schema({"label": Field("int64")}, ("a", "b"))
    def __len__(self): return 4
    def fingerprint(self): return ""
    def read(self, requests, options): return requests.map(lambda tags, n: (%s))

def open_splits(): return {"train": Rows()}
"""


@pytest.mark.parametrize(
    ("given", "argument", "message"),
    [
        ("tags, {'label': n % 2}", ":extra", "too many positional arguments"),
        ("{'label': n % 2}", "", "must give (tags, a dict of fields)"),
        ("tags, {'lable': n % 2}", "", "gives nothing as 'label'"),
        ("tags, {'label': n[:, None] % 2}", "", "its schema says int64"),
        ("tags[1:], {'label': n[1:] % 2}", "", "must give each example"),
        ("tags, {'label': n}", "", "example 2: its label is 2, and there are 2 classes"),
    ],
)
def test_a_source_that_breaks_its_word_is_named(tmp_path, lockstep, given, argument, message):
    path = samples.write(tmp_path / "rows.py", ROWS % given)
    assert message in "".join(lockstep("inspect", data=f"{path}{argument}", verify=True, status=2))
