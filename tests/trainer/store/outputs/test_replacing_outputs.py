"""An output on a disk is the old one or the new one. tests/isolated has the bucket."""

import contextlib
import errno
import functools
import itertools
import json
import os
import shutil
import signal
import sys
import warnings

import numpy as np
import pytest
import tensorflow as tf

from data_io.base.errors import StorageError, UserError
from data_io.storage import files, ownership
from data_io.storage.failures import storage_failure_behind
from tests import small_exports
from tests.jobs import LOCKSTEP
from tests.small_exports import contents, export, held_by
from trainer.jobs.predict.predictor import Predictor
from trainer.store.outputs import link_swap, object_checkpoints

CHANGES = {"os.mkdir", "os.rename", "os.link", "os.symlink", "os.remove", "os.rmdir"}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    home = tmp_path_factory.mktemp("made")
    return {name: small_exports.make(home, name) for name in ("old", "new")}


@pytest.fixture
def model(made, tmp_path):
    """The old export, with files of the user's in it."""
    folder = shutil.copytree(made["old"], tmp_path / "model")
    small_exports.add_users_files(folder)
    return folder


def interrupted(nth, work, interrupt=lambda: os.kill(os.getpid(), signal.SIGKILL)):
    """Whether `work`, in a process of its own, came to its nth change of a file, and so to
    `interrupt`. It must run no TensorFlow op, since that has lost its threads there."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        pid = os.fork()
    if pid:
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (0, 3, -signal.SIGKILL)
        return status != 0
    count, status = itertools.count(), 1

    def on_event(event, arguments):
        is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (is_write or event in CHANGES) and next(count) == nth:
            interrupt()

    try:
        sys.addaudithook(on_event)
        with contextlib.suppress(StorageError, OSError):  # The second is from the test's copying.
            work()
        status = 3 if next(count) > nth else 0
    finally:
        os._exit(status)


def fill_the_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def visible(folder):
    """What a program finds under the names of an export and of the user's files."""
    paths = [*folder.glob("*"), *folder.glob("[!.]*/*")]
    return {
        str(x.relative_to(folder)): x.read_bytes()
        for x in paths
        if x.is_file() and x.name != ".lock"
    }


@pytest.mark.parametrize("how", ["kill", pytest.param("full disk", marks=pytest.mark.long)])
def test_an_export_cut_short_at_any_file_operation_is_old_or_new_and_the_next_clears_up(
    made, model, tmp_path, how
):
    whole = {name: small_exports.with_users_files(made[name]) for name in made}
    (link := tmp_path / "link").symlink_to(model)
    interrupt, held = ([] if how == "kill" else [fill_the_disk]), []
    while interrupted(len(held), lambda: export(made["new"], link), *interrupt):
        (name,) = [name for name in whole if visible(model) == whole[name]]
        links = [x for x in model.rglob("*") if x.is_symlink()]
        if name not in held or len(links) > 7:  # Equal bytes load alike, so a few loads suffice.
            assert held_by(link) == name
        held.append(name)
        export(made["old"], link)
        assert contents(model) == whole["old"]
        assert sorted(tmp_path.iterdir()) == [link, model]
        assert [x.name for x in model.glob(".*")] in ([], [".lock"])
    assert set(held) == {"old", "new"}
    assert link.is_symlink()
    assert contents(model) == whole["new"]


