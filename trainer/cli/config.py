"""Gin, which stays at the edge: it turns files and bindings into a task and settings."""

import contextlib
import copy
import dataclasses
import importlib
import importlib.util
import io
import json
import logging
import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import gin

from data_io.base.console import say
from data_io.base.errors import UserError, abridged
from data_io.dataset import DataOptions
from data_io.sources.source import InputOptions
from data_io.sources.tfrecord.schemas import RecordFields
from data_io.storage import files, ownership
from tasks.base import Task
from trainer import internals
from trainer.cli import gin_checks, libraries, recipes
from trainer.cli.gin_files import GINS_OWN_HEADING, Binding, Script
from trainer.engine.hooks import After, Hook
from trainer.engine.plateau import ReduceOnPlateau
from trainer.jobs.train.starting import Configuration
from trainer.settings import Group, Optimization, Settings
from trainer.store import record, run_folder, trust
from trainer.store.checkpoints import Checkpoints
from trainer.store.record import RECORD

CONFIG = "config.gin"
_IMPORT_PATH = "# Python path: "  # A comment in config.gin, so that a run finds its task again.
# Another lists the user's own. Gin writes out every default too, as if it had been given.
_GIVEN = "# Settings of Optimization that were given: "

gin.register(Optimization, module="lockstep", denylist=["not_given"])
for _class in (
    Settings,
    Group,
    DataOptions,
    InputOptions,
    RecordFields,
    After,
    ReduceOnPlateau,
):
    gin.register(_class, module="lockstep")
# Gin logs an error for each place where an included file is not, even if it then finds the file.
logging.getLogger().addFilter(lambda record: record.module != "resource_reader")


@gin.configurable("run", module="lockstep")
def _run(task: Any = None, hooks: Sequence[Hook] = ()) -> tuple[Any, Sequence[Hook]]:
    return task, hooks


@gin.configurable("task_in", module="lockstep")
def _task_in(module: str, name: str) -> Task:
    """One that a file makes itself, as with `tasks.from_keras`."""
    return copy.copy(getattr(importlib.import_module(module), name))


def _configured_task() -> Task:
    task, _ = _run()
    if task is None:
        raise UserError(
            "No task is set. Use a recipe (`lockstep recipes` lists them), pass "
            "--task=FILE.py, or write `run.task = @YourTask()` in the gin file."
        )
    task = task() if callable(task) else task
    if not isinstance(task, Task):
        raise UserError(f"run.task is {task!r}. It must be a subclass of tasks.Task.")
    return task


