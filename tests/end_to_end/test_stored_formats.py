"""What released versions stored, in tests/fixtures/, opens whole in this one."""

import json
import shutil

import pytest

from tests import samples
from tests.fixtures import make

FIXTURES = samples.ROOT / "tests" / "fixtures"


def stored(part):
    folders = sorted(path.parent for path in FIXTURES.glob(f"*/*/{part}"))
    assert folders
    return [pytest.param(folder, id=str(folder.relative_to(FIXTURES))) for folder in folders]


@pytest.mark.parametrize("fixture", stored("run"))
def test_a_stored_run_scores_the_same_and_resumes_as_it_would_have(
    fixture, tmp_path, lockstep, monkeypatch
):
    folder = shutil.copytree(fixture, tmp_path / "copy")
    run, packed = folder / "run", folder / "packed"
    for archive in folder.glob("*.tar.xz"):
        shutil.unpack_archive(archive, run)
    monkeypatch.syspath_prepend(FIXTURES)  # For the custom task.
    lockstep("inspect", data=packed, verify=True)
    (then,) = samples.logged(run, "validation")
    trust = {"trust": True} if fixture.parent.name == "run-v3" else {}  # Another user made it.
    now = json.loads(lockstep("evaluate", model_dir=run, data=packed, json=True, **trust).out)
    assert now["loss"] == pytest.approx(then["loss"], rel=1e-3)

    printed = lockstep("train", **make.flags(fixture.name, folder, make.LAST_STEP))
    assert f"Resuming after step {make.SAVED_STEP}" in printed.err
    assert "gives other results" not in printed.err
    expected = json.loads((folder / "losses.json").read_text())
    assert list(samples.losses(run).values()) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("fixture", stored("export"))
def test_a_stored_export_answers_as_one_made_now(fixture, tmp_path, lockstep):
    arrays = samples.save_arrays(tmp_path / "arrays", samples.planted(5))
    lockstep("export", model_dir=fixture / "run", output=tmp_path / "export")
    answers = []
    for home in (fixture, tmp_path):
        lockstep("predict", model=home / "export", input=arrays, output=tmp_path / "answers.jsonl")
        rows = map(json.loads, (tmp_path / "answers.jsonl").read_text().splitlines())
        answers.append([row["y1"] for row in rows])
    assert len(answers[0]) == 5
    assert answers[0] == pytest.approx(answers[1], rel=1e-5)


def test_stored_deep_images_keep_their_rule():
    (source,) = samples.opened(FIXTURES / "packed-v2" / "deep" / "packed").values()
    assert (len(source), source.schema.pixel_range, list(source.faults())) == (12, (0, 4096), [])