@pytest.mark.parametrize("is_there", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_first_export_killed_at_any_file_operation_is_whole_or_absent(made, tmp_path, is_there):
    model = tmp_path / "model"
    for nth in itertools.count():
        if is_there:
            model.mkdir()
        if not interrupted(nth, lambda: export(made["new"], model)):
            break
        assert visible(model) in ({}, contents(made["new"]))
        export(made["old"], model)
        assert (list(tmp_path.iterdir()), contents(model)) == ([model], contents(made["old"]))
        shutil.rmtree(model)
    assert nth > 5


def test_a_disk_that_fills_while_the_links_are_made_keeps_the_old_export_in_plain_files(
    made, model, monkeypatch
):
    count, symlink = itertools.count(), os.symlink
    monkeypatch.setattr(
        os, "symlink", lambda *x: fill_the_disk() if next(count) > 4 else symlink(*x)
    )
    with pytest.raises(StorageError, match="Make room"):
        export(made["new"], model)
    assert contents(model) == small_exports.with_users_files(made["old"])


def test_a_file_system_without_links_still_replaces_an_export(made, model, monkeypatch):
    monkeypatch.setattr(link_swap, "is_possible", lambda _: False)
    export(made["new"], model)
    assert contents(model) == small_exports.with_users_files(made["new"])


def once_before(monkeypatch, module, name, action):
    function = getattr(module, name)

    def first_call(*arguments):
        monkeypatch.setattr(module, name, function)
        action()
        return function(*arguments)

    monkeypatch.setattr(module, name, first_call)


def test_a_rival_export_is_refused_while_the_files_change(made, model, monkeypatch):
    def rival():
        with pytest.raises(UserError, match="Another export is writing"):
            export(made["old"], model)

    once_before(monkeypatch, link_swap, "replace", rival)
    export(made["new"], model)
    assert contents(model) == small_exports.with_users_files(made["new"])


def test_of_two_first_exports_the_later_replaces_the_earlier(made, tmp_path, monkeypatch):
    once_before(monkeypatch, os, "rename", lambda: export(made["old"], tmp_path / "model"))
    export(made["new"], tmp_path / "model")
    assert contents(tmp_path / "model") == contents(made["new"])


@pytest.mark.parametrize("step", ["read_bytes", "list_names", "fetch"])
def test_predict_loads_no_mix_while_an_export_is_replaced(made, model, monkeypatch, step):
    once_before(monkeypatch, files, step, lambda: export(made["new"], model))
    assert small_exports.by_predict(model) == "new"


def test_a_loaded_model_keeps_its_own_assets_when_the_export_is_replaced(made, model):
    loaded = Predictor(model)
    export(made["new"], model)
    assert small_exports.answer_of(loaded) == small_exports.ANSWERS["old"]


def test_an_export_with_an_unknown_op_is_not_called_damaged(model):
    graph = model / "saved_model.pb"
    graph.write_bytes(graph.read_bytes().replace(b"StringToNumber", b"SomebodysOwnOp"))
    with pytest.raises(UserError, match="uses the op SomebodysOwnOp"):
        Predictor(model)


@pytest.mark.long
def test_predict_answers_with_an_export_that_has_text_ops(tmp_path, start):
    import tensorflow_text

    def times_words(x):
        words = tensorflow_text.WhitespaceTokenizer().tokenize(tf.strings.as_string(x[0]) + " b")
        return x * tf.cast(tf.size(words), tf.float32)

    model = small_exports.make(tmp_path, "old", times_words)
    np.savez(tmp_path / "rows.npz", x=np.ones(1, np.float32))
    answers = tmp_path / "answers.jsonl"
    start("predict", model=model, input=tmp_path / "rows.npz", output=answers).ends_with(0)
    assert json.loads(answers.read_text())["y"] == 2222


def test_a_file_killed_at_any_operation_is_old_or_new_and_can_be_written_again(tmp_path):
    path = tmp_path / "model.tflite"

    def write(content):
        ownership.reserve_output(path, "--output", lambda _: False).write(content)

    write(b"first")
    path.chmod(0o600)
    for nth in itertools.count():  # Each kill comes on top of the last.
        before, content = path.read_bytes(), b"%d" % nth
        if not interrupted(nth, functools.partial(write, content)):
            break
        assert path.read_bytes() in (before, content)
    write(b"last")
    assert nth > 3
    assert (list(tmp_path.iterdir()), path.stat().st_mode & 0o777) == ([path], 0o600)


def test_a_damaged_note_of_an_output_does_not_make_it_the_users(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_CACHE", str(tmp_path / "cache"))
    ownership.reserve_output(tmp_path / "out", "--output", bool).write(b"first")
    (note,) = tmp_path.glob("cache/outputs/*")
    note.write_bytes(bytes(65))
    ownership.reserve_output(tmp_path / "out", "--output", bool).write(b"second")
    assert not ownership.reserve_output(tmp_path / "out", "--output", bool).is_unverified


@pytest.mark.parametrize("is_there", [False, True])
def test_of_two_checkpoint_exports_the_later_is_refused(tmp_path, monkeypatch, is_there):
    folder, model = tmp_path / "weights", tf.Module()
    if is_there:
        folder.mkdir()
    once_before(
        monkeypatch, files, "write_atomically", lambda: object_checkpoints.write(folder, model, 1)
    )
    with pytest.raises(UserError, match="exists"):
        object_checkpoints.write(folder, model, 2)
    assert sorted(contents(folder)) == ["checkpoint", "ckpt-1.data-00000-of-00001", "ckpt-1.index"]


def test_a_failed_write_is_found_behind_a_librarys_own_error():
    error = ValueError("The converter failed.")
    assert storage_failure_behind(error, "/tmp") is None
    error.__cause__ = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert "Make room" in storage_failure_behind(error, "/tmp").message


@pytest.mark.long
def test_a_full_disk_under_a_converter_is_not_blamed_on_the_model(classifier, tmp_path, start):
    pytest.importorskip("ai_edge_litert")
    flags = {"model_dir": classifier / "run", "output": tmp_path / "m.tflite", "format": "tflite"}
    limited = ("prlimit", "--fsize=5000", *LOCKSTEP)
    assert "Storage failed" in start("export", program=limited, **flags).ends_with(1)
    assert not flags["output"].exists()
