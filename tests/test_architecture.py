"""The layers, and what each may know."""

import ast
import re

import pytest

from tests.samples import ROOT

# From the top down. A module imports only from its own level and those below.
LAYERS = {
    "trainer": [
        "__init__ __main__ cli testing",
        "jobs",
        "reporting",
        "engine",
        "store",
        "model",
        "cluster",
        "errors internals metric_values monitor rules settings",
    ],
    "tasks": [
        "__init__ adapters arrays classification detection garden segmentation",
        "tables",
        "alarms models outputs sizing suspects transforms",
        "adapter",
        "base",
        "protocols",
        "confusion",
        "exhibits internals objectives weights",
    ],
    "data_io": [
        "__init__ dataset discover unlabelled unlabelled_rows",
        "inspection",
        "packing tabular",
        "formats",
        "pipeline",
        "sources",
        "images order permutation user_datasets",
        "storage",
        "hints schema",
        "base",
    ],
}
TASK_WORDS = re.compile(
    r"(?<![a-z</])(box|boxes|head|anchors?|confusion|per_class|image_size)\b", re.I
)
TENSORFLOWS = re.compile(
    "(no|distorted)_bounding_box(es)?"
)  # In the name of one of its random ops.


def modules(package):
    return {path: ast.parse(path.read_text()) for path in (ROOT / package).rglob("*.py")}


def imported(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imports_of(package):
    return [name for tree in modules(package).values() for name in imported(tree)]


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [("data_io", {"tasks", "trainer", "keras", "tf_keras", "gin"}), ("tasks", {"trainer"})],
)
def test_imports_run_one_way(package, forbidden):
    assert not {name.split(".")[0] for name in imports_of(package)} & forbidden


def upward_imports(package, part, tree):
    depth = {name: nth for nth, level in enumerate(LAYERS[package]) for name in level.split()}
    own = (name for name in imported(tree) if name.startswith(f"{package}."))
    return [name for name in own if depth[name.split(".")[1]] < depth[part]]


@pytest.mark.parametrize("package", LAYERS)
def test_each_part_of_a_package_imports_only_those_below_it(package):
    for path, tree in modules(package).items():
        part = path.relative_to(ROOT / package).parts[0].removesuffix(".py")
        assert upward_imports(package, part, tree) == [], path


def task_words(tree):
    """In names and in text, other than docstrings."""
    docstrings = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        for field in ("id", "attr", "name", "arg", "value"):
            if isinstance(text := getattr(node, field, None), str) and id(node) not in docstrings:
                yield from TASK_WORDS.findall(TENSORFLOWS.sub("", text).replace("_boxes", " boxes"))


def test_trainer_knows_no_concrete_task():
    known = {name.split(".")[1] for name in imports_of("trainer") if name.startswith("tasks.")}
    assert known == {"adapter", "base", "exhibits", "objectives", "protocols"}
    for path, tree in modules("trainer").items():
        assert list(task_words(tree)) == [], path


def private_uses(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and re.fullmatch(r"_[^_].*|__internal__", node.attr):
            is_own = isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")
            if not is_own and node.attr not in ("_replace", "_exit"):  # Public in all but name.
                yield node.attr
    yield from (name for name in imported(tree) if name.startswith("tensorflow.python"))


@pytest.mark.parametrize("package", LAYERS)
def test_other_libraries_private_names_stay_in_one_module(package):
    for path, tree in modules(package).items():
        assert "internals" in (path.stem, path.parent.name) or list(private_uses(tree)) == [], path


def test_these_checks_can_fail():
    assert list(task_words(ast.parse('"""A box."""\nrow["boxes"], task.image_size'))) != []
    assert list(task_words(ast.parse('name.startswith("head")'))) == ["head"]
    assert upward_imports("trainer", "store", ast.parse("from trainer.engine import loop")) != []
    assert list(private_uses(ast.parse("model._flatten_layers()"))) == ["_flatten_layers"]
