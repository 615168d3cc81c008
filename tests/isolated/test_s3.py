"""Data, runs and exports in S3."""

import functools
import itertools
import shutil
import signal
import time

import boto3
import numpy as np
import pandas
import pytest
import tensorflow as tf
from botocore.exceptions import ResponseStreamingError
from botocore.response import StreamingBody

import trainer
from data_io.order import Order
from data_io.sources.tfrecord.schemas import RecordFields
from data_io.storage import files, s3
from tests import samples
from tests.isolated.test_outages import CONSTANT, KEEP_ONE, save
from tests.stand_ins import s3 as stand_in
from trainer import StorageError
from trainer.cli.main import main
from trainer.store.checkpoints import Checkpoints

_numbers = itertools.count()


@pytest.fixture(scope="module")
def proxy(tmp_path_factory):
    with stand_in.serving(tmp_path_factory.mktemp("s3")) as serving:
        yield serving


@pytest.fixture
def url(proxy):
    """An empty bucket."""
    proxy.reset()
    name = f"bucket{next(_numbers)}"
    boto3.Session().client("s3").create_bucket(Bucket=name)
    return f"s3://{name}"


def upload(path, target):
    for file in filter(lambda each: each.is_file(), path.rglob("*")):
        files.write_atomically(f"{target}/{file.relative_to(path)}", file.read_bytes())
    return target


def downloaded(folder, parent):
    files.fetch(folder, copy := parent / f"copy{next(_numbers)}")
    return copy


def each_outage(proxy, folder, parent, failures=3):
    """Yields with `folder` as it is now, and each time an outage one request later."""
    before = downloaded(folder, parent)
    for nth in itertools.count():
        proxy.reset(fail_after=nth, failures=failures)
        yield nth
        if proxy.counted <= nth:
            assert nth > 3
            return
        files.remove(folder)
        upload(before, folder)


def end_outage(proxy):
    proxy.counted = proxy.requests
    proxy.reset()


def test_files_behave_as_on_a_disk(url, tmp_path):
    content = np.random.default_rng(0).bytes(17 << 20)  # It is uploaded in parts.
    for folder in (url, str(tmp_path)):
        files.write_atomically(path := f"{folder}/a b/é+#?.bin", content)
        files.write_atomically(f"{folder}/a b/deep/empty", "")
        assert files.read_bytes(path) == content and files.stamp(path).size == len(content)
        assert files.read_bytes(f"{folder}/a b/deep/empty") == b""
        assert files.read_range(path, 5, 3) == content[5:8]
        assert files.read_range(path, len(content) + 1, 3) == b""
        assert files.list_names(f"{folder}/a b") == ["deep", "é+#?.bin"]
        assert files.is_folder(f"{folder}/a b") and not files.exists(f"{folder}/a")
        files.rename(path, f"{folder}/moved")
        files.remove(f"{folder}/a b")
        assert files.list_names(folder) == ["moved"]
        with pytest.raises(FileNotFoundError):
            files.read_bytes(path)


def test_a_file_that_is_replaced_within_a_second_has_another_stamp(url):
    stamps = set()
    for content in ("ab", "ba"):
        files.write_atomically(f"{url}/file", content)
        stamps.add(files.stamp(f"{url}/file"))
    assert len(stamps) == 2
    assert stamps.pop().changed_ns / 1e9 == pytest.approx(time.time(), abs=600)  # For pruning.


@pytest.mark.parametrize("ask", [files.exists, files.is_folder, files.list_names, files.remove])
def test_only_not_found_means_absent(url, proxy, ask):
    assert not ask(f"{url}/nothing")
    proxy.reset(failures=1)
    with pytest.raises(StorageError, match=f"{url}/nothing: HTTP response code 503"):
        ask(f"{url}/nothing")


