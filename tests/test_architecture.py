"""The layout of the source: which part may import which, and what each may know."""

import ast
import graphlib
import re

import pytest

from data_io.sources.source import Source
from tasks import Task
from tests.samples import ROOT

PACKAGES = ("trainer", "tasks", "data_io")
# For each folder, its parts from the top down. A part imports only its own level and those below.
LAYERS = {
    "trainer": [
        "__init__ __main__ cli testing",
        "jobs",
        "reporting",
        "engine",
        "store",
        "model",
        "cluster",
        "errors internals metric_values monitor rules settings validation_sets",
    ],
    "trainer.jobs": [
        "rewind",
        "check diagnose",
        "train predict",
        "export inspection",
        "evaluate",
        "setup",
        "__init__",
    ],
    "tasks": [
        "__init__ hub",
        "adapters arrays classification detection garden segmentation",
        "tables",
        "confusion models outputs serving sizing suspects transforms",
        "adapter",
        "base",
        "protocols",
        "exhibits internals objectives recipes weights",
    ],
    "data_io": [
        "__init__ dataset discover unlabelled unlabelled_rows",
        "inspection sequences",
        "packing tabular",
        "formats",
        "pipeline splitting",
        "host_requests",
        "sources",
        "delimited images input_batches order permutation user_datasets virtual_batches",
        "storage",
        "hints schema",
        "base",
    ],
}
MOST_MODULES_IN_A_FOLDER = 16
# Words of particular tasks, which the trainer and the base class have no business with.
TASK_WORDS = re.compile(
    r"(?<![a-z</])(box|boxes|head|anchors?|confusion|per_class|image_size|probabilities)\b",
    re.I,
)
ALLOWED_TASK_WORDS = {
    "trainer.cli.commands.predict": {"probabilities"},  # A flag, which it only passes on.
    "trainer.model.synthetic_inputs": {"probabilities"},  # A range's name, which runs have stored.
}
TENSORFLOWS_CROP_OP = re.compile("(no|distorted)_bounding_box(es)?")


def name_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts)


MODULES = {
    name_of(path): ast.parse(path.read_text())
    for package in PACKAGES
    for path in (ROOT / package).rglob("*.py")
}


def modules_in(folder):
    return {name: tree for name, tree in MODULES.items() if name.startswith(f"{folder}.")}


def imported(tree):
    """Also within functions, and for type checking."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imports_of(folder):
    return [name for tree in modules_in(folder).values() for name in imported(tree)]


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [("data_io", {"tasks", "trainer", "keras", "tf_keras", "gin"}), ("tasks", {"trainer"})],
)
def test_imports_run_one_way(package, forbidden):
    assert not {name.split(".")[0] for name in imports_of(package)} & forbidden


def upward_imports(folder, module, tree):
    def level(name):
        part = name.removeprefix(f"{folder}.").split(".")[0]
        (index,) = [i for i, parts in enumerate(LAYERS[folder]) if part in parts.split()]
        return index

    within_folder = [name for name in imported(tree) if name.startswith(f"{folder}.")]
    return [name for name in within_folder if level(name) < level(module)]


@pytest.mark.parametrize("folder", LAYERS)
def test_each_part_of_a_folder_imports_only_those_below_it(folder):
    for module, tree in modules_in(folder).items():
        assert upward_imports(folder, module, tree) == [], module


def require_no_cycle(modules):
    def module_of(name):
        parent = name.rpartition(".")[0]
        candidates = (name, f"{name}.__init__", parent, f"{parent}.__init__")
        return next((candidate for candidate in candidates if candidate in modules), None)

    graph = {name: set(map(module_of, imported(tree))) - {name} for name, tree in modules.items()}
    graphlib.TopologicalSorter(graph).prepare()


def test_no_modules_import_each_other():
    require_no_cycle(MODULES)


def test_no_folder_is_crowded():
    for package in PACKAGES:
        for initializer in (ROOT / package).rglob("__init__.py"):
            modules = [path for path in initializer.parent.glob("*.py") if path != initializer]
            assert len(modules) <= MOST_MODULES_IN_A_FOLDER, initializer.parent


@pytest.mark.parametrize("package", PACKAGES)
def test_the_folders_of_the_tests_mirror_those_of_the_source(package):
    for test in (ROOT / "tests" / package).rglob("test_*.py"):
        assert (ROOT / test.parent.relative_to(ROOT / "tests") / "__init__.py").exists(), test


@pytest.mark.parametrize(("base_class", "most"), [(Task, 22), (Source, 16)])
def test_a_base_class_has_few_members(base_class, most):
    members = {*vars(base_class), *base_class.__annotations__}
    assert len([name for name in members if not name.startswith("_")]) <= most


def words_in(tree):
    """Names and strings, other than docstrings."""
    docstrings = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        for field in ("id", "attr", "name", "arg", "value"):
            text = getattr(node, field, None)
            if isinstance(text, str) and id(node) not in docstrings:
                yield text


def task_words(tree):
    texts = (
        TENSORFLOWS_CROP_OP.sub("", text).replace("_boxes", " boxes") for text in words_in(tree)
    )
    return [word for text in texts for word in TASK_WORDS.findall(text)]


def test_neither_the_trainer_nor_the_base_class_knows_a_concrete_task():
    known = {name.split(".")[1] for name in imports_of("trainer") if name.startswith("tasks.")}
    assert known <= {"adapter", "base", "exhibits", "objectives", "protocols", "recipes", "serving"}
    bases = {name: MODULES[name] for name in ("tasks.base", "tasks.protocols")}
    for module, tree in (modules_in("trainer") | bases).items():
        assert set(task_words(tree)) == ALLOWED_TASK_WORDS.get(module, set()), module


def test_only_the_migration_knows_what_old_runs_stored():
    old_keys = {"is_legacy", "first_version", "earlier_bests"}
    knowing = [module for module, tree in MODULES.items() if old_keys & set(words_in(tree))]
    assert knowing == ["trainer.store.migrations"]


def private_uses(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and re.fullmatch(r"_[^_].*|__internal__", node.attr):
            is_own = isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")
            if not is_own and node.attr not in ("_replace", "_asdict", "_exit"):  # Public ones.
                yield node.attr
    yield from (name for name in imported(tree) if name.startswith("tensorflow.python"))


def test_other_libraries_private_names_stay_in_the_internals():
    for module, tree in MODULES.items():
        assert "internals" in module.split(".") or list(private_uses(tree)) == [], module


def test_these_checks_can_fail():
    assert task_words(ast.parse('"""A box."""\nrow["boxes"], task.image_size')) != []
    assert task_words(ast.parse('name.startswith("head")')) == ["head"]
    upward = ast.parse("from trainer.engine import loop")
    assert upward_imports("trainer", "trainer.store.record", upward) != []
    assert list(private_uses(ast.parse("model._flatten_layers()"))) == ["_flatten_layers"]
    with pytest.raises(graphlib.CycleError):
        require_no_cycle(
            {"a.b": ast.parse("from a import c"), "a.c": ast.parse("from a.b import x")}
        )