@dataclasses.dataclass(frozen=True)
class Config(Configuration):
    folders: Sequence[str]  # Where users' modules were found.
    bindings: Sequence[Binding] = ()
    files: Sequence[str] = ()  # All that were read.

    def task(self) -> Task:
        try:
            return _configured_task()
        except (TypeError, ValueError, RuntimeError) as error:
            raise UserError(f"Cannot make the task: {str(error).splitlines()[0]}") from error

    def task_if_any(self) -> Task | None:
        with contextlib.suppress(UserError):  # A recipe may need settings that are not given yet.
            return self.task()
        return None

    def hooks(self) -> Sequence[Hook]:
        return _run(None)[1]

    def settings(self) -> Settings:
        def made(kind: Any, **given: Any) -> Any:
            return gin.get_configurable(kind)(**given)

        data = made(DataOptions, fields=made(RecordFields))
        try:
            settings = made(
                Settings, optimization=made(Optimization), data=data, input=made(InputOptions)
            )
        except (TypeError, ValueError) as error:
            raise UserError(f"Cannot make the optimizer: {str(error).splitlines()[0]}") from error
        given = self._given_to_optimization()
        objectives = {
            name: x.with_given(self._given_to_optimization(scoped=True))
            for name, x in settings.objectives.items()
        }
        return dataclasses.replace(
            settings, optimization=settings.optimization.with_given(given), objectives=objectives
        )

    def _given_to_optimization(self, scoped: bool = False) -> set[str]:
        """By the user, and not by a recipe."""
        given = gin_checks.given_by_user(self.bindings, "Optimization", scoped)
        texts = {x.script.text for x in self.bindings if x.script.is_written_by_gin and not scoped}
        for line in (line for text in texts for line in text.splitlines()):
            if line.startswith(_GIVEN):
                given.update(line.removeprefix(_GIVEN).split())
        return given

    def values(self) -> dict[str, Any]:
        """What the task and its parts were given so far, defaults included."""
        read, found = internals.gin_arguments_read(), {}
        macros = {f"%{scope}": x for (scope, name, _), x in read.items() if name == "gin.macro"}
        for (scope, name, argument), value in read.items():
            while repr(value) in macros:
                value = macros[repr(value)]
            if not name.startswith(("gin.", "lockstep.", *libraries.PREFIXES)):
                found[f"{scope}/{name.rpartition('.')[2]}.{argument}".lstrip("/")] = value
        return json.loads(json.dumps(found, default=repr, skipkeys=True))

    def require_place_in(self, model_dir: str) -> None:
        """Refuses a folder whose config.gin is not that of a run."""
        path = os.path.join(model_dir, CONFIG)
        if ownership.has_content(path):
            is_gins = GINS_OWN_HEADING.encode() in files.read_bytes(path)
            if not (is_gins and files.exists(os.path.join(model_dir, RECORD))):
                raise run_folder.not_ours(path)

    def save(self, model_dir: str) -> None:
        """With the defaults that were used, so that later changes to them leave the run alone."""
        gin.parse_config(gin.operative_config_str())
        header = "".join(f"{_IMPORT_PATH}{folder}\n" for folder in self.folders)
        if given := self._given_to_optimization():
            header += f"{_GIVEN}{' '.join(sorted(given))}\n"
        path, text = os.path.join(model_dir, CONFIG), header + gin.config_str()
        trust.note(_code_named_by(Script(text, path, [])), self.folders)
        if ownership.resolved(path) in map(ownership.resolved, self.files):
            lines = set(Script.from_file(path, self.folders).text.splitlines()) - set(
                text.splitlines()
            )
            if any(
                "#" in line for line in lines
            ):  # Its settings carry over, and its comments do not.
                ownership.keep_copy(path)
        files.write_atomically(path, text)

    def mention_unread(self) -> None:
        """Call it once the task, the settings and the model have been made."""
        for binding in gin_checks.unread(self.bindings):
            say(
                f"{binding.where}: nothing has read {binding.name} by the start of training. "
                "Check its scope, and that this run uses what it configures."
            )


def parse(
    gin_files: Sequence[str],
    bindings: Sequence[str],
    task_file: str | None = None,
    model_dir: str | None = None,
) -> Config:
    """Later files override earlier ones, and bindings override all."""
    paths = [recipes.BASE, *map(recipes.locate, gin_files)]
    homes = (os.path.dirname(path) for path in paths)
    folders = [*(home for home in homes if home != recipes.FOLDER), os.getcwd()]
    if model_dir and _holds_a_legacy_run(record.run_folder(model_dir)):
        paths, folders = list(map(recipes.as_released, paths)), [*folders, recipes.VERSION_1]
    scripts = [Script.from_file(path, folders) for path in paths]
    if task_file:
        scripts.append(_script_for_task_file(task_file))
        folders.append(os.path.dirname(scripts[-1].path or ""))
    scripts += [Script(binding, None, folders) for binding in bindings]
    _apply(scripts, folders)

    applied = [binding for script in scripts for binding in script.bindings]
    gin_checks.check_macros(applied)
    gin_checks.check_types(applied)
    if gin_checks.epochs_replace_steps(applied):
        gin.parse_config("TRAIN_STEPS = None")
    read = [one.path for script in scripts for one in script.with_included() if one.path]
    return Config(_folders_imported_from(scripts, folders), applied, read)


def _holds_a_legacy_run(folder: str) -> bool:
    has_run = files.exists(os.path.join(folder, RECORD)) and Checkpoints(folder).steps()
    return bool(has_run) and not record.RunRecord.load(folder).rules.resumes_with_shipped_recipes


def load(model_dir: str, is_trusted: bool = False) -> Config:
    """The config that a run was last started with. `is_trusted` stands for --trust."""
    path = os.path.join(model_dir, CONFIG)
    if not files.exists(path):
        if files.exists(os.path.join(model_dir, RECORD)):
            raise UserError(
                f"{model_dir} was trained from Python, so it has no {CONFIG} to name its task. "
                "Call trainer.evaluate or trainer.export with the task."
            )
        raise UserError(
            f"{model_dir} holds no run and no checkpoint. Train first, or check --model_dir."
        )
    script = Script.from_file(path, [])
    noted = (line for line in script.text.splitlines() if line.startswith(_IMPORT_PATH))
    folders = [line.removeprefix(_IMPORT_PATH) for line in noted]
    modules = _code_named_by(script)
    predates_notes = files.exists(os.path.join(model_dir, RECORD)) and (
        not record.RunRecord.load(model_dir).rules.has_trust_notes
    )
    trust.require(model_dir, modules, folders, is_trusted=is_trusted, predates_notes=predates_notes)
    _apply([script], [*folders, os.getcwd()] if trust.user_modules(modules) else [])
    return Config(folders)


