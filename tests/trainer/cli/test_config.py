"""The recipes, the help, and the one message that each mistake in a config gets."""

import subprocess
import sys

import numpy as np
import pytest

from tests import samples
from trainer.cli import config, recipes
from trainer.cli.main import COMMANDS

MACROS = {
    "TRAIN_STEPS": ("train_steps", 7),
    "GLOBAL_BATCH_SIZE": ("global_batch_size", 6),
    "MICROBATCH_SIZE": ("microbatch_size", "auto"),
    "SEED": ("seed", 5),
    "STEPS_PER_LOOP": ("steps_per_loop", 4),
    "CHECKPOINT_EVERY": ("checkpoint_every", 3),
    "EVAL_EVERY": ("eval_every", 2),
}


@pytest.mark.parametrize("recipe", recipes.names())
def test_every_recipe_honours_the_macros(recipe):
    bindings = [f"{macro}={value!r}" for macro, (_, value) in MACROS.items()]
    own = {"arrays.gin": [], "garden.gin": ["EXPERIMENT='resnet_imagenet'"]}
    own |= {"finetune_text.gin": [], "language_model.gin": []}
    parsed = config.parse(
        [recipe], [*bindings, "LEARNING_RATE=0.5", *own.get(recipe, ["IMAGE_SIZE=64"])]
    )
    settings = parsed.settings()
    assert all(getattr(settings, name) == value for name, value in MACROS.values())
    assert (settings.optimization.learning_rate, settings.total_steps(10**6)) == (0.5, 7)
    assert recipe in own or parsed.task().image_size == 64


def test_epochs_replace_a_recipes_steps():
    assert config.parse(["classify_small.gin"], ["EPOCHS=2.5"]).settings().total_steps(100) == 8


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"data": "/no/such/folder"}, "does not exist"),
        ({"gin_file": "array.gin"}, "Did you mean 'arrays.gin'?"),
        (
            {"gin_bindings": "TRAIN_STEP=5"},
            "Nothing uses the macro TRAIN_STEP. Did you mean 'TRAIN_STEPS'?",
        ),
        ({"gin_bindings": "Setings.seed=5"}, "Did you mean 'Settings'?"),
        ({"gin_bindings": "Settings.patiense=5"}, "Did you mean 'patience'?"),
        ({"gin_bindings": "Arrays.network=@mpl"}, "Did you mean 'mlp'?"),
        ({"gin_bindings": "Settings.seed=%SEDE"}, "%SEDE has no value"),
        ({"gin_bindings": "Optimization.optimizer=sgd"}, "with quotes around text"),
        ({"gin_bindings": "INPUTS=['x1'"}, "cannot parse"),
        ({"gin_bindings": "Optimization.optimizer='adam'"}, "Use one of: sgd, adamw"),
        ({"gin_bindings": "TRAIN_STEPS=1e3"}, "Use a whole number"),
        ({"gin_bindings": "GLOBAL_BATCH_SIZE=33", "cpu_replicas": 2}, "such as 34"),
        ({"gin_bindings": "MICROBATCH_SIZE=48"}, "Use one of: 1, 2, 4"),
        ({"gin_bindings": "INPUTS=['x3']"}, "no field 'x3'. It has: x1, x2, y1, y2"),
        ({"gin_bindings": "OUTPUTS={'y1': 'classification'}"}, "a class must be a whole number"),
        ({"gin_bindings": "OUTPUTS={'y2': 'binary'}"}, "must be 0 or 1"),
        ({"gin_bindings": "OUTPUTS={'y2': 'clasification'}"}, "Use one of: regression"),
        ({"gin_file": "detect.gin"}, "has no boxes"),
        ({"gin_file": "classify_small.gin"}, "which field is the label"),
        ({"model_dirr": "x"}, "Did you mean 'model_dir'?"),
        ({"data_service": "127.0.0.1:1"}, "No tf.data service answers"),
    ],
)
def test_a_mistake_gets_one_message_before_training_starts(
    arrays, tmp_path, lockstep, flags, message
):
    line = {"gin_file": "arrays.gin", "data": arrays, "model_dir": tmp_path} | flags
    last = lockstep("train", status=2, **line).err.splitlines()[-1]
    assert last.startswith("lockstep: ")
    assert message in last
    assert not (tmp_path / "run.json").exists()


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("x2", np.nan, "x2.npy, row 17 holds NaN or infinity"),
        ("y1", np.inf, "y1.npy, row 17 holds NaN or infinity"),
        ("y2", 1.5, "y2.npy, row 17: 'y2' is 1.5"),
        ("y2", -1, "y2.npy, row 17: 'y2' is -1"),
        ("y2", None, "y2.npy has 17 rows, but"),
    ],
)
def test_a_bad_array_is_named_with_its_row(tmp_path, lockstep, name, value, message):
    data = samples.planted(50)
    data[name] = data[name].astype(float)[: 17 if value is None else None]
    data[name][17:18] = value
    line = samples.tiny_run(
        "arrays.gin", samples.save_arrays(tmp_path / "a", data), tmp_path / "run"
    )
    assert message in lockstep("train", status=2, **line).err


def test_a_validation_label_beyond_the_training_classes_is_refused(arrays, tmp_path, lockstep):
    data = samples.planted(9)
    data["y2"][4] = 3
    line = samples.tiny_run("arrays.gin", arrays, tmp_path / "run")
    message = lockstep(
        "train", eval_data=samples.save_arrays(tmp_path / "v", data), status=2, **line
    ).err
    assert "row 4: 'y2' is 3, but a class must be a whole number from 0 to 2" in message


def test_an_empty_folder_is_neither_data_nor_a_run(tmp_path, lockstep):
    assert "holds no images" in lockstep("inspect", data=tmp_path, status=2).err
    assert (
        "no checkpoint"
        in lockstep("export", model_dir=tmp_path, output=tmp_path / "e", status=2).err
    )
    assert not (tmp_path / "e").exists()


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example_and_only_the_commands_own_flags(lockstep, command):
    text = lockstep(command, "--help").out
    assert f"  lockstep {command}" in text
    takes_hardware = command in ("train", "evaluate", "predict", "diagnose", "branch")
    assert ("  --cpu_replicas" in text) == takes_hardware


def test_help_does_not_import_tensorflow():
    script = (
        "import sys, trainer.cli.main as m; m.main(['--help']); m.main(['recipes']); "
        "sys.exit('tensorflow' in sys.modules)"
    )
    subprocess.run(
        [sys.executable, "-c", script], check=True, cwd=samples.ROOT, capture_output=True
    )


def test_including_a_recipe_logs_no_error(tmp_path, caplog):
    (tmp_path / "mine.gin").write_text("include 'arrays.gin'\nSEED = 7\n")
    settings = config.parse([str(tmp_path / "mine.gin")], []).settings()
    assert (settings.seed, settings.global_batch_size, caplog.messages) == (7, 256, [])
