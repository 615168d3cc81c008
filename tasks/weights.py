"""Starting a model from weights that fit only part of it."""

from collections.abc import Iterable, Mapping

import numpy as np
import tensorflow as tf

from data_io.base.console import say
from data_io.base.errors import abridged


def load_partly(
    variables: Mapping[str, tf.Variable],
    values: Mapping[str, np.ndarray],
    origin: str,
    unused: Iterable[str],
) -> None:
    """Fills the variables that `values` names, and says what was left on either side."""
    for name, value in values.items():
        variables[name].assign(value)
    fresh = [name for name in variables if name not in values]
    say(
        f"Loaded {len(values)} tensors from {origin}. Newly initialised: {abridged(fresh, 6)}. "
        f"Not used: {abridged(sorted(unused), 6)}."
    )
