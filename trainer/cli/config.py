"""Turns gin files and bindings into a task and its settings. No other package reads gin files."""

import dataclasses
import json
import os
from collections.abc import Sequence
from typing import Any

import gin

from data_io.base.console import say
from data_io.base.errors import UserError
from data_io.dataset import DataOptions
from data_io.sources.options import InputOptions
from data_io.sources.tfrecord.schemas import RecordFields
from tasks.base import Task
from trainer.cli import configurables, gin_checks, gin_loading, recipes, stored_config
from trainer.cli.gin_files import Binding, IncludeOptions, Macro, Script
from trainer.cli.task_files import script_for_task_file
from trainer.engine.hooks.events import Hook
from trainer.internals import gin_registry
from trainer.jobs.train.configuration import Configuration
from trainer.settings import Optimization, Settings
from trainer.store import record, trust


@dataclasses.dataclass(frozen=True)
class Config(Configuration):
    """Makes a task and settings from gin's global config, which `parse` or `load` has just set."""

    import_folders: Sequence[str]  # Where the user's modules were found.
    bindings: Sequence[Binding] = ()
    files: Sequence[str] = ()  # Every file that was read.
    started_at: float | None = None

    def task(self) -> Task:
        """Returns a new task, as `run.task` describes it.

        Raises:
            UserError: If no task is set, or it cannot be made.
        """
        try:
            task = configurables.run().task
            task = task() if callable(task) else task
        except (TypeError, ValueError, RuntimeError) as error:
            raise UserError(f"Cannot make the task: {str(error).splitlines()[0]}") from error
        if task is None:
            raise UserError(
                "No task is set. Use a recipe (`lockstep recipes` lists them), pass "
                "--task=FILE.py, or write `run.task = @YourTask()` in the gin file."
            )
        if not isinstance(task, Task):
            raise UserError(f"run.task is {task!r}. It must be a subclass of tasks.Task.")
        return task

    def task_if_any(self) -> Task | None:
        """Returns the task, or None if none is set or its recipe needs more settings."""
        try:
            return self.task()
        except UserError:
            return None

    def hooks(self) -> Sequence[Hook]:
        """Returns `run.hooks`."""
        return configurables.run(None).hooks  # Passing a task keeps gin from making another.

    def settings(self) -> Settings:
        """Returns the settings, marked with which arguments of `Optimization` the user has set.

        Raises:
            UserError: If the optimizer cannot be made.
        """
        data = _make(DataOptions, fields=_make(RecordFields))
        try:
            settings = _make(
                Settings, optimization=_make(Optimization), data=data, input=_make(InputOptions)
            )
        except (TypeError, ValueError) as error:
            raise UserError(f"Cannot make the optimizer: {str(error).splitlines()[0]}") from error
        set_in_scopes = gin_checks.arguments_set_by_user(self.bindings, "Optimization", scoped=True)
        objectives = {
            name: optimization.with_given(set_in_scopes)
            for name, optimization in settings.objectives.items()
        }
        optimization = settings.optimization.with_given(self._optimization_set_by_user())
        return dataclasses.replace(settings, optimization=optimization, objectives=objectives)

    def _optimization_set_by_user(self) -> set[str]:
        """Returns the arguments that the user sets now, or had set in a stored config."""
        arguments = gin_checks.arguments_set_by_user(self.bindings, "Optimization", scoped=False)
        for script in {binding.script for binding in self.bindings}:
            if script.is_written_by_gin:
                arguments |= stored_config.optimization_set_by_user(script)
        return arguments

    def values(self) -> dict[str, Any]:
        """Returns, as JSON, what gin has passed to the task and its parts so far, with defaults."""
        arguments_read = gin_registry.arguments_read()
        macros = {
            f"%{scope}": value
            for (scope, full_name, _), value in arguments_read.items()
            if full_name == "gin.macro"
        }
        values = {}
        for (scope, full_name, argument), value in arguments_read.items():
            if full_name.startswith(("gin.", "lockstep.", *configurables.LIBRARY_PREFIXES)):
                continue
            while repr(value) in macros:
                value = macros[repr(value)]
            name = f"{full_name.rpartition('.')[2]}.{argument}"
            values[f"{scope}/{name}" if scope else name] = value
        return json.loads(json.dumps(values, default=repr, skipkeys=True))

    def require_place_in(self, model_dir: str) -> None:
        stored_config.require_writable(model_dir)

    def save(self, model_dir: str) -> None:
        set_by_user = self._optimization_set_by_user()
        stored_config.write(model_dir, self.import_folders, set_by_user, self.files)

    def mention_unread(self) -> None:
        """Names the user's bindings that had no effect. Call it once the model has been built."""
        for binding in gin_checks.unread_bindings(self.bindings):
            say(
                f"{binding.where}: nothing has read {binding.name} by the start of training. "
                "Check its scope, and that this run uses what it configures."
            )


