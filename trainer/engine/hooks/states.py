"""Gives each hook its own saved state at a resume, though others of its name have come or gone."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Mapping

from data_io.base import json_values
from data_io.base.errors import UserError
from trainer.engine.hooks.events import After, Hook, declared_kinds
from trainer.store.progress import Progress


def match_states_to_hooks(progress: Progress, hooks: Mapping[str, Hook]) -> Progress:
    """Returns `progress` with the hooks' states under the names that the hooks have now.

    Hooks of one name are called `name`, `name~1` and so on, so removing one renames the others.
    They are then told apart by their signatures.

    Raises:
        UserError: If several have one name, and nothing tells whose state is whose.
    """
    old_signatures = progress.hook_signatures
    new_signatures = {key: _signature(hook) for key, hook in hooks.items()}
    states = dict(progress.hooks)
    for name in {_base_name(key) for key in old_signatures.keys() & states.keys()}:
        old = {key: value for key, value in old_signatures.items() if _base_name(key) == name}
        new = {key: value for key, value in new_signatures.items() if _base_name(key) == name}
        if not new:  # Its state waits until it comes back.
            continue
        old_key_of = _match_by_signature(old, new)
        if old_key_of is not None:
            states = {key: state for key, state in states.items() if key not in old}
            for key, old_key in old_key_of.items():
                if old_key in progress.hooks:
                    states[key] = progress.hooks[old_key]
        elif len(old) != len(new):
            raise UserError(
                f"The run had {len(old)} hooks called {name} and now has {len(new)}, so it cannot "
                "tell whose saved state is whose. Restore them, and give any new one another name."
            )

    absent_keys = (states.keys() - new_signatures.keys()) & old_signatures.keys()
    signatures = {key: old_signatures[key] for key in absent_keys} | new_signatures
    return dataclasses.replace(progress, hooks=states, hook_signatures=signatures)


def _match_by_signature(old: Mapping[str, str], new: Mapping[str, str]) -> dict[str, str] | None:
    """From each new key to its old one. None unless hooks were only added or only removed."""
    if len(set(old.values())) < len(old) or len(set(new.values())) < len(new):
        return None
    old_key_of_signature = {signature: key for key, signature in old.items()}
    matches = {
        key: old_key_of_signature[signature]
        for key, signature in new.items()
        if signature in old_key_of_signature
    }
    return matches if len(matches) == min(len(old), len(new)) else None


def _base_name(key: str) -> str:
    return key.partition("~")[0]


def _signature(hook: Hook) -> str:
    """A digest of a hook's code, and of the plain values that it holds."""
    inner = hook.hook if isinstance(hook, After) else hook
    values = declared_kinds(hook)
    if isinstance(inner, functools.partial):
        values += [*inner.args, *inner.keywords.values()]
        inner = inner.func
    instance = getattr(inner, "__self__", inner)
    values += getattr(instance, "__dict__", {}).values()
    if inspect.isfunction(inner):
        code = inner.__code__
        values += [inner.__qualname__, code.co_code.hex(), *code.co_names, *code.co_consts]
        values += [*inspect.getclosurevars(inner).nonlocals.values(), *(inner.__defaults__ or ())]
    plain_types = str | int | float | os.PathLike
    return json_values.json_digest(
        [str(value) for value in values if isinstance(value, plain_types)]
    )
