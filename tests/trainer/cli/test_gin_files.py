"""Gin files as users lay them out."""

import pytest

from tests import samples
from tests.samples import write
from trainer import UserError
from trainer.cli import config


def settings(path, *bindings):
    return config.parse([str(path)], bindings).settings()


@pytest.mark.parametrize("name", ["mine.gin", "my_config.gin", "config.gin"])
@pytest.mark.parametrize("included", [False, True])
def test_epochs_and_mistyped_macros_count_in_any_file(tmp_path, name, included):
    def made(line):
        path = write(tmp_path / name, f"include 'arrays.gin'\n{line}\n")
        return write(tmp_path / "top.gin", f"include '{name}'") if included else path

    assert settings(made("EPOCHS = 2")).total_steps(2560) == 20
    with pytest.raises(UserError, match=f"{name}, line 2: .* EPOCS. Did you mean 'EPOCHS'"):
        settings(made("EPOCS = 2"))


def test_the_length_that_is_set_last_wins(tmp_path):
    steps = write(tmp_path / "steps.gin", "include 'arrays.gin'\nTRAIN_STEPS = 7")
    epochs = write(tmp_path / "epochs.gin", "include 'arrays.gin'\nEPOCHS = 2")
    assert settings(steps, "EPOCHS = 1").total_steps(2560) == 10
    assert settings(epochs, "TRAIN_STEPS = 3").total_steps(2560) == 3


def test_a_users_own_base_gin_is_the_one_that_is_included(tmp_path):
    write(tmp_path / "base.gin", "SEED = 7\nLEARNING_RATE = 0.05")
    found = settings(write(tmp_path / "run.gin", "include 'arrays.gin'\ninclude 'base.gin'"))
    assert (found.seed, found.optimization.learning_rate, found.global_batch_size) == (7, 0.05, 256)


def test_a_file_may_extend_the_recipe_whose_name_it_has_but_not_itself(tmp_path):
    assert (
        settings(write(tmp_path / "arrays.gin", "include 'arrays.gin'\nSEED = 1")).train_steps
        == "auto"
    )
    with pytest.raises(UserError, match="includes itself"):
        settings(write(tmp_path / "loop.gin", "include 'loop.gin'"))


def test_text_that_looks_like_gin_is_not_taken_for_it(tmp_path):
    text = 'include "arrays.gin"\nArrays.sample_weight = """50%OFF\nEPOCHS = 1\nimport x"""'
    assert settings(write(tmp_path / "run.gin", text)).train_steps == "auto"


def test_a_mistake_in_an_included_file_is_named_with_its_line(tmp_path):
    write(tmp_path / "inner.gin", "SEED = 1\nSettings:\n  patiense = 3\n")
    with pytest.raises(UserError, match=r"inner.gin, line 3: .* Did you mean 'patience'"):
        settings(write(tmp_path / "run.gin", "include 'inner.gin'"))


def test_a_binding_that_nothing_reads_is_mentioned_and_a_runs_config_can_be_used_again(
    shapes, tmp_path, lockstep
):
    unread = {"typo/small_net.width": 2, "resnet.depth": 18}
    used = {"ImageClassification.image_size": 16, "TRAIN_STEPS": 1, "small_net.width": 2}
    flags = {"data": shapes, "model_dir": tmp_path / "run"}
    printed = lockstep("train", gin_file="classify_small.gin", bindings=unread | used, **flags).err
    mentioned = [line for line in printed.splitlines() if "nothing has read" in line]
    assert len(mentioned) == 2
    assert all(name in line for name, line in zip(unread, mentioned, strict=True))
    again = lockstep("train", gin_file=tmp_path / "run/config.gin", **flags).err
    assert "nothing has read" not in again
    assert list(samples.losses(tmp_path / "run")) == [1]
