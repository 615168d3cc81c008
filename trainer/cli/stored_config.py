"""Reads and writes a run's config.gin, from which later commands make its task again."""

import os
import re
from collections.abc import Collection, Sequence

import gin

from data_io.base.errors import UserError
from data_io.storage import files, ownership
from trainer.cli.gin_files import GIN_HEADING_RULE, Script
from trainer.rules import Rules
from trainer.store import run_folder, trust
from trainer.store.checkpoints import Checkpoints
from trainer.store.record import RECORD, RunRecord
from trainer.store.run_folder import CONFIG

# Two kinds of comment head the file. The first names a folder that holds the user's modules.
_IMPORT_FOLDER = "# Python path: "
# The second lists what the user set. Gin writes out every default too, as if it had been given.
_SET_BY_USER = "# Settings of Optimization that were given: "


def require_writable(model_dir: str) -> None:
    """Raises UserError if the folder has a config.gin that is not that of a run."""
    path = os.path.join(model_dir, CONFIG)
    if ownership.has_content(path):
        is_written_by_gin = GIN_HEADING_RULE.encode() in files.read_bytes(path)
        if not (is_written_by_gin and _has_record(model_dir)):
            raise run_folder.foreign_file_error(path)


def write(
    model_dir: str,
    import_folders: Sequence[str],
    optimization_set_by_user: Collection[str],
    files_read: Sequence[str],
) -> None:
    """Saves gin's current config, and notes that this user trusts the modules that it imports.

    It includes the defaults that were used, so that later changes to them leave the run alone.

    Args:
        model_dir: The run's folder.
        import_folders: Where the user's modules were found.
        optimization_set_by_user: The arguments of `Optimization` that no recipe or default gave.
        files_read: The gin files from which the config was made.
    """
    gin.parse_config(gin.operative_config_str())
    header = "".join(f"{_IMPORT_FOLDER}{folder}\n" for folder in import_folders)
    if optimization_set_by_user:
        header += f"{_SET_BY_USER}{' '.join(sorted(optimization_set_by_user))}\n"
    text = header + gin.config_str()
    path = os.path.join(model_dir, CONFIG)
    trust.note(code_named_by(Script(text, path)), import_folders)
    if ownership.resolved(path) in map(ownership.resolved, files_read):
        # The old file's settings carry over to the new one, but its comments do not.
        lost_lines = set(Script.from_file(path).text.splitlines()) - set(text.splitlines())
        if any("#" in line for line in lost_lines):
            ownership.keep_copy(path)
    files.write_atomically(path, text)


def read(model_dir: str) -> Script:
    """Parses the config that a run was last started with. Nothing is imported.

    Raises:
        UserError: If the folder has no config.gin.
    """
    path = os.path.join(model_dir, CONFIG)
    if files.exists(path):
        return Script.from_file(path)
    if _has_record(model_dir):
        raise UserError(
            f"{model_dir} was trained from Python, so it has no {CONFIG} to name its task. "
            "Call trainer.evaluate or trainer.export with the task."
        )
    raise UserError(
        f"{model_dir} holds no run and no checkpoint. Train first, or check --model_dir."
    )


def read_in_place_of_recipes(model_dir: str) -> Script | None:
    """Returns a run's config if the run must resume with that, and not with the shipped recipes.

    Returns None for any other folder, and for such a run that was trained from Python.
    """
    has_run = _has_record(model_dir) and Checkpoints(model_dir).steps()
    if not has_run or _rules(model_dir).resumes_with_shipped_recipes:
        return None
    if not files.exists(os.path.join(model_dir, CONFIG)):
        return None
    require_writable(model_dir)  # A user's own file of that name says nothing about the run.
    script = read(model_dir)
    script.provides_defaults = True
    return script if script.is_written_by_gin else None


def bindings_kept_from_recipes(model_dir: str, scripts: Sequence[Script]) -> list[str]:
    """Returns the lines of gin that undo a recipe's changes since a run began, as its rules ask.

    A setting that the user's own file or flag gives is left alone.
    """
    if not (_has_record(model_dir) and Checkpoints(model_dir).steps()):
        return []
    run = RunRecord.load(model_dir)
    stored_values = run.history[-1].task
    last_bindings = {
        f"{binding.selector.rpartition('.')[2]}.{binding.argument}": binding
        for script in scripts
        for binding in script.bindings
        if binding.argument in run.rules.settings_kept_from_recipes and not binding.scope
    }
    return [
        f"{name} = {stored_values[name]!r}"
        for name, binding in last_bindings.items()
        if binding.script.provides_defaults
        and stored_values.get(name, binding.value) != binding.value
    ]


def import_folders(script: Script) -> list[str]:
    """Returns the folders in which the user's modules were when the config was written."""
    return _comments(script, _IMPORT_FOLDER)


def optimization_set_by_user(script: Script) -> set[str]:
    """Returns the arguments of `Optimization` that the user had set when it was written."""
    return {name for comment in _comments(script, _SET_BY_USER) for name in comment.split()}


def code_named_by(script: Script) -> list[str]:
    """Lists every way in which applying a stored config could import a module.

    Any include is listed too, since a config that Lockstep wrote has none.
    """
    modules = [statement.module for statement in script.imports]
    for binding in script.own_bindings:
        if binding.name.endswith("task_in.module"):
            modules.append(str(binding.value))
    return modules + re.findall(r"^\s*(include\b.*)", script.text, re.MULTILINE)


def require_trust(model_dir: str, script: Script, *, is_trusted: bool) -> None:
    """Raises UserError if a run's config would import code that this user has not trusted."""
    trust.require(
        model_dir,
        code_named_by(script),
        import_folders(script),
        is_trusted=is_trusted,
        predates_notes=_has_record(model_dir) and not _rules(model_dir).has_trust_notes,
    )


def _comments(script: Script, prefix: str) -> list[str]:
    lines = script.text.splitlines()
    return [line.removeprefix(prefix) for line in lines if line.startswith(prefix)]


def _has_record(model_dir: str) -> bool:
    return files.exists(os.path.join(model_dir, RECORD))


def _rules(model_dir: str) -> Rules:
    return RunRecord.load(model_dir).rules
