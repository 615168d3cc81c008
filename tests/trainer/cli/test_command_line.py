"""No flag is dropped, and whatever users' data holds is printed as plain text."""

import importlib
import io
import os
import re
import shlex
import subprocess
import sys

import pytest
from absl import flags

from data_io.base.errors import UserError
from data_io.schema import Field, Schema
from tasks.tables import table_encoder
from tests import samples
from tests.jobs import LOCKSTEP
from tests.layouts import build
from trainer.cli.main import COMMANDS, main

CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]")
ESCAPES = "\x1b[2J\x07\x9b\u202e"


@pytest.mark.parametrize("command", COMMANDS)
def test_a_flag_that_takes_one_value_refuses_a_second(command, lockstep):
    values = flags.FlagValues()
    importlib.import_module(f"trainer.cli.commands.{command}").define_flags(values)
    for name in values:
        if isinstance(values[name], flags.MultiFlag):
            continue
        twice = [f"--{name}=1", f"--{name}=2"]
        if values[name].boolean:
            twice = [f"--{name}", f"--no{name}"]
        assert f"--{name} is given twice" in lockstep(command, *twice, status=2).err


def test_a_flag_may_repeat_its_own_value(table, lockstep):
    assert "300 examples" in lockstep("inspect", f"--data={table}", "--data", str(table)).out


def write_table(path, name, category):
    rows = "".join(f"{category if n % 2 else 'plain'},{n * 0.37:.2f}\n" for n in range(40))
    return samples.write(path, f"{name},y\n{rows}".encode())


def test_a_command_prints_no_control_character_of_the_data(tmp_path, lockstep):
    table = write_table(tmp_path / f"t{ESCAPES}.csv", f"kind{ESCAPES}", f"a{ESCAPES}")
    photos = build(tmp_path / "photos", "ant/1.png bee/2.png", {f"a\r\n\t{ESCAPES}.md": "Hello"})
    for printed in (lockstep("inspect", data=table), lockstep("inspect", data=photos)):
        for text in printed:
            assert r"\x1b[2J\x07\x9b\u202e" in text and not CONTROL.search(text)
    assert not CONTROL.search(lockstep("inspect", data=tmp_path / ESCAPES, status=2).err)


def test_nor_do_notices_and_errors_in_python(tmp_path, capsys):
    samples.opened(write_table(tmp_path / f"t{ESCAPES}.csv", "kind", "a"))
    with pytest.raises(UserError) as refusal:
        samples.opened(tmp_path / ESCAPES)
    for text in (capsys.readouterr().err, str(refusal.value)):
        assert r"\x1b[2J" in text and not CONTROL.search(text)


def test_what_the_outputs_encoding_lacks_is_escaped(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert main(["inspect", f"--data={write_table(tmp_path / 't.csv', 'name', 'Zoë')}"]) == 0
    assert rb"Zo\xeb" in sys.stdout.buffer.getvalue()


def test_paths_and_classes_are_read_alike_under_an_ascii_locale(tmp_path):
    photos = build(tmp_path / "Fotós", "Zoë/1.png bee/2.png")
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [*LOCKSTEP, "inspect", f"--data={photos}"]
    done = subprocess.run(command, env=os.environ | locale, capture_output=True, check=True)
    assert "Zoë (1), bee (1)" in done.stdout.decode()


def test_a_binding_to_paste_is_quoted_for_the_shell():
    schema = Schema({"cost in $US; it's `net`": Field("float64", kind="number")})
    advice = table_encoder.no_such_outputs(schema, ["y"]).message.partition("as in ")[2][:-1]
    binding = """OUTPUTS=["cost in $US; it's `net`"]"""
    assert advice == f"--gin_bindings={shlex.quote(binding)}"


def test_the_version_is_the_projects(lockstep):
    version = lockstep("--version").out.removeprefix("lockstep ").strip()
    assert f'version = "{version}"' in (samples.ROOT / "pyproject.toml").read_text()
