"""An earlier run resumes with the settings that it had, whatever the shipped recipes now say."""

import shutil
import sys

import pytest

from tests import samples
from trainer import UserError
from trainer.cli import config, recipes
from trainer.cli.gin_files import Script

STORED_BATCH_SIZE, RECIPE_BATCH_SIZE = 8, 256


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.chdir(tmp_path)
    yield shutil.copytree(samples.ROOT / "tests/fixtures/v1/arrays/run", tmp_path / "run")
    sys.modules.pop("extra", None)


def settings(run, gin_file, *bindings, **options):
    return config.parse([str(gin_file)], bindings, model_dir=str(run), **options).settings()


def test_the_config_replaces_a_recipe_that_is_named_or_included(run, tmp_path, capsys):
    assert settings(run, "arrays.gin").global_batch_size == STORED_BATCH_SIZE
    assert "config.gin takes their place" in capsys.readouterr().err

    mine = samples.write(tmp_path / "mine.gin", "include 'arrays.gin'\nEVAL_EVERY = 7")
    resumed = settings(run, mine, "EPOCHS = 2")
    assert (resumed.global_batch_size, resumed.eval_every) == (STORED_BATCH_SIZE, 7)
    assert resumed.total_steps(80) == 20


def test_a_run_that_was_trained_from_python_gets_the_shipped_recipes(run):
    (run / "config.gin").unlink()
    assert settings(run, "arrays.gin").global_batch_size == RECIPE_BATCH_SIZE


@pytest.mark.parametrize("recipe", sorted(set(recipes.names()) - {"classify_resnet50.gin"}))
def test_no_recipe_but_imagenets_flips_or_relights(recipe):
    bindings = Script.from_file(recipes.locate(recipe)).bindings
    can_change_a_label = ("flip_horizontal", "flip_vertical", "lighting")
    assert not any(one.value for one in bindings if one.argument in can_change_a_label)


def test_a_run_that_began_with_flips_keeps_them_unless_the_user_sets_them(tmp_path):
    run = shutil.copytree(samples.ROOT / "tests/fixtures/run-v3/classify_small/run", tmp_path / "r")
    mine = samples.write(tmp_path / "mine.gin", "include 'classify_small.gin'")

    def augmentation(model_dir, *bindings):
        task = config.parse([str(mine)], bindings, model_dir=str(model_dir)).task()
        return task.flip_horizontal, task.flip_vertical, task.lighting

    assert augmentation(run) == (True, False, 0.3)
    assert augmentation(run, "ImageClassification.flip_horizontal = False") == (False, False, 0.3)
    assert augmentation(tmp_path / "new") == (False, False, 0)


def name_a_module_in(run):
    stored = run / "config.gin"
    samples.write(run / "extra.py", "")
    stored.write_text(f"# Python path: {run}\nimport extra\n{stored.read_text()}")


def test_code_that_only_the_config_names_needs_trust(run, lockstep):
    name_a_module_in(run)
    assert "pass --trust" in lockstep("train", gin_file="arrays.gin", model_dir=run, status=2).err
    with pytest.raises(UserError, match="would import extra"):
        settings(run, "arrays.gin")
    assert "extra" not in sys.modules and str(run) not in sys.path
    settings(run, "arrays.gin", is_trusted=True)
    assert "extra" in sys.modules


def test_a_module_that_the_user_names_too_comes_from_the_users_folder(run, tmp_path):
    name_a_module_in(run)
    module = samples.write(tmp_path / "code" / "extra.py", "")
    settings(run, samples.write(tmp_path / "code" / "mine.gin", "import extra"))
    assert sys.modules["extra"].__file__ == str(module)
    assert str(run) not in sys.path
