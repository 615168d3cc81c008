import ast

import pytest

from tests.samples import ROOT


def imports_of(package):
    for path in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [("data_io", {"tasks", "trainer", "keras", "tf_keras", "gin"}), ("tasks", {"trainer"})],
)
def test_imports_run_one_way(package, forbidden):
    assert not {name.split(".")[0] for name in imports_of(package)} & forbidden


def test_trainer_knows_no_concrete_task():
    known = {name.split(".")[1] for name in imports_of("trainer") if name.startswith("tasks.")}
    assert known == {"base", "exhibits"}
