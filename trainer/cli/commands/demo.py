"""Train, evaluate, export and predict on handwritten digits. Needs no network.

Example:
  lockstep demo
"""

import os
import shlex
import tempfile

from absl.flags import FlagValues

from trainer.cli import define

_MAX_DIGIT_INTENSITY = 16


def define_flags(flags: FlagValues) -> None:
    define.string(
        flags, "model_dir", "The folder for all that it writes. By default a new temporary one."
    )


def run(flags: FlagValues) -> int:
    from trainer.cli.main import main

    folder = flags.model_dir or tempfile.mkdtemp(prefix="lockstep-demo-")
    digits = os.path.join(folder, "digits")
    _write_digits(digits)
    for command in _commands(folder, digits):
        print(f"\n$ lockstep {shlex.join(command)}", flush=True)
        if status := main(command):
            return status
    print(
        "\nWhat to try next:\n"
        f"  Open the report:   {os.path.join(folder, 'report.html')}\n"
        f"  See the curves:    tensorboard --logdir {shlex.quote(folder)}\n"
        "  Your own images:   lockstep train --gin_file=classify_small.gin --data=FOLDER "
        "--model_dir=run\n"
        "  Other tasks:       lockstep recipes"
    )
    return 0


def _commands(model_dir: str, digits: str) -> list[list[str]]:
    export = os.path.join(model_dir, "export")
    sevens = os.path.join(digits, "7")
    predictions = os.path.join(model_dir, "answers.csv")
    return [
        [
            "train",
            "--gin_file=classify_small.gin",
            f"--data={digits}",
            f"--model_dir={model_dir}",
            "--gin_bindings=TRAIN_STEPS=600",
        ],
        ["evaluate", f"--model_dir={model_dir}"],
        ["export", f"--model_dir={model_dir}", f"--output={export}"],
        ["predict", f"--model={export}", f"--input={sevens}", f"--output={predictions}"],
    ]


def _write_digits(folder: str) -> None:
    """Saves scikit-learn's 1,797 UCI digits (Alpaydin and Kaynak), with a folder for each class."""
    import numpy as np
    from PIL import Image
    from sklearn.datasets import load_digits

    from data_io.storage import files

    if os.path.isdir(folder):
        return
    digits = load_digits()
    with files.staged(folder) as scratch:
        for index, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
            class_folder = os.path.join(scratch, str(label))
            os.makedirs(class_folder, exist_ok=True)
            image = Image.fromarray((pixels * 255 / _MAX_DIGIT_INTENSITY).astype(np.uint8))
            image.save(os.path.join(class_folder, f"{index:04d}.png"))
