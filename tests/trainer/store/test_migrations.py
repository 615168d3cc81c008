"""Whatever version stored a run, it loads as an ordinary record of today."""

import dataclasses
import json
import math
import shutil

import pytest

from tests.samples import ROOT
from trainer import UserError
from trainer.rules import Rules
from trainer.store.progress import CHECKPOINT_VERSION, Progress
from trainer.store.record import RUN_VERSION, RunRecord

FIXTURES = ROOT / "tests" / "fixtures"
RUNS = {1: "v1/arrays/run", 2: "run-v2/arrays/run", 3: "run-v3/table/run"}


def changed_rules(version):
    rules = RunRecord.load(str(FIXTURES / RUNS[version])).rules
    stored, defaults = (json.loads(json.dumps(vars(x))) for x in (rules, Rules()))
    return {name for name in defaults if stored[name] != defaults[name]}


def test_each_version_keeps_the_rules_that_it_began_with():
    assert "searches_for_ties" in changed_rules(3)
    assert "wraps_keras_3_layers" not in changed_rules(3)
    assert "wraps_keras_3_layers" in changed_rules(2)
    assert "holds_out_by_content" not in changed_rules(2)
    assert changed_rules(1) == {field.name for field in dataclasses.fields(Rules)}


@pytest.mark.parametrize("version", RUNS)
def test_a_migrated_record_is_saved_at_the_newest_version_and_loads_the_same(version, tmp_path):
    assert json.loads((FIXTURES / RUNS[version] / "run.json").read_text())["version"] == version
    record = RunRecord.load(str(FIXTURES / RUNS[version]))
    record.save(str(tmp_path))
    assert json.loads((tmp_path / "run.json").read_text())["version"] == RUN_VERSION
    first = (tmp_path / "run.json").read_text()
    RunRecord.load(str(tmp_path)).save(str(tmp_path))
    assert (tmp_path / "run.json").read_text() == first


def test_a_version_1_run_that_version_2_resumed_keeps_the_rules_of_version_1(tmp_path):
    stored = json.loads((FIXTURES / RUNS[2] / "run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(stored | {"is_legacy": True}))
    oldest = RunRecord.load(str(FIXTURES / RUNS[1]))
    assert RunRecord.load(str(tmp_path)).rules == oldest.rules


@pytest.mark.parametrize(
    ("version", "message"), [(RUN_VERSION + 1, "format version"), (0, "damaged")]
)
def test_a_record_of_an_unknown_version_is_refused(version, message, tmp_path):
    path = shutil.copy(FIXTURES / RUNS[3] / "run.json", tmp_path / "run.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": version}))
    with pytest.raises(UserError, match=message):
        RunRecord.load(str(tmp_path))


def test_old_progress_gets_todays_names_and_a_rank_that_can_be_beaten():
    common = {"step": 8, "best_step": 4, "evaluations_since_best": 1}
    first = {"version": 1, **common, "best_rank": [math.nan, -1.0]}
    assert Progress.from_text(json.dumps(first), "").best_rank == (-math.inf, -1.0)

    second = {"version": 2, **common, "best_rank": [0.5, -1.0], "earlier_bests": [2]}
    second |= {"unscored": True, "yardstick": ["min:loss", "abc"], "stopped_of": 20}
    progress = Progress.from_text(json.dumps(second), "")
    assert progress == Progress(
        **common,
        best_rank=(0.5, -1.0),
        kept_steps=(2,),
        needs_evaluation=True,
        best_criterion=("min:loss", "abc"),
        stopped_at_length=20,
    )
    assert json.loads(progress.to_text())["version"] == CHECKPOINT_VERSION
