"""Mistakes that gin lets pass, or reports without the fix."""

import math
import os
from collections.abc import Iterable, Sequence

from data_io.base import typed
from data_io.base.errors import UserError, suggest
from trainer import internals
from trainer.cli import recipes
from trainer.cli.gin_files import Binding, Macro, Reference, Script


def refuse_unknown_names(bindings: Iterable[Binding]) -> None:
    """For the first binding that names a configurable, or a setting of one, that there is not."""
    names = {found.name for found in internals.gin_configurables().values()}
    for binding in bindings:
        selectors = [reference.selector for reference in binding.mentions(Reference)]
        for selector in selectors + [binding.selector] * bool(binding.argument):
            if not internals.gin_configurables(selector):
                raise UserError(
                    f"{binding.where}: nothing is called '{selector}'. {suggest(selector, names)}"
                )
        if not binding.argument:
            continue
        known = recipes.parameters(
            internals.gin_configurables(binding.selector).popitem()[1].wrapped
        )
        if binding.argument not in known and "kwargs" not in known:
            raise UserError(
                f"{binding.where}: {binding.selector} has no setting '{binding.argument}'. "
                f"{suggest(binding.argument, known)}"
            )


def in_force(bindings: Sequence[Binding]) -> list[Binding]:
    """Without those that a later one overrides."""
    return list({_key(binding): binding for binding in bindings}.values())


def _key(binding: Binding) -> tuple[str, str, str]:
    """The same for every way to spell a configurable's name."""
    full_names = internals.gin_configurables(binding.selector) if binding.argument else {}
    return binding.scope, next(iter(full_names), binding.selector), binding.argument


def check_macros(bindings: Sequence[Binding]) -> None:
    current = in_force(bindings)
    defined = {binding.name: binding for binding in current if not binding.argument}
    used = {macro.name for binding in current for macro in binding.mentions(Macro)}
    for name, binding in defined.items():
        if name not in used and not _may_be_unused(binding):
            once = {_key(x) for x in bindings if any(m.name == name for m in x.mentions(Macro))}
            fixes = (
                f"{x.where} sets {x.name} itself. Drop one." for x in current if _key(x) in once
            )
            fix = next(fixes, suggest(name, used))
            raise UserError(f"{binding.where}: Nothing uses the macro {name}. {fix}")
    for name in sorted(used - defined.keys()):
        if not internals.is_gin_constant(name):
            raise UserError(
                f"The macro %{name} has no value. Add `{name} = ...`. {suggest(name, defined)}"
            )


def _may_be_unused(macro: Binding) -> bool:
    """A recipe's own may, once its use is overridden. A run's config.gin then still holds it."""
    if not macro.script.is_written_by_gin:
        return macro.script.is_shipped
    paths = (os.path.join(recipes.FOLDER, name) for name in (recipes.BASE, *recipes.names()))
    shipped = (Script.from_file(path, []) for path in paths)
    return any(binding.name == macro.name for script in shipped for binding in script.bindings)


def epochs_replace_steps(bindings: Sequence[Binding]) -> bool:
    """Whether EPOCHS was set after TRAIN_STEPS. Within one file, or among flags, the steps win."""
    lengths = [binding for binding in bindings if binding.name in ("EPOCHS", "TRAIN_STEPS")]
    last = {binding.name: binding for binding in lengths}
    epochs, steps = last["EPOCHS"], last["TRAIN_STEPS"]
    is_later = lengths[-1] is epochs and epochs.script.path != steps.script.path
    return is_later and epochs.value is not None


def unread(bindings: Sequence[Binding]) -> list[Binding]:
    """The bindings that a user wrote, and that no call has been given so far."""
    read = internals.gin_arguments_read()

    def is_read(binding: Binding) -> bool:
        scope, name, argument = _key(binding)
        scopes = (f"{found}/" for found, *given in read if given == [name, argument])
        return any(not scope or found.startswith(f"{scope}/") for found in scopes)

    typed = (
        b for b in in_force(bindings) if not (b.script.is_shipped or b.script.is_written_by_gin)
    )
    return [binding for binding in typed if binding.argument and not is_read(binding)]


def check_types(bindings: Sequence[Binding]) -> None:
    """Each value against the annotation of what it is bound to, before anything is called."""
    current = in_force(bindings)
    macros = {binding.name: binding for binding in current if not binding.argument}
    for binding in (binding for binding in current if binding.argument):
        origin, followed = binding, set[str]()
        while isinstance(origin.value, Macro) and origin.value.name in macros.keys() - followed:
            followed.add(origin.value.name)
            origin = macros[origin.value.name]
        if origin.mentions(Macro) or origin.mentions(Reference):  # Known only once it is made.
            continue
        called = f"{origin.where}: {origin.name}"
        if origin is not binding:
            called += f" (for {binding.name})"
        if isinstance(origin.value, float) and math.isinf(origin.value):  # Gin cannot store it.
            raise UserError(f"{called} is too large. Use a finite number.")
        for found in internals.gin_configurables(binding.selector).values():
            typed.check_argument(found.wrapped, binding.argument, origin.value, called)


def given_by_user(bindings: Sequence[Binding], configurable: str, scoped: bool) -> set[str]:
    """The arguments that a user's own file or flag sets, directly or through a macro."""
    typed_in = [
        binding
        for binding in in_force(bindings)
        if not (binding.script.is_shipped or binding.script.is_written_by_gin)
    ]
    macros = {binding.name for binding in typed_in if not binding.argument}
    return {
        binding.argument
        for binding in in_force(bindings)
        if binding.argument
        and binding.selector.rpartition(".")[2] == configurable
        and bool(binding.scope) == scoped
        and (binding in typed_in or any(x.name in macros for x in binding.mentions(Macro)))
    }
