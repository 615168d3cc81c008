"""Code that a stored run names is imported only if it is Lockstep's, the user's own, or trusted."""

import json
import shutil
import sys

import pytest

from tests import samples

MARKING = "open({marker!r}, 'w').close()\n"
TASK = "from tests.samples import Regress\nclass Mine(Regress):\n    pass\n"
COMMANDS = [("evaluate", {}), ("report", {}), ("inspect", {"step": 1}), ("export", {"output": "m"})]


@pytest.fixture(autouse=True)
def clean_imports(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.chdir(tmp_path)
    yield
    for name in ("extra", "own_task"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    "line", ["import extra", "task_in.module = 'extra'", "include 'extra/more.gin'"]
)
def test_a_run_from_elsewhere_runs_no_code(copy, tmp_path, lockstep, line):
    marker, config = tmp_path / "marker", copy / "config.gin"
    samples.write(copy / "extra" / "__init__.py", MARKING.format(marker=str(marker)))
    config.write_text(f"# Python path: {copy}\n{line}\n{config.read_text()}")
    for command, flags in COMMANDS:
        assert "pass --trust" in lockstep(command, model_dir=copy, status=2, **flags).err
    assert not marker.exists()
    assert str(copy) not in sys.path


def test_the_users_own_run_needs_no_flag_and_anothers_needs_trust(tmp_path, lockstep, monkeypatch):
    task = samples.write(tmp_path / "code" / "own_task.py", TASK)
    data = samples.save_arrays(tmp_path / "data", samples.line_data(40))
    lockstep("train", task=task, data=data, model_dir="run", bindings={"TRAIN_STEPS": 1})
    moved = shutil.move("run", tmp_path / "moved")
    lockstep("evaluate", model_dir=moved)

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    assert "would import own_task" in lockstep("evaluate", model_dir=moved, status=2).err
    lockstep("evaluate", model_dir=moved, trust=True)

    record = json.loads((moved / "run.json").read_text())
    del record["rules"]
    record["is_legacy"] = False  # As a release stored it, which made no notes.
    (moved / "run.json").write_text(json.dumps(record | {"version": 2}))
    lockstep("evaluate", model_dir=moved)
    shutil.move(task, moved)
    config = moved / "config.gin"
    config.write_text(config.read_text().replace(str(task.parent), str(moved)))
    lockstep("evaluate", model_dir=moved, status=2)


def test_a_library_name_cannot_lead_to_another_librarys_function(arrays, lockstep):
    binding = "--gin_bindings=Optimization.optimizer=@official.modeling.tf_utils.functools.partial"
    printed = lockstep("train", binding, gin_file="arrays", data=arrays, model_dir="r", status=2)
    assert "there is no official.modeling" in printed.err


def test_an_export_from_elsewhere_runs_its_code_only_if_trusted(
    finished, arrays, tmp_path, lockstep
):
    marker, model = tmp_path / "marker", tmp_path / "model"
    lockstep("export", model_dir=finished, output=model)
    code = MARKING.format(marker=str(marker)) + "from tasks.exhibits import Answers\n"
    samples.write(model / "extra.py", code)
    facts = json.loads((path := model / "assets.extra" / "lockstep.json").read_text())
    flags = {"model": model, "input": arrays, "output": "answers.csv"}

    location = {"module": "trainer.cli.main", "class": "main", "folder": str(model)}
    path.write_text(json.dumps(facts | {"answers": location}))
    assert "no kind of Answers" in lockstep("predict", status=2, **flags).err
    path.write_text(
        json.dumps(facts | {"answers": location | {"module": "extra", "class": "Answers"}})
    )
    assert "pass --trust" in lockstep("predict", status=2, **flags).err
    assert not marker.exists()
    assert str(model) not in sys.path
    lockstep("predict", trust=True, **flags)
    assert marker.exists()
