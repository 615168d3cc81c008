"""The README's commands, as written but for the length of training."""

import re
import shlex
import shutil

import pytest

from tests import samples

SHORT = ["--gin_bindings=TRAIN_STEPS=2", "--gin_bindings=GLOBAL_BATCH_SIZE=2"]


def test_the_readmes_commands_make_what_it_promises(
    shapes, arrays, voc, tmp_path, monkeypatch, lockstep
):
    folders = {"photos": shapes / "train", "arrays": arrays, "voc": voc}
    for name, folder in folders.items():
        shutil.copytree(folder, tmp_path / name)
    samples.write_images(tmp_path / "new_photos", "a.jpg", "b.jpg")
    samples.orders(50).rename(columns={"y1": "price"}).to_csv(tmp_path / "sales.csv")
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```sh\n(.*?)```", (samples.ROOT / "README.md").read_text(), re.DOTALL)
    for line in "".join(blocks).replace("\\\n", "").splitlines():
        program, *arguments = shlex.split(line)
        assert program == "lockstep"
        lockstep(*arguments, *SHORT * ("train" in arguments))
    assert len(list(tmp_path.glob("*run/report.html"))) == 4
    assert len((tmp_path / "answers.csv").read_text().splitlines()) == 3
    assert len(list((tmp_path / "drawn").iterdir())) == 2


@pytest.mark.long
def test_the_demo_learns_the_digits_and_says_what_to_try_next(tmp_path, lockstep):
    assert "What to try next" in lockstep("demo", model_dir=tmp_path).out
    assert samples.logged(tmp_path, "validation")[-1]["accuracy"] > 0.95