def _code_named_by(script: Script) -> list[str]:
    """Every way in which applying it could import a module. A run's own config includes nothing."""
    modules = [statement.module for statement in script.imports]
    modules += [str(x.value) for x in script.own_bindings if x.name.endswith("task_in.module")]
    return modules + re.findall(r"^\s*(include\b.*)", script.text, re.MULTILINE)


def _apply(scripts: Sequence[Script], folders: Sequence[str]) -> None:
    """Has gin apply the scripts, with the very files that were found for their includes."""
    gin.clear_config()
    # Last on the path, so that a user's file never hides an installed module.
    sys.path += [folder for folder in dict.fromkeys(folders) if folder not in sys.path]
    for script in scripts:
        libraries.register_names_in(script)
    stack: list[Script] = []

    @contextlib.contextmanager
    def reading(script: Script) -> Iterator[io.StringIO]:
        stack.append(script)
        try:
            _import_modules(script)
            yield io.StringIO(script.text)
        except (ValueError, LookupError, OSError) as error:
            gin_checks.refuse_unknown_names(script.own_bindings)
            raise UserError(f"{script.where(None)}: {str(error).splitlines()[0]}") from error
        stack.pop()

    with internals.gin_reading_first(
        lambda name: reading(stack[-1].included[name]), lambda name: name in stack[-1].included
    ):
        for script in scripts:
            with reading(script) as text:
                gin.parse_config(text)


def _import_modules(script: Script) -> None:
    for statement in script.imports:
        if statement.module.startswith("__gin__"):  # One of gin's own switches.
            continue
        try:
            _import_tasks(statement.module)
        except (ImportError, SyntaxError) as error:
            raise UserError(
                f"{script.where(statement.location.line_num)}: {error}. Put the file beside the "
                "gin file, or in the current folder."
            ) from error


def _folders_imported_from(scripts: Sequence[Script], folders: Sequence[str]) -> list[str]:
    imports = (s for script in scripts for one in script.with_included() for s in one.imports)
    packages = {statement.module.partition(".")[0] for statement in imports} - {"tasks"}
    homes = [getattr(sys.modules.get(name), "__file__", None) or "" for name in packages]
    return sorted({f for f in folders for home in homes if home.startswith(f + os.sep)})


def _import_tasks(name: str) -> list[type[Task]]:
    """Imports a module, and makes the tasks that it defines known to gin."""
    defined = vars(importlib.import_module(name)).values()
    # Not `issubclass`: Python 3.10 takes an alias such as `list[int]` for a class, and then raises.
    classes = (x for x in defined if isinstance(x, type) and x.__module__ == name)
    tasks = [x for x in classes if Task in x.__mro__]
    for task in tasks:
        try:
            gin.get_configurable(task)
        except ValueError:
            gin.register(task)
    return tasks


def _script_for_task_file(given: str) -> Script:
    """Binds the task of `FILE.py` or `FILE.py:Class`."""
    path, _, wanted = given.partition(".py:")
    path = files.absolute(path + ".py" if wanted else path)
    folder, name = os.path.split(path.removesuffix(".py"))
    if not os.path.isfile(path):
        raise UserError(f"The task file {path} does not exist. Check --task.")
    sys.path.append(folder)
    importlib.invalidate_caches()
    spec = importlib.util.find_spec(name) if name.isidentifier() else None
    if spec is None or not spec.origin or not os.path.samefile(spec.origin, path):
        raise UserError(f"Python cannot import {path} as '{name}'. Rename it, to my_task.py say.")
    classes = [task.__name__ for task in _import_tasks(name)]
    made = [key for key, value in vars(sys.modules[name]).items() if isinstance(value, Task)]
    names = [*classes, *made] if wanted else classes or made
    if (wanted or len(names) != 1) and wanted not in names:
        flag = shlex.quote(f"--task={path}:NAME")
        raise UserError(f"{path} defines these tasks: {abridged(names)}. Pass {flag}.")
    if (wanted := wanted or names[0]) in classes:
        return Script(f"import {name}\nrun.task = @{wanted}()", path, [])
    lines = "run.task = @task_in()", f"task_in.module = {name!r}", f"task_in.name = {wanted!r}"
    return Script("\n".join([f"import {name}", *lines]), path, [])