@pytest.mark.parametrize("order", [Order(200, 0, lanes=8, run_length=5), Order(200, 0)])
def test_an_epoch_fetches_the_data_once(url, proxy, tmp_path, order):
    rng = np.random.default_rng(0)
    for shard in range(2):
        rows = [{"noise": [rng.bytes(50_000)], "nth": [100 * shard + n]} for n in range(100)]
        samples.write_records(tmp_path / f"train-{shard}.tfrecord", rows)
    size = sum(path.stat().st_size for path in tmp_path.iterdir())
    pattern = f"{upload(tmp_path, f'{url}/data')}/train-*"
    source = samples.opened(pattern, fields=RecordFields(images=False))["train"]
    indexes = order.indexes(np.arange(200))
    proxy.reset()
    assert [example["nth"] for example in source.examples(indexes)] == list(indexes)
    assert size <= proxy.bytes_read < 1.01 * size


@pytest.mark.long
def test_a_save_and_its_pruning_lose_neither_the_best_nor_the_newest(url, proxy, tmp_path):
    store = Checkpoints(f"{url}/run")
    for step in (1, 2, 3):
        save(store, step, keep=3)
    for _ in each_outage(proxy, f"{url}/run", tmp_path):
        try:
            save(store, 4, keep=1)
            expected = {4}
        except StorageError:
            expected = {3, 4}
        end_outage(proxy)
        assert store.newest().values["model/weight"][0] in expected
        assert store.choose("best").values["model/weight"][0] == 1


def test_a_run_is_killed_resumes_and_equals_a_local_one(url, shapes, start, lockstep, tmp_path):
    lockstep("pack", input=shapes, output=f"{url}/data")
    settings = {"TRAIN_STEPS": 80, "InputOptions.cache_bytes": 0}
    run = samples.tiny_run("classify_small.gin", f"{url}/data", f"{url}/run", **settings)
    job = start("train", **run)
    job.until(Checkpoints(f"{url}/run").steps)
    job.process.kill()
    assert job.process.wait() == -signal.SIGKILL
    assert "Resuming after step" in lockstep("train", profile="77:78", **run).err
    lockstep(
        "train", **samples.tiny_run("classify_small.gin", shapes, tmp_path / "run", **settings)
    )
    copy = downloaded(f"{url}/run", tmp_path)
    samples.assert_same_bits(copy, tmp_path / "run")
    assert samples.losses(copy) == samples.losses(tmp_path / "run")
    assert (copy / "report.html").exists() and list(copy.rglob("*.xplane.pb"))

    for _ in range(2):  # The second replaces the first.
        lockstep("export", model_dir=f"{url}/run", output=f"{url}/model")
    flags = {"model": f"{url}/model", "input": f"{url}/data", "split": "validation"}
    assert "15 predictions" in lockstep("predict", output=f"{url}/answers.csv", **flags).out


def test_a_run_starts_from_an_object_checkpoint_there(url, tmp_path):
    data = samples.line_data()
    trained = trainer.train(samples.Regress(), data, f"{url}/run", trainer.Settings(9))
    trainer.export(samples.Regress(), f"{url}/run", f"{url}/weights", format="checkpoint")
    still = trainer.Optimization(learning_rate=0.0)
    settings = trainer.Settings(1, init_from=f"{url}/weights", optimization=still)
    assert trainer.train(samples.Regress(), data, tmp_path, settings).metrics == trained.metrics


@pytest.fixture
def train(url, arrays, lockstep):
    """The flags of a run in the bucket. Its first checkpoint stays the best."""
    lockstep("pack", input=arrays, output=f"{url}/data")

    def flags(name, steps):
        folders = f"{url}/data", f"{url}/{name}"
        return samples.tiny_run("arrays.gin", *folders, TRAIN_STEPS=steps, **KEEP_ONE, **CONSTANT)

    return flags


def test_an_outage_or_damage_in_mid_training_names_the_shard(url, proxy, train, lockstep):
    shard = f"{url}/data/train-00000.tfrecord"
    source = samples.opened(f"{url}/data")["train"]
    proxy.reset(only="train-00000.tfrecord", failures=10**6)
    with pytest.raises(StorageError, match=f"failed at {shard}: HTTP response code 503"):
        list(source.examples(np.arange(9)))
    proxy.reset()
    files.write_atomically(shard, files.read_bytes(shard).replace(b"x1", b"X1", 1))
    assert f"{shard}" in lockstep("train", status=2, **train("run", 4)).err


