"""An export in a bucket is the old one or the new one, after each of the writer's changes."""

import itertools
import os
import shutil

import pytest
import tensorflow as tf

from data_io.base.errors import UserError
from data_io.storage import files
from tests import small_exports
from tests.small_exports import contents, export, held_by
from trainer.store.outputs import object_checkpoints


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    home = tmp_path_factory.mktemp("made")
    return {name: small_exports.make(home, name) for name in ("old", "new")}


@pytest.fixture
def model(bucket, made):
    """The URL of the old export, with files of the user's in it."""
    url = f"{bucket.url}/model"
    small_exports.add_users_files(shutil.copytree(made["old"], bucket.local(url)))
    return url


def after_each_kill(bucket, work):
    """URLs of the folder `model` as a kill would leave it, after each change that `work` makes."""
    bucket.reset(history_of=bucket.url.removeprefix("gs://"))
    work()
    changes = bucket.traffic()["changes"]
    bucket.reset()
    return [f"{bucket.url}-{nth}/model" for nth in range(1, changes + 1)]


def without_uploads(folder):
    return {name: x for name, x in contents(folder).items() if not name.startswith(".")}


@pytest.mark.parametrize("redo_every", [25, pytest.param(4, marks=pytest.mark.long)])
def test_an_export_killed_after_any_request_is_old_or_new_and_the_next_clears_up(
    bucket, made, model, redo_every
):
    urls, held, last = after_each_kill(bucket, lambda: export(made["new"], model)), [], None
    assert contents(bucket.local(model)) == small_exports.with_users_files(made["new"])
    for nth, url in enumerate(urls):
        folder = bucket.local(url)
        if without_uploads(folder) != last:
            last = without_uploads(folder)
            held.append(held_by(folder))
        if nth % redo_every == 0:
            assert small_exports.by_predict(url) == small_exports.by_tensorflow(url) == held[-1]
            export(made["old"], url)
            assert contents(folder) == small_exports.with_users_files(made["old"])
    assert [name for name, _ in itertools.groupby(held)] == ["old", "new"]


@pytest.mark.long
def test_an_export_killed_on_top_of_a_killed_one_is_old_or_new(bucket, made, model):
    urls = after_each_kill(bucket, lambda: export(made["new"], model))
    graphs = [(x / "saved_model.pb").read_bytes() for x in made.values()]
    halfway = next(x for x in urls if files.read_bytes(f"{x}/saved_model.pb") not in graphs)
    bucket.url = os.path.dirname(halfway)
    again = after_each_kill(bucket, lambda: export(made["old"], halfway))
    held = [held_by(bucket.local(url)) for url in again]
    assert [name for name, _ in itertools.groupby(held)] == ["new", "old"]


@pytest.mark.long
def test_a_first_export_killed_after_any_request_is_whole_or_does_not_load(bucket, made):
    for url in after_each_kill(bucket, lambda: export(made["new"], f"{bucket.url}/model")):
        folder = bucket.local(url)
        assert not (folder / "saved_model.pb").exists() or held_by(folder) == "new"
        export(made["old"], url)
        assert contents(folder) == contents(made["old"])


@pytest.mark.parametrize("damaged", ["variables/variables.index", "assets.extra/lockstep.json"])
@pytest.mark.long
def test_a_damaged_export_is_replaced(bucket, made, model, damaged):
    (bucket.local(model) / damaged).write_text("damaged")
    export(made["new"], model)
    assert contents(bucket.local(model)) == small_exports.with_users_files(made["new"])


@pytest.mark.parametrize(
    "moments", [[8], pytest.param(range(100), marks=pytest.mark.long)], ids=["one", "each"]
)
def test_an_export_that_stalls_is_stopped_by_a_later_one(bucket, made, model, monkeypatch, moments):
    rename, publish = files.rename, files.publish
    for moment in moments:
        calls = itertools.count()

        def stalling(function, calls=calls, moment=moment):
            def call(*arguments):
                if next(calls) == moment:
                    monkeypatch.undo()
                    export(made["old"], model)
                return function(*arguments)

            return call

        monkeypatch.setattr(files, "rename", stalling(rename))
        if len(moments) > 1:
            monkeypatch.setattr(files, "publish", stalling(publish))
        try:
            export(made["new"], model)
            winner = "new"
        except UserError as error:
            assert "Another export" in str(error)
            winner = "old"
        monkeypatch.undo()
        assert contents(bucket.local(model)) == small_exports.with_users_files(made[winner])
        if next(calls) <= moment:
            break
        assert winner == "old" or moment == 0  # Then it had not yet made its claim.


def test_a_checkpoint_killed_after_any_request_is_whole_or_can_be_exported_again(bucket):
    model = tf.Module()
    model.weight = tf.Variable(3.0)
    for url in after_each_kill(
        bucket, lambda: object_checkpoints.write(f"{bucket.url}/model", model, 1)
    ):
        if object_checkpoints.find(url) is None:
            object_checkpoints.require_free(url)
            object_checkpoints.write(url, model, 2)
            assert len(contents(bucket.local(url))) == 3
        values = object_checkpoints.read(object_checkpoints.find(url), model)
        assert 3.0 in values.values()
