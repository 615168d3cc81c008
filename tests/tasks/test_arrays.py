"""`Arrays` on plain arrays: every kind of output, and the weights of the loss."""

import json

import numpy as np
import pytest
from sklearn import metrics

from tests import samples


def test_every_kind_of_output_is_learnt_and_answered_in_the_users_units(tmp_path, lockstep):
    def make(rows, seed):
        data = samples.planted(rows, seed)
        data["time stamp"] = np.random.default_rng(seed + 9).integers(0, 1000, rows) + 10**15
        return data | {"late": data["time stamp"] > 10**15 + 500, "tags": data["x1"][:, :2] > 0}

    train, validation = make(2000, 0), make(203, 1)
    samples.save_arrays(tmp_path / "data/train", train)
    samples.save_arrays(tmp_path / "data/validation", validation)
    kinds = {
        "y1": "regression",
        "y2": {"kind": "classification", "metrics": ["accuracy"]},
        "late": "binary",
        "tags": "multi-label",
    }
    bindings = {
        "INPUTS": ["x1", "x2", "time stamp"],
        "OUTPUTS": kinds,
        "TRAIN_STEPS": 600,
        "LEARNING_RATE": 0.02,
        "mlp.widths": [64],
    }
    lockstep(
        "train",
        gin_file="arrays.gin",
        data=tmp_path / "data",
        model_dir=tmp_path / "run",
        bindings=bindings,
    )
    fitted = json.loads((tmp_path / "run/run.json").read_text())["fitted"]
    assert fitted["outputs"]["y1"]["mean"] == [pytest.approx(train["y1"].mean(), rel=1e-12)]

    scored = json.loads(lockstep("evaluate", model_dir=tmp_path / "run", json=True).out)
    assert min(scored[name] for name in ("y1/r2", "y2/accuracy", "late/auc", "tags/f1")) > 0.95
    assert "y2/f1" not in scored
    lockstep("export", model_dir=tmp_path / "run", output=tmp_path / "export")
    inputs = samples.save_arrays(
        tmp_path / "new", {name: validation[name] for name in bindings["INPUTS"]}
    )
    lockstep("predict", model=tmp_path / "export", input=inputs, output=tmp_path / "a.jsonl")
    rows = list(map(json.loads, (tmp_path / "a.jsonl").read_text().splitlines()))
    answers = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    assert answers["id"].tolist() == list(range(203))
    assert scored["y1/mae"] == pytest.approx(
        np.abs(answers["y1"] - validation["y1"]).mean(), rel=1e-3
    )
    assert scored["y1/r2"] == pytest.approx(
        metrics.r2_score(validation["y1"], answers["y1"]), rel=1e-5
    )
    for name in ("y2", "late", "tags"):
        assert scored[f"{name}/accuracy"] == pytest.approx(
            (answers[name] == validation[name]).mean()
        )


@pytest.mark.long
def test_loss_weights_and_sample_weights_scale_the_loss(tmp_path, lockstep):
    data = samples.save_arrays(tmp_path / "data", samples.planted(50) | {"w": np.full(50, 3)})
    still = {"LEARNING_RATE": 0, "TRAIN_STEPS": 1}
    weighted = {
        "Arrays.sample_weight": "w",
        "OUTPUTS": {"y1": {"kind": "regression", "weight": 2}, "y2": "classification"},
    }
    lockstep("train", **samples.tiny_run("arrays.gin", data, tmp_path / "plain", **still))
    lockstep(
        "train", **samples.tiny_run("arrays.gin", data, tmp_path / "weighted", **still, **weighted)
    )
    (plain,), (scaled,) = samples.logged(tmp_path / "plain"), samples.logged(tmp_path / "weighted")
    assert scaled["loss"] == pytest.approx(6 * plain["y1/loss"] + 3 * plain["y2/loss"])
