"""Finds the mistakes that gin lets pass, or reports without saying how to fix them."""

import inspect
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from data_io.base import typed
from data_io.base.errors import UserError, suggest
from trainer.cli import recipes
from trainer.cli.gin_files import Binding, Macro, Script
from trainer.internals import gin_registry


class _Target(NamedTuple):
    """What a binding sets. It is the same for every way to spell the configurable's name."""

    scope: str
    full_name: str
    argument: str


def _target(binding: Binding) -> _Target:
    full_names = {} if binding.is_macro else gin_registry.configurables(binding.selector)
    return _Target(binding.scope, next(iter(full_names), binding.selector), binding.argument)


def _in_force(bindings: Sequence[Binding]) -> list[Binding]:
    """Drops each binding that a later one overrides."""
    return list({_target(binding): binding for binding in bindings}.values())


def _macros_by_name(bindings: Iterable[Binding]) -> dict[str, Binding]:
    return {binding.name: binding for binding in bindings if binding.is_macro}


def refuse_unknown_names(bindings: Iterable[Binding]) -> None:
    """Raises UserError for the first binding that names an unknown configurable or parameter."""
    for binding in bindings:
        for selector in binding.references():
            _require_configurable(selector, binding)
        if binding.is_macro:
            continue
        _require_configurable(binding.selector, binding)
        _, configurable = gin_registry.configurables(binding.selector).popitem()
        parameters = list(inspect.signature(configurable.wrapped).parameters)
        if binding.argument not in parameters and "kwargs" not in parameters:
            raise UserError(
                f"{binding.where}: {binding.selector} has no setting '{binding.argument}'. "
                f"{suggest(binding.argument, parameters)}"
            )


def _require_configurable(selector: str, binding: Binding) -> None:
    if not gin_registry.configurables(selector):
        names = {configurable.name for configurable in gin_registry.configurables().values()}
        raise UserError(
            f"{binding.where}: nothing is called '{selector}'. {suggest(selector, names)}"
        )


def check_macros(bindings: Sequence[Binding]) -> None:
    """Raises UserError for a macro that is set but not used, or used but not set."""
    in_force = _in_force(bindings)
    defined = _macros_by_name(in_force)
    used = {name for binding in in_force for name in binding.macros_used()}
    for name, macro in defined.items():
        if name not in used and not _may_be_unused(macro):
            fix = _overridden_use(name, bindings) or suggest(name, used)
            raise UserError(f"{macro.where}: Nothing uses the macro {name}. {fix}")
    for name in sorted(used - defined.keys()):
        if not gin_registry.is_constant(name):
            raise UserError(
                f"The macro %{name} has no value. Add `{name} = ...`. {suggest(name, defined)}"
            )


def _overridden_use(macro_name: str, bindings: Sequence[Binding]) -> str | None:
    """Names the binding that has replaced a use of the macro, if there is one."""
    targets = {_target(binding) for binding in bindings if macro_name in binding.macros_used()}
    for binding in _in_force(bindings):
        if _target(binding) in targets:
            return f"{binding.where} sets {binding.name} itself. Drop one."
    return None


def _may_be_unused(macro: Binding) -> bool:
    """A recipe's macro may, once its use is overridden. A run's config.gin then still holds it."""
    if macro.script.provides_defaults:
        return True
    if not macro.script.is_written_by_gin:
        return False
    paths = (os.path.join(recipes.FOLDER, name) for name in (recipes.BASE, *recipes.names()))
    return any(macro.name in _macros_by_name(Script.from_file(path).bindings) for path in paths)


def check_types(bindings: Sequence[Binding]) -> None:
    """Checks each value against the annotation of its parameter, before anything is called."""
    in_force = _in_force(bindings)
    macros = _macros_by_name(in_force)
    for binding in in_force:
        if binding.is_macro:
            continue
        origin = _follow_macros(binding, macros)
        if origin.macros_used() or origin.references():  # Its value is known only once it is made.
            continue
        subject = f"{origin.where}: {origin.name}"
        if origin is not binding:
            subject += f" (for {binding.name})"
        if isinstance(origin.value, float) and math.isinf(origin.value):  # Gin cannot store it.
            raise UserError(f"{subject} is too large. Use a finite number.")
        for configurable in gin_registry.configurables(binding.selector).values():
            typed.check_argument(configurable.wrapped, binding.argument, origin.value, subject)


def _follow_macros(binding: Binding, macros: Mapping[str, Binding]) -> Binding:
    """Returns the binding in which the value is written out. It stops at a cycle of macros."""
    unvisited = dict(macros)
    while isinstance(binding.value, Macro) and binding.value.name in unvisited:
        binding = unvisited.pop(binding.value.name)
    return binding


def epochs_replace_steps(bindings: Sequence[Binding]) -> bool:
    """Returns whether EPOCHS was set after TRAIN_STEPS. In one file, or among flags, steps win."""
    lengths = [binding for binding in bindings if binding.name in ("EPOCHS", "TRAIN_STEPS")]
    last = _macros_by_name(lengths)
    epochs = last["EPOCHS"]
    is_later = lengths[-1] is epochs and epochs.script.path != last["TRAIN_STEPS"].script.path
    return is_later and epochs.value is not None


def unread_bindings(bindings: Sequence[Binding]) -> list[Binding]:
    """Returns the bindings that a user wrote, and that gin has passed to no call so far."""
    arguments_read = gin_registry.arguments_read()

    def is_read(target: _Target) -> bool:
        return any(
            not target.scope or f"{scope}/".startswith(f"{target.scope}/")
            for scope, full_name, argument in arguments_read
            if full_name == target.full_name and argument == target.argument
        )

    return [
        binding
        for binding in _in_force(bindings)
        if binding.script.is_written_by_user
        and not binding.is_macro
        and not is_read(_target(binding))
    ]


def arguments_set_by_user(
    bindings: Sequence[Binding], configurable: str, *, scoped: bool
) -> set[str]:
    """Returns the arguments that a user's own file or flag sets, directly or through a macro.

    Args:
        bindings: All bindings, in order.
        configurable: The name of the configurable, without its module.
        scoped: Whether to look at the bindings that have a scope, or at those that have none.
    """
    in_force = _in_force(bindings)
    users_macros = {
        name for name, macro in _macros_by_name(in_force).items() if macro.script.is_written_by_user
    }
    arguments = set()
    for binding in in_force:
        is_relevant = (
            not binding.is_macro
            and binding.selector.rpartition(".")[2] == configurable
            and bool(binding.scope) == scoped
        )
        is_users = binding.script.is_written_by_user or users_macros & set(binding.macros_used())
        if is_relevant and is_users:
            arguments.add(binding.argument)
    return arguments
