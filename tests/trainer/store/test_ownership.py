"""A command replaces only what Lockstep wrote, and refuses before it does any work."""

import json
import shutil

import pytest
import tensorflow as tf

import trainer
from tests import samples
from tests.samples import contents, tiny_run, write
from trainer.jobs.diagnose import diagnosis


@pytest.fixture
def forget(monkeypatch, tmp_path_factory):
    """Makes earlier outputs like those of a release that noted nothing about them."""
    return lambda: monkeypatch.setenv("LOCKSTEP_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def refused(lockstep, tmp_path):
    def run(*arguments, **flags):
        before = contents(tmp_path)
        message = lockstep(*arguments, status=2, **flags).err
        assert contents(tmp_path) == before
        return message

    return run


def test_an_export_through_a_link_replaces_an_earlier_one_and_nothing_beside_it(
    finished, tmp_path, lockstep
):
    export = shutil.copytree(samples.ROOT / "tests/fixtures/v1/arrays/export", tmp_path / "export")
    for name in ("notes.txt", "assets/photo.jpg", "variables/mine.npy", "assets.extra/card.md"):
        write(export / name, name)
    shutil.copytree(finished, export / "run")
    (tmp_path / "link").symlink_to(export)
    before = contents(export)
    lockstep("export", model_dir=export / "run", output=tmp_path / "link")
    after = contents(export)
    assert after.keys() == before.keys()
    assert {path.name for path in before if before[path] != after[path]} == {
        *("saved_model.pb", "fingerprint.pb", "lockstep.json"),
        *("variables.index", "variables.data-00000-of-00001"),
    }
    assert (tmp_path / "link").is_symlink()
    assert tf.saved_model.load(str(export)).signatures


def test_an_exports_assets_go_with_it_and_never_replace_the_users(tmp_path):
    def export_with(asset):
        task = samples.Regress()
        task.words = tf.saved_model.Asset(str(write(tmp_path / asset, "the task's")))
        trainer.export(task, tmp_path / "run", tmp_path / "export")
        return {path.name: path.read_text() for path in (tmp_path / "export/assets").iterdir()}

    settings = trainer.Settings(train_steps=1, global_batch_size=2)
    trainer.train(samples.Regress(), samples.line_data(), tmp_path / "run", settings)
    (tmp_path / "export").mkdir()
    export_with("first.txt")
    write(tmp_path / "export/assets/mine.txt", "mine")
    assert export_with("second.txt") == {"second.txt": "the task's", "mine.txt": "mine"}
    before = contents(tmp_path / "export")
    with pytest.raises(trainer.UserError, match="would replace your file"):
        export_with("mine.txt")
    assert contents(tmp_path / "export") == before


def test_an_export_to_a_full_disk_leaves_the_earlier_one(
    classifier, tmp_path, lockstep, monkeypatch
):
    def fail(*_, **__):
        raise tf.errors.ResourceExhaustedError(None, None, "variables; No space left on device")

    export = shutil.copytree(classifier / "export", tmp_path / "export")
    before = contents(tmp_path)
    monkeypatch.setattr(tf.saved_model, "save", fail)
    assert (
        "Make room" in lockstep("export", model_dir=classifier / "run", output=export, status=1).err
    )
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "name",
    [
        *("config.gin", "report.html", "run.json", "metrics.jsonl", "trained_on.npz", ".lock"),
        *("checkpoints/ckpt-7.data-00000-of-00001", "checkpoints/checkpoint", "checkpoints"),
    ],
)
def test_training_in_a_folder_with_a_foreign_file_of_its_names_is_refused(
    arrays, tmp_path, refused, name
):
    path = write(tmp_path / name, '{"version": 1}')
    assert f"{path} " in refused("train", **tiny_run("arrays.gin", arrays, tmp_path))


@pytest.mark.long
def test_a_run_lives_among_its_arrays_other_files_and_empty_ones(arrays, tmp_path, lockstep):
    data = shutil.copytree(arrays, tmp_path / "data")
    for name in ("run/notes.txt", "run/.partial-thoughts", "run/checkpoints/best.h5"):
        write(data / name, name)
    before = contents(data)
    for name in ("config.gin", "report.html", "run.json", "metrics.jsonl"):
        write(data / "run" / name, "")
    lockstep("train", **tiny_run("arrays.gin", data, data / "run", TRAIN_STEPS=2))
    lockstep("export", model_dir=data / "run", output=data / "export")
    again = tiny_run("arrays.gin", data, data / "run", TRAIN_STEPS=4)
    assert "Resuming after step 2" in lockstep("train", **again).err
    assert before.items() <= contents(data).items()


def test_a_runs_config_that_was_edited_and_given_to_it_is_kept(copy, arrays, lockstep):
    edited = (copy / "config.gin").read_text() + "TRAIN_STEPS = 14  # My note.\n"
    lockstep("train", gin_file=write(copy / "config.gin", edited), data=arrays, model_dir=copy)
    assert (copy / "config.gin.1.replaced").read_text() == edited


