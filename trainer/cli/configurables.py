"""Registers what gin files can name: Lockstep's settings, users' tasks and libraries' optimizers.

Stored configs hold these names, so they must not change.
"""

import copy
import importlib
import pydoc
from collections.abc import Sequence
from typing import Any, NamedTuple

import gin

from data_io.base.errors import UserError
from data_io.dataset import DataOptions
from data_io.sources.options import InputOptions
from data_io.sources.tfrecord.schemas import RecordFields
from tasks.base import Task
from trainer.cli.gin_files import Binding, Script
from trainer.engine.hooks.events import After, Hook
from trainer.engine.hooks.plateau import ReduceOnPlateau
from trainer.internals import gin_registry
from trainer.reporting.mlflow_hook import MLflow
from trainer.settings import Group, Optimization, Settings

# Gin files name the optimizers and schedules under these modules by their full paths.
LIBRARY_PREFIXES = (
    "keras.optimizers.",
    "tf_keras.optimizers.",
    "official.modeling.",
    "official.nlp.optimization.",
)
_LIBRARIES = ("keras", "tf_keras", "official")

gin.register(Optimization, module="lockstep", denylist=["not_given"])
for _class in (
    Settings,
    Group,
    DataOptions,
    InputOptions,
    RecordFields,
    After,
    ReduceOnPlateau,
    MLflow,
):
    gin.register(_class, module="lockstep")


class TaskAndHooks(NamedTuple):
    task: Any
    hooks: Sequence[Hook]


@gin.configurable(module="lockstep")
def run(task: Any = None, hooks: Sequence[Hook] = ()) -> TaskAndHooks:
    """Returns what a gin file has bound to `run.task` and `run.hooks`."""
    return TaskAndHooks(task, hooks)


@gin.configurable(module="lockstep")
def task_in(module: str, name: str) -> Task:
    """Returns a copy of a task object that a module makes itself, as with `tasks.from_keras`."""
    return copy.copy(getattr(importlib.import_module(module), name))


def register_tasks_in(module_name: str) -> list[type[Task]]:
    """Imports a module, registers the task classes that it defines, and returns those."""
    task_classes = [
        value
        for value in vars(importlib.import_module(module_name)).values()
        # Not `issubclass`: Python 3.10 takes an alias such as `list[int]` for a class, and raises.
        if isinstance(value, type) and value.__module__ == module_name and Task in value.__mro__
    ]
    for task_class in task_classes:
        try:
            gin.get_configurable(task_class)
        except ValueError:
            gin.register(task_class)
    return task_classes


def register_library_names_in(script: Script) -> None:
    """Registers the optimizers and schedules of Keras and Model Garden that a script names.

    Only those are registered, since a short name such as `Adam` would otherwise mean several.
    """
    for binding in script.bindings:
        for name in (binding.selector, *binding.references()):
            if name.startswith(LIBRARY_PREFIXES) and not gin_registry.configurables(name):
                _register_library_name(name, binding)


def _register_library_name(full_name: str, binding: Binding) -> None:
    target = pydoc.locate(full_name)
    # Unchecked, a name could lead through a module's own imports to any function at all.
    library = str(getattr(target, "__module__", "")).partition(".")[0]
    if not callable(target) or library not in _LIBRARIES:
        raise UserError(f"{binding.where}: there is no {full_name}. Check its spelling.")
    module, _, name = full_name.rpartition(".")
    gin.external_configurable(target, name, module)
