"""Applies parsed scripts to gin's global config, and imports the modules that they name."""

import contextlib
import io
import logging
import os
import sys
from collections.abc import Iterator, Sequence

import gin

from data_io.base.errors import UserError
from trainer.cli import configurables, gin_checks
from trainer.cli.gin_files import Script
from trainer.internals import gin_registry

# Gin logs an error for each place where an included file is not, even if it then finds the file.
logging.getLogger().addFilter(lambda record: record.module != "resource_reader")


def apply_scripts(scripts: Sequence[Script], import_folders: Sequence[str]) -> None:
    """Replaces gin's config with that of the scripts.

    For each include, gin gets the very file that `Script` found, and does not search for itself.

    Raises:
        UserError: If a module cannot be imported, or gin refuses a binding.
    """
    gin.clear_config()
    # They go last on the path, so that a user's file never hides an installed module.
    sys.path += [folder for folder in dict.fromkeys(import_folders) if folder not in sys.path]
    for script in scripts:
        configurables.register_library_names_in(script)
    open_scripts: list[Script] = []  # The one that gin is reading comes last.

    @contextlib.contextmanager
    def open_script(script: Script) -> Iterator[io.StringIO]:
        open_scripts.append(script)
        try:
            _import_modules(script)
            yield io.StringIO(script.text)
        except (ValueError, LookupError, OSError) as error:
            gin_checks.refuse_unknown_names(script.own_bindings)
            raise UserError(f"{script.where()}: {str(error).splitlines()[0]}") from error
        open_scripts.pop()

    def open_include(name: str) -> contextlib.AbstractContextManager[io.StringIO]:
        return open_script(open_scripts[-1].included[name])

    def has_include(name: str) -> bool:
        return name in open_scripts[-1].included

    with gin_registry.reading_first(open_include, has_include):
        for script in scripts:
            with open_script(script) as text:
                gin.parse_config(text)


def _import_modules(script: Script) -> None:
    for statement in script.imports:
        if statement.module.startswith("__gin__"):  # One of gin's own switches.
            continue
        try:
            configurables.register_tasks_in(statement.module)
        except (ImportError, SyntaxError) as error:
            raise UserError(
                f"{script.where(statement.location.line_num)}: {error}. Put the file beside the "
                "gin file, or in the current folder."
            ) from error


def folders_imported_from(scripts: Sequence[Script], import_folders: Sequence[str]) -> list[str]:
    """Returns those of the folders that hold a module which the applied scripts imported."""
    modules = [module for script in scripts for module in script.imported_modules()]
    packages = {module.partition(".")[0] for module in modules} - {"tasks"}
    paths = [getattr(sys.modules.get(package), "__file__", None) or "" for package in packages]
    return [
        folder
        for folder in sorted(set(import_folders))
        if any(path.startswith(folder + os.sep) for path in paths)
    ]
