"""Train, evaluate, export and predict on handwritten digits. Needs no network.

Example:
  lockstep demo
"""

import os
import shlex
import tempfile

from trainer.cli.commands import shared


def define_flags(values: shared.Values) -> None:
    shared.text(values, "model_dir", "Where to keep it all. By default, a new temporary folder.")


def run(values: shared.Values) -> int:
    from trainer.cli.main import main

    folder = values.model_dir or tempfile.mkdtemp(prefix="lockstep-demo-")
    digits, model, answers = (
        os.path.join(folder, name) for name in ("digits", "export", "answers.csv")
    )
    _write_digits(digits)
    bindings = ["TRAIN_STEPS=600", "ImageClassification.flip_horizontal=False"]
    commands = [
        ["train", "--gin_file=classify_small.gin", f"--data={digits}", f"--model_dir={folder}"]
        + [f"--gin_bindings={binding}" for binding in bindings],
        ["evaluate", f"--model_dir={folder}"],
        ["export", f"--model_dir={folder}", f"--output={model}"],
        [
            "predict",
            f"--model={model}",
            f"--input={os.path.join(digits, '7')}",
            f"--output={answers}",
        ],
    ]
    for command in commands:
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


def _write_digits(folder: str) -> None:
    """The 1,797 UCI digits (Alpaydin and Kaynak) that scikit-learn ships, a folder a class."""
    import numpy as np
    from PIL import Image
    from sklearn.datasets import load_digits

    from data_io.storage import files

    if os.path.isdir(folder):
        return
    digits = load_digits()
    with files.staged(folder) as scratch:
        for nth, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
            os.makedirs(place := os.path.join(scratch, str(label)), exist_ok=True)
            image = Image.fromarray((pixels * 255 / 16).astype(np.uint8))
            image.save(os.path.join(place, f"{nth:04d}.png"))
