"""A pathlib.Path serves wherever a path does."""

import json

import pytest

from data_io import discover
from data_io.base.errors import Faults, UserError
from data_io.dataset import DataOptions
from data_io.packing import pack
from data_io.sources.tfrecord.schemas import RecordFields
from tasks.detection.task import Detection
from tasks.garden import experiment
from tasks.models import pretrained
from tasks.segmentation.task import Segmentation
from tests import samples
from tests.layouts import build, meaning


def test_the_options_of_data_take_paths(tmp_path):
    as_text = DataOptions(images=str(tmp_path), mix={str(tmp_path / "old"): 0.3})
    assert DataOptions(images=tmp_path, mix={tmp_path / "old": 0.3}) == as_text


def test_packing_takes_paths(tmp_path):
    photos = build(tmp_path / "photos", "ant/1.png bee/2.png")
    listing = discover.discover(photos, RecordFields(), Faults())
    pack.pack(listing, tmp_path / "packed", pack.PackOptions(holdout=0), Faults())
    assert meaning(samples.opened(tmp_path / "packed")) == {"train": ["ant", "bee"]}


def test_pretrained_weights_may_be_named_by_a_path(tmp_path):
    for task in (Detection, Segmentation):
        assert task(pretrained=tmp_path) == task(pretrained=str(tmp_path))
    with pytest.raises(UserError, match=r"Cannot read .*model\.safetensors"):
        pretrained.load(None, tmp_path, with_head=False)


def test_an_experiments_overrides_may_be_paths_and_hold_them(tmp_path):
    file = samples.write(tmp_path / "small.yaml", "task: {name: small}")
    given = {"task.init_checkpoint": tmp_path, "task.train_data.input_path": [tmp_path]}
    task = {"init_checkpoint": str(tmp_path), "train_data": {"input_path": [str(tmp_path)]}}
    assert json.loads(json.dumps(experiment.read_overrides([file, given]))) == [
        [str(file), {"task": {"name": "small"}}],
        ["OVERRIDES", {"task": task}],
    ]
