"""Optimizers and schedules of Keras and Model Garden, which gin files name by full paths."""

import pydoc

import gin

from data_io.base.errors import UserError
from trainer import internals
from trainer.cli.gin_files import Reference, Script

PREFIXES = (
    "keras.optimizers.",
    "tf_keras.optimizers.",
    "official.modeling.",
    "official.nlp.optimization.",
)


def register_names_in(script: Script) -> None:
    """Only those, since a short name such as `Adam` would otherwise mean several."""
    for binding in script.bindings:
        for name in (binding.selector, *(one.selector for one in binding.mentions(Reference))):
            if name.startswith(PREFIXES) and not internals.gin_configurables(name):
                found = pydoc.locate(name)
                # A name could otherwise lead through a module's own imports to any function.
                library = str(getattr(found, "__module__", "")).partition(".")[0]
                if not callable(found) or library not in ("keras", "tf_keras", "official"):
                    raise UserError(f"{binding.where}: there is no {name}. Check its spelling.")
                module, _, last = name.rpartition(".")
                gin.external_configurable(found, last, module)
