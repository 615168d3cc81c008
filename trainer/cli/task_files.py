"""Turns the flag --task into the gin lines that choose that task."""

import importlib
import importlib.util
import os
import shlex
import sys

from data_io.base.errors import UserError, abridged
from data_io.storage import files
from tasks.base import Task
from trainer.cli import configurables
from trainer.cli.gin_files import Script


def script_for_task_file(flag_value: str) -> Script:
    """Imports `FILE.py` or `FILE.py:NAME`, and returns a script that binds its task to `run.task`.

    The task is a subclass of `Task`, or else an instance. The script's path is that of the file.

    Raises:
        UserError: If the file cannot be imported, or it is unclear which task is meant.
    """
    path, _, task_name = flag_value.partition(".py:")
    path = files.absolute(f"{path}.py" if task_name else path)
    module = _make_importable(path)
    classes = [task_class.__name__ for task_class in configurables.register_tasks_in(module)]
    members = vars(sys.modules[module])
    instances = [name for name, value in members.items() if isinstance(value, Task)]

    candidates = [*classes, *instances] if task_name else classes or instances
    if not task_name and len(candidates) == 1:
        task_name = candidates[0]
    if task_name not in candidates:
        flag = shlex.quote(f"--task={path}:NAME")
        raise UserError(f"{path} defines these tasks: {abridged(candidates)}. Pass {flag}.")

    if task_name in classes:
        bindings = [f"run.task = @{task_name}()"]
    else:
        bindings = [
            "run.task = @task_in()",
            f"task_in.module = {module!r}",
            f"task_in.name = {task_name!r}",
        ]
    return Script("\n".join([f"import {module}", *bindings]), path)


def _make_importable(path: str) -> str:
    """Puts a file's folder on Python's path, and returns the file's module name."""
    if not os.path.isfile(path):
        raise UserError(f"The task file {path} does not exist. Check --task.")
    folder, module = os.path.split(path.removesuffix(".py"))
    sys.path.append(folder)
    importlib.invalidate_caches()
    spec = importlib.util.find_spec(module) if module.isidentifier() else None
    if spec is None or not spec.origin or not os.path.samefile(spec.origin, path):
        raise UserError(f"Python cannot import {path} as '{module}'. Rename it, to my_task.py say.")
    return module
