"""What released versions stored, in tests/fixtures/, opens whole in this one."""

import json
import shutil

import numpy as np
import pytest

from tests import samples
from tests.fixtures import make, make_loose

FIXTURES = samples.ROOT / "tests" / "fixtures"


def name_of(fixture):
    return str(fixture.relative_to(FIXTURES))


def stored(pattern, *quick):
    """The fixtures that have a file like `pattern`. All but `quick` wait for `make test-long`."""
    names = sorted(name_of(path.parent) for path in FIXTURES.glob(pattern))
    assert names
    assert set(quick) <= set(names)
    return [
        pytest.param(FIXTURES / name, id=name, marks=() if name in quick else pytest.mark.long)
        for name in names
    ]


def assert_same_values(actual, expected):
    """Compares parsed JSON. Floats may differ as they do between processors."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key, value in expected.items():
            assert_same_values(actual[key], value)
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_same_values(*pair)
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-3, abs=1e-5)
    else:
        assert actual == expected


def assert_predicts_as_stored(lockstep, folder):
    (inputs,) = folder.glob("inputs*")
    output = folder / "predictions.jsonl"
    lockstep("predict", model=folder / "export", input=inputs, output=output, probabilities=True)
    lines = output.read_text().replace(str(folder), "/moved").splitlines()
    predictions = [json.loads(line) for line in lines]
    expected = json.loads((folder / "expected.json").read_text())
    assert_same_values(predictions, expected["predictions"])


def unpacked(fixture, tmp_path):
    folder = shutil.copytree(fixture, tmp_path / "copy")
    shutil.unpack_archive(folder / "export.tar.xz", folder)
    return folder


@pytest.mark.parametrize(
    "fixture",
    stored(
        "*/*/losses.json",
        *("v1/arrays", "v1/custom", "run-v2/arrays", "run-v3/custom", "run-v8/arrays"),
        *("run-v6/default_norm", "run-v5/table", "order-v2/segment", "packed-v2/table"),
    ),
)
def test_a_run_on_packed_data_scores_the_same_and_resumes_as_it_would_have(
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


@pytest.mark.parametrize(
    "fixture",
    stored("*/*/expected.json", "release-1/odd_folders", "release-2/table"),
)
def test_a_run_on_loose_data_scores_the_same_and_resumes_as_it_would_have(
    fixture, tmp_path, lockstep
):
    folder = shutil.copytree(fixture, tmp_path / "copy")
    run, (data,) = folder / "run", folder.glob("data*")
    (then,) = samples.logged(run, "validation")
    now = json.loads(lockstep("evaluate", model_dir=run, data=data, json=True).out)
    assert now["examples"] == then["examples"]
    assert now["loss"] == pytest.approx(then["loss"], rel=1e-3)

    expected = json.loads((folder / "expected.json").read_text())
    longer = {"TRAIN_STEPS": then["step"] + make_loose.FURTHER_STEPS}
    printed = lockstep("train", *expected["flags"], data=data, model_dir=run, bindings=longer)
    assert f"Resuming after step {then['step']}" in printed.err
    assert "gives other results" not in printed.err
    assert list(samples.losses(run).values()) == pytest.approx(expected["losses"], rel=1e-3)


@pytest.mark.parametrize(
    "fixture", sorted(path.parent for path in FIXTURES.glob("*/*/export.tar.xz")), ids=name_of
)
def test_a_stored_savedmodel_predicts_what_its_release_did(fixture, tmp_path, lockstep):
    assert_predicts_as_stored(lockstep, unpacked(fixture, tmp_path))


@pytest.mark.parametrize("fixture", stored("*/*/export.tar.xz", "release-2/table"))
def test_a_new_export_of_a_stored_run_replaces_the_old_and_predicts_alike(
    fixture, tmp_path, lockstep
):
    folder = unpacked(fixture, tmp_path)
    lockstep("export", model_dir=folder / "run", output=folder / "export")
    assert_predicts_as_stored(lockstep, folder)


@pytest.mark.parametrize(
    ("case", "format_name", "side"),
    [
        ("folders", "tflite", 16),
        ("folders", "onnx", 16),
        pytest.param("yolo", "tflite", 64, marks=pytest.mark.long),
        pytest.param("masks", "onnx", 32, marks=pytest.mark.long),
    ],
)
def test_a_stored_portable_file_and_its_replacement_give_the_stored_outputs(
    case, format_name, side, tmp_path, lockstep
):
    def assert_gives_stored_outputs():
        outputs = make_loose.run_portable(path, side)
        with np.load(f"{path}.npz") as expected:
            assert set(outputs) == set(expected)
            for name, value in outputs.items():
                np.testing.assert_allclose(value, expected[name], 1e-3, 1e-5, err_msg=name)

    folder = shutil.copytree(FIXTURES / "release-2" / case, tmp_path / "copy")
    path = folder / f"model.{format_name}"
    assert_gives_stored_outputs()
    lockstep(
        "export", model_dir=folder / "run", data=folder / "data", output=path, format=format_name
    )
    assert_gives_stored_outputs()


@pytest.mark.parametrize("fixture", stored("*/*/export", "v1/arrays"))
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
