"""A run goes on reading its data as it began, though a new run would be refused that data."""

import shutil

import pytest

from data_io.hints import accepting_ambiguity
from tests import samples
from tests.layouts import build


@pytest.mark.long
def test_a_stored_run_evaluates_and_resumes_on_data_that_is_now_doubted(tmp_path, lockstep):
    names, run = [f"{n}.png" for n in range(24)], tmp_path / "run"
    rows = "".join(f"{name},{'01l'[n % 3]}\n" for n, name in enumerate(names))
    data = build(tmp_path / "data", " ".join(names), {"t.csv": f"image,label\n{rows}"})
    flags = samples.tiny_run("classify_small.gin", data, run, TRAIN_STEPS=2)
    assert "not a plain whole number" in lockstep("train", status=2, **flags).err
    with accepting_ambiguity():  # As earlier releases did.
        lockstep("train", **flags)
    lockstep("evaluate", model_dir=run)
    lockstep("evaluate", model_dir=run, data=shutil.copytree(data, tmp_path / "moved"))
    other = build(tmp_path / "other", "a.png b.png c.png", {"t.csv": "image,label\na,0\nb,1\nc,l"})
    lockstep("evaluate", model_dir=run, data=other, status=2)
    lockstep("train", **samples.tiny_run("classify_small.gin", data, run, TRAIN_STEPS=4))
    assert 4 in samples.losses(run)
