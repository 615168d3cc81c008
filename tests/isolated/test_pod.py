"""Whole commands on a pod of two hosts, with the data in a bucket."""

import csv
import json

import pytest

from tests import samples
from tests.samples import losses, tiny_run
from tests.stand_ins import pod as stand_in
from trainer.store.checkpoints import Checkpoints

FLOAT32 = {"Settings.precision": "float32"}
SHARDED = {"Settings.shard_optimizer": True}


@pytest.fixture
def pod(bucket, tmp_path):
    """The hosts see neither this test's folder, nor the coordinator's temporary files."""
    (tmp_path / "temporary").mkdir()
    with stand_in.running(hidden=[tmp_path]) as running:
        yield running


@pytest.fixture
def on_pod(pod, start, tmp_path):
    def begin(command, **flags):
        own = {"TMPDIR": str(tmp_path / "temporary")}
        return start(command, program=pod.command(), environment=own, tpu="pod", **flags)

    return begin


def test_a_pod_trains_as_one_cpu_does_and_saves_on_its_coordinator(
    bucket, on_pod, arrays, tmp_path, lockstep
):
    lockstep("pack", input=arrays, output=f"{bucket.url}/data")
    bindings = {"Optimization.ema_decay": 0.9, **FLOAT32}

    def line(name, **more):
        return tiny_run("arrays.gin", f"{bucket.url}/data", tmp_path / name, **bindings, **more)

    job = on_pod("train", **line("pod", MICROBATCH_SIZE="auto", **SHARDED))
    lockstep("train", **line("local"))
    printed = job.ends_with(0)
    assert "4 TPU replicas" in printed
    assert "'auto' chose 2." in printed
    assert losses(tmp_path / "pod") == pytest.approx(losses(tmp_path / "local"), rel=1e-4)
    (scored,), (expected,) = (samples.logged(tmp_path / n, "validation") for n in ("pod", "local"))
    assert (scored["examples"], scored["loss"]) == (60, pytest.approx(expected["loss"], rel=1e-4))
    assert len(list((tmp_path / "pod").glob("tensorboard/*/events.*"))) == 2


@pytest.mark.long
def test_the_resnet_recipe_survives_a_kill_on_a_pod_and_matches_a_local_run(
    bucket, on_pod, shared_data, tmp_path, lockstep
):
    data, run, model = (f"{bucket.url}/{name}" for name in ("neu", "run", "model"))
    lockstep("pack", input=shared_data / "neu", output=data)
    bindings = FLOAT32 | {
        "IMAGE_SIZE": 32,
        "resnet.depth": 10,
        "resnet.norm": "sync",
        # With ReLU, a rounding difference can flip a unit, which a dozen steps make large.
        "resnet.activation": "swish",
        "TRAIN_STEPS": 12,
        "GLOBAL_BATCH_SIZE": 32,
        "LEARNING_RATE": 0.001,
        "STEPS_PER_LOOP": 1,
        "CHECKPOINT_EVERY": 4,
        "EVAL_EVERY": 4,
    }
    flags = {"gin_file": "classify_resnet50.gin", "data": data, "bindings": bindings}
    job = on_pod("train", model_dir=run, **flags)
    job.until(Checkpoints(str(bucket.local(run))).steps)
    job.process.kill()
    assert "Resuming after step 4" in on_pod("train", model_dir=run, **flags).ends_with(0)

    lockstep("train", model_dir=tmp_path / "local", **flags)
    on_the_pod, local = losses(bucket.local(run)), losses(tmp_path / "local")
    assert on_the_pod == pytest.approx(local, abs=1e-4)
    print("Largest difference:", max(abs(on_the_pod[step] - local[step]) for step in local))
    scored = json.loads(on_pod("evaluate", model_dir=run, json=True).ends_with(0).splitlines()[-1])
    assert scored["examples"] == 300

    lockstep("export", model_dir=run, output=model)
    answers = tmp_path / "answers.csv"
    lockstep("predict", model=model, input=shared_data / "neu" / "validation", output=answers)
    rows = list(csv.DictReader(answers.read_text().splitlines()))
    right = sum(f"{row['label']}/" in row["id"] for row in rows)
    assert (len(rows), right / 300) == (300, pytest.approx(scored["accuracy"]))


@pytest.mark.long
def test_a_pod_is_traced_on_every_host_and_its_loss_ends_the_run_clearly(
    bucket, pod, on_pod, arrays, lockstep
):
    data, run = f"{bucket.url}/data", f"{bucket.url}/run"
    lockstep("pack", input=arrays, output=data)
    job = on_pod("train", profile="5:8", **tiny_run("arrays.gin", data, run, TRAIN_STEPS=10**7))
    job.finds("Traced a few seconds")
    assert len(list(bucket.local(run).glob("tensorboard/plugins/profile/*/*.xplane.pb"))) == 2
    pod.hosts[1].kill()
    assert "A host of the pod was lost" in job.ends_with(1)


@pytest.mark.long
def test_validation_data_that_the_hosts_cannot_read_is_refused_before_training(
    bucket, on_pod, shapes, lockstep
):
    lockstep("pack", input=shapes, output=f"{bucket.url}/data")
    line = tiny_run("classify_small.gin", f"{bucket.url}/data", f"{bucket.url}/run")
    message = on_pod("train", eval_data=shapes / "validation", **line).ends_with(2)
    assert f"cannot read {shapes / 'validation'}" in message