def test_a_run_whose_checkpoints_were_deleted_keeps_its_log(
    copy, arrays, tmp_path, lockstep, refused
):
    shutil.rmtree(copy / "checkpoints")
    log, other = (copy / "metrics.jsonl").read_text(), tmp_path / "other"
    samples.save_arrays(other, samples.planted(50))
    assert "different run" in refused("train", **tiny_run("arrays.gin", other, copy))
    lockstep("train", **tiny_run("arrays.gin", arrays, copy, TRAIN_STEPS=2))
    assert (copy / "earlier/1/metrics.jsonl").read_text() == log
    assert list(samples.losses(copy)) == [2]


@pytest.mark.parametrize(
    "labels",
    ["id,label\r\na.jpg,blue\r\n", "id,label,score\na.jpg,blue,1.0\n", "path,label\na.jpg,blue\n"],
)
def test_predictions_never_replace_the_ground_truth(classifier, shapes, tmp_path, refused, labels):
    path = write(tmp_path / "labels.csv", labels)
    message = refused("predict", model=classifier / "export", input=shapes, output=path)
    assert "is not as Lockstep wrote it" in message


@pytest.mark.parametrize("name", ["answers.csv", "answers.jsonl"])
def test_predictions_replace_earlier_ones_unless_those_were_edited_or_are_the_input(
    classifier, shapes, tmp_path, lockstep, refused, forget, name
):
    flags = {"model": classifier / "export", "input": shapes, "output": write(tmp_path / name, "")}
    lockstep("predict", **flags)
    lockstep("predict", **flags, probabilities=True)
    forget()
    lockstep("predict", **flags)
    assert sorted(path.name for path in tmp_path.iterdir()) == [name, f"{name}.1.replaced"]
    assert "probabilities" in (tmp_path / f"{name}.1.replaced").read_text()
    (tmp_path / f"link{name}").symlink_to(name)
    assert "would replace the input" in refused(
        "predict", **flags | {"input": tmp_path / f"link{name}"}
    )
    write(flags["output"], flags["output"].read_bytes().replace(b"blue", b"navy"))
    assert "is not as Lockstep wrote it" in refused("predict", **flags)


def test_an_output_that_is_a_folder_is_refused(classifier, shapes, tmp_path, refused):
    (folder := tmp_path / "out.csv").mkdir()
    assert "is a folder" in refused(
        "predict", model=classifier / "export", input=shapes, output=folder
    )
    assert "is a folder" in refused("inspect", data=shapes, contact_sheet=folder)


def test_a_diagnosis_replaces_only_an_earlier_one_that_it_does_not_read(
    arrays, tmp_path, lockstep, refused, forget, monkeypatch
):
    mine, advice = write(tmp_path / "mine.gin", "include 'arrays.gin'"), tmp_path / "advice.gin"
    assert "would replace the input" in refused(
        "diagnose", gin_file=mine, data=arrays, write_gin=mine
    )
    flags = {"gin_file": "arrays.gin", "data": arrays, "json": True}
    assert "is not as Lockstep" in refused("diagnose", write_gin=mine, **flags)
    found = {"advice": [{"binding": "STEPS_PER_LOOP = 9", "gain": 2, "same_results": True}]}
    monkeypatch.setattr(diagnosis, "diagnose", lambda *_: found)
    lockstep("diagnose", write_gin=advice, **flags)
    forget()
    lockstep("diagnose", write_gin=advice, **flags)
    write(mine, f"include '{advice}'")
    assert "would replace the input" in refused("diagnose", gin_file=mine, write_gin=advice)


def test_a_contact_sheet_replaces_an_earlier_one_and_no_photo(
    shapes, tmp_path, lockstep, refused, forget
):
    photo = write(tmp_path / "photo.png", samples.encode(samples.picture(size=(164, 178)), "PNG"))
    assert "is not as Lockstep" in refused("inspect", data=shapes, contact_sheet=photo)
    for _ in range(2):
        forget()
        assert "Wrote" in lockstep("inspect", data=shapes, contact_sheet=tmp_path / "sheet.png").err


@pytest.mark.long
def test_a_report_is_never_replaced_by_a_poorer_one(shapes, tmp_path, lockstep, refused):
    data, page = shutil.copytree(shapes, tmp_path / "data"), tmp_path / "run/report.html"
    lockstep("train", **tiny_run("classify_small.gin", data, tmp_path / "run", TRAIN_STEPS=2))
    lockstep("report", model_dir=page.parent)
    full, moved = page.read_text(), data.rename(tmp_path / "moved")
    assert "most likely to be mislabelled" in full
    assert "could not be made anew" in lockstep("report", model_dir=page.parent).err
    assert page.read_text() == full
    write(page, full.replace("step 2", "step 1"))
    assert "left as it was" in refused("report", model_dir=page.parent)
    lockstep("report", model_dir=page.parent, data=moved)
    assert page.read_text() == full


def test_packing_never_clears_its_own_input(shapes, tmp_path, lockstep, refused):
    lockstep("pack", input=shapes, output=tmp_path)
    write(tmp_path / "PACKING-UNFINISHED", "")
    assert "within" in refused("pack", input=tmp_path / "train-*", output=tmp_path)
    mine = write(tmp_path / "mine-00000.npz", "mine")
    lockstep("pack", input=shapes, output=tmp_path)
    assert mine.exists()
    assert json.loads((tmp_path / "manifest.json").read_text())["splits"]["train"]["examples"] == 45
