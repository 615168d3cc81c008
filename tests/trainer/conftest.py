import shutil

import pytest

from tests import samples
from tests.samples import tiny_run
from trainer.cli.main import main
from trainer.reporting.log import ChiefLog


@pytest.fixture
def at_step(monkeypatch):
    """Does something once, as the loop that ends at a step is logged."""
    actions, log = {}, ChiefLog.train

    def train(self, step, *rest):
        speed = log(self, step, *rest)
        actions.pop(step, lambda: None)()
        return speed

    monkeypatch.setattr(ChiefLog, "train", train)
    return actions.__setitem__


@pytest.fixture(scope="session")
def finished(arrays, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    assert main(samples.command_line("train", **tiny_run("arrays.gin", arrays, folder))) == 0
    return folder


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


@pytest.fixture(scope="session")
def classifier(shapes, tmp_path_factory):
    """A folder with a finished `run` and its `export`."""
    folder = tmp_path_factory.mktemp("classifier")
    run = tiny_run("classify_small.gin", shapes, folder / "run", TRAIN_STEPS=2)
    assert main(samples.command_line("train", **run)) == 0
    assert main(["export", f"--model_dir={folder / 'run'}", f"--output={folder / 'export'}"]) == 0
    return folder
