"""Starting a model from weights that fit only part of it."""

from collections.abc import Iterable, Mapping

import numpy as np
import tensorflow as tf

from data_io.base.console import say
from data_io.base.errors import UserError, abridged

# The names of the layers whose weights belong to particular classes start with this.
_HEAD_PREFIX = "head"
_NAMES_LISTED = 6


def load_matching(
    variables: Mapping[str, tf.Variable],
    stored: Mapping[str, np.ndarray],
    origin: str,
    *,
    same_classes: bool,
) -> None:
    """Loads each stored weight whose name and shape match. It is the default for `init_from`.

    Args:
        variables: The model's variables, by name.
        stored: The weights to start from, by name.
        origin: Where those come from, for messages.
        same_classes: If false, variables whose names start with `head` are not loaded.

    Raises:
        UserError: If no weight fits.
    """
    matching = {}
    for name, variable in variables.items():
        fits = name in stored and stored[name].shape == variable.shape
        if fits and (same_classes or not name.startswith(_HEAD_PREFIX)):
            matching[name] = stored[name]
    if not matching:
        raise UserError(f"No weight of {origin} fits this model. Use the same backbone.")
    sorted_variables = {name: variables[name] for name in sorted(variables)}
    load_partly(sorted_variables, matching, origin, unused=stored.keys() - matching.keys())


def load_partly(
    variables: Mapping[str, tf.Variable],
    values: Mapping[str, np.ndarray],
    origin: str,
    unused: Iterable[str],
) -> None:
    """Assigns `values` to the variables of those names, and says what was left on either side."""
    for name, value in values.items():
        variables[name].assign(value)
    not_loaded = [name for name in variables if name not in values]
    say(
        f"Loaded {len(values)} tensors from {origin}. "
        f"Newly initialised: {abridged(not_loaded, _NAMES_LISTED)}. "
        f"Not used: {abridged(sorted(unused), _NAMES_LISTED)}."
    )
