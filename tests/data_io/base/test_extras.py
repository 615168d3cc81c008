"""Advice on installing names only packages that exist, for the Python that is running."""

import re
import shlex
import sys

import pytest

from data_io.base import extras
from data_io.base.errors import UserError
from tests.samples import ROOT
from trainer.jobs.export import runtimes


@pytest.mark.parametrize("extra", extras.REQUIREMENTS)
def test_the_advised_packages_are_those_of_the_extra(extra):
    line = re.search(rf'(?ms)^{extra} = .*?(,\n|")\]', (ROOT / "pyproject.toml").read_text())[0]
    declared = [x.partition(";")[0] for x in re.findall(r'"([^"]+)"', line)]
    assert extras.REQUIREMENTS[extra] == declared


def test_a_missing_runtime_is_advised_by_a_command_that_a_shell_can_run(monkeypatch):
    monkeypatch.setattr(runtimes.TFLite, "modules", ("not_installed",))
    monkeypatch.setattr(sys, "executable", "/my env/bin/python")
    with pytest.raises(UserError) as raised:
        runtimes.TFLite().require_installed()
    command = shlex.split(str(raised.value).partition("Run: ")[2])
    assert "/my env/bin/python" in command
    assert command[-1] == "ai-edge-litert>=2.1"


def test_nothing_advises_installing_lockstep_by_name():
    folders = [ROOT / name for name in ("docs", "trainer", "tasks", "data_io")]
    paths = [x for folder in folders for x in folder.rglob("*") if x.suffix in (".md", ".py")]
    for path in [ROOT / "README.md", *paths]:
        assert not re.search(r"pip install ['\"]?(lockstep|\.\[)", path.read_text()), path