def _make(configurable: Any, **arguments: Any) -> Any:
    """Calls a registered class, with gin's bindings for the arguments that are left out."""
    return gin.get_configurable(configurable)(**arguments)


def parse(
    gin_files: Sequence[str],
    bindings: Sequence[str],
    task_file: str | None = None,
    model_dir: str | None = None,
    *,
    is_trusted: bool = False,
) -> Config:
    """Applies base.gin, the gin files, the task file and the bindings. Later ones override.

    Args:
        gin_files: Paths, or names of recipes.
        bindings: Lines of gin.
        task_file: The value of --task.
        model_dir: The folder of the run that is to be trained. If it holds a run whose rules say
            so, that run's config.gin comes after base.gin, and all recipes are left out.
        is_trusted: Whether that config.gin may import any code, as with --trust.

    Raises:
        UserError: If a file is missing, or a binding is wrong in its syntax, name or type.
    """
    paths = [recipes.locate(name) for name in gin_files]
    folders = [os.path.dirname(path) for path in paths if not recipes.is_shipped(path)]
    folders.append(os.getcwd())
    run_folder = record.resolve_model_dir(model_dir) if model_dir else None
    run_config = stored_config.read_in_place_of_recipes(run_folder) if run_folder else None
    omits_recipes = run_config is not None

    scripts = [Script.from_file(path, IncludeOptions(folders, omits_recipes)) for path in paths]
    if task_file:
        task_script = script_for_task_file(task_file)
        scripts.append(task_script)
        folders.append(os.path.dirname(task_script.path or ""))
    scripts += [Script(line, None, IncludeOptions(folders, omits_recipes)) for line in bindings]

    if run_folder and run_config:
        folders += _trusted_folders(run_folder, run_config, scripts, is_trusted=is_trusted)
        scripts.insert(0, run_config)
        say(
            f"The shipped recipes may have changed since this run began, so {run_config.path} "
            "takes their place. Your own gin files and bindings apply on top of it."
        )
    elif run_folder and (kept := stored_config.bindings_kept_from_recipes(run_folder, scripts)):
        scripts += [Script(line, None) for line in kept]
        say(f"The run keeps what it had, whatever the recipe now says: {', '.join(kept)}.")
    return _apply_and_check([Script.from_file(recipes.BASE), *scripts], folders)


def asks_for_bitwise(gin_files: Sequence[str], bindings: Sequence[str]) -> bool:
    """Whether `parse` would set `Settings.bitwise`. It imports nothing, so no op can run."""
    try:
        paths = [recipes.locate(name) for name in gin_files]
        includes = IncludeOptions([*map(os.path.dirname, paths), os.getcwd()])
        scripts = [Script.from_file(path, includes) for path in paths]
        scripts += [Script(line, None, includes) for line in bindings]
    except UserError:  # `parse` reports it, once the other workers can be told.
        return False
    values = {binding.name: binding.value for script in scripts for binding in script.bindings}
    value = next((values[name] for name in values if name.endswith("Settings.bitwise")), False)
    return (values.get(value.name) if isinstance(value, Macro) else value) is True


def _trusted_folders(
    model_dir: str, run_config: Script, users_scripts: Sequence[Script], *, is_trusted: bool
) -> list[str]:
    """Returns the further folders that a run's config imports from, once those are trusted.

    A module that the user's own command imports needs no trust, and is found where that says.
    """
    imported_anyway = {module for script in users_scripts for module in script.imported_modules()}
    if imported_anyway.issuperset(trust.user_modules(stored_config.code_named_by(run_config))):
        return []
    stored_config.require_trust(model_dir, run_config, is_trusted=is_trusted)
    return stored_config.import_folders(run_config)


def _apply_and_check(scripts: Sequence[Script], import_folders: Sequence[str]) -> Config:
    gin_loading.apply_scripts(scripts, import_folders)
    bindings = [binding for script in scripts for binding in script.bindings]
    gin_checks.check_macros(bindings)
    gin_checks.check_types(bindings)
    if gin_checks.epochs_replace_steps(bindings):
        gin.parse_config("TRAIN_STEPS = None")
    all_scripts = [included for script in scripts for included in script.with_included()]
    files = [script.path for script in all_scripts if script.path]
    return Config(gin_loading.folders_imported_from(scripts, import_folders), bindings, files)


def load(model_dir: str, *, is_trusted: bool = False) -> Config:
    """Applies the config that a run was last started with.

    Args:
        model_dir: The run's folder.
        is_trusted: Whether the config may import any code, as with --trust.

    Raises:
        UserError: If the run has no config, or it would import code that is not trusted.
    """
    script = stored_config.read(model_dir)
    stored_config.require_trust(model_dir, script, is_trusted=is_trusted)
    folders = stored_config.import_folders(script)
    imports_users_code = trust.user_modules(stored_config.code_named_by(script))
    gin_loading.apply_scripts([script], [*folders, os.getcwd()] if imports_users_code else [])
    return Config(folders)
