"""Writes docs/api.md from the docstrings of the public API. Run it after changing one of them.

It parses the source and imports none of it, so it is quick and shows annotations as written.
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "api.md"

INTRODUCTION = """\
# API reference

This page lists Lockstep's public Python API. The [settings of the shipped tasks](recipes.md) are
public too, and names that no page shows may change. To learn how the parts fit together, start with
[Your own task](custom-task.md).

In the signatures, `PerExample` is a dict of tensors whose first axis is the batch, and `Observed`
is a dict of NumPy arrays with a row for each example of a split. `Example` is a dict of
[fields](custom-task.md#the-fields-of-an-example).

`python docs/make_api_reference.py` generates this page from the docstrings, so edit those."""

# For each section, the modules that users import from, and the names that they import.
SECTIONS = {
    "Running a job": {
        "trainer": "train Outcome evaluate load export predict history check Hardware connect",
    },
    "Going back to a step": {
        "trainer": "replay Replay ReplayedExample branch",
    },
    "Settings": {
        "trainer": "Settings Optimization Group DataOptions RecordFields InputOptions",
    },
    "Tasks": {
        "tasks": "Task Weighted Objective MovingAverage Batch from_keras without_the_model",
        "data_io.pipeline": "Plan",
        "tasks.arrays": "Arrays",
        "tasks.garden": "Garden",
    },
    "Sequences": {
        "tasks": "Packing Buckets Tokenization",
    },
    "Optional protocols of a task": {
        "tasks.protocols": (
            "CustomLosses KerasMetrics DataPreferences Starting Reporting Exporting Portable"
        ),
        "tasks": "Variant",
    },
    "Plots, tables and predictions": {
        "tasks.exhibits": "Table Gallery Scatter Answers",
    },
    "Hooks": {
        "trainer": "Event After ReduceOnPlateau MLflow",
    },
    "Testing": {
        "trainer.testing": (
            "step Step weights_after assert_same_on_any_topology assert_resumes_exactly"
        ),
    },
    "Data sources": {
        "data_io.sources.source": "Source",
        "data_io.schema": "Schema Field",
    },
    "Images": {
        "data_io.images.decode": "decode decode_bytes",
        "data_io.images.rendering": "render render_with_mask Look",
        "tasks.transforms": "whole",
    },
    "Detection": {
        "tasks.detection.scoring": "average_precision",
        "data_io.images.drawing": "draw_boxes",
    },
    "Errors": {
        "trainer": "UserError StorageError",
    },
}

# Of these classes, only the listed members are public. Any other class shows all of its fields,
# and also its methods unless it is a dataclass or a NamedTuple.
PUBLIC_MEMBERS = {
    "Answers": "png_output facts row lines draw watched",
    "Event": (
        "kind step figures state error model_dir run_id config lines checkpoint model log "
        "log_image learning_rate scale_learning_rate set_learning_rate stop"
    ),
    "Field": "dtype shape",
    "Garden": "settings",
    "Plan": "split training batch_size seed start",
    "Schema": "fields classes",
    "Source": (
        "schema needs_python __len__ fingerprint read where names check faults labels select "
        "scan examples"
    ),
    "Step": "features targets weights gradients figures loss",
}

_LINE_WIDTH = 100
_LIST_HEADINGS = ("Args:", "Attributes:", "Raises:")
_PROSE_HEADINGS = ("Returns:", "Yields:")

Definition = ast.ClassDef | ast.FunctionDef


def render_page() -> str:
    """Returns the text that docs/api.md should have."""
    contents = [f"- [{title}](#{_anchor(title)})" for title in SECTIONS]
    blocks = [INTRODUCTION, "\n".join(contents)]
    for title, names_by_module in SECTIONS.items():
        blocks.append(f"## {title}")
        for module, names in names_by_module.items():
            for name in names.split():
                blocks.append(f"### `{module}.{name}`")
                blocks.extend(_render_name(module, name))
    return "\n\n".join(blocks) + "\n"


def _anchor(title: str) -> str:
    return title.lower().replace(",", "").replace(" ", "-")


def _render_name(module: str, name: str) -> Iterator[str]:
    definition, source_lines = _find_definition(module, name)
    if isinstance(definition, ast.ClassDef):
        return _render_class(definition, source_lines)
    return _render_function(definition)


def _find_definition(module: str, name: str) -> tuple[Definition, list[str]]:
    """Follows imports to where a name is defined. Also returns the lines of that file."""
    path = ROOT.joinpath(*module.split("."))
    path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    source = path.read_text(encoding="utf-8")
    tree = ast.parse(source)
    for node in tree.body:
        if isinstance(node, Definition) and node.name == name:
            return node, source.splitlines()
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and any(alias.name == name for alias in node.names):
            return _find_definition(node.module, name)
    raise LookupError(f"{module} has no class or function {name}. Update SECTIONS.")


def _render_class(definition: ast.ClassDef, source_lines: list[str]) -> Iterator[str]:
    fields = {}
    methods = {}
    for node in definition.body:
        if isinstance(node, ast.FunctionDef):
            methods[node.name] = node
        elif isinstance(node, ast.AnnAssign):
            fields[ast.unparse(node.target)] = node
        elif isinstance(node, ast.Assign):
            fields[ast.unparse(node.targets[0])] = node

    if definition.name in PUBLIC_MEMBERS:
        public = PUBLIC_MEMBERS[definition.name].split()
    else:
        members = fields if _is_record(definition) else fields | methods
        public = [name for name in members if not name.startswith("_")]

    body = [_field_source(fields[name], source_lines) for name in public if name in fields]
    if "__init__" in methods:
        body.append(textwrap.indent(_signature(methods["__init__"]), "    "))
    header = f"class {definition.name}:" if body else f"class {definition.name}"
    yield _code_block("\n".join([header, *body]))
    yield from _render_docstring(definition, hidden=(fields | methods).keys() - set(public))
    if "__init__" in methods:
        yield from _render_docstring(methods["__init__"])
    for name in public:
        if name not in fields:
            yield f"#### `{definition.name}.{name}`"
            yield from _render_function(methods[name])


def _is_record(definition: ast.ClassDef) -> bool:
    """Whether the class is a dataclass or a NamedTuple."""
    header = " ".join(ast.unparse(node) for node in definition.decorator_list + definition.bases)
    return "dataclass" in header or "NamedTuple" in header


def _field_source(field: ast.stmt, source_lines: list[str]) -> str:
    """Returns a field as it is written, with the comments above it and beside it."""
    start = field.lineno - 1
    while source_lines[start - 1].lstrip().startswith("#"):
        start -= 1
    text = "\n".join(source_lines[start : field.end_lineno])
    return re.sub(r" +# (noqa|type):.*", "", text)


def _render_function(function: ast.FunctionDef) -> Iterator[str]:
    yield _code_block(_signature(function))
    yield from _render_docstring(function)


def _signature(function: ast.FunctionDef) -> str:
    """Returns the `def` line, with a line for each parameter if it is too long."""
    parameters = _parameters(function.args)
    result = f" -> {ast.unparse(function.returns)}" if function.returns else ""
    signature = f"def {function.name}({', '.join(parameters)}){result}"
    if len(signature) > _LINE_WIDTH:
        lines = "".join(f"    {parameter},\n" for parameter in parameters)
        signature = f"def {function.name}(\n{lines}){result}"
    if any(ast.unparse(decorator) == "property" for decorator in function.decorator_list):
        return f"@property\n{signature}"
    return signature


def _parameters(arguments: ast.arguments) -> list[str]:
    def with_default(parameter: ast.arg, default: ast.expr | None) -> str:
        suffix = f" = {ast.unparse(default)}" if default else ""
        return ast.unparse(parameter) + suffix

    positional = arguments.posonlyargs + arguments.args
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    parameters = list(map(with_default, positional, defaults))
    if arguments.vararg:
        parameters.append(f"*{ast.unparse(arguments.vararg)}")
    elif arguments.kwonlyargs:
        parameters.append("*")
    parameters.extend(map(with_default, arguments.kwonlyargs, arguments.kw_defaults))
    if arguments.kwarg:
        parameters.append(f"**{ast.unparse(arguments.kwarg)}")
    return parameters


def _render_docstring(definition: Definition, hidden: set[str] | None = None) -> Iterator[str]:
    """Turns a Google-style docstring into Markdown, without the entries for `hidden` names."""
    docstring = ast.get_docstring(definition)
    if not docstring:
        return
    for paragraph in docstring.split("\n\n"):
        heading, _, body = paragraph.partition("\n")
        if heading in _LIST_HEADINGS:
            yield f"**{heading}**"
            yield "\n".join(_list_items(body, hidden or set()))
        elif heading in _PROSE_HEADINGS:
            yield f"**{heading}** {inspect.cleandoc(body)}"
        else:
            yield paragraph


def _list_items(section: str, hidden: set[str]) -> Iterator[str]:
    """Yields a bullet for each `name: description`. An indented line continues the one before."""
    for entry in re.split(r"\n(?=\S)", textwrap.dedent(section)):
        name, _, description = " ".join(entry.split()).partition(": ")
        if name not in hidden:
            yield f"- `{name}`: {description}"


def _code_block(code: str) -> str:
    return f"```python\n{code}\n```"


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8")
