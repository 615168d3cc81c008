"""A bucket that fails for three requests, at each request in turn."""

import itertools
import json
import shutil

import numpy as np
import pytest

from data_io.storage import files
from tests import samples
from trainer import StorageError
from trainer.cli.main import main
from trainer.store import bundles
from trainer.store.checkpoints import Checkpoints
from trainer.store.progress import Progress

KEEP_ONE = {"Settings.keep_checkpoints": 1, "Settings.monitor": "max:loss", "EVAL_EVERY": 4}
CONSTANT = {"Optimization.schedule": "constant", "Optimization.warmup": 0}


def each_outage(bucket, folder, failures=3, stride=1):
    """Yields with `folder` as it is now, and each time an outage `stride` requests later."""
    home = bucket.local(folder)
    home.mkdir(exist_ok=True)
    before = shutil.copytree(home, home.with_name("before"))
    for nth in itertools.count(step=stride):
        shutil.rmtree(home)
        shutil.copytree(before, home)
        bucket.reset(fail_after=nth, failures=failures)
        yield
        if bucket.counts.get("requests", 0) <= nth:
            assert nth > 3
            return


def end_outage(bucket):
    bucket.counts = bucket.traffic()
    bucket.reset()


def names(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def save(store, step, keep):
    values = {"model/weight": np.full(2000, step)}
    store.save(Progress(step, best_step=1), bundles.cut_into_pieces(values, {}), keep)


@pytest.mark.parametrize("failures", samples.only_quick([1, 3, 10**6], 3))
def test_a_save_and_its_pruning_lose_neither_the_best_nor_the_newest(bucket, failures):
    store = Checkpoints(f"{bucket.url}/run")
    for step in (1, 2, 3):
        save(store, step, keep=3)
    for _ in each_outage(bucket, f"{bucket.url}/run", failures):
        try:
            save(store, 4, keep=1)
            expected = {4}
        except StorageError as error:
            assert bucket.url in str(error)
            expected = {3, 4}
        end_outage(bucket)
        assert store.newest().values["model/weight"][0] in expected
        assert store.choose("best").values["model/weight"][0] == 1
    assert store.steps() == [1, 4]


@pytest.mark.parametrize("failures", [1, 3])
def test_an_outage_is_neither_damage_nor_an_empty_folder(bucket, failures, capsys):
    store = Checkpoints(f"{bucket.url}/run")
    for step in (1, 2):
        save(store, step, keep=2)
    for _ in each_outage(bucket, f"{bucket.url}/run", failures):
        try:
            assert store.newest().progress.step == 2
        except StorageError as error:
            assert "503" in str(error)
        end_outage(bucket)
    assert "damaged" not in capsys.readouterr().err


def test_real_damage_in_a_bucket_is_still_found(bucket, capsys):
    store = Checkpoints(f"{bucket.url}/run")
    for step in (1, 2):
        save(store, step, keep=2)
    data = bucket.local(store.path(2) + ".data-00000-of-00001")
    data.write_bytes(data.read_bytes()[:-9])
    assert store.newest().progress.step == 1
    assert f"{store.path(2)} is damaged" in capsys.readouterr().err


@pytest.mark.parametrize("ask", [files.exists, files.is_folder, files.list_names, files.remove])
def test_only_not_found_means_absent(bucket, ask):
    assert not ask(f"{bucket.url}/nothing")
    bucket.reset(failures=1)
    with pytest.raises(StorageError, match=f"{bucket.url}/nothing: HTTP response code 503"):
        ask(f"{bucket.url}/nothing")


@pytest.fixture
def train(bucket, arrays, lockstep):
    """The flags of a run in the bucket. Its first checkpoint stays the best."""
    lockstep("pack", input=arrays, output=f"{bucket.url}/data")

    def flags(name, steps):
        folders = f"{bucket.url}/data", f"{bucket.url}/{name}"
        return samples.tiny_run("arrays.gin", *folders, TRAIN_STEPS=steps, **KEEP_ONE, **CONSTANT)

    return flags


def test_training_outlasts_an_outage_of_the_log_which_is_never_downloaded(bucket, train, lockstep):
    bucket.reset(only="name=run/metrics.jsonl", fail_after=2, failures=4)
    assert "The log cannot be written" in lockstep("train", **train("run", 12)).err
    assert bucket.traffic()["refused"] == 4
    assert list(samples.losses(bucket.local(f"{bucket.url}/run"))) == [2, 4, 6, 8, 10, 12]


def test_an_outage_of_the_data_names_the_shard(bucket, train, lockstep):
    lockstep("train", **train("run", 4))
    bucket.reset(only="train-00000.tfrecord", failures=10**6)
    message = lockstep("train", status=1, **train("run", 8)).err
    assert f"failed at {bucket.url}/data/train-00000.tfrecord: HTTP response code 503" in message


@pytest.mark.long
def test_an_export_that_an_outage_cut_short_can_be_made_again(bucket, train, lockstep, tmp_path):
    lockstep("train", **train("run", 4))
    export = {"model_dir": f"{bucket.url}/run", "output": f"{bucket.url}/model"}
    predict = {"model": export["output"], "input": f"{bucket.url}/data", "split": "validation"}
    lockstep("export", **export)
    bucket.reset(only="rewriteTo", fail_after=6, failures=10**6)
    lockstep("export", status=1, **export)
    bucket.reset()
    lockstep("export", **export)
    bucket.reset(only="model/variables/variables.data", failures=10**6)
    assert "503" in lockstep("predict", status=1, output=tmp_path / "a.csv", **predict).err
    bucket.reset()
    assert "60 predictions" in lockstep("predict", output=tmp_path / "a.csv", **predict).out


@pytest.mark.long
@pytest.mark.parametrize(("first", "last"), [(0, 4), (8, 12)], ids=["start", "resume"])
def test_a_whole_run_loses_nothing_and_ends_as_an_unbroken_one(
    bucket, train, lockstep, capsys, first, last
):
    lockstep("train", **train("whole", last))
    if first:
        lockstep("train", **train("run", first))
    folder, whole = bucket.local(f"{bucket.url}/run"), bucket.local(f"{bucket.url}/whole")
    store, carried_on, statuses = Checkpoints(str(folder)), set(), []
    # A start makes up to 200 requests. The tests above fail each one of a save and of a restore.
    for _ in each_outage(bucket, f"{bucket.url}/run", stride=10):
        statuses.append(main(samples.command_line("train", **train("run", last))))
        end_outage(bucket)
        printed = capsys.readouterr().err
        assert statuses[-1] in (0, 1), printed
        assert statuses[-1] == 0 or f"lockstep: Storage failed at {bucket.url}/" in printed
        assert "damaged" not in printed + "".join(names(folder))

        saved = store.newest().progress.step if store.steps() else 0
        assert saved >= (first if statuses[-1] else last)
        logged = list(samples.losses(folder)) if (folder / "metrics.jsonl").exists() else []
        assert set(logged) >= set(range(2, saved + 1, 2))
        state = json.dumps([[n for n in names(folder) if "tfevents" not in n], logged])
        if state not in carried_on:
            carried_on.add(state)
            lockstep("train", **train("run", last))
            samples.assert_same_bits(folder, whole)
            assert samples.losses(folder) == samples.losses(whole)
            assert store.choose("best").progress.step == 4
    with capsys.disabled():
        print(f"\n{len(statuses) - 1} outages, of which {sum(statuses)} ended the run.")