def test_a_missing_bucket_is_the_users_mistake(url, arrays, lockstep):
    assert "s3://absent/" in lockstep("pack", input=arrays, output="s3://absent/x", status=2).err


def test_tensorflows_own_readers_are_refused_with_the_cause(url, tmp_path):
    class OwnReader(samples.Regress):
        def input_fn(self, context, plan):
            lines = tf.data.TextLineDataset(f"{url}/lines.txt").map(tf.strings.to_number)
            return lines.map(lambda value: (tf.fill([3], value), value)).batch(plan.batch_size)

    with pytest.raises(trainer.UserError, match="own readers cannot open s3://"):
        trainer.train(OwnReader(), None, tmp_path, trainer.Settings(1))


@pytest.mark.long
def test_an_outage_at_each_request_of_a_resume_loses_nothing(
    url, proxy, train, lockstep, capsys, tmp_path
):
    lockstep("train", **train("whole", 12))
    lockstep("train", **train("run", 8))
    whole, carried_on, statuses = downloaded(f"{url}/whole", tmp_path), set(), []
    for _ in each_outage(proxy, f"{url}/run", tmp_path):
        statuses.append(main(samples.command_line("train", **train("run", 12))))
        end_outage(proxy)
        printed = capsys.readouterr().err
        assert statuses[-1] == 0 or f"lockstep: Storage failed at {url}/" in printed, printed
        assert "damaged" not in printed

        copy = downloaded(f"{url}/run", tmp_path)
        saved = Checkpoints(str(copy)).newest().progress.step
        assert saved >= (8 if statuses[-1] else 12)
        assert set(samples.losses(copy)) >= set(range(2, saved + 1, 2))
        names = [path.name for path in sorted(copy.rglob("*")) if "tfevents" not in path.name]
        if (state := (*names, *samples.losses(copy))) not in carried_on:
            carried_on.add(state)
            lockstep("train", **train("run", 12))
            copy = downloaded(f"{url}/run", tmp_path)
            samples.assert_same_bits(copy, whole)
            assert samples.losses(copy) == samples.losses(whole)
            assert Checkpoints(str(copy)).choose("best").progress.step == 4
    with capsys.disabled():
        print(f"\n{len(statuses) - 1} outages, of which {sum(statuses)} ended the run.")


@pytest.mark.parametrize("name", ["arrays", "rows.npz", "rows.csv", "lines"])
def test_arrays_tables_and_text_are_read_as_on_a_disk(url, tmp_path, name):
    arrays = {"x": np.arange(40) / 8, "y": np.arange(40) % 3}
    samples.save_arrays(tmp_path / "arrays", arrays)
    np.savez_compressed(tmp_path / "rows.npz", **arrays)
    pandas.DataFrame(arrays).to_csv(tmp_path / "rows.csv", index=False)
    (tmp_path / "lines").mkdir()
    pandas.DataFrame(arrays).to_json(tmp_path / "lines/rows.jsonl", orient="records", lines=True)
    for folder in (upload(tmp_path, url), tmp_path):
        ((_, chunk),) = samples.opened(f"{folder}/{name}")["train"].scan()
        assert chunk["x"].tolist() == arrays["x"].tolist()


@pytest.mark.skipif(not shutil.which("minio"), reason="moto takes any key")
def test_a_wrong_key_is_the_users_mistake(url, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    monkeypatch.setattr(s3, "_client", functools.cache(s3._client.__wrapped__))
    with pytest.raises(trainer.UserError, match="does not accept the credentials"):
        files.exists(f"{url}/run/run.json")


def test_a_response_that_breaks_off_is_fetched_again(url, monkeypatch):
    files.write_atomically(path := f"{url}/file", "whole")
    read, calls = StreamingBody.read, itertools.count()

    def break_off_twice(body, *arguments):
        if next(calls) < 2:
            raise ResponseStreamingError(error="Connection reset")
        return read(body, *arguments)

    monkeypatch.setattr(StreamingBody, "read", break_off_twice)
    assert files.read_range(path, 1, 3) == b"hol"
